//! Joins the messages of a round, and cuts the long ones. Both ends of a message come to the same result, because only
//! what both know decides: the slices and their sizes.

use std::collections::BTreeMap;

use super::{Draft, Message, Move, Round, Schedule, Span};

/// Messages below this size are copied together into one.
const SMALL_MESSAGE: usize = 8 << 10;
/// Longer messages are cut, so that counts fit an int, and so that a slow link shows progress.
const LONG_MESSAGE: usize = 8 << 20;

struct Packer {
    joins: bool,
    /// The number of the scratch memory among the buffers. Those of the rounds' totals follow.
    buffer: usize,
    scratch: usize,
    /// Where each round's totals lie in the scratch memory.
    totals: BTreeMap<usize, Span>,
}

/// Messages, and each span that has been copied together with others, beside its place among those.
#[derive(Default)]
struct Packed {
    messages: Vec<(usize, Span)>,
    staged: Vec<(Span, Span)>,
}

pub(super) fn pack(drafts: BTreeMap<usize, Draft>, buffer: usize, joins: bool) -> Schedule {
    let mut packer = Packer { joins, buffer, scratch: 0, totals: BTreeMap::new() };
    let mut rounds = Vec::new();
    for (number, draft) in drafts {
        let totals = packer.allocate(draft.totals);
        packer.totals.insert(buffer + 1 + number, totals);
        rounds.push(packer.round(draft));
    }
    Schedule { rounds, scratch: packer.scratch }
}

impl Packer {
    fn allocate(&mut self, bytes: usize) -> Span {
        let offset = self.scratch;
        self.scratch += bytes.next_multiple_of(64);
        Span { buffer: self.buffer, offset, bytes }
    }

    fn locate(&self, span: Span) -> Span {
        self.totals.get(&span.buffer).map_or(span, |totals| totals.part(span.offset..span.offset + span.bytes))
    }

    fn round(&mut self, Draft { sends, receives, after, .. }: Draft) -> Round {
        let sends = self.join(sends);
        let receives = self.join(receives);
        let unpacking = receives.staged.into_iter().map(|(own, staged)| Move::Copy(staged, own));
        let located = after.into_iter().map(|step| match step {
            Move::Copy(from, to) => Move::Copy(self.locate(from), self.locate(to)),
            Move::Add(from, to) => Move::Add(self.locate(from), self.locate(to)),
        });
        Round {
            before: sends.staged.into_iter().map(|(own, staged)| Move::Copy(own, staged)).collect(),
            sends: sends.messages,
            receives: receives.messages,
            calls: Vec::new(),
            after: unpacking.chain(located).collect(),
        }
    }

    fn join(&mut self, mut messages: Vec<Message>) -> Packed {
        let joins = self.joins;
        let are_neighbours = |first: &Message, second: &Message| {
            joins && first.slice.tensor == second.slice.tensor && first.slice.bytes.end == second.slice.bytes.start
        };
        messages.sort_by_key(|message| message.peer);

        let mut packed = Packed::default();
        for to_one in messages.chunk_by(|first, second| first.peer == second.peer) {
            let peer = to_one[0].peer;
            let mut small = Vec::new();
            for run in to_one.chunk_by(are_neighbours) {
                let spans = Vec::from_iter(run.iter().map(|message| self.locate(message.span)));
                if joins && spans.iter().map(|span| span.bytes).sum::<usize>() < SMALL_MESSAGE {
                    small.extend(spans);
                } else {
                    self.as_one(peer, &spans, &mut packed);
                }
            }
            if !small.is_empty() {
                self.as_one(peer, &small, &mut packed);
            }
        }
        packed
    }

    /// Spans that do not follow one another in memory go through the scratch memory.
    fn as_one(&mut self, peer: usize, spans: &[Span], packed: &mut Packed) {
        let bytes = spans.iter().map(|span| span.bytes).sum();
        let follow =
            |pair: &[Span]| pair[0].buffer == pair[1].buffer && pair[0].offset + pair[0].bytes == pair[1].offset;
        let mut joined = Span { bytes, ..spans[0] };
        if !spans.windows(2).all(follow) {
            joined = self.allocate(bytes);
            let mut start = 0;
            for &span in spans {
                packed.staged.push((span, joined.part(start..start + span.bytes)));
                start += span.bytes;
            }
        }
        for start in (0..bytes).step_by(LONG_MESSAGE) {
            packed.messages.push((peer, joined.part(start..bytes.min(start + LONG_MESSAGE))));
        }
    }
}
