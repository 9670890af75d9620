//! A graph that is an attribute of a node: importing it once, or once for each trip.

use polyreme_core::ir::{Builder, Value};
use polyreme_core::{DType, Result, ensure, error};

use super::Call;
use super::sequence::stack;
use crate::onnx::call::position;
use crate::onnx::names::{Item, Names};
use crate::onnx::proto::Graph;
use crate::onnx::{Axis, Port};

pub(super) struct Subgraph<'a, 'c> {
    c: &'a Call<'c>,
    pub graph: &'c Graph,
}

impl<'a, 'c> Subgraph<'a, 'c> {
    pub fn of(c: &'a Call<'c>, attribute: &str) -> Result<Self> {
        let graph = c.node.attribute(attribute).and_then(|attribute| attribute.graph.as_ref());
        Ok(Self { c, graph: graph.ok_or_else(|| error!(Data, "it has no {attribute}"))? })
    }

    /// Adds its nodes for these arguments, and gives its results.
    pub fn call(&self, b: &mut Builder, arguments: &[Item]) -> Result<Vec<Item>> {
        let inputs = &self.graph.inputs;
        ensure!(
            inputs.len() == arguments.len(),
            Data,
            "its subgraph takes {} inputs, not {}",
            inputs.len(),
            arguments.len()
        );
        let mut names = Names::inside(self.c.names);
        for (input, argument) in inputs.iter().zip(arguments) {
            names.set(&input.name, argument.clone());
        }

        let origin = b.origin.clone();
        let results = self.c.importer.items(b, self.graph, &mut names, &self.graph.output_names());
        b.origin = origin;
        results
    }

    /// The same, where all results must be tensors.
    pub fn tensors(&self, b: &mut Builder, arguments: &[Item]) -> Result<Vec<Value>> {
        let results = self.call(b, arguments)?;
        results.iter().zip(&self.graph.outputs).map(|(result, output)| result.tensor(&output.name)).collect()
    }

    /// Calls `trip` with 0, 1 and so on, until it gives false or `certain` trips have been made.
    pub fn unroll(&self, certain: Option<usize>, mut trip: impl FnMut(usize) -> Result<bool>) -> Result<()> {
        let work = &self.c.importer.work;
        let mut cheapest = usize::MAX;
        work.unrolling(certain.unwrap_or(1), || {
            for number in 0..certain.unwrap_or(usize::MAX) {
                let before = work.nodes();
                work.add_nodes(1)?;
                if !trip(number)? {
                    break;
                }
                // One trip that takes another branch than the rest must not make the estimate too high.
                cheapest = cheapest.min(work.nodes() - before);
                if let Some(trips) = certain.filter(|_| number > 0) {
                    work.expect_nodes(cheapest.saturating_mul(trips - number - 1))?;
                }
            }
            Ok(())
        })
    }

    /// What each trip has given for one of its outputs, stacked. With no trips, the declared type tells the shape.
    pub fn stacked(&self, output: usize, rows: &[Value], axis: i64) -> Result<Value> {
        if !rows.is_empty() {
            return stack(self.c, rows, axis);
        }
        let port = Port::new(&self.graph.outputs[output]);
        let size = |axis: &Axis| if let Axis::Fixed(size) = axis { *size } else { 0 };
        let mut sizes = Vec::from_iter(port.shape.iter().flatten().map(size));
        sizes.insert(position(axis, sizes.len() + 1)?, 0);
        self.c.b().fill(port.dtype.unwrap_or(DType::F32), &sizes, 0.0)
    }
}
