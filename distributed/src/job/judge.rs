//! Decides from what the ranks have said of themselves whether the job is stuck, and who is to blame.

use std::collections::BTreeMap;
use std::time::Duration;

use super::watch::Status;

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
        if (status.excused && !status.left)
            || (status.progress, status.step, status.left) != (self.status.progress, self.status.step, self.status.left)
        {
            self.unmoved = Duration::ZERO;
        }
        (self.status, self.unheard) = (status, Duration::ZERO);
    }
}

/// Names ranks as "rank 2" or "ranks 0, 1 and 3", and no more than fit a line.
pub(crate) fn list(ranks: &[usize]) -> String {
    let mut names: Vec<String> = ranks.iter().take(8).map(usize::to_string).collect();
    names.extend((ranks.len() > 8).then(|| format!("{} more", ranks.len() - 8)));
    match names.split_last() {
        Some((last, others @ [_, ..])) => format!("ranks {} and {last}", others.join(", ")),
        _ => format!("rank {}", names.concat()),
    }
}

fn at_step(step: u64) -> String {
    if step == 0 { "before step 1".to_owned() } else { format!("step {step}") }
}

/// Why the job cannot go on, if it cannot. Only the ranks in `records` are looked at.
pub(super) fn judge(records: &BTreeMap<usize, Record>, timeout: Duration) -> Option<String> {
    let ranks = |such: &dyn Fn(&Record) -> bool| -> Vec<usize> {
        records.iter().filter(|(_, record)| such(record)).map(|(&rank, _)| rank).collect()
    };
    let (silent, waiting) = (
        ranks(&|record| !record.status.left && record.unheard > timeout),
        ranks(&|record| record.status.waiting.is_some()),
    );
    let still = !waiting.is_empty() && records.values().all(|record| record.unmoved > timeout);
    let (left, silence) =
        (ranks(&|record| record.status.left), format!("has been silent for {} s", timeout.as_secs_f64()));
    let missed = |rank: &usize| {
        let waits = |waiter: &Record| {
            waiter.unmoved > IN_TRANSIT
                && waiter.status.waiting.as_ref().is_some_and(|(_, peer)| peer.is_none_or(|peer| peer == *rank))
        };
        records[rank].unmoved > IN_TRANSIT && records.values().any(waits)
    };
    // Rank 0 often has long work of its own at the end, so only the others are held to the timeout then.
    let has_ended = records.get(&0).is_some_and(|first| first.status.left)
        && records.values().all(|record| record.unmoved > timeout);
    let lingering = ranks(&|record| has_ended && !record.status.left);

    let (culprits, charge, advice) = if !silent.is_empty() {
        (silent, silence, "its process is stopped or gone, or its link is down")
    } else if left.iter().any(missed) {
        (
            left,
            "has ended, but the others still need it".to_owned(),
            "all ranks must make the same calls; look above for its own error",
        )
    } else if still {
        (
            ranks(&|record| record.status.waiting.is_none()),
            silence,
            "its process lives, so is its data source stuck? If it is only slow, raise the timeout",
        )
    } else if !lingering.is_empty() {
        (
            lingering,
            format!("has not ended {} s after rank 0", timeout.as_secs_f64()),
            "its process lives; if it is only slow, raise the timeout, or wrap its last work in Job::excused",
        )
    } else {
        return None;
    };
    let mut lines = match culprits.split_first() {
        None => vec![
            format!("all ranks have waited for one another for {} s", timeout.as_secs_f64()),
            "they must run the same programs, in the same order".to_owned(),
        ],
        Some((first, others)) => {
            let Status { host, step, last, .. } = &records[first].status;
            let last = last.as_ref().map_or(String::new(), |last| format!(", in or after {last}"));
            let others = (!others.is_empty()).then(|| format!("the same goes for {}", list(others)));
            [
                format!("rank {first} ({host}) {charge}"),
                format!("last seen: {}{last}", at_step(*step)),
                advice.to_owned(),
            ]
            .into_iter()
            .chain(others)
            .collect()
        }
    };
    let mut waits = BTreeMap::<_, Vec<usize>>::new();
    for rank in waiting.into_iter().filter(|rank| !culprits.contains(rank)) {
        let Status { step, waiting, .. } = &records[&rank].status;
        waits.entry((*step, waiting.as_ref().map_or("", |(what, _)| what))).or_default().push(rank);
    }
    let wait = |((step, what), ranks): ((u64, &str), Vec<usize>)| {
        format!("{} wait{} in {what}, {}", list(&ranks), if ranks.len() == 1 { "s" } else { "" }, at_step(step))
    };
    lines.extend(waits.into_iter().take(8).map(wait));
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
            waiting: Some(("all_reduce of bucket 4".to_owned(), Some(2))),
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
