//! Saves what has been trained, as the path asks.

use std::path::{Path, PathBuf};

use polyreme_core::{bail, ensure};
use polyreme_formats::language::Folder;
use polyreme_formats::{file, onnx, peft};

use super::Trainer;
use super::objective::Objective;
use crate::graph::Settings;
use crate::{DType, DataLoader, Result, Weights};

/// What is written.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Weights,
    Onnx,
    Adapter,
    LanguageModel,
}

/// Where to save, and how.
#[derive(Clone)]
pub(super) struct Saving {
    pub path: Option<PathBuf>,
    pub merges: bool,
    /// Of the weights that have learnt, in a language model's folder.
    pub dtype: DType,
}

impl Default for Saving {
    fn default() -> Self {
        Self { path: None, merges: false, dtype: DType::F32 }
    }
}

fn kind(trainer: &Trainer, path: &Path) -> Result<Kind> {
    let Saving { merges, dtype, .. } = trainer.saving;
    let extension = file::extension(path);
    // A folder may well be called "SmolLM2-1.7B".
    let is_folder =
        extension.is_empty() || extension.starts_with(|first: char| first.is_ascii_digit()) || path.is_dir();
    let is_language_model = trainer.model.as_language_model().is_some();
    let kind = match &*extension {
        "safetensors" => Kind::Weights,
        "onnx" if !is_language_model => Kind::Onnx,
        _ if is_folder && trainer.lora.is_some() && !merges => Kind::Adapter,
        _ if is_folder && is_language_model => Kind::LanguageModel,
        _ if is_language_model => {
            bail!(
                Setting,
                "cannot save {}: name a folder, without an extension, or a .safetensors file",
                path.display()
            )
        }
        _ => bail!(Setting, "cannot save {}: its name must end in .safetensors or .onnx", path.display()),
    };

    ensure!(!merges || trainer.lora.is_some(), Setting, "there is no adapter to merge; pass --lora or --adapter");
    ensure!([DType::F32, DType::Bf16].contains(&dtype), Setting, "weights are saved in f32 or bf16, not {dtype}");
    ensure!(
        dtype == DType::F32 || kind == Kind::LanguageModel,
        Setting,
        "--save-dtype is for the folder of a whole language model, which {} would not be",
        path.display()
    );
    Ok(kind)
}

/// Whether saving needs the frozen weights of a model with adapters.
pub(super) fn merges(trainer: &Trainer) -> Result<bool> {
    let Some(path) = trainer.saving.path.as_ref().filter(|_| trainer.lora.is_some()) else { return Ok(false) };
    Ok(kind(trainer, path)? != Kind::Adapter)
}

/// Writes nothing, and only finds out before a long run what would go wrong after it.
pub(super) fn rehearse(trainer: &Trainer, loader: &DataLoader, objective: &Objective, path: &Path) -> Result<()> {
    let shown = path.display();
    match kind(trainer, path)? {
        Kind::Onnx if trainer.model.as_onnx().is_none() => export(trainer, loader, &objective.blank_weights()?, None)?,
        Kind::Weights | Kind::Onnx => {}
        // `transformers` would load the two together.
        Kind::Adapter if Folder::is_in(path) => bail!(Setting, "{shown} has a model in it; save the adapter elsewhere"),
        Kind::LanguageModel if path.join(peft::CONFIG).exists() => {
            bail!(Setting, "{shown} has an adapter in it; save the model elsewhere")
        }
        Kind::Adapter | Kind::LanguageModel => {
            ensure!(!path.is_file(), Setting, "cannot save into {shown}: it is a file, not a folder");
            let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("."));
            return file::check_writable(&existing.join("weights"));
        }
    }
    file::check_writable(path)
}

pub(super) fn save(
    trainer: &Trainer,
    loader: &DataLoader,
    objective: &Objective,
    weights: &Weights,
    path: &Path,
) -> Result<()> {
    let kind = kind(trainer, path)?;
    if matches!(kind, Kind::Adapter | Kind::LanguageModel) {
        std::fs::create_dir_all(path).map_err(|cause| file::unwritable(path, cause))?;
    }
    let adapters = objective.adapters();
    let weights = match &adapters {
        Some(adapters) if kind == Kind::Adapter => return adapters.save(weights, path),
        Some(adapters) => &adapters.merge(weights)?,
        None => weights,
    };

    if let (Kind::LanguageModel, Some(model)) = (kind, trainer.model.as_language_model()) {
        // The others stay as the model's files have them.
        let frozen = objective.frozen();
        let is_adapted = |name: &str| adapters.as_ref().is_some_and(|adapters| adapters.layers.contains_key(name));
        let changed = weights.only(|name| !frozen.contains(name) || is_adapted(name) || trainer.weights.is_some());
        return model.save(&changed, trainer.saving.dtype, path);
    }
    match (kind, trainer.model.as_onnx()) {
        (Kind::Onnx, Some(model)) => model.save_with(weights, &weights.note, path),
        (Kind::Onnx, None) => export(trainer, loader, weights, Some(path)),
        (_, Some(model)) => model.state_dict(weights)?.save(path),
        (_, None) => weights.save(path),
    }
}

/// Without a path, it writes nothing.
fn export(trainer: &Trainer, loader: &DataLoader, weights: &Weights, path: Option<&Path>) -> Result<()> {
    let settings = Settings { inference: true, preset: Some(weights.clone()), ..Settings::default() };
    let output = Objective::record(&*trainer.model, &trainer.loss, loader, settings)?.output;
    let result = output.value_in(output.graph())?;
    let program = output.graph().state().main.clone().finish(&[result])?;
    let note = loader.data.note_of_export(&weights.note);
    onnx::export(&program, &|name| weights.get(name).cloned(), &note, path)
}

/// What PyTorch will not load from the file.
pub(super) fn warning(trainer: &Trainer, path: &Path) -> Option<String> {
    let model = trainer.model.as_onnx().filter(|_| file::extension(path) == "safetensors")?;
    model.unnamed_weights()
}
