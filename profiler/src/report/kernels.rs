//! What each op's kernels have taken, beside what their places could do.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::Serialize;

use super::place::Place;
use crate::Peaks;
use crate::read::Slice;

#[derive(Default, Serialize)]
pub(super) struct Kernel {
    pub name: String,
    pub calls: usize,
    pub total_ms: f64,
    pub gflops: f64,
    pub gbytes: f64,
    /// Its rate over the peak of its places, if the trace has that.
    pub of_peak: Option<f64>,
    /// The least time that the peaks allow, over the time taken.
    pub of_roofline: Option<f64>,
    /// The layer in which it has taken longest.
    pub origin: String,
    #[serde(skip)]
    pub is_gpu: bool,
}

/// Over the calls of one op. Times are in microseconds.
#[derive(Default)]
struct Sums {
    calls: usize,
    time: f64,
    flops: f64,
    bytes: f64,
    /// The least time for the arithmetic, and for that and the traffic.
    arithmetic: f64,
    roofline: f64,
    lacks_peaks: bool,
    /// The time of each origin.
    origins: BTreeMap<usize, f64>,
}

impl Sums {
    fn add(&mut self, kernel: &Slice, peaks: Option<Peaks>) {
        let time = kernel.end - kernel.start;
        self.calls += 1;
        self.time += time;
        self.flops += kernel.flops;
        self.bytes += kernel.bytes;
        *self.origins.entry(kernel.origin).or_default() += time;
        if let Some(peaks) = peaks {
            let arithmetic = peaks.arithmetic_micros(kernel.flops);
            self.arithmetic += arithmetic;
            self.roofline += arithmetic.max(peaks.traffic_micros(kernel.bytes));
        } else {
            self.lacks_peaks = true;
        }
    }

    fn row(&self, name: &str, is_gpu: bool, texts: &[String]) -> Kernel {
        let time = self.time.max(1e-3);
        let share = |least: f64| (!self.lacks_peaks).then_some(least / time);
        let origin = self.origins.iter().max_by(|a, b| a.1.total_cmp(b.1));
        Kernel {
            name: name.to_owned(),
            calls: self.calls,
            total_ms: self.time / 1e3,
            gflops: self.flops / time / 1e3,
            gbytes: self.bytes / time / 1e3,
            of_peak: share(self.arithmetic),
            of_roofline: share(self.roofline),
            origin: origin.map_or(String::new(), |(&origin, _)| texts[origin].clone()),
            is_gpu,
        }
    }
}

/// The kernels that begin within the stretches that `steps` gives for their place. The dearest comes first.
pub(super) fn kernels(places: &[Place], steps: impl Fn(&Place) -> Vec<Range<f64>>, texts: &[String]) -> Vec<Kernel> {
    let mut all = BTreeMap::<(usize, bool), Sums>::new();
    for place in places {
        let is_gpu = place.is_gpu();
        let mut steps = steps(place);
        steps.sort_by(|a, b| a.start.total_cmp(&b.start));
        for kernel in place.kernels() {
            let begun = steps.partition_point(|step| step.start <= kernel.start);
            if steps[..begun].last().is_some_and(|step| step.contains(&kernel.start)) {
                all.entry((kernel.name, is_gpu)).or_default().add(kernel, place.peaks);
            }
        }
    }
    let mut rows = Vec::from_iter(all.iter().map(|(&(name, is_gpu), sums)| sums.row(&texts[name], is_gpu, texts)));
    rows.sort_by(|a, b| b.total_ms.total_cmp(&a.total_ms));
    rows
}
