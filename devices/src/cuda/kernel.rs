//! A recipe with its kernels loaded, and how that is launched.

use std::sync::Arc;

use cudarc::driver::sys::{self, CUfunction_attribute as Attribute};
use polyreme_core::accelerator::{Allocation, Stream};
use polyreme_core::device::{Kernel, Launch};
use polyreme_core::ir::{Origin, describe};
use polyreme_core::{Result, ensure};
use smallvec::SmallVec;

use super::blas::check_sizes;
use super::blas_lt::{BlasLt, Planned};
use super::dnn::{self, Dnn};
use super::driver::{Handle, check};
use super::libcuda::cuda;
use super::paths::{Path, Paths};
use super::recipes::{At, Call, Product, Recipe, Step, Tensor, Word};
use super::{Place, Task};

/// A step that is ready to be launched.
enum Ready {
    Call { function: Handle<sys::CUfunc_st>, grid: [u32; 2], block: [u32; 3], shared: u32, words: Vec<Word> },
    Product(Box<Product>),
    Finished(Box<Planned>),
    Convolution(Box<dnn::Plan>),
    Zero(Tensor),
}

/// What becomes of a step or a recipe.
enum Loading<T> {
    Done(T),
    /// A library has no way for these sizes, which is no fault.
    Declined(Path),
}

/// An op, ready to be put on a stream.
pub struct Loaded {
    place: Arc<Place>,
    steps: Vec<Ready>,
    scratch: usize,
    /// The fast paths that it takes.
    pub(super) taken: Paths,
}

impl Place {
    fn blas_lt(&self) -> &BlasLt {
        self.blas_lt.as_ref().expect("its path is not taken without it")
    }

    /// If the library is there but does not start, the place gives up its path.
    fn dnn(&self) -> Option<&Arc<Dnn>> {
        let warn = |error| {
            let warning = format!("cuda:{} goes without cuDNN, and is slower\n  {error}", self.streams.gpu.ordinal);
            let mut trust = self.trust();
            trust.paths = trust.paths.without(Path::Convolutions);
            trust.warnings.push(warning);
        };
        self.dnn.get_or_init(|| Dnn::new(&self.streams, self.blas.tf32).map_err(warn).ok()).as_ref()
    }

    /// What tells a step's code from all other code, whatever the sizes at hand.
    pub(super) fn signature(&self, step: &Step) -> String {
        match step {
            Step::Call(call) => call.source(),
            Step::Finished(product, epilogue) => self.blas_lt().signature(product, *epilogue),
            Step::Convolution(pass) => dnn::signature(pass),
            Step::Product(_) | Step::Zero(_) => String::new(),
        }
    }

    fn load(&self, step: Step) -> Result<Loading<Ready>> {
        Ok(Loading::Done(match step {
            Step::Call(call) => self.load_call(call)?,
            Step::Product(product) => {
                check_sizes(&product)?;
                Ready::Product(Box::new(product))
            }
            Step::Finished(product, epilogue) => match self.blas_lt().plan(&self.blas, product, epilogue)? {
                Some(planned) => Ready::Finished(Box::new(planned)),
                None => return Ok(Loading::Declined(Path::Epilogues)),
            },
            Step::Convolution(pass) => match self.dnn().and_then(|dnn| dnn.plan(pass)) {
                Some(plan) => Ready::Convolution(Box::new(plan)),
                None => return Ok(Loading::Declined(Path::Convolutions)),
            },
            Step::Zero(tensor) => Ready::Zero(tensor),
        }))
    }

    fn load_call(&self, call: Call) -> Result<Ready> {
        /// A kernel has to ask for more dynamic shared memory than this.
        const SHARED: usize = 48 << 10;
        let blocks = call.grid[0];
        ensure!(
            i32::try_from(blocks).is_ok(),
            Invalid,
            "it needs {blocks} blocks, and CUDA takes 2^31 - 1; use a smaller batch"
        );
        let function = self.streams.gpu.function(&call.source(), &call.entry())?;
        if call.shared > SHARED {
            let attribute = Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: functions are never unloaded.
            check(unsafe { (cuda().set_function_attribute)(function.0, attribute, call.shared as i32) })?;
        }
        Ok(Ready::Call {
            function,
            grid: call.grid.map(|size| size as u32),
            block: call.block.map(|size| size as u32),
            shared: call.shared as u32,
            words: call.words,
        })
    }
}

