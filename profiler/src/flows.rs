//! Finds the arrows of a trace: from a batch to its step, from a send to its receive, and from the last place to
//! begin a collective to the others.
//!
//! Places begin their collectives in one order, so the n-th that a group has in a step is the same one on all members.
//! Nothing has to be counted while the job runs.

use std::collections::BTreeMap;

use crate::chrome::Placed;
use crate::record::Detail;

/// Each arrow, as the positions of its two slices in `slices`, which are in the order of their starts.
pub(crate) fn flows(slices: &[Placed]) -> Vec<[usize; 2]> {
    let mut steps = BTreeMap::new();
    let mut counts = BTreeMap::<_, usize>::new();
    let mut meetings = BTreeMap::<_, Vec<usize>>::new();
    let mut batches = BTreeMap::<_, Vec<usize>>::new();
    for (at, &Placed { rank, place, label, detail, start, end, .. }) in slices.iter().enumerate() {
        match (detail, label.arguments.get("among").and_then(|among| among.as_str())) {
            (Some(Detail::Step(number) | Detail::Unfinished(number)), _) => _ = steps.insert(rank, (number, end)),
            (Some(Detail::Batch(batch)), _) => batches.entry((rank, place, batch)).or_default().push(at),
            (_, Some(among)) => {
                let Some(&(step, _)) = steps.get(&rank).filter(|(_, end)| start < *end) else { continue };
                let count = counts.entry((step, among, rank, place)).and_modify(|count| *count += 1).or_default();
                meetings.entry((step, among, *count)).or_default().push(at);
            }
            _ => {}
        }
    }
    let of_meeting = |members: Vec<usize>| {
        let sender = members.iter().find(|&&at| slices[at].label.name == "send_to");
        let from = *sender.unwrap_or(&members[members.len() - 1]);
        members.into_iter().filter(move |&to| to != from).map(move |to| [from, to])
    };
    let of_batch = |mut ends: Vec<usize>| {
        ends.sort_by_key(|&at| slices[at].end);
        <[usize; 2]>::try_from(ends).ok()
    };
    let all = meetings.into_values().flat_map(of_meeting).chain(batches.into_values().filter_map(of_batch));
    all.filter(|&[from, to]| slices[from].start + 1 < slices[to].end).collect()
}
