//! Matrix products, through cuBLAS, and with a bias or an activation through cuBLASLt.

use polyreme_core::DType;
use polyreme_core::ops::{Formula, MatMul, Mixed, Op, Unary};

use super::elementwise::expression;
use super::map::{Map, View};
use super::{Path, Recipe, Step, Tensor, stored};
use crate::cuda::joined::Activated;

/// Tensor cores take rows that are a multiple of so many `bf16`.
const ALIGNMENT: usize = 8;

/// A stack of row-major matrices.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub start: Tensor,
    pub transposed: bool,
    /// The elements from one stored row to the next.
    pub row: usize,
    /// Those from one matrix to the next.
    pub stride: usize,
}

impl Matrices {
    pub(super) fn one(start: Tensor, row: usize) -> Self {
        Self { start, transposed: false, row, stride: 0 }
    }

    pub(super) fn turned(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    fn view(self) -> View {
        View { start: self.start, strides: vec![self.row as isize, 1] }
    }

    /// The sizes of a matrix as it is stored.
    pub fn stored(self, [rows, columns]: [usize; 2]) -> [usize; 2] {
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }
}

/// `count` products. The operands have one type, and the result has that too or, for `bf16`, may be `f32`.
#[derive(Clone, Copy)]
pub struct Product {
    /// Those of the result.
    pub rows: usize,
    pub columns: usize,
    pub inner: usize,
    pub count: usize,
    pub left: Matrices,
    pub right: Matrices,
    /// It is never transposed.
    pub result: Matrices,
    /// Whether it adds to what the result holds.
    pub adds: bool,
}

impl Product {
    pub(super) fn one([rows, columns, inner]: [usize; 3], left: Matrices, right: Matrices, result: Matrices) -> Self {
        Self { rows, columns, inner, count: 1, left, right, result, adds: false }
    }

    pub fn traffic(&self) -> usize {
        let bytes = |matrices: Matrices, elements: usize| {
            let count = if matrices.stride == 0 { 1 } else { self.count };
            count * elements * matrices.start.dtype.size()
        };
        let operands = bytes(self.left, self.rows * self.inner) + bytes(self.right, self.inner * self.columns);
        operands + bytes(self.result, self.rows * self.columns) * (1 + usize::from(self.adds))
    }

    /// Its rows, columns and inner size, each rounded up if it is the length of a stored row.
    fn aligned_sizes(&self) -> [usize; 3] {
        let aligned = |size: usize, is_row: bool| if is_row { size.next_multiple_of(ALIGNMENT) } else { size };
        [
            aligned(self.rows, self.left.transposed),
            aligned(self.columns, true),
            aligned(self.inner, !self.left.transposed || self.right.transposed),
        ]
    }
}

/// What follows a product while its result is in registers.
#[derive(Clone, Copy)]
pub struct Epilogue {
    /// It is added to each row.
    pub bias: Option<Tensor>,
    /// ReLU, or GELU through `tanh`.
    pub activation: Option<Unary>,
    /// Where the activation's input goes too.
    pub before_activation: Option<Tensor>,
}

impl Epilogue {
    pub fn traffic(&self) -> usize {
        self.bias.into_iter().chain(self.before_activation).map(Tensor::bytes).sum()
    }
}

impl Recipe<'_> {
    /// A copy of a matrix in the corner of a larger one of zeros.
    pub(super) fn padded(&mut self, from: View, sizes: [usize; 2], padded: [usize; 2], dtype: DType) -> Tensor {
        let copy = self.reserve(dtype, padded[0] * padded[1]);
        let kept = if sizes[1] == padded[1] { sizes[0] * sizes[1] } else { 0 };
        self.zero(copy.part(kept, copy.elements - kept));
        self.copy(&sizes, from, View::dense(copy, &padded));
        copy
    }

    fn needs_padding(&self, product: &Product) -> bool {
        let sizes = [product.rows, product.columns, product.inner];
        let is_large =
            sizes.iter().fold(1, |all: usize, &size| all.saturating_mul(size)) >= self.limits.aligned_product;
        product.left.start.dtype == DType::Bf16 && product.count == 1 && is_large && product.aligned_sizes() != sizes
    }

    /// A large one of odd sizes goes through padded copies.
    pub(super) fn product(&mut self, product: Product) {
        if product.rows * product.columns == 0 {
            return;
        }
        if product.inner == 0 {
            return self.zero(product.result.start.part(0, product.count * product.rows * product.columns));
        }
        if !self.needs_padding(&product) {
            return self.steps.push(Step::Product(product));
        }

        // Its copies are dead when it ends.
        let reserved = self.reserved;
        let [rows, columns, inner] = product.aligned_sizes();
        let mut padded = |matrices: Matrices, own: [usize; 2], aligned: [usize; 2], is_read: bool| {
            if own == aligned {
                return matrices;
            }
            let [own, aligned] = [own, aligned].map(|sizes| matrices.stored(sizes));
            let start = match is_read {
                true => self.padded(matrices.view(), own, aligned, matrices.start.dtype),
                false => self.reserve(matrices.start.dtype, aligned[0] * aligned[1]),
            };
            Matrices { start, row: aligned[1], ..matrices }
        };
        let sizes = [product.rows, product.columns];
        let left = padded(product.left, [product.rows, product.inner], [rows, inner], true);
        let right = padded(product.right, [product.inner, product.columns], [inner, columns], true);
        let result = padded(product.result, sizes, [rows, columns], product.adds);
        self.steps.push(Step::Product(Product { rows, columns, inner, left, right, result, ..product }));
        if sizes != [rows, columns] {
            self.copy(&sizes, result.view(), product.result.view());
        }
        self.reserved = reserved;
    }

