//! How many threads fit a rank, given the others on its host.

use serde::{Deserialize, Serialize};

/// The cores of one process.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Cores {
    /// Those that it may run on.
    pub own: Vec<usize>,
    /// How many of them a container's quota lets it keep busy.
    usable: usize,
    /// How many its launcher may run on, if that is known.
    offered: Option<usize>,
}

#[cfg(target_os = "linux")]
fn affinity(of_parent: bool) -> Option<Vec<usize>> {
    let set = rustix::thread::sched_getaffinity(rustix::process::getppid().filter(|_| of_parent)).ok()?;
    Some((0..rustix::thread::CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect())
}

#[cfg(not(target_os = "linux"))]
fn affinity(_: bool) -> Option<Vec<usize>> {
    None
}

impl Cores {
    /// Only Open MPI's launcher binds ranks unasked, and only its own cores say what the job could have.
    pub(super) fn find(by_open_mpi: bool) -> Self {
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        let offered = by_open_mpi.then(|| affinity(true)).flatten().map(|cores| cores.len());
        Self { own: affinity(false).unwrap_or_else(|| (0..usable).collect()), usable, offered }
    }

    /// Its fair share among all ranks on its host: each core counts for one over the ranks that may use it.
    pub(super) fn share(&self, host: &[&Self]) -> usize {
        let sharing = |core: &usize| host.iter().filter(|rank| rank.own.contains(core)).count().max(1) as f64;
        let cores: f64 = self.own.iter().map(|core| 1.0 / sharing(core)).sum();
        ((cores * self.usable as f64 / self.own.len() as f64 + 1e-6) as usize).max(1)
    }

    /// A warning if binding keeps the ranks of a host from enough cores to give each one more.
    pub(super) fn idle(host: &[&Self], name: &str) -> Option<String> {
        let used = host.iter().flat_map(|rank| &rank.own).collect::<std::collections::HashSet<_>>().len();
        let offered = host[0].offered?;
        (used + host.len() <= offered).then(|| {
            format!("binding leaves {} of {offered} cores idle on {name}; pass mpirun --bind-to none, or --map-by slot:PE={} --use-hwthread-cpus", offered - used, offered / host.len())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cores(own: std::ops::Range<usize>) -> Cores {
        Cores { usable: own.len(), own: own.collect(), offered: Some(12) }
    }

    #[test]
    fn ranks_share_the_cores_that_they_have_in_common() {
        let all = cores(0..12);
        let socket = cores(0..6);
        let single = cores(6..7);
        assert_eq!([all.share(&[&all; 3]), all.share(&[&all; 5]), all.share(&[&all; 20])], [4, 2, 1]);
        assert_eq!([socket.share(&[&socket, &socket, &single]), single.share(&[&socket, &single])], [3, 1]);
        assert_eq!(Cores { usable: 4, ..all.clone() }.share(&[&all; 2]), 2);
        assert_eq!(Cores::idle(&[&all; 3], "a"), None);
        assert!(Cores::idle(&[&socket, &single], "a").unwrap().starts_with("binding leaves 5 of 12 cores idle on a"));
    }
}
