//! Folders of JPEG and PNG files. An image is read each time that a batch has it, and the images of a batch in parallel.

#[cfg(feature = "images")]
mod codec;
mod listing;
mod recipe;
mod region;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

pub use listing::{Listing, is_image, split};
use polyreme_core::random::Draws;
use polyreme_core::reader::{Assemble, Dataset, DrawsOf, Field, resize};
use polyreme_core::{Array, DType, Result, ensure};
use rayon::prelude::*;
pub use recipe::{Input, Normalization, Recipe, Wishes};
pub(crate) use region::Region;

#[cfg(not(feature = "images"))]
use crate::absent::codec;
use crate::table::LabelColumn;

/// So many files tell what all are like.
const EXAMPLES: usize = 32;

/// The side that a model gets if nothing else says, and the longest that images keep if all have one size.
const USUAL_SIDE: usize = 224;
const LONGEST_KEPT: usize = 512;

/// Bytes, row after row, with the channels of a pixel side by side.
pub(crate) struct Raster<T> {
    pub width: usize,
    pub height: usize,
    pub values: Vec<T>,
}

/// Images as the field `x`, and perhaps their masks. Clones share the listing.
#[derive(Clone)]
pub struct Images {
    listing: Arc<Listing>,
    wishes: Wishes,
    recipe: Recipe,
    fields: Vec<Field>,
}

impl Images {
    /// The masks are the field called `label`.
    pub fn new(listing: Listing, label: &str, wishes: Wishes) -> Result<Self> {
        let examples = || (0..listing.files.len()).step_by(listing.files.len().div_ceil(EXAMPLES));
        let sizes =
            examples().map(|row| codec::size(&listing.root.join(&listing.files[row]))).collect::<Result<Vec<_>>>()?;
        let is_kept = sizes.iter().all(|&size| size == sizes[0] && size[0].max(size[1]) <= LONGEST_KEPT);
        let size = if is_kept { sizes[0] } else { [USUAL_SIDE; 2] };

        let mut fields = vec![Field::new("x", DType::F32, &[])];
        let mut white_is_one = false;
        if let Some(masks) = &listing.masks {
            fields.push(Field::new(label, DType::I64, &[]));
            let mut has_white = false;
            let mut has_grey = false;
            for row in examples() {
                let mask = codec::mask(&listing.root.join(&masks[row]))?;
                has_white |= mask.values.contains(&255);
                has_grey |= mask.values.iter().any(|value| ![0, 255].contains(value));
            }
            white_is_one = has_white && !has_grey;
        }

        let shorter_side = listing.masks.is_none().then_some(size[0].min(size[1]));
        let recipe =
            Recipe { size, shorter_side, channels: 3, channels_last: false, normalization: None, white_is_one };
        Self { listing: Arc::new(listing), wishes, recipe, fields }.for_model(None, None)
    }

    /// As a model takes them, and as it has been trained on others, but for the user's wishes.
    pub fn for_model(&self, input: Option<Input>, trained: Option<&Recipe>) -> Result<Self> {
        let mut recipe = trained.unwrap_or(&self.recipe).clone();
        if self.has_masks() && recipe.shorter_side.take().is_some() {
            recipe.white_is_one = self.recipe.white_is_one;
        }
        Ok(self.with_recipe(recipe.adjusted(input, &self.wishes)?))
    }

    /// Exactly as a recipe says.
    pub fn with_recipe(&self, recipe: Recipe) -> Self {
        let mut fields = self.fields.clone();
        fields[0].shape = recipe.shape().into();
        if let Some(masks) = fields.get_mut(1) {
            masks.shape = recipe.size.into();
        }
        Self { recipe, fields, ..self.clone() }
    }

    /// Without what is done by chance.
    pub fn unaugmented(&self) -> Self {
        Self { wishes: Wishes { crops: false, flips: false, ..self.wishes.clone() }, ..self.clone() }
    }

    /// What is done to them.
    pub fn recipe(&self) -> &Recipe {
        &self.recipe
    }

    /// Whether each has a mask.
    pub fn has_masks(&self) -> bool {
        self.listing.masks.is_some()
    }

    /// Their classes, if they lie in folders of those.
    pub fn labels(&self, name: &str) -> Result<Option<LabelColumn>> {
        let classes = self.listing.classes.as_ref();
        classes.map(|classes| LabelColumn::of_positions(name, classes.names.clone(), &classes.rows)).transpose()
    }

    /// The path of one, from the folder on.
    pub fn file(&self, row: usize) -> &Path {
        &self.listing.files[row]
    }

    /// What decides their batches. Checkpoints hold it, so its wording must not change.
    pub fn description(&self) -> String {
        let mut crc = crc32fast::Hasher::new();
        for file in &self.listing.files {
            crc.update(file.as_os_str().as_encoded_bytes());
        }
        let recipe = serde_json::to_string(&self.recipe).expect("only numbers");
        format!(
            "names with checksum {:08x}, {recipe}, crops {}, flips {}",
            crc.finalize(),
            self.wishes.crops,
            self.wishes.flips
        )
    }

