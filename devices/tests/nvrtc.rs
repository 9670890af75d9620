//! The real NVRTC, which needs no GPU, on every source that the other tests have had the stand-in compile.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use polyreme_devices::cuda::{compile, nvrtc_version};

/// The kernels that use tensor cores.
const FLASH: [&str; 3] = ["polyreme_flash_attention", "polyreme_flash_to_queries", "polyreme_flash_to_keys"];

fn sources() -> Vec<String> {
    assert!(nvrtc_version().unwrap()[0] >= 12, "this is the stand-in");
    let folder = PathBuf::from(std::env::var_os("KERNELS").unwrap());
    let mut sources =
        Vec::from_iter(folder.read_dir().unwrap().map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap()));
    sources.sort();
    sources
}

fn entry(source: &str) -> &str {
    source.rsplit("ENTRY(").next().unwrap().split(',').next().unwrap()
}

/// What NVIDIA's `cuobjdump` says of some machine code.
fn dump(code: &[u8], flag: &str) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, code).unwrap();
    let output = Command::new("cuobjdump").arg(flag).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn on_two_threads(sources: &[&String], check: impl Fn(&str) + Sync) {
    std::thread::scope(|scope| {
        for first in 0..2 {
            let check = &check;
            scope.spawn(move || sources.iter().skip(first).step_by(2).for_each(|source| check(source)));
        }
    });
}

/// Sines and cosines keep a table on the stack for huge arguments.
fn may_have_a_stack(source: &str) -> bool {
    let body = source.lines().find(|line| line.starts_with("#define BODY")).unwrap_or_default();
    body.contains("sin(") || body.contains("cos(") || source.contains("IS_NORMAL = 1")
}

#[test]
#[ignore = "needs NVRTC and cuobjdump, and the sources in the folder KERNELS"]
fn real_nvrtc_compiles_every_kernel_without_spills() {
    let sources = sources();
    for file in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/kernels")).unwrap() {
        let text = std::fs::read_to_string(file.as_ref().unwrap().path()).unwrap();
        assert!(sources.iter().any(|source| source.contains(&text)), "no test has used {file:?}");
    }
    // The two versions share the two architectures between them.
    let capability = if nvrtc_version().unwrap()[0] == 12 { 80 } else { 90 };
    on_two_threads(&Vec::from_iter(&sources), |source| {
        let usage = dump(&compile(source, capability).unwrap(), "--dump-resource-usage");
        assert!(usage.contains(" STACK:0 ") || may_have_a_stack(source), "{usage}\n{source}");
    });
}

#[test]
#[ignore = "needs NVRTC, cuobjdump and nvdisasm, and the sources in the folder KERNELS"]
fn real_nvrtc_gives_wide_accesses_and_tensor_core_instructions() {
    // One of each kernel that has packs or tensor cores, for `f32` and for `bf16`.
    let sources = sources();
    let mut samples = BTreeMap::new();
    for source in sources.iter().filter(|source| source.contains("#define INDEX unsigned")) {
        let arguments = source.rsplit("struct Arguments {").next().unwrap();
        let has_one_type = ["u8* y", "u8* x"].iter().all(|other| !arguments.contains(other));
        let inputs = source.lines().find(|line| line.starts_with("#define INPUTS"));
        let only_repeats = inputs.is_some_and(|inputs| !inputs.contains("false"));
        if (source.contains("PACKED = true") && has_one_type && !only_repeats) || FLASH.contains(&entry(source)) {
            samples.insert((entry(source), arguments.contains("bf16*")), source);
        }
    }
    for kernel in
        ["map", "reduce", "norm", "norm_grad", "softmax", "cross_entropy", "gather", "scatter_add", "adam", "sgd"]
    {
        assert!(samples.keys().any(|(entry, _)| *entry == format!("polyreme_{kernel}")), "no test has packed {kernel}");
    }
    assert!(FLASH.iter().all(|kernel| samples.keys().any(|(entry, _)| entry == kernel)));

    // `cuobjdump` 13 cannot read what NVRTC 12.1 makes for sm_90.
    let capabilities: &[_] = if nvrtc_version().unwrap()[0] == 12 { &[80] } else { &[80, 90] };
    on_two_threads(&Vec::from_iter(samples.into_values()), |source| {
        for &capability in capabilities {
            let code = compile(source, capability).unwrap();
            assert!(dump(&code, "--dump-resource-usage").contains(" STACK:0 ") || may_have_a_stack(source), "{source}");
            let instructions = dump(&code, "--dump-sass");
            let has = |parts: &[&str]| instructions.lines().any(|line| parts.iter().all(|part| line.contains(part)));
            // Pixels of three channels, say, lie at no multiple of 16 bytes, so there only the stores can be wide.
            let access = if entry(source) == "polyreme_patches_of_odd_channels" { "STG" } else { "LDG" };
            assert!(has(&[access, ".128"]), "{} has no {access} of 16 bytes\n{source}", entry(source));
            assert!(has(&["HMMA"]) || !FLASH.contains(&entry(source)), "{} has no tensor cores", entry(source));
        }
    });
}
