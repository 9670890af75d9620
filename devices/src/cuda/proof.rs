//! No fast path is trusted unseen. Before its code is first used on a GPU, it runs there beside the plain way, on the
//! same made-up inputs of the sizes at hand. If they differ, the place gives up that path. Verdicts are kept on the disk.

use std::collections::{BTreeSet, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;

use polyreme_core::accelerator::{Allocation, Stream};
use polyreme_core::device::Kernel;
use polyreme_core::ir::{Origin, Type, describe};
use polyreme_core::ops::{AttentionGrad, Mixed};
use polyreme_core::{DType, Error, Result, ensure};

use super::cache::Entry;
use super::driver::{Buffer, check, driver};
use super::kernel::Loaded;
use super::libcuda::cuda;
use super::paths::{Path, Paths};
use super::recipes::Recipe;
use super::{Place, Task, nvrtc_version};

/// What a place has found out.
pub(super) struct Trust {
    /// Those that it has, and has not given up.
    pub paths: Paths,
    pub warnings: Vec<String>,
    /// The hashes of the code that has passed.
    proven: HashSet<u64>,
}

impl Trust {
    pub fn new(paths: Paths) -> Self {
        Self { paths, warnings: Vec::new(), proven: HashSet::new() }
    }
}

/// A fast path that is not to be taken.
struct Refusal {
    path: Path,
    reason: String,
}

impl Refusal {
    /// A verdict on the disk is this, or empty.
    fn to_bytes(&self) -> Vec<u8> {
        [&[self.path as u8], self.reason.as_bytes()].concat()
    }

    fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&path, reason) = bytes.split_first()?;
        Some(Self { path: *Path::ALL.get(usize::from(path))?, reason: String::from_utf8_lossy(reason).into_owned() })
    }
}

/// The fastest way of an op that has passed.
pub(super) fn load_proven(place: &Arc<Place>, task: Task) -> Result<Loaded> {
    loop {
        let allowed = place.trust().paths;
        let loaded = Loaded::new(place, task, allowed, true);
        // A library may have declined these sizes. Code that does not even load fails its trial, which says why.
        let taken = loaded.as_ref().map_or(allowed, |loaded| loaded.taken);
        let recipe = Recipe::of(task.op, task.inputs, task.outputs, place.target(taken), 0)?;
        let Some(Refusal { path, reason }) = verdict(place, task, &recipe)? else { return loaded };
        let gpu = place.streams.gpu;
        let mut trust = place.trust();
        trust.paths = allowed.without(path);
        trust.warnings.push(format!(
            "cuda:{} ({}) has failed its check of {}, so the job goes without, and is slower\n  {reason}",
            gpu.ordinal,
            gpu.model,
            path.name()
        ));
    }
}

fn verdict(place: &Arc<Place>, task: Task, recipe: &Recipe) -> Result<Option<Refusal>> {
    let Some(last_taken) = recipe.taken.iter().last() else { return Ok(None) };
    let signatures = BTreeSet::from_iter(recipe.steps.iter().map(|step| place.signature(step)));
    let code = BuildHasherDefault::<DefaultHasher>::new().hash_one(signatures);
    if place.trust().proven.contains(&code) {
        return Ok(None);
    }
    let gpu = place.streams.gpu;
    let key = format!("{:x} {} {:?} {} {code:x}", gpu.identity, driver()?.0, nvrtc_version()?, place.blas.tf32);
    let entry = Entry::new("verdicts", &key);
    let refusal = if let Some(kept) = entry.read() {
        Refusal::from_bytes(&kept)
    } else {
        // What keeps the plain way from running, such as a lack of memory, says nothing of the code.
        let trial = match Trial::new(place, task, recipe.scratch) {
            Ok(trial) => trial,
            Err(error) => return Ok(Some(Refusal { path: last_taken, reason: format!("it could not run: {error}") })),
        };
        let refusal = trial.compare(recipe.taken).err().map(|error| trial.blame(recipe.taken, &error));
        entry.write(&refusal.as_ref().map(Refusal::to_bytes).unwrap_or_default());
        refusal
    };
    let Some(mut refusal) = refusal else {
        place.trust().proven.insert(code);
        return Ok(None);
    };
    if let Some(path) = entry.path {
        refusal.reason += &format!("\n  to have it checked again, delete {}", path.display());
    }
    Ok(Some(refusal))
}

/// The inputs of an op, and what its plain way has made of them.
struct Trial<'a> {
    place: &'a Arc<Place>,
    task: Task<'a>,
    inputs: Vec<Buffer>,
    expected: Vec<Buffer>,
    actual: Vec<Buffer>,
    scratch: Buffer,
}

