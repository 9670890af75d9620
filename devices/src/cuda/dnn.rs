//! cuDNN 8 and 9, for convolutions of channels-last images.
//!
//! The algorithm follows from the shapes, the GPU's model and the library's version, so each run has the same bits.
//! The library opens its other parts by itself, and looks for them in its own folder.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};

use polyreme_core::accelerator::Stream;
use polyreme_core::{DType, Result, bail, ensure};

use super::driver::{Handle, Streams};
use super::libraries::{load, needs_version_12};
use super::recipes::{LibraryPass, Made, Tensor};

/// A handle or a descriptor.
type Object = *mut c_void;
type Status = c_int;

const FLOAT: c_int = 0;
const BFLOAT16: c_int = 9;
const NHWC: c_int = 1;
const CROSS_CORRELATION: c_int = 1;
const DETERMINISTIC: c_int = 1;
/// Lets tensor cores take `bf16`, and `f32` as `tf32`. The default does the latter too.
const TENSOR_OP_MATH: c_int = 1;
const FMA_MATH: c_int = 3;
/// In each pass, algorithms up to this one sum the products as they are. The Fourier and Winograd transforms among the
/// later ones lose digits, and spread a NaN beyond its windows.
const LAST_PLAIN_ALGORITHM: c_int = 1;

/// One answer of the heuristic. The three passes' `cudnnConvolution..AlgoPerf_t` have this layout.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub(super) struct Advice {
    algorithm: c_int,
    status: Status,
    time: f32,
    memory: usize,
    determinism: c_int,
    math: c_int,
    reserved: [c_int; 3],
}

crate::functions! {
    load("cuDNN", &["libcudnn.so.9", "libcudnn.so.8"], package()), "cuDNN lacks a function ({}); install 8 or 9";
    version = cudnnGetVersion() -> usize;
    cuda_version = cudnnGetCudartVersion() -> usize;
    explain = cudnnGetErrorString(Status) -> *const c_char;
    create = cudnnCreate(*mut Object) -> Status;
    destroy = cudnnDestroy(Object) -> Status;
    set_stream = cudnnSetStream(Object, Object) -> Status;

    create_tensor = cudnnCreateTensorDescriptor(*mut Object) -> Status;
    set_tensor = cudnnSetTensorNdDescriptorEx(Object, c_int, c_int, c_int, *const c_int) -> Status;
    destroy_tensor = cudnnDestroyTensorDescriptor(Object) -> Status;
    create_filters = cudnnCreateFilterDescriptor(*mut Object) -> Status;
    set_filters = cudnnSetFilterNdDescriptor(Object, c_int, c_int, c_int, *const c_int) -> Status;
    destroy_filters = cudnnDestroyFilterDescriptor(Object) -> Status;
    create_window = cudnnCreateConvolutionDescriptor(*mut Object) -> Status;
    set_window = cudnnSetConvolutionNdDescriptor(
        Object, c_int, *const c_int, *const c_int, *const c_int, c_int, c_int
    ) -> Status;
    set_groups = cudnnSetConvolutionGroupCount(Object, c_int) -> Status;
    set_math = cudnnSetConvolutionMathType(Object, c_int) -> Status;
    destroy_window = cudnnDestroyConvolutionDescriptor(Object) -> Status;

    advise_output = cudnnGetConvolutionForwardAlgorithm_v7(
        Object, Object, Object, Object, Object, c_int, *mut c_int, *mut Advice
    ) -> Status;
    advise_image = cudnnGetConvolutionBackwardDataAlgorithm_v7(
        Object, Object, Object, Object, Object, c_int, *mut c_int, *mut Advice
    ) -> Status;
    advise_weights = cudnnGetConvolutionBackwardFilterAlgorithm_v7(
        Object, Object, Object, Object, Object, c_int, *mut c_int, *mut Advice
    ) -> Status;

    measure_output = cudnnGetConvolutionForwardWorkspaceSize(
        Object, Object, Object, Object, Object, c_int, *mut usize
    ) -> Status;
    measure_image = cudnnGetConvolutionBackwardDataWorkspaceSize(
        Object, Object, Object, Object, Object, c_int, *mut usize
    ) -> Status;
    measure_weights = cudnnGetConvolutionBackwardFilterWorkspaceSize(
        Object, Object, Object, Object, Object, c_int, *mut usize
    ) -> Status;

    make_output = cudnnConvolutionForward(
        Object, *const f32, Object, *const u8, Object, *const u8, Object, c_int, *mut u8, usize, *const f32, Object, *mut u8
    ) -> Status;
    make_image = cudnnConvolutionBackwardData(
        Object, *const f32, Object, *const u8, Object, *const u8, Object, c_int, *mut u8, usize, *const f32, Object, *mut u8
    ) -> Status;
    make_weights = cudnnConvolutionBackwardFilter(
        Object, *const f32, Object, *const u8, Object, *const u8, Object, c_int, *mut u8, usize, *const f32, Object, *mut u8
    ) -> Status;
}

