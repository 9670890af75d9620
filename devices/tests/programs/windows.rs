//! Convolutions and pooling on a GPU, by each of their ways. The numbers are small integers, whose sums are exact.

use std::sync::Arc;

use polyreme_core::device::Device;
use polyreme_core::executor::{Engine, Executor, Setup};
use polyreme_core::ir::{Operation, Type};
use polyreme_core::ops::{
    AvgPool, AvgPoolGrad, Conv, ConvInputGrad, ConvWeightGrad, MaxPool, MaxPoolGrad, Mixed, Op, Window, WindowAxis,
};
use polyreme_core::random::Key;
use polyreme_core::{Array, DType};
use polyreme_devices::cpu::{Cpu, Isa};
use polyreme_devices::cuda::{AnyGpu, Cuda, Gpu, Limits, Path, Paths};

use crate::harness::{assert_close, executor, run_on};

/// Small tensors move in packs, and the patches of most images here make a chunk of their own.
const LIMITS: Limits = Limits { packed_elements: 0, patch_bytes: 1 << 12, ..Limits::REAL };

/// A place that takes only some paths.
struct Place {
    gpu: Cuda,
    executor: Executor,
}

impl Place {
    fn new(paths: Paths, tf32: bool, limits: Limits) -> Option<Self> {
        std::env::var_os("TEST_GPU")?;
        let gpu = Cuda::with_limits(Gpu::get(0).unwrap(), tf32, limits).unwrap();
        gpu.restrict(paths);
        let mut setup = Setup::new(Arc::new(Cpu { isa: Isa::best() }), Engine::Sequential);
        setup.compiler.device = Arc::new(gpu.clone());
        Some(Self { gpu, executor: Executor::new(setup).unwrap() })
    }

    fn with_cudnn() -> Option<Self> {
        Self::new(Paths::ALL, false, LIMITS)
    }

    fn without_cudnn() -> Option<Self> {
        Self::new(Paths::ALL.without(Path::Convolutions), false, LIMITS)
    }

    fn is_stand_in(&self) -> bool {
        self.gpu.gpu().model == "stand-in"
    }

    /// A fast path that is wrong is given up, and the results are then right. So this fails on that too.
    fn run(&mut self, op: &Mixed, inputs: &[Array]) -> Vec<Array> {
        let outputs = run_on(&mut self.executor, inputs, |b, x| b.apply_all(op.clone(), x)).unwrap();
        assert_eq!(self.gpu.take_warnings(), [""; 0]);
        outputs
    }

    /// Compares an op with the CPU's in `f64`.
    fn check(&mut self, op: &Mixed, inputs: &[Array], tolerance: f64) {
        let widen = |x: &Array| if x.dtype().is_float() { converted(x, DType::F64) } else { x.clone() };
        let wide = Vec::from_iter(inputs.iter().map(widen));
        let expected = run_on(&mut executor(Isa::best(), Engine::Sequential), &wide, |b, x| {
            Ok(b.add(Operation::Compute(op.op.clone()), x, Vec::new())?.to_vec())
        });
        for (actual, expected) in self.run(op, inputs).iter().zip(&expected.unwrap()) {
            let what = format!("{op:?} of {} {:?}", inputs[0].dtype(), inputs[0].shape());
            assert_close(&what, &actual.to_f64s(), &converted(expected, actual.dtype()).to_f64s(), tolerance);
        }
    }

    /// Only cuDNN has a workspace, which is far larger than the patches of the tensors here.
    fn calls_cudnn(&self, op: &Mixed, inputs: &[Array]) -> bool {
        let inputs = Vec::from_iter(inputs.iter().map(|x| Type::fixed(x.dtype(), x.shape())));
        let inputs = Vec::from_iter(&inputs);
        let outputs = op.infer(&inputs).unwrap();
        self.gpu.prepare(op, &inputs, &[&outputs[0]]).unwrap().scratch() > 1 << 20
    }
}

fn converted(x: &Array, dtype: DType) -> Array {
    Array::from_f64s(dtype, x.shape(), &x.to_f64s()).unwrap()
}

