//! Ops that a user's crate defines.

use std::fmt;
use std::sync::Arc;

use polyreme_core::device::{Kernel, Launch};
use polyreme_core::ir::{Builder, Node, Operation, Type, Value};
use polyreme_core::ops::{Backward, Gradients, Op};
use polyreme_core::{bail, ensure, error};

use crate::tensor::Content;
use crate::{DType, Dim, Element, Graph, Result, Tensor};

/// An op of your own, which [`Tensor::custom`] applies, eagerly or in a program.
///
/// It must be a pure function, because it may be run again, or not at all if nothing needs it. Replicas and shards each
/// run it on their own rows, so it must not mix the rows of a batch. It runs on one thread of the host; a GPU waits for
/// that, with a warning.
///
/// ```
/// use polyreme::{Array, Buffers, CustomOp, Result, Tensor};
///
/// struct Cube;
///
/// impl CustomOp for Cube {
///     fn name(&self) -> &str {
///         "cube"
///     }
///
///     fn run(&self, buffers: &mut Buffers) -> Result<()> {
///         let (x, y) = (buffers.input::<f32>(0)?, buffers.output::<f32>(0)?);
///         y.iter_mut().zip(x).for_each(|(y, x)| *y = x * x * x);
///         Ok(())
///     }
///
///     fn gradient(&self, inputs: &[Tensor], _: &[Tensor], gradients: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
///         let slope = (inputs[0].pow(2)? * 3)?;
///         Ok(vec![Some((slope * &gradients[0])?)])
///     }
/// }
///
/// let x = Tensor::from(Array::new(&[2], &[1f32, 2.0])?).requires_grad()?;
/// let total = Tensor::custom(Cube, &[&x])?[0].sum_all()?;
/// assert_eq!(total.gradients(&[&x])?[0].to_array()?.as_slice::<f32>()?, [3.0, 12.0]);
/// # Ok::<(), polyreme::Error>(())
/// ```
pub trait CustomOp: Send + Sync + 'static {
    /// Its name in errors, printed programs and traces.
    fn name(&self) -> &str;

    /// The types of its outputs, or what is wrong with its inputs. By default it has one, like the first input.
    ///
    /// An axis such as `"batch"` has only a name at first, so this is asked again when all sizes are known.
    fn outputs(&self, inputs: &[TensorType]) -> Result<Vec<TensorType>> {
        Ok(inputs[..1].to_vec())
    }

    /// Computes the outputs. An error or a panic here fails the run, with the op's name and line.
    fn run(&self, buffers: &mut Buffers<'_>) -> Result<()>;

    /// The gradient of each input, or `None` for zero, from the inputs, the outputs and the outputs' `gradients`.
    /// It is written with any ops on those tensors, custom ones too. By default there is none, and asking is an error.
    ///
    /// It cannot have inputs, variables, weights, random draws, channels or gradients of its own.
    fn gradient(&self, inputs: &[Tensor], outputs: &[Tensor], gradients: &[Tensor]) -> Result<Vec<Option<Tensor>>> {
        let _ = (inputs, outputs, gradients);
        bail!(Invalid, "it has no gradient; implement CustomOp::gradient, or detach its inputs")
    }
}

/// The element type and shape of an input or output of a [`CustomOp`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TensorType {
    /// The type of its elements.
    pub dtype: DType,
    /// Its axes.
    pub shape: Vec<Dim>,
}

impl TensorType {
    /// A type of this element type and shape.
    pub fn new(dtype: DType, shape: &[Dim]) -> Self {
        Self { dtype, shape: shape.to_vec() }
    }
}

/// The memory of one run of a [`CustomOp`]. Nothing is copied, and the last axis runs fastest.
pub struct Buffers<'a> {
    launch: &'a Launch<'a>,
    kernel: &'a CustomKernel,
    /// A bit for each output that has been handed out.
    taken: u64,
}

const MAX_OUTPUTS: usize = u64::BITS as usize;

fn pick<'a>(ports: &'a [Port], what: &str, index: usize) -> Result<&'a Port> {
    ports
        .get(index)
        .ok_or_else(|| error!(Invalid, "it has no {what} {index}: there are {}, counted from 0", ports.len()))
}

fn check<T: Element>(ports: &[Port], what: &str, index: usize) -> Result<()> {
    let dtype = pick(ports, what, index)?.dtype;
    ensure!(dtype == T::DTYPE, Invalid, "it asks for {what} {index} as {}, but that is {dtype}", T::DTYPE);
    Ok(())
}

