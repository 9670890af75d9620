//! A checked ONNX file, what it takes and gives, and the program that runs it as it is written.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::path::Path;

use polyreme_core::device::Device;
use polyreme_core::ir::{Builder, Program, Type};
use polyreme_core::{Array, DType, Result, bail, ensure};
use prost::Message;

use super::check::{MAX_DEPTH, check};
use super::import::{Importer, Mode, Names, cone};
use super::proto::{Graph, Model, ValueInfo, lookup};
use super::tensor::{self, SideFiles};
use super::{functions, operators, scikit};
use crate::{Note, file};

/// The opsets whose operators are known to mean what is implemented here.
const OPSETS: RangeInclusive<i64> = 1..=28;

/// The size of an axis, as a file declares it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Axis {
    /// A number.
    Fixed(usize),
    /// Any size. The name may be empty.
    Free(String),
}

/// An input or output of a model.
#[derive(Clone, Debug)]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type, if it is a tensor of a supported one.
    pub dtype: Option<DType>,
    /// Its axes, if they are declared.
    pub shape: Option<Vec<Axis>>,
}

impl Port {
    pub(super) fn new(info: &ValueInfo) -> Self {
        let ty = info.ty.as_ref().and_then(|ty| ty.tensor.as_ref());
        let axis = |axis: &super::proto::Dimension| match axis.size.map(usize::try_from) {
            Some(Ok(size)) => Axis::Fixed(size),
            _ => Axis::Free(axis.name.clone().unwrap_or_default()),
        };
        Self {
            name: info.name.clone(),
            dtype: ty.and_then(|ty| tensor::dtype(ty.element.into()).ok()),
            shape: ty.and_then(|ty| ty.shape.as_ref()).map(|shape| shape.axes.iter().map(axis).collect()),
        }
    }

    /// Whether an array of `sizes` fits its axes from `first` on.
    pub fn admits(&self, first: usize, sizes: &[usize]) -> bool {
        let fits = |(axis, &size): (&Axis, &usize)| matches!(axis, Axis::Free(_)) || *axis == Axis::Fixed(size);
        self.shape
            .as_ref()
            .is_none_or(|axes| axes.len() == first + sizes.len() && axes[first..].iter().zip(sizes).all(fits))
    }
}

/// Its type, as in `f32[batch, 10]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axis = |axis: &Axis| match axis {
            Axis::Fixed(size) => size.to_string(),
            Axis::Free(name) if name.is_empty() => "?".to_owned(),
            Axis::Free(name) => name.escape_debug().to_string(),
        };
        let axes =
            self.shape.as_ref().map_or("..".to_owned(), |axes| axes.iter().map(axis).collect::<Vec<_>>().join(", "));
        write!(f, "{}[{axes}]", self.dtype.map_or("unsupported".to_owned(), |dtype| dtype.to_string()))
    }
}

/// An ONNX model whose tensors are whole and whose graph is well formed. Its weights stay mapped.
#[derive(Clone)]
pub struct Network {
    pub(super) model: Model,
    /// The version of the standard operators.
    pub opset: i64,
    /// The name of its file.
    pub file: String,
    /// What Polyreme noted when it saved the file.
    pub note: Note,
    /// The number of its nodes, and a checksum of their operators and numbers. Checkpoints hold it, so it must not change.
    pub outline: String,
}

fn outline(graph: &Graph) -> String {
    let mut crc = crc32fast::Hasher::new();
    for node in &graph.nodes {
        crc.update(node.operator.as_bytes());
        for attribute in &node.attributes {
            attribute.int.iter().chain(&attribute.ints).for_each(|int| crc.update(&int.to_le_bytes()));
            attribute.float.iter().chain(&attribute.floats).for_each(|float| crc.update(&float.to_le_bytes()));
        }
    }
    format!("{} with checksum {:08x}", graph.nodes.len(), crc.finalize())
}

impl Network {
    /// Reads a model and its side files.
    pub fn read(path: &Path) -> Result<Self> {
        file::read_as(path, file::Wanted::Model, |bytes| {
            let mut model = Model::decode(bytes).map_err(|cause| match cause.to_string() {
                cause if cause.contains("recursion limit") => {
                    polyreme_core::error!(Data, "its subgraphs nest deeper than the limit of {MAX_DEPTH}")
                }
                cause => file::damaged("an ONNX model", cause),
            })?;
            functions::expand(&mut model)?;
            let opset = model.opsets.iter().find(|opset| opset.is_standard()).map(|opset| opset.version);
            let Some(opset) =
                opset.or(model.opsets.first().map(|_| *OPSETS.end())).filter(|_| !model.graph.outputs.is_empty())
            else {
                return Err(file::damaged("an ONNX model", "it has no outputs or no opset"));
            };
            let outline = outline(&model.graph);
            check(&mut model.graph, &mut SideFiles::new(path))?;
            if model.producer == scikit::PRODUCER {
                scikit::spell_as_softmax(&mut model.graph);
            }
            let note = Note::parse(lookup(&model.metadata, Note::KEY))?;
            Ok(Self {
                model,
                opset,
                note,
                outline,
                file: path.file_name().unwrap_or_default().to_string_lossy().into_owned(),
            })
        })
    }

