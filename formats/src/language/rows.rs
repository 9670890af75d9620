//! The three forms of a line of JSON: which tokens each has, and which of them the loss counts.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::OnceLock;
use std::time::SystemTime;

use polyreme_core::{Result, bail, ensure, error};
use serde_json::Value;

use super::{Token, Tokenizer};
use crate::Encoding;
use crate::tokens::Template;

const ROLES: [&str; 6] = ["system", "user", "assistant", "tool", "developer", "ipython"];

pub(super) struct Rows<'a> {
    tokenizer: &'a Tokenizer,
    now: SystemTime,
    /// Rows of other forms need none.
    template: OnceLock<Result<Template>>,
}

/// The entry of this key, in any letter case, unless it is null.
fn entry<'v>(object: &'v Value, key: &str) -> Option<&'v Value> {
    let mut entries = object.as_object()?.iter();
    entries.find(|(own, value)| own.eq_ignore_ascii_case(key) && !value.is_null()).map(|(_, value)| value)
}

/// A token counts if it ends within one of some runs of bytes.
fn counting(encoding: &Encoding, spans: &[Range<usize>]) -> Vec<Token> {
    let counts = |end: usize| spans.iter().any(|span| span.start < end && end <= span.end);
    let tokens = encoding.ids.iter().zip(&encoding.offsets);
    tokens.map(|(&number, &(_, end))| Token::new(number, counts(end))).collect()
}

impl<'a> Rows<'a> {
    pub fn new(tokenizer: &'a Tokenizer, now: SystemTime) -> Self {
        Self { tokenizer, now, template: OnceLock::new() }
    }

    pub fn tokens(&self, line: &str) -> Result<Vec<Token>> {
        let row: Value = serde_json::from_str(line).map_err(|cause| {
            let cause = cause.to_string().replace(" at line 1 ", " at ");
            error!(Data, "it is not JSON: {cause}; each line must be one whole object")
        })?;
        let tools = entry(&row, "tools").unwrap_or(&Value::Null);
        match ["messages", "prompt", "completion", "text"].map(|key| entry(&row, key)) {
            [Some(Value::Array(messages)), ..] => self.of_chat(messages, 0, tools),
            [None, Some(Value::String(prompt)), Some(Value::String(completion)), _] => self.of_text(prompt, completion),
            [None, Some(Value::Array(prompt)), Some(Value::Array(completion)), _] => {
                self.of_chat(&[&prompt[..], completion].concat(), prompt.len(), tools)
            }
            [None, _, None, Some(Value::String(text))] => self.of_text("", text),
            _ => {
                let keys = Vec::from_iter(row.as_object().into_iter().flat_map(|entries| entries.keys()).take(8));
                bail!(
                    Data,
                    "a row needs a string \"text\", the strings \"prompt\" and \"completion\", or a list \"messages\", \
                     but its keys are {keys:?}"
                )
            }
        }
    }

    fn of_text(&self, prompt: &str, completion: &str) -> Result<Vec<Token>> {
        let Some(end) = &self.tokenizer.end else {
            bail!(Data, "the model names no end token; add an \"eos_token\" to its tokenizer_config.json")
        };
        let text = [prompt, completion, end].concat();
        let counted = prompt.len()..text.len();
        Ok(counting(&self.tokenizer.encode(&text, true)?, &[counted]))
    }

    /// The assistant's turns count from the message `first` on.
    fn of_chat(&self, messages: &[Value], first: usize, tools: &Value) -> Result<Vec<Token>> {
        let messages: Vec<Value> = messages.iter().map(tidy).collect::<Result<_>>()?;
        let turns = Vec::from_iter((first..messages.len()).filter(|&turn| messages[turn]["role"] == "assistant"));
        if turns.is_empty() {
            return Ok(Vec::new());
        }

        let template =
            self.template.get_or_init(|| self.tokenizer.template(self.now)).as_ref().map_err(Clone::clone)?;
        let text = template.render(&messages, tools, false)?;
        let encoding = self.tokenizer.encode(&text, false)?;

        let mut starts: Vec<usize> = Vec::new();
        for turn in turns {
            // A template may refuse a conversation that has not begun.
            let before = template.render(&messages[..turn], tools, true).ok();
            starts.push(match before.filter(|before| text.starts_with(before)) {
                Some(before) => before.len(),
                None => find_content(template, &messages, turn, tools, &text)?,
            });
        }
        starts.push(text.len());

        let span = |pair: &[usize]| Ok(pair[0]..self.end_of_turn(&encoding, pair[0]..pair[1])?);
        Ok(counting(&encoding, &starts.windows(2).map(span).collect::<Result<Vec<_>>>()?))
    }

    /// After the first end token in some bytes or, for a template that ends turns otherwise, the first special token.
    fn end_of_turn(&self, encoding: &Encoding, bytes: Range<usize>) -> Result<usize> {
        let first_of = |wanted: &HashSet<u32>| {
            let ends = encoding.offsets.iter().map(|&(_, end)| end);
            let mut tokens = encoding.ids.iter().zip(ends);
            tokens.find(|&(number, end)| bytes.start < end && end <= bytes.end && wanted.contains(number))
        };
        let last = first_of(&self.tokenizer.stops).or_else(|| first_of(&self.tokenizer.special));
        let missing = || error!(Data, "the model's chat template puts no end token after the assistant's turn");
        last.map(|(_, end)| end).ok_or_else(missing)
    }
}

/// Where a turn's content begins, for a template that writes earlier turns otherwise once more follow. It is where the
/// text changes when that content does.
fn find_content(template: &Template, messages: &[Value], turn: usize, tools: &Value, text: &str) -> Result<usize> {
    let mut changed = messages.to_vec();
    changed[turn]["content"] = "\u{10FFFF}".into();
    let other = template.render(&changed, tools, false)?;
    let first_change = text.char_indices().zip(other.chars()).find(|((_, own), theirs)| own != theirs);
    let missing = || error!(Data, "the model's chat template leaves out message {}", turn + 1);
    first_change.map(|((at, _), _)| at).ok_or_else(missing)
}

/// A message as templates expect it: a known role in lower case, and its content as one string.
fn tidy(message: &Value) -> Result<Value> {
    let Some(role) = entry(message, "role").and_then(Value::as_str) else {
        bail!(Data, "a message has no \"role\"; each is like {{\"role\": \"user\", \"content\": \"Hello\"}}")
    };
    let known = role.trim().to_lowercase();
    ensure!(ROLES.contains(&&*known), Data, "the role {role:?} is unknown; use system, user, assistant or tool");

    let content = match entry(message, "content") {
        Some(Value::String(text)) => Some(text.clone()),
        Some(Value::Array(parts)) => parts.iter().map(|part| entry(part, "text")?.as_str()).collect(),
        None if entry(message, "tool_calls").is_some() => Some(String::new()),
        _ => None,
    };
    ensure!(content.is_some(), Data, "a message of the role {role:?} has no text as its \"content\"");

    let mut tidied = message.clone();
    if let Some(entries) = tidied.as_object_mut() {
        entries.retain(|_, value| !value.is_null());
    }
    tidied["role"] = known.into();
    tidied["content"] = content.into();
    Ok(tidied)
}
