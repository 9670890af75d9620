//! Writes a recorded model as an ONNX file, for inference.
//!
//! A transpose is written only when something needs its result, so those around convolutions and pools cancel against
//! the ones that bring them to ONNX's channels-first layout.

mod control;
mod ops;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use polyreme_core::ir::{self, Block, Dim, Operation, Program, Type, Value};
use polyreme_core::ops::{Cast, Transpose};
use polyreme_core::{Array, DType, Result, bail, error};

use super::proto::{AnyType, Attribute, Dimension, Graph, Model, Node, Opset, Shape, Tensor, TensorType, ValueInfo};
use super::{save, tensor};
use crate::{Note, Stored};

const OPSET: i64 = 20;

/// Writes what the results of `program` need. `weight` gives the value of each variable.
///
/// With no `path`, it only finds out whether it could.
pub fn export(
    program: &Program,
    weight: &dyn Fn(&str) -> Option<Stored>,
    note: &Note,
    path: Option<&Path>,
) -> Result<()> {
    let program = polyreme_core::passes::prune(program.clone());
    let taken = program.inputs().iter().map(|input| input.name.clone()).collect();
    let mut exporter = Exporter {
        program: &program,
        weight,
        graph: Graph::default(),
        values: HashMap::new(),
        variables: HashSet::new(),
        taken,
        count: 0,
    };
    exporter.block(program.main())?;
    for &result in &program.main().results {
        let output = exporter.result(result, "output");
        exporter.graph.outputs.push(output);
    }
    let model = Model {
        ir_version: 9,
        producer: "polyreme".to_owned(),
        producer_version: env!("CARGO_PKG_VERSION").to_owned(),
        opsets: vec![Opset { domain: String::new(), version: OPSET }],
        graph: Graph { name: "model".to_owned(), ..exporter.graph },
        ..Model::default()
    };
    path.map_or(Ok(()), |path| save::write(model, path, note, save::MAX_BYTES))
}

fn info(name: &str, ty: &Type) -> ValueInfo {
    let axis = |dim: &Dim| Dimension {
        size: dim.fixed().map(|size| size as i64),
        name: matches!(dim, Dim::Named(_)).then(|| dim.to_string()),
    };
    let tensor = TensorType {
        element: tensor::code(ty.dtype),
        shape: Some(Shape { axes: ty.shape.iter().map(axis).collect() }),
    };
    ValueInfo {
        name: name.to_owned(),
        ty: Some(AnyType { tensor: Some(tensor), ..AnyType::default() }),
        ..ValueInfo::default()
    }
}

struct Exporter<'a> {
    program: &'a Program,
    weight: &'a dyn Fn(&str) -> Option<Stored>,
    graph: Graph,
    /// For each value, a tensor of the file, and the transpose of it that the value is.
    values: HashMap<Value, (String, Option<Transpose>)>,
    variables: HashSet<String>,
    taken: HashSet<String>,
    count: usize,
}

impl Exporter<'_> {
    fn block(&mut self, block: &Block) -> Result<()> {
        for node in &block.nodes {
            let written = match &node.operation {
                Operation::Input(index) => Ok(self.input(block, *index, node.outputs[0])),
                Operation::Constant(array) => Ok(self.constant(array)),
                Operation::Load(id) => self.variable(&self.program.variable(*id).name),
                Operation::Cond | Operation::While if !node.outputs.is_empty() => {
                    self.control(node).and(Ok(String::new()))
                }
                Operation::Compute(_) => self.op(node).and(Ok(String::new())),
                _ => Err(error!(Invalid, "ONNX has nothing like it; save the weights as .safetensors")),
            };
            let name = written
                .map_err(|error| error.context(format!("cannot export {}{}", node.operation.name(), node.origin)))?;
            self.values.entry(node.outputs[0]).or_insert((name, None));
        }
        Ok(())
    }

    /// An input that is only converted, as bytes of text are to tokens, takes the type that the model computes in.
    fn input(&mut self, block: &Block, index: usize, value: Value) -> String {
        let ir::Input { name, ty, .. } = &self.program.inputs()[index];
        let mut users = block
            .nodes
            .iter()
            .filter(|node| node.inputs.contains(&value))
            .map(|node| node.op::<Cast>().map(|cast| cast.to));
        let converted =
            users.next().flatten().filter(|to| users.next().is_none() && !(ty.dtype == DType::U8 && to.is_float()));
        self.graph.inputs.push(info(name, &Type::new(converted.unwrap_or(ty.dtype), ty.shape.clone())));
        name.clone()
    }

    /// Gives a value a name of its own, as an output of a graph needs.
    fn result(&mut self, value: Value, stem: &str) -> ValueInfo {
        let source = self.name(value);
        let name = self.fresh(stem);
        self.graph.nodes.push(Node::new("Identity", vec![source], vec![name.clone()], Vec::new()));
        info(&name, self.program.ty(value))
    }

    /// Names all outputs of a node.
    fn outputs(&mut self, node: &ir::Node) -> Vec<String> {
        let names: Vec<String> = node.outputs.iter().map(|_| self.fresh("val")).collect();
        self.values.extend(node.outputs.iter().zip(&names).map(|(&value, name)| (value, (name.clone(), None))));
        names
    }

    fn variable(&mut self, name: &str) -> Result<String> {
        if self.variables.insert(name.to_owned()) {
            let Some(stored) = (self.weight)(name) else {
                bail!(Invalid, "the variable {name:?} is no weight of the model")
            };
            self.taken.insert(name.to_owned());
            self.graph.initializers.push(Tensor::of_stored(name, &stored));
        }
        Ok(name.to_owned())
    }

    fn fresh(&mut self, stem: &str) -> String {
        let mut name = stem.to_owned();
        while stem == "val" && name == stem || !self.taken.insert(name.clone()) {
            self.count += 1;
            name = format!("{stem}_{}", self.count);
        }
        name
    }

    fn constant(&mut self, array: &Array) -> String {
        let name = self.fresh("val");
        self.graph.initializers.push(Tensor::new(&name, array));
        name
    }

    fn list(&mut self, numbers: impl IntoIterator<Item = i64>) -> String {
        let numbers: Vec<i64> = numbers.into_iter().collect();
        self.constant(&Array::new(&[numbers.len()], &numbers).expect("a short list"))
    }

    fn node(&mut self, operator: &str, inputs: Vec<String>, attributes: Vec<Attribute>) -> String {
        let output = self.fresh("val");
        self.graph.nodes.push(Node::new(operator, inputs, vec![output.clone()], attributes));
        output
    }

    /// The tensor that is `value` under one more transpose.
    fn transposed(&mut self, value: Value, transpose: Option<&Transpose>) -> String {
        let (name, pending) = self.values[&value].clone();
        let whole =
            pending.as_ref().zip(transpose).map(|(first, then)| first.then(then)).or(pending).or(transpose.cloned());
        match whole.filter(|whole| !whole.axes.is_sorted()) {
            Some(whole) => self.node("Transpose", vec![name], vec![Attribute::of_ints("perm", whole.axes)]),
            None => name,
        }
    }

    fn name(&mut self, value: Value) -> String {
        let name = self.transposed(value, None);
        self.values.insert(value, (name.clone(), None));
        name
    }
}
