//! The cells of a file of predictions.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use polyreme_core::ensure;
use polyreme_formats::file;
use polyreme_formats::images::Mask;

use crate::{Array, DType, Data, Result};

/// Up to so many classes each get a column with their probability.
const LISTED: usize = 100;

/// What the numbers of one sample are.
#[derive(Clone, Copy)]
pub(super) enum Answer {
    /// The probabilities of so many classes.
    Class(usize),
    /// Those of so many outputs that are each true or false.
    Chances(usize),
    /// The class of each pixel.
    Mask([usize; 2]),
    /// They are written as they are.
    Numbers,
}

pub(super) struct Rows<'a> {
    data: &'a Data,
    answer: Answer,
    classes: Vec<String>,
    /// The folder that the file is in, and the name of the one for masks.
    folder: &'a Path,
    masks: PathBuf,
    written_masks: HashSet<PathBuf>,
    samples: usize,
}

impl<'a> Rows<'a> {
    pub fn new(data: &'a Data, answer: Answer, classes: Vec<String>, path: &'a Path) -> Self {
        let masks = format!("{}-masks", path.file_stem().unwrap_or_default().to_string_lossy()).into();
        Self { data, answer, classes, folder: file::folder_of(path), masks, written_masks: HashSet::new(), samples: 0 }
    }

    fn class(&self, number: usize) -> String {
        self.classes.get(number).cloned().unwrap_or_else(|| number.to_string())
    }

    pub fn header(&self) -> Vec<String> {
        let mut own = vec!["prediction".to_owned()];
        if let Answer::Class(_) = self.answer {
            own.push("probability".to_owned());
        }
        if let Answer::Class(classes @ ..=LISTED) | Answer::Chances(classes) = self.answer {
            own.extend((0..classes).map(|class| format!("probability_{}", self.class(class))));
        }

        let mut header = Vec::from_iter(self.data.images().map(|_| "file".to_owned()));
        for column in self.data.carried.iter() {
            let mut name = column.name.clone();
            while own.iter().chain(&header).any(|other| other.eq_ignore_ascii_case(&name)) {
                name.push_str("_input");
            }
            header.push(name);
        }
        [header, own].concat()
    }

    /// Those of the next batch.
    pub fn of(&mut self, batch: &Array) -> Result<Vec<Vec<String>>> {
        let numbers = batch.to_f64s();
        let width = numbers.len() / batch.shape()[0];
        let mut rows = Vec::new();
        for own in (0..batch.shape()[0]).map(|sample| &numbers[sample * width..][..width]) {
            ensure!(
                own.iter().all(|number| number.is_finite()),
                Diverged,
                "the model's output for {} of {} is not finite, so nothing is written; is that sample unlike the training data?",
                self.data.describe(self.samples),
                self.data
            );
            let row = self.data.row_in_file(self.samples);
            let mut cells = Vec::from_iter(self.data.images().map(|images| images.file(row).display().to_string()));
            cells.extend(self.data.carried.iter().map(|column| column.cells[row].clone()));
            cells.extend(self.answers(row, own, batch.dtype())?);
            rows.push(cells);
            self.samples += 1;
        }
        Ok(rows)
    }

    fn answers(&mut self, row: usize, numbers: &[f64], dtype: DType) -> Result<Vec<String>> {
        // Each type gets the digits that it needs.
        let text = |&number: &f64| if dtype == DType::F32 { (number as f32).to_string() } else { number.to_string() };
        Ok(match self.answer {
            Answer::Class(classes) => {
                let best =
                    (0..classes).fold(0, |best, class| if numbers[class] > numbers[best] { class } else { best });
                let listed = numbers.iter().filter(|_| classes <= LISTED).map(text);
                [self.class(best), text(&numbers[best])].into_iter().chain(listed).collect()
            }
            Answer::Chances(outputs) => {
                let likely = Vec::from_iter(
                    (0..outputs).filter(|&output| numbers[output] > 0.5).map(|output| self.class(output)),
                );
                [likely.join(" ")].into_iter().chain(numbers.iter().map(text)).collect()
            }
            Answer::Mask(size) => {
                vec![self.write_mask(row, Mask { size, classes: numbers.iter().map(|&class| class as u8).collect() })?]
            }
            Answer::Numbers => vec![Vec::from_iter(numbers.iter().map(text)).join(" ")],
        })
    }

    /// Gives its path, from the folder of the predictions on.
    fn write_mask(&mut self, row: usize, mut mask: Mask) -> Result<String> {
        let mut name = PathBuf::from(row.to_string());
        if let Some(images) = self.data.images() {
            mask = images.full_mask(row, mask)?;
            name = images.file(row).to_owned();
        }
        // Two images may differ only in their extension.
        let mut own = self.masks.join(name).with_extension("png");
        while !self.written_masks.insert(own.clone()) {
            own.as_mut_os_string().push(".png");
        }

        let path = self.folder.join(&own);
        let folder = file::folder_of(&path);
        std::fs::create_dir_all(folder).map_err(|cause| file::unwritable(folder, cause))?;
        mask.write(&path)?;
        Ok(own.display().to_string())
    }
}
