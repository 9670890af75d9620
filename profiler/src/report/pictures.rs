//! The page's pictures, in SVG: the parts of a step, the timeline of one, and the roofline.

use std::ops::Range;

use maud::{Markup, html};

use super::path::Leg;
use super::place::{Place, is_transfer};
use super::{Breakdown, Report};
use crate::read::Track;
use crate::record::Category;

/// The most places that are shown.
pub(super) const PLACES: usize = 16;
/// Where the plots begin and how wide they are, of 1000.
const LEFT: f64 = 190.0;
const WIDTH: f64 = 790.0;
const ROW: f64 = 18.0;

fn round(coordinate: f64) -> f64 {
    (coordinate * 10.0).round() / 10.0
}

fn plot(height: f64, description: &str, content: Markup) -> Markup {
    html! { svg viewBox={ "0 0 1000 " (height) } role="img" aria-label=(description) { (content) } }
}

fn row_name(row: usize, name: &str) -> Markup {
    html! { text x=(LEFT - 8.0) y=(ROW * row as f64 + 12.0) text-anchor="end" { (name) } }
}

fn bar(row: usize, shares: &Range<f64>, class: &str, title: &str) -> Markup {
    let x = round(LEFT + WIDTH * shares.start);
    let width = round(WIDTH * (shares.end - shares.start) - 0.3).max(0.3);
    html! { rect class=(class) x=(x) y=(ROW * row as f64 + 1.0) width=(width) height=(ROW - 3.0) { title { (title) } } }
}

/// Rows over so many milliseconds.
fn timed(rows: usize, length: f64, description: &str, content: Markup) -> Markup {
    let bottom = ROW * rows as f64;
    let unit = 10f64.powf((length / 10.0).log10().floor());
    let tick = [1.0, 2.0, 5.0, 10.0]
        .map(|times| times * unit)
        .into_iter()
        .find(|tick| length / tick <= 10.0)
        .unwrap_or(length);
    let ticks = html! {
        @for time in (0..=10).map(|count| f64::from(count) * tick).filter(|time| *time <= length) {
            @let x = round(LEFT + WIDTH * time / length);
            line x1=(x) x2=(x) y1="0" y2=(bottom + 3.0) {}
            text x=(x) y=(bottom + 16.0) text-anchor="middle" { (time as f32) " ms" }
        }
    };
    plot(bottom + 22.0, description, html! { (ticks) (content) })
}

