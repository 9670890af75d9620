//! `polyreme inspect`.

use clap::Args;
use polyreme::models::BuiltIn;
use polyreme::optim::Optimizer;
use polyreme::{Array, DType, Data, LanguageModel, Result, Trainer};

use crate::data::DataFlags;
use crate::flags::{Chosen, LayoutFlags, LearningFlags, ModelFlags};

/// Shows a model's inputs and outputs, which weights would learn, what is recognised or unsupported, and each place's memory
#[derive(Args)]
#[command(after_help = "Example:\n  polyreme inspect model.onnx --freeze 'encoder.*'")]
pub struct Inspect {
    /// An .onnx file, a language model's folder or its name in the Hugging Face cache, or mlp, cnn, resnet or gpt
    model: String,
    /// Print each place's memory, launches and traffic as JSON
    #[arg(long)]
    json: bool,
    /// Plan for a job of so many ranks, each with the places of --places
    #[arg(long, value_name = "N")]
    ranks: Option<usize>,
    #[command(flatten)]
    data: DataFlags,
    #[command(flatten)]
    model_flags: ModelFlags,
    #[command(flatten)]
    learning: LearningFlags,
    #[command(flatten)]
    layout: LayoutFlags,
}

impl Inspect {
    pub fn run(self) -> Result<String> {
        let model = self.model()?;
        let has_layout = self.layout.is_given() || self.ranks.is_some();
        let is_sized = self.json || has_layout || self.data.data.is_some() || self.data.context.is_some();
        let data = self.data(&model, is_sized);
        let trainer = Trainer::new(model.clone(), Optimizer::adam(0.0)).layout(self.layout.layout()?.alone(true));
        let trainer = self.model_flags.apply(self.learning.apply(trainer))?;
        let plan = || trainer.plan_for_ranks(&self.data.loader(data.clone()?, &model), self.ranks.unwrap_or(1));
        if self.json {
            return Ok(plan()?.to_json());
        }
        // An ONNX file describes itself, even if no step can be made of it.
        let described = if is_sized { data.clone()? } else { data.clone().unwrap_or_else(|_| Data::digits()) };
        let summary = trainer.inspect(&self.data.loader(described, &model))?;
        match plan() {
            Ok(plan) if is_sized => Ok(format!("{}\n\n{plan}", summary.with_large_ops(&plan))),
            Ok(plan) => Ok(summary.with_large_ops(&plan).to_string()),
            Err(error) if has_layout => Err(error),
            Err(error) => {
                eprintln!("note: no step could be planned, so what is recognised in it is not shown: {error}");
                Ok(summary.to_string())
            }
        }
    }

    /// A language model needs no weights to be planned.
    fn model(&self) -> Result<Chosen> {
        let name = self
            .model
            .strip_suffix("config.json")
            .map_or(&*self.model, |folder| if folder.is_empty() { "." } else { folder });
        self.model_flags.model(name).or_else(|error| {
            let model = LanguageModel::untrained(name).map_err(|_| error.clone())?;
            eprintln!("note: this is from config.json alone, because {error}");
            Ok(Chosen::Language(model))
        })
    }

    /// Which ops are recognised does not depend on the sizes, so those may be made up unless memory is asked for.
    fn data(&self, model: &Chosen, is_sized: bool) -> Result<Data> {
        let rows = self.data.rows(model);
        let window = self.data.window(model).unwrap_or(64);
        match model {
            _ if self.data.data.is_some() => self.data.opener(model, &self.model_flags)?.data(),
            Chosen::Onnx(onnx) if is_sized && self.data.context.is_none() => {
                onnx.blank_data(rows, &self.model_flags.loss())
            }
            Chosen::Onnx(onnx) => onnx.blank_data_of_length(rows, window, &self.model_flags.loss()),
            Chosen::Language(model) => model.blank_data(rows, self.data.context),
            // The digits are no tokens.
            Chosen::BuiltIn(BuiltIn::Gpt) => {
                let blank = Array::zeros(DType::U8, &[rows, window])?;
                Data::from_arrays([("x", blank.clone()), ("label", blank)])
            }
            Chosen::BuiltIn(_) => self.data.opener(model, &self.model_flags)?.data(),
        }
    }
}
