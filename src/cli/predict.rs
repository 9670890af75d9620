//! `polyreme predict`.

use std::path::PathBuf;

use clap::Args;
use polyreme::{Error, ErrorKind, Result};

use crate::data::DataFlags;
use crate::flags::{Chosen, File, LayoutFlags, ModelFlags};
use crate::progress::Progress;

/// Writes a model's answer for each sample; what was done to the training data is done to this
#[derive(Args)]
#[command(after_help = "Examples:
  polyreme predict trained.onnx --data photos/ --output answers.csv
  polyreme predict mlp --weights houses.safetensors --data new.csv --output prices.csv")]
pub struct Predict {
    /// An .onnx file, or mlp, cnn, resnet or gpt
    model: String,
    /// A .csv file, with the column prediction, and the columns that the model does not take
    #[arg(long, value_name = "FILE", requires = "data")]
    output: PathBuf,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    model_flags: ModelFlags,
    #[command(flatten)]
    pub layout: LayoutFlags,
}

impl Predict {
    pub fn run(self) -> Result<String> {
        File::new("--output", &self.output).check_apart(&[File::new("--data", &self.data.data)])?;
        let layout = self.layout.layout()?;
        let model = self.model_flags.model(&self.model)?;
        if self.model_flags.weights.is_none() && matches!(model, Chosen::BuiltIn(_)) {
            return Err(Error::new(
                ErrorKind::Setting,
                "a built-in model needs --weights, as train --save has written them",
            ));
        }
        let mut opener = self.data.opener(&model, &self.model_flags)?;
        opener.options = opener.options.for_prediction();
        let data = opener.data()?;
        let loader = self.data.loader(data.test().unwrap_or(&data).clone(), &model);

        let mut progress = Progress::default();
        let evaluator = self.model_flags.evaluator(model)?.layout(layout).on_event(|event| progress.show(event));
        let samples = evaluator.predict(loader, &self.output)?;
        Ok(format!("wrote {samples} predictions to {}", self.output.display()))
    }
}
