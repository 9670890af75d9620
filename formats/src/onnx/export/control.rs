//! `cond` as `If`, and `while` as `Loop`. Weights and constants stay in the outermost graph.

use polyreme_core::ir::{self, Block, Operation, Type, Value};
use polyreme_core::{DType, Result, ensure};

use super::{Exporter, info};
use crate::onnx::proto::{Attribute, Graph, Node, ValueInfo};

impl Exporter<'_> {
    pub(super) fn control(&mut self, node: &ir::Node) -> Result<()> {
        let inputs: Vec<String> = node.inputs.iter().map(|&input| self.name(input)).collect();
        let (operator, inputs, attributes) = if let Operation::Cond = node.operation {
            let on_true = self.subgraph("then_branch", &node.blocks[0], Vec::new(), &inputs[1..], &[])?;
            (
                "If",
                inputs[..1].to_vec(),
                vec![on_true, self.subgraph("else_branch", &node.blocks[1], Vec::new(), &inputs[1..], &[])?],
            )
        } else {
            let condition = &node.blocks[0];
            let body = &node.blocks[1];
            let state = node.outputs.len();
            ensure!(
                condition.results[..] == condition.arguments[..1],
                Invalid,
                "its condition is not the first of its state"
            );
            let scalars = [DType::I64, DType::Bool].map(|dtype| Type::fixed(dtype, &[]));
            let types = scalars.iter().chain(body.arguments[..state].iter().map(|&argument| self.program.ty(argument)));
            let ports: Vec<ValueInfo> = types.map(|ty| info(&self.fresh("val"), ty)).collect();
            let arguments: Vec<String> =
                ports[2..].iter().map(|port| &port.name).chain(&inputs[state..]).cloned().collect();
            let body = self.subgraph("body", body, ports, &arguments, &body.results[..1])?;
            ("Loop", [&[String::new(), inputs[0].clone()], &inputs[..state]].concat(), vec![body])
        };
        let outputs = self.outputs(node);
        self.graph.nodes.push(Node::new(operator, inputs, outputs, attributes));
        Ok(())
    }

    /// A block as an attribute. It gives `leading`, and then the block's results.
    fn subgraph(
        &mut self,
        name: &str,
        block: &Block,
        inputs: Vec<ValueInfo>,
        arguments: &[String],
        leading: &[Value],
    ) -> Result<Attribute> {
        let outer = std::mem::take(&mut self.graph.nodes);
        self.values
            .extend(block.arguments.iter().zip(arguments).map(|(&argument, name)| (argument, (name.clone(), None))));
        self.block(block)?;
        let outputs = leading.iter().chain(&block.results).map(|&result| self.result(result, "val")).collect();
        let graph = Graph {
            name: name.to_owned(),
            nodes: std::mem::replace(&mut self.graph.nodes, outer),
            inputs,
            outputs,
            ..Graph::default()
        };
        Ok(Attribute { name: name.to_owned(), graph: Some(graph), kind: 5, ..Attribute::default() })
    }
}
