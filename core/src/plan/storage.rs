//! Decides whose memory each value lives in.
//!
//! Values are immutable, but memory is not. A loaded value stays in its variable unless a store overtakes it; a value
//! on its way to a store is made in the variable if the old contents are done with; and an op that can work in place
//! takes over an input that dies with it. Each of these saves a copy or a buffer, and none can be observed.

use std::collections::{BTreeMap, HashMap};

use crate::ir::{Block, Effect, Node, Operation, Program, Value, VariableId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Home {
    /// Read-only memory of this input, constant or argument.
    External(Value),
    Variable(VariableId),
    /// A part of the block's arena.
    Slot(usize),
}

pub(super) struct Slot {
    pub bytes: usize,
    /// The position of the last node that uses it; `usize::MAX` for a result.
    pub last_use: usize,
}

/// For a position, those of the collectives that must be done before it.
pub(super) type Deadlines = HashMap<usize, Vec<usize>>;

pub(super) struct Storage {
    /// For each value, the one that it is a view of, or itself.
    roots: Vec<Value>,
    /// For each root, the position of the last node that uses it or a view of it.
    last_uses: Vec<usize>,
    /// For each root, the first store of it, and that store's position.
    stores: Vec<Option<(VariableId, usize)>>,
    homes: Vec<Home>,
}

/// The positions, within one block, at which a variable is used.
#[derive(Clone, Default)]
struct History {
    accesses: Vec<usize>,
    writes: Vec<usize>,
    /// The last use of any value that has been housed in it so far.
    occupied_until: Option<usize>,
}

fn next_after(positions: &[usize], position: usize) -> Option<usize> {
    positions.get(positions.partition_point(|&other| other <= position)).copied()
}

impl History {
    /// Whether a value that is in the variable at `position` is still there at its `last_use`.
    fn keeps(&self, position: usize, last_use: usize) -> bool {
        next_after(&self.writes, position).is_none_or(|write| last_use < write)
    }
}

impl Storage {
    pub fn new(program: &Program) -> Self {
        let roots: Vec<Value> = (0..program.types.len() as u32).map(Value).collect();
        let homes = roots.iter().copied().map(Home::External).collect();
        Self { last_uses: vec![0; roots.len()], stores: vec![None; roots.len()], homes, roots }
    }

    pub fn home(&self, value: Value) -> Home {
        self.homes[self.roots[value.index()].index()]
    }

    /// Houses the values of `block`, but not those of its nested blocks, and gives its slots and when its collectives
    /// must be done.
    pub fn assign(&mut self, program: &Program, block: &Block) -> (Vec<Slot>, Deadlines) {
        let mut histories = self.survey(program, block);
        let deadlines = self.deadlines(block);
        let mut slots: Vec<Slot> = Vec::new();
        for (position, node) in block.nodes.iter().enumerate() {
            if matches!(node.operation, Operation::Input(_) | Operation::Constant(_)) || node.is_view() {
                continue;
            }
            for (index, &output) in node.outputs.iter().enumerate() {
                let last_use = self.last_uses[output.index()];
                let bytes = program.ty(output).bytes();
                let home = if let Some(id) = self.variable_for(program, node, index, position, &histories) {
                    histories[id.0].occupied_until = histories[id.0].occupied_until.max(Some(last_use));
                    Home::Variable(id)
                } else if let Some(slot) = self.slot_to_take_over(program, node, index, position, &slots) {
                    slots[slot].last_use = last_use;
                    Home::Slot(slot)
                } else {
                    slots.push(Slot { bytes, last_use });
                    Home::Slot(slots.len() - 1)
                };
                self.homes[output.index()] = home;
            }
        }
        (slots, deadlines)
    }

    /// A collective runs until one of its outputs is used, and holds all its operands until then.
    fn deadlines(&mut self, block: &Block) -> Deadlines {
        let mut makers = HashMap::new();
        let mut due = BTreeMap::new();
        for (position, node) in block.nodes.iter().enumerate().filter(|(_, node)| !node.is_view()) {
            for maker in node.inputs.iter().filter_map(|input| makers.get(&self.roots[input.index()])) {
                due.entry(*maker).and_modify(|due| *due = position.min(*due));
            }
            if let Operation::Collective(_) = node.operation {
                makers.extend(node.outputs.iter().map(|&output| (output, position)));
                due.insert(position, block.nodes.len());
            }
        }
        let mut deadlines = Deadlines::new();
        for (collective, due) in due {
            let node = &block.nodes[collective];
            for value in node.inputs.iter().chain(&node.outputs) {
                let last_use = &mut self.last_uses[self.roots[value.index()].index()];
                *last_use = due.max(*last_use);
            }
            deadlines.entry(due).or_default().push(collective);
        }
        deadlines
    }

    fn survey(&mut self, program: &Program, block: &Block) -> Vec<History> {
        let mut histories = vec![History::default(); program.variables.len()];
        for (position, node) in block.nodes.iter().enumerate() {
            if node.is_view() {
                self.roots[node.outputs[0].index()] = self.roots[node.inputs[0].index()];
            }
            for value in node.inputs.iter().chain(&node.outputs) {
                self.last_uses[self.roots[value.index()].index()] = position;
            }
            if let Operation::Store(id) = node.operation {
                self.stores[self.roots[node.inputs[0].index()].index()].get_or_insert((id, position));
            }
            for effect in node.effects() {
                let id = effect.variable();
                histories[id.0].accesses.push(position);
                histories[id.0].writes.extend(matches!(effect, Effect::Write(_)).then_some(position));
            }
        }
        for result in &block.results {
            self.last_uses[self.roots[result.index()].index()] = usize::MAX;
        }
        histories
    }

    fn variable_for(
        &self,
        program: &Program,
        node: &Node,
        output: usize,
        position: usize,
        histories: &[History],
    ) -> Option<VariableId> {
        let value = node.outputs[output].index();
        let last_use = self.last_uses[value];
        match node.operation {
            Operation::Load(id) => histories[id.0].keeps(position, last_use).then_some(id),
            Operation::Compute(_) | Operation::Collective(_) => {
                let (id, store) = self.stores[value]?;
                let history = &histories[id.0];
                let vacant = history.occupied_until <= Some(position)
                    && self.may_overwrite(program, node, output, Home::Variable(id));
                let unseen = next_after(&history.accesses, position) == Some(store);
                (vacant && unseen && history.keeps(store, last_use)).then_some(id)
            }
            _ => None,
        }
    }

    fn slot_to_take_over(
        &self,
        program: &Program,
        node: &Node,
        output: usize,
        position: usize,
        slots: &[Slot],
    ) -> Option<usize> {
        let Operation::Compute(op) = &node.operation else { return None };
        let candidates = node.inputs.iter().enumerate().filter(|&(index, _)| op.in_place(output, index));
        candidates.map(|(_, &input)| self.home(input)).find_map(|home| match home {
            Home::Slot(slot) if slots[slot].last_use == position => {
                let taken = node.outputs[..output].iter().any(|&earlier| self.home(earlier) == home);
                (!taken && self.may_overwrite(program, node, output, home)).then_some(slot)
            }
            _ => None,
        })
    }

    /// Whether every input of `node` that lives in `home` may be overwritten by this output.
    fn may_overwrite(&self, program: &Program, node: &Node, output: usize, home: Home) -> bool {
        let (Operation::Compute(op) | Operation::Collective(op)) = &node.operation else { return false };
        let made = program.ty(node.outputs[output]);
        node.inputs.iter().enumerate().filter(|&(_, &input)| self.home(input) == home).all(|(index, &input)| {
            let used = program.ty(input);
            op.in_place(output, index) && used.dtype.size() == made.dtype.size() && used.bytes() == made.bytes()
        })
    }
}
