//! A job on two hosts that are network namespaces, over TCP.

use std::io::Write;
use std::process::Command;

use crate::jobs::failure;
use crate::started::{RESNET, Started, sandbox, saved};

#[test]
fn two_hosts_give_the_same_bits_and_a_cut_link_is_an_error() {
    let sandbox = sandbox();
    let name = format!("polyreme-{}", std::process::id());
    let hosts = format!("env NAME={name} '{}/scripts/two-hosts'", env!("CARGO_MANIFEST_DIR"));
    let (code, log) = Started::new(&sandbox, &format!("{hosts} true")).end();
    if code == Some(77) {
        // Written past the harness, which hides what a test that passes prints.
        return writeln!(std::io::stderr(), "NOT RUN: the job on two hosts needs root and iproute2: {log}").unwrap();
    }
    let line = format!("$P {RESNET} --shards 4");
    assert!(saved(&sandbox, &format!("{hosts} {line} --steps 4")) == saved(&sandbox, &format!("{line} --steps 4")));

    let mut started =
        Started::new(&sandbox, &format!("{hosts} {line} --steps 999999 --timeout 3 --metrics metrics.jsonl"));
    started.reach(3);
    assert!(
        Command::new("ip")
            .args(["-n", &format!("{name}-b"), "link", "set", "wire", "down"])
            .status()
            .unwrap()
            .success()
    );
    let log = failure(started);
    assert!(log.contains("error: rank 1 (host-b) has been silent for 3 s"), "{log}");
}