    /// Applies an epilogue to the first output, in a pass of its own.
    pub(super) fn finish(&mut self, epilogue: Epilogue) {
        if epilogue.bias.is_none() && epilogue.activation.is_none() {
            return;
        }
        let sizes = self.outputs[0].shape.sizes();
        let result = View::dense(self.output(0), &sizes);
        let mut inputs = vec![result.clone()];
        let mut outputs = vec![result];
        let mut value = "x0[lane]".to_owned();
        let dtype = self.outputs[0].dtype;
        if let Some(bias) = epilogue.bias {
            inputs.push(View::repeated(bias, &[bias.elements], sizes.len()));
            value = format!("wide(as<{}>({value} + x1[lane]))", stored(dtype));
        }
        let mut body = String::new();
        if let Some(before) = epilogue.before_activation {
            outputs.push(View::dense(before, &sizes));
            body = format!("y1[lane] = {value}; ");
        }
        if let Some(activation) = epilogue.activation {
            value = expression(Formula::Unary(activation), &[value], dtype, dtype);
        }
        body += &format!("y0[lane] = {value};");
        self.map(Map { sizes: &sizes, inputs: &inputs, outputs: &outputs, body: Some(&body) });
    }

    /// Whether cuBLASLt is to do both at once.
    fn joins(&mut self, product: &Product, epilogue: Epilogue) -> bool {
        let has_epilogue = epilogue.bias.is_some() || epilogue.activation.is_some();
        let is_plain = product.count == 1 && product.rows * product.columns * product.inner > 0;
        let keeps_aligned = epilogue.before_activation.is_none() || product.columns.is_multiple_of(ALIGNMENT);
        let fits = is_plain && keeps_aligned && product.result.start.dtype != DType::F64;
        has_epilogue && fits && !self.needs_padding(product) && self.takes(Path::Epilogues)
    }
}

/// An axis of a stack of products, with the strides of the left, the right and the result.
struct StackAxis {
    size: usize,
    strides: [usize; 3],
}

/// The fastest comes first, and there is at least one.
fn stack_axes(shapes: [&[usize]; 3]) -> Vec<StackAxis> {
    let result = shapes[2];
    let mut axes = vec![StackAxis { size: 1, strides: [0; 3] }];
    for axis in (0..result.len() - 2).rev().filter(|&axis| result[axis] > 1) {
        let size = result[axis];
        let strides = shapes.map(|own| if own[axis] == 1 { 0 } else { own[axis + 1..].iter().product() });
        let last = axes.last_mut().expect("it begins with one");
        if last.size == 1 {
            *last = StackAxis { size, strides };
        } else if last.strides.map(|stride| stride * last.size) == strides {
            last.size *= size;
        } else {
            axes.push(StackAxis { size, strides });
        }
    }
    axes
}

/// cuBLAS takes one axis of the stack, and there is a call for each position on the others.
fn products(recipe: &Recipe, op: MatMul) -> Vec<Product> {
    let rank = recipe.outputs[0].rank();
    let types = [recipe.inputs[0], recipe.inputs[1], recipe.outputs[0]];
    let shapes = types.map(|ty| [vec![1; rank - ty.rank()], ty.shape.sizes()].concat());
    let axes = stack_axes([&shapes[0], &shapes[1], &shapes[2]]);
    let product = |number: usize| {
        let matrices = |operand: usize, tensor: Tensor, transposed: bool| {
            let mut rest = number;
            let mut offset = 0;
            for axis in &axes[1..] {
                offset += rest % axis.size * axis.strides[operand];
                rest /= axis.size;
            }
            let stride = axes[0].strides[operand];
            Matrices { start: tensor.part(offset, 0), transposed, row: shapes[operand][rank - 1], stride }
        };
        Product {
            rows: shapes[2][rank - 2],
            columns: shapes[2][rank - 1],
            inner: shapes[0][rank - 1 - usize::from(op.transpose_left)],
            count: axes[0].size,
            left: matrices(0, recipe.input(0), op.transpose_left),
            right: matrices(1, recipe.input(1), op.transpose_right),
            result: matrices(2, recipe.output(0), false),
            adds: false,
        }
    };
    (0..axes[1..].iter().map(|axis| axis.size).product()).map(product).collect()
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let activated = op.downcast::<Activated>();
    let &op = activated.map_or(op, |activated| Mixed::inner(&*activated.product)).downcast::<MatMul>()?;
    let mut epilogue = Epilogue {
        bias: (recipe.inputs.len() > 2).then(|| recipe.input(2)),
        activation: activated.map(|activated| activated.activation),
        before_activation: (recipe.outputs.len() > 1).then(|| recipe.output(1)),
    };
    let products = products(recipe, op);
    if let [product] = products[..]
        && recipe.joins(&product, epilogue)
    {
        // cuBLASLt takes a bias of the result's type.
        epilogue.bias = epilogue.bias.map(|bias| recipe.converted(bias, product.result.start.dtype));
        recipe.steps.push(Step::Finished(product, epilogue));
        return Some(());
    }
    for product in products {
        recipe.product(product);
    }
    recipe.finish(epilogue);
    Some(())
}
