//! A classifier's last product together with its cross-entropy. It goes through the rows in chunks, so the logits of
//! all rows never exist at once.

mod banded;

use super::{
    Along, ArgExtreme, Backward, Band, Binary, Compare, Concat, CrossEntropy, CrossEntropyGrad, Gradients, Index,
    MatMul, OnBand, Op, Reduction, Sharding, Slice, expect,
};
use crate::ir::{Builder, Type, Value};
use crate::{DType, Result, bail, ensure};

/// Takes `i64` labels, a matrix with a row for each, the weights, and perhaps a bias. Gives each row's loss, and whether
/// its largest logit is its label's. A row whose label is ignored has no loss and no hit.
///
/// With `gradients`, a last input is the gradient of the losses, and the gradients that are asked for follow the two
/// outputs. One pass over the logits then gives all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearCrossEntropy {
    /// Whether the weights have a row for each class. If not, they have a column for each.
    pub transposed: bool,
    /// Whether there is a bias.
    pub has_bias: bool,
    /// Whether the products may round their operands to `bf16`.
    pub rounds: bool,
    /// The gradients that it gives too.
    pub gradients: Option<LinearGradients>,
    /// The classes that this place has the weights of, unless it has all. The gradient of the matrix is then its term.
    pub band: Option<Band>,
}

/// Which gradients are given, in this order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LinearGradients {
    /// That of the matrix.
    pub rows: bool,
    /// That of the weights.
    pub weights: bool,
    /// That of the bias.
    pub bias: bool,
}

impl LinearGradients {
    /// For each of the three, which of the op's outputs it is.
    pub fn outputs(self) -> [Option<usize>; 3] {
        let mut next = 2..;
        [self.rows, self.weights, self.bias].map(|is_given| if is_given { next.next() } else { None })
    }
}

/// What follows from some rows of logits and their labels.
struct Judged {
    losses: Value,
    hits: Value,
    /// If the gradient of the losses is given.
    to_logits: Option<Value>,
}

fn judge(b: &mut Builder, logits: Value, labels: Value, to_losses: Option<Value>) -> Result<Judged> {
    let predicted = b.apply(ArgExtreme { axis: 1, largest: true, last: false, keep: false }, &[logits])?;
    Ok(Judged {
        losses: b.apply(CrossEntropy, &[logits, labels])?,
        hits: b.apply(Compare::Equal, &[predicted, labels])?,
        to_logits: to_losses.map(|given| b.apply(CrossEntropyGrad, &[logits, labels, given])).transpose()?,
    })
}

impl LinearCrossEntropy {
    /// With fewer classes, the logits take no more room than any layer's output.
    pub const FEWEST_CLASSES: usize = 512;

    /// The number of its inputs, without the gradient of the losses.
    pub fn operands(&self) -> usize {
        3 + usize::from(self.has_bias)
    }

    fn product(&self) -> MatMul {
        MatMul { transpose_left: false, transpose_right: self.transposed }
    }

    fn multiply(&self, b: &mut Builder, op: MatMul, operands: [Value; 2]) -> Result<Value> {
        let wide = b.dtype(operands[0]);
        let narrow = if self.rounds { DType::Bf16 } else { wide };
        let operands = [b.cast(operands[0], narrow)?, b.cast(operands[1], narrow)?];
        let product = b.apply(op, &operands)?;
        b.cast(product, wide)
    }

    /// The outputs for some of the rows. `weights` is in the type that is multiplied.
    fn of_chunk(&self, b: &mut Builder, inputs: &[Value], weights: Value, chunk: Slice) -> Result<Vec<Value>> {
        let labels = b.apply(chunk, &[inputs[0]])?;
        let rows = b.apply(chunk, &[inputs[1]])?;
        let mut logits = self.multiply(b, self.product(), [rows, weights])?;
        if self.has_bias {
            logits = b.apply(Binary::Add, &[logits, inputs[3]])?;
        }
        let to_losses = self.gradients.map(|_| b.apply(chunk, &[inputs[self.operands()]])).transpose()?;
        let Judged { losses, hits, to_logits } = match self.band {
            Some(band) => banded::judge(b, logits, labels, to_losses, band)?,
            None => judge(b, logits, labels, to_losses)?,
        };

        let mut outputs = vec![losses, hits];
        let Some((gradients, to_logits)) = self.gradients.zip(to_logits) else { return Ok(outputs) };
        if gradients.rows {
            let op = MatMul { transpose_left: false, transpose_right: !self.transposed };
            outputs.push(self.multiply(b, op, [to_logits, weights])?);
        }
        if gradients.weights {
            let operands = if self.transposed { [to_logits, rows] } else { [rows, to_logits] };
            outputs.push(self.multiply(b, MatMul { transpose_left: true, transpose_right: false }, operands)?);
        }
        if gradients.bias {
            outputs.push(b.reduce(Reduction::Sum, to_logits, &[0], false)?);
        }
        Ok(outputs)
    }
}

