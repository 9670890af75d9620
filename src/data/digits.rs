//! The embedded digits, so that training works before there is any file.
//!
//! `digits.txt` is the test set of "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak, UCI
//! Machine Learning Repository, under CC BY 4.0, as scikit-learn ships it. Only its notation is changed: each line has
//! the 64 pixels, from 0 to 16, as one digit of base 17 each, and then the label.

use crate::{Array, Data, Result};

impl Data {
    /// The 1,797 handwritten digits of E. Alpaydin and C. Kaynak (CC BY 4.0), as `[1, 8, 8]` pixels from 0 to 1.
    /// Every fifth is held out as the test set.
    pub fn digits() -> Self {
        let part = |held_out: bool| -> Result<Self> {
            let lines = include_str!("digits.txt").lines().enumerate().filter(|(row, _)| (row % 5 == 4) == held_out);
            let rows: Vec<Vec<u32>> =
                lines.map(|(_, line)| line.chars().filter_map(|c| c.to_digit(17)).collect()).collect();
            let pixels: Vec<f32> = rows.iter().flat_map(|row| &row[..64]).map(|&pixel| pixel as f32 / 16.0).collect();
            let labels: Vec<i64> = rows.iter().map(|row| row[64].into()).collect();
            let arrays =
                [("x", Array::new(&[rows.len(), 1, 8, 8], &pixels)?), ("label", Array::new(&[rows.len()], &labels)?)];
            Ok(Self { source: "the digits".to_owned(), ..Self::from_arrays(arrays)? })
        };
        let [train, test] = [false, true].map(|held_out| part(held_out).expect("the embedded file is whole"));
        Self { test: Some(Box::new(test)), ..train }
    }
}
