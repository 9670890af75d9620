//! The names of a process's places.

use std::fmt;
use std::str::FromStr;

use polyreme_core::{ensure, error};

use crate::{Error, Result};

/// A device, or a share of one, that runs a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// A group of threads. Written `cpu` or `cpu:N`.
    Cpu(usize),
    /// An NVIDIA GPU. Written `cuda:N`.
    Cuda(usize),
    /// The GPU that has this rank's number on its host, or else the only one that it sees. Written `cuda`.
    OwnCuda,
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_lowercase();
        match lower.split_once(':').unwrap_or((&lower, "0")) {
            _ if lower == "cuda" => Some(Self::OwnCuda),
            ("cuda", index) => index.parse().ok().map(Self::Cuda),
            ("cpu", index) => index.parse().ok().map(Self::Cpu),
            _ => None,
        }
        .ok_or_else(|| {
            error!(Setting, "there is no place {text:?}; use \"cpu\", \"cuda\", or a list such as \"cuda:0,cuda:1\"")
        })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu(index) => write!(f, "cpu:{index}"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::OwnCuda => f.write_str("cuda"),
        }
    }
}

/// The places of this process: the devices, or shares of one, that run a program.
///
/// It parses from a list such as `cpu:0,cpu:1` or `cuda:0,cuda:1`. A CPU place is a group of threads. `cuda` alone is the
/// GPU that has this rank's number on its host, or else the only one that it sees.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Places(pub(crate) Vec<Place>);

impl Places {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }
}

impl Default for Places {
    fn default() -> Self {
        Self(vec![Place::Cpu(0)])
    }
}

impl FromStr for Places {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let places: Vec<Place> = text.split(',').map(str::parse).collect::<Result<_>>()?;
        let mut seen = std::collections::HashSet::new();
        let twice = places.iter().find(|&place| !seen.insert(place));
        ensure!(
            twice.is_none(),
            Setting,
            "{} is listed twice; give each place its own number",
            twice.unwrap_or(&places[0])
        );
        Ok(Self(places))
    }
}
