//! The Chrome trace-event export: one JSON object, with one event on each line.
//!
//! The events of all ranks come in the order of their times, so a file that is cut off still has whole steps.

use std::cmp::Reverse;
use std::io::{self, Write};

use serde_json::json;

use crate::flows::flows;
use crate::peaks::PlacePeaks;
use crate::place_of;
use crate::record::{Detail, Label, Part, Slice};

/// The version written as `otherData.polyreme_trace`.
pub const FORMAT_VERSION: u32 = 1;

/// The phases of an arrow's two events.
const START: &str = r#""ph":"s""#;
const END: &str = r#""ph":"f","bp":"e""#;

/// A slice on rank 0's clock.
pub(crate) struct Placed<'a> {
    pub rank: usize,
    pub place: &'a str,
    track: usize,
    pub start: u64,
    pub end: u64,
    pub label: &'a Label,
    members: &'a str,
    pub detail: Option<&'a Detail>,
}

impl Part {
    /// Clocks drift evenly between two comparisons.
    fn aligned(&self, time: u64) -> u64 {
        let offset = match self.offsets[..] {
            [first, last] if last.at > first.at => {
                let drift = (last.ahead - first.ahead) as f64;
                first.ahead + (drift * (time as f64 - first.at as f64) / (last.at - first.at) as f64) as i64
            }
            _ => self.offsets.first().map_or(0, |first| first.ahead),
        };
        time.saturating_add_signed(offset)
    }
}

/// Writes the parts of the ranks, of which a job has so many, as one trace.
pub fn write_chrome(parts: &[Part], ranks: usize, out: &mut dyn Write) -> io::Result<()> {
    let mut peaks = Vec::new();
    for part in parts {
        for (place, &own) in &part.peaks {
            peaks.push(PlacePeaks { rank: part.rank as u64, place: place.clone(), peaks: own });
        }
    }
    let about = json!({
        "polyreme_trace": FORMAT_VERSION,
        "ranks": ranks,
        "stages": parts.iter().map(|part| part.stages).max(),
        "tensor_parallel": parts.iter().map(|part| part.members).max(),
        "dropped_slices": parts.iter().map(|part| part.dropped[0]).sum::<u64>(),
        "dropped_steps": parts.iter().map(|part| part.dropped[1]).max(),
        "peaks": peaks,
    });
    let members: Vec<Vec<String>> = parts.iter().map(|part| part.labels.iter().map(Label::members).collect()).collect();
    let mut names = Vec::new();
    let mut slices = Vec::new();
    for (part @ &Part { rank, .. }, members) in parts.iter().zip(&members) {
        let process = json!({ "name": format!("rank {rank}"), "host": part.host });
        names.push(json!({ "ph": "M", "name": "process_name", "pid": rank, "args": process }).to_string());
        // Perfetto takes thread 0 for the idle task, and threads of one number for the same.
        for (track, (name, own)) in (names.len() + ranks..).zip(&part.tracks) {
            let thread =
                json!({ "ph": "M", "name": "thread_name", "pid": rank, "tid": track, "args": { "name": name } });
            let place = place_of(name);
            names.push(thread.to_string());
            slices.extend(own.iter().map(|Slice(label, start, end, detail)| Placed {
                rank,
                place,
                track,
                start: part.aligned(*start),
                end: part.aligned(*end),
                label: &part.labels[label.0 as usize],
                members: &members[label.0 as usize],
                detail: detail.as_ref(),
            }));
        }
    }
    write!(out, "{{\"otherData\":{about},\"traceEvents\":[\n{}", names.join(",\n"))?;
    slices.sort_by_key(|slice| (slice.start, Reverse(slice.end)));
    let ends = |(id, [from, to]): (usize, [usize; 2])| {
        [(slices[from].start, START, from), (slices[to].end - 1, END, to)].map(|end| (end, id))
    };
    let mut arrows: Vec<_> = flows(&slices).into_iter().enumerate().flat_map(ends).collect();
    arrows.sort();
    let mut arrows = arrows.into_iter().peekable();
    for slice in slices.iter().map(Some).chain([None]) {
        let is_due = |((time, ..), _): &((u64, _, _), _)| slice.is_none_or(|slice| *time < slice.start);
        while let Some(((time, phase, at), id)) = arrows.next_if(is_due) {
            let Placed { rank, track, detail, .. } = &slices[at];
            let time = Micros(time);
            let name = if detail.is_some() { "batch" } else { "transfer" };
            // Perfetto points an arrow at whichever slice begins later, and a receive begins before its send.
            if phase == END {
                write!(
                    out,
                    ",\n{{\"ph\":\"X\",\"pid\":{rank},\"tid\":{track},\"ts\":{time},\"dur\":0.001,\"cat\":\"flow\",\"name\":\"arrival\"}}"
                )?;
            }
            write!(
                out,
                ",\n{{{phase},\"pid\":{rank},\"tid\":{track},\"ts\":{time},\"cat\":\"flow\",\"name\":\"{name}\",\"id\":{id}}}"
            )?;
        }
        slice.map_or(Ok(()), |slice| write_slice(slice, out))?;
    }
    writeln!(out, "\n]}}")
}

