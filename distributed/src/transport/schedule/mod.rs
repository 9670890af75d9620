//! Works out one member's messages, copies and additions in a collective.
//!
//! A slice of a sum climbs the tree, each half's total going to whoever acts for the slice's owner. That is recursive
//! halving for any tree: the least traffic, in as many rounds as the tree is high. A gather takes the same way down.
//! A small all-reduce has both halves swap their totals instead, which needs half the rounds.

mod native;
mod pack;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use native::Call;
use polyreme_core::ir::Type;

use crate::collective::{Collective, Cuts, Kind, Sum};
use crate::tree::{Branch, Tree};

/// Up to this size, an all-reduce costs latency and not bandwidth.
const SMALL_SUM: usize = 64 << 10;

/// Bytes of an input, an output or the scratch memory, which are numbered in that order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub buffer: usize,
    pub offset: usize,
    pub bytes: usize,
}

impl Span {
    pub fn part(self, bytes: Range<usize>) -> Self {
        Self { offset: self.offset + bytes.start, bytes: bytes.len(), ..self }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Move {
    Copy(Span, Span),
    /// Combines the first into the second.
    Add(Span, Span),
}

/// Its messages, each with the member at the other end, begin after the first moves and end before the last.
#[derive(Debug, Default)]
pub(super) struct Round {
    pub before: Vec<Move>,
    pub sends: Vec<(usize, Span)>,
    pub receives: Vec<(usize, Span)>,
    /// MPI's own collectives, each with what it reads and what it writes.
    pub calls: Vec<(Call, [Span; 2])>,
    pub after: Vec<Move>,
}

pub(super) struct Schedule {
    pub rounds: Vec<Round>,
    pub scratch: usize,
}

/// Some bytes of one of a collective's tensors.
#[derive(Clone)]
struct Slice {
    tensor: usize,
    bytes: Range<usize>,
}

/// Both of its ends know which slice it has. Only this one knows where that lies.
struct Message {
    peer: usize,
    slice: Slice,
    span: Span,
}

/// A round whose messages have not been packed. Its totals lie end to end, in a buffer of its own until then.
#[derive(Default)]
struct Draft {
    sends: Vec<Message>,
    receives: Vec<Message>,
    after: Vec<Move>,
    totals: usize,
}

/// Where a slice lies while it is passed down the tree.
#[derive(Clone, Copy)]
struct Passed {
    this_round: Span,
    later_rounds: Span,
}

impl Passed {
    fn at(span: Span) -> Self {
        Self { this_round: span, later_rounds: span }
    }
}

/// The other term of an addition.
enum Term {
    Here(Span),
    From(usize),
}

struct Scheduler<'a> {
    own: usize,
    inputs: &'a [&'a Type],
    outputs: &'a [&'a Type],
    drafts: BTreeMap<usize, Draft>,
}

impl Schedule {
    pub fn sent(&self) -> usize {
        self.rounds.iter().flat_map(|round| &round.sends).map(|(_, span)| span.bytes).sum()
    }

    /// With `packing`, messages to one member are joined where that pays.
    pub fn new(collective: &Collective, inputs: &[&Type], outputs: &[&Type], packing: bool) -> Self {
        let Collective { kind, group, .. } = collective;
        let mut scheduler = Scheduler { own: group.own, inputs, outputs, drafts: BTreeMap::new() };
        let order = |sum: &Sum| sum.tree.clone().unwrap_or_else(|| group.tree.clone());
        let tree = &*group.tree;
        match kind {
            Kind::AllReduce(sum) if outputs.iter().map(|ty| ty.bytes()).sum::<usize>() <= SMALL_SUM => {
                scheduler.swap_all(&order(sum));
            }
            Kind::AllReduce(sum) => {
                let members = group.places.len();
                let even = |ty: &&Type| group.deal((0..=members).map(|member| member * ty.elements() / members));
                let cuts: Cuts = outputs.iter().map(even).collect();
                let order = order(sum);
                scheduler.scatter(&order, &cuts, true);
                scheduler.gather(tree, &cuts, order.root.height + 1, false);
            }
            Kind::ReduceScatter(sum, cuts) => scheduler.scatter(&order(sum), cuts, false),
            Kind::AllGather(cuts) => scheduler.gather(tree, cuts, 0, true),
            Kind::Broadcast(from) => {
                let route = Route { tree, own: tree.parts_of(group.own) };
                for tensor in 0..inputs.len() + outputs.len() {
                    let Message { slice, span, .. } = scheduler.whole(*from, tensor);
                    let part = tree.parts_of(*from).start;
                    scheduler.descend(&route, &tree.root, part, &slice, Passed::at(span), tree.root.height);
                }
            }
            Kind::Send(to) => {
                let sends = (0..inputs.len()).map(|tensor| scheduler.whole(*to, tensor)).collect();
                scheduler.draft(0).sends = sends;
            }
            Kind::Receive(from) => {
                let receives =
                    (inputs.len()..inputs.len() + outputs.len()).map(|buffer| scheduler.whole(*from, buffer));
                let receives = Vec::from_iter(receives);
                scheduler.draft(0).receives = receives;
            }
        }
        pack::pack(scheduler.drafts, inputs.len() + outputs.len(), packing)
    }
}

