//! The part of an image that a model gets.

use polyreme_core::random::Draws;

use super::Raster;

/// Each pair has the vertical first. They count pixels of the image, and need not be whole.
#[derive(Clone, Copy)]
pub(crate) struct Region {
    pub start: [f64; 2],
    pub size: [f64; 2],
}

impl Region {
    pub fn whole(image: [usize; 2]) -> Self {
        Self { start: [0.0; 2], size: image.map(|size| size as f64) }
    }

    /// As torchvision's `Resize(shorter)` and then `CenterCrop(target)`. A target that is no square is always covered.
    pub fn centre(image: [usize; 2], shorter: usize, target: [usize; 2]) -> Self {
        let least = image[0].min(image[1]);
        let mut resized = image.map(|size| size * shorter / least);
        for axis in 0..2 {
            if resized[axis] < target[axis] {
                resized = image.map(|size| (size * target[axis]).div_ceil(image[axis]));
            }
        }
        let mut region = Self::whole(image);
        for axis in 0..2 {
            let scale = image[axis] as f64 / resized[axis] as f64;
            region.start[axis] = ((resized[axis] - target[axis]) as f64 / 2.0).round_ties_even() * scale;
            region.size[axis] =
                (target[axis] as f64 * scale).min((image[axis] as f64 - region.start[axis]).next_down());
        }
        if resized == target { Self::whole(image) } else { region }
    }

    /// As torchvision's `RandomResizedCrop`: 8 to 100% of the area, at most a third longer one way than the other.
    pub fn drawn(image: [usize; 2], draws: &mut Draws) -> Option<Self> {
        const ATTEMPTS: usize = 10;
        (0..ATTEMPTS).find_map(|_| {
            let area = (image[0] * image[1]) as f64 * (0.08 + 0.92 * f64::from(draws.uniform()));
            let aspect = (4f64 / 3.0).powf(2.0 * f64::from(draws.uniform()) - 1.0);
            let size = [area / aspect, area * aspect].map(|square| square.sqrt().round().max(1.0));
            let spare = [image[0].checked_sub(size[0] as usize)?, image[1].checked_sub(size[1] as usize)?];
            Some(Self { start: spare.map(|spare| draws.below(spare + 1) as f64), size })
        })
    }

    /// Each pixel of the target takes the one that its middle falls in.
    pub fn sample<T: Copy>(self, raster: &Raster<T>, target: [usize; 2]) -> Vec<T> {
        let nearest = |axis: usize, size: usize| {
            let step = self.size[axis] / target[axis] as f64;
            Vec::from_iter(
                (0..target[axis]).map(|at| ((self.start[axis] + (at as f64 + 0.5) * step) as usize).min(size - 1)),
            )
        };
        let [rows, columns] = [nearest(0, raster.height), nearest(1, raster.width)];
        rows.iter()
            .flat_map(|row| columns.iter().map(move |column| raster.values[row * raster.width + column]))
            .collect()
    }
}