/// From -3 to 3.
fn integers(seed: u64, ty: &Type) -> Array {
    let draw = |at| (f64::from(Key::new(seed).uniform(at)) * 7.0).floor() - 3.0;
    Array::from_f64s(ty.dtype, &ty.shape.sizes(), &Vec::from_iter((0..ty.elements() as u64).map(draw))).unwrap()
}

fn filled(dtype: DType, shape: &[usize], value: f64) -> Array {
    Array::from_f64s(dtype, shape, &vec![value; shape.iter().product()]).unwrap()
}

fn giving(op: impl Op, outputs: &[DType]) -> Mixed {
    Mixed { op: Arc::new(op), outputs: outputs.to_vec() }
}

fn axis(size: usize, stride: usize, dilation: usize, padding: [usize; 2]) -> WindowAxis {
    WindowAxis { size, stride, dilation, padding }
}

fn window(axes: &[WindowAxis]) -> Window {
    Window { axes: axes.to_vec(), ceil: false }
}

struct Layer {
    image: &'static [usize],
    outputs: usize,
    groups: usize,
    window: Window,
}

/// An op and its inputs.
struct Pass {
    op: Mixed,
    inputs: [Array; 2],
}

impl Layer {
    fn new(image: &'static [usize], outputs: usize, groups: usize, window: Window) -> Self {
        Self { image, outputs, groups, window }
    }

    /// The output, the image's gradient and the weights' gradient.
    fn passes(&self, given: DType, made: DType) -> [Pass; 3] {
        let conv = Conv { window: self.window.clone(), groups: self.groups };
        let mut sizes = vec![self.outputs, self.image[self.image.len() - 1] / self.groups];
        sizes.extend(self.window.axes.iter().map(|axis| axis.size));
        let image = Type::fixed(given, self.image);
        let weights = Type::fixed(given, &sizes);
        let output = conv.infer(&[&image, &weights]).unwrap().remove(0);
        let to_image = ConvInputGrad { conv: conv.clone(), image: image.shape.clone() };
        let to_weights = ConvWeightGrad { conv: conv.clone(), weights: weights.shape.clone() };
        [
            Pass { op: giving(conv, &[made]), inputs: [integers(1, &image), integers(2, &weights)] },
            Pass { op: giving(to_image, &[made]), inputs: [integers(3, &output), integers(2, &weights)] },
            Pass { op: giving(to_weights, &[made]), inputs: [integers(1, &image), integers(3, &output)] },
        ]
    }
}

/// Those that cuDNN has a way for.
fn usual_layers() -> [Layer; 7] {
    [
        Layer::new(&[3, 6, 5, 8], 16, 1, Window::uniform(2, 3, 1, 1)),
        Layer::new(&[2, 9, 10, 3], 8, 1, Window::uniform(2, 5, 2, 2)),
        Layer::new(&[2, 5, 6, 16], 8, 1, Window::uniform(2, 1, 2, 0)),
        Layer::new(&[2, 8, 7, 16], 6, 2, window(&[axis(3, 2, 2, [2, 2]), axis(2, 3, 1, [0, 0])])),
        Layer::new(&[3, 9, 8, 16], 16, 16, window(&[axis(3, 1, 1, [1, 1]), axis(2, 2, 3, [1, 1])])),
        // No window reaches the padding that is missing at the end.
        Layer::new(&[5, 8, 8], 8, 1, window(&[axis(3, 2, 1, [1, 0])])),
        Layer::new(&[2, 4, 5, 6], 4, 2, Window::uniform(2, 2, 1, 1)),
    ]
}

#[test]
fn cudnn_makes_all_three_passes() {
    let Some(mut place) = Place::with_cudnn() else { return };
    for layer in usual_layers() {
        for dtype in [DType::F32, DType::Bf16] {
            for Pass { op, inputs } in layer.passes(dtype, dtype) {
                assert!(place.calls_cudnn(&op, &inputs) || !place.is_stand_in(), "{op:?}");
                place.check(&op, &inputs, 0.0);
            }
        }
    }
}

