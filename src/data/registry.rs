//! The functions that make data, by name, so that a worker process can make the same.

use std::collections::HashMap;

use polyreme_core::error;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::process;
use crate::{Data, Result};

type Maker = Box<dyn Fn(Value) -> Result<Data> + Send + Sync>;

/// Functions that make data, on their way to becoming a [`Registry`].
#[derive(Default)]
pub struct Sources(HashMap<String, Maker>);

/// Makes data that [`Workers::Processes`](crate::Workers::Processes) can read.
///
/// A worker is this very program, started again with the same arguments; it is never forked. It runs until it reaches
/// [`Sources::serve`], so call that first in `main`:
///
/// ```no_run
/// use polyreme::{Data, DataLoader, Result, Sources, Workers};
///
/// fn main() -> Result<()> {
///     let registry = Sources::new().add("file", |path: String| Data::open(path)).serve();
///     let loader = DataLoader::new(registry.data("file", "train.npz")?).workers(Workers::Processes(4));
///     Ok(())
/// }
/// ```
pub struct Registry(Sources);

/// A call of one of the functions.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Recipe {
    name: String,
    arguments: Value,
}

impl Sources {
    /// No functions.
    pub fn new() -> Self {
        Self::default()
    }

    /// Registers a function. It is called once in this process and once in each worker, and must give the same data.
    #[allow(clippy::should_implement_trait)]
    pub fn add<A: DeserializeOwned>(
        mut self,
        name: &str,
        make: impl Fn(A) -> Result<Data> + Send + Sync + 'static,
    ) -> Self {
        let wrong = |cause| error!(Invalid, "the source does not take these arguments: {cause}");
        self.0.insert(
            name.to_owned(),
            Box::new(move |arguments| make(serde_json::from_value(arguments).map_err(wrong)?)),
        );
        self
    }

    /// In a worker, serves batches and never returns. Otherwise it returns at once.
    pub fn serve(self) -> Registry {
        process::serve_if_worker(|recipe| self.make(recipe));
        Registry(self)
    }

    fn make(&self, Recipe { name, arguments }: &Recipe) -> Result<Data> {
        let maker = self.0.get(name).ok_or_else(|| error!(Invalid, "no source is registered as {name:?}"))?;
        maker(arguments.clone()).map_err(|error| error.context(format!("the source {name:?} failed")))
    }
}

impl Registry {
    /// Calls the function of this name.
    pub fn data(&self, name: &str, arguments: impl Serialize) -> Result<Data> {
        let arguments = serde_json::to_value(arguments)
            .map_err(|cause| error!(Invalid, "cannot pass the arguments of {name:?} to a worker: {cause}"))?;
        let recipe = Recipe { name: name.to_owned(), arguments };
        Ok(Data { recipe: Some(recipe.clone()), ..self.0.make(&recipe)? })
    }
}