    /// The classes that a model gives the pixels of an image, at the size of that image if it has got all of it.
    pub fn full_mask(&self, row: usize, mask: Mask) -> Result<Mask> {
        if self.recipe.shorter_side.is_some() {
            return Ok(mask);
        }
        let image = codec::image(&self.listing.root.join(self.file(row)), 1)?;
        let size = [image.height, image.width];
        let raster = Raster { height: mask.size[0], width: mask.size[1], values: mask.classes };
        Ok(Mask { size, classes: Region::whole(mask.size).sample(&raster, size) })
    }

    fn load(&self, row: usize, mut draws: Option<Draws>, x: &mut [f32], labels: Option<&mut [i64]>) -> Result<()> {
        let Recipe { size, shorter_side, channels, .. } = self.recipe;
        let path = self.listing.root.join(self.file(row));
        let image = codec::image(&path, channels)?;
        let own = [image.height, image.width];
        let drawn = draws.as_mut().filter(|_| self.wishes.crops).and_then(|draws| Region::drawn(own, draws));
        let region =
            drawn.or(shorter_side.map(|shorter| Region::centre(own, shorter, size))).unwrap_or(Region::whole(own));
        let flips = self.wishes.flips && draws.is_some_and(|mut draws| draws.uniform() < 0.5);

        let mut bytes = codec::resize(&image, region, size)
            .map_err(|error| error.context(format!("cannot read {}", path.display())))?;
        if flips {
            for line in bytes.chunks_exact_mut(size[1] * channels) {
                line.reverse();
                line.chunks_exact_mut(channels).for_each(<[u8]>::reverse);
            }
        }
        self.recipe.write(&bytes, x);

        let Some(labels) = labels else { return Ok(()) };
        let mask = self.mask(row)?;
        ensure!(
            [mask.height, mask.width] == own,
            Data,
            "{} is {} by {} when it is upright, but its mask is {} by {}; give both one size",
            path.display(),
            image.width,
            image.height,
            mask.width,
            mask.height
        );
        self.write_labels(&region.sample(&mask, size), labels);
        if flips {
            labels.chunks_exact_mut(size[1]).for_each(<[i64]>::reverse);
        }
        Ok(())
    }

    fn mask(&self, row: usize) -> Result<Raster<u16>> {
        codec::mask(&self.listing.root.join(&self.listing.masks.as_ref().expect("it has their field")[row]))
    }

    fn write_labels(&self, values: &[u16], labels: &mut [i64]) {
        for (label, &value) in labels.iter_mut().zip(values) {
            *label = if self.recipe.white_is_one && value == 255 { 1 } else { value.into() };
        }
    }
}

/// The first error in the order of the rows, whichever thread has found it.
fn first_error(results: impl IndexedParallelIterator<Item = Result<()>>) -> Result<()> {
    results.collect::<Vec<_>>().into_iter().collect()
}

impl Dataset for Images {
    fn fields(&self) -> &[Field] {
        &self.fields
    }

    fn len(&self) -> usize {
        self.listing.files.len()
    }

    fn gather(&self, field: usize, rows: &[usize], batch: &mut Array) -> Result<()> {
        let len = self.fields[field].shape.iter().product();
        if field == 0 {
            return first_error(
                batch.as_mut_slice()?.par_chunks_mut(len).zip(rows).map(|(x, &row)| self.load(row, None, x, None)),
            );
        }
        first_error(batch.as_mut_slice()?.par_chunks_mut(len).zip(rows).map(|(labels, &row)| {
            let mask = self.mask(row)?;
            self.write_labels(&Region::whole([mask.height, mask.width]).sample(&mask, self.recipe.size), labels);
            Ok(())
        }))
    }
}

impl Assemble for Images {
    fn assemble(&self, all: &[usize], own: Range<usize>, draws: &DrawsOf, batch: &mut Vec<Array>) -> Result<()> {
        let rows = &all[own];
        resize(batch, &self.fields, rows.len())?;
        let (x, masks) = batch.split_first_mut().expect("it has a field");
        let pixels = self.recipe.size[0] * self.recipe.size[1];
        let labels: Vec<Option<&mut [i64]>> = match masks.first_mut() {
            Some(masks) => masks.as_mut_slice()?.chunks_mut(pixels).map(Some).collect(),
            None => rows.iter().map(|_| None).collect(),
        };
        let samples = x.as_mut_slice()?.par_chunks_mut(pixels * self.recipe.channels).zip(labels).zip(rows);
        first_error(samples.map(|((x, labels), &row)| self.load(row, Some(draws(row)), x, labels)))
    }
}

/// A class for each pixel.
pub struct Mask {
    /// The height and the width.
    pub size: [usize; 2],
    /// Row after row.
    pub classes: Vec<u8>,
}

impl Mask {
    /// Writes a PNG file.
    pub fn write(&self, path: &Path) -> Result<()> {
        codec::write_mask(self, path)
    }
}
