//! Tables of features, and of sentences.

use std::sync::Arc;

use polyreme_core::{bail, ensure, error};
use polyreme_formats::sentences::{Sentences, Tokenizing, read_tokenizer};
use polyreme_formats::table::{self, Choice, Columns, Legend, Role, Table, key};

use super::Opener;
use crate::data::globs::Globs;
use crate::data::view::{Inputs, View};
use crate::{Data, DataOptions, Result};

/// The most tokens of a sentence, unless the user says. It is what BERT and its kin take.
const USUAL_CONTEXT: usize = 512;

impl Opener<'_> {
    pub(super) fn open_table(&self) -> Result<Data> {
        if let Some(tokenizing) = self.tokenizing()? {
            return self.open_sentences(tokenizing);
        }
        match &self.options.saved.legend {
            Some(legend) => self.open_like(legend),
            None => self.open_new(),
        }
    }

    fn read(&self, known: &[String], allows_gaps: bool, role: &dyn Fn(&str) -> Role) -> Result<Columns> {
        let role = |name: &str| if self.ignored.matches(name) { Role::Ignored } else { role(name) };
        let is_for_prediction = self.options.is_for_prediction;
        table::read_columns(
            self.path,
            &Choice { label: self.label, role: &role, known, allows_gaps, is_for_prediction },
        )
    }

    fn of_table(&self, mut columns: Columns, make: impl FnOnce(Columns) -> Result<Table>) -> Result<Data> {
        let carried = std::mem::take(&mut columns.carried).into();
        let table = make(columns).map_err(|error| self.unreadable(error))?;
        let data = self.name(table.arrays()?);
        Ok(Data { table: Some(table), carried, ..data })
    }

    fn open_new(&self) -> Result<Data> {
        let how = self.options.preparing;
        let categorical = Globs::new(&self.options.categorical, self.label)?;
        let columns =
            self.read(&[], how.fills, &|name| if categorical.matches(name) { Role::Category } else { Role::Number })?;
        let mut data = self.of_table(columns, |columns| Table::new(columns, how))?;
        for glob in categorical.unused() {
            data.warn_in_training(format!(
                "--categorical {glob:?} matches no feature of {data}, which has {:?}",
                data.names()
            ));
        }
        Ok(Data { preparing: Some(how), ..data })
    }

    /// As the table that a model has been trained on.
    fn open_like(&self, legend: &Legend) -> Result<Data> {
        let role = |name: &str| {
            let wanted = key(name);
            let Some(position) = legend.columns.iter().position(|column| *column == wanted) else { return Role::Spare };
            let has_categories = legend.preparation.get(position).is_some_and(|own| !own.categories.is_empty());
            if has_categories { Role::Category } else { Role::Number }
        };
        let has_seen_gaps =
            legend.preparation.iter().any(|own| own.fill.is_some() || own.categories.contains(&String::new()));
        let columns = self.read(&legend.columns, has_seen_gaps || self.options.preparing.fills, &role)?;
        let mut data = self.of_table(columns, |columns| Table::like(columns, legend))?;
        if self.options.preparing.standardizes {
            data.warn_if_unscaled(legend);
        }
        Ok(data)
    }

    fn tokenizing(&self) -> Result<Option<Tokenizing>> {
        let DataOptions { tokenizer, text, context, saved, .. } = self.options;
        let saved = saved.sentences.as_ref();
        let given = tokenizer.as_deref().map(read_tokenizer).transpose()?;
        let tokenizer = given.or(saved.map(|saved| saved.tokenizer.clone()));
        let mut columns = Vec::from_iter(text.iter().map(|name| key(name)));
        if let Some(saved) = saved.filter(|_| columns.is_empty()) {
            columns.clone_from(&saved.columns);
        }
        let tokenizer = match (tokenizer, columns.len()) {
            (None, 0) => return Ok(None),
            (None, _) => bail!(Setting, "--text needs --tokenizer, the tokenizer.json of the model"),
            (Some(_), 0) => bail!(Setting, "--tokenizer needs --text, the name of the column of sentences"),
            (Some(tokenizer), count) => {
                ensure!(count <= 2, Setting, "a model takes one sentence or a pair, but --text names {count} columns");
                tokenizer
            }
        };
        let context = context.or(saved.map(|saved| saved.context)).unwrap_or(USUAL_CONTEXT);
        Ok(Some(Tokenizing { columns, context, tokenizer }))
    }

    fn open_sentences(&self, tokenizing: Tokenizing) -> Result<Data> {
        let role = |name: &str| if tokenizing.columns.contains(&key(name)) { Role::Sentence } else { Role::Spare };
        let Columns { labels, sentences, carried, spare, .. } = self.read(&tokenizing.columns, false, &role)?;
        let column = |wanted: &String| {
            let found = sentences.iter().find(|text| key(&text.name) == *wanted).cloned();
            found.ok_or_else(|| {
                error!(Data, "it has no column {wanted:?} of sentences; choose among {spare:?} with --text")
            })
        };
        let texts =
            tokenizing.columns.iter().map(column).collect::<Result<_>>().map_err(|error| self.unreadable(error))?;
        let sentences = Sentences::new(texts, tokenizing, false)?;
        let lacks_labels = labels.is_none().then_some("name their column with --label");
        let data = self.of_view(View::of(Inputs::Sentences(Arc::new(sentences)), labels))?;
        Ok(Data { carried: carried.into(), lacks_labels, ..data })
    }
}
