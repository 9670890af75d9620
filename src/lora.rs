//! Low-rank adapters: which layers get them, what they start as, and what becomes of them after training.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use globset::GlobMatcher;
use polyreme_core::{Deferred, bail, ensure};
use polyreme_formats::checkpoint::Facts;
use polyreme_formats::language::HEAD;
use polyreme_formats::peft::{Adapter, FACTORS};

use crate::glob::glob;
use crate::graph::LinearLayer;
use crate::preset::Preset;
use crate::{Array, Graph, LanguageModel, Result, Tensor};

/// The largest rank. Real ones are at most a few hundred.
const MAX_RANK: usize = 4096;

/// Trains two thin matrices beside each linear layer, and leaves the model's own weights as they are. It works for any
/// model: see [`Trainer::lora`](crate::Trainer::lora).
#[derive(Clone, Debug)]
#[must_use]
pub struct Lora {
    /// Without layers, unless it has been loaded.
    adapter: Adapter,
    targets: Vec<String>,
    /// The folder that it has been loaded from.
    source: Option<String>,
}

/// The adapters of one model's layers.
pub(crate) struct Adapters {
    pub adapter: Adapter,
    /// By the name of the layer's weight.
    pub layers: BTreeMap<String, LinearLayer>,
    /// Why they may not be meant for this model.
    mismatch: Option<String>,
}

impl Lora {
    /// New adapters of this rank for each linear layer but the last, with an alpha of twice the rank. As in PEFT, they
    /// change nothing at first.
    pub fn new(rank: usize) -> Self {
        let adapter = Adapter { rank, alpha: 2.0 * rank as f64, ..Adapter::default() };
        Self { adapter, targets: Vec::new(), source: None }
    }

    /// Reads a folder as PEFT saves it, or [`Trainer::save`](crate::Trainer::save).
    pub fn load(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        Ok(Self { adapter: Adapter::read(folder)?, targets: Vec::new(), source: Some(folder.display().to_string()) })
    }

    /// Sets alpha. What an adapter adds is scaled by it over the rank.
    pub fn alpha(self, alpha: f64) -> Self {
        Self { adapter: Adapter { alpha, ..self.adapter }, ..self }
    }

    /// Gives new adapters only to the layers whose names, or the ends of those, match a glob, such as `q_proj` or
    /// `*.mlp.*`. It can be repeated.
    pub fn targets(mut self, glob: impl Into<String>) -> Self {
        self.targets.push(glob.into());
        self
    }

    /// The adapters for the linear layers that a graph has recorded.
    pub(crate) fn for_layers(&self, survey: &Graph, language: Option<&LanguageModel>) -> Result<Arc<Adapters>> {
        let Adapter { rank, alpha, .. } = self.adapter;
        ensure!((1..=MAX_RANK).contains(&rank), Setting, "the rank of LoRA must be from 1 to {MAX_RANK}, not {rank}");
        ensure!(alpha.is_finite() && alpha > 0.0, Setting, "the alpha of LoRA must be above 0, not {alpha}");

        let mut layers = survey.state().linear_layers.clone();
        // A tied head's weight is the table of tokens too, which an adapter would change with it.
        if let Some(model) = language.filter(|model| model.config().is_tied) {
            layers.retain(|layer| layer.weight != HEAD && layer.module != model.table());
        }
        let chosen = match &self.source {
            Some(source) => self.loaded_layers(layers).map_err(|error| {
                error.context(format!("the adapter {source} does not fit the model; is it another model's?"))
            })?,
            None if self.targets.is_empty() => all_but_the_head(layers, language.is_some())?,
            None => self.targeted_layers(layers)?,
        };

        let mismatch = language.and_then(|model| self.mismatch(model, chosen.first()?));
        let adapter = Adapter {
            inputs_first: language.is_some() && chosen.iter().any(|layer| layer.inputs_first),
            base: language.map(|model| model.name().to_owned()),
            ..self.adapter.clone()
        };
        let layers = chosen.into_iter().map(|layer| (layer.weight.clone(), layer)).collect();
        Ok(Arc::new(Adapters { adapter, layers, mismatch }))
    }

    /// A base model and its instruction-tuned twin have the same shapes, so only their weights tell them apart.
    fn mismatch(&self, model: &LanguageModel, layer: &LinearLayer) -> Option<String> {
        let base = self.adapter.base.as_deref().filter(|&base| base != model.name())?;
        model
            .differs_from(base, &layer.weight)
            .then(|| format!("the adapter was trained on {base}, which has other weights than {}", model.name()))
    }

