//! A checksum of all that a model computes with, other than its weights. Checkpoints hold it, so it must not change.
//!
//! Each value's checksum is made of its node's operator, attributes and inputs. So the names of inner values, the order
//! of nodes, and nodes that no output needs make no difference.

use std::collections::HashMap;

use crc32fast::Hasher;
use polyreme_core::Result;

use super::Network;
use super::proto::{Attribute, Graph, Node, Tensor};
use crate::file;

impl Network {
    /// A checksum of its constants, attributes and wiring, in subgraphs too. Of a weight, only the name counts.
    pub fn digest(&self, is_weight: &dyn Fn(&str) -> bool) -> Result<u32> {
        Digest { is_weight, scopes: Vec::new() }.graph(self.graph())
    }
}

struct Digest<'a> {
    is_weight: &'a dyn Fn(&str) -> bool,
    /// The checksums of the values of the graph at hand, and of those around it.
    scopes: Vec<HashMap<&'a str, u32>>,
}

impl<'a> Digest<'a> {
    fn graph(&mut self, graph: &'a Graph) -> Result<u32> {
        let depth = self.scopes.len();
        let mut given = HashMap::new();
        for (position, input) in graph.inputs.iter().enumerate() {
            // Data is bound to a model's inputs by name, and to a subgraph's by position.
            let identity = if depth == 0 { input.name.clone() } else { format!("{depth} {position}") };
            given.insert(input.name.as_str(), of_parts(["input", &identity]));
        }
        for tensor in &graph.initializers {
            let is_weight = depth == 0 && (self.is_weight)(&tensor.name);
            let checksum = if is_weight { of_parts(["weight", &tensor.name]) } else { of_tensor(tensor)? };
            given.insert(tensor.name.as_str(), checksum);
        }

        self.scopes.push(given);
        for node in &graph.nodes {
            let checksum = self.node(node)?;
            for (position, output) in node.outputs.iter().enumerate().filter(|(_, output)| !output.is_empty()) {
                let own = if position == 0 { checksum } else { of_numbers([checksum, position as u32]) };
                self.scopes[depth].insert(output, own);
            }
        }

        let checksum = of_numbers(graph.outputs.iter().map(|output| self.value(&output.name)));
        self.scopes.pop();
        Ok(checksum)
    }

    /// 0 for an input that is left out.
    fn value(&self, name: &str) -> u32 {
        self.scopes.iter().rev().find_map(|scope| scope.get(name)).copied().unwrap_or(0)
    }

    fn node(&mut self, node: &'a Node) -> Result<u32> {
        if node.operator == "Identity" {
            return Ok(self.value(node.input(0)));
        }
        // Exporters write the same constant as a node or as an initializer.
        if node.operator == "Constant"
            && let Some(tensor) = node.attribute("value").and_then(|value| value.tensor.as_ref())
        {
            return of_tensor(tensor);
        }

        let mut attributes: Vec<&Attribute> = node.attributes.iter().collect();
        attributes.sort_by_key(|attribute| &attribute.name);

        let mut parts = vec![of_parts([&node.operator])];
        parts.extend(node.inputs.iter().map(|input| self.value(input)));
        for attribute in attributes {
            parts.push(self.attribute(attribute)?);
        }
        Ok(of_numbers(parts))
    }

    fn attribute(&mut self, attribute: &'a Attribute) -> Result<u32> {
        let mut parts = vec![
            of_parts([&attribute.name]),
            of_parts(attribute.int.iter().chain(&attribute.ints).map(|int| int.to_le_bytes())),
            of_parts(attribute.float.iter().chain(&attribute.floats).map(|float| float.to_le_bytes())),
            of_parts(attribute.text.iter().chain(&attribute.texts)),
        ];
        if let Some(tensor) = &attribute.tensor {
            parts.push(of_tensor(tensor)?);
        }
        if let Some(graph) = &attribute.graph {
            parts.push(self.graph(graph)?);
        }
        Ok(of_numbers(parts))
    }
}

