//! `polyreme inspect`.

use clap::Args;
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Data, Result, Trainer};

use crate::flags::{DataFlags, LearningFlags, ModelFlags};

/// Shows a model's inputs and outputs, which weights would learn, and what is unsupported
#[derive(Args)]
#[command(after_help = "Example:\n  polyreme inspect model.onnx --freeze 'encoder.*'")]
pub struct Inspect {
    /// An .onnx file, or mlp, cnn, resnet or gpt
    model: String,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    model_flags: ModelFlags,
    #[command(flatten)]
    learning: LearningFlags,
}

impl Inspect {
    pub fn run(self) -> Result<String> {
        let model = self.model_flags.model(&self.model)?;
        // The digits are no tokens.
        let data = if self.data.data.is_none() && self.model.eq_ignore_ascii_case("gpt") {
            let window = Array::zeros(DType::U8, &[1, self.data.window(&model)])?;
            Data::from_arrays([("x", window.clone()), ("label", window)])?
        } else {
            self.data.data(&model)?
        };
        let trainer = Trainer::new(model, Optimizer::sgd(0.0)).loss(self.model_flags.loss());
        let trainer = self.model_flags.weights()?.into_iter().fold(self.learning.apply(trainer), Trainer::weights);
        Ok(trainer.inspect(&self.data.loader(data))?.to_string())
    }
}
