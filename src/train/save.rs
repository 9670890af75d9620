//! Saves what has been trained, as the file's name asks.

use std::path::Path;

use polyreme_core::bail;
use polyreme_formats::{file, onnx};

use super::Trainer;
use super::objective::Objective;
use crate::graph::Settings;
use crate::{DataLoader, Result, Weights};

/// With `rehearse`, it writes nothing, and only finds out before a long run what would go wrong after it.
pub(super) fn save(
    trainer: &Trainer,
    loader: &DataLoader,
    weights: &Weights,
    path: &Path,
    rehearse: bool,
) -> Result<()> {
    match (file::extension(path).as_str(), trainer.model.as_onnx()) {
        ("safetensors", _) | ("onnx", Some(_)) if rehearse => {}
        ("safetensors", Some(model)) => model.state_dict(weights)?.save(path)?,
        ("safetensors", None) => weights.save(path)?,
        ("onnx", Some(model)) => model.save_with(weights, &weights.note, path)?,
        ("onnx", None) => {
            let settings = Settings { inference: true, preset: Some(weights.clone()), ..Settings::default() };
            let output = Objective::record(&*trainer.model, &trainer.loss, loader, settings)?.output;
            let result = output.value_in(output.graph())?;
            let program = output.graph().state().main.clone().finish(&[result])?;
            let note = loader.data.note_of_export(&weights.note);
            onnx::export(&program, &|name| weights.get(name).cloned(), &note, (!rehearse).then_some(path))?;
        }
        _ => bail!(Setting, "cannot save {}: its name must end in .safetensors or .onnx", path.display()),
    }
    if rehearse { file::check_writable(path) } else { Ok(()) }
}

/// What PyTorch will not load from the file.
pub(super) fn warning(trainer: &Trainer, path: &Path) -> Option<String> {
    let model = trainer.model.as_onnx().filter(|_| file::extension(path) == "safetensors")?;
    model.unnamed_weights()
}
