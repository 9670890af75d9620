//! How much memory a place may take: its share of the machine and of its cgroups, or what its GPU has free.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use polyreme_core::compiler::{Budget, format_bytes};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::mesh::Arrangement;

/// The part of a machine's or a GPU's memory that is left to the system and to libraries.
const RESERVED: f64 = 0.05;

/// About what a process takes before it has a program: its code, its stacks and the heap's slack.
const PROCESS_BYTES: usize = 16_000_000;

/// What MPI adds to that.
const MPI_BYTES: usize = 8_000_000;

/// Memory that several places may draw on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pool {
    /// Tells it from the others of its host.
    identity: String,
    /// As in "the machine's".
    owner: String,
    bytes: usize,
}

impl Pool {
    fn less_reserve(identity: &str, owner: &str, bytes: usize) -> Self {
        Self {
            identity: identity.to_owned(),
            owner: owner.to_owned(),
            bytes: (bytes as f64 * (1.0 - RESERVED)) as usize,
        }
    }

    pub fn of_gpu(identity: &str, free: usize) -> Self {
        Self::less_reserve(identity, "the GPU's free", free)
    }

    /// Those that limit this process. A system without `/proc` has none.
    pub fn of_process() -> Vec<Self> {
        let mut pools = Self::under(Path::new("/"));
        // As `ulimit -v` and `ulimit -d` set them.
        let limit = [Resource::As, Resource::Data].into_iter().filter_map(|resource| getrlimit(resource).current).min();
        if let Some(bytes) = limit {
            let identity = format!("process {}", std::process::id());
            pools.push(Self { identity, owner: "the ulimit's".to_owned(), bytes: bytes as usize });
        }
        pools
    }

    fn under(root: &Path) -> Vec<Self> {
        let read = |file: &str| std::fs::read_to_string(root.join(file)).unwrap_or_default();
        let machine = read("proc/meminfo").lines().find_map(|line| {
            let kibibytes: usize = line.strip_prefix("MemTotal:")?.trim_end_matches("kB").trim().parse().ok()?;
            Some(Self::less_reserve("machine", "the machine's", kibibytes << 10))
        });
        let mut pools = Vec::from_iter(machine);
        for line in read("proc/self/cgroup").lines() {
            let [_, controllers, own] = Vec::from_iter(line.splitn(3, ':'))[..] else { continue };
            let mount = root.join("sys/fs/cgroup").join(controllers);
            let file = if controllers.is_empty() { "memory.max" } else { "memory.limit_in_bytes" };
            let groups = Path::new(own.trim_start_matches('/')).ancestors();
            pools.extend(groups.filter_map(|group| Self::of_cgroup(&mount.join(group).join(file))));
        }
        pools
    }

    /// `None` if there is no such file, or it says "max".
    fn of_cgroup(limit: &Path) -> Option<Self> {
        let bytes = std::fs::read_to_string(limit).ok()?.trim().parse().ok()?;
        // Containers see different cgroups under one path.
        let identity = format!("cgroup {}", limit.metadata().ok()?.ino());
        Some(Self { identity, owner: "the cgroup's".to_owned(), bytes })
    }
}

/// The share of a process's own memory that each of its CPU places bears.
pub(crate) fn process_bytes(cpu_places: usize, ranks: usize) -> usize {
    (PROCESS_BYTES + if ranks > 1 { MPI_BYTES } else { 0 }) / cpu_places.max(1)
}

/// The budget of a place that draws on `own`. `on_host` has the pools of each place of its host, its own included.
pub(crate) fn budget(
    own: &[Pool],
    on_host: &[&[Pool]],
    process_bytes: Option<usize>,
    arrangement: &Arrangement,
) -> Budget {
    let mut budget = Budget { process_bytes, recomputes_all: arrangement.recompute, ..Budget::default() };
    if let Some(bytes) = arrangement.memory {
        budget.bytes = bytes;
        budget.source = "as --memory says".to_owned();
        return budget;
    }
    for Pool { identity, owner, bytes } in own {
        let users = on_host.iter().filter(|pools| pools.iter().any(|pool| pool.identity == *identity)).count();
        if bytes / users < budget.bytes {
            budget.bytes = bytes / users;
            budget.source = match users {
                1 => format!("{owner} memory"),
                _ => format!("{users} places share {owner} {}", format_bytes(*bytes)),
            };
        }
    }
    budget
}

#[cfg(test)]
mod tests {
    use super::*;

    fn write(root: &Path, file: &str, text: &str) {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), text).unwrap();
    }

    #[test]
    fn a_limit_is_shared_by_just_the_places_under_it() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        write(root, "proc/meminfo", "MemTotal:       24000000 kB\nMemFree: 1 kB\n");
        write(root, "sys/fs/cgroup/job/memory.max", "9000000000\n");
        write(root, "sys/fs/cgroup/job/task0/memory.max", "max\n");
        write(root, "sys/fs/cgroup/job/task1/memory.max", "1000000000\n");
        write(root, "sys/fs/cgroup/memory/old/memory.limit_in_bytes", "5000000000\n");
        let ranks = ["0::/job/task0\n", "0::/job/task1\n", "5:cpu:/old\n4:memory:/old\n", "0::/\n"].map(|cgroup| {
            write(root, "proc/self/cgroup", cgroup);
            Pool::under(root)
        });
        let on_host = ranks.each_ref().map(Vec::as_slice);
        let budgets = on_host.map(|own| budget(own, &on_host, None, &Arrangement::default()));
        assert_eq!(
            budgets.each_ref().map(|budget| budget.bytes),
            [4_500_000_000, 1_000_000_000, 5_000_000_000, 5_836_800_000]
        );
        assert_eq!(budgets[0].source, "2 places share the cgroup's 9000 MB");
        assert_eq!(budgets[3].source, "4 places share the machine's 23.3 GB");
    }
}