#[test]
fn our_own_kernels_make_all_three_passes() {
    let Some(mut place) = Place::without_cudnn() else { return };
    let volume = Layer::new(
        &[2, 4, 3, 5, 3],
        8,
        1,
        window(&[axis(2, 2, 1, [1, 0]), axis(3, 1, 1, [1, 1]), axis(2, 1, 2, [0, 3])]),
    );
    for layer in usual_layers().into_iter().chain([volume]) {
        for dtype in [DType::F32, DType::Bf16] {
            for Pass { op, inputs } in layer.passes(dtype, dtype) {
                assert!(!place.calls_cudnn(&op, &inputs), "{op:?}");
                place.check(&op, &inputs, 0.0);
            }
        }
    }
}

#[test]
fn bf16_operands_give_f32_results() {
    let pointwise = Layer::new(&[2, 3, 3, 8], 16, 1, Window::uniform(2, 1, 1, 0));
    let [dense, photograph, ..] = usual_layers();
    for mut place in [Place::with_cudnn(), Place::without_cudnn()].into_iter().flatten() {
        for layer in [&pointwise, &dense, &photograph] {
            for Pass { op, inputs } in layer.passes(DType::Bf16, DType::F32) {
                // What cuDNN gives is `bf16`.
                let tolerance = if place.calls_cudnn(&op, &inputs) { 1.0 / 256.0 } else { 0.0 };
                place.check(&op, &inputs, tolerance);
            }
        }
    }
}

#[test]
fn what_cudnn_cannot_do_falls_back_without_a_warning() {
    let Some(mut place) = Place::with_cudnn().filter(Place::is_stand_in) else { return };
    let uneven = Layer::new(&[2, 6, 8], 8, 1, window(&[axis(3, 2, 1, [0, 1])]));
    let beyond_the_workspace = Layer::new(&[1, 104, 8], 8, 1, Window::uniform(1, 101, 1, 0));
    let volume = Layer::new(&[1, 3, 4, 3, 8], 8, 1, Window::uniform(3, 2, 1, 0));
    // The stand-in has a slow forward algorithm without a workspace, and no deterministic one for a volume's gradient.
    let cases = [(uneven, [false; 3]), (beyond_the_workspace, [true, false, false]), (volume, [true, false, true])];
    for (layer, expected) in cases {
        let passes = layer.passes(DType::F32, DType::F32);
        assert_eq!(passes.each_ref().map(|pass| place.calls_cudnn(&pass.op, &pass.inputs)), expected);
        for Pass { op, inputs } in passes {
            place.check(&op, &inputs, 0.0);
        }
    }
}

#[test]
fn cudnn_rounds_f32_only_with_tf32() {
    let beyond_tf32 = 1.0 + 1.0 / 4096.0;
    let op = giving(Conv { window: Window::uniform(2, 2, 1, 0), groups: 1 }, &[DType::F32]);
    let inputs = [filled(DType::F32, &[1, 2, 2, 8], beyond_tf32), filled(DType::F32, &[8, 8, 2, 2], 1.0)];
    if let Some(mut place) = Place::with_cudnn() {
        assert_eq!(place.run(&op, &inputs)[0].to_f64s(), [32.0 * beyond_tf32; 8]);
    }
    // A real GPU may do without its tensor cores.
    if let Some(mut place) = Place::new(Paths::ALL, true, LIMITS).filter(Place::is_stand_in) {
        assert_eq!(place.run(&op, &inputs)[0].to_f64s(), [32.0; 8]);
    }
}

/// In `bf16`, 256 and 1 make 256.
#[test]
fn chunks_of_a_bf16_weight_gradient_are_summed_in_f32() {
    const IMAGES: usize = 300;
    let paths = Paths::ALL.without(Path::Convolutions);
    let Some(mut place) = Place::new(paths, false, Limits { patch_bytes: 1, ..LIMITS }) else { return };
    let conv = Conv { window: Window::uniform(1, 2, 1, 0), groups: 1 };
    let op = giving(ConvWeightGrad { conv, weights: Type::fixed(DType::Bf16, &[1, 8, 2]).shape }, &[DType::Bf16]);
    let inputs = [filled(DType::Bf16, &[IMAGES, 2, 8], 1.0), filled(DType::Bf16, &[IMAGES, 1, 1], 1.0)];
    assert_eq!(place.run(&op, &inputs)[0].to_f64s(), [IMAGES as f64; 16]);
}

