use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use polyreme_core::DType;
use polyreme_core::ops::Reduction;

use super::*;
use crate::collective::Group;

/// One member's buffers of `i32`, and how far it has come.
struct Member {
    schedule: Schedule,
    buffers: Vec<Vec<i32>>,
    round: usize,
    has_sent: bool,
}

impl Member {
    fn at(&mut self, span: Span) -> &mut [i32] {
        &mut self.buffers[span.buffer][span.offset / 4..][..span.bytes / 4]
    }

    fn make(&mut self, moves: &[Move]) {
        for &step in moves {
            let (Move::Copy(from, to) | Move::Add(from, to)) = step;
            let terms = self.at(from).to_vec();
            for (total, term) in self.at(to).iter_mut().zip(terms) {
                *total = if matches!(step, Move::Add(..)) { *total + term } else { term };
            }
        }
    }
}

/// Runs the members' rounds in turns, with a queue for each pair.
fn run(members: &mut [Member]) {
    let mut queues = HashMap::<(usize, usize), VecDeque<Vec<i32>>>::new();
    for _ in 0..100 {
        for (own, member) in members.iter_mut().enumerate() {
            let Some(round) = member.schedule.rounds.get(member.round) else { continue };
            let [before, after] = [round.before.clone(), round.after.clone()];
            let [sends, receives] = [round.sends.clone(), round.receives.clone()];
            if !std::mem::replace(&mut member.has_sent, true) {
                member.make(&before);
                for (peer, span) in sends {
                    queues.entry((own, peer)).or_default().push_back(member.at(span).to_vec());
                }
            }
            let due = |peer| receives.iter().filter(|(other, _)| *other == peer).count();
            if receives.iter().all(|&(peer, _)| queues.get(&(peer, own)).map_or(0, VecDeque::len) >= due(peer)) {
                for &(peer, span) in &receives {
                    member.at(span).copy_from_slice(&queues.get_mut(&(peer, own)).unwrap().pop_front().unwrap());
                }
                member.make(&after);
                member.round += 1;
                member.has_sent = false;
            }
        }
    }
}

#[test]
fn a_bucket_is_summed_in_a_logarithmic_number_of_sends() {
    const LEN: usize = 200_003;
    for count in [2, 3, 4, 5, 7, 12, 16, 24, 31, 32] {
        let tree = Arc::new(Tree::local_first(&Vec::from_iter((0..count).map(|rank| [rank / 4, rank]))));
        let ty = Type::fixed(DType::I32, &[LEN]);
        let member = |own: usize| {
            let group = Arc::new(Group { places: (0..count).collect(), own, tree: tree.clone(), circle: None });
            let sum = Kind::AllReduce(Sum { reduction: Reduction::Sum, tree: None });
            let schedule = Schedule::new(&Collective::new(sum, "", &group, vec![ty.clone()]), &[&ty], &[&ty], true);
            let terms = Vec::from_iter((0..LEN as i32).map(|at| at * (own as i32 + 1)));
            Member {
                buffers: vec![terms, vec![0; LEN], vec![0; schedule.scratch / 4]],
                schedule,
                round: 0,
                has_sent: false,
            }
        };
        let mut members = Vec::from_iter((0..count).map(member));
        run(&mut members);

        let expected = Vec::from_iter((0..LEN).map(|at| (at * count * (count + 1) / 2) as i32));
        let height = tree.root.height;
        for member in &members {
            assert!(member.buffers[1] == expected, "among {count}");
            let rounds = &member.schedule.rounds;
            let sends: usize = rounds.iter().map(|round| round.sends.len()).sum();
            if count.is_power_of_two() {
                assert_eq!(sends, 2 * height, "among {count}");
                assert!(rounds.iter().all(|round| round.before.is_empty()), "nothing is copied together");
            }
            assert!(sends <= 4 * height, "{sends} among {count}");
        }
    }
}
