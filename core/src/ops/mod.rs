//! The ops, a file for each family. An op's shape rule, axis rule, gradient, cost and aliasing stand together.
//!
//! To add one: implement [`Op`] here, give each device a kernel, and add a row to the table in `devices/tests`.

mod adapted;
mod attention;
mod batch_norm;
mod convolution;
mod elementwise;
mod fused;
mod index;
mod linear_loss;
mod logits;
mod matmul;
mod mixed;
mod movement;
mod norm;
mod pool;
mod random;
mod reduce;
mod replicas;
mod reshard;
mod rotary;
mod sharding;
mod shards;
mod slice;
mod softmax;
mod update;
mod window;

use std::any::Any;
use std::fmt::Debug;
use std::sync::Arc;

pub use adapted::Adapted;
pub use attention::{
    Attention, AttentionGrad, AttentionInputs, Condition, Hiding, PlainAttention, Slots, SpanAttention,
};
pub use batch_norm::{BatchNorm, Moments, Normalize, Standardize, StandardizeGrad, StandardizeSums};
pub use convolution::{Conv, ConvInputGrad, ConvWeightGrad};
pub use elementwise::{Binary, Cast, CastLike, Compare, Select, Unary};
pub use fused::{Formula, Fused, Link};
pub use index::{Gather, ScatterAdd};
pub use linear_loss::{LinearCrossEntropy, LinearGradients};
pub use logits::{Logits, Squash, Squashing};
pub use matmul::MatMul;
pub use mixed::Mixed;
pub use movement::{Broadcast, Identity, Reshape, Transpose};
pub use norm::{LayerNorm, LayerNormGrad, RmsNorm, RmsNormGrad};
pub use pool::{AvgPool, AvgPoolGrad, MaxPool, MaxPoolGrad};
pub use random::{Distribution, Dropout, Random, RandomLike, Rows};
pub use reduce::{ArgExtreme, CumSum, Extent, Reduce, Reduction, SizeOf};
pub use replicas::{Across, Pattern, Replica};
pub use reshard::Reshard;
pub use rotary::Rotary;
pub use sharding::{Along, Band, Index, OnBand, Sharding};
pub use shards::{BatchExtent, Combine, Join, MeanOfShards, Spread};
pub use slice::{Concat, Slice, Split, Unslice};
pub use softmax::{CrossEntropy, CrossEntropyGrad, IGNORED_LABEL, Softmax};
pub use update::{Adam, BLOCK, BlockSquares, Guarded, Sgd};
pub use window::{Window, WindowAxis};

use crate::device::Kernel;
use crate::ir::{Builder, Dim, Shape, Type, Value};
use crate::{DType, Result, bail, ensure, error};

/// A pure function of tensors. It is the whole definition of an op, except for its kernels.
pub trait Op: Any + Debug + Send + Sync {
    /// The name in printed programs, errors and traces.
    fn name(&self) -> &str;

    /// The types of the outputs, or what is wrong with the inputs. It runs again whenever more is known of the axes.
    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>>;

    /// Adds the nodes that give the gradients of the inputs, in order; `None`, or none at all, stands for zero.
    /// Each size is a number or symbolic by now, and gradients that nobody needs are pruned afterwards.
    fn gradient(&self, _b: &mut Builder, _at: &Backward) -> Result<Gradients> {
        bail!(Invalid, "it has no gradient")
    }

    /// The op with the sizes in its settings as `b` has them, unless it has no names or symbols there.
    fn resolve(&self, _b: &Builder, _inputs: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        Ok(None)
    }

    /// Once each size is a number or symbolic: replaces the op by simpler ones, if it has no kernel in its present form.
    fn lower(&self, _b: &mut Builder, _inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        Ok(None)
    }

    /// Whether it has an [`Self::expand`] that has the same gradient, and so gives it a second derivative.
    fn is_large(&self) -> bool {
        false
    }

    /// Whether it has an [`Self::expand`].
    fn can_expand(&self) -> bool {
        self.is_large()
    }

    /// The same function in smaller ops, for a device that has no kernel for it.
    fn expand(&self, _b: &mut Builder, _inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        Ok(None)
    }

    /// A kernel for the host that it brings along, if no device knows it.
    fn host_kernel(&self, _inputs: &[&Type], _outputs: &[&Type]) -> Option<Box<dyn Kernel>> {
        None
    }

