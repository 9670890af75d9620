//! Holds a function's gradient against finite differences.

use polyreme_core::ensure;
use polyreme_core::random::Key;

use crate::{Array, DType, Result, Tensor};

/// Of a larger input, so many elements are tried.
const TRIED: usize = 256;

/// Checks the gradient of `function` at some inputs, as one does for a [`CustomOp`](crate::CustomOp). The error names the
/// first element that differs. Inputs of `f64` are held to 1e-6 of the largest slope, those of `f32` to 1%, and others are left
/// as they are. Keep away from kinks.
///
/// ```
/// use polyreme::{Array, check_gradient};
///
/// check_gradient(|x| x[0].tanh()? * &x[1], &[Array::new(&[2], &[0.5, -1.0])?, Array::scalar(3f64)])?;
/// assert!(check_gradient(|x| x[0].detach()? * &x[0], &[Array::scalar(3f64)]).is_err());
/// # Ok::<(), polyreme::Error>(())
/// ```
pub fn check_gradient(function: impl Fn(&[Tensor]) -> Result<Tensor>, inputs: &[Array]) -> Result<()> {
    let is_checked = |input: &Array| matches!(input.dtype(), DType::F32 | DType::F64);
    ensure!(
        inputs.iter().any(is_checked),
        Invalid,
        "a gradient is checked for inputs of f32 or f64, and there is none"
    );
    // Each element of the output gets a weight of its own, so that no two mistakes cancel.
    let total = |inputs: &[Tensor]| {
        let output = function(inputs)?.cast(DType::F64)?;
        let shape = output.ty().shape.sizes();
        let weights = (0..output.ty().elements() as u64).map(|at| 0.5 + f64::from(Key::new(0).uniform(at)));
        (output * Tensor::from(Array::new(&shape, &Vec::from_iter(weights))?))?.sum_all()
    };

    let plain = Vec::from_iter(inputs.iter().cloned().map(Tensor::from));
    for (number, input) in inputs.iter().enumerate().filter(|(_, input)| is_checked(input)) {
        let mut tensors = plain.clone();
        tensors[number] = tensors[number].requires_grad()?;
        let slopes = total(&tensors)?.gradients(&[&tensors[number]])?[0].to_array()?.to_f64s();
        let largest = slopes.iter().fold(1e-3, |largest: f64, slope| largest.max(slope.abs()));
        let (step, tolerance) = if input.dtype() == DType::F64 { (1e-5, 1e-6) } else { (4e-3, 1e-2) };

        for at in (0..slopes.len()).step_by(slopes.len().div_ceil(TRIED).max(1)) {
            let mut moved = |by: f64| {
                let mut numbers = input.to_f64s();
                numbers[at] += by * numbers[at].abs().max(1.0);
                let array = Array::from_f64s(input.dtype(), input.shape(), &numbers)?;
                let position = array.to_f64s()[at];
                tensors[number] = array.into();
                Ok::<_, crate::Error>([position, total(&tensors)?.item()?])
            };
            let [above, below] = [moved(step)?, moved(-step)?];
            let expected = (above[1] - below[1]) / (above[0] - below[0]);
            ensure!(
                (slopes[at] - expected).abs() <= tolerance * largest.max(expected.abs()),
                Invalid,
                "the gradient of element {at} of input {number} is {}, but finite differences give {expected}",
                slopes[at]
            );
        }
    }
    Ok(())
}
