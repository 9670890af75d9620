//! What is done to each image, and how that follows from the user's wishes, the model and its earlier training.

use polyreme_core::{Result, ensure};
use serde::{Deserialize, Serialize};

/// The longest side that a model may get.
const LONGEST: usize = 1 << 14;

/// The mean that is subtracted from each channel, and the deviation that it is then divided by. One of each serves all.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Normalization {
    /// Of pixels from 0 to 1.
    pub means: Vec<f64>,
    /// Likewise.
    pub deviations: Vec<f64>,
}

/// What the user has asked for.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    /// What the shorter side goes to.
    pub size: Option<usize>,
    /// How the channels are normalised.
    pub normalization: Option<Normalization>,
    /// Whether a part is cut out at random.
    pub crops: bool,
    /// Whether half are mirrored.
    pub flips: bool,
}

/// What a model says of its input.
#[derive(Clone, Copy, Debug)]
pub struct Input {
    /// The height and the width, unless they are free.
    pub size: Option<[usize; 2]>,
    /// 1 or 3.
    pub channels: usize,
    /// Whether they are the last axis.
    pub channels_last: bool,
}

/// All that is done to an image, other than by chance. It is saved with the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Recipe {
    /// The height and the width that the model gets.
    pub size: [usize; 2],
    /// What the shorter side goes to, before the centre is cut out. Without it, the whole is stretched, as a mask needs.
    pub shorter_side: Option<usize>,
    /// 1 or 3.
    pub channels: usize,
    /// Whether they are the last axis.
    pub channels_last: bool,
    /// Without one, pixels run from 0 to 1.
    pub normalization: Option<Normalization>,
    /// Whether 255 in a mask is class 1.
    pub white_is_one: bool,
}

impl Recipe {
    /// This one as a model and then the user would have it.
    pub(super) fn adjusted(mut self, input: Option<Input>, wishes: &Wishes) -> Result<Self> {
        let fixed = input.and_then(|input| input.size);
        if let Some(input) = input {
            self.channels = input.channels;
            self.channels_last = input.channels_last;
        }
        if let Some(size) = fixed.or(wishes.size.map(|side| [side; 2])).filter(|&size| size != self.size) {
            self.size = size;
            self.shorter_side = self.shorter_side.map(|_| size[0].min(size[1]));
        }
        if let Some(side) = wishes.size {
            let [height, width] = self.size;
            let fits = if self.shorter_side.is_some() { side >= height.min(width) } else { side == height.min(width) };
            ensure!(
                fits,
                Setting,
                "the model takes images of {height} by {width}, so --image-size cannot be {side}; leave it out"
            );
            self.shorter_side = self.shorter_side.map(|_| side);
        }
        self.normalization = wishes.normalization.clone().or(self.normalization);
        self.check().map(|()| self)
    }

    fn check(&self) -> Result<()> {
        for side in self.size.into_iter().chain(self.shorter_side) {
            ensure!((1..=LONGEST).contains(&side), Setting, "the side of an image is 1 to {LONGEST}, not {side}");
        }
        let channels = self.channels;
        ensure!([1, 3].contains(&channels), Setting, "images have 1 or 3 channels, but the model takes {channels}");
        let Some(Normalization { means, deviations }) = &self.normalization else { return Ok(()) };
        let fits = [means, deviations].iter().all(|numbers| [1, channels].contains(&numbers.len()));
        ensure!(
            fits,
            Setting,
            "the model takes {channels} channels; give --normalize one mean and deviation, or one for each"
        );
        let is_sound =
            means.iter().chain(deviations).all(|number| number.is_finite()) && deviations.iter().all(|&own| own > 0.0);
        ensure!(is_sound, Setting, "--normalize needs finite means, and deviations above 0");
        ensure!(
            means.iter().all(|&mean| mean <= 1.0),
            Setting,
            "pixels run from 0 to 1, so divide the numbers of --normalize by 255"
        );
        Ok(())
    }

    /// The shape of one image.
    pub(super) fn shape(&self) -> [usize; 3] {
        let [height, width] = self.size;
        if self.channels_last { [height, width, self.channels] } else { [self.channels, height, width] }
    }

    /// Writes the numbers of an image that has been resized.
    pub(super) fn write(&self, bytes: &[u8], to: &mut [f32]) {
        let pixels = self.size[0] * self.size[1];
        for channel in 0..self.channels {
            let own = |numbers: &[f64]| numbers[channel % numbers.len()] as f32;
            let [mean, deviation] =
                self.normalization.as_ref().map_or([0.0, 1.0], |all| [own(&all.means), own(&all.deviations)]);
            let numbers: [f32; 256] = std::array::from_fn(|byte| (byte as f32 / 255.0 - mean) / deviation);
            let (first, step) = if self.channels_last { (channel, self.channels) } else { (channel * pixels, 1) };
            for (to, pixel) in to[first..].iter_mut().step_by(step).zip(bytes.chunks_exact(self.channels)) {
                *to = numbers[usize::from(pixel[channel])];
            }
        }
    }
}
