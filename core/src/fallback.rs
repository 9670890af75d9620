//! An accelerator that leaves to the host the ops that it has no kernel for.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicPtr;
use std::sync::{Arc, Mutex};

use crate::accelerator::Accelerator;
use crate::device::{Demand, Device, Kernel, Launch, Operand};
use crate::ir::{Program, Type};
use crate::ops::Op;
use crate::passes::Passes;
use crate::{Memory, Result};

/// The names of the ops that have run on the host, and whether the user has been told of each.
#[derive(Clone, Default)]
pub struct FallbackOps(Arc<Mutex<BTreeMap<String, bool>>>);

impl FallbackOps {
    /// A warning for each op that has had none yet.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut ops = self.0.lock().expect("nothing panics under it");
        let new = ops.iter_mut().filter_map(|(op, told)| (!std::mem::replace(told, true)).then_some(op));
        new.map(|op| format!("the GPU has no kernel for {op}, so that runs on the CPU, and the GPU waits for it"))
            .collect()
    }
}

/// The device.
pub struct WithFallback {
    /// An accelerator.
    pub device: Arc<dyn Device>,
    /// What stands in for it.
    pub host: Arc<dyn Device>,
    /// Where that is noted.
    pub fallbacks: FallbackOps,
}

impl Device for WithFallback {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>> {
        if self.device.supports(op, inputs, outputs) {
            return self.device.prepare(op, inputs, outputs);
        }
        let kernel = self.host.prepare(op, inputs, outputs)?;
        self.fallbacks.0.lock().expect("nothing panics under it").entry(op.name().to_owned()).or_default();
        let sizes = inputs.iter().chain(outputs).map(|ty| ty.bytes()).chain([kernel.scratch()]);
        let copies = Mutex::new(sizes.map(Memory::zeroed).collect::<Result<_>>()?);
        Ok(Box::new(OnHost { kernel, device: self.device.clone(), inputs: inputs.len(), copies }))
    }

    /// It has a way to run anything, but smaller ops on the accelerator are a better one.
    fn supports(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> bool {
        self.device.supports(op, inputs, outputs)
    }

    fn demand(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Demand> {
        self.device.demand(op, inputs, outputs)
    }

    fn revision(&self) -> usize {
        self.device.revision()
    }

    fn spares_passes(&self) -> bool {
        self.device.spares_passes()
    }

    fn tune(&self, program: Program, passes: Passes) -> Result<Program> {
        self.device.tune(program, passes)
    }

    fn accelerator(&self) -> Option<&dyn Accelerator> {
        self.device.accelerator()
    }
}

struct OnHost {
    kernel: Box<dyn Kernel>,
    device: Arc<dyn Device>,
    inputs: usize,
    /// For each input, each output, and the kernel's scratch.
    copies: Mutex<Vec<Memory>>,
}

impl Kernel for OnHost {
    fn waits(&self) -> bool {
        true
    }

    fn run(&self, launch: &Launch) -> Result<()> {
        let accelerator = self.device.accelerator().expect("it lacks a kernel");
        let mut copies = self.copies.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let operands: Vec<Operand> =
            copies.iter().enumerate().map(|(base, copy)| Operand { base, offset: 0, bytes: copy.len() }).collect();
        let bases: Vec<AtomicPtr<u8>> = copies.iter_mut().map(|copy| copy.as_mut_ptr().into()).collect();
        let (scratch, tensors) = operands.split_last().expect("it comes last");
        let pairs = || tensors.iter().zip(launch.addresses());
        // SAFETY: each copy has its operand's size, and is this kernel's alone.
        unsafe {
            pairs().take(self.inputs).try_for_each(|(copy, input)| {
                accelerator.copy_now(input, copy.address(&bases), copy.bytes, &mut || Ok(()))
            })?;
            self.kernel.run(&Launch::new(
                &tensors[..self.inputs],
                &tensors[self.inputs..],
                *scratch,
                &bases,
                launch.workers,
            ))?;
            pairs().skip(self.inputs).try_for_each(|(copy, output)| {
                accelerator.copy_now(copy.address(&bases), output, copy.bytes, &mut || Ok(()))
            })
        }
    }
}
