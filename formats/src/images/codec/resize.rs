//! Resizes a part of an image.

use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::{FilterType, PixelTrait, ResizeAlg, ResizeOptions, Resizer, pixels};
use polyreme_core::{Result, error};

use crate::images::{Raster, Region};

/// Bilinear, with a filter that widens as it shrinks.
pub(crate) fn resize(image: &Raster<u8>, region: Region, target: [usize; 2]) -> Result<Vec<u8>> {
    let is_grey = image.values.len() == image.width * image.height;
    if is_grey {
        resize_as::<pixels::U8>(image, region, target)
    } else {
        resize_as::<pixels::U8x3>(image, region, target)
    }
}

fn resize_as<P: PixelTrait>(image: &Raster<u8>, region: Region, [height, width]: [usize; 2]) -> Result<Vec<u8>> {
    const FITS: &str = "the bytes are those of its pixels";
    let mut resized = vec![0; height * width * size_of::<P>()];
    let source = TypedImageRef::<P>::from_buffer(image.width as u32, image.height as u32, &image.values).expect(FITS);
    let mut target = TypedImage::<P>::from_buffer(width as u32, height as u32, &mut resized).expect(FITS);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
    let options = options.crop(region.start[1], region.start[0], region.size[1], region.size[0]);
    let done = Resizer::new().resize_typed(&source, &mut target, &options);
    done.map_err(|cause| error!(Data, "cannot resize it: {cause}"))?;
    Ok(resized)
}
