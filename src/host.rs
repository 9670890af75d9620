//! This process's processor and passes, as its environment chooses them.

use std::sync::{Arc, LazyLock};

use polyreme_core::executor::MAX_THREADS;
use polyreme_core::passes::Pass;
use polyreme_core::{ensure, error};
use polyreme_devices::cpu::{Cpu, Isa};

use crate::Result;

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

/// The threads that `POLYREME_SIMULATE_THREADS` names.
pub(crate) fn simulated_threads() -> Result<Option<usize>> {
    let Ok(wanted) = std::env::var("POLYREME_SIMULATE_THREADS") else { return Ok(None) };
    let threads = wanted.parse().ok().filter(|threads| (1..=MAX_THREADS).contains(threads));
    ensure!(threads.is_some(), Setting, "POLYREME_SIMULATE_THREADS is {wanted:?}, but takes 1 to {MAX_THREADS}");
    Ok(threads)
}

/// For each pass, whether `POLYREME_SKIP_PASSES` lists it.
pub(crate) fn skipped_passes() -> Result<[bool; Pass::ALL.len()]> {
    let listed = std::env::var("POLYREME_SKIP_PASSES").unwrap_or_default().to_lowercase();
    let listed = Vec::from_iter(listed.split_terminator(',').map(str::trim));
    let names = Pass::ALL.map(Pass::name);
    for name in &listed {
        ensure!(
            names.contains(name),
            Setting,
            "POLYREME_SKIP_PASSES has {name:?}, but the passes are {}",
            names.join(", ")
        );
    }
    Ok(names.map(|name| listed.contains(&name)))
}
