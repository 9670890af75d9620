//! Turns a compiled program into instructions, arena offsets and the edges that order them.
//!
//! Memory and order are planned together, in one walk, in time near-linear in the number of nodes. A plan is immutable
//! except for its table of base addresses, which is bound at the start of each run.

mod arena;
mod footprint;
mod order;
mod storage;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;

pub(crate) use footprint::BYTES_PER_NODE;
pub use footprint::Footprint;
pub(crate) use order::Task;
use smallvec::SmallVec;

use crate::accelerator::Allocation;
use crate::communicator::Transfer;
use crate::device::Operand;
use crate::ir::{Block, Communication, Effect, Node, Operation, Origin, Program, Value, VariableId};
use crate::memory::ALIGNMENT;
use crate::prepared::{Prepared, Preparer};
use crate::{Array, Result};
use arena::Arena;
use order::{Accesses, Order};
use storage::{Home, Storage};

pub(crate) struct Plan {
    pub main: Routine,
    /// Whether it has `go` blocks or channels.
    pub concurrent: bool,
    pub has_collectives: bool,
    /// The addresses of the inputs, then of the variables, then of constants, arenas and block arguments.
    pub bases: Vec<AtomicPtr<u8>>,
    /// Keeps alive what the bases of constants point to.
    constants: Vec<(Array, Option<Box<dyn Allocation>>)>,
}

/// The plan of one block.
pub(crate) struct Routine {
    /// The base of its arena. That of a nested block is its owner's scratch memory.
    pub arena: usize,
    pub arena_bytes: usize,
    /// The base of each argument.
    pub arguments: Vec<usize>,
    /// In an order in which they can run.
    pub instructions: Vec<Instruction>,
    pub tasks: Vec<Task>,
    /// An estimate of the nanoseconds that one run takes on one core.
    pub cost: u64,
    /// Where the results lie once all instructions have run.
    pub results: Vec<Operand>,
    /// Whether a result lies in an argument.
    pub gives_arguments: bool,
}

pub(crate) struct Instruction {
    pub action: Action,
    pub inputs: SmallVec<[Operand; 2]>,
    pub outputs: SmallVec<[Operand; 1]>,
    pub scratch: Operand,
}

pub(crate) enum Action {
    Kernel(Prepared),
    Copy,
    Cond(Box<[Routine; 2]>),
    /// Its scratch memory holds the blocks' arena and then a second copy of the state.
    While(Box<[Routine; 2]>),
    Rewind(Box<[Routine; 3]>),
    Go(Box<Detached>),
    Communicate(Arc<Communication>, Origin),
    /// Starts a collective, which keeps its operands until the matching `Finish`.
    Start(Arc<dyn Transfer>),
    Finish(Arc<dyn Transfer>),
}

/// The plan of a `go` block. Each block that is started from it gets a copy of its bases.
pub(crate) struct Detached {
    pub routine: Routine,
    pub bases: Vec<AtomicPtr<u8>>,
}

impl Plan {
    /// Instructions that together cost less than `grain` nanoseconds form one task.
    pub fn new(program: &Program, preparer: &Preparer, grain: u64) -> Result<Self> {
        let mut planner = Planner {
            program,
            preparer,
            grain,
            storage: Storage::new(program),
            bases: vec![std::ptr::null_mut(); program.inputs.len() + program.variables.len()],
            external: vec![0; program.types.len()],
            constants: Vec::new(),
        };
        let main = planner.routine(&program.main)?;
        Ok(Self {
            main,
            concurrent: program.main.communicates(),
            has_collectives: program.main.nodes.iter().any(Node::has_collective),
            bases: planner.bases.into_iter().map(AtomicPtr::new).collect(),
            constants: planner.constants,
        })
    }

    pub fn constant_bytes(&self) -> usize {
        self.constants.iter().map(|(array, _)| array.bytes().len()).sum()
    }

    pub fn variable_base(program: &Program, variable: VariableId) -> usize {
        program.inputs.len() + variable.0
    }
}

struct Planner<'a> {
    program: &'a Program,
    preparer: &'a Preparer<'a>,
    grain: u64,
    storage: Storage,
    bases: Vec<*mut u8>,
    /// The base of each value that is an input, a constant or an argument.
    external: Vec<usize>,
    constants: Vec<(Array, Option<Box<dyn Allocation>>)>,
}

/// The state of the walk over one block.
struct Walk {
    base: usize,
    arena: Arena,
    order: Order,
    /// The offset of each slot that is alive, and who has used it.
    slots: Vec<Option<(usize, Accesses)>>,
    variables: Vec<Accesses>,
    /// Written by each start of a collective, which keeps them in order.
    communicator: Accesses,
}

