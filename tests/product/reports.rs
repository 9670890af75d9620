//! Verdicts on constructed traces, which have only the fields that any trace must have.

use polyreme::{Bottleneck, Profile};
use serde_json::{Value, json};

use crate::sandbox::Sandbox;

/// Ten steps of 100 ms. Each rank's is a word for each slice: what it is, and its milliseconds.
fn trace(ranks: &[&str], kernel: &str) -> String {
    let mut events = Vec::new();
    for (step, (pid, words)) in (0..10).flat_map(|step| ranks.iter().enumerate().map(move |rank| (step, rank))) {
        let mut ts = step * 100_000;
        events.push(json!({"ph": "B", "pid": pid, "tid": 0, "ts": ts, "cat": "step", "name": "step"}));
        for (what, length) in words.split(' ').map(|word| word.split_at(1)) {
            let dur = length.parse::<u64>().unwrap() * 1000;
            let (cat, name, tid) = match what {
                "k" => ("kernel", kernel, 0),
                "b" => ("reader", "next batch", 0),
                "a" => ("comm", "all_reduce", 1),
                _ => ("comm", "receive", 1),
            };
            let args = json!({"flops": dur * 50_000, "bytes": dur, "origin": kernel});
            events.push(json!({"ph": "X", "pid": pid, "tid": tid, "ts": ts, "dur": dur, "cat": cat, "name": name, "args": args}));
            ts += dur;
        }
        // A reader that is always at work holds nothing up by that.
        events.push(json!({"ph": "X", "pid": pid, "tid": 2, "ts": step * 100_000, "dur": 99_000, "cat": "reader", "name": "read"}));
        events.push(json!({"ph": "E", "pid": pid, "tid": 0, "ts": (step + 1) * 100_000}));
    }
    json!({ "traceEvents": events }).to_string()
}

#[test]
fn planted_faults_get_their_verdicts() {
    let cases: [(&[&str], _, _, _); 8] = [
        (&["k90 a8", "k92 a6"], Bottleneck::Compute, None, "AVX-512 BF16 gains by --precision"),
        (&["k20"], Bottleneck::Compute, None, "--batch-size"),
        (&["b60 k35 a4", "b58 k35 a6"], Bottleneck::Reader, None, "--workers"),
        (&["k35 a64", "b60 k35 a4"], Bottleneck::Reader, Some(1), "--workers"),
        (&["k45 a54", "k46 a53", "k95 a4", "k44 a55"], Bottleneck::Straggler, Some(2), "--balance"),
        (&["k40 a59", "k42 a57"], Bottleneck::Comm, None, "--batch-size"),
        (&["k10 r75 k14", "r5 k90 r4"], Bottleneck::Pipeline, None, "--balance"),
        (&["k20 r40 k39", "r20 k60 r19"], Bottleneck::Pipeline, None, "--micro-batches"),
    ];
    let sandbox = Sandbox::new();
    for (ranks, bottleneck, straggler, flag) in cases {
        sandbox.write("trace.json", trace(ranks, "matmul"));
        let profile = Profile::read(sandbox.path("trace.json")).unwrap();
        assert_eq!(
            (profile.bottleneck(), profile.straggler(), profile.step().as_micros().div_ceil(10)),
            (bottleneck, straggler, 10_000),
            "{profile}"
        );
        assert!(profile.to_string().lines().last().unwrap().contains(flag), "{profile}");
    }
}

#[test]
fn the_parts_add_up_and_a_kernel_has_its_rate() {
    let sandbox = Sandbox::new();
    sandbox.write("trace.json", trace(&["b10 k20 a30 r15 k20"], "matmul"));
    let report: Value = sandbox.run("report trace.json --json").parse().unwrap();
    let parts = ["compute_ms", "reader_ms", "comm_ms", "pipeline_ms", "overhead_ms"];
    assert_eq!(parts.map(|part| report["breakdown"][part].as_f64().unwrap().round()), [40.0, 10.0, 30.0, 15.0, 5.0]);
    let kernel = ["name", "calls", "total_ms", "gflops"].map(|key| report["kernels"][0][key].clone());
    assert_eq!((json!(kernel), &report["straggler"]), (json!(["matmul", 20, 400.0, 50.0]), &Value::Null));
}