fn of_tensor(tensor: &Tensor) -> Result<u32> {
    let shape = of_parts(tensor.sizes.iter().map(|size| size.to_le_bytes()));
    let elements = of_parts([&tensor.raw].into_iter().chain(&tensor.texts));
    file::check_unchanged(&tensor.raw)?;
    file::give_back(&tensor.raw);
    Ok(of_numbers([tensor.element as u32, shape, elements]))
}

fn of_parts(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> u32 {
    let mut crc = Hasher::new();
    for part in parts {
        crc.update(&(part.as_ref().len() as u64).to_le_bytes());
        crc.update(part.as_ref());
    }
    crc.finalize()
}

/// A CRC is linear, so without the multiplication a change that comes along two paths could cancel itself.
fn of_numbers(numbers: impl IntoIterator<Item = u32>) -> u32 {
    of_parts(numbers.into_iter().map(|number| number.wrapping_mul(0x9e37_79b1).to_le_bytes()))
}

#[cfg(test)]
mod tests {
    use polyreme_core::Array;

    use super::super::proto::ValueInfo;
    use super::*;

    fn node(operator: &str, inputs: &[&str], output: &str, attributes: Vec<Attribute>) -> Node {
        Node::new(operator, inputs.iter().map(|&name| name.into()).collect(), vec![output.into()], attributes)
    }

    fn scalar(name: &str, value: f32) -> Tensor {
        Tensor::new(name, &Array::scalar(value))
    }

    fn graph(initializers: Vec<Tensor>, nodes: Vec<Node>) -> Graph {
        let output = ValueInfo { name: nodes[nodes.len() - 1].output(0).into(), ..ValueInfo::default() };
        Graph { initializers, nodes, outputs: vec![output], ..Graph::default() }
    }

    fn branch(constant: f32) -> Attribute {
        let inner = graph(vec![scalar("k", constant)], vec![node("Add", &["e", "k"], "sum", Vec::new())]);
        Attribute { name: "then_branch".into(), graph: Some(inner), ..Attribute::default() }
    }

    fn constant_node(output: &str, value: f32) -> Node {
        let tensor = Some(Box::new(scalar("", value)));
        node("Constant", &[], output, vec![Attribute { name: "value".into(), tensor, ..Attribute::default() }])
    }

    /// That of a small model with the weight `w`, after a change.
    fn digest(change: fn(&mut Graph)) -> u32 {
        let nodes = vec![
            constant_node("n", 3.0),
            node("Sub", &["w", "c"], "d", Vec::new()),
            node("Pad", &["d", "n"], "e", vec![Attribute::of_text("mode", "edge")]),
            node("If", &["c"], "y", vec![branch(4.0)]),
        ];
        let mut model = graph(vec![scalar("w", 1.0), scalar("c", 2.0)], nodes);
        change(&mut model);
        Digest { is_weight: &|name| name == "w", scopes: Vec::new() }.graph(&model).unwrap()
    }

    #[test]
    fn it_stays_as_checkpoints_have_it() {
        assert_eq!(format!("{:08x}", digest(|_| {})), "cf2156c3");
    }

    #[test]
    fn whatever_changes_the_function_counts() {
        let changes: [fn(&mut Graph); 5] = [
            |graph| graph.initializers[1] = scalar("c", 9.0),
            |graph| graph.nodes[0] = constant_node("n", 9.0),
            |graph| graph.nodes[1].inputs.reverse(),
            |graph| graph.nodes[2].attributes[0] = Attribute::of_text("mode", "reflect"),
            |graph| graph.nodes[3].attributes[0] = branch(9.0),
        ];
        for (number, change) in changes.into_iter().enumerate() {
            assert_ne!(digest(change), digest(|_| {}), "change {number}");
        }
    }

    #[test]
    fn weights_names_and_unused_nodes_do_not_count() {
        let changes: [fn(&mut Graph); 3] = [
            |graph| graph.initializers[0] = scalar("w", 9.0),
            |graph| graph.nodes.insert(0, constant_node("unused", 9.0)),
            |graph| {
                graph.nodes.remove(0);
                graph.nodes[1].inputs[1] = "renamed".into();
                graph.initializers.push(scalar("renamed", 3.0));
            },
        ];
        for (number, change) in changes.into_iter().enumerate() {
            assert_eq!(digest(change), digest(|_| {}), "change {number}");
        }
    }
}
