//! Tokenizers and chat templates, as the libraries for them give them.

mod template;

use std::collections::HashSet;

use polyreme_core::{Error, Result, error};
pub(crate) use template::Template;
use tokenizers::{EncodeInput, Tokenizer, TruncationParams};

use crate::Encoding;

/// A `tokenizer.json`. It never pads.
pub(crate) struct Encoder {
    tokenizer: Tokenizer,
    padding: Option<u32>,
}

fn failed(cause: tokenizers::Error) -> Error {
    error!(Data, "the tokenizer has failed: {cause}")
}

impl From<tokenizers::Encoding> for Encoding {
    fn from(encoding: tokenizers::Encoding) -> Self {
        Self {
            ids: encoding.get_ids().to_vec(),
            offsets: encoding.get_offsets().to_vec(),
            types: encoding.get_type_ids().to_vec(),
            is_truncated: !encoding.get_overflowing().is_empty(),
        }
    }
}

impl Encoder {
    /// It cuts texts off after `most` tokens.
    pub fn new(json: &[u8], most: Option<usize>) -> Result<Self> {
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(|cause| {
            error!(
                Data,
                "it is no tokenizer.json ({cause}); save one with AutoTokenizer.from_pretrained(..).save_pretrained(..)"
            )
        })?;
        let padding = tokenizer.get_padding().map(|padding| padding.pad_id);
        let truncation = most.map(|max_length| TruncationParams { max_length, ..TruncationParams::default() });
        tokenizer.with_padding(None).with_truncation(truncation).map_err(failed)?;
        Ok(Self { tokenizer, padding })
    }

    pub fn token(&self, name: &str) -> Option<u32> {
        self.tokenizer.token_to_id(name)
    }

    pub fn name(&self, token: u32) -> Option<String> {
        self.tokenizer.id_to_token(token)
    }

    /// The token that the file pads with.
    pub fn padding(&self) -> Option<u32> {
        self.padding
    }

    /// The tokens that are no text.
    pub fn special(&self) -> HashSet<u32> {
        let added = self.tokenizer.get_added_tokens_decoder();
        added.into_iter().filter(|(_, token)| token.special).map(|(number, _)| number).collect()
    }

    /// With `adds_special`, the tokens include those that the tokenizer puts around every text.
    pub fn encode(&self, text: &str, adds_special: bool) -> Result<Encoding> {
        self.tokenizer.encode(text, adds_special).map(Encoding::from).map_err(failed)
    }

    /// Encodes texts or pairs of them in parallel, with those tokens, and without true offsets.
    pub fn encode_rows(&self, rows: &[(&str, Option<&str>)]) -> Result<Vec<Encoding>> {
        let inputs = rows.iter().map(|&(first, second)| match second {
            Some(second) => EncodeInput::from((first, second)),
            None => EncodeInput::from(first),
        });
        let encodings = self.tokenizer.encode_batch_fast(inputs.collect(), true).map_err(failed)?;
        Ok(encodings.into_iter().map(Encoding::from).collect())
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, true).map_err(failed)
    }

    /// Takes one token after another, and gives the text that each completes.
    pub fn decoder(&self) -> impl FnMut(u32) -> Result<Option<String>> + '_ {
        let mut stream = self.tokenizer.decode_stream(true);
        move |token| stream.step(token).map_err(failed)
    }
}
