//! Reads an image or a mask, and writes a mask.

mod resize;

use std::io::{self, Cursor};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageReader};
use polyreme_core::{Error, Result, ensure, error};
pub(super) use resize::resize;

use super::{Mask, Raster};
use crate::file;

/// The most pixels of an image.
const MOST_PIXELS: u64 = 1 << 28;

fn damaged(cause: impl std::fmt::Display) -> Error {
    file::damaged("a JPEG or PNG image", cause)
}

fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let bytes = std::fs::read(path).map_err(|cause| error!(System, "{cause}"));
    bytes.and_then(|bytes| parse(&bytes)).map_err(|error| error.context(format!("cannot read {}", path.display())))
}

fn check_size(width: u32, height: u32) -> Result<()> {
    let pixels = u64::from(width) * u64::from(height);
    ensure!(
        (1..=MOST_PIXELS).contains(&pixels),
        Data,
        "it declares {width} by {height} pixels, and the limit is 2^28; shrink or remove it"
    );
    Ok(())
}

fn decoder(bytes: &[u8]) -> Result<impl ImageDecoder> {
    let decoder =
        ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(damaged)?.into_decoder().map_err(damaged)?;
    let (width, height) = decoder.dimensions();
    check_size(width, height)?;
    Ok(decoder)
}

/// The decoder fills what a JPEG file lacks with grey, so the marker of its end is looked for. A thumbnail has one too.
fn is_cut_short(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    let Some(mut rest) = bytes.strip_prefix(&[0xff, 0xd8]) else { return false };
    while let &[0xff, marker, high, low, ..] = rest
        && ![START_OF_SCAN, 0xff].contains(&marker)
    {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    !rest.windows(2).rev().any(|pair| pair == [0xff, 0xd9])
}

/// The height and the width that a file declares.
pub(super) fn size(path: &Path) -> Result<[usize; 2]> {
    let (width, height) = read(path, |bytes| Ok(decoder(bytes)?.dimensions()))?;
    Ok([height as usize, width as usize])
}

/// Upright, without transparency, and with one or three channels.
pub(super) fn image(path: &Path, channels: usize) -> Result<Raster<u8>> {
    read(path, |bytes| {
        let mut decoder = decoder(bytes)?;
        if is_cut_short(bytes) {
            return Err(damaged("it has no end"));
        }
        let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
        let mut image = DynamicImage::from_decoder(decoder).map_err(damaged)?;
        image.apply_orientation(orientation);
        let width = image.width() as usize;
        let height = image.height() as usize;
        let values = match channels {
            1 if image.color().has_color() => image.into_rgb8().pixels().map(|pixel| grey(pixel.0)).collect(),
            1 => image.into_luma8().into_raw(),
            _ => image.into_rgb8().into_raw(),
        };
        Ok(Raster { width, height, values })
    })
}

/// By the weights of ITU-R 601, as torchvision has it.
fn grey([red, green, blue]: [u8; 3]) -> u8 {
    ((299 * u32::from(red) + 587 * u32::from(green) + 114 * u32::from(blue) + 500) / 1000) as u8
}

/// The class of each pixel: its grey level, or its position in the palette.
pub(super) fn mask(path: &Path) -> Result<Raster<u16>> {
    read(path, |bytes| {
        ensure!(!bytes.starts_with(&[0xff, 0xd8]), Data, "a mask must be a PNG file, for JPEG changes its numbers");
        let mut reader = png::Decoder::new(Cursor::new(bytes)).read_info().map_err(damaged)?;
        check_size(reader.info().width, reader.info().height)?;
        let mut packed = vec![0; reader.output_buffer_size().ok_or_else(|| damaged("it is too large"))?];
        let frame = reader.next_frame(&mut packed).map_err(damaged)?;

        let width = frame.width as usize;
        let height = frame.height as usize;
        let bits = frame.bit_depth as usize;
        let samples = frame.color_type.samples();
        let sample = |line: &[u8], at: usize| match bits {
            16 => u16::from_be_bytes([line[2 * at], line[2 * at + 1]]),
            _ => u16::from(line[at * bits / 8] >> (8 - bits - at * bits % 8)) & ((1 << bits) - 1),
        };
        let mut values = Vec::with_capacity(width * height);
        for line in packed.chunks_exact(frame.line_size).take(height) {
            for first in (0..width).map(|pixel| pixel * samples) {
                let value = sample(line, first);
                let is_grey = samples < 3 || (sample(line, first + 1) == value && sample(line, first + 2) == value);
                ensure!(
                    is_grey,
                    Data,
                    "it has colours; save a mask with the number of each class as its grey level, or with a palette"
                );
                values.push(value);
            }
        }
        Ok(Raster { width, height, values })
    })
}

/// With a palette in which class 0 is black, and neighbouring classes differ well.
pub(super) fn write_mask(mask: &Mask, path: &Path) -> Result<()> {
    let palette = Vec::from_iter((0..=255u8).flat_map(|class| [203u8, 89, 151].map(|step| class.wrapping_mul(step))));
    file::write(path, |to| {
        let mut encoder = png::Encoder::new(to, mask.size[1] as u32, mask.size[0] as u32);
        encoder.set_color(png::ColorType::Indexed);
        encoder.set_palette(palette);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&mask.classes)?;
        writer.finish().map_err(io::Error::from)
    })
}