impl<'a> Buffers<'a> {
    /// The elements of an input.
    pub fn input<T: Element>(&self, index: usize) -> Result<&'a [T]> {
        check::<T>(&self.kernel.inputs, "input", index)?;
        Ok(bytemuck::checked::cast_slice(self.launch.input::<u8>(index)))
    }

    /// The sizes of an input's axes.
    pub fn input_shape(&self, index: usize) -> Result<&'a [usize]> {
        Ok(&pick(&self.kernel.inputs, "input", index)?.sizes)
    }

    /// The elements of an output, which start as zeros. Each output is handed out once.
    pub fn output<T: Element>(&mut self, index: usize) -> Result<&'a mut [T]> {
        check::<T>(&self.kernel.outputs, "output", index)?;
        ensure!(self.taken >> index & 1 == 0, Invalid, "it asks for output {index} twice; keep the first slice");
        self.taken |= 1 << index;
        let output = self.launch.output::<u8>(index);
        // SAFETY: this is the only slice of that output, which overlaps no input.
        Ok(bytemuck::checked::cast_slice_mut(unsafe { output.write(0, output.len()) }))
    }
}

impl fmt::Debug for Buffers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffers").field("inputs", &self.kernel.inputs).field("outputs", &self.kernel.outputs).finish()
    }
}

impl Tensor {
    /// Applies an op of your own to one or more tensors, and gives its outputs.
    #[track_caller]
    pub fn custom(op: impl CustomOp, inputs: &[&Self]) -> Result<Vec<Self>> {
        let Some((first, others)) = inputs.split_first() else { bail!(Invalid, "{} needs an input", op.name()) };
        first.record_all(others, |b, inputs| b.apply_all(Custom(Arc::new(op)), inputs))
    }
}

struct Custom(Arc<dyn CustomOp>);

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Custom")
    }
}

impl Op for Custom {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let outputs = self.0.outputs(&Vec::from_iter(inputs.iter().map(|ty| TensorType::new(ty.dtype, &ty.shape))))?;
        let outputs = Vec::from_iter(outputs.iter().map(|ty| Type::new(ty.dtype, &ty.shape[..])));
        ensure!((1..=MAX_OUTPUTS).contains(&outputs.len()), Invalid, "it must have 1 to {MAX_OUTPUTS} outputs");
        let is_fixed = inputs.iter().any(|ty| !ty.shape.is_fixed()) || outputs.iter().all(|ty| ty.shape.is_fixed());
        ensure!(is_fixed, Invalid, "the sizes of its outputs must follow from those of its inputs");
        Ok(outputs)
    }

    /// Its author has been promised numbers for all sizes.
    fn resolve(&self, b: &Builder, inputs: &[Value]) -> Result<Option<Arc<dyn Op>>> {
        for &input in inputs {
            b.sizes(input);
        }
        Ok(None)
    }

    /// The rule is written in tensors, so a graph borrows the builder for it.
    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let or_zeros = |(&output, gradient): (&Value, &Option<Value>)| {
            gradient.map_or_else(|| b.fill(b.dtype(output), &b.sizes(output), 0.0), Ok)
        };
        let (given, graph): (Vec<Value>, _) =
            (at.outputs.iter().zip(at.gradients).map(or_zeros).collect::<Result<_>>()?, Graph::new());
        let [inputs, outputs, given] = [at.inputs, at.outputs, &given].map(|values| {
            Vec::from_iter(values.iter().map(|&value| Tensor::new(graph.clone(), Content::Traced(value))))
        });
        graph.state().is_gradient_rule = true;
        std::mem::swap(b, &mut graph.state().main);
        let parts: Result<Gradients> = self.0.gradient(&inputs, &outputs, &given).and_then(|parts| {
            ensure!(
                parts.len() == inputs.len(),
                Invalid,
                "its rule gives {} gradients for {} inputs",
                parts.len(),
                inputs.len()
            );
            parts.iter().map(|part| part.as_ref().map(|part| part.value_in(&graph)).transpose()).collect()
        });
        std::mem::swap(b, &mut graph.state().main);

        let parts = parts?;
        let is_gradient = |node: &Node| matches!(node.operation, Operation::Gradients);
        let used = b.ancestors(&Vec::from_iter(parts.iter().flatten().copied()));
        ensure!(
            !used.iter().filter_map(|&value| b.producer(value)).any(|node| node.contains(&is_gradient)),
            Invalid,
            "a gradient rule cannot take gradients itself; write the derivative out"
        );
        Ok(parts)
    }

    fn host_kernel(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Box<dyn Kernel>> {
        let [inputs, outputs] = [inputs, outputs]
            .map(|types| types.iter().map(|ty| Port { dtype: ty.dtype, sizes: ty.shape.sizes() }).collect());
        Some(Box::new(CustomKernel { op: self.0.clone(), inputs, outputs }))
    }
}

#[derive(Debug)]
struct Port {
    dtype: DType,
    sizes: Vec<usize>,
}

struct CustomKernel {
    op: Arc<dyn CustomOp>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

impl Kernel for CustomKernel {
    fn run(&self, launch: &Launch) -> Result<()> {
        for output in (0..self.outputs.len()).map(|index| launch.output::<u8>(index)) {
            // SAFETY: nothing else has the outputs yet.
            unsafe { output.write(0, output.len()) }.fill(0);
        }
        self.op.run(&mut Buffers { launch, kernel: self, taken: 0 })
    }
}