fn package() -> &'static str {
    if needs_version_12() { "nvidia-cudnn-cu12" } else { "nvidia-cudnn-cu13" }
}

fn check(status: Status) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: it gives a static string for any status.
    let text = unsafe { CStr::from_ptr((api()?.explain)(status)) };
    bail!(System, "cuDNN has failed with {}", text.to_string_lossy())
}

/// Opens the library, but none of its parts.
pub(super) fn find() -> Result<()> {
    api().map(drop)
}

/// cuDNN's major and minor version, if it is found and suits the driver.
pub fn version() -> Result<[usize; 2]> {
    let api = api()?;
    // SAFETY: it takes nothing, and needs no GPU.
    let cuda = unsafe { (api.cuda_version)() } / 1000;
    ensure!(
        cuda <= 12 || !needs_version_12(),
        System,
        "this cuDNN is for CUDA {cuda}, which the driver or a GPU does not take\n  in its place, run: pip install {}",
        package()
    );
    // SAFETY: likewise.
    let code = unsafe { (api.version)() };
    // Version 9 has given the minor version a second digit.
    let major_unit = if code < 10_000 { 1000 } else { 10_000 };
    Ok([code / major_unit, code % major_unit / 100])
}

/// cuDNN has many kernels, and does not say which it takes. So each kind of layer counts as code of its own.
pub(super) fn signature(pass: &LibraryPass) -> String {
    let LibraryPass { made, filter_sizes, padding, strides, dilations, groups, .. } = pass;
    // SAFETY: it takes nothing, and needs no GPU.
    let version = api().map_or(0, |api| unsafe { (api.version)() });
    let dtype = pass.image.dtype;
    format!("cuDNN {version} {made:?} {dtype} {filter_sizes:?} {padding:?} {strides:?} {dilations:?} {groups}")
}

/// The function for a pass. The three of a kind have one signature.
fn choose<F>(made: Made, for_output: F, for_image: F, for_weights: F) -> F {
    match made {
        Made::Output => for_output,
        Made::Image => for_image,
        Made::Weights => for_weights,
    }
}

/// The order in which a pass's functions take the tensors. The one that is made comes last.
fn arrange<T>(made: Made, image: T, filters: T, output: T) -> [T; 3] {
    match made {
        Made::Output => [image, filters, output],
        Made::Image => [filters, output, image],
        Made::Weights => [image, output, filters],
    }
}

/// Something that cuDNN has made, and destroys when this is dropped.
struct Descriptor {
    handle: Handle<c_void>,
    destroy: unsafe extern "C" fn(Object) -> Status,
}

impl Descriptor {
    /// # Safety
    /// The two functions are cuDNN's, for one kind of descriptor.
    unsafe fn new(
        create: unsafe extern "C" fn(*mut Object) -> Status,
        destroy: unsafe extern "C" fn(Object) -> Status,
    ) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: the caller's promise.
        check(unsafe { create(&mut handle) })?;
        Ok(Self { handle: Handle(handle), destroy })
    }

    fn get(&self) -> Object {
        self.handle.0
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: nothing else has it. A descriptor is on the host, and work on a stream does not refer to it.
        unsafe { (self.destroy)(self.get()) };
    }
}

/// The descriptors of one pass, in the order in which its functions take them.
struct Descriptors {
    given: [Descriptor; 2],
    window: Descriptor,
    made: Descriptor,
}

/// One pass of a convolution, with its algorithm chosen.
pub(super) struct Plan {
    dnn: Arc<Dnn>,
    pass: LibraryPass,
    descriptors: Descriptors,
    algorithm: c_int,
}

/// One place's handle, which works on its stream for compute.
pub(super) struct Dnn {
    api: &'static Api,
    streams: Arc<Streams>,
    /// cuDNN lets one thread at a time use it.
    handle: Mutex<Handle<c_void>>,
    tf32: bool,
}

impl Dnn {
    pub fn new(streams: &Arc<Streams>, tf32: bool) -> Result<Arc<Self>> {
        version()?;
        let api = api()?;
        let stream = streams.get(Stream::Compute)?;
        let mut handle = null_mut();
        {
            let _quiet = streams.gpu.quiet.write();
            // SAFETY: the context is bound, and no capture is under way in it.
            check(unsafe { (api.create)(&mut handle) })?;
        }
        let dnn = Self { api, streams: streams.clone(), handle: Mutex::new(Handle(handle)), tf32 };
        // SAFETY: the stream is of the handle's context, and outlives it.
        check(unsafe { (api.set_stream)(handle, stream.cast()) })?;
        Ok(Arc::new(dnn))
    }