impl<'a> Trial<'a> {
    fn new(place: &'a Arc<Place>, task: Task<'a>, scratch: usize) -> Result<Self> {
        /// Enough for the parts of a distance.
        const LEAST_SCRATCH: usize = 1 << 16;
        let plain = Loaded::new(place, task, Paths::NONE, false)?;
        let allocate = |bytes: usize| Buffer::new(&place.streams, bytes, false);
        let buffers = |types: &[&Type]| types.iter().map(|ty| allocate(ty.bytes())).collect::<Result<Vec<_>>>();
        let trial = Self {
            place,
            task,
            inputs: buffers(task.inputs)?,
            expected: buffers(task.outputs)?,
            actual: buffers(task.outputs)?,
            scratch: allocate(scratch.max(plain.scratch()).max(LEAST_SCRATCH))?,
        };
        let draws = Loaded::of_own(place, Recipe::draws(task.inputs, place.target(Paths::NONE)))?;
        trial.run(&draws, &trial.inputs)?;
        trial.fit_to_forward_pass()?;
        trial.run(&plain, trial.inputs.iter().chain(&trial.expected))?;
        Ok(trial)
    }

    /// The gradient of attention relies on its result and statistics being those of its other inputs.
    fn fit_to_forward_pass(&self) -> Result<()> {
        let Some(gradient) = Mixed::inner(self.task.op).downcast::<AttentionGrad>() else { return Ok(()) };
        let count = gradient.attention.slots().count;
        let (inputs, outputs) = self.task.inputs[..count + 2].split_at(count);
        let forward = Loaded::new(self.place, Task { op: &gradient.attention, inputs, outputs }, Paths::NONE, false)?;
        self.run(&forward, &self.inputs[..count + 2])
    }

    /// Launches a kernel, and waits for it.
    fn run<'b>(&self, kernel: &Loaded, operands: impl IntoIterator<Item = &'b Buffer>) -> Result<()> {
        let mut addresses = Vec::from_iter(operands.into_iter().map(Buffer::address));
        addresses.push(self.scratch.address());
        // SAFETY: each buffer has its operand's size and is aligned, and it waits before it is freed.
        unsafe { kernel.launch(Stream::Compute, &addresses) }?;
        // SAFETY: the stream is alive.
        check(unsafe { (cuda().synchronize)(self.place.streams.get(Stream::Compute)?) })
    }

    /// Runs the way that these paths allow, and fails unless it agrees.
    fn compare(&self, paths: Paths) -> Result<()> {
        let fast = Loaded::new(self.place, self.task, paths, false)?;
        ensure!(fast.scratch() <= self.scratch.bytes(), System, "it needs more scratch memory than it was given");
        let stream = self.place.streams.get(Stream::Compute)?;
        for buffer in self.actual.iter().chain([&self.scratch]) {
            // SAFETY: the buffer has these bytes. As floats they are NaN, so what is left unwritten shows.
            check(unsafe { (cuda().set_bytes)(buffer.address().addr() as u64, 0xff, buffer.bytes(), stream) })?;
        }
        self.run(&fast, self.inputs.iter().chain(&self.actual))?;
        for (output, ty) in self.task.outputs.iter().enumerate().filter(|(_, ty)| ty.elements() > 0) {
            let [largest, difference] = self.distance(output)?;
            let tolerance = if ty.dtype.is_float() { self.tolerance() } else { 0.0 };
            ensure!(
                difference <= tolerance * largest,
                System,
                "output {output} differs from the plain kernel's by {difference:.3e}, among numbers up to {largest:.3e}"
            );
        }
        Ok(())
    }

    /// Far above what another order of sums or of rounding does, and far below what a wrong element does.
    fn tolerance(&self) -> f64 {
        let mut types = self.task.inputs.iter().chain(self.task.outputs);
        match types.any(|ty| ty.dtype == DType::Bf16) {
            true => 3e-2,
            false if self.place.blas.tf32 => 1e-2,
            false => 1e-3,
        }
    }

    fn distance(&self, output: usize) -> Result<[f64; 2]> {
        let streams = &self.place.streams;
        let pair = Type::fixed(DType::F64, &[2]);
        let compared = [self.task.outputs[output]; 2];
        let kernel = Loaded::of_own(self.place, Recipe::distance(&compared, &[&pair], self.place.target(Paths::NONE)))?;
        let result = Buffer::new(streams, pair.bytes(), false)?;
        self.run(&kernel, [&self.expected[output], &self.actual[output], &result])?;
        let mut distance = [0.0; 2];
        let to = distance.as_mut_ptr().expose_provenance() as u64;
        let stream = streams.get(Stream::Compute)?;
        // SAFETY: both have these bytes, and the copy is waited for.
        unsafe {
            check((cuda().copy)(to, result.address().addr() as u64, pair.bytes(), stream))?;
            check((cuda().synchronize)(stream))?;
        }
        Ok(distance)
    }

    /// The last of the paths that fails by itself. A library's way may use our packed kernels around it.
    fn blame(&self, taken: Paths, error: &Error) -> Refusal {
        let fails_alone = |&path: &Path| self.compare(Paths::NONE.with(path)).is_err();
        let first = taken.iter().next().expect("only fast paths are tried");
        let path = taken.iter().skip(1).filter(fails_alone).last().unwrap_or(first);
        let op = describe(self.task.op.name(), self.task.inputs, &Origin::default());
        Refusal { path, reason: format!("in {op}, {error}") }
    }
}
