//! Finds NVIDIA's libraries at run time, also where only pip has put them.
//!
//! Their types are `cudarc`'s, but not their functions. It opens names without a version first, which wheels lack and
//! an old toolkit has, so it could call another library than the one that is found here.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libloading::Library;
use polyreme_core::{Result, error};

/// The folders of NVIDIA's wheels in the active Python, and those of a toolkit.
static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let paths = Command::new("python3").args(["-c", "import sys; print(*sys.path, sep='\\n')"]).output();
    let paths = paths.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
    let wheels = paths
        .lines()
        .filter(|path| !path.is_empty())
        .filter_map(|path| PathBuf::from(path).join("nvidia").read_dir().ok())
        .flatten()
        .flatten();
    let toolkits = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(std::env::var_os)
        .map(PathBuf::from)
        .chain(["/usr/local/cuda".into()]);
    wheels.map(|wheel| wheel.path().join("lib")).chain(toolkits.map(|toolkit| toolkit.join("lib64"))).collect()
});

/// Loads the first of `files` that the loader or one of the folders has. It stays loaded.
pub fn load(name: &str, files: &[&str], package: &str) -> Result<&'static Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of the caller.
    let open = |path: PathBuf| unsafe { Library::new(path) }.ok();
    let in_folder = |path: PathBuf| {
        // NVRTC opens its built-ins by name, and only when it compiles.
        let beside = path
            .parent()
            .filter(|_| name == "NVRTC" && path.exists())
            .and_then(|folder| folder.read_dir().ok())
            .into_iter()
            .flatten()
            .flatten();
        beside
            .filter(|file| file.file_name().to_string_lossy().starts_with("libnvrtc-builtins.so"))
            .for_each(|file| std::mem::forget(open(file.path())));
        open(path)
    };
    let found = files.iter().find_map(|file| open(file.into())).or_else(|| {
        files.iter().flat_map(|file| FOLDERS.iter().map(move |folder| folder.join(file))).find_map(in_folder)
    });
    let missing = || {
        error!(
            System,
            "{name} ({}) is missing\n  put its folder on LD_LIBRARY_PATH, or run: pip install {package}",
            files.join(" or ")
        )
    };
    Ok(Box::leak(Box::new(found.ok_or_else(missing)?)))
}

/// Whether a GPU has been met that CUDA 13 has dropped.
pub(super) static HAS_OLD_GPU: AtomicBool = AtomicBool::new(false);

/// Whether the driver or a GPU rules out the libraries for CUDA 13.
pub(super) fn needs_version_12() -> bool {
    HAS_OLD_GPU.load(Relaxed) || super::driver().is_ok_and(|(version, _)| version < 13_000)
}

/// Loads a library of the toolkit, in the newest version that the driver and the GPUs take.
pub(super) fn load_toolkit(name: &str, stem: &str, package: &str) -> Result<&'static Library> {
    let [new, old] = [13, 12].map(|version| format!("{stem}.so.{version}"));
    if needs_version_12() {
        load(name, &[&old], &format!("{package}-cu12"))
    } else {
        load(name, &[&new, &old], package)
    }
}

/// Declares `Api`, with a field for each function of a library, and `api()`, which loads it once.
#[macro_export]
macro_rules! functions {
    ($library:expr, $too_old:literal; $($field:ident = $name:ident($($parameter:ty),*) -> $result:ty;)+) => {
        #[allow(clippy::type_complexity)]
        pub(super) struct Api {
            $(pub $field: unsafe extern "C" fn($($parameter),*) -> $result,)+
        }

        pub(super) fn api() -> Result<&'static Api> {
            static API: std::sync::LazyLock<Result<Api>> = std::sync::LazyLock::new(|| {
let library = $library?;
let old = |cause| polyreme_core::error!(System, $too_old, cause);
                // SAFETY: the signatures are those of the library's header.
                Ok(Api { $($field: *unsafe { library.get(stringify!($name).as_bytes()) }.map_err(old)?,)+ })
            });
            API.as_ref().map_err(Clone::clone)
        }
    };
}