/// A tree, and the parts of it that this member holds.
struct Route<'a> {
    tree: &'a Tree,
    own: Range<usize>,
}

impl Route<'_> {
    fn passes(&self, branch: &Branch) -> bool {
        self.own.start < branch.parts.end && branch.parts.start < self.own.end
    }
}

impl Scheduler<'_> {
    fn draft(&mut self, round: usize) -> &mut Draft {
        self.drafts.entry(round).or_default()
    }

    fn buffer(&self, buffer: usize) -> Span {
        let ty = self.inputs.get(buffer).unwrap_or_else(|| &self.outputs[buffer - self.inputs.len()]);
        Span { buffer, offset: 0, bytes: ty.bytes() }
    }

    fn output(&self, tensor: usize) -> Span {
        self.buffer(self.inputs.len() + tensor)
    }

    fn whole(&self, peer: usize, buffer: usize) -> Message {
        let span = self.buffer(buffer);
        Message { peer, slice: Slice { tensor: buffer, bytes: 0..span.bytes }, span }
    }

    /// This member's term of a sum, for a part that it holds.
    fn term(&self, route: &Route, part: usize, slice: &Slice) -> Span {
        self.buffer((part - route.own.start) * self.outputs.len() + slice.tensor).part(slice.bytes.clone())
    }

    /// Each slice with its owner, in the order in which they lie.
    fn slices(&self, cuts: &Cuts) -> Vec<(usize, Slice)> {
        let mut slices = Vec::new();
        for (tensor, cuts) in cuts.iter().enumerate() {
            let size = self.outputs[tensor].dtype.size();
            for (owner, elements) in cuts.iter().enumerate().filter(|(_, elements)| !elements.is_empty()) {
                slices.push((owner, Slice { tensor, bytes: elements.start * size..elements.end * size }));
            }
        }
        slices.sort_by_key(|(_, slice)| (slice.tensor, slice.bytes.start));
        slices
    }

    /// With `in_place`, the outputs are whole tensors.
    fn scatter(&mut self, tree: &Tree, cuts: &Cuts, in_place: bool) {
        let route = Route { tree, own: tree.parts_of(self.own) };
        let parts: BTreeMap<usize, usize> = tree.holders.iter().copied().zip(0..).collect();
        for (owner, slice) in self.slices(cuts) {
            let within = if in_place { slice.bytes.clone() } else { 0..slice.bytes.len() };
            let result = (owner == self.own).then(|| self.output(slice.tensor).part(within));
            let total = self.climb(&route, &tree.root, parts[&owner], &slice, result);
            if let (Some(total), Some(result), None) = (total, result, &tree.root.halves) {
                self.draft(0).after.push(Move::Copy(total, result));
            }
        }
    }

    /// Brings a branch's total of a slice to the holder of `part`. Gives where that lies, if this is the holder.
    fn climb(
        &mut self,
        route: &Route,
        branch: &Branch,
        part: usize,
        slice: &Slice,
        into: Option<Span>,
    ) -> Option<Span> {
        if !route.passes(branch) {
            return None;
        }
        let Some(halves) = &branch.halves else { return Some(self.term(route, part, slice)) };
        let near = usize::from(halves[1].parts.contains(&part));
        let deputy = branch.deputy(part);
        let kept = self.climb(route, &halves[near], part, slice, None);
        let given = self.climb(route, &halves[1 - near], deputy, slice, None);

        let Some(kept) = kept else {
            let message = Message { peer: route.tree.holders[part], slice: slice.clone(), span: given? };
            self.draft(branch.height).sends.push(message);
            return None;
        };
        let given = given.map_or(Term::From(route.tree.holders[deputy]), Term::Here);
        Some(self.add(branch.height, slice, kept, given, into))
    }

    fn add(&mut self, round: usize, slice: &Slice, kept: Span, given: Term, into: Option<Span>) -> Span {
        let buffer = self.inputs.len() + self.outputs.len() + 1 + round;
        let draft = self.draft(round);
        let total = into.unwrap_or(Span { buffer, offset: draft.totals, bytes: kept.bytes });
        if into.is_none() {
            draft.totals += kept.bytes;
        }
        match given {
            Term::Here(given) => draft.after.push(Move::Copy(given, total)),
            Term::From(peer) => draft.receives.push(Message { peer, slice: slice.clone(), span: total }),
        }
        draft.after.push(Move::Add(kept, total));
        total
    }

    fn swap_all(&mut self, tree: &Tree) {
        let route = Route { tree, own: tree.parts_of(self.own) };
        for tensor in 0..self.outputs.len() {
            let output = self.output(tensor);
            let total = self.swap(&route, &tree.root, &Slice { tensor, bytes: 0..output.bytes });
            self.draft(tree.root.height).after.push(Move::Copy(total, output));
        }
    }

    /// Brings the total of a branch, in which this member has a part, to all that have one.
    fn swap(&mut self, route: &Route, branch: &Branch, slice: &Slice) -> Span {
        let Some(halves) = &branch.halves else { return self.term(route, branch.parts.start, slice) };
        let totals = halves.each_ref().map(|half| route.passes(half).then(|| self.swap(route, half, slice)));
        let giver = self.send_totals(route, branch, slice, totals);

        let (kept, given) = match totals {
            [Some(first), Some(second)] => (first, Term::Here(second)),
            [Some(only), None] | [None, Some(only)] => (only, Term::From(giver)),
            [None, None] => unreachable!("it has a part in one half"),
        };
        self.add(branch.height, slice, kept, given, None)
    }

    /// Sends this member's totals of a branch's halves to those whose deputy it is. Gives who sends it the one that it lacks.
    fn send_totals(&mut self, route: &Route, branch: &Branch, slice: &Slice, totals: [Option<Span>; 2]) -> usize {
        let halves = branch.halves.as_ref().expect("it has totals of them");
        let holders = &route.tree.holders;
        let mut giver = self.own;
        for (half, other) in [(0, 1), (1, 0)] {
            let parts = &halves[half].parts;
            let is_first_of_its_holder = |&part: &usize| part == parts.start || holders[part - 1] != holders[part];
            for part in parts.clone().filter(is_first_of_its_holder) {
                let taker = holders[part];
                let deputy = holders[branch.deputy(part)];
                let has_both = || holders[halves[other].parts.clone()].contains(&taker);
                if taker == self.own && totals[other].is_none() {
                    giver = deputy;
                } else if deputy == self.own && !has_both() {
                    let message = totals[other].map(|span| Message { peer: taker, slice: slice.clone(), span });
                    self.draft(branch.height).sends.extend(message);
                }
            }
        }
        giver
    }

    /// This member's own slices are its inputs if they are `given`, and else in the outputs already.
    fn gather(&mut self, tree: &Tree, cuts: &Cuts, first_round: usize, given: bool) {
        let route = Route { tree, own: tree.parts_of(self.own) };
        let parts: BTreeMap<usize, usize> = tree.holders.iter().copied().zip(0..).collect();
        for (owner, slice) in self.slices(cuts) {
            let output = self.output(slice.tensor);
            let mut passed = Passed::at(output.part(slice.bytes.clone()));
            if given && owner == self.own {
                passed.this_round = self.buffer(slice.tensor);
                if output.bytes == 0 {
                    passed.later_rounds = passed.this_round;
                } else {
                    self.draft(first_round).after.push(Move::Copy(passed.this_round, passed.later_rounds));
                }
            }
            self.descend(&route, &tree.root, parts[&owner], &slice, passed, first_round + tree.root.height);
        }
    }

    /// Passes what the holder of `part` has to all others in a branch.
    fn descend(
        &mut self,
        route: &Route,
        branch: &Branch,
        part: usize,
        slice: &Slice,
        passed: Passed,
        last_round: usize,
    ) {
        let Some(halves) = branch.halves.as_ref().filter(|_| route.passes(branch)) else { return };
        let deputy = branch.deputy(part);
        let [giver, taker] = [part, deputy].map(|part| route.tree.holders[part]);
        let message = |peer| Message { peer, slice: slice.clone(), span: passed.this_round };
        if giver == self.own {
            self.draft(last_round - branch.height).sends.push(message(taker));
        } else if taker == self.own {
            self.draft(last_round - branch.height).receives.push(message(giver));
        }

        for half in halves.iter() {
            let holder = if half.parts.contains(&part) { part } else { deputy };
            self.descend(route, half, holder, slice, Passed::at(passed.later_rounds), last_round);
        }
    }
}
