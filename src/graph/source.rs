//! Has the weights of a model in Rust start as the tensors of some files, without reading those before they are needed.

use std::collections::BTreeMap;

use polyreme_core::{Deferred, bail, ensure};
use polyreme_formats::Stored;

use super::Graph;
use crate::{DType, Result};

pub(crate) struct Source {
    pub tensors: BTreeMap<String, Stored>,
}

impl Source {
    pub(super) fn first_value(&self, name: &str, shape: &[usize]) -> Result<Deferred> {
        let Some(stored) = self.tensors.get(name) else {
            bail!(
                Data,
                "its files have no weight {name:?}, which its config.json calls for; are they of different models?"
            )
        };
        ensure!(
            stored.shape() == shape,
            Data,
            "its weight {name:?} has shape {:?}, but its config.json calls for {shape:?}; are they of different models?",
            stored.shape()
        );
        ensure!(
            stored.dtype().is_float(),
            Data,
            "its weight {name:?} is {}; quantized models are not implemented",
            stored.dtype()
        );
        Ok(stored.deferred().cast(DType::F32))
    }
}

impl Graph {
    /// Each weight that `record` declares must be in the source. Any that it leaves there are an error too.
    pub(crate) fn with_source<T>(&self, source: Source, record: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = self.state().source.replace(source);
        let recorded = record();
        let mut state = self.state();
        let source = std::mem::replace(&mut state.source, outer).expect("it has been set above");

        let recorded = recorded?;
        if let Some(spare) = source.tensors.keys().find(|name| !state.weight_numbers.contains_key(*name)) {
            bail!(
                Data,
                "its files have the weight {spare:?}, for which its config.json has no place; are they of different models?"
            );
        }
        Ok(recorded)
    }
}
