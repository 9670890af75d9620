//! A model's answers for data that need have no labels.

mod rows;

use std::path::Path;

use polyreme_core::{bail, ensure};
use polyreme_formats::file;
use polyreme_formats::sheet::Sheet;
use rows::{Answer, Rows};

use super::Event;
use super::evaluator::Evaluator;
use super::identity::{self, facts};
use super::objective::{check_given, forward, logits, record_adapted};
use crate::data::saved_note;
use crate::layout::Workload;
use crate::model::BATCH;
use crate::{Array, Batch, DType, DataLoader, Executor, Graph, Loss, Outcome, Result, Tensor};

/// What is fetched for each batch.
struct Recorded {
    graph: Graph,
    tensor: Tensor,
    answer: Answer,
}

impl Evaluator<'_> {
    /// Writes a CSV file with a row for each sample, in order, and gives their number. Its column `prediction` has the name
    /// of the class, or the number. Open the data [for prediction](crate::DataOptions::for_prediction), and the columns that
    /// are no features come along. In a job, rank 0 writes.
    ///
    /// The classes of pixels become PNG files, in a folder that is named after the file, and `prediction` has their paths.
    pub fn predict(self, loader: DataLoader, path: impl AsRef<Path>) -> Result<usize> {
        self.layout.job()?.settle(self.write_predictions(loader, path.as_ref()))
    }

    /// The model's output for all samples, in order, on every rank.
    pub fn outputs(self, loader: DataLoader) -> Result<Array> {
        self.layout.job()?.settle(self.collect_outputs(loader))
    }

    fn collect_outputs(mut self, loader: DataLoader) -> Result<Array> {
        // That loss takes an output as it is.
        self = self.loss(Loss::Mse);
        let (loader, recorded) = self.record(&loader)?;
        let mut batches = Vec::new();
        self.each_batch(&loader, &recorded, &mut |batch| {
            batches.push(Tensor::from(batch.clone()));
            Ok(())
        })?;
        Tensor::concat(&Vec::from_iter(&batches), 0)?.to_array()
    }

    fn write_predictions(mut self, loader: DataLoader, path: &Path) -> Result<usize> {
        let job = self.layout.job()?;
        ensure!(file::extension(path) == "csv", Setting, "cannot write {}: its name must end in .csv", path.display());
        let classes = saved_note(&*self.model, self.weights.as_ref()).map(|note| note.class_names().to_vec());
        let (loader, recorded) = self.record(&loader)?;
        let mut rows = Rows::new(&loader.data, recorded.answer, classes.unwrap_or_default(), path);
        if job.rank() > 0 {
            return self.each_batch(&loader, &recorded, &mut |_| Ok(()));
        }

        let mut outcome = Ok(0);
        let written = file::write(path, |to| {
            let mut sheet = Sheet::new(to);
            sheet.write(&rows.header())?;
            outcome = self.each_batch(&loader, &recorded, &mut |batch| {
                let cells = job.excused(|| rows.of(batch))?;
                cells.iter().try_for_each(|row| sheet.write(row)).map_err(|cause| file::unwritable(path, cause))
            });
            // An error keeps the file from getting its name.
            outcome.clone().map_err(std::io::Error::other)?;
            sheet.finish()
        });
        let samples = outcome?;
        written.map(|()| samples)
    }

    fn record(&mut self, loader: &DataLoader) -> Result<(DataLoader, Recorded)> {
        ensure!(!loader.data.is_packed(), Setting, "a language model goes on from a prompt; use generate");
        if matches!(self.loss.loss, Loss::Output(_)) {
            bail!(Setting, "a prediction is of the model's output, and not of its loss; leave out --loss-output");
        }
        let (loader, settings) = self.prepare(loader)?;
        let recorded = record_adapted(self.lora.as_ref(), &*self.model, settings, |graph| {
            let mut batch = Batch::new(graph.clone(), &loader, &self.loss.loss)?;
            batch.is_for_prediction = true;
            let output = forward(&*self.model, &self.loss, &mut batch)?;
            check_given(graph);
            let (tensor, answer) = answer(&batch, &output)?;
            Ok(Recorded { graph: graph.clone(), tensor, answer })
        })?;
        Ok((loader, recorded))
    }

    /// Gives the number of samples.
    fn each_batch(
        &mut self,
        loader: &DataLoader,
        recorded: &Recorded,
        take: &mut dyn FnMut(&Array) -> Result<()>,
    ) -> Result<usize> {
        let Recorded { graph, tensor, .. } = recorded;
        let program = graph.finish()?;
        if self.layout.is_auto() {
            let program = program.main.fetching(&[tensor.value_in(graph)?])?;
            self.layout = self.layout.choose(&Workload { program, loader, needs_whole_batches: false })?;
            (self.observer)(&Event::Layout { flags: self.layout.flags() });
        }
        let mut executor = Executor::unsettled(&self.layout)?;
        if executor.job().ranks() > 1 {
            let names = graph.declared().into_iter().map(|mut weight| weight.names.swap_remove(0)).collect();
            let model = facts([
                ("weights", identity::of_weights(&program, &names)?),
                ("program", identity::of_program(&program)),
            ]);
            executor.job().agree(&[loader.facts()?, model, identity::of_layout(&self.layout)].concat())?;
        }
        let warnings = graph.state().warnings.clone();
        self.warn([warnings, self.layout.warnings(&executor)].concat());

        let mut scope = executor.start(&program)?;
        loader.start(&mut scope)?;
        let mut samples = 0;
        while let Outcome::Fetched(values) = executor.run_unsettled(&program, &mut scope, &[], &[tensor])? {
            take(&values[0])?;
            samples += values[0].shape()[0];
        }
        self.warn(executor.take_warnings());
        Ok(samples)
    }
}

