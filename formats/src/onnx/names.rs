//! What the names of a graph stand for while it is imported.

use std::collections::HashMap;
use std::rc::Rc;

use polyreme_core::ir::Value;
use polyreme_core::{Result, bail};

/// One of ONNX's values. Only tensors reach the program: the length of a sequence, and whether an optional value is
/// there, are known on import.
#[derive(Clone)]
pub(super) enum Item {
    Tensor(Value),
    Sequence(Rc<[Value]>),
    /// An optional value that is not there. One that is there is that value.
    Absent,
}

impl From<Value> for Item {
    fn from(value: Value) -> Self {
        Self::Tensor(value)
    }
}

impl From<Vec<Value>> for Item {
    fn from(elements: Vec<Value>) -> Self {
        Self::Sequence(elements.into())
    }
}

impl Item {
    pub fn is_tensor(&self) -> bool {
        matches!(self, Self::Tensor(_))
    }

    /// `name` is for the error.
    pub fn tensor(&self, name: &str) -> Result<Value> {
        match self {
            Self::Tensor(value) => Ok(*value),
            Self::Sequence(_) => bail!(Data, "{name:?} is a sequence, where only a tensor is supported"),
            Self::Absent => bail!(Data, "{name:?} is an empty optional value, where a tensor is needed"),
        }
    }
}

/// The value of each name that a graph can see.
#[derive(Default)]
pub(super) struct Names<'a> {
    own: HashMap<String, Item>,
    outer: Option<&'a Names<'a>>,
}

impl<'a> Names<'a> {
    pub fn inside(outer: &'a Names<'a>) -> Self {
        Self { own: HashMap::new(), outer: Some(outer) }
    }

    pub fn set(&mut self, name: &str, item: impl Into<Item>) {
        self.own.insert(name.to_owned(), item.into());
    }

    /// Whether this graph itself has set a name.
    pub fn has(&self, name: &str) -> bool {
        self.own.contains_key(name)
    }

    pub fn item(&self, name: &str) -> Result<&Item> {
        match (self.own.get(name), self.outer) {
            (Some(item), _) => Ok(item),
            (None, Some(outer)) => outer.item(name),
            (None, None) => bail!(Data, "nothing gives {name:?}"),
        }
    }

    /// The value of a tensor.
    pub fn get(&self, name: &str) -> Result<Value> {
        self.item(name)?.tensor(name)
    }
}
