//! Finds a published model in the cache of Hugging Face's libraries. It downloads nothing.

use std::path::{Path, PathBuf};

use polyreme_core::{Result, bail};

fn cache() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let all_caches = variable("XDG_CACHE_HOME").unwrap_or_else(|| variable("HOME").unwrap_or_default().join(".cache"));
    let home = variable("HF_HOME").unwrap_or_else(|| all_caches.join("huggingface"));
    variable("HF_HUB_CACHE").or_else(|| variable("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub"))
}

/// Where a model is.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Found {
    /// What `transformers` would load it by.
    pub name: String,
    /// Its files.
    pub folder: PathBuf,
}

/// The folder of this path, or else of the cached model of this name. The owner may be left out if it is the only one.
pub fn find(name: &Path) -> Result<Found> {
    if name.is_dir() {
        return Ok(Found { name: name.display().to_string(), folder: name.to_owned() });
    }
    let name = name.to_string_lossy();
    let is_word = |part: &str| part.starts_with(char::is_alphanumeric);
    if name.split('/').count() > 2 || !name.split('/').all(is_word) {
        bail!(Data, "there is no folder {name}");
    }

    let cache = cache();
    let cached = std::fs::read_dir(&cache).into_iter().flatten().flatten();
    let mut matching = Vec::new();
    for entry in cached {
        let own = entry.file_name().to_string_lossy().strip_prefix("models--").unwrap_or_default().replace("--", "/");
        let is_named = own.eq_ignore_ascii_case(&name) || own.split('/').nth(1) == Some(&name);
        if let (true, Ok(commit)) = (is_named, std::fs::read_to_string(entry.path().join("refs/main"))) {
            matching.push(Found { name: own, folder: entry.path().join("snapshots").join(commit.trim()) });
        }
    }
    matching.sort();

    match &matching[..] {
        [only] => Ok(only.clone()),
        [one, other, ..] => bail!(Setting, "{name} could be {} or {}; give the whole name", one.name, other.name),
        [] => bail!(
            Data,
            "there is no folder {name}, and no such model in {}\n  to download a published model: hf download {}{name} \
             --include '*.json' --include '*.safetensors' --include '*.jinja'",
            cache.display(),
            if name.contains('/') { "" } else { "OWNER/" }
        ),
    }
}
