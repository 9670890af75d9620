//! Writes a model: a trained one as its own file with new weights, in inference mode.

use std::collections::HashSet;
use std::io::Write;
use std::path::Path;

use polyreme_core::{Array, Result};
use prost::Message;

use super::Network;
use super::import::cone;
use super::proto::{Entry, Graph, Model, Tensor};
use crate::{Note, file};

/// The most that the protobuf libraries of other readers take.
pub(super) const MAX_BYTES: usize = i32::MAX as usize;

impl Network {
    /// This model with other elements in the initializers that `weight` gives an array for.
    pub fn with_weights<'a>(&self, weight: impl Fn(&str) -> Option<&'a Array>) -> Result<Self> {
        let mut network = self.clone();
        for tensor in &mut network.model.graph.initializers {
            weight(&tensor.name).map_or(Ok(()), |array| tensor.replace(array))?;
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
                side.write_all(&raw)?;
                file::check_unchanged(&raw).map_err(std::io::Error::other)?;
                let entries =
                    [("location", name.clone()), ("offset", offset.to_string()), ("length", raw.len().to_string())];
                (tensor.location, tensor.external) =
                    (1, entries.map(|(key, value)| Entry { key: key.to_owned(), value }).into());
                offset += raw.len();
            }
            Ok(())
        })?;
    }
    let bytes = model.encode_to_vec();
    tensors(&mut model.graph).into_iter().try_for_each(|tensor| file::check_unchanged(&tensor.raw))?;
    file::write(path, |file| file.write_all(&bytes))
}

#[cfg(test)]
mod tests {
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
