//! Whether the names of the data's classes can be told to stand for a model's outputs.

use polyreme_core::ensure;
use polyreme_formats::table::{LabelColumn, list_classes};

use super::trained::Origin;
use crate::{Data, Graph, Result};

impl Data {
    pub(super) fn warn_of_merged_classes(mut self) -> Self {
        let merged = self.label_column().map_or(Vec::new(), LabelColumn::merged);
        if let [[one, other], rest @ ..] = &merged[..] {
            let others = if rest.is_empty() { String::new() } else { format!(", as do {} more pairs", rest.len()) };
            let warning = format!(
                "the labels {one:?} and {other:?} in {self} count as one class{others}; if they are different, \
                 give them names that differ in more than letter case and spaces"
            );
            self.warn(warning);
        }
        self
    }

    /// Refuses more names than the model has classes, and warns where it may number them otherwise than the table.
    pub(crate) fn check_classes(&self, graph: &Graph, classes: usize) -> Result<()> {
        let Some(labels) = self.label_column().filter(|labels| !labels.classes.is_empty()) else { return Ok(()) };
        let names = &labels.keys();
        ensure!(
            names.len() <= classes,
            Data,
            "{self} names {} classes, but the model has {classes}: {}\n  correct the labels, or use a model with an \
             output for each class",
            names.len(),
            list_classes(names)
        );

        let origin = self.trained.map(|trained| trained.origin);
        let doubt = match (origin, labels.reordered()) {
            (Some(Origin::Named), _) => return Ok(()),
            _ if names.len() < classes => format!("{self} names {} of the model's {classes} classes", names.len()),
            (Some(Origin::Arrays), _) => format!("{self} names its classes, but the model was trained on numbers"),
            (Some(Origin::Unknown), Some([first, second])) => {
                format!("the class {first:?} of {self} comes before {second:?} here, but after it in Python's order")
            }
            _ => return Ok(()),
        };
        graph.warn(format!(
            "{doubt}; they are taken as {}\n  if the model numbers them otherwise, write its numbers as the labels",
            list_classes(names)
        ));
        Ok(())
    }
}
