//! The reference: tensors of `f64`, computed element by element from the definitions.

use polyreme_core::ops::{Window, WindowAxis};

#[derive(Clone, Debug)]
pub struct Plain {
    pub shape: Vec<usize>,
    pub data: Vec<f64>,
}

/// Every index of a shape, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let shape = shape.to_vec();
    (0..shape.iter().product()).map(move |mut flat: usize| {
        let mut index = shape.clone();
        index.iter_mut().rev().for_each(|size| (*size, flat) = (flat % *size, flat / *size));
        index
    })
}

pub fn with(index: &[usize], axis: usize, value: usize) -> Vec<usize> {
    let mut index = index.to_vec();
    index[axis] = value;
    index
}

fn common_shape(shapes: &[&[usize]]) -> Vec<usize> {
    let rank = shapes.iter().map(|shape| shape.len()).max().unwrap();
    let size = |back: usize| shapes.iter().filter_map(|shape| shape.iter().rev().nth(back)).find(|&&size| size != 1);
    (0..rank).rev().map(|back| *size(back).unwrap_or(&1)).collect()
}

impl Plain {
    pub fn new(shape: &[usize], element: impl Fn(&[usize]) -> f64) -> Self {
        Self { shape: shape.to_vec(), data: indices(shape).map(|index| element(&index)).collect() }
    }

    /// The element at `index`, which broadcasts.
    pub fn at(&self, index: &[usize]) -> f64 {
        let own = self.shape.iter().zip(&index[index.len() - self.shape.len()..]);
        self.data[own.fold(0, |flat, (&size, &at)| flat * size + if size == 1 { 0 } else { at })]
    }

    pub fn zip(inputs: &[Self], f: impl Fn(&[f64]) -> f64) -> Self {
        let shape = common_shape(&inputs.iter().map(|input| &input.shape[..]).collect::<Vec<_>>());
        Self::new(&shape, |index| f(&inputs.iter().map(|input| input.at(index)).collect::<Vec<_>>()))
    }

    /// Applies `f` to the elements along `axes`, which stay with size 1.
    pub fn reduce(&self, axes: &[usize], f: impl Fn(&[f64]) -> f64) -> Self {
        let keeping = |along: bool| -> Vec<usize> {
            self.shape
                .iter()
                .enumerate()
                .map(|(axis, &size)| if axes.contains(&axis) == along { size } else { 1 })
                .collect()
        };
        Self::new(&keeping(false), |index| {
            let at = |offset: Vec<usize>| self.at(&offset.iter().zip(index).map(|(a, b)| a + b).collect::<Vec<_>>());
            f(&indices(&keeping(true)).map(at).collect::<Vec<_>>())
        })
    }

    pub fn transpose(&self, axes: &[usize]) -> Self {
        let source = |index: &[usize]| {
            (0..axes.len()).map(|own| index[axes.iter().position(|&a| a == own).unwrap()]).collect::<Vec<_>>()
        };
        Self::new(&axes.iter().map(|&axis| self.shape[axis]).collect::<Vec<_>>(), |index| self.at(&source(index)))
    }

    pub fn transpose_matrices(&self, really: bool) -> Self {
        let mut axes: Vec<usize> = (0..self.shape.len()).collect();
        axes[self.shape.len() - 2..].rotate_left(usize::from(really));
        self.transpose(&axes)
    }

    pub fn matmul(&self, other: &Self) -> Self {
        let (stack, &[rows, depth]) = self.shape.split_last_chunk().unwrap();
        let (other_stack, &[_, columns]) = other.shape.split_last_chunk().unwrap();
        let shape = [common_shape(&[stack, other_stack]), vec![rows, columns]].concat();
        Self::new(&shape, |index| {
            let mut left = index.to_vec();
            let mut right = index.to_vec();
            let last = index.len() - 1;
            let term = |k| {
                left[last] = k;
                right[last - 1] = k;
                self.at(&left) * other.at(&right)
            };
            (0..depth).map(term).sum()
        })
    }

    pub fn log_softmax(&self) -> Self {
        let total = self.reduce(&[self.shape.len() - 1], |row| row.iter().map(|x| x.exp()).sum());
        Self::zip(&[self.clone(), total], |x| x[0] - x[1].ln())
    }

    /// Applies `f` to each window of a channels-last image. It gets the output's index and, for each tap within the
    /// padding, that tap and the index of its pixel, unless that is padding.
    pub fn slide(&self, window: &Window, channels: usize, f: impl Fn(&[usize], &[Tap]) -> f64) -> Self {
        let count = |(axis, &len): (&WindowAxis, &usize)| {
            let room = len + axis.padding[0] + axis.padding[1];
            let overhang = if window.ceil { axis.stride - 1 } else { 0 };
            let starts = (0..).map(|index| index * axis.stride);
            starts
                .take_while(|start| {
                    start + axis.span() <= room + overhang && (!window.ceil || *start < len + axis.padding[0])
                })
                .count()
        };
        let spatial: Vec<usize> = window.axes.iter().zip(&self.shape[1..]).map(count).collect();
        let taps: Vec<Vec<usize>> = indices(&window.axes.iter().map(|axis| axis.size).collect::<Vec<_>>()).collect();
        Self::new(&[&[self.shape[0]], &spatial[..], &[channels]].concat(), |index| {
            let locate = |tap: &Vec<usize>| {
                let mut pixel = index.to_vec();
                let mut inside = true;
                for (axis, own) in window.axes.iter().enumerate() {
                    let at = index[axis + 1] * own.stride + tap[axis] * own.dilation;
                    let len = self.shape[axis + 1];
                    (at < len + own.padding[0] + own.padding[1]).then_some(())?;
                    pixel[axis + 1] = at.wrapping_sub(own.padding[0]);
                    inside &= pixel[axis + 1] < len;
                }
                Some((tap.clone(), inside.then_some(pixel)))
            };
            f(index, &taps.iter().filter_map(locate).collect::<Vec<_>>())
        })
    }
}

pub type Tap = (Vec<usize>, Option<Vec<usize>>);
