//! Between the weights of an exported file and the `state_dict` of the PyTorch module that it was made of.

use std::collections::{BTreeMap, HashSet};

use polyreme_core::ir::Type;
use polyreme_core::{Deferred, ensure};
use polyreme_formats::onnx::{Arrangement, Decision, Float, Parameter};

use super::Onnx;
use crate::preset::Preset;
use crate::{Array, Result, Tensor, Weights};

type Values = BTreeMap<String, Deferred>;

impl Onnx {
    /// The model with these weights in place of the file's, as its PyTorch module loads it: by that module's names, and
    /// in its orientation. A weight whose name the file does not record keeps the one that it has there.
    pub fn state_dict(&self, weights: &Weights) -> Result<Weights> {
        self.module_weights(&weights.into())?.into_weights()
    }

    /// The same, with each entry made when it is needed.
    pub(crate) fn module_weights(&self, weights: &Preset) -> Result<Preset> {
        let Some(floats) = self.trainable.parameters() else { return Ok(weights.clone()) };
        let mut values = BTreeMap::new();
        for (float, parameters) in floats {
            let given = weights.values.get(&float.names[0]);
            if float.decision == Decision::StandIn
                && given.map(Deferred::make).transpose()? == Some(float.stored.to_array()?)
            {
                continue;
            }
            if parameters.is_empty() {
                values.extend(given.map(|value| (float.names[0].clone(), value.clone())));
            }
            let value = given.cloned().unwrap_or_else(|| float.stored.deferred());
            for parameter in parameters {
                let ty = Type::fixed(value.ty().dtype, &parameter.shape);
                let value = value.clone();
                values.insert(parameter.name.clone(), Deferred::new(ty, move || extract(&value.make()?, &parameter)));
            }
        }
        Ok(Preset { values, ..weights.clone() })
    }

    /// A warning of the weights that [`Self::state_dict`] has no name for.
    pub(crate) fn unnamed_weights(&self) -> Option<String> {
        let mut floats = self.trainable.parameters()?;
        let changes = |float: &Float| matches!(float.decision, Decision::Weight | Decision::Statistic);
        floats.retain(|(float, parameters)| changes(float) && parameters.is_empty());
        let (first, _) = floats.first()?;
        Some(format!(
            "the file does not record PyTorch's names for {} of its weights, such as {:?}, so those are saved by its own \
             names; {}",
            floats.len(),
            first.names[0],
            super::warnings::KEEP_WEIGHTS
        ))
    }

    /// Weights by the file's names, from a `state_dict` or from such weights. Entries that the file has no use for stay.
    pub(super) fn file_weights(&self, given: &Preset) -> Result<Preset> {
        let mut values = self.by_file_names(given)?;
        for float in self.trainable.floats.iter().filter(|float| float.decision == Decision::StandIn) {
            if !values.contains_key(&float.names[0]) {
                values.insert(float.names[0].clone(), float.stored.to_array()?.into());
            }
        }
        Ok(Preset { values, ..given.clone() })
    }

    fn by_file_names(&self, given: &Preset) -> Result<Values> {
        let Some(floats) = self.trainable.parameters() else { return Ok(given.values.clone()) };
        let is_as_in_file = |float: &&Float| {
            let is_weight = float.decision != Decision::Constant;
            is_weight && given.shape(&float.names[0]).is_some_and(|shape| shape == float.stored.shape())
        };
        if self.trainable.floats.iter().filter(is_as_in_file).count() == given.values.len() {
            return Ok(given.values.clone());
        }

        let mut arrays = BTreeMap::new();
        let mut used = HashSet::new();
        for (float, parameters) in &floats {
            let Some(array) = assemble(given, float, parameters)? else { continue };
            for parameter in parameters {
                let Some(entry) = given.values.get(&parameter.name) else { continue };
                ensure!(
                    parameters.len() == 1 || extract(&array.make()?, parameter)?.bytes() == entry.make()?.bytes(),
                    Data,
                    "{:?} and {:?} are one tensor in {}, but differ in the given weights; pass --untie {:?}",
                    parameters[0].name,
                    parameter.name,
                    self.network().file,
                    float.names[0]
                );
                used.insert(parameter.name.as_str());
            }
            // A buffer that is as the file has it needs no word.
            if float.decision != Decision::Constant
                || array.make()?.cast(float.stored.dtype())? != float.stored.to_array()?
            {
                arrays.insert(float.names[0].clone(), array);
            }
        }
        for (name, array) in given.values.iter().filter(|(name, _)| !used.contains(name.as_str())) {
            arrays.entry(name.to_owned()).or_insert_with(|| array.clone());
        }
        self.complete_copies(&mut arrays)?;
        self.check_no_norm_is_folded(&arrays)?;
        Ok(arrays)
    }