/// A part of a step, its class, and what it is.
type Bar = (Range<f64>, &'static str, String);

/// The tracks during one step.
#[derive(Default)]
pub(super) struct Timeline {
    length_ms: f64,
    /// Each with its place and its name.
    rows: Vec<(String, String, Vec<Bar>)>,
}

impl Timeline {
    pub fn new(places: &[Place], step: &Range<f64>, texts: &[String]) -> Self {
        let share = |time: f64| ((time - step.start) / (step.end - step.start)).clamp(0.0, 1.0);
        let bars = |track: &Track| {
            let mut bars = Vec::<Bar>::new();
            for slice in track.slices.iter().filter(|slice| slice.start < step.end && slice.end > step.start) {
                let name = &texts[slice.name];
                let origin = &texts[slice.origin];
                let shares = share(slice.start)..share(slice.end);
                let class = match slice.category {
                    Category::Kernel => "compute",
                    Category::Reader | Category::Copy => "reader",
                    Category::Comm if is_transfer(name) => "pipeline",
                    Category::Comm if name.starts_with("wait") => continue,
                    Category::Comm => "communication",
                    _ => continue,
                };
                match bars.last_mut() {
                    // What is narrower than a pixel joins its neighbour, which bounds the size of the page.
                    Some((last, ..)) if (shares.end - last.start) * WIDTH < 1.0 => last.end = shares.end,
                    _ => bars.push((
                        shares,
                        class,
                        format!("{name} {origin}: {:.3} ms", (slice.end - slice.start) / 1e3),
                    )),
                }
            }
            bars
        };
        let rows = places.iter().take(PLACES).flat_map(|place| {
            place
                .tracks
                .iter()
                .map(move |track| (place.name.clone(), format!("rank {} {}", place.rank, track.name), bars(track)))
        });
        Self { length_ms: (step.end - step.start) / 1e3, rows: rows.filter(|row| !row.2.is_empty()).collect() }
    }

    /// The path runs along the first track of each place.
    pub fn picture(&self, path: &[Leg]) -> Markup {
        let points = path.iter().filter_map(|leg| {
            let y = ROW * (self.rows.iter().position(|row| row.0 == leg.place)? + 1) as f64 - 1.0;
            Some(
                [leg.from_ms, leg.to_ms]
                    .map(|time| format!("{},{y} ", round(LEFT + WIDTH * time / self.length_ms)))
                    .concat(),
            )
        });
        let content = html! {
            @for (row, (_, name, bars)) in self.rows.iter().enumerate() {
                (row_name(row, name))
                @for (shares, class, title) in bars { (bar(row, shares, class, title)) }
            }
            polyline points=(points.collect::<String>()) { title { "the critical path" } }
        };
        timed(self.rows.len(), self.length_ms, "The timeline of one step", content)
    }
}

impl Report {
    pub(super) fn bars(&self) -> Markup {
        let rows = self.shown();
        let longest = rows.iter().map(|row| row.breakdown.parts().iter().sum()).fold(1e-6, f64::max);
        let content = html! {
            @for (number, row) in rows.iter().enumerate() {
                (row_name(number, &row.place))
                @let parts = row.breakdown.parts();
                @for (at, name) in Breakdown::NAMES.into_iter().enumerate().filter(|(at, _)| parts[*at] > 0.0) {
                    @let start = parts[..at].iter().sum::<f64>() / longest;
                    (bar(number, &(start..start + parts[at] / longest), name, &format!("{name}: {:.3} ms", parts[at])))
                }
            }
        };
        timed(rows.len(), longest, "The parts of each place's step", content)
    }

    /// Both axes are logarithmic, and a kernel's area is its share of the time.
    pub(super) fn roofline(&self) -> Markup {
        let first = &self.places[0];
        let Some(peaks) = first.peaks else { return html! {} };
        let gflops = peaks.gflops;
        let alike = self.kernels.iter().filter(|kernel| kernel.is_gpu == first.is_gpu);
        let kernels = alike.filter(|kernel| kernel.gflops > 0.0 && kernel.gbytes > 0.0).take(12);
        let top = kernels.clone().map(|kernel| kernel.gflops).fold(gflops, f64::max).log10().ceil();
        let x = |intensity: f64| round(LEFT + WIDTH * ((intensity.log10() + 2.0) / 5.0).clamp(0.0, 1.0));
        let y = |rate: f64| round(20.0 + 280.0 * ((top - rate.log10()) / 3.0).clamp(0.0, 1.0));
        let total = self.kernels.iter().map(|kernel| kernel.total_ms).sum::<f64>();
        let lowest = 10f64.powf(top - 3.0);
        let roof = |gbytes: f64| {
            let corners = [(lowest / gbytes).max(0.01), gflops / gbytes, 1e3];
            corners.map(|at| format!("{},{} ", x(at), y(gflops.min(at * gbytes)))).concat()
        };
        let content = html! {
            @for intensity in [0.01, 0.1, 1.0, 10.0, 100.0, 1e3] {
                line x1=(x(intensity)) x2=(x(intensity)) y1="20" y2="303" {}
                text x=(x(intensity)) y="318" text-anchor="middle" { (intensity) }
            }
            text x=(LEFT + WIDTH / 2.0) y="336" text-anchor="middle" { "FLOPs for each byte" }
            @for rate in (0..4).map(|down| 10f64.powf(top - f64::from(down))) {
                line x1=(LEFT) x2=(LEFT + WIDTH) y1=(y(rate)) y2=(y(rate)) {}
                text x=(LEFT - 8.0) y=(y(rate) + 4.0) text-anchor="end" { (rate as f32) " GFLOP/s" }
            }
            polyline points=(roof(peaks.memory_gbytes)) { title { "the roof of " (first.place) " in memory" } }
            @if peaks.cache_bytes > 0 {
                polyline points=(roof(peaks.cache_gbytes)) stroke-dasharray="4" { title { "its roof in cache" } }
            }
            @for (number, kernel) in kernels.enumerate() {
                @let (x, y, radius) = (x(kernel.gflops / kernel.gbytes), y(kernel.gflops), round(3.0 + 18.0 * (kernel.total_ms / total).sqrt()));
                circle.compute cx=(x) cy=(y) r=(radius) { title { (kernel.name) ": " (format!("{:.1} GFLOP/s", kernel.gflops)) } }
                @if number < 5 { text x=(x + radius + 3.0) y=(y + 4.0) { (kernel.name) } }
            }
        };
        plot(342.0, "Each kernel's rate against the roofline", content)
    }
}
