//! Decides what holds a job up, and what to try.
//!
//! Every place's step is as long as the slowest one's, so a wait is charged to its cause: what the busiest replica
//! takes beyond the others is that replica's fault, and only what it waits itself is the link's.

use serde::Serialize;

use super::kernels::Kernel;
use super::traffic::Traffic;
use super::{Breakdown, Row};

/// A loss below this share of the step is no bottleneck.
const NOTABLE: f64 = 0.2;

/// What a step spends its time on, or waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Bottleneck {
    /// The kernels, as it should be.
    Compute,
    /// The data.
    Reader,
    /// The link between places.
    Comm,
    /// Stages that wait for one another.
    Pipeline,
    /// One rank that is slower than its peers.
    Straggler,
}

#[derive(Serialize)]
pub(super) struct Verdict {
    pub bottleneck: Bottleneck,
    pub straggler: Option<u64>,
    pub finding: String,
    pub advice: String,
}

/// The place that is busiest beside the middle one of its stage, by how much, and how much of that is its reader.
fn slowest(rows: &[Row], stages: usize) -> Option<(&Row, f64, f64)> {
    let of_stage = |stage: usize| {
        let mut peers: Vec<&Row> = rows.iter().skip(stage).step_by(stages).collect();
        peers.sort_by(|a, b| a.breakdown.busy().total_cmp(&b.breakdown.busy()));
        let slow = peers.pop()?;
        let usual = peers.get(peers.len().saturating_sub(1) / 2)?.breakdown;
        Some((slow, slow.breakdown.busy() - usual.busy(), slow.breakdown.reader_ms - usual.reader_ms))
    };
    (0..stages.min(rows.len())).filter_map(of_stage).max_by(|a, b| a.1.total_cmp(&b.1))
}

pub(super) fn judge(
    rows: &[Row],
    stages: usize,
    step: f64,
    mean: Breakdown,
    kernels: &[Kernel],
    collectives: &[Traffic],
) -> Verdict {
    let percent = |time: f64| format!("{:.0}%", 100.0 * time / step);
    let extreme = |part: fn(Breakdown) -> f64, pick: fn(f64, f64) -> f64| {
        rows.iter().map(|row| part(row.breakdown)).fold(f64::NAN, pick)
    };
    let slow = slowest(rows, stages).filter(|&(_, excess, _)| excess >= NOTABLE * step);
    let losses = [
        (Bottleneck::Straggler, slow.map_or(0.0, |(_, excess, reading)| excess - reading.max(0.0))),
        (Bottleneck::Reader, extreme(|own| own.reader_ms, f64::max)),
        (Bottleneck::Comm, extreme(|own| own.comm_ms, f64::min)),
        (Bottleneck::Pipeline, mean.pipeline_ms),
    ];
    let worst = losses.into_iter().filter(|loss| loss.1 >= NOTABLE * step).max_by(|a, b| a.1.total_cmp(&b.1));
    let (bottleneck, loss) = worst.unwrap_or((Bottleneck::Compute, mean.compute_ms));
    let share = percent(loss);
    let [least, most] = [f64::min, f64::max].map(|pick| extreme(Breakdown::busy, pick));
    let (finding, advice) = match (bottleneck, slow) {
        (Bottleneck::Straggler, Some((row, ..))) => (
            format!("the others wait for {} for {share} of the step", row.place),
            "--balance with this trace gives it fewer rows; polyreme doctor shows whether it has as many cores as they",
        ),
        (Bottleneck::Reader, _) => (
            format!("{} waits for its batch for {share} of the step", slow.map_or("a place", |slow| &slow.0.place)),
            "--workers 4, or DataLoader::workers, reads on more threads; files should be uncompressed and on a local disk",
        ),
        (Bottleneck::Comm, _) => (
            format!("even the busiest place waits for transfers for {share} of the step"),
            match collectives.first().map(|largest| largest.of) {
                Some("tensor parallelism") => {
                    "a smaller --tensor-parallel, with its places on one host; polyreme doctor times the link"
                }
                Some("sharded weights") => {
                    "a larger --batch-size and fewer --micro-batches, each of which gathers all weights; polyreme doctor times the link"
                }
                _ => {
                    "a larger --batch-size, with --micro-batches if memory is short, sends less for each row; polyreme doctor times the link"
                }
            },
        ),
        (Bottleneck::Pipeline, _) if most - least >= NOTABLE * step => (
            format!(
                "the stages idle for {share} of the step; one works for {most:.2} ms and another for {least:.2} ms"
            ),
            "--balance with this trace moves the cuts",
        ),
        (Bottleneck::Pipeline, _) => (
            format!("the stages are even, but idle for {share} of the step while the pipeline fills and drains"),
            "more --micro-batches, at least four for each stage",
        ),
        _ if mean.overhead_ms > mean.compute_ms => {
            (format!("the kernels are so small that they take only {share} of the step"), "a larger --batch-size")
        }
        _ => (
            kernels.iter().take(1).fold(format!("kernels take {share} of the step"), |text, kernel| {
                format!("{text}, {} most of all", kernel.name)
            }),
            // On the CPU, only matrix products gain by it, and without those instructions they lose.
            if kernels.first().is_some_and(|kernel| kernel.name == "matmul") {
                "more --threads, --places or ranks; a job in f32 on a GPU or with AVX-512 BF16 gains by --precision bf16"
            } else {
                "more --threads, --places or ranks"
            },
        ),
    };
    Verdict { bottleneck, straggler: slow.map(|(row, ..)| row.rank), finding, advice: advice.to_owned() }
}
