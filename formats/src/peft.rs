//! LoRA adapters, in the folders that PEFT reads and writes.

use std::collections::BTreeMap;
use std::path::Path;

use polyreme_core::{Array, DType, Result, bail, ensure};
use serde_json::{Value, json};

use crate::json::Settings;
use crate::{Stored, file, safetensors};

/// The file by which a folder is known for an adapter's.
pub const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const PREFIX: &str = "base_model.model.";

/// What a layer's name is followed by in those of its two factors.
pub const FACTORS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// The adapters of one model.
#[derive(Clone, Debug, Default)]
pub struct Adapter {
    /// The inner size of each layer's factors.
    pub rank: usize,
    /// Their product is scaled by this over the rank.
    pub alpha: f64,
    /// Whether that is over the rank's root instead.
    pub is_rank_stabilized: bool,
    /// The rate of the dropout before the factors.
    pub dropout: f64,
    /// Whether the layers' weights are `[inputs, outputs]`.
    pub inputs_first: bool,
    /// The name of the language model that it is for, if it is for one.
    pub base: Option<String>,
    /// Ends of names, if each layer whose name ends so has factors.
    pub targets: Vec<String>,
    /// For each layer, `f32` factors of `[rank, inputs]` and `[outputs, rank]`.
    pub layers: BTreeMap<String, [Array; 2]>,
}

impl Adapter {
    /// The factor of the factors' product.
    pub fn scale(&self) -> f64 {
        let rank = self.rank as f64;
        self.alpha / if self.is_rank_stabilized { rank.sqrt() } else { rank }
    }

    /// Reads a folder.
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        ensure!(path.is_file(), Data, "{} is no adapter's folder: it has no {CONFIG}", folder.display());
        let unusable =
            |error: polyreme_core::Error| error.context(format!("cannot use the adapter {}", folder.display()));
        let mut adapter = Self::of_settings(&Settings::read(&path)?).map_err(unusable)?;

        ensure!(
            folder.join(WEIGHTS).is_file(),
            Data,
            "{} has no {WEIGHTS}; save the adapter again, with safe_serialization=True",
            folder.display()
        );
        let tensors = safetensors::read(&folder.join(WEIGHTS))?.tensors;
        adapter.layers = pair(tensors.into_iter().collect(), adapter.rank).map_err(unusable)?;
        Ok(adapter)
    }

    fn of_settings(settings: &Settings) -> Result<Self> {
        settings.only("peft_type", "LORA")?;
        settings.only("bias", "none")?;
        for variant in ["use_dora", "use_qalora", "lora_bias"] {
            settings.only(variant, false)?;
        }
        let unimplemented = "rank_pattern alpha_pattern modules_to_save layer_replication trainable_token_indices \
            target_parameters alora_invocation_tokens arrow_config use_bdlora";
        for key in unimplemented.split_whitespace() {
            settings.only(key, Value::Null)?;
        }
        // The others change the model's own weights too.
        if let Some(Value::String(start)) = settings.get("init_lora_weights")?
            && !["gaussian", "eva", "orthogonal"].contains(&&*start.to_lowercase())
        {
            bail!(Data, "its setting \"init_lora_weights\" is {start:?}; have PEFT convert it to a plain LoRA adapter");
        }

        let rank = settings.need("r")?;
        ensure!(rank > 0, Data, "its rank is 0");
        let is_narrowed = |key: &&str| settings.only(key, Value::Null).is_err();
        let is_for_all_layers = !["layers_to_transform", "exclude_modules"].iter().any(is_narrowed);
        Ok(Self {
            rank,
            alpha: settings.need("lora_alpha")?,
            is_rank_stabilized: settings.get("use_rslora")?.unwrap_or(false),
            dropout: settings.get("lora_dropout")?.unwrap_or(0.0),
            base: settings.get("base_model_name_or_path")?,
            // A regular expression says nothing here.
            targets: settings.get("target_modules").ok().flatten().filter(|_| is_for_all_layers).unwrap_or_default(),
            ..Self::default()
        })
    }

    /// Writes it into a folder that exists.
    pub fn write(&self, folder: &Path) -> Result<()> {
        let mut tensors = Vec::new();
        for (layer, factors) in &self.layers {
            for (end, factor) in FACTORS.iter().zip(factors) {
                tensors.push((format!("{PREFIX}{layer}{end}"), Stored::from(factor.clone())));
            }
        }
        safetensors::write_for_pytorch(&folder.join(WEIGHTS), tensors)?;

        let Value::Object(settings) = json!({
            "peft_type": "LORA",
            "task_type": self.base.as_ref().map(|_| "CAUSAL_LM"),
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "use_rslora": self.is_rank_stabilized,
            "bias": "none",
            "fan_in_fan_out": self.inputs_first,
            "target_modules": Vec::from_iter(self.layers.keys()),
        }) else {
            unreachable!("it is an object")
        };
        Settings(settings).write(&folder.join(CONFIG))?;
        file::remove_drafts(folder);
        Ok(())
    }
}

/// The factors of each layer.
fn pair(tensors: BTreeMap<String, Stored>, rank: usize) -> Result<BTreeMap<String, [Array; 2]>> {
    let mut layers = BTreeMap::new();
    for name in tensors.keys() {
        let Some(path) = FACTORS.iter().find_map(|end| name.strip_suffix(end)) else {
            bail!(Data, "it has {name:?}, but only the two factors of linear layers are implemented")
        };
        let layer = path.strip_prefix(PREFIX).unwrap_or(path);
        if layers.contains_key(layer) {
            continue;
        }
        let [Some(down), Some(up)] = FACTORS.map(|end| tensors.get(&format!("{path}{end}"))) else {
            bail!(Data, "it has only one of the two factors of {layer:?}")
        };
        let fits = matches!((down.shape(), up.shape()), (&[first, _], &[_, second]) if first == rank && second == rank);
        ensure!(
            fits,
            Data,
            "the factors of {layer:?} are {:?} and {:?}, but its rank is {rank}",
            down.shape(),
            up.shape()
        );
        layers.insert(layer.to_owned(), [down.to_array()?.cast(DType::F32)?, up.to_array()?.cast(DType::F32)?]);
    }
    ensure!(!layers.is_empty(), Data, "it has no weights");
    Ok(layers)
}
