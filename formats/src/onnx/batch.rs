//! Frees a model from a batch size that its exporter has baked into a `Reshape`.
//!
//! The model is first *surveyed*: imported with the batch as a symbol, which shows where the batch goes. A reshape that
//! loses it is mended if the batch is its leading axis, and refused otherwise: elsewhere, equal sizes do not tell where
//! the batch belongs.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use polyreme_core::compiler::BATCH;
use polyreme_core::ir::{Dim, Node, Operation, Program, Size, Value};
use polyreme_core::ops::{Concat, CumSum, Gather, MatMul, Moments, Slice, Softmax, Standardize};
use polyreme_core::{Result, bail};

use super::call::size;

/// The batch axis of a survey.
pub(super) fn batch() -> Dim {
    Size::free(BATCH).dim().expect("a symbol is not negative")
}

/// Whether an axis is so many positions for each row of the batch.
pub(super) fn has_batch(dim: Dim) -> bool {
    dim.fixed().is_none() && dim.over(batch()).is_some()
}

/// The first node of a survey that compares rows of the data with one another. What only counts the rows does not.
pub(super) fn first_to_mix_rows(program: &Program) -> Option<&Node> {
    let mut of_data = HashSet::new();
    for node in &program.main().nodes {
        let has_rows = |&output: &Value| program.ty(output).shape.iter().any(|&dim| has_batch(dim));
        let is_data = matches!(node.operation, Operation::Input(_)) && node.outputs.iter().any(has_rows);
        let moved = if node.op::<Gather>().is_some() { &node.inputs[..1] } else { &node.inputs[..] };
        if moved.iter().any(|input| of_data.contains(input)) && mixes_rows(program, node) {
            return Some(node);
        }
        if is_data || node.inputs.iter().any(|input| of_data.contains(input)) {
            of_data.extend(node.outputs.iter().copied());
        }
    }
    None
}

/// Picking from an axis that has more than the batch in it mostly keeps rows apart.
fn mixes_rows(program: &Program, node: &Node) -> bool {
    let (Operation::Compute(op), Some(&input)) = (&node.operation, node.inputs.first()) else { return false };
    // Batch norm pools its statistics over the places itself.
    if op.downcast::<Moments>().is_some() || op.downcast::<Standardize>().is_some() {
        return false;
    }
    let sizes = &program.ty(input).shape;
    if let Some(product) = op.downcast::<MatMul>() {
        let inner = sizes[sizes.len() - 1 - usize::from(product.transpose_left)];
        let made = &program.ty(node.outputs[0]).shape;
        return has_batch(inner) || made.iter().filter(|&&dim| has_batch(dim)).count() > 1;
    }
    let inputs = program.types_of(&node.inputs);
    let outputs = program.types_of(&node.outputs);
    let is_mixed = |axis: &usize| has_batch(sizes[*axis]) && op.mixes(*axis, &inputs, &outputs);
    let Some(axis) = (0..sizes.len()).find(is_mixed) else { return false };
    if node.op::<Softmax>().is_some() || node.op::<CumSum>().is_some() {
        return true;
    }
    let keeps_all = node.op::<Concat>().is_some()
        || node.op::<Slice>().is_some_and(|slice| slice.step == 1 && slice.len == batch());
    sizes[axis] == batch() && !keeps_all
}

/// The product of the sizes of a reshape's target, but for its open axis.
fn given_product(target: &[Dim]) -> Dim {
    Dim::product(&Vec::from_iter(target.iter().copied().filter(|&dim| dim != Dim::Unknown)))
}

/// What a survey has found.
#[derive(Clone, Debug, Default)]
struct Findings {
    /// For the output of each mended reshape, its leading size for one row.
    mended: HashMap<String, usize>,
    /// For the output of each node that has asked, the axis of its input that has the batch in it.
    axes: HashMap<String, usize>,
    /// For the output of each node that makes floats of sizes with the batch in them, those sizes.
    counts: HashMap<String, Vec<Size>>,
}

/// What one import knows of the batch.
#[derive(Debug)]
pub(super) struct Rebatch {
    /// The batch size that the file declares.
    pub declared: Option<usize>,
    /// The batch axis of this import.
    rows: Dim,
    pub is_survey: bool,
    findings: Mutex<Findings>,
}

