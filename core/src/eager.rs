//! Eager mode: the same ops, kernels and gradient rules, one call at a time.
//!
//! Each call builds a program of a few nodes and runs it at once. If a gradient may be asked for, its results keep that
//! program and its arrays, and the backward pass differentiates it as any other.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::at_once::{evaluate, evaluate_on_all_cores};
use crate::device::Device;
use crate::ir::{Builder, Operation, Origin, Value, describe};
use crate::ops::Binary;
use crate::passes::pull_back;
use crate::{Array, Result, bail, ensure};

/// An array, and how it was computed from leaves. Clones are the same tensor.
#[derive(Clone)]
pub struct Eager(Arc<Cell>);

/// A tensor that may have been freed.
#[derive(Clone)]
pub struct WeakEager(Weak<Cell>);

impl WeakEager {
    /// The tensor, if anything still has it.
    pub fn upgrade(&self) -> Option<Eager> {
        self.0.upgrade().map(Eager)
    }
}

struct Cell {
    array: Array,
    history: Option<(Arc<Invocation>, Value)>,
    /// For a leaf: the sum of the gradients so far.
    gradient: Option<Mutex<Option<Array>>>,
}

/// A tensor's place in the backward pass: the number of the call that made it, and its identity.
type Turn = (Option<u64>, *const Cell);

struct Invocation {
    /// Later calls have larger numbers.
    number: u64,
    builder: Builder,
    arrays: HashMap<Value, Array>,
    /// The inputs that lead to a leaf.
    inputs: Vec<(Value, Eager)>,
}

/// Without recursion, because a history is as long as the computation.
impl Drop for Invocation {
    fn drop(&mut self) {
        let mut pending = std::mem::take(&mut self.inputs);
        while let Some((_, input)) = pending.pop() {
            if let Some(mut call) = Arc::into_inner(input.0).and_then(|cell| Arc::into_inner(cell.history?.0)) {
                pending.append(&mut call.inputs);
            }
        }
    }
}

impl Eager {
    /// A tensor without a history. A `leaf` collects its gradient.
    pub fn new(array: Array, leaf: bool) -> Self {
        Self(Arc::new(Cell { array, history: None, gradient: leaf.then(Mutex::default) }))
    }

    /// A handle that does not keep it.
    pub fn downgrade(&self) -> WeakEager {
        WeakEager(Arc::downgrade(&self.0))
    }

    /// Its elements.
    pub fn array(&self) -> &Array {
        &self.0.array
    }

    /// Whether it is a leaf, or is computed from one.
    pub fn is_tracked(&self) -> bool {
        self.0.history.is_some() || self.0.gradient.is_some()
    }

