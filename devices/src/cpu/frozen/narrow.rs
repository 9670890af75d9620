//! Between `f32` and the 16 bits in which a file has a weight. Those travel as `bf16`, whichever type they are.

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use polyreme_core::ir::{StoredAs, Type};
use polyreme_core::ops::Op;
use polyreme_core::{DType, Result, ensure};

use crate::cpu::{CHUNK, Offer, Request, fallible, fill_chunks, kernel};

pub(super) fn widen(stored_as: StoredAs, bits: &[u16], wide: &mut [f32]) {
    match stored_as {
        StoredAs::F16 => bytemuck::cast_slice::<_, f16>(bits).convert_to_f32_slice(wide),
        _ => wide.iter_mut().zip(bits).for_each(|(wide, &bits)| *wide = f32::from_bits(u32::from(bits) << 16)),
    }
}

/// It fails where it would have to round.
pub(super) fn narrow(stored_as: StoredAs, wide: &[f32], bits: &mut [u16]) -> Result<()> {
    match stored_as {
        StoredAs::F16 => bytemuck::cast_slice_mut::<_, f16>(bits).convert_from_f32_slice(wide),
        _ => bytemuck::cast_slice_mut::<_, bf16>(bits).convert_from_f32_slice(wide),
    }
    let mut again = [0.0; 1024];
    for (wide, bits) in wide.chunks(again.len()).zip(bits.chunks(again.len())) {
        widen(stored_as, bits, &mut again[..bits.len()]);
        ensure!(
            wide.iter().zip(again).all(|(&given, kept)| given == kept || given.is_nan()),
            Data,
            "it has more bits than the model's file; resume with the --weights that the run began with"
        );
    }
    Ok(())
}

/// The 16 bits of each `f32`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Narrow(pub StoredAs);

impl Op for Narrow {
    fn name(&self) -> &str {
        "narrow"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        ensure!(inputs[0].dtype == DType::F32, Invalid, "it takes f32");
        Ok(vec![Type::new(DType::Bf16, inputs[0].shape.clone())])
    }
}

/// The way back.
#[derive(Clone, Copy, Debug)]
pub(super) struct Widen(pub StoredAs);

impl Op for Widen {
    fn name(&self) -> &str {
        "widen"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        Ok(vec![Type::new(DType::F32, inputs[0].shape.clone())])
    }
}

pub(super) fn offer(request: Request) -> Offer {
    if let Some(&Narrow(stored_as)) = request.op.downcast() {
        return fallible(0, move |launch| {
            let bits = launch.output::<u16>(0);
            // SAFETY: the output is this kernel's.
            narrow(stored_as, launch.input(0), unsafe { bits.write(0, bits.len()) })
        });
    }
    let &Widen(stored_as) = request.op.downcast()?;
    kernel(0, move |launch| {
        let bits = launch.input::<u16>(0);
        fill_chunks(launch, CHUNK, |first, wide: &mut [f32]| widen(stored_as, &bits[first..][..wide.len()], wide));
    })
}
