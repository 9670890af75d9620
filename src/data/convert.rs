//! Gives a model a field or a column in the type that it takes, and says what that does to the numbers.

use polyreme_core::ensure;

use super::identifiers::identifiers;
use super::precision::{EXACT_LIMIT, check_integer, loss, loss_in_f64};
use super::scale::Bytes;
use super::trained::Origin;
use crate::{Batch, DType, Data, Graph, Result, Tensor};

impl Batch<'_> {
    /// `tensor`, which has the numbers of the field or column of this name, as an input of this type.
    pub(crate) fn convert(&self, name: &str, tensor: &Tensor, to: DType, bytes: Bytes) -> Result<Tensor> {
        let data = self.data;
        let graph = self.graph();
        let Some(field) = data.position(name) else {
            data.check_columns(graph, data.column(name), to)?;
            return tensor.cast(to);
        };

        data.warn_of_identifiers(graph, field);
        data.check_field(graph, field, to)?;
        if !to.is_float() {
            return tensor.cast(to);
        }
        if self.input_field().ok() == Some(field) {
            return data.scaled(field, tensor, to, bytes);
        }
        data.warn_of_bytes(graph, field);
        tensor.cast(to)
    }
}

impl Data {
    /// Warns of what is amiss with a field that a model takes as it is.
    pub(crate) fn check_input(&self, graph: &Graph, field: usize) -> Result<()> {
        self.warn_of_identifiers(graph, field);
        self.check_field(graph, field, self.fields()[field].dtype)
    }

    /// Warns of labels that lose too much as floats of this type.
    pub(crate) fn check_targets(&self, graph: &Graph, to: DType) -> Result<()> {
        self.check_field(graph, self.label()?, to)
    }

    fn warn_of_identifiers(&self, graph: &Graph, field: usize) {
        // Weights that have been trained on a table need all its columns.
        let is_free = graph.is_training() && self.trained.is_none_or(|trained| trained.origin != Origin::Named);
        let Some(table) = self.table.as_ref().filter(|_| field == 0 && is_free) else { return };
        for name in identifiers(table) {
            graph.warn(format!(
                "the column {name:?} of {self} looks like identifiers or row numbers, but the model gets it as a \
                 feature\n  if it is none, train a model without it: --ignore {name:?}"
            ));
        }
    }

    fn check_field(&self, graph: &Graph, index: usize, to: DType) -> Result<()> {
        if let (Some(table), 0) = (&self.table, index) {
            return self.check_columns(graph, 0..table.names().len(), to);
        }

        let field = &self.fields()[index];
        let from = field.dtype;
        if !to.is_float() {
            let may_change = from.is_float() || from.size() > to.size() || (to == DType::Bool && from != to);
            return if may_change { self.scan(index, |number| check_integer(number, to)) } else { Ok(()) };
        }

        let may_round = from.size() > to.size() || (!from.is_float() && from.size() == to.size());
        let Some(excerpt) = may_round.then(|| self.excerpt(index)).transpose()?.flatten() else { return Ok(()) };
        if let Some(lost) = excerpt.as_slice().ok().and_then(loss_in_f64) {
            self.warn_of_loss(graph, &field.name, to, &lost);
            return Ok(());
        }

        let numbers = excerpt.to_f64s();
        let width = field.shape.iter().product();
        for position in 0..width {
            let feature = numbers.iter().copied().skip(position).step_by(width);
            if self.check_rounding(graph, &field.name, feature, to)? {
                break;
            }
        }
        Ok(())
    }

    fn check_columns(&self, graph: &Graph, columns: impl IntoIterator<Item = usize>, to: DType) -> Result<()> {
        let Some(table) = &self.table else { return Ok(()) };
        let through = self.fields()[0].dtype;
        let mut has_warned = false;
        for column in columns {
            let name = &table.names()[column];
            let numbers = table.features().iter().copied().skip(column).step_by(table.names().len());
            if !to.is_float() {
                for (row, number) in numbers.clone().enumerate() {
                    let place = || format!("cannot use {name:?} of sample {row} (counted from 0) in {self}");
                    check_exact_integer(number, to).map_err(|error| error.context(place()))?;
                }
            }

            let narrowest = if to.is_float() && to.size() < through.size() { to } else { through };
            if !has_warned {
                has_warned = self.check_rounding(graph, name, numbers, narrowest)?;
            }
        }
        Ok(())
    }

    /// Says whether there was anything to warn of.
    fn check_rounding(&self, graph: &Graph, name: &str, numbers: impl Iterator<Item = f64>, to: DType) -> Result<bool> {
        if to == DType::F64 {
            return Ok(false);
        }
        let lost = loss(numbers, to).map_err(|error| error.context(format!("cannot use {name:?} in {self}")))?;
        if let Some(lost) = &lost {
            self.warn_of_loss(graph, name, to, lost);
        }
        Ok(lost.is_some())
    }

    fn warn_of_loss(&self, graph: &Graph, name: &str, to: DType, lost: &str) {
        graph.warn(format!(
            "{name:?} in {self} is rounded to {to}, in which {lost}; if that matters, standardise the numbers, \
             which --standardize does for a table's features"
        ));
    }
}

/// A table's cells have been read as `f64`.
fn check_exact_integer(number: f64, to: DType) -> Result<()> {
    check_integer(number, to)?;
    ensure!(
        number.abs() < EXACT_LIMIT,
        Data,
        "a table keeps integers only below 2^53; save larger ones in an .npz file"
    );
    Ok(())
}
