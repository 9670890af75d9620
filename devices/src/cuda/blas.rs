//! cuBLAS, for row-major matrices.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use cudarc::cublas::sys::{
    self, cublasComputeType_t as Compute, cublasHandle_t, cublasOperation_t as Operation, cublasStatus_t, cudaDataType,
};
use polyreme_core::accelerator::{Allocation, Stream};
use polyreme_core::{DType, Result, ensure, error};

use super::driver::{Buffer, Handle, Streams};
use super::libraries::load_toolkit;
use super::recipes::{Matrices, Product};

/// What cuBLAS asks for on Hopper. With its own workspace, it allocates nothing in a graph, and gives the same bits each time.
pub(super) const WORKSPACE: usize = 32 << 20;

crate::functions! {
    load_toolkit("cuBLAS", "libcublas", "nvidia-cublas"), "cuBLAS is too old ({}); install 12 or later";
    create = cublasCreate_v2(*mut cublasHandle_t) -> cublasStatus_t;
    destroy = cublasDestroy_v2(cublasHandle_t) -> cublasStatus_t;
    set_stream = cublasSetStream_v2(cublasHandle_t, sys::cudaStream_t) -> cublasStatus_t;
    set_workspace = cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize) -> cublasStatus_t;
    set_math_mode = cublasSetMathMode(cublasHandle_t, sys::cublasMath_t) -> cublasStatus_t;
    multiply = cublasGemmStridedBatchedEx(
        cublasHandle_t, Operation, Operation, c_int, c_int, c_int,
        *const c_void, *const c_void, cudaDataType, c_int, i64, *const c_void, cudaDataType, c_int, i64,
        *const c_void, *mut c_void, cudaDataType, c_int, i64, c_int, Compute, sys::cublasGemmAlgo_t
    ) -> cublasStatus_t;
}

pub(super) struct Blas {
    api: &'static Api,
    streams: Arc<Streams>,
    handle: Handle<sys::cublasContext>,
    /// cuBLASLt has it too, on the same stream.
    pub workspace: Buffer,
    pub tf32: bool,
}

pub(super) fn check(status: cublasStatus_t) -> Result<()> {
    ensure!(status == cublasStatus_t::CUBLAS_STATUS_SUCCESS, System, "cuBLAS has failed with {status:?}");
    Ok(())
}

/// Loads the library.
pub fn find() -> Result<()> {
    api().map(drop)
}

/// cuBLAS counts in ints.
pub(super) fn check_sizes(product: &Product) -> Result<()> {
    let Product { rows, columns, inner, count, left, right, result, .. } = *product;
    let largest = [rows, columns, inner, count, left.row, right.row, result.row].into_iter().fold(0, usize::max);
    i32::try_from(largest).map(drop).map_err(|_| {
        error!(Invalid, "cuBLAS takes at most 2^31 - 1 rows, columns and matrices, not {largest}; use a smaller batch")
    })
}

impl Blas {
    pub fn new(streams: &Arc<Streams>, tf32: bool) -> Result<Self> {
        let api = api()?;
        let workspace = Buffer::new(streams, WORKSPACE, false)?;
        let stream = streams.get(Stream::Compute)?;
        let mut handle = std::ptr::null_mut();
        // SAFETY: the library is there, and the context bound. Setting the stream resets the workspace, so it comes first.
        unsafe {
            check((api.create)(&mut handle))?;
            check((api.set_stream)(handle, stream.cast()))?;
            check((api.set_workspace)(handle, workspace.address().cast(), WORKSPACE))?;
            check((api.set_math_mode)(handle, sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION))?;
        }
        Ok(Self { api, streams: streams.clone(), handle: Handle(handle), workspace, tf32 })
    }

    /// A row-major matrix is its own transpose in column-major order, so the operands change places.
    ///
    /// # Safety
    /// The context is bound, and `addresses` are those of the operands, which last until the stream has passed this.
    pub unsafe fn multiply(&self, product: &Product, addresses: [*mut u8; 3]) -> Result<()> {
        let Product { rows, columns, inner, count, left, right, result, adds } = *product;
        let [left_address, right_address, result_address] = addresses.map(<*mut u8>::cast::<c_void>);
        let dtype = left.start.dtype;
        let wide = [1.0, f64::from(adds)];
        let narrow = [1.0, f32::from(adds)];
        let [of_product, of_result] = match dtype {
            DType::F64 => wide.each_ref().map(|factor| std::ptr::from_ref(factor).cast::<c_void>()),
            _ => narrow.each_ref().map(|factor| std::ptr::from_ref(factor).cast()),
        };
        // SAFETY: the caller's promise. The factors are read before it returns.
        check(unsafe {
            (self.api.multiply)(
                self.handle.0,
                operation(right),
                operation(left),
                columns as i32,
                rows as i32,
                inner as i32,
                of_product,
                right_address,
                data_type(dtype),
                right.row as i32,
                right.stride as i64,
                left_address,
                data_type(dtype),
                left.row as i32,
                left.stride as i64,
                of_result,
                result_address,
                data_type(result.start.dtype),
                result.row as i32,
                result.stride as i64,
                count as i32,
                self.compute_type(dtype),
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        })
    }

    pub fn compute_type(&self, operands: DType) -> Compute {
        match operands {
            DType::F64 => Compute::CUBLAS_COMPUTE_64F,
            DType::F32 if self.tf32 => Compute::CUBLAS_COMPUTE_32F_FAST_TF32,
            _ => Compute::CUBLAS_COMPUTE_32F,
        }
    }
}

pub(super) fn data_type(dtype: DType) -> cudaDataType {
    match dtype {
        DType::F64 => cudaDataType::CUDA_R_64F,
        DType::Bf16 => cudaDataType::CUDA_R_16BF,
        _ => cudaDataType::CUDA_R_32F,
    }
}

pub(super) fn operation(matrices: Matrices) -> Operation {
    if matrices.transposed { Operation::CUBLAS_OP_T } else { Operation::CUBLAS_OP_N }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let _quiet = self.streams.gpu.quiet.write();
        // SAFETY: nothing else has the handle, and its work is done.
        let _ = self.streams.settle().then(|| unsafe { (self.api.destroy)(self.handle.0) });
    }
}