/// What a prediction is made from, and what kind it is.
fn answer(batch: &Batch, output: &Tensor) -> Result<(Tensor, Answer)> {
    let shape = output.shape();
    let sizes: Option<Vec<usize>> = shape.iter().skip(1).map(|dim| dim.fixed()).collect();
    let Some(sizes) = sizes.filter(|_| shape.first() == Some(&BATCH)) else {
        bail!(
            Setting,
            "a prediction needs an output of one size for each sample, but the model's is {}; choose another with --model-output",
            output.ty()
        )
    };
    let width = sizes.iter().product::<usize>();
    if *batch.loss == Loss::Mse || (*batch.loss == Loss::CrossEntropy && width == 1) {
        return Ok((output.clone(), Answer::Numbers));
    }

    let logits = logits(batch, output)?;
    let sizes = Vec::from_iter(logits.shape()[1..].iter().filter_map(|dim| dim.fixed()));
    if *batch.loss == Loss::Bce {
        return match sizes[..] {
            [height, width] | [1, height, width] | [height, width, 1] if height.min(width) > 1 => {
                Ok((marked(&logits.greater(0)?, &logits)?, Answer::Mask([height, width])))
            }
            _ if width == 1 => {
                let logit = logits.reshape(&[BATCH, 1.into()])?;
                Ok((Tensor::concat(&[&(-&logit)?, &logit], 1)?.sigmoid()?, Answer::Class(2)))
            }
            _ => Ok((logits.sigmoid()?, Answer::Chances(width))),
        };
    }
    let answer = match sizes[..] {
        [classes] => return Ok((logits.softmax(-1)?, Answer::Class(classes))),
        [height, width, ..=256] => Answer::Mask([height, width]),
        _ => Answer::Numbers,
    };
    Ok((marked(&logits.argmax(-1)?, &logits.max(&[-1])?)?, answer))
}

/// Classes as floats, with NaN where the logits that they come from are not finite.
fn marked(classes: &Tensor, logits: &Tensor) -> Result<Tensor> {
    classes.cast(DType::F32)? + (logits.cast(DType::F32)? * 0)?
}
