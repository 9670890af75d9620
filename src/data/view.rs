//! Data that is put together: inputs, labels that are numbered apart from them, and a choice of the rows.

use std::ops::Range;
use std::sync::Arc;

use polyreme_core::reader::{Assemble, DrawsOf, Samples};
use polyreme_formats::Arrays;
use polyreme_formats::images::Images;
use polyreme_formats::sentences::Sentences;
use polyreme_formats::table::LabelColumn;

use super::Content;
use crate::{Array, Data, Dataset, Field, Result};

#[derive(Clone)]
pub(super) enum Inputs {
    Arrays(Arc<dyn Dataset>),
    Images(Images),
    Sentences(Arc<Sentences>),
}

#[derive(Clone)]
pub(super) struct View {
    pub inputs: Inputs,
    /// Of all rows. They are the last field.
    pub labels: Option<LabelColumn>,
    /// Unless it has all.
    pub rows: Option<Arc<[usize]>>,
}

impl View {
    pub fn of(inputs: Inputs, labels: Option<LabelColumn>) -> Self {
        Self { inputs, labels, rows: None }
    }

    fn inputs(&self) -> &dyn Dataset {
        match &self.inputs {
            Inputs::Arrays(arrays) => &**arrays,
            Inputs::Images(images) => images,
            Inputs::Sentences(sentences) => &**sentences,
        }
    }

    /// Which row of the inputs one of its own is.
    pub fn row(&self, row: usize) -> usize {
        self.rows.as_ref().map_or(row, |rows| rows[row])
    }

    pub fn samples(&self) -> Result<Samples> {
        let labels =
            self.labels.as_ref().map(|labels| Arrays::new([(labels.name.clone(), labels.array.clone().into())]));
        let labels = labels.transpose()?;
        let fields = self.inputs().fields().iter().chain(labels.iter().flat_map(Arrays::fields)).cloned().collect();
        let viewed = Arc::new(Viewed { view: self.clone(), labels, fields });
        Ok(if matches!(self.inputs, Inputs::Arrays(_)) { Samples::Indexed(viewed) } else { Samples::Assembled(viewed) })
    }
}

struct Viewed {
    view: View,
    labels: Option<Arrays>,
    fields: Vec<Field>,
}

impl Viewed {
    fn rows(&self, own: &[usize]) -> Vec<usize> {
        own.iter().map(|&row| self.view.row(row)).collect()
    }
}

impl Dataset for Viewed {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> usize {
        self.view.rows.as_ref().map_or(self.view.inputs().len(), |rows| rows.len())
    }

    fn gather(&self, field: usize, rows: &[usize], batch: &mut Array) -> Result<()> {
        match &self.labels {
            Some(labels) if field + 1 == self.fields.len() => labels.gather(0, &self.rows(rows), batch),
            _ => self.view.inputs().gather(field, &self.rows(rows), batch),
        }
    }
}

impl Assemble for Viewed {
    fn assemble(&self, all: &[usize], own: Range<usize>, draws: &DrawsOf, batch: &mut Vec<Array>) -> Result<()> {
        let rows = self.rows(all);
        batch.truncate(self.view.inputs().fields().len());
        match &self.view.inputs {
            Inputs::Images(images) => images.assemble(&rows, own.clone(), draws, batch)?,
            Inputs::Sentences(sentences) => sentences.assemble(&rows, own.clone(), draws, batch)?,
            Inputs::Arrays(_) => unreachable!("those are gathered"),
        }
        if let Some(labels) = &self.labels {
            let mut array = labels.fields()[0].zeros(own.len())?;
            labels.gather(0, &rows[own], &mut array)?;
            batch.push(array);
        }
        Ok(())
    }
}

impl Data {
    pub(super) fn with_view(self, view: View) -> Result<Self> {
        Ok(Self { samples: Content::Rows(view.samples()?), view: Some(view), recipe: None, ..self })
    }

    /// With other inputs of as many rows.
    pub(super) fn with_inputs(self, inputs: Inputs) -> Result<Self> {
        match self.view.clone() {
            Some(view) => self.with_view(View { inputs, ..view }),
            None => self.with_view(View::of(inputs, None)),
        }
    }

    pub(crate) fn images(&self) -> Option<&Images> {
        if let Inputs::Images(images) = &self.view.as_ref()?.inputs { Some(images) } else { None }
    }

    pub(crate) fn sentences(&self) -> Option<&Sentences> {
        if let Inputs::Sentences(sentences) = &self.view.as_ref()?.inputs { Some(sentences) } else { None }
    }

    /// Its labels, if they have been read as cells that may name classes.
    pub(crate) fn label_column(&self) -> Option<&LabelColumn> {
        let of_table = self.table.as_ref().and_then(|table| table.labels.as_ref());
        of_table.or_else(|| self.view.as_ref()?.labels.as_ref())
    }

    /// Which row of its file a sample is.
    pub(crate) fn row_in_file(&self, sample: usize) -> usize {
        self.view.as_ref().map_or(sample, |view| view.row(sample))
    }

    /// Without what its options do to images by chance.
    pub(super) fn unaugmented(self) -> Self {
        let Some(images) = self.images().map(Images::unaugmented) else { return self };
        self.with_inputs(Inputs::Images(images)).expect("its labels have been taken once already")
    }
}
