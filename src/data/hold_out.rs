//! Sets a share of the samples aside for evaluation.

use std::sync::Arc;

use polyreme_core::random::Key;
use polyreme_core::{bail, ensure};

use super::Content;
use super::view::{Inputs, View};
use crate::{DType, Data, Result};

impl Data {
    /// Makes a share of its samples, above 0 and below 1, its [test set](Self::test). They are the same in every run,
    /// whatever the seed. What is learnt from a table is learnt from the other samples.
    pub fn hold_out(self, share: f64) -> Result<Self> {
        ensure!(
            share > 0.0 && share < 1.0,
            Setting,
            "the share that is held out is above 0 and below 1, such as 0.1, not {share}"
        );
        let Some(samples) = self.samples() else { bail!(Setting, "no share of a generator can be held out") };
        let held = (samples as f64 * share).round().max(1.0) as usize;
        ensure!(
            held < samples,
            Setting,
            "holding out {share} of the {samples} samples of {self} leaves none to train on"
        );

        let mut order = Vec::from_iter(0..samples);
        Key::new(0).shuffle(&mut order);
        let (test, training) = order.split_at_mut(held);
        test.sort_unstable();
        training.sort_unstable();

        let mut data = Self { test: None, ..self };
        if let (Some(table), Some(how)) = (&data.table, data.preparing) {
            let rows = Vec::from_iter(training.iter().map(|&sample| data.row_in_file(sample)));
            let table = table.learnt_from(&rows, how).map_err(|error| error.context(format!("cannot use {data}")))?;
            data = data.with_table(table, DType::F32)?;
        }
        let source = format!("the held-out part of {data}");
        let test = Self { source, augment: Vec::new(), warnings: Vec::new(), ..data.clone() }.only(test)?;
        Ok(Self { test: Some(Box::new(test)), ..data.only(training)? })
    }

    fn only(self, samples: &[usize]) -> Result<Self> {
        let all = match &self.samples {
            Content::Rows(all) => all,
            Content::Packed(packed, _) => {
                let packed = packed.only(samples);
                let fields = packed.fields();
                return Ok(Self { samples: Content::Packed(packed, fields), ..self });
            }
        };
        let rows: Arc<[usize]> = samples.iter().map(|&sample| self.row_in_file(sample)).collect();
        let whole = || View::of(Inputs::Arrays(all.dataset().expect("it has a number of samples")), None);
        let view = View { rows: Some(rows), ..self.view.clone().unwrap_or_else(whole) };
        self.with_view(view)
    }
}