    /// The first algorithm in the heuristic's order that is deterministic and fits the workspace, if there is one.
    pub fn plan(self: &Arc<Self>, pass: LibraryPass) -> Option<Plan> {
        let api = self.api;
        let descriptors = self.describe(&pass).ok()?;
        let [first, second] = descriptors.given.each_ref().map(Descriptor::get);
        let window = descriptors.window.get();
        let made = descriptors.made.get();
        let advise = choose(pass.made, api.advise_output, api.advise_image, api.advise_weights);
        let measure = choose(pass.made, api.measure_output, api.measure_image, api.measure_weights);

        self.streams.gpu.bind().ok()?;
        let handle = self.handle.lock().expect("nothing panics under it");
        // Each of at most 8 algorithms may be listed with and without tensor cores.
        let mut advice = [Advice::default(); 16];
        let mut count = 0;
        // SAFETY: the descriptors are in this pass's order, and there is room for as many answers as are asked for.
        let status = unsafe {
            advise(handle.0, first, second, window, made, advice.len() as c_int, &mut count, advice.as_mut_ptr())
        };
        check(status).ok()?;

        // The advice's own figure may be for another math type than the descriptor's.
        let fits = |algorithm| {
            let mut bytes = 0;
            // SAFETY: the descriptors are in this pass's order.
            let status = unsafe { measure(handle.0, first, second, window, made, algorithm, &mut bytes) };
            status == 0 && bytes <= pass.workspace.bytes()
        };
        let algorithm = advice
            .iter()
            .take(count as usize)
            .filter(|advice| advice.status == 0 && advice.determinism == DETERMINISTIC)
            .map(|advice| advice.algorithm)
            .find(|&algorithm| algorithm <= LAST_PLAIN_ALGORITHM && fits(algorithm))?;
        Some(Plan { dnn: self.clone(), pass, descriptors, algorithm })
    }

    fn describe(&self, pass: &LibraryPass) -> Result<Descriptors> {
        let api = self.api;
        let is_bf16 = pass.image.dtype == DType::Bf16;
        let dtype = if is_bf16 { BFLOAT16 } else { FLOAT };
        let math = if is_bf16 || self.tf32 { TENSOR_OP_MATH } else { FMA_MATH };
        let rank = pass.image_sizes.len() as c_int;
        let LibraryPass { padding, strides, dilations, .. } = pass;

        // SAFETY: each descriptor goes to the functions of its kind. The lists of sizes have `rank` entries, and those
        // of the window two fewer.
        unsafe {
            let image = Descriptor::new(api.create_tensor, api.destroy_tensor)?;
            check((api.set_tensor)(image.get(), NHWC, dtype, rank, pass.image_sizes.as_ptr()))?;
            let output = Descriptor::new(api.create_tensor, api.destroy_tensor)?;
            check((api.set_tensor)(output.get(), NHWC, dtype, rank, pass.output_sizes.as_ptr()))?;
            let filters = Descriptor::new(api.create_filters, api.destroy_filters)?;
            check((api.set_filters)(filters.get(), dtype, NHWC, rank, pass.filter_sizes.as_ptr()))?;

            let window = Descriptor::new(api.create_window, api.destroy_window)?;
            check((api.set_window)(
                window.get(),
                rank - 2,
                padding.as_ptr(),
                strides.as_ptr(),
                dilations.as_ptr(),
                CROSS_CORRELATION,
                FLOAT,
            ))?;
            check((api.set_groups)(window.get(), pass.groups))?;
            check((api.set_math)(window.get(), math))?;

            let [first, second, made] = arrange(pass.made, image, filters, output);
            Ok(Descriptors { given: [first, second], window, made })
        }
    }
}

impl Plan {
    /// # Safety
    /// The context is bound. `address` gives the addresses of the tensors and of the workspace, which are multiples of
    /// 16 and last until the stream has passed this.
    pub unsafe fn run(&self, address: &dyn Fn(Tensor) -> *mut u8) -> Result<()> {
        let api = self.dnn.api;
        let pass = &self.pass;
        let Descriptors { given, window, made } = &self.descriptors;
        let make = choose(pass.made, api.make_output, api.make_image, api.make_weights);
        let [first, second, result] = arrange(pass.made, pass.image, pass.filters, pass.output).map(address);
        let handle = self.dnn.handle.lock().expect("nothing panics under it");
        // SAFETY: the caller's promise. The two factors are read before it returns.
        check(unsafe {
            make(
                handle.0,
                &1.0,
                given[0].get(),
                first,
                given[1].get(),
                second,
                window.get(),
                self.algorithm,
                address(pass.workspace),
                pass.workspace.bytes(),
                &0.0,
                made.get(),
                result,
            )
        })
    }
}

impl Drop for Dnn {
    fn drop(&mut self) {
        let _quiet = self.streams.gpu.quiet.write();
        let handle = self.handle.get_mut().expect("nothing panics under it");
        if self.streams.settle() {
            // SAFETY: nothing else has the handle, and its work is done.
            unsafe { (self.api.destroy)(handle.0) };
        }
    }
}
