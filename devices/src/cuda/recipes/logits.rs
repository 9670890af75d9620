//! Softmax, cross-entropy, and the last product together with its cross-entropy.

use polyreme_core::DType;
use polyreme_core::ops::{CrossEntropy, CrossEntropyGrad, IGNORED_LABEL, LinearCrossEntropy, Op, Softmax};

use super::map::View;
use super::reduce::Columns;
use super::{Call, Fault, Matrices, Product, Recipe, Stack, Tensor, widened};

const FILE: &str = concat!(include_str!("../kernels/rows.cu"), include_str!("../kernels/logits.cu"));

/// The operands of the kernel `cross_entropy`.
struct Judgement {
    logits: Tensor,
    /// It may be wider than the classes.
    stack: Stack,
    classes: usize,
    /// The position of these rows in the batch.
    first_row: usize,
    labels: Tensor,
    bias: Option<Tensor>,
    losses: Option<Tensor>,
    hits: Option<Tensor>,
    to_losses: Option<Tensor>,
    to_logits: Option<Tensor>,
}

/// What all chunks of a loss head share. Its classes are padded.
struct Head {
    op: LinearCrossEntropy,
    classes: usize,
    padded: usize,
    width: usize,
    rows: Tensor,
    /// As a matrix of the width by the classes.
    weights: Matrices,
    logits: Tensor,
    to_rows: Option<Tensor>,
    to_weights: Option<Matrices>,
}

