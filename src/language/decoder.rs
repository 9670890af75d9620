//! One decoder for all the families, written with the public layers alone. Its weights have the names that
//! `transformers` gives them.

use polyreme_formats::language::{Activation, Config, Family};

use crate::nn::{CausalAttention, Embedding, KvCache, LayerNorm, Linear, RmsNorm, Rotary, dropout};
use crate::{Dim, Result, Tensor};

/// What all layers share.
struct Decoder<'a> {
    config: &'a Config,
    attention: CausalAttention,
    cache: Option<&'a KvCache>,
}

/// The features of each token after the last norm. With a `cache`, the tokens follow those of earlier runs.
pub(super) fn body(config: &Config, tokens: &Tensor, positions: &Tensor, cache: Option<&KvCache>) -> Result<Tensor> {
    let attention =
        if cache.is_some() { CausalAttention::cached(positions)? } else { CausalAttention::new(positions)? };
    let decoder = Decoder { config, attention: attention.dropout(config.attention_dropout), cache };
    match config.family {
        Family::Llama => decoder.llama(tokens, positions),
        Family::Gpt2 => decoder.gpt2(tokens, positions),
    }
}

/// The logits of the next tokens.
pub(super) fn head(config: &Config, features: &Tensor) -> Result<Tensor> {
    let name = if config.is_tied { table(config) } else { "lm_head" };
    Linear::new(name, config.vocabulary).bias(false).forward(features)
}

/// The name of the layer that has a vector for each token.
pub(super) fn table(config: &Config) -> &'static str {
    match config.family {
        Family::Llama => "model.embed_tokens",
        Family::Gpt2 => "transformer.wte",
    }
}

impl Decoder<'_> {
    fn llama(&self, tokens: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let config = self.config;
        let mut frequencies = Rotary::frequencies(config.head_width, config.rotary_base);
        if let Some(scaling) = config.scaling {
            frequencies = frequencies.into_iter().map(|frequency| scaling.of(frequency)).collect();
        }
        let rotary = Rotary::new(positions, &frequencies)?;

        let mut x = self.embed(tokens)?;
        for layer in 0..config.windows.len() {
            let name = format!("model.layers.{layer}");
            let normed = self.rms_norm(format!("{name}.input_layernorm"), &x)?;
            x = (x + self.llama_attention(layer, &normed, &rotary)?)?;
            let normed = self.rms_norm(format!("{name}.post_attention_layernorm"), &x)?;
            x = (x + self.gated_feed_forward(&format!("{name}.mlp"), &normed)?)?;
        }
        self.rms_norm("model.norm".to_owned(), &x)
    }

    fn llama_attention(&self, layer: usize, x: &Tensor, rotary: &Rotary) -> Result<Tensor> {
        let config = self.config;
        let name = format!("model.layers.{layer}.self_attn");
        let project = |part: &str, heads: usize| {
            let linear = Linear::new(format!("{name}.{part}"), heads * config.head_width).bias(config.has_input_bias);
            self.by_head(&linear.forward(x)?)
        };
        let mut query = project("q_proj", config.heads)?;
        let mut key = project("k_proj", config.key_heads)?;
        let value = project("v_proj", config.key_heads)?;
        if config.has_head_norms {
            query = self.rms_norm(format!("{name}.q_norm"), &query)?;
            key = self.rms_norm(format!("{name}.k_norm"), &key)?;
        }

        let attended = self.attend(layer, rotary.forward(&query)?, rotary.forward(&key)?, value)?;
        Linear::new(format!("{name}.o_proj"), config.width).bias(config.has_output_bias).forward(&attended)
    }

    fn gated_feed_forward(&self, name: &str, x: &Tensor) -> Result<Tensor> {
        let config = self.config;
        let linear = |part: &str, outputs| Linear::new(format!("{name}.{part}"), outputs).bias(config.has_inner_bias);
        let gate = linear("gate_proj", config.inner_width).forward(x)?;
        let up = linear("up_proj", config.inner_width).forward(x)?;
        linear("down_proj", config.width).forward(&(self.activate(&gate)? * up)?)
    }

    fn gpt2(&self, tokens: &Tensor, positions: &Tensor) -> Result<Tensor> {
        let config = self.config;
        let places = Embedding::new("transformer.wpe", config.positions, config.width).forward(positions)?;
        let mut x = dropout(&(self.embed(tokens)? + places)?, config.embedding_dropout)?;

        for layer in 0..config.windows.len() {
            let name = format!("transformer.h.{layer}");
            let linear = |part: &str, outputs| Linear::new(format!("{name}.{part}"), outputs).inputs_first(true);

            let normed = self.layer_norm(format!("{name}.ln_1"), &x)?;
            let parts = linear("attn.c_attn", 3 * config.width).forward(&normed)?.split(-1, &[config.width; 3])?;
            let [query, key, value] = [0, 1, 2].map(|part| self.by_head(&parts[part]));
            let mixed = linear("attn.c_proj", config.width).forward(&self.attend(layer, query?, key?, value?)?)?;
            x = (x + dropout(&mixed, config.residual_dropout)?)?;

            let normed = self.layer_norm(format!("{name}.ln_2"), &x)?;
            let inner = self.activate(&linear("mlp.c_fc", config.inner_width).forward(&normed)?)?;
            x = (x + dropout(&linear("mlp.c_proj", config.width).forward(&inner)?, config.residual_dropout)?)?;
        }
        self.layer_norm("transformer.ln_f".to_owned(), &x)
    }

    fn embed(&self, tokens: &Tensor) -> Result<Tensor> {
        let config = self.config;
        let mut embedding = Embedding::new(table(config), config.vocabulary, config.width);
        if let Some(token) = config.padding {
            embedding = embedding.padding(token);
        }
        embedding.forward(tokens)
    }

    /// `[batch, length, features]` as `[batch, length, heads, features of a head]`.
    fn by_head(&self, x: &Tensor) -> Result<Tensor> {
        let shape = x.shape();
        let width = self.config.head_width;
        x.reshape(&[shape[0], shape[1], Dim::Fixed(x.size(2)? / width), Dim::Fixed(width)])
    }

    /// Attention, with its heads joined again.
    fn attend(&self, layer: usize, query: Tensor, mut key: Tensor, mut value: Tensor) -> Result<Tensor> {
        if let Some(cache) = self.cache {
            key = cache.extend(&format!("cache.{layer}.keys"), &key)?;
            value = cache.extend(&format!("cache.{layer}.values"), &value)?;
        }
        let mut attention = self.attention.clone();
        if let Some(keys) = self.config.windows[layer] {
            attention = attention.window(keys)?;
        }
        attention.forward(&query, &key, &value)?.flatten(2)
    }

    fn activate(&self, x: &Tensor) -> Result<Tensor> {
        match self.config.activation {
            Activation::Silu => x.silu(),
            Activation::Gelu => x.gelu(),
            Activation::GeluTanh => x.gelu_tanh(),
            Activation::Relu => x.relu(),
        }
    }

    fn rms_norm(&self, name: String, x: &Tensor) -> Result<Tensor> {
        RmsNorm::new(name).epsilon(self.config.epsilon).forward(x)
    }

    fn layer_norm(&self, name: String, x: &Tensor) -> Result<Tensor> {
        LayerNorm::new(name).epsilon(self.config.epsilon).forward(x)
    }
}
