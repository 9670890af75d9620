//! What stands in for the modules that a cargo feature has left out. Each refuses, and names the feature.

use polyreme_core::{Error, error};

fn refusal(what: &str, feature: &str) -> Error {
    error!(Setting, "this build cannot {what}; build Polyreme with the cargo feature {feature:?}")
}

#[cfg(not(feature = "parquet"))]
pub(crate) mod parquet {
    use std::path::Path;

    use polyreme_core::Result;

    use crate::table::{Choice, Columns};

    pub fn read(path: &Path, _: &Choice) -> Result<Columns> {
        Err(super::refusal(&format!("read {}", path.display()), "parquet"))
    }
}

#[cfg(not(feature = "images"))]
pub(crate) mod codec {
    use std::path::Path;

    use polyreme_core::Result;

    use crate::images::{Mask, Raster, Region};

    fn refuse<T>() -> Result<T> {
        Err(super::refusal("read or write images", "images"))
    }

    pub fn size(_: &Path) -> Result<[usize; 2]> {
        refuse()
    }

    pub fn image(_: &Path, _: usize) -> Result<Raster<u8>> {
        refuse()
    }

    pub fn mask(_: &Path) -> Result<Raster<u16>> {
        refuse()
    }

    pub fn write_mask(_: &Mask, _: &Path) -> Result<()> {
        refuse()
    }

    pub fn resize(_: &Raster<u8>, _: Region, _: [usize; 2]) -> Result<Vec<u8>> {
        refuse()
    }
}

#[cfg(not(feature = "text"))]
pub(crate) mod tokens {
    use std::collections::HashSet;
    use std::time::SystemTime;

    use polyreme_core::Result;
    use serde_json::{Map, Value};

    use crate::Encoding;

    pub enum Encoder {}

    impl Encoder {
        pub fn new(_: &[u8], _: Option<usize>) -> Result<Self> {
            Err(super::refusal("tokenize text", "text"))
        }

        pub fn token(&self, _: &str) -> Option<u32> {
            match *self {}
        }

        pub fn name(&self, _: u32) -> Option<String> {
            match *self {}
        }

        pub fn padding(&self) -> Option<u32> {
            match *self {}
        }

        pub fn special(&self) -> HashSet<u32> {
            match *self {}
        }

        pub fn encode(&self, _: &str, _: bool) -> Result<Encoding> {
            match *self {}
        }

        pub fn encode_rows(&self, _: &[(&str, Option<&str>)]) -> Result<Vec<Encoding>> {
            match *self {}
        }

        pub fn decode(&self, _: &[u32]) -> Result<String> {
            match *self {}
        }

        pub fn decoder(&self) -> fn(u32) -> Result<Option<String>> {
            match *self {}
        }
    }

    pub enum Template {}

    impl Template {
        pub fn new(_: &str, _: Map<String, Value>, _: SystemTime) -> Result<Self> {
            Err(super::refusal("render chats", "text"))
        }

        pub fn render(&self, _: &[Value], _: &Value, _: bool) -> Result<String> {
            match *self {}
        }
    }
}

#[cfg(all(test, not(any(feature = "images", feature = "parquet", feature = "text"))))]
mod tests {
    use crate::images::Mask;
    use crate::{sentences, table};

    #[test]
    fn a_build_without_a_feature_names_it() {
        let folder = tempfile::tempdir().unwrap();
        let file = |name: &str| {
            let path = folder.path().join(name);
            std::fs::write(&path, "PAR1").unwrap();
            path
        };
        let mask = Mask { size: [1, 1], classes: vec![0] };
        let refusals = [
            ("images", mask.write(&folder.path().join("mask.png")).err()),
            ("parquet", table::read(&file("rows.parquet"), "label").err()),
            ("text", sentences::read_tokenizer(&file("tokenizer.json")).err()),
        ];
        for (feature, refusal) in refusals {
            let text = refusal.unwrap().to_string();
            assert!(text.ends_with(&format!("with the cargo feature {feature:?}")), "{text}");
        }
    }
}