impl Recipe<'_> {
    fn judge(&mut self, of: Judgement) {
        let why = format!("of the batch) is out of range: there are {} classes, counted from 0", of.classes);
        self.fault = Some(Fault { what: "label", why });
        let call = Call::new("cross_entropy", FILE)
            .reads("logits", of.logits)
            .reads("labels", of.labels)
            .may_read("bias", of.bias)
            .may_write("losses", of.losses)
            .may_write("hits", of.hits)
            .may_read("to_losses", of.to_losses)
            .may_write("to_logits", of.to_logits)
            .count("classes", of.classes)
            .count("first_row", of.first_row)
            .integer("ignored", IGNORED_LABEL)
            .faults(self.number);
        let call = self.by_rows(call, of.logits, of.stack);
        self.launch(call);
    }

    fn cross_entropy(&mut self, is_gradient: bool) {
        let stack = Stack::of_rows(self.inputs[0]);
        self.judge(Judgement {
            logits: self.input(0),
            stack,
            classes: stack.width,
            first_row: 0,
            labels: self.input(1),
            bias: None,
            losses: (!is_gradient).then(|| self.output(0)),
            hits: None,
            to_losses: is_gradient.then(|| self.input(2)),
            to_logits: is_gradient.then(|| self.output(0)),
        });
    }

    /// It goes through the rows in chunks, whose logits become their gradient in place.
    fn loss_head(&mut self, op: LinearCrossEntropy) {
        let [rows, width] = self.inputs[1].shape.sizes()[..] else { unreachable!("it takes a matrix") };
        if rows == 0 {
            return (0..self.outputs.len()).for_each(|output| self.zero(self.output(output)));
        }
        let [to_rows, to_weights, to_bias] =
            op.gradients.unwrap_or_default().outputs().map(|output| output.map(|index| self.output(index)));
        let sizes = self.inputs[2].shape.sizes();
        let classes = sizes[usize::from(!op.transposed)];
        let padded = if classes.is_multiple_of(8) { classes } else { classes.next_multiple_of(64) };
        let padded_sizes = if op.transposed { [padded, width] } else { [width, padded] };
        let as_matrix = |start: Tensor| Matrices { transposed: op.transposed, ..Matrices::one(start, padded_sizes[1]) };

        let dtype = if op.rounds { DType::Bf16 } else { self.inputs[1].dtype };
        let weights = if padded == classes {
            self.converted(self.input(2), dtype)
        } else {
            self.padded(View::dense(self.input(2), &sizes), [sizes[0], sizes[1]], padded_sizes, dtype)
        };
        let sums = to_weights.map(|output| match padded == classes && output.dtype != DType::Bf16 {
            true => output,
            false => self.reserve(widened(dtype), padded * width),
        });
        let chunks = (rows * padded * dtype.size()).div_ceil(self.limits.logit_bytes).max(1);
        let together = rows.div_ceil(chunks).next_multiple_of(8).min(rows);
        let head = Head {
            op,
            classes,
            padded,
            width,
            rows: self.converted(self.input(1), dtype),
            weights: as_matrix(weights),
            logits: self.reserve(dtype, together * padded),
            to_rows,
            to_weights: sums.map(as_matrix),
        };

        let chunks = rows.div_ceil(together);
        let bias_terms = to_bias.map(|_| self.reserve(widened(dtype), chunks * padded));
        for chunk in 0..chunks {
            let first = chunk * together;
            let bias_term = bias_terms.map(|terms| terms.part(chunk * padded, padded));
            self.loss_chunk(&head, first, together.min(rows - first), bias_term);
        }

        if let Some((sums, output)) = sums.zip(to_weights).filter(|(sums, output)| sums.at.operand != output.at.operand)
        {
            self.copy(&sizes, View::dense(sums, &padded_sizes), View::dense(output, &sizes));
        }
        if let Some((terms, output)) = bias_terms.zip(to_bias) {
            let total = self.reserve(terms.dtype, padded);
            let stack = Stack { matrices: 1, rows: chunks, width: padded };
            self.reduce(Columns::sums(stack, &[("x", terms)], &[("total", total)]));
            self.copy(&[classes], View::dense(total, &[classes]), View::dense(output, &[classes]));
        }
    }

    fn loss_chunk(&mut self, head: &Head, first: usize, count: usize, bias_term: Option<Tensor>) {
        let &Head { op, classes, padded, width, weights, .. } = head;
        let rows = Matrices::one(head.rows.part(first * width, count * width), width);
        let own = head.logits.part(0, count * padded);
        let logits = Matrices::one(own, padded);
        self.product(Product::one([count, padded, width], rows, weights, logits));

        let stack = Stack { matrices: 1, rows: count, width: padded };
        self.judge(Judgement {
            logits: own,
            stack,
            classes,
            first_row: first,
            labels: self.input(0).part(first, count),
            bias: op.has_bias.then(|| self.input(3)),
            losses: Some(self.output(0).part(first, count)),
            hits: Some(self.output(1).part(first, count)),
            to_losses: op.gradients.map(|_| self.input(op.operands()).part(first, count)),
            to_logits: op.gradients.map(|_| own),
        });

        if let Some(to_rows) = head.to_rows {
            let to_rows = Matrices::one(to_rows.part(first * width, count * width), width);
            self.product(Product::one([count, width, padded], logits, weights.turned(), to_rows));
        }
        if let Some(sums) = head.to_weights {
            let term = if sums.transposed {
                Product::one([padded, width, count], logits.turned(), rows, sums.turned())
            } else {
                Product::one([width, padded, count], rows.turned(), logits, sums)
            };
            self.product(Product { adds: first > 0, ..term });
        }
        if let Some(total) = bias_term {
            self.reduce(Columns::sums(stack, &[("x", own)], &[("total", total)]));
        }
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    if let Some(softmax) = op.downcast::<Softmax>() {
        let call = Call::new("softmax", FILE)
            .reads("x", recipe.input(0))
            .writes("y", recipe.output(0))
            .flag("gives_logarithms", softmax.log);
        let call = recipe.by_rows(call, recipe.input(0), Stack::of_rows(recipe.inputs[0]));
        recipe.launch(call);
    } else if op.downcast::<CrossEntropy>().is_some() {
        recipe.cross_entropy(false);
    } else if op.downcast::<CrossEntropyGrad>().is_some() {
        recipe.cross_entropy(true);
    } else {
        // One with a band of the classes has exchanges, and is spelled out.
        recipe.loss_head(*op.downcast::<LinearCrossEntropy>().filter(|head| head.band.is_none())?);
    }
    Some(())
}
