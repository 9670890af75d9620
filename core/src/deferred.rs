//! First values that are made only where and when they are needed, so that a place never holds another's weights.

use std::collections::HashMap;
use std::sync::Arc;

use crate::device::Device;
use crate::evaluate;
use crate::ir::{Node, Operation, Part, Program, StoredAs, Type, Value};
use crate::{Array, DType, Result};

/// An array that is the same each time it is made.
#[derive(Clone)]
pub struct Deferred {
    pub(crate) ty: Type,
    /// How its source has the elements. `None` if it is the array itself that is kept.
    pub stored_as: Option<StoredAs>,
    pub(crate) is_zeros: bool,
    make: Arc<Make>,
}

type Make = dyn Fn(&Part) -> Result<Array> + Send + Sync;

impl Deferred {
    /// What `make` gives, which is of this type.
    pub fn new(ty: Type, make: impl Fn() -> Result<Array> + Send + Sync + 'static) -> Self {
        Self::in_parts(ty, move |part| part.cut(&make()?))
    }

    /// The same, where a part can be made without the rest.
    pub fn in_parts(ty: Type, make: impl Fn(&Part) -> Result<Array> + Send + Sync + 'static) -> Self {
        Self { ty, stored_as: Some(StoredAs::Computed), is_zeros: false, make: Arc::new(make) }
    }

    /// The same in another element type. A frozen weight may then still be kept in the 16 bits of its source.
    pub fn cast(self, dtype: DType) -> Self {
        if self.ty.dtype == dtype {
            return self;
        }
        let stored_as = if self.ty.dtype == DType::Bf16 { StoredAs::Bf16 } else { StoredAs::Computed };
        let ty = Type::new(dtype, self.ty.shape.clone());
        let make = move |part: &Part| {
            let in_source = |ty: &Type| Type::new(self.ty.dtype, ty.shape.clone());
            let part = Part { whole: in_source(&part.whole), ty: in_source(&part.ty), ..part.clone() };
            self.make_part(&part)?.cast(dtype)
        };
        Self { stored_as: Some(stored_as), ..Self::in_parts(ty, make) }
    }

    /// Only a part of it.
    pub fn part(self, part: Part) -> Self {
        Self {
            stored_as: self.stored_as,
            is_zeros: self.is_zeros,
            ..Self::new(part.ty.clone(), move || self.make_part(&part))
        }
    }

    /// Zeros.
    pub fn zeros(ty: Type) -> Self {
        Self { is_zeros: true, ..Self::in_parts(ty, Part::zeros) }
    }

    /// What a start-up program stores in each variable. It has only constants, ops with a kernel, and stores.
    pub fn stores<'a>(program: &'a Program, host: &'a Arc<dyn Device>) -> impl Iterator<Item = (&'a str, Self)> {
        let nodes = program.main.nodes.iter();
        let makers = nodes.clone().filter_map(|node| Some((*node.outputs.first()?, node.clone())));
        let makers: Arc<HashMap<Value, Node>> = Arc::new(makers.collect());
        nodes.filter_map(move |node| {
            let Operation::Store(id) = node.operation else { return None };
            let variable = program.variable(id);
            let value = node.inputs[0];
            let makers = makers.clone();
            let host = host.clone();
            Some((&*variable.name, Self::new(variable.ty.clone(), move || compute(&makers, value, &*host))))
        })
    }

    /// Its type.
    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// Makes it.
    pub fn make(&self) -> Result<Array> {
        self.make_part(&Part::all(&self.ty))
    }

    /// Makes a part of it.
    pub fn make_part(&self, part: &Part) -> Result<Array> {
        (self.make)(part)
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