    /// Whether both are the same tensor.
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// The gradient that a leaf has collected.
    pub fn gradient(&self) -> Option<MutexGuard<'_, Option<Array>>> {
        Some(self.0.gradient.as_ref()?.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Runs the nodes that `build` adds for `inputs`.
    pub fn apply(
        device: &dyn Device,
        origin: Origin,
        inputs: &[&Self],
        build: impl FnOnce(&mut Builder, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Self>> {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        let mut builder = Builder::fixed();
        let mut arrays = HashMap::new();
        builder.origin = origin;
        let values: Vec<Value> = inputs.iter().map(|input| builder.constant(input.array().clone())).collect();
        let outputs = build(&mut builder, &values)?;
        compute(device, &builder, &mut arrays, &outputs)?;
        let inputs: Vec<(Value, Self)> = values
            .into_iter()
            .zip(inputs)
            .filter(|(_, input)| input.is_tracked())
            .map(|(value, &input)| (value, input.clone()))
            .collect();
        let call = Arc::new(Invocation { number: CALLS.fetch_add(1, Ordering::Relaxed), builder, arrays, inputs });
        let output = |value: Value| {
            let array = call.arrays[&value].clone();
            let history = (array.dtype().is_float() && !call.inputs.is_empty()).then(|| (call.clone(), value));
            Self(Arc::new(Cell { array, history, gradient: None }))
        };
        Ok(outputs.into_iter().map(output).collect())
    }

    /// Adds the gradient of this scalar to each leaf that it is computed from.
    pub fn backward(&self, device: &dyn Device) -> Result<()> {
        for (leaf, gradient) in self.gradients(device, &|tensor| tensor.0.gradient.is_some())? {
            add(device, &mut leaf.gradient().expect("a leaf"), gradient)?;
        }
        Ok(())
    }

    /// The gradient of this scalar for each `wanted` tensor in its history.
    pub fn gradients(&self, device: &dyn Device, wanted: &dyn Fn(&Self) -> bool) -> Result<Vec<(Self, Array)>> {
        let ty = self.array().ty();
        ensure!(
            ty.rank() == 0 && ty.dtype.is_float(),
            Invalid,
            "only a float scalar has gradients, not {ty}; take its mean or sum"
        );
        // By the call that made the tensor, so that all uses of a tensor come before its own turn. Leaves come last.
        let mut pending: BTreeMap<Turn, (Self, Option<Array>)> = BTreeMap::new();
        let key = |tensor: &Self| (tensor.0.history.as_ref().map(|(call, _)| call.number), Arc::as_ptr(&tensor.0));
        pending.insert(key(self), (self.clone(), Some(Array::from_f64s(ty.dtype, &[], &[1.0])?)));
        let mut found = Vec::new();
        while let Some((&(number, _), _)) = pending.last_key_value() {
            let turn = pending.split_off(&(number, std::ptr::null())).into_values();
            let mut turn: Vec<(Self, Array)> = turn.filter_map(|(tensor, sum)| Some((tensor, sum?))).collect();
            turn.sort_by_key(|(tensor, _)| tensor.0.history.as_ref().map(|&(_, value)| value));
            if let Some((call, _)) = turn.first().and_then(|(tensor, _)| tensor.0.history.as_ref()) {
                for (input, gradient) in call.pull_back(device, &turn)? {
                    add(device, &mut pending.entry(key(input)).or_insert_with(|| (input.clone(), None)).1, gradient)?;
                }
            }
            found.extend(turn.into_iter().filter(|(tensor, _)| wanted(tensor)));
        }
        Ok(found)
    }
}

impl Invocation {
    fn pull_back(&self, device: &dyn Device, outputs: &[(Eager, Array)]) -> Result<Vec<(&Eager, Array)>> {
        let mut b = self.builder.clone();
        let mut arrays = self.arrays.clone();
        let seed =
            |(output, gradient): &(Eager, Array)| Some((output.0.history.as_ref()?.1, b.constant(gradient.clone())));
        let seeds: Vec<(Value, Value)> = outputs.iter().filter_map(seed).collect();
        let parts = pull_back(&mut b, &seeds, &self.inputs.iter().map(|&(value, _)| value).collect::<Vec<_>>())?;
        compute(device, &b, &mut arrays, &parts.iter().flatten().copied().collect::<Vec<_>>())?;
        Ok(self
            .inputs
            .iter()
            .zip(parts)
            .filter_map(|((_, input), part)| Some((input, arrays[&part?].clone())))
            .collect())
    }
}

fn add(device: &dyn Device, sum: &mut Option<Array>, term: Array) -> Result<()> {
    *sum = Some(match sum.clone() {
        Some(earlier) => evaluate(device, &Binary::Add, &[earlier, term])?.remove(0),
        None => term,
    });
    Ok(())
}

/// Runs the nodes that `wanted` need and that have not run.
fn compute(device: &dyn Device, b: &Builder, arrays: &mut HashMap<Value, Array>, wanted: &[Value]) -> Result<()> {
    let needed = b.ancestors(wanted);
    for node in b.nodes().iter().filter(|node| node.outputs.iter().any(|output| needed.contains(output))) {
        if arrays.contains_key(&node.outputs[0]) {
            continue;
        }
        let inputs: Vec<Array> = node.inputs.iter().map(|input| arrays[input].clone()).collect();
        let outputs = match &node.operation {
            Operation::Constant(array) => Ok(vec![array.clone()]),
            Operation::Compute(op) => evaluate_on_all_cores(device, &**op, &inputs),
            other => bail!(
                Invalid,
                "{}{} needs a recorded program; make its tensors on a Graph::new()",
                other.name(),
                node.origin
            ),
        };
        let name = || {
            describe(
                node.operation.name(),
                &node.inputs.iter().map(|&input| b.ty(input)).collect::<Vec<_>>(),
                &node.origin,
            )
        };
        arrays.extend(
            node.outputs.iter().copied().zip(outputs.map_err(|error| error.context(format!("{} failed", name())))?),
        );
    }
    Ok(())
}
