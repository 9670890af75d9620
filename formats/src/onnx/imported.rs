//! A model as one op of a recorded program. Its nodes replace it when the program is lowered.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use polyreme_core::compiler::BATCH;
use polyreme_core::device::Device;
use polyreme_core::ir::{Axes, AxisSizes, Builder, Dim, Shape, Size, Type, Value};
use polyreme_core::ops::{Op, Squashing};
use polyreme_core::passes::prune;
use polyreme_core::{DType, Error, ErrorKind, Result, ensure};

use super::batch::{Rebatch, first_to_mix_rows};
use super::import::{Importer, Mode, Names};
use super::{Axis, Network};

/// What is wanted of a model.
pub struct Wanted {
    /// The tensor that is the op's first output.
    pub output: String,
    /// Whether that is the loss.
    pub is_loss: bool,
    /// The op's inputs, but for the last, which is the key of random draws: the model's inputs, and then weights.
    /// The first axis of each of the model's inputs is the batch. Any other may have a name too.
    pub inputs: Vec<(String, Type)>,
    /// In training, the weights that learn, and the running means of batch norms that do so without weights.
    pub learning: Option<HashSet<String>>,
    /// The running statistics whose new values are the op's other outputs.
    pub statistics: Vec<String>,
    /// The first stream of random draws.
    pub stream: u64,
    /// The sizes that batches will have.
    pub batch_sizes: Vec<usize>,
}

/// The op.
pub struct Imported {
    network: Arc<Network>,
    device: Arc<dyn Device>,
    wanted: Wanted,
    rebatch: Rebatch,
    outputs: Vec<Type>,
    /// Why its result for one row depends on the other rows, in a way that shards cannot follow.
    pub mixing: Option<String>,
    /// What has made its output, if that is probabilities.
    pub squashing: Option<Squashing>,
    /// Whether its output is a mean over something that is counted in the data. That count is then its last output.
    pub has_count: bool,
}

/// What a trial import has shown.
struct Trial {
    /// With a name or nothing where a size depends on what is fed.
    outputs: Vec<Type>,
    mixing: Option<String>,
    squashing: Option<Squashing>,
    has_count: bool,
}

/// The size of a free axis in a trial. It only decides comparisons, such as that of a length with a table of positions.
const EXAMPLE: usize = 2;

impl Imported {
    /// How many streams of random draws it may use.
    pub const STREAMS: u64 = 1 << 32;

    /// Imports the model without running it, to learn the type of its output and what is wrong with it.
    pub fn new(network: Arc<Network>, device: Arc<dyn Device>, wanted: Wanted) -> Result<Self> {
        let declared = network.inputs().iter().find_map(|input| match input.shape.as_ref()?.first()? {
            Axis::Fixed(rows) => Some(*rows),
            Axis::Free(_) => None,
        });
        let rebatch = Rebatch::survey(declared);
        let mut op = Self {
            network,
            device,
            wanted,
            rebatch,
            outputs: Vec::new(),
            mixing: None,
            squashing: None,
            has_count: false,
        };
        let trial = match op.survey() {
            Ok(trial) => trial,
            Err(error) => op.without_survey(error)?,
        };
        let Trial { mut outputs, mixing, squashing, has_count } = trial;
        if has_count {
            outputs.push(Type::fixed(DType::F64, &[]));
        }
        Ok(Self { outputs, mixing, squashing, has_count, ..op })
    }

    fn survey(&mut self) -> Result<Trial> {
        let keeps_batch = |trial: &Result<Trial>| {
            trial.as_ref().is_ok_and(|trial| trial.outputs[0].shape.first().is_none_or(|dim| dim.fixed().is_none()))
        };
        let trial = self.trial(&self.rebatch, None);
        if self.rebatch.declared.is_none() && !keeps_batch(&trial) {
            // A shape such as [1, -1] may be meant as it is. Since that does not work out, its 1 is a batch.
            let as_one = Rebatch::survey(Some(1));
            let again = self.trial(&as_one, None);
            if keeps_batch(&again) {
                self.rebatch = as_one;
                return again;
            }
        }
        trial
    }

    /// For a model that cannot keep its batch free, because its survey has failed with `error`. It may still run on
    /// the sizes that batches will have.
    fn without_survey(&mut self, error: Error) -> Result<Trial> {
        self.rebatch.forget_counts();
        let sizes = &self.wanted.batch_sizes;
        let as_declared = !sizes.is_empty() && sizes.iter().all(|&size| Some(size) == self.rebatch.declared);
        if as_declared {
            self.rebatch = Rebatch::as_written();
        } else if error.kind() == ErrorKind::Setting {
            return Err(self.with_hint(error));
        }
        let on_rows = |&rows: &usize| self.trial(&self.rebatch.for_rows(rows.into()), Some(rows));
        let trials = sizes.iter().map(on_rows).collect::<Result<Vec<_>>>();
        let mut trial = trials.map_err(|error| self.with_hint(error))?.into_iter().next().ok_or(error.clone())?;
        if let Some(leading) = trial.outputs[0].shape.first_mut() {
            *leading = if *leading == sizes[0].into() { Dim::Named(BATCH) } else { Dim::Unknown };
        }
        if !as_declared {
            trial.mixing = Some("the model computes with the number of a batch's rows".to_owned());
        }
        Ok(trial)
    }

