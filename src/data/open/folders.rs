//! Folders of IDX files, and of images.

use std::path::Path;

use polyreme_core::error;
use polyreme_formats::idx::{self, Part};
use polyreme_formats::images::{self, Images, Listing};

use super::Opener;
use crate::data::view::{Inputs, View};
use crate::{Data, Result};

impl Opener<'_> {
    pub(super) fn open_folder(&self) -> Result<Data> {
        let part = |part| -> Result<Option<Data>> {
            let arrays = idx::read(self.path, part, self.label)?;
            Ok(arrays.map(|arrays| Data { has_pixels: arrays.has_pixels(), ..self.name(arrays) }))
        };
        match (part(Part::Train)?, part(Part::Test)?) {
            (Some(train), test) => return Ok(Data { test: test.map(Box::new), ..train }),
            (None, Some(test)) => return Ok(test),
            (None, None) => {}
        }

        let Some((training, test)) = images::split(self.path)? else { return self.open_images(self.path) };
        let test = test.map(|test| self.open_images(&test)).transpose()?;
        Ok(Data { test: test.map(Box::new), ..self.open_images(&training)? })
    }

    pub(super) fn open_images(&self, path: &Path) -> Result<Data> {
        let opener = Opener { path, ignored: self.ignored.clone(), ..*self };
        let mut listing =
            Listing::new(path, self.options.is_for_prediction).map_err(|error| opener.unreadable(error))?;
        if listing.is_empty() {
            return Err(opener.unreadable(error!(
                Data,
                "the folder has no JPEG or PNG files, and no IDX files such as train-images-idx3-ubyte.gz and \
                 train-labels-idx1-ubyte.gz"
            )));
        }
        let warnings = std::mem::take(&mut listing.warnings);

        let images = Images::new(listing, self.label, self.options.images.clone())?;
        let images = images.for_model(None, self.options.saved.images.as_ref())?;
        let labels = images.labels(self.label).map_err(|error| opener.unreadable(error))?;
        let advice = "put its images into a folder for each class, or into images/ beside masks/";
        let lacks_labels = (labels.is_none() && !images.has_masks()).then_some(advice);
        let mut data =
            Data { is_stored: false, lacks_labels, ..opener.of_view(View::of(Inputs::Images(images), labels))? };
        for warning in warnings {
            data.warn(warning);
        }
        if let [only] = data.classes() {
            data.warn_in_training(format!(
                "{data} has only the class {only:?}; name the folder that has one for each class"
            ));
        }
        Ok(data)
    }
}