    fn loaded_layers(&self, mut layers: Vec<LinearLayer>) -> Result<Vec<LinearLayer>> {
        ensure!(self.targets.is_empty(), Setting, "an adapter that is loaded has its layers already");
        for (module, [down, up]) in &self.adapter.layers {
            let Some(layer) = layers.iter().find(|layer| layer.module == *module) else {
                bail!(Data, "it adapts {module:?}, but the model's linear layers are such as {:?}", examples(&layers))
            };
            let sizes = [down.shape()[1], up.shape()[0]];
            let own = [layer.inputs, layer.outputs];
            ensure!(
                sizes == own,
                Data,
                "the inputs and outputs of its {module:?} are {sizes:?}, but the model's {own:?}"
            );
        }

        let is_target =
            |layer: &LinearLayer| ends(&layer.module).any(|end| self.adapter.targets.iter().any(|own| own == end));
        let is_adapted = |layer: &LinearLayer| self.adapter.layers.contains_key(&layer.module);
        if let Some(layer) = layers.iter().find(|layer| is_target(layer) && !is_adapted(layer)) {
            bail!(Data, "it should adapt {:?}, but has no weights for that layer", layer.module);
        }
        layers.retain(is_adapted);
        Ok(layers)
    }

    fn targeted_layers(&self, mut layers: Vec<LinearLayer>) -> Result<Vec<LinearLayer>> {
        let matches = |glob: &GlobMatcher, layer: &LinearLayer| {
            glob.is_match(&layer.weight) || ends(&layer.module).any(|end| glob.is_match(end))
        };
        let globs: Vec<GlobMatcher> = self.targets.iter().map(|pattern| glob(pattern)).collect::<Result<_>>()?;
        for (glob, pattern) in globs.iter().zip(&self.targets) {
            let is_used = layers.iter().any(|layer| matches(glob, layer));
            ensure!(
                is_used,
                Setting,
                "{pattern:?} matches no linear layer; their names are such as {:?}",
                examples(&layers)
            );
        }
        layers.retain(|layer| globs.iter().any(|glob| matches(glob, layer)));
        Ok(layers)
    }
}

/// A dotted name, and what follows each dot.
fn ends(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |rest| Some(rest.split_once('.')?.1))
}

fn examples(layers: &[LinearLayer]) -> Vec<&str> {
    layers.iter().take(7).map(|layer| &*layer.module).collect()
}

fn all_but_the_head(mut layers: Vec<LinearLayer>, is_language_model: bool) -> Result<Vec<LinearLayer>> {
    layers.pop_if(|last| !is_language_model || last.weight == HEAD);
    ensure!(
        !layers.is_empty(),
        Setting,
        "the model has no linear layer before its last for LoRA to adapt; name the last with --lora-targets, or choose \
         weights with --train-only"
    );
    Ok(layers)
}

impl Adapters {
    /// What a run that resumes must have in common with this one. Checkpoints hold it, so its wording must not change.
    pub fn facts(&self) -> Facts {
        vec![("LoRA scale".to_owned(), self.adapter.scale().to_string())]
    }

    /// What may not be as the user means it.
    pub fn warnings(&self, is_training: bool) -> impl Iterator<Item = String> {
        let rate = self.adapter.dropout;
        let dropout = (is_training && rate > 0.0)
            .then(|| format!("the adapter has a lora_dropout of {rate}, which is not implemented; it trains without"));
        self.mismatch.clone().into_iter().chain(dropout)
    }

    fn factors(layer: &LinearLayer, weights: &Preset) -> Result<[Array; 2]> {
        let [down, up] = FACTORS.map(|end| weights.values[&format!("{}{end}", layer.module)].make());
        Ok([down?, up?])
    }

    /// Writes the factors among `weights` into a folder, for PEFT.
    pub fn save(&self, weights: &Preset, folder: &Path) -> Result<()> {
        let layers = self.layers.values().map(|layer| Ok((layer.module.clone(), Self::factors(layer, weights)?)));
        Adapter { layers: layers.collect::<Result<_>>()?, ..self.adapter.clone() }.write(folder)
    }

    /// The model's own weights among `weights`, with what the factors add to them.
    pub fn merge(&self, weights: &Preset) -> Result<Preset> {
        let mut merged = weights.clone();
        merged.values.retain(|name, _| !self.is_factor(name));
        for (name, layer) in &self.layers {
            let weight = weights.values[name].clone();
            let factors = Self::factors(layer, weights)?;
            let scale = self.adapter.scale();
            let inputs_first = layer.inputs_first;
            let ty = weight.ty().clone();
            let add = move || {
                let [down, up] = factors.clone().map(Tensor::from);
                let mut change = (up * scale)?.matmul(&down)?;
                if inputs_first {
                    change = change.transpose(0, 1)?;
                }
                let sum = (Tensor::from(weight.make()?.cast(change.dtype())?) + change)?;
                sum.to_array()?.cast(weight.ty().dtype)
            };
            merged.values.insert(name.clone(), Deferred::new(ty, add));
        }
        Ok(merged)
    }

    pub fn is_factor(&self, name: &str) -> bool {
        let module = FACTORS.iter().find_map(|end| name.strip_suffix(end));
        module.is_some_and(|module| self.layers.values().any(|layer| layer.module == module))
    }
}
