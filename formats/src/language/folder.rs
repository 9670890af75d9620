//! The files of one model: reading them, and writing them again with other weights.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use polyreme_core::{DType, Result, ensure};

use super::{Config, Family};
use crate::json::Settings;
use crate::{Stored, file, peft, safetensors, state_dict};

const CONFIG: &str = "config.json";

/// The weight of the last layer, unless that is tied.
pub const HEAD: &str = "lm_head.weight";

/// What a saved model takes over as it is.
const COPIED: &str = "generation_config.json tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json \
    vocab.json merges.txt tokenizer.model chat_template.jinja chat_template.json";

/// Ends of the names of buffers that older saves have, and that follow from the settings.
const DERIVED: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];

/// A model, with its weights mapped.
pub struct Folder {
    /// Where it is.
    pub path: PathBuf,
    /// What it computes.
    pub config: Config,
    /// Its weights, by the names that `transformers` has for them today.
    pub tensors: BTreeMap<String, Stored>,
    pub(super) settings: Settings,
}

impl Folder {
    /// Reads only the settings.
    pub fn read_settings(path: &Path) -> Result<Self> {
        let shown = path.display();
        ensure!(
            path.join(CONFIG).is_file() || !path.join(peft::CONFIG).is_file(),
            Setting,
            "{shown} is an adapter; name the model that it is for, and pass it as --adapter"
        );
        ensure!(path.join(CONFIG).is_file(), Data, "the folder {shown} has no {CONFIG}, so it is no language model's");
        let settings = Settings::read(&path.join(CONFIG))?;
        let unusable =
            |error: polyreme_core::Error| error.context(format!("cannot use {}", path.join(CONFIG).display()));
        let config = Config::new(&settings).map_err(unusable)?;
        Ok(Self { path: path.to_owned(), config, tensors: BTreeMap::new(), settings })
    }

    /// Reads the settings, and maps the weights.
    pub fn read(path: &Path) -> Result<Self> {
        let Self { mut config, settings, .. } = Self::read_settings(path)?;
        let shown = path.display();
        ensure!(
            state_dict::NAMES.iter().any(|name| path.join(name).exists()),
            Data,
            "{shown} has no {}; download its safetensors files, or have transformers load it and save it again",
            state_dict::NAMES.join(" or ")
        );
        let (body, table) = match config.family {
            Family::Llama => ("model.", "model.embed_tokens.weight"),
            Family::Gpt2 => ("transformer.", "transformer.wte.weight"),
        };
        let mut tensors = BTreeMap::new();
        for (name, tensor) in state_dict::read(path)?.tensors {
            // A decoder may have been saved without its last layer, and so without a prefix.
            let name = if name.starts_with(body) || name == HEAD { name } else { format!("{body}{name}") };
            if !DERIVED.iter().any(|end| name.ends_with(end)) {
                tensors.insert(name, tensor);
            }
        }

        // As in `transformers`, a tied weight may be there under either name, and two that differ stay two.
        if let Some(head) = tensors.get(HEAD).filter(|_| config.is_tied).cloned() {
            config.is_tied = tensors.entry(table.to_owned()).or_insert_with(|| head.clone()).bytes() == head.bytes();
            if config.is_tied {
                tensors.remove(HEAD);
            }
        }
        Ok(Self { path: path.to_owned(), config, tensors, settings })
    }

    /// Writes the model and its tokenizer into a folder that exists, with these weights in place of its own.
    pub fn write(&self, folder: &Path, replaced: BTreeMap<String, Stored>) -> Result<()> {
        let mut tensors = self.tensors.clone();
        tensors.extend(replaced);
        let tensors = Vec::from_iter(tensors);
        safetensors::write_for_pytorch(&folder.join(state_dict::NAMES[0]), tensors.clone())?;

        for name in COPIED.split_whitespace() {
            let source = self.path.join(name);
            let target = folder.join(name);
            if source.is_file() {
                let bytes = std::fs::read(&source).map_err(|cause| file::unwritable(&target, cause))?;
                file::write(&target, |file| file.write_all(&bytes))?;
            } else if target.is_file() {
                // It is an earlier model's, and would be taken for this one's.
                std::fs::remove_file(&target).map_err(|cause| file::unwritable(&target, cause))?;
            }
        }

        let are_all_bf16 = tensors.iter().all(|(_, tensor)| tensor.dtype() == DType::Bf16);
        let dtype = if are_all_bf16 { "bfloat16" } else { "float32" };
        let mut settings = self.settings.clone();
        let key = if settings.0.contains_key("torch_dtype") { "torch_dtype" } else { "dtype" };
        settings.0.remove("dtype");
        settings.0.insert(key.to_owned(), dtype.into());
        settings.0.insert("tie_word_embeddings".to_owned(), self.config.is_tied.into());
        settings.write(&folder.join(CONFIG))?;
        file::remove_drafts(folder);
        Ok(())
    }

    /// Whether a folder has a model in it.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(CONFIG).exists()
    }
}
