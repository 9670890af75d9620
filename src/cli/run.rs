//! `polyreme run`.

use std::path::PathBuf;

use clap::Args;
use polyreme::{Array, Onnx, Result, Weights, npz};

use crate::flags::{File, LayoutFlags};

/// Runs an ONNX model once, as its file says
#[derive(Args)]
#[command(after_help = "Example:\n  polyreme run model.onnx --inputs in.npz --output out.npz")]
pub struct Run {
    /// An .onnx file
    model: PathBuf,
    /// Arrays named after the model's inputs
    #[arg(long, value_name = "IN.npz")]
    inputs: Option<PathBuf>,
    /// Gets arrays named after the model's outputs
    #[arg(long, value_name = "OUT.npz")]
    output: PathBuf,
    /// Weights in place of the file's, as .safetensors
    #[arg(long, value_name = "FILE")]
    weights: Option<PathBuf>,
    #[command(flatten)]
    layout: LayoutFlags,
}

impl Run {
    pub fn run(self) -> Result<String> {
        let inputs = [
            File::new("the model", &self.model),
            File::new("--inputs", &self.inputs),
            File::new("--weights", &self.weights),
        ];
        File::new("--output", &self.output).check_apart(&inputs)?;
        let model = self
            .weights
            .iter()
            .try_fold(Onnx::load(&self.model)?, |model, path| model.with_weights(&Weights::load(path)?))?;
        let inputs = self.inputs.map_or(Ok(Vec::new()), npz::load)?;
        let inputs: Vec<(&str, &Array)> = inputs.iter().map(|(name, array)| (name.as_str(), array)).collect();
        let outputs = model.run(&inputs, &self.layout.layout()?)?;
        npz::save(&self.output, &outputs)?;
        Ok(outputs
            .iter()
            .map(|(name, array)| format!("{}  {array:?}", name.escape_debug()))
            .collect::<Vec<_>>()
            .join("\n"))
    }
}
