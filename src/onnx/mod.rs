//! Models that come as ONNX files.

mod inputs;
mod record;
mod state_dict;
mod summary;
mod warnings;

use std::path::Path;
use std::sync::Arc;

use polyreme_core::ensure;
use polyreme_core::ir::Type;
use polyreme_formats::images;
use polyreme_formats::onnx::{Axis, Float, Network, Port, Trainable};

use crate::graph::Selection;
use crate::host::cpu;
use crate::{Array, DType, DataOptions, Layout, Loss, Result, Scope, Weights};

/// A model from an ONNX file. An ordinary export for inference can be trained as it is.
///
/// ```no_run
/// use polyreme::optim::Optimizer;
/// use polyreme::{Data, DataLoader, Length, Onnx, Trainer};
///
/// Trainer::new(Onnx::load("model.onnx")?, Optimizer::adamw(1e-4))
///     .freeze("encoder.*")
///     .save("trained.onnx")
///     .fit(DataLoader::new(Data::open("train.npz")?), Length::Epochs(3))?;
/// # Ok::<(), polyreme::Error>(())
/// ```
#[derive(Clone)]
pub struct Onnx {
    trainable: Trainable,
    /// Whether the user has said that copies are meant to be.
    untied: bool,
    /// The output that the user has chosen.
    output: Option<String>,
}