    /// A `state_dict` may have a tied weight only once.
    fn complete_copies(&self, arrays: &mut Values) -> Result<()> {
        for (copy, original, is_transposed) in self.trainable.copies() {
            for (missing, present) in [(copy, original), (original, copy)] {
                let is_missing = !arrays.contains_key(&missing.names[0]);
                let Some(array) = arrays.get(&present.names[0]).filter(|_| is_missing) else { continue };
                let array =
                    if is_transposed { transposed_later(array.clone(), missing.stored.shape()) } else { array.clone() };
                arrays.insert(missing.names[0].clone(), array);
            }
        }
        Ok(())
    }

    fn check_no_norm_is_folded(&self, arrays: &Values) -> Result<()> {
        let is_in_file = |name: &String| self.trainable.floats.iter().any(|float| float.names[0] == *name);
        let mut norms =
            arrays.keys().filter(|name| !is_in_file(name)).filter_map(|name| name.strip_suffix(".running_var"));
        let folded = norms.next().filter(|_| !self.trainable.folded_with_norms().is_empty());
        ensure!(
            folded.is_none(),
            Data,
            "the given weights have the batch norm {:?}, which the exporter of {} has folded into another layer; {}",
            folded.unwrap_or_default(),
            self.network().file,
            super::warnings::KEEP_WEIGHTS
        );
        Ok(())
    }
}

fn transposed(array: &Array) -> Result<Array> {
    Tensor::from(array.clone()).transpose(0, 1)?.to_array()
}

fn transposed_later(value: Deferred, shape: &[usize]) -> Deferred {
    Deferred::new(Type::fixed(value.ty().dtype, shape), move || transposed(&value.make()?))
}

/// These rows of an array that is cut into `count` equal ones.
fn blocks(array: Tensor, count: usize, picked: &[usize]) -> Result<Array> {
    let rows = array.reshape(&[count.into(), crate::Dim::Unknown])?;
    let picked = Vec::from_iter(picked.iter().map(|&block| block as i64));
    rows.take(0, &Array::new(&[picked.len()], &picked)?.into())?.to_array()
}

/// An entry of the `state_dict`, from the file's tensor.
fn extract(array: &Array, parameter: &Parameter) -> Result<Array> {
    match &parameter.arrangement {
        Arrangement::Same => array.reshape(&parameter.shape),
        Arrangement::Transposed => transposed(array),
        Arrangement::Blocks { own, of } => blocks(array.clone().into(), *of, own)?.reshape(&parameter.shape),
    }
}

/// The file's tensor, if the `state_dict` has what it is made of.
fn assemble(given: &Preset, float: &Float, parameters: &[Parameter]) -> Result<Option<Deferred>> {
    let in_file = float.stored.shape();
    let mut parts = Vec::new();
    let mut positions = Vec::new();
    for Parameter { name, shape, arrangement } in parameters {
        let Some(entry) = given.values.get(name).cloned() else { continue };
        ensure!(
            entry.ty().shape.sizes() == *shape,
            Data,
            "the model's {name:?} has shape {shape:?}, but the given weights have {:?}; are they of another model or data?\n  \
             to train a new head, leave its weights out with --skip-weights",
            entry.ty().shape
        );
        match arrangement {
            Arrangement::Same if in_file == shape => return Ok(Some(entry)),
            Arrangement::Same => return Ok(Some(entry.make()?.reshape(in_file)?.into())),
            Arrangement::Transposed => return Ok(Some(transposed_later(entry, in_file))),
            Arrangement::Blocks { own, .. } => positions.extend(own),
        }
        parts.push(Tensor::from(entry.make()?));
    }
    if parts.is_empty() || parts.len() < parameters.len() {
        return Ok(None);
    }

    let mut order = Vec::from_iter(0..positions.len());
    order.sort_by_key(|&block| -> usize { positions[block] });
    let joined = Tensor::concat(&Vec::from_iter(&parts), 0)?;
    Ok(Some(blocks(joined, order.len(), &order)?.reshape(in_file)?.into()))
}