impl Rebatch {
    pub fn survey(declared: Option<usize>) -> Self {
        Self { declared, rows: batch(), is_survey: true, findings: Mutex::default() }
    }

    /// One that leaves the model as it is written.
    pub fn as_written() -> Self {
        Self { is_survey: false, ..Self::survey(None) }
    }

    /// The same findings, for an import that runs.
    pub fn for_rows(&self, rows: Dim) -> Self {
        Self { rows, is_survey: false, findings: self.findings().clone().into(), ..*self }
    }

    fn findings(&self) -> std::sync::MutexGuard<'_, Findings> {
        self.findings.lock().expect("nothing panics under it")
    }

    /// The axis of `sizes` that has the batch in it, for the node that makes `output`.
    pub fn axis(&self, output: &str, sizes: &[Dim]) -> Option<usize> {
        let mut findings = self.findings();
        if self.is_survey
            && let Some(axis) = sizes.iter().position(|&dim| has_batch(dim))
        {
            findings.axes.insert(output.to_owned(), axis);
        }
        findings.axes.get(output).copied().filter(|&axis| axis < sizes.len())
    }

    pub fn note_counts(&self, output: &str, sizes: Vec<Size>) {
        if sizes.iter().flat_map(|size| size.names()).any(|name| name == BATCH) {
            self.findings().counts.insert(output.to_owned(), sizes);
        }
    }

    /// The sizes that the node of `output` makes floats of, if they have the batch in them.
    pub fn counts(&self, output: &str) -> Option<Vec<Size>> {
        self.findings().counts.get(output).cloned()
    }

    /// After a survey that has failed, any of them may decide a shape.
    pub fn forget_counts(&self) {
        self.findings().counts.clear();
    }

    /// Mends the `target` of a reshape of `sizes`.
    pub fn mend(&self, output: &str, sizes: &[Dim], target: &mut [Dim]) -> Result<()> {
        let mut findings = self.findings();
        if self.is_survey
            && let Some(per_row) = self.examine(sizes, target)?
        {
            findings.mended.insert(output.to_owned(), per_row);
        }
        if let (Some(&per_row), Some(leading)) = (findings.mended.get(output), target.first_mut()) {
            *leading = self.rows.times(per_row);
        }
        Ok(())
    }

    /// Whether an open axis after those of sizes `before` can be meant for the batch, which is in `axis` of the input.
    fn takes_batch(&self, sizes: &[Dim], axis: usize, before: &[Dim]) -> bool {
        let divides = |dims: &[Dim]| Dim::product(dims).over(Dim::product(before)).is_some();
        match self.declared {
            // A vector may be meant to become a row.
            Some(_) => before.is_empty() || sizes.len() == 1 || (axis > 0 && divides(&sizes[..axis])),
            // The batch may have been joined with an axis before it, from which this parts it again.
            None => divides(&sizes[..=axis]),
        }
    }

    /// The leading size for one row, if a reshape has a batch size baked into it.
    fn examine(&self, sizes: &[Dim], target: &[Dim]) -> Result<Option<usize>> {
        let Some(axis) = sizes.iter().position(|&dim| has_batch(dim)) else { return Ok(None) };
        if target.iter().any(|&dim| has_batch(dim)) {
            return Ok(None);
        }
        let baked = match target.iter().position(|&dim| dim == Dim::Unknown) {
            Some(open) if self.takes_batch(sizes, axis, &target[..open]) => return Ok(None),
            Some(_) => self.declared,
            None => given_product(target).times(batch()).over(Dim::product(sizes)).and_then(Dim::fixed),
        };
        let per_row = baked.and_then(|baked| target.first()?.over(baked)?.fixed());
        if per_row.is_some() && axis == 0 {
            return Ok(per_row);
        }
        let shown = |&dim: &Dim| if dim == Dim::Unknown { Size::Number(-1) } else { size(dim) }.to_string();
        let target = Vec::from_iter(target.iter().map(shown)).join(", ");
        bail!(Setting, "a batch size is baked into its shape, [{target}]; export the model with a free batch axis")
    }
}