    /// The arithmetic of one run, where a multiply-add counts 2.
    fn flops(&self, inputs: &[&Type], outputs: &[&Type]) -> u64 {
        inputs.iter().chain(outputs).map(|ty| ty.elements()).max().unwrap_or(0) as u64
    }

    /// Whether the only output is the first input's memory, so that there is nothing to run.
    fn is_view(&self) -> bool {
        false
    }

    /// Whether `output` may overwrite `input` when both have the same number and size of elements.
    fn in_place(&self, _output: usize, _input: usize) -> bool {
        false
    }

    /// Its axis rule: the indices along which places can share it out. An op without one is computed whole, and only
    /// its shape rule shows what it does with the batch.
    fn indices(&self, _inputs: &[&Type], _outputs: &[&Type]) -> Option<Vec<Index>> {
        None
    }

    /// Computes a place's band of one of those, unless the op does that as it is.
    fn on_band(&self, _b: &mut Builder, _at: &OnBand) -> Result<Option<Vec<Value>>> {
        Ok(None)
    }

    /// Whether it is a collective that makes a whole weight of each input, which is a slice of that.
    fn gathers_weights(&self) -> bool {
        false
    }

    /// Its settings, as printed programs show them.
    fn attributes(&self) -> Option<String> {
        let text = format!("{self:?}");
        text.find('{').map(|start| text[start..].to_owned())
    }
}

impl dyn Op {
    /// This op, if it is a `T`.
    pub fn downcast<T: Op>(&self) -> Option<&T> {
        (self as &dyn Any).downcast_ref()
    }
}

/// What a gradient rule gives: one entry for each input.
pub type Gradients = Vec<Option<Value>>;

/// What a gradient rule is given.
pub struct Backward<'a> {
    /// The inputs of the forward node.
    pub inputs: &'a [Value],
    /// Its outputs.
    pub outputs: &'a [Value],
    /// The gradient of each output, unless it is zero. At least one is not.
    pub gradients: &'a [Option<Value>],
    /// For each input, whether its gradient is needed. Only an op that computes several at once has to look.
    pub wanted: &'a [bool],
}

impl Backward<'_> {
    /// The gradient of the first output, for ops whose other outputs are by-products.
    pub fn gradient(&self) -> Result<Value> {
        match self.gradients {
            [Some(first), others @ ..] if others.iter().all(Option::is_none) => Ok(*first),
            _ => bail!(Invalid, "only its first output has a gradient"),
        }
    }
}

/// For [`Op::resolve`], of an op whose only sizes are a shape.
fn with_resolved<T: Op>(b: &Builder, shape: &[Dim], op: impl FnOnce(Shape) -> T) -> Result<Option<Arc<dyn Op>>> {
    if shape.iter().all(|dim| dim.fixed().is_some()) {
        return Ok(None);
    }
    Ok(Some(Arc::new(op(b.resolve_shape(shape)?))))
}

fn operands<'a, const N: usize>(inputs: &[&'a Type]) -> Result<[&'a Type; N]> {
    inputs.try_into().map_err(|_| error!(Invalid, "it takes {N} inputs, not {}", inputs.len()))
}

/// Splits off a last input that may be missing.
fn operands_and_option<'a, const N: usize>(inputs: &[&'a Type]) -> Result<([&'a Type; N], Option<&'a Type>)> {
    let optional = (inputs.len() == N + 1).then(|| inputs[N]);
    Ok((operands(&inputs[..inputs.len() - usize::from(optional.is_some())])?, optional))
}

fn same_dtype(inputs: &[&Type]) -> Result<DType> {
    let first = inputs.first().ok_or_else(|| error!(Invalid, "it needs an input"))?.dtype;
    for Type { dtype, .. } in inputs {
        ensure!(*dtype == first, Invalid, "the element types {first} and {dtype} must be equal; cast one of them");
    }
    Ok(first)
}

fn same_float(inputs: &[&Type]) -> Result<DType> {
    let dtype = same_dtype(inputs)?;
    ensure!(dtype.is_float(), Invalid, "it needs floats, not {dtype}; cast the input");
    Ok(dtype)
}

fn check_axis(axis: usize, ty: &Type) -> Result<()> {
    ensure!(axis < ty.rank(), Invalid, "there is no axis {axis} in a tensor of {} axes", ty.rank());
    Ok(())
}

fn expect(what: &str, actual: &Type, expected: &Type) -> Result<()> {
    ensure!(actual.agrees_with(expected), Invalid, "{what} must be {expected}, not {actual}");
    Ok(())
}
