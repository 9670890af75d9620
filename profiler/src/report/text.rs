//! The report's tables, and the report as text.

use std::fmt;

use super::traffic::Memory;
use super::{Breakdown, Report};

/// So many of the dearest kernels are listed, and of the longest legs of the path.
const ROWS: usize = 12;

pub(super) struct Table {
    pub title: String,
    /// The first row is the heading. The first and the last column are words, and the others numbers.
    pub rows: Vec<Vec<String>>,
}

impl Table {
    fn new<const N: usize>(title: String, heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Self {
        Self { title, rows: [heading.map(str::to_owned)].into_iter().chain(rows).map(Vec::from).collect() }
    }
}

impl Report {
    pub(super) fn headline(&self) -> String {
        format!("a step takes {:.2} ms (the mean of {})", self.step_ms, self.steps)
    }

    pub(super) fn conclusion(&self) -> String {
        format!("{}: {}", format!("{:?}", self.verdict.bottleneck).to_lowercase(), self.verdict.finding)
    }

    /// Those of memory and of collectives, as far as the trace has any.
    pub(super) fn traffic_tables(&self) -> Vec<Table> {
        let memory = self.shown().into_iter().filter_map(|row| {
            let Memory { weights_mb, optimizer_state_mb, activations_mb } = row.memory?;
            let [weights, state, activations] =
                [weights_mb, optimizer_state_mb, activations_mb].map(|mb| format!("{mb:.1}"));
            Some([row.place.clone(), weights, state, activations, String::new()])
        });
        let collectives = self.collectives.iter().map(|kind| {
            let [sent, time] = [kind.sent_mb, kind.under_way_ms].map(|number| format!("{number:.2}"));
            [kind.name.clone(), format!("{:.1}", kind.calls), sent, time, kind.of.to_owned()]
        });
        let mut tables = vec![
            Table::new("memory, in MB".to_owned(), ["place", "weights", "optimizer state", "activations", ""], memory),
            Table::new(
                format!("a place's collectives in step {}", self.typical_step),
                ["op", "calls", "MB sent", "ms under way", "for"],
                collectives,
            ),
        ];
        tables.retain(|table| table.rows.len() > 1);
        tables
    }

    fn kernels_title(&self) -> String {
        let first = &self.places[0];
        let Some(peaks) = first.peaks else { return "kernels".to_owned() };
        let mut title = format!(
            "kernels; {} peaks at {:.0} GFLOP/s, and {:.0} GB/s in memory",
            plain(&first.place),
            peaks.gflops,
            peaks.memory_gbytes
        );
        if peaks.cache_bytes > 0 {
            title += &format!(" or {:.0} in cache", peaks.cache_gbytes);
        }
        title
    }

    pub(super) fn tables(&self) -> [Table; 3] {
        let percent = |share: f64| format!("{:.0}%", 100.0 * share);
        let [a, b, c, d, e] = Breakdown::NAMES;
        let total = self.kernels.iter().map(|kernel| kernel.total_ms).sum::<f64>();
        let places = self.shown().into_iter().map(|row| {
            let [a, b, c, d, e] = row.breakdown.parts().map(|time| format!("{time:.2}"));
            let remark = if self.straggler() == Some(row.rank) { "the slow rank" } else { "" };
            [row.place.clone(), a, b, c, d, e, remark.to_owned()]
        });
        let mut legs: Vec<_> = self.critical_path.iter().collect();
        legs.sort_by(|a, b| (b.to_ms - b.from_ms).total_cmp(&(a.to_ms - a.from_ms)));
        legs.truncate(ROWS);
        legs.sort_by(|a, b| a.from_ms.total_cmp(&b.from_ms));
        let legs = legs.into_iter().map(|leg| {
            let [from, to, compute] =
                [leg.from_ms, leg.to_ms, leg.breakdown.compute_ms].map(|time| format!("{time:.2}"));
            let layers: Vec<String> = leg.layers.iter().map(|(name, time)| format!("{name} {time:.2}")).collect();
            [leg.place.clone(), from, to, compute, layers.join(", ")]
        });
        let kernels = self.kernels.iter().take(ROWS).map(|kernel| {
            let [peak, roofline] =
                [kernel.of_peak, kernel.of_roofline].map(|share| share.map_or("-".to_owned(), percent));
            let [time, gflops, gbytes] =
                [kernel.total_ms, kernel.gflops, kernel.gbytes].map(|number| format!("{number:.1}"));
            let share = percent(kernel.total_ms / total.max(1e-9));
            [
                kernel.name.clone(),
                kernel.calls.to_string(),
                time,
                share,
                gflops,
                peak,
                gbytes,
                roofline,
                kernel.origin.clone(),
            ]
        });
        [
            Table::new("where the step goes, in ms".to_owned(), ["place", a, b, c, d, e, ""], places),
            Table::new(
                format!("the critical path of step {}, in ms", self.typical_step),
                ["place", "from", "to", "compute", "most in"],
                legs,
            ),
            Table::new(
                self.kernels_title(),
                ["op", "calls", "ms", "share", "GFLOP/s", "of peak", "GB/s", "of roofline", "most in"],
                kernels,
            ),
        ]
    }
}

/// A name in a trace must not steer the terminal.
fn plain(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.headline())?;
        for note in &self.notes {
            writeln!(f, "note: {}", plain(note))?;
        }
        for Table { title, rows } in self.tables().into_iter().chain(self.traffic_tables()) {
            writeln!(f, "\n{title}")?;
            let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(60);
            let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
            for row in &rows {
                let cell = |(column, (text, &width)): (usize, (&String, &usize))| {
                    if column == 0 || column + 1 == row.len() {
                        format!("  {text:width$}")
                    } else {
                        format!("  {text:>width$}")
                    }
                };
                writeln!(f, "{}", plain(row.iter().zip(&widths).enumerate().map(cell).collect::<String>().trim_end()))?;
            }
        }
        write!(f, "\nbottleneck: {}\ntry: {}", plain(&self.conclusion()), self.verdict.advice)
    }
}
