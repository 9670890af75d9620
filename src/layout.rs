//! Where a program runs.

use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, LazyLock};

use polyreme_core::executor::{Engine, Executor};
use polyreme_core::passes::Passes;
use polyreme_core::{ensure, error};
use polyreme_devices::cpu::{Cpu, Isa};
use polyreme_profiler::Recorder;

use crate::{Error, Result};

/// A device, or a share of one, that runs a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Place {
    /// A group of threads. Written `cpu` or `cpu:N`.
    Cpu(usize),
}

impl FromStr for Place {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_lowercase();
        match lower.split_once(':').unwrap_or((&lower, "0")) {
            ("cpu", index) => index.parse().ok().map(Self::Cpu),
            _ => None,
        }
        .ok_or_else(|| error!(Setting, "this version has no place {text:?}; use \"cpu\""))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Cpu(index) = self;
        write!(f, "cpu:{index}")
    }
}

/// The places of this process. It parses from a list such as `cpu:0,cpu:1`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Places(Vec<Place>);

impl Places {
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn check_single(&self) -> Result<()> {
        ensure!(
            self.len() == 1,
            Setting,
            "this version runs a program on one place; use \"cpu\", with several threads"
        );
        Ok(())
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
        text.split(',').map(str::parse).collect::<Result<_>>().map(Self)
    }
}

/// Where work runs. It changes the speed, never the result.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    places: Places,
    threads: Option<usize>,
    sequential: bool,
}

impl Layout {
    /// One CPU place, with a thread for each core that this process may use.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the places of this process.
    pub fn places(self, places: Places) -> Self {
        Self { places, ..self }
    }

    /// Sets the number of compute threads of this process.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads), ..self }
    }

    /// Runs one op at a time on the calling thread, each into fresh memory. It is the slow, plain reference.
    pub fn sequential(self, sequential: bool) -> Self {
        Self { sequential, ..self }
    }

    pub(crate) fn executor(&self, recorder: Option<Recorder>) -> Result<Executor> {
        self.places.check_single()?;
        let threads = self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        let engine = if self.sequential { Engine::Sequential } else { Engine::parallel(threads) };
        Executor::new(cpu()?, engine, Passes::default(), recorder)
    }
}

/// This processor, with its best instruction set or the one that `POLYREME_ISA` names.
pub(crate) fn cpu() -> Result<Arc<Cpu>> {
    static CPU: LazyLock<Result<Arc<Cpu>>> = LazyLock::new(choose_cpu);
    CPU.clone()
}

fn choose_cpu() -> Result<Arc<Cpu>> {
    let Some(wanted) = std::env::var_os("POLYREME_ISA") else { return Ok(Arc::new(Cpu { isa: Isa::best() })) };
    let names = || Isa::available().iter().map(Isa::to_string).collect::<Vec<_>>().join(", ");
    let isa = Isa::available().into_iter().find(|isa| wanted.eq_ignore_ascii_case(isa.to_string()));
    Ok(Arc::new(Cpu {
        isa: isa.ok_or_else(|| error!(Setting, "POLYREME_ISA is {wanted:?}, but this processor has {}", names()))?,
    }))
}
