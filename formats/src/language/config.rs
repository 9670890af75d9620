//! A decoder's `config.json`, in the old and the new form. Missing settings have the defaults of `transformers`.

use polyreme_core::{Result, bail, ensure};
use serde_json::Value;

use crate::json::Settings;

/// The most layers, and the largest of any other size.
const MAX_LAYERS: usize = 4096;
const MAX_SIZE: usize = 1 << 26;

/// The two ways to build a decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// RMS norms, rotary embedding and a gated feed-forward layer. Mistral and Qwen are of it too.
    Llama,
    /// Layer norms, a table of positions, and weights of `[inputs, outputs]`.
    Gpt2,
}

/// The function in a feed-forward layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    Relu,
}

/// How rotary embedding is stretched to longer texts than the model first learnt from.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Scaling {
    Linear { factor: f64 },
    Llama3 { factor: f64, low: f64, high: f64, original_positions: f64 },
}

/// All that decides what a decoder computes.
#[derive(Clone, Debug)]
pub struct Config {
    /// How it is built.
    pub family: Family,
    /// The number of tokens.
    pub vocabulary: usize,
    /// The longest row that it is made for.
    pub positions: usize,
    /// The features between layers.
    pub width: usize,
    /// Those within a feed-forward layer.
    pub inner_width: usize,
    /// The heads of the queries.
    pub heads: usize,
    /// Those of the keys and values.
    pub key_heads: usize,
    /// The features of a head.
    pub head_width: usize,
    /// For each layer, the most keys that a query sees, if there is a limit.
    pub windows: Vec<Option<usize>>,
    /// Of the feed-forward layers.
    pub activation: Activation,
    /// Of the norms.
    pub epsilon: f64,
    /// Of the rotary embedding.
    pub rotary_base: f64,
    /// Of the same.
    pub scaling: Option<Scaling>,
    /// Whether each head of the queries and keys has a norm.
    pub has_head_norms: bool,
    /// Whether the layers that make queries, keys and values have a bias.
    pub has_input_bias: bool,
    /// Whether the layer after attention has.
    pub has_output_bias: bool,
    /// Whether the feed-forward layers have.
    pub has_inner_bias: bool,
    /// Whether the last layer's weight is the table of tokens.
    pub is_tied: bool,
    /// The token whose vector gets no gradient from being looked up.
    pub padding: Option<usize>,
    /// The rate of dropout on attention's weights.
    pub attention_dropout: f64,
    /// That on the tokens' vectors.
    pub embedding_dropout: f64,
    /// That on what each part of a layer adds.
    pub residual_dropout: f64,
}

impl Config {
    pub(super) fn new(settings: &Settings) -> Result<Self> {
        settings.only("quantization_config", Value::Null)?;
        settings.only("pruned_heads", Value::Null)?;
        settings.only("add_cross_attention", false)?;
        settings.only("is_causal", true)?;
        for class in settings.get::<Vec<String>>("architectures")?.unwrap_or_default() {
            let has_other_head = class.contains("For") && !class.ends_with("ForCausalLM");
            ensure!(!has_other_head, Data, "it is a {class}, which does not predict next tokens; export it to ONNX");
        }

        let kind: String = settings.need("model_type")?;
        let config = match &*kind {
            "llama" | "mistral" | "qwen2" | "qwen3" => Self::of_llama(settings, &kind)?,
            "gpt2" => Self::of_gpt2(settings)?,
            _ => bail!(
                Data,
                "its \"model_type\" is {kind:?}, but only llama, mistral, qwen2, qwen3 and gpt2 are implemented; export \
                 the model to ONNX"
            ),
        };
        let Self { heads, key_heads, .. } = config;
        ensure!(heads.is_multiple_of(key_heads), Data, "its {heads} heads cannot share {key_heads} of keys and values");
        Ok(config)
    }

    /// Whether training draws random numbers.
    pub fn has_dropout(&self) -> bool {
        self.attention_dropout + self.embedding_dropout + self.residual_dropout > 0.0
    }

    fn of_llama(settings: &Settings, kind: &str) -> Result<Self> {
        let width = size(settings, "hidden_size", None)?;
        let heads = size(settings, "num_attention_heads", None)?;
        let vocabulary = size(settings, "vocab_size", None)?;
        let has_bias = ["llama", "qwen3"].contains(&kind) && settings.get("attention_bias")?.unwrap_or(false);
        let rotary = rotary_settings(settings)?;
        let padding = settings.get::<i64>("pad_token_id")?.map(|token| token.rem_euclid(vocabulary as i64) as usize);
        Ok(Self {
            family: Family::Llama,
            vocabulary,
            positions: size(settings, "max_position_embeddings", Some(if kind == "llama" { 2048 } else { 32768 }))?,
            width,
            inner_width: size(settings, "intermediate_size", None)?,
            heads,
            key_heads: size(settings, "num_key_value_heads", Some(heads))?,
            head_width: size(settings, "head_dim", Some(if kind == "qwen3" { 128 } else { width / heads }))?,
            windows: windows(settings, kind)?,
            activation: activation(settings, "hidden_act", "silu")?,
            epsilon: settings.get("rms_norm_eps")?.unwrap_or(1e-6),
            rotary_base: rotary.get("rope_theta")?.or(settings.get("rope_theta")?).unwrap_or(1e4),
            scaling: scaling(&rotary)?,
            has_head_norms: kind == "qwen3",
            has_input_bias: has_bias || kind == "qwen2",
            has_output_bias: has_bias,
            has_inner_bias: kind == "llama" && settings.get("mlp_bias")?.unwrap_or(false),
            is_tied: settings.get("tie_word_embeddings")?.unwrap_or(false),
            padding,
            attention_dropout: settings.get("attention_dropout")?.unwrap_or(0.0),
            embedding_dropout: 0.0,
            residual_dropout: 0.0,
        })
    }

