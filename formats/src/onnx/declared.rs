//! Follows the element types that are held in wider ones through a graph, since a value's own type does not tell them.
//!
//! With them, `CastLike` knows what it casts to, and integers wrap around where their own type would.

use std::cell::RefCell;
use std::collections::HashMap;

use polyreme_core::Result;
use polyreme_core::ir::Value;

use super::call::Call;
use super::proto::{Graph, Node};
use super::tensor::{self, narrow};

/// The operators whose integers may outgrow their type, and then wrap around.
const WRAPPING: [&str; 20] = [
    "Abs",
    "Add",
    "BitShift",
    "BitwiseNot",
    "CumProd",
    "CumSum",
    "Div",
    "Einsum",
    "Gemm",
    "MatMul",
    "Mul",
    "Neg",
    "PRelu",
    "ReduceL1",
    "ReduceProd",
    "ReduceSum",
    "ReduceSumSquare",
    "ScatterElements",
    "ScatterND",
    "Sub",
];

/// Those whose integers stop at the ends of their type.
const SATURATING: [&str; 3] = ["ReduceMax", "ReduceMin", "Resize"];

/// The ONNX type of each name so far, if that is held in a wider one.
#[derive(Default)]
pub(super) struct NarrowTypes(RefCell<HashMap<String, i64>>);

impl NarrowTypes {
    /// Notes the types of a graph's inputs and initializers.
    pub fn declare(&self, graph: &Graph) {
        for input in &graph.inputs {
            let ty = input.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
            self.set(&input.name, ty.map(|ty| ty.element.into()));
        }
        for tensor in &graph.initializers {
            self.set(&tensor.name, Some(tensor.element.into()));
        }
    }

    /// Notes the type of one of a node's outputs, and gives the output within that type.
    pub fn settle(&self, c: &Call, index: usize, output: Value) -> Result<Value> {
        let is_held = |&code: &i64| tensor::dtype(code).is_ok_and(|dtype| dtype == c.dtype(output));
        let code = self.of_output(c.node, index).filter(is_held);
        self.set(c.node.output(index), code);
        let Some(code) = code else { return Ok(output) };

        let operator = c.node.operator.as_str();
        if operator == "CastLike" {
            narrow::cast(c, c.x()?, code)
        } else if WRAPPING.contains(&operator) {
            narrow::wrap(c, output, code)
        } else if SATURATING.contains(&operator) {
            narrow::saturate(c, output, code)
        } else {
            Ok(output)
        }
    }

    /// A name that another subgraph has used before loses the type that it had there.
    fn set(&self, name: &str, code: Option<i64>) {
        let is_narrow = |&code: &i64| tensor::dtype(code).is_ok_and(|dtype| i64::from(tensor::code(dtype)) != code);
        match code.filter(is_narrow) {
            Some(code) if !name.is_empty() => self.0.borrow_mut().insert(name.to_owned(), code),
            _ => self.0.borrow_mut().remove(name),
        };
    }

    fn get(&self, name: &str) -> Option<i64> {
        self.0.borrow().get(name).copied()
    }

    /// Most operators give the type of their first input.
    fn of_output(&self, node: &Node, index: usize) -> Option<i64> {
        if node.subgraphs().next().is_some() {
            // The node's outputs are the last of its subgraph's.
            return node.subgraphs().find_map(|graph| {
                let own = (graph.outputs.len() + index).checked_sub(node.outputs.len())?;
                self.get(&graph.outputs.get(own)?.name)
            });
        }
        if let Some(named) = node.attribute("to").or(node.attribute("dtype")) {
            return named.int;
        }
        match (node.operator.as_str(), index) {
            ("Constant" | "ConstantOfShape", _) => Some(node.attribute("value")?.tensor.as_ref()?.element.into()),
            ("ArgMax" | "ArgMin" | "NonZero" | "SequenceLength" | "Shape" | "Size", _) => None,
            ("LayerNormalization" | "MaxPool" | "TopK" | "Unique", 1..) => None,
            ("CastLike" | "Where", _) => self.get(node.input(1)),
            ("OneHot", _) => self.get(node.input(2)),
            _ => self.get(node.input(0)),
        }
    }
}