    pub(super) fn graph(&self) -> &Graph {
        &self.model.graph
    }

    /// What must be fed. Old files also list their weights as inputs; those are left out.
    pub fn inputs(&self) -> Vec<Port> {
        let weights: HashSet<&String> = self.graph().initializers.iter().map(|tensor| &tensor.name).collect();
        self.graph().inputs.iter().filter(|input| !weights.contains(&input.name)).map(Port::new).collect()
    }

    /// What it gives.
    pub fn outputs(&self) -> Vec<Port> {
        self.graph().outputs.iter().map(Port::new).collect()
    }

    /// The program that made it.
    pub fn producer(&self) -> String {
        format!("{} {}", self.model.producer, self.model.producer_version).trim().to_owned()
    }

    /// Everything that its outputs need and that cannot be run, a line each.
    pub fn unsupported(&self) -> Vec<String> {
        self.unsupported_for(&self.graph().output_names())
    }

    fn unsupported_for(&self, outputs: &[&str]) -> Vec<String> {
        let mut found = Vec::new();
        if !OPSETS.contains(&self.opset) {
            found.push(format!("opset {}: the newest that is supported is {}", self.opset, OPSETS.end()));
        }
        let untyped = self.inputs_of(outputs).into_iter().filter(|input| input.dtype.is_none());
        found.extend(untyped.map(|input| format!("the input {:?}: it is not a tensor of numbers", input.name)));
        operators::find_unsupported(self.graph(), outputs, self.opset, &mut found);
        found
    }

    /// The inputs that these tensors are computed from.
    pub fn inputs_of(&self, outputs: &[&str]) -> Vec<Port> {
        let (_, needed) = cone(self.graph(), outputs);
        self.inputs().into_iter().filter(|input| needed.contains(&*input.name)).collect()
    }

    /// Refuses a model whose outputs need anything unsupported, and lists it all.
    pub fn check_supported(&self) -> Result<()> {
        self.refuse(&self.unsupported())
    }

    /// The same for one tensor, which need not be an output. What it is not computed from does not matter.
    pub fn check_supported_for(&self, output: &str) -> Result<()> {
        self.refuse(&self.unsupported_for(&[output]))
    }

    fn refuse(&self, unsupported: &[String]) -> Result<()> {
        ensure!(
            unsupported.is_empty(),
            Data,
            "cannot run {}, because these are not supported:\n  {}",
            self.file,
            unsupported.join("\n  ")
        );
        Ok(())
    }

    /// The program that gives all outputs as the file says, for these very inputs, and what to feed it.
    ///
    /// Inputs of another element type are converted if no number changes, or from one float type to another.
    pub fn program(&self, device: &dyn Device, given: &[(&str, &Array)]) -> Result<(Program, Vec<(String, Array)>)> {
        self.check_supported()?;
        self.import(device, given, false).or_else(|_| self.import(device, given, true))
    }

    fn import(
        &self,
        device: &dyn Device,
        given: &[(&str, &Array)],
        follow_inputs: bool,
    ) -> Result<(Program, Vec<(String, Array)>)> {
        let mut b = Builder::fixed();
        let mut names = Names::default();
        let mut feeds = Vec::new();
        let mut values = HashMap::new();
        let outputs = self.graph().output_names();
        let required = self.inputs_of(&outputs);
        for port in self.graph().inputs.iter().map(Port::new) {
            let Some((_, array)) = given.iter().find(|(name, _)| *name == port.name) else {
                let given: Vec<&str> = given.iter().map(|(name, _)| *name).collect();
                ensure!(
                    required.iter().all(|input| input.name != port.name),
                    Data,
                    "{} needs the input {:?}, {port}, but was given {given:?}",
                    self.file,
                    port.name
                );
                continue;
            };
            let array = convert(&port, array)?;
            let value = b.feed(&port.name, Type::fixed(array.dtype(), array.shape()))?;
            names.set(&port.name, value);
            values.insert(value, array.clone());
            feeds.push((port.name, array));
        }
        let key = b.constant(Array::zeros(DType::I64, &[2])?);
        let results = Importer::new(self, device, Mode::AsWritten, (key, 0)).knowing(values, follow_inputs).graph(
            &mut b,
            self.graph(),
            &mut names,
            &outputs,
        )?;
        Ok((b.finish(&results)?, feeds))
    }
}

fn convert(port: &Port, array: &Array) -> Result<Array> {
    let given = Type::fixed(array.dtype(), array.shape());
    let dtype = port.dtype.unwrap_or(array.dtype());
    if port.admits(0, array.shape()) {
        let converted = array.cast(dtype)?;
        if dtype == array.dtype()
            || (dtype.is_float() && array.dtype().is_float())
            || converted.iter_f64().eq(array.iter_f64())
        {
            return Ok(converted);
        }
    }
    bail!(Data, "the input {:?} must be {port}, but it was given {given}", port.name)
}
