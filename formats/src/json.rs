//! Files of settings in JSON, as Python's libraries write them.

use std::io::Write;
use std::path::Path;

use polyreme_core::{Result, bail, error};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::file;

/// The entries of one object.
#[derive(Clone, Default)]
pub(crate) struct Settings(pub Map<String, Value>);

impl Settings {
    pub fn read(path: &Path) -> Result<Self> {
        file::read(path, |bytes| {
            let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
            serde_json::from_str(&text).map(Self).map_err(|cause| file::damaged("a JSON object", cause))
        })
    }

    /// None for a file that is not there.
    pub fn read_or_none(path: &Path) -> Result<Self> {
        if path.exists() { Self::read(path) } else { Ok(Self::default()) }
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        file::write(path, |file| {
            serde_json::to_writer_pretty(&mut *file, &self.0)?;
            writeln!(file)
        })
    }

    /// An entry, unless it is missing or null.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key).filter(|value| !value.is_null()) else { return Ok(None) };
        T::deserialize(value).map(Some).map_err(|cause| error!(Data, "its {key:?} cannot be {value}: {cause}"))
    }

    pub fn need<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| error!(Data, "it has no {key:?}"))
    }

    /// Refuses an entry that is neither missing, null, empty, nor the one value that is implemented.
    pub fn only(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        match self.0.get(key) {
            None | Some(Value::Null) => Ok(()),
            Some(Value::Array(items)) if items.is_empty() => Ok(()),
            Some(Value::Object(entries)) if entries.is_empty() => Ok(()),
            Some(value) => {
                let implemented = implemented.into();
                let is_same_number = value.is_number() && value.as_f64() == implemented.as_f64();
                if *value == implemented || is_same_number {
                    return Ok(());
                }
                bail!(Data, "its setting {key:?} is {value}, and only {implemented} is implemented")
            }
        }
    }
}
