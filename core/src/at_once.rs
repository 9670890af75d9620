//! Runs one op at once, into fresh memory.

use std::sync::atomic::AtomicPtr;
use std::sync::{LazyLock, Mutex};

use crate::accelerator::Accelerator;
use crate::crew::{Crew, Workers};
use crate::device::{Device, Launch, Operand};
use crate::ir::Type;
use crate::ops::Op;
use crate::prepared::Preparer;
use crate::{Array, Memory, Result};

/// Runs one op that is a view or has a kernel, on the calling thread.
pub fn evaluate(device: &dyn Device, op: &dyn Op, inputs: &[Array]) -> Result<Vec<Array>> {
    evaluate_with(device, op, inputs, Workers::ALONE)
}

/// Like [`evaluate`], but a large op gets the help of a crew that the whole process shares, unless that is busy.
pub(crate) fn evaluate_on_all_cores(device: &dyn Device, op: &dyn Op, inputs: &[Array]) -> Result<Vec<Array>> {
    const LARGE_BYTES: usize = 1 << 17;
    static CREW: LazyLock<Option<Mutex<Crew>>> =
        LazyLock::new(|| Crew::new("compute", std::thread::available_parallelism().ok()?.get()).ok().map(Mutex::new));
    let large = inputs.iter().map(|input| input.bytes().len()).sum::<usize>() >= LARGE_BYTES;
    match large.then(|| CREW.as_ref()?.try_lock().ok()).flatten() {
        Some(crew) => crew.lead(|workers| evaluate_with(device, op, inputs, workers)),
        None => evaluate(device, op, inputs),
    }
}

fn evaluate_with(device: &dyn Device, op: &dyn Op, inputs: &[Array], workers: Workers) -> Result<Vec<Array>> {
    let types: Vec<Type> = inputs.iter().map(Array::ty).collect();
    let types: Vec<&Type> = types.iter().collect();
    let outputs = op.infer(&types)?;
    let outputs: Vec<&Type> = outputs.iter().collect();
    if op.is_view() {
        return Ok(vec![inputs[0].reshape(&outputs[0].shape.sizes())?]);
    }
    let prepared = Preparer { device, recorder: None, communicator: None }.op(op, &types, &outputs, None)?;
    launch(None, prepared.scratch(), inputs, &outputs, workers, |launch| prepared.run(launch, None, None))
}

/// What [`launch`] needs of the run that it is a part of.
pub(crate) trait Surroundings {
    fn accelerator(&self) -> Option<&dyn Accelerator>;

    /// Waits for the accelerator, if there is one.
    fn synchronize(&self) -> Result<()>;

    /// Gives up all transfers, and says whether another process may still touch their memory.
    fn abandon(&self) -> bool;
}

/// Gives `work` fresh outputs and scratch memory. They are an accelerator's, if that is what `run` is on.
pub(crate) fn launch(
    run: Option<&dyn Surroundings>,
    scratch: usize,
    inputs: &[Array],
    types: &[&Type],
    workers: Workers,
    work: impl FnOnce(&Launch) -> Result<()>,
) -> Result<Vec<Array>> {
    let mut outputs: Vec<Array> =
        types.iter().map(|ty| Array::zeros(ty.dtype, &ty.shape.sizes())).collect::<Result<_>>()?;
    let sizes: Vec<usize> = inputs.iter().chain(&outputs).map(|array| array.bytes().len()).chain([scratch]).collect();
    let accelerator = run.and_then(|run| run.accelerator());
    let mut spare = Memory::zeroed(0)?;
    let mut copies = Vec::new();
    let bases: Vec<AtomicPtr<u8>> = if let Some(accelerator) = accelerator {
        let fresh = sizes[inputs.len()..].iter().map(|&bytes| accelerator.allocate(bytes, false));
        copies = inputs.iter().map(|input| accelerator.upload(input)).chain(fresh).collect::<Result<_>>()?;
        copies.iter().map(|copy| copy.address().into()).collect()
    } else {
        spare = Memory::zeroed(scratch)?;
        let written = outputs
            .iter_mut()
            .map(|output| Ok(output.bytes_mut()?.as_mut_ptr().into()))
            .chain([Ok(spare.as_mut_ptr().into())]);
        inputs.iter().map(|input| Ok(input.bytes().as_ptr().cast_mut().into())).chain(written).collect::<Result<_>>()?
    };
    let operands: Vec<Operand> =
        sizes.iter().enumerate().map(|(base, &bytes)| Operand { base, offset: 0, bytes }).collect();
    // SAFETY: the inputs are borrowed, and the outputs and scratch are fresh memory that only this function holds.
    let launch = unsafe {
        Launch::new(
            &operands[..inputs.len()],
            &operands[inputs.len()..][..types.len()],
            operands[sizes.len() - 1],
            &bases,
            workers,
        )
    };
    if let Err(error) = work(&launch).and_then(|()| run.map_or(Ok(()), Surroundings::synchronize)) {
        if run.is_some_and(Surroundings::abandon) {
            std::mem::forget((inputs.to_vec(), outputs, spare));
        }
        return Err(error);
    }
    for ((output, copy), accelerator) in
        outputs.iter_mut().zip(copies.iter().skip(inputs.len())).zip(accelerator.into_iter().cycle())
    {
        // SAFETY: both have the output's size.
        unsafe {
            accelerator.copy_now(copy.address(), output.bytes_mut()?.as_mut_ptr(), copy.bytes(), &mut || Ok(()))
        }?;
    }
    Ok(outputs)
}