/// The bytes that a layer's three passes move for 256 images in `bf16`, with a gradient of the weights in `f32`.
fn traffic(side: usize, inputs: usize, outputs: usize, taps: usize, stride: usize) -> usize {
    let conv = Conv { window: Window::uniform(2, taps, stride, taps / 2), groups: 1 };
    let image = Type::fixed(DType::Bf16, &[256, side, side, inputs]);
    let weights = Type::fixed(DType::Bf16, &[outputs, inputs, taps, taps]);
    let output = conv.infer(&[&image, &weights]).unwrap().remove(0);
    let to_image = ConvInputGrad { conv: conv.clone(), image: image.shape.clone() };
    let to_weights = ConvWeightGrad { conv: conv.clone(), weights: weights.shape.clone() };
    let moved = |op: &dyn Op, inputs: [&Type; 2], made: &Type| AnyGpu.demand(op, &inputs, &[made]).unwrap().traffic;
    moved(&conv, [&image, &weights], &output)
        + moved(&to_image, [&output, &weights], &image)
        + moved(&to_weights, [&image, &output], &Type::new(DType::F32, weights.shape.clone()))
}

#[test]
fn the_convolutions_of_resnet_50_move_little_more_than_their_operands() {
    let mut total = traffic(224, 3, 64, 7, 2);
    let mut side = 56;
    let mut channels = 64;
    for (width, blocks, stride) in [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)] {
        total += traffic(side, channels, 4 * width, 1, stride);
        for block in 0..blocks {
            let stride = if block == 0 { stride } else { 1 };
            total += traffic(side, channels, width, 1, 1) + traffic(side, width, width, 3, stride);
            side /= stride;
            channels = 4 * width;
            total += traffic(side, width, channels, 1, 1);
        }
    }
    // The operands alone are 33.6 GB.
    assert!(total < 36_000_000_000, "{total}");
}

#[test]
fn pools_take_packs_of_channels() {
    let Some(mut place) = Place::without_cudnn() else { return };
    let overhanging = Window { axes: vec![axis(3, 2, 1, [1, 0]), axis(2, 3, 2, [0, 1])], ceil: true };
    let cases: [(&[usize], Window); 3] = [
        (&[2, 7, 8, 16], Window::uniform(2, 3, 2, 1)),
        (&[1, 7, 6, 8], overhanging),
        (&[2, 3, 4, 6, 8], window(&[axis(2, 1, 1, [1, 0]), axis(2, 2, 1, [0, 0]), axis(5, 1, 1, [2, 2])])),
    ];
    for (sizes, window) in cases {
        for dtype in [DType::F32, DType::Bf16] {
            let ty = Type::fixed(dtype, sizes);
            // Many taps tie, and in some windows all are as low as can be.
            let lowered = integers(1, &ty).to_f64s().into_iter().map(|x| if x < 1.0 { f64::NEG_INFINITY } else { x });
            let image = [Array::from_f64s(dtype, sizes, &Vec::from_iter(lowered)).unwrap()];
            let pool = MaxPool { window: window.clone() };
            let forward = giving(pool.clone(), &[dtype, DType::I32]);
            place.check(&forward, &image, 0.0);

            let winners = place.run(&forward, &image).remove(1);
            let to_output = integers(2, &Type::fixed(dtype, winners.shape()));
            let backward = giving(MaxPoolGrad { pool, image: ty.shape.clone() }, &[dtype]);
            place.check(&backward, &[to_output.clone(), winners], 0.0);

            let tolerance = if dtype == DType::Bf16 { 1.0 / 128.0 } else { 1e-6 };
            for count_padding in [false, true] {
                let pool = AvgPool { window: window.clone(), count_padding };
                place.check(&giving(pool.clone(), &[dtype]), &[integers(1, &ty)], tolerance);
                let backward = giving(AvgPoolGrad { pool, image: ty.shape.clone() }, &[dtype]);
                place.check(&backward, std::slice::from_ref(&to_output), tolerance);
            }
        }
    }
}