impl Onnx {
    /// Reads a model and its side files. They are mapped, and what becomes of them afterwards does not reach it.
    ///
    /// A model with unsupported operators loads, and is refused when it is used.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self { trainable: Trainable::new(Network::read(path.as_ref())?)?, untied: false, output: None })
    }

    /// Chooses the output that a loss is taken of, and that [`Self::apply`] gives. By default it is the first of floats.
    pub fn output(self, name: &str) -> Result<Self> {
        Ok(Self { output: Some(self.trainable.output(Some(name))?.name), ..self })
    }

    /// Makes one weight of those that match a glob and their copies, transposed or not. An exporter may have
    /// turned a tied weight, such as an embedding that is also the last layer, into such copies.
    pub fn tie(self, glob: &str) -> Result<Self> {
        let selection = Selection::new(&[], &[glob.to_owned()])?;
        let chosen = |float: &Float| selection.learns(&float.names);
        let copies = self.trainable.copies();
        ensure!(
            copies.iter().any(|(copy, original, _)| chosen(copy) || chosen(original)),
            Setting,
            "no weight that matches {glob:?} has a copy; inspect the model to see those that do"
        );
        Ok(Self { trainable: self.trainable.tie(chosen)?, ..self })
    }

    /// Gives each user of the weights that match a glob a copy of its own. An exporter may have merged layers that
    /// started out equal, as those of a fresh `nn.TransformerEncoder` do.
    pub fn untie(self, glob: &str) -> Result<Self> {
        let selection = Selection::new(&[], &[glob.to_owned()])?;
        let trainable = self.trainable.untie(|float| selection.learns(&float.names))?;
        ensure!(
            trainable.floats.len() > self.trainable.floats.len(),
            Setting,
            "no weight that matches {glob:?} has several users"
        );
        Ok(Self { trainable, untied: true, ..self })
    }

    /// The model with these weights in place of the file's. Each must be one of the model's, by its name in the file
    /// or in [`Self::state_dict`].
    pub fn with_weights(self, weights: &Weights) -> Result<Self> {
        let weights = self.file_weights(&weights.into())?;
        let fit = |name: &String| {
            let float = self.trainable.floats.iter().find(|float| float.names[0] == *name);
            let float = float.ok_or_else(|| {
                polyreme_core::error!(
                    Data,
                    "{} has no weight {name:?}; are the weights of another model?",
                    self.network().file
                )
            })?;
            let ty = Type::fixed(float.stored.dtype(), float.stored.shape());
            Ok((name.to_owned(), weights.matching(name, &ty)?.make()?))
        };
        let fitted: Weights = weights.values.keys().map(fit).collect::<Result<_>>()?;
        let mut network = self.network().with_weights(|name| Some(fitted.get(name)?.clone().into()))?;
        network.note = weights.note.or(&network.note).clone();
        Ok(Self { trainable: Trainable::new(network)?, ..self })
    }

    /// Runs the model once, as its file and the ONNX specification say, and gives all its outputs by name.
    /// It runs in this process alone.
    pub fn run(&self, inputs: &[(&str, &Array)], layout: &Layout) -> Result<Vec<(String, Array)>> {
        let (program, feeds) = self.network().program(&*cpu()?, inputs)?;
        let feeds: Vec<(&str, &Array)> = feeds.iter().map(|(name, array)| (name.as_str(), array)).collect();
        let mut team = layout.first_place().team()?;
        let outputs = team.run(&program, &mut Scope::new().places, &feeds, &program.main().results)?.values()?;
        Ok(self.network().outputs().into_iter().map(|port| port.name).zip(outputs.iter().cloned()).collect())
    }

    /// The number of positions, if the first input is `[batch, positions]` and that number is fixed.
    pub fn positions(&self) -> Option<usize> {
        if let [_, Axis::Fixed(positions)] = self.network().inputs().first()?.shape.as_ref()?[..] {
            Some(positions)
        } else {
            None
        }
    }

    /// What its first input of four axes says of images.
    pub(crate) fn image_input(&self) -> Option<images::Input> {
        let shape = self.network().inputs().into_iter().filter_map(|port| port.shape).find(|shape| shape.len() == 4)?;
        let sizes =
            Vec::from_iter(shape.iter().map(|axis| if let Axis::Fixed(size) = axis { Some(*size) } else { None }));
        let is_channels = |axis: usize| matches!(sizes[axis], Some(1 | 3));
        let channels_last = is_channels(3) && !is_channels(1);
        let [channels, height, width] = if channels_last { [3, 1, 2] } else { [1, 2, 3] }.map(|axis| sizes[axis]);
        Some(images::Input {
            size: height.zip(width).map(<[usize; 2]>::from),
            channels: channels.unwrap_or(3),
            channels_last,
        })
    }

    /// Zeros for its inputs and its label, so that [`Trainer::plan`](crate::Trainer::plan) needs no data.
    pub fn blank_data(&self, rows: usize, loss: &Loss) -> Result<crate::Data> {
        self.blanks(rows, None, loss)
    }

    /// The same, where each axis that the file leaves free has this length.
    pub fn blank_data_of_length(&self, rows: usize, length: usize, loss: &Loss) -> Result<crate::Data> {
        self.blanks(rows, Some(length), loss)
    }

    fn blanks(&self, rows: usize, length: Option<usize>, loss: &Loss) -> Result<crate::Data> {
        let blank = |port: &Port, dtype: Option<DType>, dropped: usize| {
            let axes = port.shape.as_ref().and_then(|shape| shape.get(1..shape.len().checked_sub(dropped)?));
            let sizes = axes.and_then(|axes| {
                axes.iter()
                    .map(|axis| if let Axis::Fixed(size) = axis { Some(*size) } else { length })
                    .collect::<Option<Vec<_>>>()
            });
            let (sizes, dtype) = sizes.zip(dtype).ok_or_else(|| {
                polyreme_core::error!(
                    Setting,
                    "the file does not give the size of {:?}; pass --data or --context",
                    port.name
                )
            })?;
            Array::zeros(dtype, &[&[rows], &sizes[..]].concat())
        };
        let output = &self.trainable.output(self.output.as_deref())?;
        let classes = *loss == Loss::CrossEntropy;
        let label = (!matches!(loss, Loss::Output(_))).then(|| {
            Ok((
                "label".to_owned(),
                blank(output, Some(if classes { DType::I64 } else { DType::F32 }), classes.into())?,
            ))
        });
        let inputs =
            self.network().inputs().into_iter().map(|port| Ok((port.name.clone(), blank(&port, port.dtype, 0)?)));
        crate::Data::from_arrays(inputs.chain(label).collect::<Result<Vec<_>>>()?)
    }

    pub(crate) fn network(&self) -> &Arc<Network> {
        &self.trainable.network
    }

    /// Writes it, for inference.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.network().save(path.as_ref(), &self.network().note)
    }

    /// How the data that it has been trained on was read, or else the defaults.
    pub fn data_options(&self) -> DataOptions {
        DataOptions::of_note(self.network().note.clone())
    }
}
