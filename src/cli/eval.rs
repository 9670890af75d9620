//! `polyreme eval`.

use clap::Args;

use polyreme::{Event, Result};

use crate::data::DataFlags;
use crate::flags::{Chosen, LayoutFlags, ModelFlags};
use crate::progress::{Progress, describe};

/// Measures a model's loss and scores; if the data has a test set or --holdout, on that
#[derive(Args)]
#[command(after_help = "Example:\n  polyreme eval cnn --weights cnn.safetensors --data test.npz")]
pub struct Eval {
    /// An .onnx file, a language model's folder or its name in the Hugging Face cache, or mlp, cnn, resnet or gpt
    model: String,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    model_flags: ModelFlags,
    #[command(flatten)]
    pub layout: LayoutFlags,
}

impl Eval {
    pub fn run(self) -> Result<String> {
        let layout = self.layout.layout()?;
        let model = self.model_flags.model(&self.model)?;
        let data = self.data.opener(&model, &self.model_flags)?.data()?;
        let mut progress = Progress::default();
        if self.model_flags.weights.is_none() && matches!(model, Chosen::BuiltIn(_)) {
            progress.show(&Event::Warning("without --weights, a built-in model is untrained".to_owned()));
        }
        let loader = self.data.loader(data.test().unwrap_or(&data).clone(), &model);
        let evaluator = self.model_flags.evaluator(model)?.layout(layout).on_event(|event| progress.show(event));
        Ok(describe(&evaluator.run(loader)?))
    }
}
