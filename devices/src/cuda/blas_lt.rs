//! cuBLASLt, for products that add a bias and apply an activation before their result leaves the registers.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cublas::sys::{cublasComputeType_t, cublasStatus_t as Status, cudaDataType};
use cudarc::cublaslt::sys::{
    self, cublasLtEpilogue_t as Kind, cublasLtHandle_t, cublasLtMatmulAlgo_t as Algorithm,
    cublasLtMatmulDesc_t as Description, cublasLtMatmulDescAttributes_t as Attribute,
    cublasLtMatmulHeuristicResult_t as Suggestion, cublasLtMatmulPreference_t as Preference,
    cublasLtMatmulPreferenceAttributes_t as Wish, cublasLtMatrixLayout_t as Layout,
};
use polyreme_core::Result;
use polyreme_core::accelerator::{Allocation, Stream};
use polyreme_core::ops::Unary;

use super::blas::{Blas, WORKSPACE, check, data_type, operation};
use super::driver::{Handle, Streams};
use super::libraries::load_toolkit;
use super::recipes::{Epilogue, Matrices, Product, Tensor};

crate::functions! {
    load_toolkit("cuBLASLt", "libcublasLt", "nvidia-cublas"), "cuBLASLt is too old ({}); install 12 or later";
    version = cublasLtGetVersion() -> usize;
    create = cublasLtCreate(*mut cublasLtHandle_t) -> Status;
    destroy = cublasLtDestroy(cublasLtHandle_t) -> Status;
    create_description = cublasLtMatmulDescCreate(*mut Description, cublasComputeType_t, cudaDataType) -> Status;
    describe = cublasLtMatmulDescSetAttribute(Description, Attribute, *const c_void, usize) -> Status;
    destroy_description = cublasLtMatmulDescDestroy(Description) -> Status;
    create_layout = cublasLtMatrixLayoutCreate(*mut Layout, cudaDataType, u64, u64, i64) -> Status;
    destroy_layout = cublasLtMatrixLayoutDestroy(Layout) -> Status;
    create_preference = cublasLtMatmulPreferenceCreate(*mut Preference) -> Status;
    prefer = cublasLtMatmulPreferenceSetAttribute(Preference, Wish, *const c_void, usize) -> Status;
    destroy_preference = cublasLtMatmulPreferenceDestroy(Preference) -> Status;
    suggest = cublasLtMatmulAlgoGetHeuristic(
        cublasLtHandle_t, Description, Layout, Layout, Layout, Layout, Preference, c_int, *mut Suggestion, *mut c_int
    ) -> Status;
    multiply = cublasLtMatmul(
        cublasLtHandle_t, Description, *const c_void, *const c_void, Layout, *const c_void, Layout,
        *const c_void, *const c_void, Layout, *mut c_void, Layout, *const Algorithm, *mut c_void, usize, sys::cudaStream_t
    ) -> Status;
}

/// What every operand's address is a multiple of.
const ALIGNMENT: u32 = 16;

pub(super) struct BlasLt {
    api: &'static Api,
    streams: Arc<Streams>,
    handle: Handle<sys::cublasLtContext>,
}

/// An object of the library's that lives on the host.
struct Owned<T> {
    handle: Handle<T>,
    destroy: unsafe extern "C" fn(*mut T) -> Status,
}

