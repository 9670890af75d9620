//! Finds out by which way a rank's messages go. MPI has no call for that, and each library logs it in its own way, so it is
//! told from what the process has open, and from what its sockets have carried.

use std::path::PathBuf;

use super::Job;

/// The folders and files of fast networks' devices.
const DEVICES: [(&str, &str); 4] = [
    ("/dev/infiniband", "InfiniBand verbs, or RoCE or EFA through them"),
    ("/dev/cxi", "Slingshot"),
    ("/dev/hfi1", "Omni-Path"),
    ("/dev/ipath", "InfiniPath"),
];

/// Each open file's descriptor, and what it is.
fn open_files() -> Vec<(i32, PathBuf)> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    entries
        .filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path().read_link().ok()?)))
        .collect()
}

/// The bytes that a TCP socket has received, or 0 for anything else.
#[cfg(target_os = "linux")]
fn received(descriptor: i32) -> u64 {
    /// Where Linux's `tcp_info` has `tcpi_bytes_received`, in words. The C libraries' structs end before it.
    const WORD: usize = 16;
    let mut info = [0u64; WORD + 1];
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the system writes at most `len` bytes, and nothing if this is no such socket.
    unsafe { libc::getsockopt(descriptor, libc::IPPROTO_TCP, libc::TCP_INFO, info.as_mut_ptr().cast(), &mut len) };
    info[WORD]
}

#[cfg(not(target_os = "linux"))]
fn received(_: i32) -> u64 {
    0
}

impl Job {
    /// The bytes that this process has received over TCP so far.
    pub fn tcp_bytes() -> u64 {
        open_files().into_iter().map(|(descriptor, _)| received(descriptor)).sum()
    }

    /// The transport of this rank, given the share of a probe's bytes that has come over TCP.
    pub fn transport(&self, tcp_share: f64) -> &'static str {
        let files = open_files();
        let is_open = |device: &str| files.iter().any(|(_, file)| file.to_string_lossy().starts_with(device));
        let device = DEVICES.iter().find(|(device, _)| is_open(device));
        let is_one_host = (0..self.ranks()).all(|rank| self.host(rank) == self.host(0));
        match device {
            _ if files.is_empty() => "unknown, without /proc",
            _ if tcp_share > 0.01 => "TCP",
            _ if is_one_host => "shared memory",
            Some((_, name)) => name,
            None => "shared memory, or a network that is not TCP",
        }
    }
}