#[test]
fn the_critical_path_follows_what_was_waited_for() {
    let sandbox = Sandbox::new();
    let mut trace = trace(&["k10 r75 k14", "r11 k70 r18"], "matmul").parse::<Value>().unwrap();
    for (id, (step, [from, sent, arrived])) in
        (0..10).flat_map(|step| [(step, [0, 10, 11]), (step, [1, 81, 85])]).enumerate()
    {
        let end =
            |ph, pid: u64, ms: u64| json!({"ph": ph, "id": id, "pid": pid, "tid": 1, "ts": (100 * step + ms) * 1000});
        trace["traceEvents"].as_array_mut().unwrap().extend([end("s", from, sent), end("f", 1 - from, arrived)]);
    }
    sandbox.write("trace.json", trace.to_string());
    let report: Value = sandbox.run("report trace.json --json").parse().unwrap();
    let legs: Vec<Value> =
        report["critical_path"].as_array().unwrap().iter().map(|leg| json!([leg["place"], leg["from_ms"]])).collect();
    assert_eq!(json!(legs), json!([["rank 0", 0.0], ["rank 1", 10.0], ["rank 0", 81.0]]));
    assert_eq!(report["places"][0]["comm_ms"].as_f64().unwrap().round(), 4.0, "what is on its way is the link's");
}

#[test]
fn the_critical_path_leaves_a_place_that_waits_without_an_arrow() {
    let sandbox = Sandbox::new();
    sandbox.write("trace.json", trace(&["k10 r75 k14", "k85 r14"], "matmul"));
    let report: Value = sandbox.run("report trace.json --json").parse().unwrap();
    let legs: Vec<Value> =
        report["critical_path"].as_array().unwrap().iter().map(|leg| json!([leg["place"], leg["from_ms"]])).collect();
    assert_eq!(json!(legs), json!([["rank 1", 0.0], ["rank 0", 85.0]]));
}

#[test]
fn names_stay_text_in_the_page_and_the_terminal() {
    let sandbox = Sandbox::new();
    let name = "</title><script>alert(\"名前\")</script>\u{1b}[2J";
    sandbox.write("trace.json", trace(&["k90"], name));
    assert!(!sandbox.run("report trace.json --html page.html").contains('\u{1b}'));
    let page = String::from_utf8(sandbox.read("page.html")).unwrap();
    assert!(!page.contains("<script") && page.contains("&lt;script&gt;alert(&quot;名前&quot;)"));
    assert_eq!(sandbox.run("report trace.json --json").parse::<Value>().unwrap()["kernels"][0]["name"], name);
}

#[test]
fn a_truncated_trace_is_salvaged_and_other_files_are_refused_by_name() {
    let sandbox = Sandbox::new();
    for name in ["trace.json", "trace.JSON.GZ"] {
        sandbox.run(&format!("train --steps 20 --trace {name}"));
        let whole = sandbox.read(name);
        assert_eq!(whole.starts_with(b"{"), name == "trace.json");
        sandbox.write(name, &whole[..whole.len() * 2 / 3]);
        let report: Value = sandbox.run(&format!("report {name} --json")).parse().unwrap();
        assert!(
            (5..19).contains(&report["steps"].as_u64().unwrap())
                && report["notes"][0].as_str().unwrap().contains("truncated")
        );
    }
    let deep = "[".repeat(100_000);
    for text in [
        "",
        "a,b\n1,2",
        "{\"step\":1}\n{\"step\":2}",
        "[1]",
        "{\"traceEvents\":[]}",
        &deep,
        "{\"otherData\":{\"polyreme_trace\":99}}",
    ] {
        sandbox.write("other.json", text);
        let refusal = sandbox.refusal("report other.json");
        assert!(refusal.contains("cannot read other.json") && refusal.ends_with("[exit 1]\n"), "{refusal}");
    }
}