impl Op for LinearCrossEntropy {
    fn name(&self) -> &str {
        if self.gradients.is_some() { "linear_cross_entropy_grad" } else { "linear_cross_entropy" }
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let count = self.operands() + usize::from(self.gradients.is_some());
        ensure!(inputs.len() == count, Invalid, "it takes {count} inputs, not {}", inputs.len());
        let (&labels, factors) = inputs[..self.operands()].split_first().expect("counted above");
        let [rows, weights, ..] = factors else { bail!(Invalid, "it needs rows and weights") };
        let fits = rows.rank() == 2 && weights.rank() == 2 && rows.dtype != DType::Bf16;
        ensure!(fits, Invalid, "the rows and the weights must be matrices of f32 or f64");
        let logits = self.product().infer(factors)?;
        let mut outputs = CrossEntropy.infer(&[&logits[0], labels])?;
        outputs.push(Type::new(DType::Bool, labels.shape.clone()));
        if let Some(gradients) = self.gradients {
            expect("the gradient", inputs[count - 1], &outputs[0])?;
            let given = factors.iter().zip(gradients.outputs()).filter(|(_, output)| output.is_some());
            outputs.extend(given.map(|(&ty, _)| ty.clone()));
        }
        Ok(outputs)
    }

    fn indices(&self, inputs: &[&Type], _: &[&Type]) -> Option<Vec<Index>> {
        let axis = usize::from(!self.transposed);
        let mut alongs = vec![None, None, Some(Along::axis(axis)), Some(Along::axis(0))];
        alongs.truncate(self.operands());
        let outputs = vec![Sharding::Whole; 2];
        let classes = Index { size: inputs[2].shape[axis], inputs: alongs, outputs, needs_band: true };
        self.gradients.is_none().then(|| vec![classes])
    }

    fn on_band(&self, b: &mut Builder, at: &OnBand) -> Result<Option<Vec<Value>>> {
        b.apply_all(Self { band: Some(at.band), ..*self }, at.inputs).map(Some)
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        ensure!(self.gradients.is_none(), Invalid, "it has no gradient");
        let gradients =
            LinearGradients { rows: at.wanted[1], weights: at.wanted[2], bias: self.has_bias && at.wanted[3] };
        let op = Self { gradients: Some(gradients), ..*self };
        let outputs = b.apply_all(op, &[at.inputs, &[at.gradient()?]].concat())?;
        let to_factors = gradients.outputs().map(|output| output.map(|index| outputs[index]));
        Ok([None].into_iter().chain(to_factors).collect())
    }

    fn is_large(&self) -> bool {
        true
    }

    /// It takes fixed sizes.
    fn expand(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        /// Each chunk adds to the whole gradient of the weights, so it should have far more logits than those.
        const CHUNK_ROWS: usize = 2048;
        let chunk_rows = if self.band.is_some() { CHUNK_ROWS / 2 } else { CHUNK_ROWS };
        let rows = b.sizes(inputs[0])[0];
        let weights = if self.rounds { b.cast(inputs[2], DType::Bf16)? } else { inputs[2] };
        let by_row = 2 + usize::from(self.gradients.is_some_and(|gradients| gradients.rows));
        let mut parts = vec![Vec::new(); by_row];
        let mut sums = Vec::new();
        for start in (0..rows.max(1)).step_by(chunk_rows) {
            let mut outputs = self.of_chunk(b, inputs, weights, Slice::run(0, start, chunk_rows.min(rows - start)))?;
            let mut terms = outputs.split_off(by_row);
            for (term, &sum) in terms.iter_mut().zip(&sums) {
                *term = b.apply(Binary::Add, &[sum, *term])?;
            }
            sums = terms;
            for (part, output) in parts.iter_mut().zip(outputs) {
                part.push(output);
            }
        }
        let joined = parts.iter().map(|part| b.apply(Concat { axis: 0 }, part)).collect::<Result<Vec<_>>>()?;
        Ok(Some([joined, sums].concat()))
    }

    fn flops(&self, inputs: &[&Type], _: &[&Type]) -> u64 {
        let gradients = self.gradients.unwrap_or_default();
        let products = 1 + u64::from(gradients.rows) + u64::from(gradients.weights);
        (2 * products * inputs[0].elements() as u64).saturating_mul(inputs[2].elements() as u64)
    }
}
