//! What a recorded trace has.

use std::collections::BTreeSet;

use polyreme::models::BuiltIn;
use polyreme::optim::Optimizer;
use polyreme::{Array, Data, DataLoader, Draws, Length, Trace, Trainer};
use serde_json::Value;
use tracing_subscriber::prelude::*;

use crate::sandbox::{Sandbox, labels, noise};

#[test]
fn a_trace_has_nested_steps_and_kernels_and_a_reader() {
    let sandbox = Sandbox::new();
    sandbox.npz("data.npz", &[("x", noise(0, &[8, 3])), ("label", labels(8, 2))]);
    sandbox.run("train --data data.npz --batch-size 4 --steps 3 --trace trace.json");
    let events = sandbox.events("trace.json");
    let slices: Vec<&Value> = events.iter().filter(|event| event["ph"] == "X").collect();
    let counters = events.iter().filter(|event| event["ph"] == "C").map(|event| event["name"].as_str().unwrap());
    assert_eq!(
        counters.collect::<BTreeSet<_>>(),
        ["activations, MB", "loss", "optimizer state, MB", "reader queue", "tensor memory, MB", "weights, MB"].into()
    );
    assert_eq!(["s", "f"].map(|phase| events.iter().filter(|event| event["ph"] == phase).count()), [3, 3]);
    let of = |category: &'static str| slices.iter().filter(move |slice| slice["cat"] == category);
    assert!(of("step").count() == 3 && of("reader").count() >= 3);
    // Forward and two gradients, but none for the input.
    let products: u64 = of("kernel")
        .filter(|slice| slice["name"] == "matmul")
        .map(|slice| slice["args"]["flops"].as_u64().unwrap())
        .sum();
    assert_eq!(products, 3 * 2 * 4 * (2 * 3 * 512 + 3 * 512 * 512 + 3 * 512 * 2));
    let span = |slice: &Value| ["ts", "dur"].map(|field| (slice[field].as_f64().unwrap() * 1e3).round() as u64);
    for (a, b) in slices.iter().flat_map(|a| slices.iter().map(move |b| (a, b))).filter(|(a, b)| a["tid"] == b["tid"]) {
        let [a_start, a_len] = span(a);
        let [b_start, b_len] = span(b);
        assert!(
            !(a_start < b_start && b_start < a_start + a_len && a_start + a_len < b_start + b_len),
            "{a} overlaps {b}"
        );
    }
}

#[test]
fn a_window_of_steps_can_be_chosen() {
    let sandbox = Sandbox::new();
    sandbox.run("train --steps 9 --trace trace.json --trace-steps 3-4");
    let steps = sandbox.events("trace.json").into_iter().filter(|event| event["cat"] == "step");
    assert_eq!(steps.map(|step| step["args"]["step"].clone()).collect::<Vec<_>>(), [3, 4]);
    assert!(sandbox.refusal("train --trace trace.json --trace-steps 4-3").contains("window has no step"));
}

/// Whether the spans of its loader and its observer are in the trace, the latter within their steps.
fn has_spans() -> [bool; 2] {
    let sandbox = Sandbox::new();
    let data = Data::digits().augment(|_: &mut [Array], _: &mut Draws| tracing::info_span!("crop").in_scope(|| Ok(())));
    let pause = || std::thread::sleep(std::time::Duration::from_millis(2));
    let trainer = Trainer::new(BuiltIn::Mlp, Optimizer::sgd(0.1)).trace(sandbox.path("trace.json")).on_event(|_| {
        pause();
        tracing::info_span!("log \"it\"", flops = "<b>").in_scope(pause);
        pause();
    });
    trainer.fit(DataLoader::new(data), Length::Steps(3)).unwrap();
    let events = sandbox.events("trace.json");
    let span = |event: &Value| ["ts", "dur"].map(|key| event[key].as_f64().unwrap());
    let has_log = |step: &Value| {
        let mut logs =
            events.iter().filter(|event| event["name"] == "log \"it\"" && event["args"]["flops"] == "\"<b>\"");
        logs.any(|log| (0.0..span(step)[1] - span(log)[1]).contains(&(span(log)[0] - span(step)[0])))
    };
    [
        events.iter().any(|event| event["name"] == "crop"),
        events.iter().filter(|event| event["cat"] == "step").all(has_log),
    ]
}

#[test]
fn the_applications_spans_are_on_the_same_timeline_and_its_subscriber_stays() {
    assert_eq!(has_spans(), [true; 2]);
    let log = tempfile::NamedTempFile::new().unwrap();
    let own = || {
        tracing_subscriber::fmt::layer()
            .with_span_events(tracing_subscriber::fmt::format::FmtSpan::NEW)
            .with_writer(log.reopen().unwrap())
    };
    assert_eq!(
        tracing::subscriber::with_default(tracing_subscriber::registry().with(Trace::layer()).with(own()), has_spans),
        [true; 2]
    );
    assert!(std::fs::read_to_string(log.path()).unwrap().contains("crop"));
    assert_eq!(tracing::subscriber::with_default(tracing_subscriber::registry(), has_spans), [false; 2]);
}
