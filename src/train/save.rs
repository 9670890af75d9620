//! Saves what has been trained, as the path asks.
//!
//! Where other ranks hold some of the weights, rank 0 takes one at a time and puts it into a file without a name, so it
//! never holds the whole model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use polyreme_core::{Deferred, bail, ensure};
use polyreme_distributed::{Holdings, Job};
use polyreme_formats::language::Folder;
use polyreme_formats::{Note, Stored, file, onnx, peft, safetensors};

use super::objective::Objective;
use super::setup::Setup;
use crate::graph::Settings;
use crate::preset::Preset;
use crate::weights::check_finite;
use crate::{Array, DType, DataLoader, Result};

/// Smaller tensors are not worth a file.
const LEAST_SPILLED: usize = 256 << 10;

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

fn kind(setup: &Setup, path: &Path) -> Result<Kind> {
    let Saving { merges, dtype, .. } = setup.saving;
    let extension = file::extension(path);
    // A folder may well be called "SmolLM2-1.7B".
    let is_folder =
        extension.is_empty() || extension.starts_with(|first: char| first.is_ascii_digit()) || path.is_dir();
    let is_language_model = setup.model().as_language_model().is_some();
    let kind = match &*extension {
        "safetensors" => Kind::Weights,
        "onnx" if !is_language_model => Kind::Onnx,
        _ if is_folder && setup.lora.is_some() && !merges => Kind::Adapter,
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

    ensure!(!merges || setup.lora.is_some(), Setting, "there is no adapter to merge; pass --lora or --adapter");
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
pub(super) fn merges(setup: &Setup, path: Option<&Path>) -> Result<bool> {
    let Some(path) = path.filter(|_| setup.lora.is_some()) else { return Ok(false) };
    Ok(kind(setup, path)? != Kind::Adapter)
}

/// Writes nothing, and only finds out before a long run what would go wrong after it.
pub(super) fn rehearse(setup: &Setup, loader: &DataLoader, objective: &Objective, path: &Path) -> Result<()> {
    let shown = path.display();
    match kind(setup, path)? {
        Kind::Onnx if setup.model().as_onnx().is_none() => {
            let blank = objective.blank_weights();
            // Zeros take no memory until they are written.
            let tensors = blank.values.iter().map(|(name, zeros)| Ok((name.clone(), zeros.make()?.into())));
            export(setup, loader, &blank, &tensors.collect::<Result<_>>()?, None)?
        }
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

/// Where tensors wait until they are written.
struct Shelf {
    /// Without one, in memory.
    folder: Option<PathBuf>,
}

impl Shelf {
    fn keep(&self, array: Array) -> Result<Stored> {
        match &self.folder {
            Some(folder) if array.bytes().len() >= LEAST_SPILLED => Stored::spilled(&array, folder),
            _ => Ok(array.into()),
        }
    }

    fn keep_all(&self, weights: &Preset) -> Result<BTreeMap<String, Stored>> {
        let keep = |(name, value): (&String, &Deferred)| {
            let array = value.make()?;
            check_finite(name, &array)?;
            Ok((name.clone(), self.keep(array)?))
        };
        weights.values.iter().map(keep).collect()
    }
}

/// Saves the weights that the places of a job hold. All ranks must call it together. Only rank 0's path counts.
pub(super) fn save(
    setup: &Setup,
    loader: &DataLoader,
    objective: &Objective,
    job: &Job,
    holdings: &Holdings,
    note: Note,
    path: Option<&Path>,
) -> Result<()> {
    let path = path.filter(|_| job.rank() == 0);
    let kind = path.map(|path| kind(setup, path)).transpose()?;
    // A language model's other weights stay as its files have them.
    let has_files = setup.model().as_language_model().is_some_and(|model| model.is_trained());
    let keeps_files = kind == Some(Kind::LanguageModel) && has_files && setup.weights.is_none();
    let [saves, keeps_files] = job.all_gather("what is saved", &[path.is_some(), keeps_files])?[0];
    if !saves {
        return Ok(());
    }

    let adapters = objective.adapters();
    let frozen = objective.frozen();
    let is_adapted = |name: &str| adapters.as_ref().is_some_and(|adapters| adapters.layers.contains_key(name));
    let is_wanted = |name: &&str| !keeps_files || !frozen.contains(*name) || is_adapted(name);
    let names = Vec::from_iter(holdings.types().map(|(name, _)| name).filter(is_wanted));
    let Some((path, kind)) = path.zip(kind) else {
        return names.into_iter().try_for_each(|name| holdings.collect(name).map(drop));
    };

    if matches!(kind, Kind::Adapter | Kind::LanguageModel) {
        std::fs::create_dir_all(path).map_err(|cause| file::unwritable(path, cause))?;
    }
    let is_spread = names.iter().any(|name| !holdings.is_whole_on(name, 0));
    let folder = if path.is_dir() { path } else { file::folder_of(path) };
    let shelf = Shelf { folder: is_spread.then(|| folder.to_owned()) };
    let mut weights = Preset { note, ..Preset::default() };
    for name in names {
        let (name, array) = objective.as_weight(name, holdings.collect(name)?.expect("on rank 0"))?;
        let value = if is_spread { job.excused(|| shelf.keep(array))?.deferred() } else { array.into() };
        weights.values.insert(name, value);
    }

    job.excused(|| {
        let weights = match &adapters {
            Some(adapters) if kind == Kind::Adapter => return adapters.save(&weights, path),
            Some(adapters) => adapters.merge(&weights)?,
            None => weights,
        };
        write(setup, loader, weights, &shelf, kind, path)
    })
}

fn write(
    setup: &Setup,
    loader: &DataLoader,
    mut weights: Preset,
    shelf: &Shelf,
    kind: Kind,
    path: &Path,
) -> Result<()> {
    if let (Kind::LanguageModel, Some(model)) = (kind, setup.model().as_language_model()) {
        for value in weights.values.values_mut() {
            *value = value.clone().cast(setup.saving.dtype);
        }
        return model.save(shelf.keep_all(&weights)?, path);
    }
    if let (Kind::Weights, Some(model)) = (kind, setup.model().as_onnx()) {
        weights = model.module_weights(&weights)?;
    }

    let tensors = shelf.keep_all(&weights)?;
    match (kind, setup.model().as_onnx()) {
        (Kind::Onnx, Some(model)) => {
            model.network().with_weights(|name| tensors.get(name).cloned())?.save(path, &weights.note)
        }
        (Kind::Onnx, None) => export(setup, loader, &weights, &tensors, Some(path)),
        _ => safetensors::write(path, tensors.into_iter().collect(), &weights.note),
    }
}

/// Without a path, it writes nothing.
fn export(
    setup: &Setup,
    loader: &DataLoader,
    weights: &Preset,
    tensors: &BTreeMap<String, Stored>,
    path: Option<&Path>,
) -> Result<()> {
    let settings = Settings { inference: true, preset: Some(weights.clone()), ..Settings::default() };
    let output = Objective::record(setup.model(), &setup.loss, loader, settings)?.output;
    let result = output.value_in(output.graph())?;
    let program = output.graph().state().main.clone().finish(&[result])?;
    let note = loader.data.note_of_export(&weights.note);
    onnx::export(&program, &|name| tensors.get(name).cloned(), &note, path)
}

/// What PyTorch will not load from the file.
pub(super) fn warning(setup: &Setup, path: &Path) -> Option<String> {
    let model = setup.model().as_onnx().filter(|_| file::extension(path) == "safetensors")?;
    model.unnamed_weights()
}
