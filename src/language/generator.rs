//! Has a language model go on from a prompt, one token at a time.

use polyreme_core::ensure;
use polyreme_core::random::Key;
use polyreme_formats::language::{Config, HEAD};

use super::sampling::Sampling;
use super::{LanguageModel, decoder};
use crate::graph::{Selection, Settings};
use crate::nn::KvCache;
use crate::train::Observer;
use crate::{Array, DType, Event, Executor, Graph, Layout, Lora, Program, Result, Scope, Tensor};

/// A long prompt is read in parts of so many tokens, which bounds its memory.
const PROMPT_PART: usize = 512;

/// Writes text with a [`LanguageModel`], which has an example. It is for checking a result: one text at a time, in this
/// process alone.
#[must_use]
pub struct Generator<'a> {
    model: LanguageModel,
    lora: Option<Lora>,
    layout: Layout,
    is_chat: bool,
    max_tokens: usize,
    sampling: Sampling,
    seed: u64,
    observers: Vec<Observer<'a>>,
}

/// The model, and the keys and values of the tokens that it has read.
struct Reading {
    executor: Executor,
    program: Program,
    scope: Scope,
    /// Those that follow the last token.
    logits: Tensor,
    tokens: usize,
}

impl<'a> Generator<'a> {
    /// One that takes the likeliest token each time, for at most 256 tokens.
    pub fn new(model: LanguageModel) -> Self {
        let sampling = Sampling { temperature: 0.0, top_p: 1.0 };
        Self {
            model,
            lora: None,
            layout: Layout::new(),
            is_chat: false,
            max_tokens: 256,
            sampling,
            seed: 0,
            observers: Vec::new(),
        }
    }

    /// Sets the adapter.
    pub fn lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// Sets where it runs.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Sets whether the prompt is a user's message, which the model's chat template wraps.
    pub fn chat(self, is_chat: bool) -> Self {
        Self { is_chat, ..self }
    }

    /// Sets the most tokens that it writes. It stops sooner at an end token, or at the model's last position.
    pub fn max_tokens(self, max_tokens: usize) -> Self {
        Self { max_tokens, ..self }
    }

    /// Sets what the logits are divided by before a token is drawn. With 0, the likeliest is taken.
    pub fn temperature(self, temperature: f64) -> Self {
        Self { sampling: Sampling { temperature, ..self.sampling }, ..self }
    }

    /// Draws only among the likeliest tokens that together have this chance.
    pub fn top_p(self, top_p: f64) -> Self {
        Self { sampling: Sampling { top_p, ..self.sampling }, ..self }
    }

    /// Sets the seed of the draws.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Calls `observer` with each warning. It can be repeated.
    pub fn on_event(mut self, observer: impl FnMut(&Event) + 'a) -> Self {
        self.observers.push(Box::new(observer));
        self
    }

    /// Gives what follows the prompt. `on_text` gets it piece by piece, as it is written, and its error stops that.
    pub fn run(&mut self, prompt: &str, mut on_text: impl FnMut(&str) -> Result<()>) -> Result<String> {
        self.sampling.check()?;
        let model = self.model.clone();
        let tokenizer = model.tokenizer()?;
        let prompt = tokenizer.prompt(prompt, self.is_chat)?;
        let positions = self.model.config().positions;
        ensure!(!prompt.is_empty(), Setting, "the prompt has no tokens; give the model something to go on from");
        ensure!(
            prompt.len() < positions,
            Setting,
            "the prompt has {} tokens, but the model has only {positions} positions",
            prompt.len()
        );

        let most = self.max_tokens.min(positions - prompt.len());
        let mut reading = self.start(prompt.len() + most)?;
        let mut decode = tokenizer.decoder();
        let mut written = Vec::new();
        let mut text = String::new();
        while written.len() < most {
            let logits = reading.read(written.last().map_or(&prompt, std::slice::from_ref))?;
            let draw = Key::new(self.seed).uniform(written.len() as u64);
            let token = self.sampling.pick(logits.as_slice()?, draw.into())? as u32;
            if tokenizer.stops.contains(&token) {
                break;
            }
            written.push(token);
            if let Some(piece) = decode(token)? {
                on_text(&piece)?;
                text += &piece;
            }
        }

        // The last tokens may have ended within a character.
        if let Some(rest) = tokenizer.decode(&written)?.strip_prefix(&text).filter(|rest| !rest.is_empty()) {
            on_text(rest)?;
            text += rest;
        }
        Ok(text)
    }

    fn start(&mut self, capacity: usize) -> Result<Reading> {
        let mut settings = Settings { inference: true, selection: Selection::none(), ..Settings::default() };
        if let Some(lora) = &self.lora {
            let survey = self.record(settings.clone(), capacity)?;
            let adapters = lora.for_layers(survey.graph(), Some(&self.model))?;
            for warning in adapters.warnings(false) {
                let event = Event::Warning(warning);
                for observer in &mut self.observers {
                    observer(&event);
                }
            }
            settings.adapters = Some(adapters);
        }
        let logits = self.record(settings, capacity)?;
        let program = logits.graph().finish()?;

        let mut executor = Executor::new(&self.layout.clone().alone(true))?;
        let scope = executor.start(&program)?;
        Ok(Reading { executor, program, scope, logits, tokens: 0 })
    }

    /// The logits after the last of some new tokens.
    fn record(&self, settings: Settings, capacity: usize) -> Result<Tensor> {
        let graph = Graph::with_settings(settings);
        let shape = [1.into(), "length".into()];
        let tokens = graph.input("tokens", DType::I64, &shape)?;
        let positions = graph.input("positions", DType::I64, &shape)?;
        let cache = KvCache::new(&positions, capacity)?;

        // A tied weight gets a twin, so that products can read it packed.
        let mut tensors = self.model.folder.tensors.clone();
        let config = Config { is_tied: false, ..self.model.config().clone() };
        if let Some(table) = tensors.get(&format!("{}.weight", decoder::table(&config))).cloned()
            && self.model.config().is_tied
        {
            tensors.insert(HEAD.to_owned(), table);
        }

        self.model.with_weights(&tokens, tensors, || {
            let features = decoder::body(&config, &tokens, &positions, Some(&cache))?;
            let last = (positions.max(&[0, 1])? - positions.min(&[0, 1])?)?;
            decoder::head(&config, &features.take(1, &last)?)
        })
    }
}

impl Reading {
    /// Reads some more tokens, and gives the logits of the next.
    fn read(&mut self, tokens: &[u32]) -> Result<Array> {
        let mut logits = None;
        for part in tokens.chunks(PROMPT_PART) {
            let shape = [1, part.len()];
            let tokens = Array::new(&shape, &Vec::from_iter(part.iter().map(|&token| i64::from(token))))?;
            let positions = Array::new(&shape, &Vec::from_iter((self.tokens as i64..).take(part.len())))?;
            self.tokens += part.len();

            let feeds = [("tokens", &tokens), ("positions", &positions)];
            logits =
                Some(self.executor.run(&self.program, &mut self.scope, &feeds, &[&self.logits])?.values()?[0].clone());
        }
        Ok(logits.expect("there is a token"))
    }
}
