//! Decides from what the ranks have said of themselves whether the job is stuck, and who is to blame.

use std::collections::BTreeMap;
use std::time::Duration;

use super::watch::{Status, Wait};

/// How long a message from a rank that has ended may still be under way.
const IN_TRANSIT: Duration = Duration::from_secs(3);

/// What is known of one rank.
#[derive(Clone, Default)]
pub(super) struct Record {
    pub status: Status,
    /// The time since it was last heard, and since it last got anywhere.
    pub unheard: Duration,
    pub unmoved: Duration,
}

impl Record {
    pub fn hear(&mut self, status: Status) {
        let is_excused = status.excused && !status.left;
        let has_moved = status.progress != self.status.progress
            || status.step != self.status.step
            || status.left != self.status.left;
        if is_excused || has_moved {
            self.unmoved = Duration::ZERO;
        }
        self.status = status;
        self.unheard = Duration::ZERO;
    }
}

/// Names ranks as "rank 2" or "ranks 0, 1 and 3", and no more than fit a line.
pub(crate) fn list(ranks: &[usize]) -> String {
    let mut names: Vec<String> = ranks.iter().take(8).map(usize::to_string).collect();
    if ranks.len() > 8 {
        names.push(format!("{} more", ranks.len() - 8));
    }
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("ranks {} and {last}", others.join(", ")),
        _ => format!("rank {}", names.concat()),
    }
}

fn at_step(step: u64) -> String {
    if step == 0 { "before step 1".to_owned() } else { format!("step {step}") }
}

type Records = BTreeMap<usize, Record>;

fn ranks_where(records: &Records, holds: impl Fn(&Record) -> bool) -> Vec<usize> {
    records.iter().filter(|(_, record)| holds(record)).map(|(&rank, _)| rank).collect()
}

struct Blame {
    /// None if all ranks wait for one another.
    culprits: Vec<usize>,
    charge: String,
    advice: &'static str,
}

/// Whether a rank has long been waited for, and anything that it has sent must have come.
fn is_missed(records: &Records, rank: usize) -> bool {
    let waits = |waiter: &Record| {
        let is_for_rank = |wait: &Wait| wait.peer.is_none_or(|peer| peer == rank);
        waiter.unmoved > IN_TRANSIT && waiter.status.waiting.as_ref().is_some_and(is_for_rank)
    };
    records[&rank].unmoved > IN_TRANSIT && records.values().any(waits)
}

fn blame(records: &Records, timeout: Duration) -> Option<Blame> {
    let seconds = timeout.as_secs_f64();
    let silent = ranks_where(records, |record| !record.status.left && record.unheard > timeout);
    if !silent.is_empty() {
        return Some(Blame {
            culprits: silent,
            charge: format!("has been silent for {seconds} s"),
            advice: "its process is stopped or gone, or its link is down",
        });
    }

    let left = ranks_where(records, |record| record.status.left);
    if left.iter().any(|&rank| is_missed(records, rank)) {
        return Some(Blame {
            culprits: left,
            charge: "has ended, but the others still need it".to_owned(),
            advice: "all ranks must make the same calls; look above for its own error",
        });
    }

    if records.values().any(|record| record.unmoved <= timeout) {
        return None;
    }
    if records.values().any(|record| record.status.waiting.is_some()) {
        return Some(Blame {
            culprits: ranks_where(records, |record| record.status.waiting.is_none()),
            charge: format!("has been silent for {seconds} s"),
            advice: "its process lives, so is its data source stuck? If it is only slow, raise the timeout",
        });
    }

    // Rank 0 often has long work of its own at the end, so only the others are held to the timeout then.
    let lingering = ranks_where(records, |record| !record.status.left);
    (left.contains(&0) && !lingering.is_empty()).then(|| Blame {
        culprits: lingering,
        charge: format!("has not ended {seconds} s after rank 0"),
        advice: "its process lives; if it is only slow, raise the timeout, or wrap its last work in Job::excused",
    })
}

/// Why the job cannot go on, if it cannot. Only the ranks in `records` are looked at.
pub(super) fn judge(records: &Records, timeout: Duration) -> Option<String> {
    let Blame { culprits, charge, advice } = blame(records, timeout)?;
    let mut lines = Vec::new();
    if let Some((first, others)) = culprits.split_first() {
        let Status { host, step, last, .. } = &records[first].status;
        let last = last.as_ref().map_or(String::new(), |last| format!(", in or after {last}"));
        lines.push(format!("rank {first} ({host}) {charge}"));
        lines.push(format!("last seen: {}{last}", at_step(*step)));
        lines.push(advice.to_owned());
        if !others.is_empty() {
            lines.push(format!("the same goes for {}", list(others)));
        }
    } else {
        lines.push(format!("all ranks have waited for one another for {} s", timeout.as_secs_f64()));
        lines.push("they must run the same programs, in the same order".to_owned());
    }

    let mut waits = BTreeMap::<_, Vec<usize>>::new();
    for (&rank, record) in records.iter().filter(|(rank, _)| !culprits.contains(rank)) {
        if let Some(wait) = &record.status.waiting {
            waits.entry((record.status.step, &wait.collective)).or_default().push(rank);
        }
    }
    for ((step, collective), ranks) in waits.into_iter().take(8) {
        let verb = if ranks.len() == 1 { "waits" } else { "wait" };
        lines.push(format!("{} {verb} in {collective}, {}", list(&ranks), at_step(step)));
    }
    Some(lines.join("\n  "))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Four ranks that have not moved for a minute. All wait for rank 2, but as `change` has it.
    fn verdict(change: impl Fn(&mut Record)) -> Option<String> {
        let status = Status {
            host: "b".to_owned(),
            step: 7,
            waiting: Some(Wait { collective: "all_reduce of bucket 4".into(), peer: Some(2) }),
            ..Status::default()
        };
        let mut records: BTreeMap<usize, Record> = (0..4)
            .map(|rank| {
                (rank, Record { status: status.clone(), unheard: Duration::ZERO, unmoved: Duration::from_secs(61) })
            })
            .collect();
        records.entry(2).and_modify(change);
        judge(&records, Duration::from_secs(60))
    }

    #[test]
    fn the_rank_that_others_wait_for_is_named_unless_it_has_an_excuse() {
        let stuck = verdict(|record| record.status.waiting = None).unwrap();
        assert!(stuck.starts_with("rank 2 (b) has been silent for 60 s\n  last seen: step 7"), "{stuck}");
        assert!(stuck.ends_with("ranks 0, 1 and 3 wait in all_reduce of bucket 4, step 7"), "{stuck}");
        assert!(verdict(|record| record.unheard = record.unmoved).unwrap().contains("link is down"));
        assert!(
            verdict(|record| record.status = Status { left: true, ..Status::default() }).unwrap().contains("has ended")
        );
        assert!(verdict(|_| {}).unwrap().starts_with("all ranks have waited"));
        assert_eq!(verdict(|record| record.hear(Status { excused: true, ..Status::default() })), None);
    }
}
