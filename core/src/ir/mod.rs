//! The intermediate representation: typed, single-assignment, with nested blocks.
//!
//! A value is defined once, before its uses, and is visible in its own block only: a nested block gets all that it
//! needs as arguments. State lives in variables, which are read and written by nodes that declare that effect.

mod axes;
mod builder;
mod channel;
mod control;
mod part;
mod position;
mod print;
mod program;
mod rewriter;
mod size;
mod types;
mod undecided;
mod verify;

pub use axes::{Axes, AxisSizes};
pub use builder::Builder;
pub use channel::{Case, Communication};
pub use part::{Overlap, Part};
pub use position::{Position, Shard};
pub use program::{
    Block, Direction, Effect, Form, Input, Node, Operation, Origin, Program, Purpose, StoredAs, Value, Variable,
    VariableId,
};
pub use rewriter::{Images, Rewriter, Rule};
pub use size::{Polynomial, Size};
pub use types::{Dim, Shape, Type};
pub use verify::describe;
