//! A model's tokenizer, with its special tokens and its chat template.

use std::collections::HashSet;
use std::time::SystemTime;

use polyreme_core::{Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::Folder;
use crate::json::Settings;
use crate::tokens::{Encoder, Template};
use crate::{Encoding, file};

/// Turns text into a model's tokens, and back.
pub struct Tokenizer {
    encoder: Encoder,
    /// The tokens that the model has a vector for.
    vocabulary: usize,
    /// The token that ends a text.
    pub(super) end: Option<String>,
    /// The tokens that are no text.
    pub(super) special: HashSet<u32>,
    /// Those at which the model stops writing.
    pub stops: HashSet<u32>,
    /// `bos_token` and its like.
    named: Map<String, Value>,
    template: Option<String>,
}

/// An entry that is one token or several.
fn tokens(settings: &Settings, key: &str) -> Result<Vec<u32>> {
    match settings.get::<u32>(key) {
        Ok(token) => Ok(Vec::from_iter(token)),
        Err(_) => settings.need(key),
    }
}

impl Tokenizer {
    /// That of a model's folder.
    pub fn read(folder: &Folder) -> Result<Self> {
        let path = folder.path.join("tokenizer.json");
        ensure!(
            path.exists(),
            Data,
            "{} has no tokenizer.json; save one there with AutoTokenizer.from_pretrained(..).save_pretrained(..)",
            folder.path.display()
        );
        let encoder = file::read(&path, |bytes| Encoder::new(&bytes, None))?;

        let settings = Settings::read_or_none(&folder.path.join("tokenizer_config.json"))?;
        let older = Settings::read_or_none(&folder.path.join("special_tokens_map.json"))?;
        let mut named = Map::new();
        for (key, entry) in older.0.iter().chain(&settings.0).filter(|(key, _)| key.ends_with("_token")) {
            if let Some(text) = entry.as_str().or(entry["content"].as_str()) {
                named.insert(key.clone(), text.into());
            }
        }

        let generation = Settings::read_or_none(&folder.path.join("generation_config.json"))?;
        let mut stops = tokens(&generation, "eos_token_id")?;
        if stops.is_empty() {
            stops = tokens(&folder.settings, "eos_token_id")?;
        }
        let end = match named.get("eos_token").and_then(Value::as_str) {
            Some(text) => Some(text.to_owned()),
            None => stops.first().and_then(|&token| encoder.name(token)),
        };
        // It ends what is learnt here, whatever the model's other files say.
        stops.extend(end.as_ref().and_then(|text| encoder.token(text)));

        Ok(Self {
            special: encoder.special(),
            vocabulary: folder.config.vocabulary,
            stops: stops.into_iter().collect(),
            template: read_template(folder, &settings)?,
            encoder,
            end,
            named,
        })
    }

    /// With `adds_special`, the tokens include those that the tokenizer puts around every text.
    pub(super) fn encode(&self, text: &str, adds_special: bool) -> Result<Encoding> {
        let encoding = self.encoder.encode(text, adds_special)?;
        if let Some(&token) = encoding.ids.iter().find(|&&token| token as usize >= self.vocabulary) {
            bail!(
                Data,
                "the tokenizer makes the token {token}, {:?}, but the model has only {}; is it another model's tokenizer?",
                self.encoder.name(token).unwrap_or_default(),
                self.vocabulary
            );
        }
        Ok(encoding)
    }

    pub(super) fn template(&self, now: SystemTime) -> Result<Template> {
        let Some(source) = &self.template else {
            bail!(
                Data,
                "the model has no chat template; use an instruction-tuned one, or add a chat_template.jinja to its folder"
            )
        };
        Template::new(source, self.named.clone(), now)
    }

    /// The tokens of a text to go on from or, with `is_chat`, of a user's message to answer.
    pub fn prompt(&self, text: &str, is_chat: bool) -> Result<Vec<u32>> {
        let mut text = text.to_owned();
        if is_chat {
            let message = json!({ "role": "user", "content": text });
            text = self.template(SystemTime::now())?.render(&[message], &Value::Null, true)?;
        }
        Ok(self.encode(&text, !is_chat)?.ids)
    }

    /// Takes one token after another, and gives the text that each completes. Special tokens give none.
    pub fn decoder(&self) -> impl FnMut(u32) -> Result<Option<String>> + '_ {
        self.encoder.decoder()
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.encoder.decode(tokens)
    }
}

fn read_template(folder: &Folder, settings: &Settings) -> Result<Option<String>> {
    let path = folder.path.join("chat_template.jinja");
    if path.exists() {
        return file::read(&path, |bytes| Ok(Some(encoding_rs::UTF_8.decode(&bytes).0.into_owned())));
    }
    let template = match settings.0.get("chat_template") {
        Some(Value::Array(several)) => several.iter().find(|own| own["name"] == "default").map(|own| &own["template"]),
        only => only,
    };
    Ok(template.and_then(Value::as_str).map(str::to_owned))
}
