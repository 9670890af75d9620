//! The one strided kernel that elementwise ops and copies are bodies of.

use std::fmt::Write;

use polyreme_core::DType;

use super::{Call, Lanes, Path, Recipe, Tensor, computed, stored};

/// How a kernel walks a tensor: where it starts, and its stride along each axis of the walk.
#[derive(Clone)]
pub(super) struct View {
    pub start: Tensor,
    pub strides: Vec<isize>,
}

pub(super) fn strides(sizes: &[usize]) -> Vec<isize> {
    (0..sizes.len()).map(|axis| sizes[axis + 1..].iter().product::<usize>() as isize).collect()
}

impl View {
    pub fn dense(start: Tensor, sizes: &[usize]) -> Self {
        Self { start, strides: strides(sizes) }
    }

    /// A dense tensor of the sizes `own`, repeated to a walk of `rank` axes.
    pub fn repeated(start: Tensor, own: &[usize], rank: usize) -> Self {
        let mut all = vec![0; rank - own.len()];
        all.extend(strides(own).into_iter().zip(own).map(|(stride, &size)| if size == 1 { 0 } else { stride }));
        Self { start, strides: all }
    }

    /// The same walk, from so many elements further on.
    pub fn from(&self, elements: usize) -> Self {
        Self { start: self.start.part(elements, 0), strides: self.strides.clone() }
    }
}

/// What happens at each position of a walk.
pub(super) struct Map<'a> {
    pub sizes: &'a [usize],
    pub inputs: &'a [View],
    pub outputs: &'a [View],
    /// It reads `x0[lane]`, `x1[lane]` and so on, widened, and sets `y0[lane]` and so on. Without one, it is a copy.
    pub body: Option<&'a str>,
}

/// An axis of a walk, with the stride of each operand.
struct Axis {
    size: usize,
    strides: Vec<isize>,
}

/// Axes that all operands walk as one are one. The fastest comes first, and there is at least one.
fn joined_axes(sizes: &[usize], views: &[&View]) -> Vec<Axis> {
    let mut axes: Vec<Axis> = Vec::new();
    for (axis, &size) in sizes.iter().enumerate().rev().filter(|&(_, &size)| size != 1) {
        let strides = Vec::from_iter(views.iter().map(|view| view.strides[axis]));
        let continues =
            |inner: &Axis| inner.strides.iter().zip(&strides).all(|(own, next)| own * inner.size as isize == *next);
        match axes.last_mut() {
            Some(inner) if continues(inner) => inner.size *= size,
            _ => axes.push(Axis { size, strides }),
        }
    }
    if axes.is_empty() {
        axes.push(Axis { size: 1, strides: vec![0; views.len()] });
    }
    axes
}

/// Whether each pack of an operand is aligned, or is one element that repeats.
fn has_packs(axes: &[Axis], operand: usize, view: &View, lanes: usize) -> bool {
    let starts_aligned = view.start.at.offset.is_multiple_of(lanes * view.start.dtype.size());
    let stays_aligned = axes[1..].iter().all(|axis| axis.strides[operand] % lanes as isize == 0);
    match axes[0].strides[operand] {
        0 => true,
        1 => starts_aligned && stays_aligned,
        _ => false,
    }
}

impl Recipe<'_> {
    pub(super) fn map(&mut self, map: Map) {
        let count: usize = map.sizes.iter().product();
        if count == 0 {
            return;
        }
        let views = Vec::from_iter(map.inputs.iter().chain(map.outputs));
        let mut axes = joined_axes(map.sizes, &views);
        let lanes = self.lanes_of_walk(&axes, &views, count);
        axes[0].size = axes[0].size.div_ceil(lanes.count);

        // Only a few ranks are compiled.
        let rank = match axes.len() {
            rank @ ..=2 if count >= self.limits.packed_elements => rank,
            rank => rank.max(5),
        };
        axes.resize_with(rank, || Axis { size: 1, strides: vec![0; views.len()] });
        let sizes = Vec::from_iter(axes.iter().map(|axis| axis.size));
        let packs = sizes.iter().product();
        let mut call = Call::new("map", include_str!("../kernels/map.cu"))
            .computes_in(DType::F32)
            .lanes(lanes)
            .constant("AXES", rank)
            .define("BODY", map.body.unwrap_or("y0[lane] = x0[lane];"))
            .count("count", count)
            .count("packs", packs)
            .divisors("sizes", &sizes)
            .each(packs);

        let mut inputs = String::new();
        let mut outputs = String::new();
        for (operand, view) in views.iter().enumerate() {
            let touched = map.sizes.iter().zip(&view.strides).filter(|&(_, &stride)| stride != 0);
            let tensor = view.start.part(0, touched.map(|(&size, _)| size).product());
            let name = if let Some(output) = operand.checked_sub(map.inputs.len()) {
                let name = format!("y{output}");
                let ty = if map.body.is_some() { computed(tensor.dtype) } else { stored(tensor.dtype) };
                let _ = write!(outputs, "each({name}, {ty}) ");
                call = call.writes(&name, tensor);
                name
            } else {
                let name = format!("x{operand}");
                let ty = if map.body.is_some() { computed(tensor.dtype) } else { stored(map.outputs[0].start.dtype) };
                let repeats = lanes.are_packed && axes[0].strides[operand] == 0;
                let _ = write!(inputs, "each({name}, {ty}, {repeats}) ");
                call = call.reads(&name, tensor);
                name
            };
            let mut strides = Vec::from_iter(axes.iter().map(|axis| axis.strides[operand] as i64));
            strides[0] *= lanes.count as i64;
            call = call.integers(&format!("{name}_strides"), &strides);
        }
        self.launch(call.define("INPUTS(each)", &inputs).define("OUTPUTS(each)", &outputs));
    }

    fn lanes_of_walk(&mut self, axes: &[Axis], views: &[&View], count: usize) -> Lanes {
        let walked = views.iter().zip(&axes[0].strides).filter(|&(_, &stride)| stride == 1);
        let dtypes = walked.map(|(view, _)| view.start.dtype);
        // Truth values come along in narrower accesses.
        let Some(narrowest) = dtypes.min_by_key(|&dtype| (dtype == DType::Bool, dtype.size())) else {
            return Lanes::ONE;
        };
        let mut lanes = Lanes::packed(narrowest);
        lanes.are_ragged = !axes[0].size.is_multiple_of(lanes.count);
        let are_aligned = views.iter().enumerate().all(|(operand, view)| has_packs(axes, operand, view, lanes.count));
        let fits = are_aligned && (axes.len() == 1 || !lanes.are_ragged) && count >= self.limits.packed_elements;
        if fits && self.takes(Path::Vectors) { lanes } else { Lanes::ONE }
    }

    /// It converts between float types.
    pub(super) fn copy(&mut self, sizes: &[usize], from: View, to: View) {
        self.map(Map { sizes, inputs: &[from], outputs: &[to], body: None });
    }

    /// The tensor, or a copy of it, in this type.
    pub(super) fn converted(&mut self, tensor: Tensor, dtype: DType) -> Tensor {
        if tensor.dtype == dtype {
            return tensor;
        }
        let copy = self.reserve(dtype, tensor.elements);
        let sizes = [tensor.elements];
        self.copy(&sizes, View::dense(tensor, &sizes), View::dense(copy, &sizes));
        copy
    }
}
