//! Compiles kernels with NVRTC, and keeps them on the disk.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr::{null, null_mut};

use cudarc::nvrtc::sys::nvrtcProgram as Program;
use polyreme_core::{Result, error};

use super::cache::Entry;
use super::libraries::load_toolkit;

crate::functions! {
    load_toolkit("NVRTC", "libnvrtc", "nvidia-cuda-nvrtc"), "NVRTC is too old ({}); install 12 or later";
    version = nvrtcVersion(*mut c_int, *mut c_int) -> c_int;
    create = nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> c_int;
    compile = nvrtcCompileProgram(Program, c_int, *const *const c_char) -> c_int;
    code_size = nvrtcGetCUBINSize(Program, *mut usize) -> c_int;
    code = nvrtcGetCUBIN(Program, *mut c_char) -> c_int;
    log_size = nvrtcGetProgramLogSize(Program, *mut usize) -> c_int;
    log = nvrtcGetProgramLog(Program, *mut c_char) -> c_int;
    destroy = nvrtcDestroyProgram(*mut Program) -> c_int;
}

/// NVRTC's version, once it is loaded.
pub fn version() -> Result<[i32; 2]> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: both are places for an int.
    unsafe { (api()?.version)(&mut major, &mut minor) };
    Ok([major, minor])
}

/// The machine code of `source` for a compute capability, such as 90.
pub fn compile(source: &str, capability: i32) -> Result<Vec<u8>> {
    // Without contraction, a chain of ops has the same bits fused and apart.
    let options = [format!("--gpu-architecture=sm_{capability}"), "--std=c++17".to_owned(), "--fmad=false".to_owned()];
    let key = format!("{:?} {options:?}\n{source}", version()?);
    let entry = Entry::new("kernels", &key);
    if let Some(code) = entry.read() {
        return Ok(code);
    }
    let code = run_nvrtc(source, &options)?;
    entry.write(&code);
    Ok(code)
}

fn run_nvrtc(source: &str, options: &[String]) -> Result<Vec<u8>> {
    let api = api()?;
    let text = |text: &str| CString::new(text).expect("it is ours");
    let source = text(source);
    let texts = Vec::from_iter(options.iter().map(|option| text(option)));
    let pointers = Vec::from_iter(texts.iter().map(|text| text.as_ptr()));
    let mut program = null_mut();
    let check = |status: c_int| if status == 0 { Ok(()) } else { Err(status) };
    // SAFETY: the program lives until the last call, and each buffer has the size that NVRTC has asked for.
    unsafe {
        check((api.create)(&mut program, source.as_ptr(), null(), 0, null(), null()))
            .map_err(|status| error!(System, "NVRTC has failed with error {status}"))?;
        let fetch = |size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
                     read: unsafe extern "C" fn(Program, *mut c_char) -> c_int| {
            let mut len = 0;
            check(size(program, &mut len))?;
            let mut bytes = vec![0u8; len];
            check(read(program, bytes.as_mut_ptr().cast())).map(|()| bytes)
        };
        let code = check((api.compile)(program, pointers.len() as c_int, pointers.as_ptr()))
            .and_then(|()| fetch(api.code_size, api.code));
        let log = fetch(api.log_size, api.log).unwrap_or_default();
        (api.destroy)(&mut program);
        let log = CStr::from_bytes_until_nul(&log).unwrap_or_default().to_string_lossy();
        code.map_err(|status| {
            error!(
                System,
                "NVRTC cannot compile a kernel with {} (error {status})\n  is it older than the GPU? It says: {}",
                options[0],
                log.trim()
            )
        })
    }
}
