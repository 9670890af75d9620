//! What a program would hold and move, from a plan whose kernels only state their needs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use rustc_hash::FxHashSet;

use super::{Action, Plan, Routine};
use crate::Result;
use crate::communicator::{Communicator, Transfer};
use crate::device::{Device, Kernel, Launch};
use crate::ir::{Effect, Node, Program, Purpose, Type};
use crate::ops::Op;
use crate::prepared::Preparer;

/// A reader holds a batch that is in use, one that is ready, and one that it fills.
const INPUT_COPIES: usize = 3;

/// About what a node takes in the programs and plans that are kept.
pub(crate) const BYTES_PER_NODE: usize = 1200;

/// The needs of one run of a program, in bytes. A block inside a loop or a branch counts once.
#[derive(Clone, Debug, Default)]
pub struct Footprint {
    /// Weights and optimizer state.
    pub variables: usize,
    /// Of those, the optimizer's state.
    pub state: usize,
    /// All other tensors at their peak, and the kernels' scratch memory.
    pub activations: usize,
    /// Constants; and on the host the program itself, and the place's share of the process.
    pub overhead: usize,
    /// What its kernels do, by the name of their op.
    pub ops: BTreeMap<String, Load>,
}

/// What some kernels do.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    /// Calls of the device.
    pub launches: usize,
    /// The bytes that those read and write.
    pub traffic: usize,
}

/// The scratch memory of a collective, given the types of its inputs and outputs.
pub(crate) type CollectiveScratch<'a> = &'a (dyn Fn(&dyn Op, &[&Type], &[&Type]) -> usize + Sync);

impl Footprint {
    pub(crate) fn of(program: &Program, device: &dyn Device, collective_scratch: CollectiveScratch) -> Result<Self> {
        let dry = Dry { device, collective_scratch, ops: Mutex::default() };
        let plan = Plan::new(program, &Preparer { device: &dry, recorder: None, communicator: Some(&dry) }, u64::MAX)?;
        let used = FxHashSet::from_iter(program.main.nodes.iter().flat_map(Node::effects).map(Effect::variable));
        let variables = used.iter().map(|&id| program.variable(id));
        let inputs = program.inputs.iter().filter(|input| input.ty.shape.is_fixed()).map(|input| input.ty.bytes());
        let results = plan.main.results.iter().map(|result| result.bytes);
        let mut footprint = Self {
            variables: variables.clone().map(|variable| variable.ty.bytes()).sum(),
            state: variables
                .filter(|variable| variable.purpose == Purpose::State)
                .map(|variable| variable.ty.bytes())
                .sum(),
            activations: plan.main.arena_bytes + INPUT_COPIES * inputs.sum::<usize>() + results.sum::<usize>(),
            overhead: plan.constant_bytes(),
            ops: dry.ops.into_inner().expect("nothing panics under it"),
        };
        footprint.count_copies(&plan.main);
        Ok(footprint)
    }

    /// All the memory that it takes.
    pub fn bytes(&self) -> usize {
        self.variables + self.activations + self.overhead
    }

    /// Calls of the device.
    pub fn launches(&self) -> usize {
        self.ops.values().map(|load| load.launches).sum()
    }

    /// The bytes that its kernels read and write.
    pub fn traffic(&self) -> usize {
        self.ops.values().map(|load| load.traffic).sum()
    }

    fn count_copies(&mut self, routine: &Routine) {
        for instruction in &routine.instructions {
            match &instruction.action {
                Action::Copy => {
                    let load = self.ops.entry("copy".to_owned()).or_default();
                    load.launches += 1;
                    let operands = instruction.inputs.iter().chain(&instruction.outputs);
                    load.traffic += operands.map(|operand| operand.bytes).sum::<usize>();
                }
                Action::Cond(blocks) | Action::While(blocks) => {
                    blocks.iter().for_each(|block| self.count_copies(block))
                }
                Action::Rewind(blocks) => blocks.iter().for_each(|block| self.count_copies(block)),
                Action::Go(block) => self.count_copies(&block.routine),
                Action::Kernel(_) | Action::Communicate(..) | Action::Start(_) | Action::Finish(_) => {}
            }
        }
    }
}

/// Stands in for a device and a communicator while a plan is made that never runs.
struct Dry<'a> {
    device: &'a dyn Device,
    collective_scratch: CollectiveScratch<'a>,
    ops: Mutex<BTreeMap<String, Load>>,
}

/// Stands in for a kernel or a transfer that needs so much scratch memory.
struct Scratch(usize);

impl Device for Dry<'_> {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Box<dyn Kernel>> {
        let demand = self.device.demand(op, inputs, outputs)?;
        let mut ops = self.ops.lock().expect("nothing panics under it");
        let load = ops.entry(op.name().to_owned()).or_default();
        load.launches += demand.launches;
        load.traffic += demand.traffic;
        Ok(Box::new(Scratch(demand.scratch)))
    }
}

impl Communicator for Dry<'_> {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Arc<dyn Transfer>> {
        Ok(Arc::new(Scratch((self.collective_scratch)(op, inputs, outputs))))
    }

    fn progress(&self) -> Result<()> {
        Ok(())
    }

    fn abandon(&self) -> bool {
        false
    }

    fn reset(&self) {}
}

impl Kernel for Scratch {
    fn scratch(&self) -> usize {
        self.0
    }

    fn run(&self, _: &Launch) -> Result<()> {
        unreachable!("the plan never runs")
    }
}

impl Transfer for Scratch {
    fn scratch(&self) -> usize {
        self.0
    }

    unsafe fn start(self: Arc<Self>, _: &Launch) -> Result<()> {
        unreachable!("the plan never runs")
    }

    fn is_done(&self) -> bool {
        true
    }

    fn idle(&self, _: Instant) -> Result<()> {
        Ok(())
    }
}