/// Three steps of 100 ms, each with one kernel of 50 ms. The first step compiles.
fn trace_of_one_kernel(track: &str, work: Value, peaks: Value) -> String {
    let slice = |cat: &str, name: &str, start_ms: u64, ms: u64| json!({"ph": "X", "pid": 0, "tid": 0, "ts": start_ms * 1000, "dur": ms * 1000, "cat": cat, "name": name, "args": work});
    let mut events = vec![
        json!({"ph": "M", "pid": 0, "tid": 0, "name": "thread_name", "args": {"name": track}}),
        slice("host", "compile", 1, 9),
    ];
    for start in [0, 100, 200] {
        events.extend([slice("step", "step", start, 100), slice("kernel", "adam", start + 10, 50)]);
    }
    json!({"otherData": {"peaks": peaks}, "traceEvents": events}).to_string()
}

#[test]
fn the_kernel_table_leaves_out_the_step_that_compiles() {
    let sandbox = Sandbox::new();
    sandbox.write("trace.json", trace_of_one_kernel("compute 0", json!({}), json!([])));
    let report: Value = sandbox.run("report trace.json --json").parse().unwrap();
    let kernel = &report["kernels"][0];
    assert_eq!(json!([report["steps"], kernel["calls"], kernel["total_ms"]]), json!([2, 2, 100.0]));
}

#[test]
fn a_kernels_roof_follows_from_its_bytes_and_the_peaks_of_its_place() {
    let sandbox = Sandbox::new();
    let peaks = json!([
        {"rank": 0, "place": "cpu:0", "threads": 2, "gflops": 100, "memory_gbytes": 10, "cache_gbytes": 100, "cache_bytes": 100_000_000},
        {"rank": 0, "place": "cuda:0", "threads": 1, "gflops": 1000, "memory_gbytes": 200, "cache_gbytes": 200, "cache_bytes": 0},
        {"rank": 0, "place": "cpu:1", "threads": 1, "gflops": 0},
    ]);
    for (track, flops, bytes, percents) in [
        ("cpu:0 compute 0", 4e9, 1e8, [Some(80.0), Some(80.0)]),
        ("cpu:0 compute 0", 0.0, 1e8, [Some(0.0), Some(2.0)]),
        ("cpu:0 compute 0", 0.0, 5e8, [Some(0.0), Some(82.0)]),
        ("cuda:0 GPU compute", 5e9, 5e9, [Some(10.0), Some(50.0)]),
        ("cpu:1 compute 0", 4e9, 1e8, [None, None]),
        ("cpu:2 compute 0", 4e9, 1e8, [None, None]),
    ] {
        sandbox.write("trace.json", trace_of_one_kernel(track, json!({"flops": flops, "bytes": bytes}), peaks.clone()));
        let report: Value = sandbox.run("report trace.json --json --html page.html").parse().unwrap();
        let percent = |key: &str| report["kernels"][0][key].as_f64().map(|share| (100.0 * share).round());
        assert_eq!(["of_peak", "of_roofline"].map(percent), percents, "{track}");
        assert_eq!(report["notes"].to_string().contains("no peaks"), percents[0].is_none());
    }
}

#[test]
fn a_trace_has_the_peaks_of_each_place() {
    let sandbox = Sandbox::new();
    sandbox.run("train --steps 3 --places cpu:0,cpu:1 --threads 3 --trace trace.json");
    let report: Value = sandbox.run("report trace.json --json").parse().unwrap();
    assert_eq!([0, 1].map(|place| report["places"][place]["peaks"]["threads"].as_u64()), [Some(2), Some(1)]);
    assert!(report["kernels"][0]["of_roofline"].is_f64() && report["peaks"]["gflops"].is_f64());
}
