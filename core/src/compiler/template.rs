//! Compiled programs whose free axes are still symbols, and the store that keeps them.

use std::sync::Arc;

use super::{Compiled, LargeOps, Request, Share};
use crate::ir::{Axes, AxisSizes, Dim, Input, Position, Program, Type, Value};
use crate::{Result, passes};

/// How many templates a compiler keeps. The one used longest ago goes first.
const KEPT: usize = 32;

pub(super) struct Template {
    pub program: Program,
    pub is_predicate: bool,
    pub large_ops: LargeOps,
    /// Says for which sizes it is right.
    pub axes: Arc<Axes>,
}

impl Template {
    pub fn bind(&self, inputs: &[Option<Type>], sizes: &AxisSizes) -> Result<Compiled> {
        let program = if self.axes.free().is_empty() {
            self.program.clone()
        } else {
            passes::bind(&self.program, inputs, sizes.clone())?
        };
        Ok(Compiled { program, is_predicate: self.is_predicate, large_ops: self.large_ops.clone() })
    }
}

/// All that a template is made from, but for the sizes of the named axes.
#[derive(PartialEq)]
pub(super) struct Key {
    program: u64,
    fetch: Vec<Value>,
    branches: Vec<bool>,
    position: Position,
    /// The type of each input that is given, with names where the program has them.
    inputs: Vec<Option<Type>>,
}

impl Key {
    pub fn new(request: Request, share: &Share) -> Self {
        let named = |(input, given): (&Input, &Option<Type>)| {
            let given = given.as_ref()?;
            let axis = |(&declared, &given)| if matches!(declared, Dim::Named(_)) { declared } else { given };
            Some(Type { dtype: given.dtype, shape: input.ty.shape.iter().zip(&*given.shape).map(axis).collect() })
        };
        Self {
            program: request.program.id,
            fetch: request.fetch.to_vec(),
            branches: request.branches.to_vec(),
            position: share.position,
            inputs: request.program.inputs.iter().zip(&share.inputs).map(named).collect(),
        }
    }
}

#[derive(Default)]
pub(super) struct Templates {
    /// The most recently used comes last.
    kept: Vec<(Key, Template)>,
    pub made: usize,
}

impl Templates {
    pub fn find(&mut self, key: &Key, sizes: &AxisSizes) -> Option<&Template> {
        let index = self.kept.iter().rposition(|(own, template)| own == key && template.axes.admit(sizes))?;
        self.kept[index..].rotate_left(1);
        self.kept.last().map(|(_, template)| template)
    }

    pub fn keep(&mut self, key: Key, template: Template) {
        if self.kept.len() == KEPT {
            self.kept.remove(0);
        }
        self.kept.push((key, template));
        self.made += 1;
    }
}
