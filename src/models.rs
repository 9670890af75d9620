//! The built-in models. Each sizes its first and last layer to the data, or to the weights that it starts from.
//!
//! Their weights have the names that PyTorch gives the same layers in an `nn.Sequential`.

use std::str::FromStr;

use polyreme_core::{bail, ensure, error};

use crate::data::Bytes;
use crate::model::BATCH;
use crate::nn::{BatchNorm, Conv, Embedding, LayerNorm, Linear, Pool, SelfAttention};
use crate::{Batch, DType, Dim, Error, Init, Loss, Model, Result, Tensor};

/// The most classes or tokens that a model sizes itself to. More are far likelier a mistake than a wish.
const MAX_CLASSES: usize = 1 << 19;

/// More whole numbers than this may well be amounts, such as prices or years.
const MANY_CLASSES: usize = 128;

/// √6. Before a ReLU with no norm, it keeps the signal's size from layer to layer, and so speeds up the first epochs.
const HE: f64 = 2.449_489_742_783_178;

/// A ready-made model. Inputs of type `u8` are pixels, and are divided by 255, except in [`BuiltIn::Gpt`].
/// Its weights remember that, so later data is scaled alike in whichever type it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BuiltIn {
    /// Two hidden layers of 512.
    Mlp,
    /// Two convolutions, of 32 and 64 channels, each with pooling, and a hidden layer of 128.
    Cnn,
    /// Three residual blocks, of 16, 32 and 64 channels, with batch norm.
    Resnet,
    /// A transformer decoder of four blocks, width 128 and four heads.
    Gpt,
}

impl FromStr for BuiltIn {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = [("mlp", Self::Mlp), ("cnn", Self::Cnn), ("resnet", Self::Resnet), ("gpt", Self::Gpt)];
        let found = known.into_iter().find(|(own, _)| name.eq_ignore_ascii_case(own)).map(|(_, model)| model);
        found.ok_or_else(|| error!(Setting, "there is no built-in model {name:?}; there are mlp, cnn, resnet and gpt"))
    }
}

impl Model for BuiltIn {
    fn forward(&self, batch: &Batch) -> Result<Tensor> {
        ensure!(
            !matches!(batch.loss, Loss::Output(_)),
            Setting,
            "a built-in model does not compute its own loss; choose one with --loss"
        );
        match self {
            Self::Mlp => mlp(batch),
            Self::Cnn => cnn(batch),
            Self::Resnet => resnet(batch),
            Self::Gpt => gpt(batch),
        }
    }
}

fn mlp(batch: &Batch) -> Result<Tensor> {
    let x = numbers(batch)?;
    let x = if x.rank() == 1 { x.unsqueeze(1)? } else { x.flatten(1)? };
    let x = Linear::new("1", 512).gain(HE).forward(&x)?.relu()?;
    let x = Linear::new("3", 512).gain(HE).forward(&x)?.relu()?;
    head("5", &x, batch)
}

fn cnn(batch: &Batch) -> Result<Tensor> {
    let mut x = images(batch)?;
    for (name, channels) in [("0", 32), ("3", 64)] {
        x = Pool::max(2).forward(&Conv::new(name, channels, 3).padding(1).gain(HE).forward(&x)?.relu()?)?;
    }
    head("9", &Linear::new("7", 128).gain(HE).forward(&x.flatten(1)?)?.relu()?, batch)
}

fn resnet(batch: &Batch) -> Result<Tensor> {
    let conv_norm = |name: &str, x: &Tensor, channels, size, stride| {
        let conv = Conv::new(format!("{name}.0"), channels, size).stride(stride).padding(size / 2).bias(false);
        BatchNorm::new(format!("{name}.1")).forward(&conv.forward(x)?)
    };
    let mut x = conv_norm("0", &images(batch)?, 16, 3, 1)?.relu()?;
    for (block, channels, stride) in [(2, 16, 1), (3, 32, 2), (4, 64, 2)] {
        let body = conv_norm(&format!("{block}.body.0"), &x, channels, 3, stride)?.relu()?;
        let body = conv_norm(&format!("{block}.body.2"), &body, channels, 3, 1)?;
        let skip = if stride == 1 { x } else { conv_norm(&format!("{block}.skip"), &x, channels, 1, stride)? };
        x = (body + skip)?.relu()?;
    }
    head("7", &x.mean(&[2, 3])?, batch)
}

