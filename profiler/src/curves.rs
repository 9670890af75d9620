//! The curves of runs' metrics, as text and as pictures.

use std::collections::BTreeMap;
use std::fmt;

use maud::{Markup, html};
use serde_json::{Map, Value};

use crate::Unreadable;

/// The most points of a curve. More are averaged.
const POINTS: usize = 400;

/// Colours that most eyes tell apart.
const COLOURS: [&str; 7] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999999"];

/// The title of each picture, and the fields that it shows. Those of evaluations get dots.
const PICTURES: [(&str, &[&str]); 10] = [
    ("loss", &["loss", "eval_loss"]),
    ("accuracy", &["eval_accuracy"]),
    ("F1", &["eval_f1"]),
    ("IoU", &["eval_iou"]),
    ("mean absolute error", &["eval_mae"]),
    ("perplexity", &["eval_perplexity"]),
    ("learning rate", &["lr"]),
    ("gradient norm", &["grad_norm"]),
    ("samples a second", &["samples_per_second"]),
    ("tokens a second", &["tokens_per_second"]),
];

/// The corners of a plot, in a picture of 480 by 250.
const LEFT: f64 = 62.0;
const RIGHT: f64 = 465.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 215.0;

/// A step, and a number.
type Point = [f64; 2];

struct Run {
    name: String,
    series: BTreeMap<String, Vec<Point>>,
}

/// The metrics of some runs.
#[derive(Default)]
pub struct Curves(Vec<Run>);

impl Curves {
    /// Adds a run, from its lines of JSON. The last may be cut off.
    pub fn add(&mut self, name: &str, lines: &[u8]) -> Result<(), Unreadable> {
        let mut series = BTreeMap::<String, Vec<Point>>::new();
        for (line, number) in lines.split_inclusive(|&byte| byte == b'\n').zip(1..) {
            let record = serde_json::from_slice::<Map<String, Value>>(line).unwrap_or_default();
            let Some(step) = record.get("step").and_then(Value::as_u64) else {
                if line.ends_with(b"\n") && !line.trim_ascii().is_empty() {
                    return Err(Unreadable(format!("line {number} is not of a step, as --metrics writes them")));
                }
                continue;
            };
            for (field, value) in record {
                series.entry(field).or_default().extend(value.as_f64().map(|value| [step as f64, value]));
            }
        }
        series.retain(|_, points| !points.is_empty());
        if series.is_empty() {
            return Err(Unreadable("it has no step; --metrics writes a line for each".to_owned()));
        }
        self.0.push(Run { name: name.to_owned(), series });
        Ok(())
    }

    /// The page.
    pub fn html(&self) -> String {
        crate::report::page("curves", html! { h1 { "Training curves" } (self.pictures()) })
    }

    pub(crate) fn pictures(&self) -> Markup {
        html! {
            ul.runs { @for (run, colour) in self.coloured() { li { i style={ "background:" (colour) } {} (run) } } }
            div.curves { @for (title, fields) in PICTURES { (self.picture(title, fields)) } }
        }
    }

    fn coloured(&self) -> impl Iterator<Item = (&Run, &str)> {
        self.0.iter().zip(COLOURS.into_iter().cycle())
    }

