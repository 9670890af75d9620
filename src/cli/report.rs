//! `polyreme report`.

use std::path::PathBuf;

use clap::Args;
use polyreme::{Curves, Error, ErrorKind, Profile, Result};

use crate::flags::File;

/// Says where a traced job's time went, and what to try; draws the curves of metrics
#[derive(Args)]
#[command(after_help = "Examples:
  polyreme train cnn --trace trace.json --metrics cnn.jsonl
  polyreme report trace.json --html report.html
  polyreme report cnn.jsonl resnet.jsonl --html curves.html")]
pub struct Report {
    /// What --trace has written, what --metrics has in one run or more, or both
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Print all figures of the trace as JSON
    #[arg(long)]
    json: bool,
    /// Also write a page with pictures
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

impl Report {
    pub fn run(self) -> Result<String> {
        let (metrics, traces): (Vec<_>, Vec<_>) = self.files.iter().partition(|path| Curves::is_metrics_file(path));
        let mut inputs = Vec::from_iter(traces.iter().map(|&path| File::new("the trace", path)));
        inputs.extend(metrics.iter().map(|&path| File::new("the metrics", path)));
        File::new("--html", &self.html).check_apart(&inputs)?;

        let curves = (!metrics.is_empty()).then(|| Curves::read(&metrics)).transpose()?;
        let profiles = traces.iter().map(Profile::read).collect::<Result<Vec<_>>>()?;

        let refusal = |message| Err(Error::new(ErrorKind::Setting, message));
        match (&profiles[..], curves) {
            ([], Some(_)) if self.json => refusal("--json is for a trace; a file of metrics is JSON already"),
            ([], Some(curves)) => {
                if let Some(path) = &self.html {
                    curves.save_html(path)?;
                }
                Ok(curves.to_string())
            }
            ([profile], curves) => {
                match (&self.html, &curves) {
                    (Some(path), Some(curves)) => profile.save_html_with(curves, path)?,
                    (Some(path), None) => profile.save_html(path)?,
                    (None, _) => {}
                }
                Ok(match curves {
                    _ if self.json => profile.to_json(),
                    Some(curves) => format!("{profile}\n\n{curves}"),
                    None => profile.to_string(),
                })
            }
            _ => refusal("a report is of one trace; name one, and any number of files of metrics"),
        }
    }
}
