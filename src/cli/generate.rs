//! `polyreme generate`.

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use polyreme::{Generator, LanguageModel, Lora, Result};

use crate::flags::LayoutFlags;
use crate::progress::Progress;

/// Has a language model go on from a prompt, and prints what it writes
#[derive(Args)]
#[command(
    allow_negative_numbers = true,
    after_help = "Example:\n  polyreme generate SmolLM2-135M-Instruct --adapter adapter --chat --prompt \"Hello\""
)]
pub struct Generate {
    /// A language model's folder, or its name in the Hugging Face cache
    model: PathBuf,
    /// The text to go on from
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Take the prompt as a user's message, and answer it
    #[arg(long)]
    chat: bool,
    /// An adapter's folder, as PEFT or --save writes it
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The most tokens to write
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// What the logits are divided by; 0 takes the likeliest token [default: 0, or 1 with --top-p]
    #[arg(long, value_name = "T")]
    temperature: Option<f64>,
    /// Draw only among the likeliest tokens that together have this chance [default: 1]
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// The seed of the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    layout: LayoutFlags,
}

impl Generate {
    /// Prints the text as it is written, so nothing is left for the result.
    pub fn run(self) -> Result<String> {
        let mut generator = Generator::new(LanguageModel::load(&self.model)?)
            .layout(self.layout.layout()?)
            .chat(self.chat)
            .max_tokens(self.max_tokens)
            .temperature(self.temperature.unwrap_or(if self.top_p.is_some() { 1.0 } else { 0.0 }))
            .top_p(self.top_p.unwrap_or(1.0))
            .seed(self.seed)
            .on_event(|event| Progress::default().show(event));
        if let Some(folder) = &self.adapter {
            generator = generator.lora(Lora::load(folder)?);
        }

        let mut output = std::io::stdout();
        generator.run(&self.prompt, |text| {
            output.write_all(text.as_bytes()).and_then(|()| output.flush()).map_err(crate::unprintable)
        })?;
        Ok(String::new())
    }
}