    fn picture(&self, title: &str, fields: &[&str]) -> Markup {
        let mut curves = Vec::new();
        for (run, colour) in self.coloured() {
            for field in fields {
                let is_evaluation = field.starts_with("eval_");
                curves.extend(run.series.get(*field).map(|points| Curve {
                    points: thinned(points),
                    colour,
                    is_evaluation,
                }));
            }
        }
        if curves.is_empty() {
            return html! {};
        }

        let [steps, values] =
            [0, 1].map(|axis| Scale::over(curves.iter().flat_map(|curve| &curve.points).map(|point| point[axis])));
        let x = |step: f64| round(LEFT + (RIGHT - LEFT) * steps.share(step));
        let y = |value: f64| round(BOTTOM - (BOTTOM - TOP) * values.share(value));
        let has_both = fields.len() > 1 && curves.iter().any(|curve| curve.is_evaluation);
        html! { figure {
            h2 { (title) @if has_both { small { " (dots: evaluation)" } } }
            svg viewBox="0 0 480 250" role="img" aria-label={ (title) " by step" } {
                @for value in values.ticks() {
                    line x1=(LEFT) x2=(RIGHT) y1=(y(value)) y2=(y(value)) {}
                    text x=(LEFT - 6.0) y=(y(value) + 4.0) text-anchor="end" { (label(value)) }
                }
                @for step in steps.ticks().filter(|step| step.fract() == 0.0) {
                    text x=(x(step)) y=(BOTTOM + 17.0) text-anchor="middle" { (step) }
                }
                text x=(RIGHT) y=(BOTTOM + 32.0) text-anchor="end" { "step" }
                @for Curve { points, colour, is_evaluation } in &curves {
                    @let path = Vec::from_iter(points.iter().map(|&[step, value]| format!("{},{}", x(step), y(value))));
                    g style={ "color:" (colour) ";--own:" (colour) } {
                        polyline points=(path.join(" ")) opacity=(if has_both && !is_evaluation { 0.5 } else { 1.0 }) {}
                        @for &[step, value] in points.iter().filter(|_| *is_evaluation || points.len() == 1) {
                            circle cx=(x(step)) cy=(y(value)) r="3" { title { "step " (step) ": " (label(value)) } }
                        }
                    }
                }
            }
        } }
    }
}

struct Curve<'a> {
    points: Vec<Point>,
    colour: &'a str,
    is_evaluation: bool,
}

fn thinned(points: &[Point]) -> Vec<Point> {
    let mean =
        |some: &[Point]| [0, 1].map(|axis| some.iter().map(|point| point[axis]).sum::<f64>() / some.len() as f64);
    points.chunks(points.len().div_ceil(POINTS)).map(mean).collect()
}

fn round(coordinate: f64) -> f64 {
    (coordinate * 10.0).round() / 10.0
}

fn label(value: f64) -> String {
    let rounded: f64 = format!("{value:.4e}").parse().unwrap_or(value);
    if rounded == 0.0 || (1e-3..1e6).contains(&rounded.abs()) { rounded.to_string() } else { format!("{rounded:e}") }
}

/// An axis from one round number to another.
struct Scale {
    first: f64,
    tick: f64,
    ticks: u32,
}

impl Scale {
    fn over(values: impl Iterator<Item = f64> + Clone) -> Self {
        let low = values.clone().fold(f64::INFINITY, f64::min);
        let high = values.fold(f64::NEG_INFINITY, f64::max);
        let is_flat = high - low <= 1e-4 * high.abs();
        let span = if is_flat { high.abs().max(1e-12) } else { high - low };
        let unit = 10f64.powf((span / 6.0).log10().floor());
        let tick = [1.0, 2.0, 5.0]
            .map(|times| times * unit)
            .into_iter()
            .find(|tick| span / tick <= 6.0)
            .unwrap_or(10.0 * unit);
        let first = (low / tick).floor() - f64::from(is_flat);
        let last = (high / tick).ceil() + f64::from(is_flat);
        Self { first, tick, ticks: ((last - first) as u32).clamp(1, 10) }
    }

    fn share(&self, value: f64) -> f64 {
        (value / self.tick - self.first) / f64::from(self.ticks)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        (0..=self.ticks).map(|count| (self.first + f64::from(count)) * self.tick + 0.0)
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.name)?;
        if let Some([step, loss]) = self.series.get("loss").and_then(|points| points.last()) {
            write!(f, ": {step} steps, last loss {loss:.4}")?;
        }
        let evaluations = self.series.get("eval_loss").into_iter().flatten();
        if let Some([step, loss]) = evaluations.min_by(|a, b| a[1].total_cmp(&b[1])) {
            write!(f, ", lowest evaluation loss {loss:.4} after step {step}")?;
        }
        Ok(())
    }
}

/// A line for each run.
impl fmt::Display for Curves {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(Run::to_string)).join("\n"))
    }
}