fn gpt(batch: &Batch) -> Result<Tensor> {
    const WIDTH: usize = 128;
    let tokens = batch.only_input()?;
    let graph = batch.graph();
    let fits = tokens.rank() == 2 && !tokens.dtype().is_float();
    ensure!(
        fits,
        Data,
        "gpt takes integer tokens, [batch, positions], but {} has {}; give it a text file",
        batch.data,
        tokens.ty()
    );
    let vocabulary = match graph.preset_shape("token.weight").as_deref() {
        Some(&[tokens, _]) => tokens,
        _ => classes(batch, batch.input_field()?)?.len().max(classes(batch, batch.data.label()?)?.len()).max(256),
    };
    let position = graph.parameter("position", &[tokens.size(1)?, WIDTH], Init::Normal(0.02))?;
    let mut x = (Embedding::new("token", vocabulary, WIDTH).forward(&tokens)? + position)?;
    for block in (0..4).map(|number| format!("blocks.{number}")) {
        let normed = LayerNorm::new(format!("{block}.norm1")).forward(&x)?;
        x = (x + SelfAttention::new(&block, 4).causal(true).forward(&normed)?)?;
        let normed = LayerNorm::new(format!("{block}.norm2")).forward(&x)?;
        let hidden = Linear::new(format!("{block}.up"), 4 * WIDTH).forward(&normed)?.gelu_tanh()?;
        x = (x + Linear::new(format!("{block}.down"), WIDTH).forward(&hidden)?)?;
    }
    batch.likely_class_axis.get_or_init(|| 2);
    Linear::new("head", vocabulary).forward(&LayerNorm::new("norm").forward(&x)?)
}

fn numbers(batch: &Batch) -> Result<Tensor> {
    let x = batch.only_input()?;
    batch.convert(&batch.data.fields()[batch.input_field()?].name, &x, DType::F32, Bytes::Pixels)
}

/// The input as `[batch, channels, height, width]`.
fn images(batch: &Batch) -> Result<Tensor> {
    let x = numbers(batch)?;
    match *batch.data.fields()[batch.input_field()?].shape {
        [height, width, 1 | 3 | 4] if height.min(width) > 4 => x.permute(&[0, 3, 1, 2]),
        [_, _, _] => Ok(x),
        [_, _] => x.unsqueeze(1),
        [pixels] if pixels.isqrt().pow(2) == pixels => {
            x.reshape(&[BATCH, Dim::Fixed(1), pixels.isqrt().into(), pixels.isqrt().into()])
        }
        _ => bail!(
            Data,
            "this model takes images, [batch, channels, height, width], but {} has {}; try mlp",
            batch.data,
            x.ty()
        ),
    }
}

/// The last layer, with the outputs that the labels ask for.
fn head(name: &str, x: &Tensor, batch: &Batch) -> Result<Tensor> {
    let outputs = match (batch.graph().preset_shape(&format!("{name}.weight")).as_deref(), batch.loss) {
        (Some(&[outputs, _]), _) => outputs,
        (_, Loss::CrossEntropy) => {
            let seen = classes(batch, batch.data.label()?)?;
            let classes = seen.len();
            let used = seen.iter().filter(|&&seen| seen).count();
            if 2 * used < classes {
                batch.graph().warn(format!(
                    "the labels go up to {}, but only {used} occur; is that label wrong, or is \
                    this a regression (--loss mse)?",
                    classes - 1
                ));
            } else if used > MANY_CLASSES && !batch.is_loss_chosen && batch.data.classes().is_empty() {
                batch.graph().warn(format!(
                    "the labels are {used} different whole numbers, and each is trained as a class of its own; pass --loss \
                     mse if they are amounts, or --loss cross-entropy if they are classes"
                ));
            }
            classes.max(batch.data.classes().len()).max(2)
        }
        _ => batch.data.fields()[batch.data.label()?].shape.iter().product(),
    };
    Linear::new(name, outputs).forward(x)
}

/// For each number up to the largest in a field, whether it occurs.
fn classes(batch: &Batch, field: usize) -> Result<Vec<bool>> {
    ensure!(
        batch.data.samples().is_some(),
        Setting,
        "a built-in model cannot count the classes of a generator; start it from weights"
    );
    let mut seen = Vec::new();
    batch.data.scan(field, |number| {
        if batch.ignored_label == Some(number as i64) && batch.data.label().is_ok_and(|label| label == field) {
            return Ok(());
        }
        let class = number as usize;
        ensure!(
            class < MAX_CLASSES,
            Data,
            "{number} is out of range: a built-in model has at most {MAX_CLASSES} classes, counted from 0"
        );
        seen.resize(seen.len().max(class + 1), false);
        seen[class] = true;
        Ok(())
    })?;
    Ok(seen)
}