fn write_slice(
    &Placed { rank, track, start, end, members, detail, .. }: &Placed,
    out: &mut dyn Write,
) -> io::Result<()> {
    let (start, length) = (Micros(start), Micros(end - start));
    if let Some(Detail::Value(value)) = detail {
        return write!(out, ",\n{{\"ph\":\"C\",\"pid\":{rank},\"ts\":{start},{members}\"value\":{}}}}}", json!(value));
    }
    write!(out, ",\n{{\"ph\":\"X\",\"pid\":{rank},\"tid\":{track},\"ts\":{start},\"dur\":{length},{members}")?;
    match detail {
        Some(Detail::Step(number)) => write!(out, "\"step\":{number}}}}}"),
        Some(Detail::Unfinished(number)) => write!(out, "\"step\":{number},\"unfinished\":true}}}}"),
        Some(Detail::Fields(fields)) => write!(out, "{fields}}}}}"),
        _ => out.write_all(b"}}"),
    }
}

/// Nanoseconds, shown exactly as microseconds, so that rounding cannot make nested slices overlap.
struct Micros(u64);

impl std::fmt::Display for Micros {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::RangeInclusive;
    use std::time::Instant;

    use serde_json::Value;

    use super::*;
    use crate::{Category, Recorder};

    fn exported(limit: usize, window: RangeInclusive<u64>, name: &str, steps: usize) -> (Value, usize) {
        let recorder = Recorder::new(limit, window);
        let mut bytes = Vec::new();
        let label = recorder.label(Label::new(Category::Kernel, name).with("origin", name));
        let track = recorder.track(name);
        for _ in 0..steps {
            track.begin_step(None);
            (0..3).for_each(|_| track.record(label, Instant::now()));
            track.end_step(true);
        }
        write_chrome(&[recorder.part(limit)], 1, &mut bytes).unwrap();
        (serde_json::from_slice(&bytes).unwrap(), bytes.len())
    }

    fn of<'a>(trace: &'a Value, category: &str) -> Vec<&'a Value> {
        trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["cat"] == category).collect()
    }

    #[test]
    fn names_stay_text() {
        let name = "a \"quoted\"\n</script> 名前\\";
        let events = &exported(9999, 1..=1, name, 1).0["traceEvents"];
        assert_eq!([&events[1]["args"]["name"], &events[3]["name"], &events[3]["args"]["origin"]], [name; 3]);
    }

    #[test]
    fn the_last_whole_steps_fit_the_limit_and_the_rest_are_counted() {
        let (trace, bytes) = exported(1 << 20, 1..=u64::MAX, "add", 100_000);
        let steps = of(&trace, "step");
        let about = &trace["otherData"];
        assert!((1 << 19..1 << 20).contains(&bytes), "{bytes}");
        assert_eq!(
            (&steps[steps.len() - 1]["args"]["step"], of(&trace, "kernel").len()),
            (&100_000.into(), 3 * steps.len())
        );
        assert_eq!(
            [&about["dropped_steps"], &about["dropped_slices"]],
            [100_000 - steps.len(), 4 * (100_000 - steps.len())]
        );
    }

    #[test]
    fn a_window_has_only_its_steps() {
        let (trace, _) = exported(1 << 20, 4..=5, "add", 9);
        assert_eq!(of(&trace, "step").iter().map(|step| &step["args"]["step"]).collect::<Vec<_>>(), [4, 5]);
        assert_eq!(of(&trace, "kernel").len(), 6);
    }

    #[test]
    fn a_drifting_clock_is_brought_onto_that_of_rank_0() {
        let part = Part {
            offsets: vec![crate::ClockOffset { at: 1000, ahead: -500 }, crate::ClockOffset { at: 9000, ahead: 300 }],
            ..Part::default()
        };
        assert_eq!([1000, 5000, 9000].map(|time| part.aligned(time)), [500, 4900, 9300]);
    }
}