impl Loaded {
    pub(super) fn plain(place: &Arc<Place>, task: Task) -> Result<Self> {
        Self::new(place, task, Paths::NONE, true)
    }

    /// It takes those of the `allowed` paths that have a way for the task.
    pub(super) fn new(place: &Arc<Place>, task: Task, mut allowed: Paths, notes_faults: bool) -> Result<Self> {
        let mut faults = place.faults.lock().expect("nothing panics under it");
        let number = if notes_faults { faults.len() as u64 + 1 } else { 0 };
        loop {
            let recipe = Recipe::of(task.op, task.inputs, task.outputs, place.target(allowed), number)?;
            let fault = recipe.fault.clone().filter(|_| notes_faults);
            match Self::load(place, recipe)? {
                Loading::Declined(path) => allowed = allowed.without(path),
                Loading::Done(loaded) => {
                    faults
                        .extend(fault.map(|fault| (describe(task.op.name(), task.inputs, &Origin::default()), fault)));
                    return Ok(loaded);
                }
            }
        }
    }

    /// A recipe that calls only kernels of ours.
    pub(super) fn of_own(place: &Arc<Place>, recipe: Recipe) -> Result<Self> {
        let Loading::Done(loaded) = Self::load(place, recipe)? else { unreachable!("only a library declines") };
        Ok(loaded)
    }

    fn load(place: &Arc<Place>, recipe: Recipe) -> Result<Loading<Self>> {
        let mut steps = Vec::new();
        for step in recipe.steps {
            match place.load(step)? {
                Loading::Done(ready) => steps.push(ready),
                Loading::Declined(path) => return Ok(Loading::Declined(path)),
            }
        }
        Ok(Loading::Done(Self { place: place.clone(), steps, scratch: recipe.scratch, taken: recipe.taken }))
    }

    /// Only elementwise ops may go on another stream than that for compute.
    ///
    /// # Safety
    /// `operands` are the addresses of the inputs, the outputs and the scratch memory, on its GPU. They last until the
    /// stream has passed this, and nothing races for them. Unless it is a plain kernel, each is a multiple of 16.
    pub unsafe fn launch(&self, stream: Stream, operands: &[*mut u8]) -> Result<()> {
        let place = &*self.place;
        let stream = place.streams.get(stream)?;
        let address = |at: At| match operands.get(at.operand) {
            Some(start) => start.wrapping_add(at.offset),
            None => place.fault.address(),
        };
        // SAFETY: the caller's promise. A recipe stays within its operands, and gives each kernel all its words.
        self.steps.iter().try_for_each(|step| unsafe {
            match step {
                &Ready::Call { function, grid: [across, down], block: [x, y, z], shared, ref words } => {
                    let value = |word: &Word| match *word {
                        Word::Address(at) => address(at).addr() as u64,
                        Word::Number(number) => number,
                    };
                    let mut words: SmallVec<[u64; 160]> = words.iter().map(value).collect();
                    let mut parameter = words.as_mut_ptr().cast();
                    let extra = std::ptr::null_mut();
                    check((cuda().launch)(function.0, across, down, 1, x, y, z, shared, stream, &mut parameter, extra))
                }
                Ready::Product(product) => {
                    let operands = [product.left, product.right, product.result];
                    place.blas.multiply(product, operands.map(|matrices| address(matrices.start.at)))
                }
                Ready::Finished(planned) => {
                    place.blas_lt().multiply(&place.blas, planned, &|tensor| address(tensor.at))
                }
                Ready::Convolution(plan) => plan.run(&|tensor| address(tensor.at)),
                Ready::Zero(tensor) => {
                    check((cuda().set_bytes)(address(tensor.at).addr() as u64, 0, tensor.bytes(), stream))
                }
            }
        })
    }
}

impl Kernel for Loaded {
    fn scratch(&self) -> usize {
        self.scratch
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        // SAFETY: the executor keeps a launch's promises until it has synchronised, and orders all else by events.
        unsafe { self.launch(Stream::Compute, &launch.addresses().collect::<SmallVec<[_; 24]>>()) }
    }
}