    fn with_hint(&self, error: Error) -> Error {
        let works = |&rows: &usize| self.trial(&Rebatch::as_written(), Some(rows)).is_ok();
        let mut message = error.to_string();
        if let Some(rows) = self.rebatch.declared.filter(works) {
            message += &format!(
                "\n  the file is made for batches of {rows}, which it can still train on: --batch-size {rows} --drop-last"
            );
        }
        Error::new(if error.kind() == ErrorKind::Setting { ErrorKind::Data } else { error.kind() }, message)
    }

    /// Imports the model for batches of `rows`, or else of any size. Other named axes stay free if they can.
    fn trial(&self, rebatch: &Rebatch, rows: Option<usize>) -> Result<Trial> {
        let dims = self.wanted.inputs.iter().flat_map(|(_, ty)| ty.shape.iter());
        let names = dims.filter_map(|dim| if let Dim::Named(name) = *dim { Some(name) } else { None });
        let mut example: AxisSizes = names.map(|name| (name, EXAMPLE)).collect();
        let largest_batch = self.wanted.batch_sizes.iter().fold(EXAMPLE, |largest, &size| largest.max(size));
        example.insert(BATCH, rows.unwrap_or(largest_batch));
        let axes = Arc::new(Axes::new(example, |name| name != BATCH || rows.is_none()));

        let mut b = Builder::lowering(axes.clone());
        let mut inputs = Vec::new();
        for (name, ty) in &self.wanted.inputs {
            inputs.push(b.feed(name, Type::new(ty.dtype, b.resolve_shape(&ty.shape)?))?);
        }
        inputs.push(b.feed("", Type::fixed(DType::I64, &[2]))?);
        let outputs = self.import(&mut b, &inputs, rebatch)?;
        let squashing = b.squashing(outputs[0]);
        let has_count = self.wanted.is_loss && b.counted_divisor(outputs[0]).is_some();
        let program = prune(b.finish(&outputs)?);

        let mixing = first_to_mix_rows(&program);
        let recorded = |&dim: &Dim| {
            let name = axes.free().iter().find(|&&name| Size::of(dim) == Some(Size::free(name)));
            name.map_or(dim.fixed().map_or(Dim::Unknown, Dim::Fixed), |&name| Dim::Named(name))
        };
        let recorded_type = |ty: &Type| Type::new(ty.dtype, ty.shape.iter().map(recorded).collect::<Shape>());
        Ok(Trial {
            outputs: program.types_of(&outputs).into_iter().map(recorded_type).collect(),
            mixing: mixing.map(|node| format!("{}{} mixes the rows of a batch", node.operation.name(), node.origin)),
            squashing,
            has_count,
        })
    }

    fn import(&self, b: &mut Builder, inputs: &[Value], rebatch: &Rebatch) -> Result<Vec<Value>> {
        let Wanted { output, learning, statistics, stream, .. } = &self.wanted;
        let mut names = Names::default();
        self.wanted.inputs.iter().zip(inputs).for_each(|((name, _), &value)| names.set(name, value));
        let mode = learning.as_ref().map_or(Mode::Inference, Mode::Training);
        let mut importer = Importer::new(&self.network, &*self.device, mode, (inputs[inputs.len() - 1], *stream));
        importer.rebatch = Some(rebatch);
        let mut outputs = importer.graph(b, self.network.graph(), &mut names, &[output])?;
        for name in statistics {
            outputs.push(importer.statistic(name, &names)?);
        }
        Ok(outputs)
    }
}

impl fmt::Debug for Imported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Imported {{ file: {:?} }}", self.network.file)
    }
}

impl Op for Imported {
    fn name(&self) -> &str {
        "onnx"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        ensure!(inputs.len() == self.wanted.inputs.len() + 1, Invalid, "it was prepared for other inputs");
        Ok(self.outputs.clone())
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        let batched = self.wanted.inputs.iter().position(|(_, ty)| !ty.shape.is_fixed());
        let rows = batched.map_or(Dim::Fixed(1), |input| b.shape(inputs[input])[0]);
        let mut outputs = self.import(b, inputs, &self.rebatch.for_rows(rows))?;
        if self.has_count {
            let count = b.counted_divisor(outputs[0]).unwrap_or_else(|| b.scalar(DType::F64, 1.0));
            let count = b.reshape(count, &Shape::default())?;
            outputs.push(b.cast(count, DType::F64)?);
        }
        if self.wanted.is_loss && self.outputs[0].shape.is_fixed() {
            outputs[0] = b.estimated_by_shard(outputs[0])?;
        }
        Ok(Some(outputs))
    }

    fn attributes(&self) -> Option<String> {
        Some(format!("{{ nodes: {} }}", self.network.outline))
    }
}
