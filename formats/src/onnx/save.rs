//! Writes a model: a trained one as its own file with new weights, in inference mode.

use std::collections::HashSet;
use std::io::{self, Write};
use std::path::Path;

use polyreme_core::Result;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::Network;
use super::import::cone;
use super::proto::{Entry, Graph, Model, Tensor};
use crate::{Note, Stored, file};

/// The most that the protobuf libraries of other readers take.
pub(super) const MAX_BYTES: usize = i32::MAX as usize;

impl Network {
    /// This model with other elements in the initializers that `weight` gives an array for.
    pub fn with_weights(&self, weight: impl Fn(&str) -> Option<Stored>) -> Result<Self> {
        let mut network = self.clone();
        for tensor in &mut network.model.graph.initializers {
            weight(&tensor.name).map_or(Ok(()), |stored| tensor.replace(&stored))?;
        }
        Ok(network)
    }

    /// Writes it for inference.
    pub fn save(&self, path: &Path, note: &Note) -> Result<()> {
        let mut model = self.model.clone();
        // Before version 4, each initializer had to be an input too. From then on, that makes it no constant.
        if model.ir_version < 4 {
            let Graph { inputs, initializers, .. } = &mut model.graph;
            inputs.retain(|input| initializers.iter().all(|tensor| tensor.name != input.name));
            model.ir_version = 4;
        }
        for_inference(&mut model.graph);
        write(model, path, note, MAX_BYTES)
    }
}

fn for_inference(graph: &mut Graph) {
    let mut dropped = Vec::new();
    for node in &mut graph.nodes {
        node.attributes.iter_mut().filter_map(|attribute| attribute.graph.as_mut()).for_each(for_inference);
        match node.operator.as_str() {
            "Dropout" => node.inputs.truncate(2),
            "BatchNormalization" => {
                node.attributes.retain(|attribute| attribute.name != "training_mode");
                dropped.extend(node.outputs.drain(node.outputs.len().min(1)..));
            }
            _ => {}
        }
    }
    for list in [&mut graph.values, &mut graph.outputs] {
        list.retain(|info| !dropped.contains(&info.name));
    }
    // ONNX Runtime warns of each constant that nothing uses, such as the flags of the dropout nodes.
    let outputs: Vec<&str> = graph.outputs.iter().map(|output| &*output.name).collect();
    let needed: HashSet<String> = cone(graph, &outputs).1.into_iter().map(str::to_owned).collect();
    graph.nodes.retain(|node| node.outputs.iter().any(|output| needed.contains(output)));
    graph
        .initializers
        .retain(|tensor| needed.contains(&tensor.name) || graph.inputs.iter().any(|input| input.name == tensor.name));
}

/// The initializers and attributes of a graph, and of those inside it.
fn tensors(graph: &mut Graph) -> Vec<&mut Tensor> {
    let mut all = Vec::from_iter(&mut graph.initializers);
    for attribute in graph.nodes.iter_mut().flat_map(|node| &mut node.attributes) {
        all.extend(attribute.tensor.as_deref_mut());
        all.extend(attribute.graph.iter_mut().flat_map(tensors));
    }
    all
}

/// Beyond `limit` bytes, the weights go to a side file.
pub(super) fn write(mut model: Model, path: &Path, note: &Note, limit: usize) -> Result<()> {
    const PAGE: usize = 4096;
    model.metadata.retain(|entry| entry.key != Note::KEY);
    model.metadata.push(Entry { key: Note::KEY.to_owned(), value: note.to_json() });
    if model.encoded_len() > limit {
        // Never the side file of a model that is there already: that must stay whole until it is replaced.
        let name = |number| format!("{}.{number}.data", path.file_name().unwrap_or_default().to_string_lossy());
        let name =
            (1..).map(name).find(|name| !path.with_file_name(name).exists()).expect("there is no end of numbers");
        let mut offset = 0;
        file::write(&path.with_file_name(&name), |side| {
            for tensor in tensors(&mut model.graph).into_iter().filter(|tensor| tensor.raw.len() >= 1024) {
                // Readers map the file, so the format asks for each tensor to start on a page.
                let gap = usize::next_multiple_of(offset, PAGE) - offset;
                side.write_all(&[0; PAGE][..gap])?;
                offset += gap;
                let raw = std::mem::take(&mut tensor.raw);
                file::copy(&raw, side)?;
                let entries =
                    [("location", name.clone()), ("offset", offset.to_string()), ("length", raw.len().to_string())];
                tensor.location = 1;
                tensor.external = entries.map(|(key, value)| Entry { key: key.to_owned(), value }).into();
                offset += raw.len();
            }
            Ok(())
        })?;
    }
    file::write(path, |file| encode(model, file))
}

/// Encodes the initializers one at a time, so that no second copy of all is made. A message's fields may come in any order.
fn encode(mut model: Model, file: &mut impl Write) -> io::Result<()> {
    const GRAPH: u32 = 7;
    let mut graph = std::mem::take(&mut model.graph);
    let opsets = std::mem::take(&mut model.opsets);
    let metadata = std::mem::take(&mut model.metadata);
    let functions = std::mem::take(&mut model.functions);
    let empty_graph = Model::default().encode_to_vec();

    let whole_head = model.encode_to_vec();
    let mut head = whole_head.strip_suffix(&empty_graph[..]).expect("the later fields are empty").to_vec();
    encode_key(GRAPH, WireType::LengthDelimited, &mut head);
    encode_varint(graph.encoded_len() as u64, &mut head);
    file.write_all(&head)?;

    let initializers = std::mem::take(&mut graph.initializers);
    let others = Graph { nodes: std::mem::take(&mut graph.nodes), ..Graph::default() };
    let each = initializers.into_iter().map(|tensor| Graph { initializers: vec![tensor], ..Graph::default() });
    for mut part in [others].into_iter().chain(each).chain([graph]) {
        file.write_all(&part.encode_to_vec())?;
        for tensor in tensors(&mut part) {
            file::give_back(&tensor.raw);
            file::check_unchanged(&tensor.raw).map_err(io::Error::other)?;
        }
    }
    file.write_all(&Model { opsets, metadata, functions, ..Model::default() }.encode_to_vec()[empty_graph.len()..])
}

#[cfg(test)]
mod tests {
    use polyreme_core::Array;

    use super::super::proto::{Opset, ValueInfo};
    use super::*;

    #[test]
    fn a_model_beyond_the_limit_comes_back_from_a_side_file_of_its_own() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("model.onnx");
        let weights =
            [("a", 1f32), ("b", 2.0)].map(|(name, x)| Tensor::new(name, &Array::new(&[300], &[x; 300]).unwrap()));
        let graph = Graph {
            initializers: weights.to_vec(),
            outputs: vec![ValueInfo { name: "a".into(), ..Default::default() }],
            ..Default::default()
        };
        let model = Model { graph, opsets: vec![Opset { domain: String::new(), version: 20 }], ..Default::default() };
        for side in ["model.onnx.1.data", "model.onnx.2.data"] {
            write(model.clone(), &path, &Note::default(), 1000)?;
            assert_eq!(folder.path().join(side).metadata().unwrap().len(), 4096 + 1200);
            assert_eq!(Network::read(&path)?.model.graph.initializers, weights);
        }
        Ok(())
    }
}