impl<T> Owned<T> {
    fn new(
        create: impl FnOnce(*mut *mut T) -> Status,
        destroy: unsafe extern "C" fn(*mut T) -> Status,
    ) -> Result<Self> {
        let mut handle = null_mut();
        check(create(&mut handle))?;
        Ok(Self { handle: Handle(handle), destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: nothing else has it, and a launch copies what it needs.
        unsafe { (self.destroy)(self.handle.0) };
    }
}

/// A product with its algorithm chosen. As in cuBLAS, the operands change places.
pub(super) struct Planned {
    product: Product,
    epilogue: Epilogue,
    description: Owned<sys::cublasLtMatmulDescOpaque_t>,
    /// Of the right operand, the left, and the result.
    layouts: [Owned<sys::cublasLtMatrixLayoutOpaque_t>; 3],
    algorithm: Algorithm,
}

fn kind(epilogue: Epilogue) -> Kind {
    match (epilogue.activation, epilogue.bias.is_some(), epilogue.before_activation.is_some()) {
        (None, ..) => Kind::CUBLASLT_EPILOGUE_BIAS,
        (Some(Unary::Relu), false, _) => Kind::CUBLASLT_EPILOGUE_RELU,
        (Some(Unary::Relu), true, _) => Kind::CUBLASLT_EPILOGUE_RELU_BIAS,
        (_, false, false) => Kind::CUBLASLT_EPILOGUE_GELU,
        (_, true, false) => Kind::CUBLASLT_EPILOGUE_GELU_BIAS,
        (_, false, true) => Kind::CUBLASLT_EPILOGUE_GELU_AUX,
        (_, true, true) => Kind::CUBLASLT_EPILOGUE_GELU_AUX_BIAS,
    }
}

impl BlasLt {
    pub fn new(streams: &Arc<Streams>) -> Result<Self> {
        let api = api()?;
        streams.gpu.bind()?;
        let mut handle = null_mut();
        // SAFETY: the library is there, and the context bound.
        check(unsafe { (api.create)(&mut handle) })?;
        Ok(Self { api, streams: streams.clone(), handle: Handle(handle) })
    }

    /// What a proof of this product stands for. The number of rows is left out, because it changes with each length.
    pub fn signature(&self, product: &Product, epilogue: Epilogue) -> String {
        // SAFETY: it takes nothing.
        let version = unsafe { (self.api.version)() };
        let operands = [product.left, product.right, product.result].map(|own| (own.start.dtype, own.transposed));
        format!("cuBLASLt {version} {operands:?} {} {} {:?}", product.columns, product.inner, kind(epilogue))
    }

    /// The library's first choice for these sizes, unless it has none.
    pub fn plan(&self, blas: &Blas, product: Product, epilogue: Epilogue) -> Result<Option<Planned>> {
        let api = self.api;
        self.streams.gpu.bind()?;
        let compute = blas.compute_type(product.left.start.dtype);
        let description = Owned::new(
            // SAFETY: it gets a place for the handle.
            |handle| unsafe { (api.create_description)(handle, compute, cudaDataType::CUDA_R_32F) },
            api.destroy_description,
        )?;
        let own = description.handle.0;
        self.describe(own, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, operation(product.right))?;
        self.describe(own, Attribute::CUBLASLT_MATMUL_DESC_TRANSB, operation(product.left))?;
        self.describe(own, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE, kind(epilogue))?;
        if epilogue.before_activation.is_some() {
            self.describe(own, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, product.columns as i64)?;
        }
        // The choice looks at how these are aligned, but does not follow them.
        self.point(own, epilogue, &|_| std::ptr::without_provenance_mut(ALIGNMENT as usize))?;

        let layouts = [
            self.layout(product.right, [product.inner, product.columns])?,
            self.layout(product.left, [product.rows, product.inner])?,
            self.layout(product.result, [product.rows, product.columns])?,
        ];
        let algorithm = self.suggest(own, layouts.each_ref().map(|layout| layout.handle.0))?;
        Ok(algorithm.map(|algorithm| Planned { product, epilogue, description, layouts, algorithm }))
    }

    fn describe<T>(&self, description: Description, attribute: Attribute, value: T) -> Result<()> {
        // SAFETY: the description is alive, and the library checks the size.
        check(unsafe { (self.api.describe)(description, attribute, (&raw const value).cast(), size_of::<T>()) })
    }

    fn point(&self, description: Description, epilogue: Epilogue, address: &dyn Fn(Tensor) -> *mut u8) -> Result<()> {
        if let Some(bias) = epilogue.bias {
            self.describe(description, Attribute::CUBLASLT_MATMUL_DESC_BIAS_POINTER, address(bias))?;
        }
        if let Some(before) = epilogue.before_activation {
            self.describe(description, Attribute::CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, address(before))?;
        }
        Ok(())
    }

    fn layout(&self, matrices: Matrices, sizes: [usize; 2]) -> Result<Owned<sys::cublasLtMatrixLayoutOpaque_t>> {
        let [rows, columns] = matrices.stored(sizes).map(|size| size as u64);
        let dtype = data_type(matrices.start.dtype);
        Owned::new(
            // SAFETY: it gets a place for the handle.
            |handle| unsafe { (self.api.create_layout)(handle, dtype, columns, rows, matrices.row as i64) },
            self.api.destroy_layout,
        )
    }

    fn suggest(&self, description: Description, [right, left, result]: [Layout; 3]) -> Result<Option<Algorithm>> {
        let api = self.api;
        // SAFETY: it gets a place for the handle.
        let preference = Owned::new(|handle| unsafe { (api.create_preference)(handle) }, api.destroy_preference)?;
        let prefer = |wish: Wish, value: &[u8]| {
            // SAFETY: the preference is alive, and the library checks the size.
            check(unsafe { (api.prefer)(preference.handle.0, wish, value.as_ptr().cast(), value.len()) })
        };
        prefer(Wish::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &(WORKSPACE as u64).to_ne_bytes())?;
        // The other schemes keep partial sums in the result's type.
        let in_f32 = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        prefer(Wish::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &in_f32.to_ne_bytes())?;
        for operand in [
            Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            Wish::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ] {
            prefer(operand, &ALIGNMENT.to_ne_bytes())?;
        }
        let mut count = 0;
        // SAFETY: zeros are a valid suggestion, there is room for one, and all handles are alive.
        let (status, first) = unsafe {
            let mut first: Suggestion = std::mem::zeroed();
            let wishes = preference.handle.0;
            let status = (api.suggest)(
                self.handle.0,
                description,
                right,
                left,
                result,
                result,
                wishes,
                1,
                &mut first,
                &mut count,
            );
            (status, first)
        };
        if status == Status::CUBLAS_STATUS_NOT_SUPPORTED {
            return Ok(None);
        }
        check(status)?;
        Ok((count > 0).then_some(first.algo))
    }

    /// # Safety
    /// The operands last until the stream has passed this, and no other thread launches the same plan.
    pub unsafe fn multiply(&self, blas: &Blas, plan: &Planned, address: &dyn Fn(Tensor) -> *mut u8) -> Result<()> {
        self.point(plan.description.handle.0, plan.epilogue, address)?;
        let Product { left, right, result, .. } = plan.product;
        let [left, right, result] = [left, right, result].map(|matrices| address(matrices.start).cast::<c_void>());
        let [of_right, of_left, of_result] = plan.layouts.each_ref().map(|layout| layout.handle.0);
        let [one, zero] = [1.0f32, 0.0];
        // SAFETY: the caller's promise. The factors are read before it returns.
        check(unsafe {
            (self.api.multiply)(
                self.handle.0,
                plan.description.handle.0,
                (&raw const one).cast(),
                right,
                of_right,
                left,
                of_left,
                (&raw const zero).cast(),
                result,
                of_result,
                result,
                of_result,
                &plan.algorithm,
                blas.workspace.address().cast(),
                WORKSPACE,
                self.streams.get(Stream::Compute)?.cast(),
            )
        })
    }
}

impl Drop for BlasLt {
    fn drop(&mut self) {
        let _quiet = self.streams.gpu.quiet.write();
        if self.streams.settle() {
            // SAFETY: nothing else has the handle, and its work is done.
            unsafe { (self.api.destroy)(self.handle.0) };
        }
    }
}
