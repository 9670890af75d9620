//! Language models, from the folders that `transformers` saves.

mod decoder;
mod generator;
mod sampling;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub use generator::Generator;
use polyreme_core::{Error, ensure};
use polyreme_formats::language::{self, Config, Corpus, Family, Folder, Found, Tokenizer};
use polyreme_formats::{Stored, file};

use crate::data::packed::POSITION;
use crate::graph::Source;
use crate::nn::CausalAttention;
use crate::{Batch, DType, Data, Loss, Model, Result, Tensor};

/// The most tokens of a row, unless the user asks for more.
const DEFAULT_CONTEXT: usize = 2048;

/// A published decoder, with its tokenizer: a Llama, Mistral, Qwen2, Qwen3 or GPT-2. Clones share its files.
///
/// ```no_run
/// use polyreme::optim::Optimizer;
/// use polyreme::{DataLoader, Generator, LanguageModel, Length, Lora, Trainer};
///
/// let model = LanguageModel::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
/// let chats = DataLoader::new(model.data("chats.jsonl", None)?).batch_size(8);
/// Trainer::new(model.clone(), Optimizer::adam(1e-3)).lora(Lora::new(8)).save("adapter").fit(chats, Length::Epochs(2))?;
///
/// let answer = Generator::new(model).lora(Lora::load("adapter")?).chat(true).run("Hello", |_| Ok(()))?;
/// # Ok::<(), polyreme::Error>(())
/// ```
#[derive(Clone)]
pub struct LanguageModel {
    /// Its path, or its whole name in the cache.
    name: String,
    folder: Arc<Folder>,
    tokenizer: Arc<OnceLock<Result<Tokenizer>>>,
    is_trained: bool,
}

impl LanguageModel {
    /// Opens a folder, or the model of a name such as `HuggingFaceTB/SmolLM2-135M` in Hugging Face's local cache. Its
    /// weights are mapped, and what becomes of the files afterwards does not reach them.
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let Found { name, folder } = language::find(folder.as_ref())?;
        Ok(Self { name, folder: Arc::new(Folder::read(&folder)?), tokenizer: Arc::default(), is_trained: true })
    }

    /// The model that a folder's `config.json` describes, with the random weights that the layers start with. It needs no
    /// other file, and so serves to [plan](crate::Trainer::plan) a job before its weights are downloaded.
    pub fn untrained(folder: impl AsRef<Path>) -> Result<Self> {
        let Found { name, folder } = language::find(folder.as_ref())?;
        Ok(Self {
            name,
            folder: Arc::new(Folder::read_settings(&folder)?),
            tokenizer: Arc::default(),
            is_trained: false,
        })
    }

    /// Tokenizes a `.jsonl` file, which has a row on each line, or plain text, which is cut into rows. A row has at most
    /// `context` tokens: by default the model's most, up to 2,048. An `.npz` or `.safetensors` file has tokens already.
    ///
    /// A batch's rows lie end to end, in one sequence for each shard. Its fields are `x`, the tokens; `position`, that of
    /// each in its row; `label`, the next token or -100; and `is_token`, which is false for padding.
    pub fn data(&self, path: impl AsRef<Path>, context: Option<usize>) -> Result<Data> {
        let path = path.as_ref();
        if ["npz", "safetensors"].contains(&&*file::extension(path)) {
            return Data::open(path);
        }
        let corpus = Corpus::read(path, self.tokenizer()?, self.context(context)?)?;
        Ok(Data::of_corpus(corpus, path.display().to_string()))
    }

    /// Rows of `context` tokens, so that [`Trainer::plan`](crate::Trainer::plan) needs no data.
    pub fn blank_data(&self, rows: usize, context: Option<usize>) -> Result<Data> {
        Ok(Data::of_corpus(Corpus::blank(rows, self.context(context)?)?, "blank rows".to_owned()))
    }

    /// Records the model on `i64[batch, length]` tokens and their positions, and gives the logits of each next token. Its
    /// weights become the graph's. Rows may lie end to end, as for [`CausalAttention`].
    pub fn apply(&self, tokens: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let config = self.config();
        self.with_weights(tokens, self.folder.tensors.clone(), || {
            decoder::head(config, &decoder::body(config, tokens, positions, None)?)
        })
    }

    /// Has the weights that `record` declares start as `tensors`.
    fn with_weights(
        &self,
        tokens: &Tensor,
        tensors: BTreeMap<String, Stored>,
        record: impl FnOnce() -> Result<Tensor>,
    ) -> Result<Tensor> {
        let output = if self.is_trained { tokens.graph().with_source(Source { tensors }, record) } else { record() };
        output.map_err(|error| error.context(format!("cannot use {}", self.name)))
    }

    /// Whether its files have its weights.
    pub(crate) fn is_trained(&self) -> bool {
        self.is_trained
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Whether a model of this name is at hand, and has another value for a weight, by more than a narrower type's rounding.
    pub(crate) fn differs_from(&self, other: &str, weight: &str) -> bool {
        let numbers = |model: &Self| Some(model.folder.tensors.get(weight)?.to_array().ok()?.to_f64s());
        let other = Self::load(other).ok().and_then(|other| numbers(&other));
        let (Some(own), Some(other)) = (numbers(self), other) else { return false };
        let is_close = |(own, other): (&f64, &f64)| (own - other).abs() <= own.abs() / 128.0 + 1e-6;
        own.len() != other.len() || !own.iter().zip(&other).all(is_close)
    }

    /// The name of the layer that has a vector for each token.
    pub(crate) fn table(&self) -> &str {
        decoder::table(self.config())
    }

    pub(crate) fn config(&self) -> &Config {
        &self.folder.config
    }

    fn tokenizer(&self) -> Result<&Tokenizer> {
        self.tokenizer.get_or_init(|| Tokenizer::read(&self.folder)).as_ref().map_err(Error::clone)
    }

    fn context(&self, given: Option<usize>) -> Result<usize> {
        let Config { positions, family, .. } = *self.config();
        let context = given.unwrap_or(positions.min(DEFAULT_CONTEXT));
        ensure!(
            context <= positions || family != Family::Gpt2,
            Setting,
            "{} has a table of {positions} positions, so --context cannot be {context}",
            self.name
        );
        Ok(context)
    }

    /// Writes it into a folder, with these weights in place of its own.
    pub(crate) fn save(&self, replaced: BTreeMap<String, Stored>, folder: &Path) -> Result<()> {
        self.folder.write(folder, replaced)
    }
}

impl fmt::Debug for LanguageModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LanguageModel").field("name", &self.name).finish_non_exhaustive()
    }
}

impl Model for LanguageModel {
    fn forward(&self, batch: &Batch) -> Result<Tensor> {
        ensure!(
            *batch.loss == Loss::CrossEntropy,
            Setting,
            "a language model learns by cross-entropy; leave the loss out"
        );
        batch.likely_class_axis.get_or_init(|| 2);
        if batch.data.is_packed() {
            return self.apply(&batch.input()?, &batch.get(POSITION)?);
        }

        let tokens = batch.only_input()?;
        let fits = tokens.rank() == 2 && !tokens.dtype().is_float();
        ensure!(
            fits,
            Data,
            "{} takes text, or tokens as [batch, length], but {} has {}",
            self.name,
            batch.data,
            tokens.ty()
        );
        let tokens = tokens.cast(DType::I64)?;
        self.apply(&tokens, &CausalAttention::positions(&tokens)?)
    }

    fn as_language_model(&self) -> Option<&LanguageModel> {
        Some(self)
    }
}
