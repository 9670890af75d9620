//! Cuts each forward pass into segments, of which only what crosses from one to another has to be kept.
//!
//! A pass that keeps `A` bytes, and has `c` alive at its narrow points, needs `A c / S + S` in segments of `S` bytes.
//! That is least for `S = sqrt(A c)`. Where weights are gathered, a segment is instead what uses one gather, because the
//! backward pass has only those weights at a time.

use std::ops::Range;

use super::lives::{Lives, gathers_weights};

/// The nodes of one micro-batch's forward pass, or of several that follow one another.
pub(super) struct ForwardPass {
    pub activation_bytes: usize,
    /// Those that are worth computing again, in their order.
    pub segments: Vec<Range<usize>>,
}

pub(super) fn forward_passes(lives: &Lives) -> Vec<ForwardPass> {
    let crossing = crossing_bytes(lives);
    let mut elapsed = vec![0];
    for node in lives.nodes {
        elapsed.push(lives.program.cost(node).saturating_add(elapsed[elapsed.len() - 1]));
    }
    // A segment whose gradient comes at once would be computed twice in a row, which frees nothing.
    let waits_long = |segment: &Range<usize>| {
        let values = segment.clone().flat_map(|at| lives.computed(at));
        let first_use = values.filter_map(|&value| lives.of(value).first_backward_use).min();
        let own = elapsed[segment.end] - elapsed[segment.start];
        first_use.is_some_and(|at| elapsed[at].saturating_sub(elapsed[segment.end]) > own / 2)
    };
    let pass = |nodes: Range<usize>| {
        let activation_bytes = nodes.clone().map(|at| lives.activation_bytes(at)).sum();
        let mut segments = cut(lives, nodes, activation_bytes, &crossing);
        segments.retain(waits_long);
        ForwardPass { activation_bytes, segments }
    };
    stretches(lives).into_iter().map(pass).collect()
}

/// The ranges of nodes between two that compute gradients.
fn stretches(lives: &Lives) -> Vec<Range<usize>> {
    let mut stretches = Vec::new();
    let mut start = 0;
    for (at, node) in lives.nodes.iter().enumerate() {
        let reads_activation = node.inputs.iter().any(|&input| !lives.is_given(input));
        if node.is_backward() && !node.is_view() && reads_activation {
            stretches.extend((start < at).then_some(start..at));
            start = at + 1;
        }
    }
    stretches
}

/// For each node, the bytes that the forward pass has computed up to it and uses after it.
fn crossing_bytes(lives: &Lives) -> Vec<usize> {
    let mut ending = vec![0; lives.nodes.len() + 1];
    let mut alive = 0;
    let after = |at: usize| {
        for &value in lives.computed(at) {
            let bytes = lives.program.bytes(value);
            alive += bytes;
            ending[lives.of(value).last_forward_use.max(at)] += bytes;
        }
        alive -= ending[at];
        alive
    };
    (0..lives.nodes.len()).map(after).collect()
}

fn cut(lives: &Lives, nodes: Range<usize>, activation_bytes: usize, crossing: &[usize]) -> Vec<Range<usize>> {
    let gathers = Vec::from_iter(nodes.clone().filter(|&at| gathers_weights(&lives.nodes[at])));
    if !gathers.is_empty() {
        let bounds = [&[nodes.start], &gathers[..], &[nodes.end]].concat();
        return bounds.windows(2).map(|pair| pair[0]..pair[1]).collect();
    }

    let mut widths = crossing[nodes.clone()].to_vec();
    widths.retain(|&width| width > 0);
    widths.sort_unstable();
    let narrow = widths.get(widths.len() / 4).copied().unwrap_or(0);
    let best = (activation_bytes as f64 * narrow as f64).sqrt() as usize;
    let mut segments = Vec::new();
    let mut start = nodes.start;
    while start < nodes.end {
        let mut bytes = 0;
        let mut narrowest: Option<usize> = None;
        for at in start..nodes.end {
            bytes += lives.activation_bytes(at);
            if narrowest.is_some() && 2 * bytes > 3 * best {
                break;
            }
            if 2 * bytes > best && narrowest.is_none_or(|other| crossing[at] < crossing[other]) {
                narrowest = Some(at);
            }
        }
        let end = narrowest.map_or(nodes.end, |last| last + 1);
        segments.push(start..end);
        start = end;
    }
    segments
}
