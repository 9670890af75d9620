//! First values that are made only where and when they are needed, so that a stage never holds another's weights.

use std::collections::HashMap;
use std::sync::Arc;

use crate::device::Device;
use crate::evaluate;
use crate::ir::{Node, Operation, Program, StoredAs, Type, Value};
use crate::{Array, DType, Result};

/// An array that is the same each time it is made.
#[derive(Clone)]
pub struct Deferred {
    pub(crate) ty: Type,
    /// How its source has the elements. `None` if it is the array itself that is kept.
    pub stored_as: Option<StoredAs>,
    make: Arc<dyn Fn() -> Result<Array> + Send + Sync>,
}

impl Deferred {
    /// What `make` gives, which is of this type.
    pub fn new(ty: Type, make: impl Fn() -> Result<Array> + Send + Sync + 'static) -> Self {
        Self { ty, stored_as: Some(StoredAs::Computed), make: Arc::new(make) }
    }

    /// An array in another element type.
    pub fn cast(array: Array, dtype: DType) -> Self {
        if array.dtype() == dtype {
            return array.into();
        }
        let stored_as = if array.dtype() == DType::Bf16 { StoredAs::Bf16 } else { StoredAs::Computed };
        Self { stored_as: Some(stored_as), ..Self::new(Type::fixed(dtype, array.shape()), move || array.cast(dtype)) }
    }

    /// Zeros.
    pub fn zeros(ty: Type) -> Self {
        Self::new(ty.clone(), move || Array::zeros(ty.dtype, &ty.shape.sizes()))
    }

    /// What a start-up program stores in each variable. It has only constants, ops with a kernel, and stores.
    pub fn stores<'a>(program: &'a Program, host: &'a Arc<dyn Device>) -> impl Iterator<Item = (&'a str, Self)> {
        let nodes = program.main.nodes.iter();
        let makers = nodes.clone().filter_map(|node| Some((*node.outputs.first()?, node.clone())));
        let makers: Arc<HashMap<Value, Node>> = Arc::new(makers.collect());
        nodes.filter_map(move |node| {
            let Operation::Store(id) = node.operation else { return None };
            let (variable, value, makers, host) = (program.variable(id), node.inputs[0], makers.clone(), host.clone());
            Some((&*variable.name, Self::new(variable.ty.clone(), move || compute(&makers, value, &*host))))
        })
    }

    /// Its type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// Makes it.
    pub fn make(&self) -> Result<Array> {
        (self.make)()
    }
}

impl From<Array> for Deferred {
    fn from(array: Array) -> Self {
        Self { stored_as: None, ..Self::new(array.ty(), move || Ok(array.clone())) }
    }
}

fn compute(makers: &HashMap<Value, Node>, value: Value, host: &dyn Device) -> Result<Array> {
    let node = &makers[&value];
    let inputs: Vec<Array> = node.inputs.iter().map(|&input| compute(makers, input, host)).collect::<Result<_>>()?;
    match &node.operation {
        Operation::Constant(array) => Ok(array.clone()),
        Operation::Compute(op) => Ok(evaluate(host, &**op, &inputs)?.remove(0)),
        other => unreachable!("a start-up program has no {}", other.name()),
    }
}