    fn of_gpt2(settings: &Settings) -> Result<Self> {
        settings.only("scale_attn_weights", true)?;
        settings.only("scale_attn_by_inverse_layer_idx", false)?;
        let width = size(settings, "n_embd", Some(768))?;
        let heads = size(settings, "n_head", Some(12))?;
        Ok(Self {
            family: Family::Gpt2,
            vocabulary: size(settings, "vocab_size", Some(50257))?,
            positions: size(settings, "n_positions", Some(1024))?,
            width,
            inner_width: size(settings, "n_inner", Some(4 * width))?,
            heads,
            key_heads: heads,
            head_width: width / heads,
            windows: vec![None; layers(settings, "n_layer", Some(12))?],
            activation: activation(settings, "activation_function", "gelu_new")?,
            epsilon: settings.get("layer_norm_epsilon")?.unwrap_or(1e-5),
            rotary_base: 0.0,
            scaling: None,
            has_head_norms: false,
            has_input_bias: true,
            has_output_bias: true,
            has_inner_bias: true,
            is_tied: settings.get("tie_word_embeddings")?.unwrap_or(true),
            padding: None,
            attention_dropout: settings.get("attn_pdrop")?.unwrap_or(0.1),
            embedding_dropout: settings.get("embd_pdrop")?.unwrap_or(0.1),
            residual_dropout: settings.get("resid_pdrop")?.unwrap_or(0.1),
        })
    }
}

fn size(settings: &Settings, key: &str, default: Option<usize>) -> Result<usize> {
    let size = match settings.get(key)?.or(default) {
        Some(size) => size,
        None => settings.need(key)?,
    };
    ensure!((1..=MAX_SIZE).contains(&size), Data, "its {key:?} is {size}, but must be from 1 to {MAX_SIZE}");
    Ok(size)
}

fn layers(settings: &Settings, key: &str, default: Option<usize>) -> Result<usize> {
    let layers = size(settings, key, default)?;
    ensure!(layers <= MAX_LAYERS, Data, "it has {layers} layers, and the limit is {MAX_LAYERS}");
    Ok(layers)
}

fn activation(settings: &Settings, key: &str, default: &str) -> Result<Activation> {
    Ok(match settings.get::<String>(key)?.as_deref().unwrap_or(default) {
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        other => bail!(Data, "its {key:?} is {other:?}, but only silu, gelu, gelu_new and relu are implemented"),
    })
}

fn windows(settings: &Settings, kind: &str) -> Result<Vec<Option<usize>>> {
    let layers = layers(settings, "num_hidden_layers", None)?;
    let is_used = kind == "mistral" || (kind != "llama" && settings.get("use_sliding_window")?.unwrap_or(false));
    let has_window = is_used && settings.0.get("sliding_window") != Some(&Value::Null);
    let window = has_window.then(|| size(settings, "sliding_window", Some(4096))).transpose()?;
    if !kind.starts_with("qwen") {
        return Ok(vec![window; layers]);
    }

    let Some(kinds) = settings.get::<Vec<String>>("layer_types")? else {
        let first_sliding = settings.get("max_window_layers")?.unwrap_or(28);
        return Ok((0..layers).map(|layer| window.filter(|_| layer >= first_sliding)).collect());
    };
    ensure!(kinds.len() == layers, Data, "it has {layers} layers, but {} \"layer_types\"", kinds.len());
    let of_layer = |kind: &String| match &**kind {
        "full_attention" => Ok(None),
        "sliding_attention" if window.is_some() => Ok(window),
        _ => bail!(
            Data,
            "its \"layer_types\" have {kind:?}, but only full attention and a sliding window are implemented"
        ),
    };
    kinds.iter().map(of_layer).collect()
}

fn rotary_settings(settings: &Settings) -> Result<Settings> {
    let rotary = Settings(settings.get("rope_scaling")?.or(settings.get("rope_parameters")?).unwrap_or_default());
    settings.only("partial_rotary_factor", 1.0)?;
    settings.only("rope_interleaved", false)?;
    rotary.only("partial_rotary_factor", 1.0)?;
    for key in ["full_attention", "sliding_attention", "mrope_section"] {
        rotary.only(key, Value::Null)?;
    }
    Ok(rotary)
}

fn scaling(rotary: &Settings) -> Result<Option<Scaling>> {
    let kind: Option<String> = rotary.get("rope_type")?.or(rotary.get("type")?);
    Ok(match kind.as_deref() {
        None | Some("default") => None,
        Some("linear") => Some(Scaling::Linear { factor: rotary.need("factor")? }),
        Some("llama3") => Some(Scaling::Llama3 {
            factor: rotary.need("factor")?,
            low: rotary.need("low_freq_factor")?,
            high: rotary.need("high_freq_factor")?,
            original_positions: rotary.need("original_max_position_embeddings")?,
        }),
        Some(other) => {
            bail!(Data, "its \"rope_type\" is {other:?}, but only default, linear and llama3 are implemented")
        }
    })
}

impl Scaling {
    /// What becomes of a pair's radians a position.
    pub fn of(self, frequency: f32) -> f32 {
        let frequency = f64::from(frequency);
        let (factor, kept) = match self {
            Self::Linear { factor } => (factor, 0.0),
            Self::Llama3 { factor, low, high, original_positions } => {
                let turns = original_positions * frequency / std::f64::consts::TAU;
                (factor, ((turns - low) / (high - low)).clamp(0.0, 1.0))
            }
        };
        (frequency * (kept + (1.0 - kept) / factor)) as f32
    }
}