impl Walk {
    fn allocate(&mut self, bytes: usize) -> usize {
        self.arena.allocate(bytes, |earlier| self.order.after(earlier))
    }
}

impl Planner<'_> {
    fn base(&mut self, address: *mut u8) -> usize {
        self.bases.push(address);
        self.bases.len() - 1
    }

    fn routine(&mut self, block: &Block) -> Result<Routine> {
        let (slots, deadlines) = self.storage.assign(self.program, block);
        let mut walk = Walk {
            base: self.base(std::ptr::null_mut()),
            // cuBLAS picks its kernels, and with them its order of addition, by the alignment of its operands.
            arena: Arena::new(if self.preparer.device.accelerator().is_some() { 256 } else { ALIGNMENT }),
            order: Order::new(self.grain),
            slots: slots.iter().map(|_| None).collect(),
            variables: self.program.variables.iter().map(|_| Accesses::default()).collect(),
            communicator: Accesses::default(),
        };
        for argument in &block.arguments {
            self.external[argument.index()] = self.base(std::ptr::null_mut());
        }
        let mut instructions = Vec::<Instruction>::new();
        let mut started = HashMap::<usize, (usize, usize)>::new();
        for position in 0..=block.nodes.len() {
            let due = deadlines.get(&position).map_or(&[][..], Vec::as_slice);
            for collective in due {
                let (start, task) = started[collective];
                instructions.push(self.finish(&mut walk, &block.nodes[*collective], (&instructions[start], task)));
            }
            let Some(node) = block.nodes.get(position) else { break };
            if let Some((action, scratch)) = self.action(node)? {
                instructions.push(self.instruction(&mut walk, node, action, scratch));
                if let Operation::Collective(_) = node.operation {
                    started.insert(position, (instructions.len() - 1, walk.order.current()));
                }
            }
            let ended = due.iter().map(|&collective| &block.nodes[collective]).chain([node]);
            for &value in ended.flat_map(|node| node.inputs.iter().chain(&node.outputs)) {
                if let Home::Slot(slot) = self.storage.home(value)
                    && slots[slot].last_use == position
                    && let Some((offset, accesses)) = walk.slots[slot].take()
                {
                    walk.arena.release(offset, slots[slot].bytes, walk.order.retire(accesses));
                }
            }
        }
        Ok(Routine {
            arena: walk.base,
            arena_bytes: walk.arena.bytes(),
            arguments: block.arguments.iter().map(|argument| self.external[argument.index()]).collect(),
            results: block.results.iter().map(|&result| self.operand(&walk, result)).collect(),
            gives_arguments: block.results.iter().any(
                |&result| matches!(self.storage.home(result), Home::External(root) if block.arguments.contains(&root)),
            ),
            instructions,
            cost: walk.order.total_cost,
            tasks: walk.order.finish(),
        })
    }

    /// What a node does when it runs, if anything, and the scratch memory that this needs.
    fn action(&mut self, node: &Node) -> Result<Option<(Action, usize)>> {
        Ok(match &node.operation {
            Operation::Compute(op) if op.is_view() => None,
            Operation::Compute(op) => {
                let prepared = self.preparer.node(self.program, node, &**op)?;
                let scratch = prepared.scratch();
                Some((Action::Kernel(prepared), scratch))
            }
            Operation::Constant(array) => {
                let resident =
                    self.preparer.device.accelerator().map(|accelerator| accelerator.upload(array)).transpose()?;
                self.external[node.outputs[0].index()] =
                    self.base(resident.as_ref().map_or(array.bytes().as_ptr().cast_mut(), |copy| copy.address()));
                self.constants.push((array.clone(), resident));
                None
            }
            Operation::Input(index) => {
                self.external[node.outputs[0].index()] = *index;
                None
            }
            Operation::Load(id) | Operation::Store(id) => {
                let value = *node.inputs.first().unwrap_or_else(|| &node.outputs[0]);
                (self.storage.home(value) != Home::Variable(*id)).then_some((Action::Copy, 0))
            }
            Operation::Cond | Operation::While => {
                let routines = Box::new([self.routine(&node.blocks[0])?, self.routine(&node.blocks[1])?]);
                let arena = routines[0].arena_bytes.max(routines[1].arena_bytes);

                Some(match node.operation {
                    Operation::Cond => (Action::Cond(routines), arena),
                    _ => (Action::While(routines), arena + self.output_bytes(node)),
                })
            }
            Operation::Rewind => {
                let routines = Box::new([
                    self.routine(&node.blocks[0])?,
                    self.routine(&node.blocks[1])?,
                    self.routine(&node.blocks[2])?,
                ]);
                let arena = routines.iter().map(|routine| routine.arena_bytes).max().unwrap_or(0);
                Some((Action::Rewind(routines), arena + self.output_bytes(node)))
            }
            Operation::Go => {
                let outer = std::mem::take(&mut self.bases);
                let routine = self.routine(&node.blocks[0])?;
                let bases = std::mem::replace(&mut self.bases, outer).into_iter().map(AtomicPtr::new).collect();
                Some((Action::Go(Box::new(Detached { routine, bases })), 0))
            }
            Operation::Communicate(what) => Some((Action::Communicate(what.clone(), node.origin.clone()), 0)),
            Operation::Collective(op) => {
                let transfer = self.preparer.collective(self.program, node, &**op)?;
                Some((Action::Start(transfer.clone()), transfer.scratch()))
            }
            Operation::Gradients => unreachable!("the autodiff pass has replaced it"),
        })
    }

    fn output_bytes(&self, node: &Node) -> usize {
        node.outputs.iter().map(|&output| self.program.ty(output).bytes()).sum()
    }

    /// Orders the present instruction by what `node` reads and writes, and gives its outputs their memory.
    fn access(&self, walk: &mut Walk, node: &Node) {
        for effect in node.effects() {
            match effect {
                Effect::Read(id) => walk.order.read(&mut walk.variables[id.0]),
                Effect::Write(id) => walk.order.write(&mut walk.variables[id.0]),
            }
        }
        for &input in &node.inputs {
            match self.storage.home(input) {
                Home::External(_) => {}
                Home::Variable(id) => walk.order.read(&mut walk.variables[id.0]),
                Home::Slot(slot) => walk.order.read(&mut walk.slots[slot].as_mut().expect("in use, so alive").1),
            }
        }
        for &output in &node.outputs {
            match self.storage.home(output) {
                Home::External(_) => unreachable!("no instruction makes an input, a constant or an argument"),
                Home::Variable(id) => walk.order.write(&mut walk.variables[id.0]),
                Home::Slot(slot) => {
                    let taken_over = walk.slots[slot].take();
                    let bytes = self.program.ty(output).bytes();
                    let (offset, mut accesses) =
                        taken_over.unwrap_or_else(|| (walk.allocate(bytes), Accesses::default()));
                    walk.order.write(&mut accesses);
                    walk.slots[slot] = Some((offset, accesses));
                }
            }
        }
    }

    /// The end of a collective uses its operands as its start does, so whatever uses them next waits for the end.
    fn finish(&self, walk: &mut Walk, node: &Node, (start, task): (&Instruction, usize)) -> Instruction {
        let Action::Start(transfer) = &start.action else { unreachable!("only collectives are due") };
        walk.order.add_alone();
        walk.order.after(task);
        self.access(walk, node);
        walk.arena.release(start.scratch.offset, start.scratch.bytes, vec![walk.order.current()]);
        Instruction {
            action: Action::Finish(transfer.clone()),
            inputs: SmallVec::new(),
            outputs: SmallVec::new(),
            scratch: Operand::default(),
        }
    }

    fn instruction(&self, walk: &mut Walk, node: &Node, action: Action, scratch: usize) -> Instruction {
        let starts = matches!(action, Action::Start(_));
        if starts {
            walk.order.add_alone()
        } else {
            walk.order.add_instruction(self.program.cost(node))
        }
        if node.has_collective() {
            walk.order.write(&mut walk.communicator);
        }
        self.access(walk, node);
        let scratch = Operand { base: walk.base, offset: walk.allocate(scratch), bytes: scratch };
        if !starts {
            walk.arena.release(scratch.offset, scratch.bytes, vec![walk.order.current()]);
        }
        let mut inputs: SmallVec<[Operand; 2]> = node.inputs.iter().map(|&input| self.operand(walk, input)).collect();
        let mut outputs: SmallVec<[Operand; 1]> =
            node.outputs.iter().map(|&output| self.operand(walk, output)).collect();
        match node.operation {
            Operation::Load(id) => inputs.push(self.variable(id)),
            Operation::Store(id) => outputs.push(self.variable(id)),
            _ => {}
        }
        Instruction { action, inputs, outputs, scratch }
    }

    fn variable(&self, id: VariableId) -> Operand {
        Operand { base: Plan::variable_base(self.program, id), offset: 0, bytes: self.program.variable(id).ty.bytes() }
    }

    fn operand(&self, walk: &Walk, value: Value) -> Operand {
        let (base, offset) = match self.storage.home(value) {
            Home::External(root) => (self.external[root.index()], 0),
            Home::Variable(id) => return self.variable(id),
            Home::Slot(slot) => (walk.base, walk.slots[slot].as_ref().expect("in use, so alive").0),
        };
        debug_assert!(offset % ALIGNMENT == 0);
        Operand { base, offset, bytes: self.program.ty(value).bytes() }
    }
}
