//! The turns of a pipeline: one forward and one backward pass in turn.
//!
//! A stage runs as many forward passes as there are stages from it on, and then one of each kind. So it never holds the
//! activations of more micro-batches than that.
//!
//! The stage before it waits only for the gradient of its inputs. Where memory allows, stage `s` therefore puts the
//! gradients of its weights off by `s` micro-batches. They then fill the end of the step, in which it would be idle, and it
//! holds no more micro-batches than the first stage does.

/// What a stage does for one micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Work {
    Forward,
    /// Only the gradients that other stages wait for.
    Inputs,
    /// All gradients that are left.
    Backward,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Turn {
    pub stage: usize,
    pub batch: usize,
    pub work: Work,
}

/// All turns, in the order in which they would start if a backward pass took twice as long as a forward one.
pub(super) fn turns(stages: usize, batches: usize, defers: bool) -> Vec<Turn> {
    let mut timed = Vec::new();
    for stage in 0..stages {
        let backward = |batch: usize| stages + 3 * batch + 2 * (stages - 1 - stage);
        let delay = if defers { stage } else { 0 };
        for batch in 0..batches {
            let turn = |work| Turn { stage, batch, work };
            let forward = if batch < stages - stage { stage + batch } else { 3 * batch + stage };
            timed.push((forward, turn(Work::Forward)));
            if delay > 0 {
                timed.push((backward(batch), turn(Work::Inputs)));
            }
            timed.push((backward((batch + delay).min(batches - 1)), turn(Work::Backward)));
        }
    }
    timed.sort_by_key(|&(start, turn)| (start, turn.work == Work::Backward));
    timed.into_iter().map(|(_, turn)| turn).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The idle time of a stage, if the forward pass and each half of the backward one take 1; and the most micro-batches
    /// that each stage holds. It panics if a turn comes before one that it needs.
    fn simulate(stages: usize, batches: usize, defers: bool) -> (usize, Vec<usize>) {
        let mut clocks = vec![0; stages];
        let mut held = vec![0; stages];
        let mut most = vec![0; stages];
        let mut forward_ends = vec![vec![None; batches]; stages];
        let mut gradient_ends = vec![vec![None; batches]; stages];
        for Turn { stage, batch, work } in turns(stages, batches, defers) {
            let ready: Option<usize> = match work {
                Work::Forward if stage == 0 => Some(0),
                Work::Forward => forward_ends[stage - 1][batch],
                _ if stage + 1 == stages => forward_ends[stage][batch],
                _ => gradient_ends[stage + 1][batch],
            };
            let is_whole = work == Work::Backward && gradient_ends[stage][batch].is_none();
            clocks[stage] = clocks[stage].max(ready.unwrap()) + 1 + usize::from(is_whole);

            let ends = if work == Work::Forward { &mut forward_ends } else { &mut gradient_ends };
            ends[stage][batch].get_or_insert(clocks[stage]);
            held[stage] = held[stage] + usize::from(work == Work::Forward) - usize::from(work == Work::Backward);
            most[stage] = most[stage].max(held[stage]);
        }
        (clocks.iter().max().unwrap() - 3 * batches, most)
    }

    #[test]
    fn a_stage_holds_few_micro_batches_and_deferring_leaves_a_third_of_the_idle_time() {
        for (stages, batches) in (1..7).flat_map(|stages| (1..14).map(move |batches| (stages, batches))) {
            let (idle, held) = simulate(stages, batches, false);
            assert_eq!(idle, 3 * (stages - 1));
            assert!((0..stages).all(|stage| held[stage] <= stages - stage));

            let (idle, held) = simulate(stages, batches, true);
            assert!(idle == stages - 1 || batches < stages, "{idle} for {stages} and {batches}");
            assert!(held.iter().all(|&held| held <= stages));
        }
    }
}
