//! Batch norm, each of whose ops is one pass over the activations. Those may be `bf16`.

mod join;
mod lines;

use std::convert::identity;
use std::ops::Range;

use half::bf16;
use join::Gated;
pub(super) use join::join_gates;
use lines::Lines;
use polyreme_core::DType;
use polyreme_core::device::Launch;
use polyreme_core::ir::Type;
use polyreme_core::ops::{Moments, Standardize, StandardizeGrad, StandardizeSums};

use super::columns::Columns;
use super::gate::Gate;
use super::isa::vectorized;
use super::number::Float;
use super::stored::Stored;
use super::{Isa, Offer, Request, kernel, rows_per_chunk};

/// The matrix that an op goes through.
#[derive(Clone, Copy)]
struct Pass {
    isa: Isa,
    rows: usize,
    columns: Columns,
    /// The activation after the norm.
    gate: Option<Gate>,
}

pub(super) fn offer<T: Float>(request: Request) -> Offer {
    offer_stored::<T, T>(request)
}

/// Whether all matrices are `bf16`, and all lines `f32`.
pub(super) fn is_narrow(inputs: &[&Type], outputs: &[&Type]) -> bool {
    let fits = |ty: &&Type| ty.dtype == if ty.rank() > 1 { DType::Bf16 } else { DType::F32 };
    inputs.first().is_some_and(|first| first.rank() > 1) && inputs.iter().chain(outputs).all(fits)
}

pub(super) fn offer_narrow(request: Request) -> Offer {
    is_narrow(request.inputs, request.outputs).then(|| offer_stored::<bf16, f32>(request))?
}

fn offer_stored<S: Stored<Wide = T>, T: Float>(request: Request) -> Offer {
    let gated = request.op.downcast::<Gated>();
    let op = gated.map_or(request.op, |gated| gated.inner());
    let sizes = request.inputs.first()?.shape.sizes();
    let (&width, rows) = sizes.split_last()?;
    let rows = rows.iter().product();
    let pass =
        || Pass { isa: request.isa, rows, columns: Columns::new(rows, width), gate: gated.map(|gated| gated.gate) };
    if op.downcast::<Moments>().is_some() {
        moments::<S, T>(pass())
    } else if let Some(&op) = op.downcast() {
        standardize::<S, T>(pass(), op, request.inputs.len() > 5)
    } else if let Some(&StandardizeSums(op)) = op.downcast() {
        sums::<S, T>(pass(), op)
    } else {
        let &StandardizeGrad(op) = op.downcast()?;
        gradient::<S, T>(pass(), op)
    }
}

#[inline(always)]
fn inverse_deviation<T: Float>(op: Standardize, variance: T) -> T {
    T::ONE / (variance + T::from_f64(op.epsilon)).sqrt()
}

/// The norm's result, as it would lie in memory.
#[inline(always)]
fn normalized<S: Stored<Wide = T>, T: Float>(centred: T, factor: T, shift: T) -> T {
    S::narrow(centred * factor + shift).widen()
}

impl Pass {
    /// The first element and the length of each line of a span.
    #[inline(always)]
    fn lines(self, span: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let line = self.columns.line;
        let end = span.end;
        span.step_by(line).map(move |start| (start, line.min(end - start)))
    }

    /// Has the workers call `body` with spans of whole lines.
    fn each_span(self, launch: &Launch, body: impl Fn(Range<usize>) + Sync) {
        let chunk = rows_per_chunk(self.columns.line) * self.columns.line;
        let elements = self.rows * self.columns.width;
        launch.workers.each(elements.div_ceil(chunk), |part| body(part * chunk..elements.min((part + 1) * chunk)));
    }
}

/// Both sums are taken about a guess of the mean, so that a large mean costs no accuracy. Where the guess proves to be
/// far off, they are taken once more about the mean.
fn moments<S: Stored<Wide = T>, T: Float>(pass: Pass) -> Offer {
    /// The most that the squared error of the guess may be, in variances. It costs two bits.
    const FAR_OFF: f64 = 4.0;
    let Pass { isa, rows, columns, .. } = pass;
    let count = T::from_f64(rows.max(1) as f64);
    let samples = (rows / 8).clamp(1, 16).min(rows);
    kernel(Lines::<T>::bytes(columns), move |launch| {
        let x = launch.input::<S>(0);
        let mut lines = Lines::<T>::new(launch, columns);
        // SAFETY: the borrow ends before the sums are taken.
        let guesses = unsafe { launch.output::<T>(0).write(0, columns.width) };
        guesses.fill(T::ZERO);
        vectorized!(isa, T, {
            for sample in 0..samples {
                let row = &x[(2 * sample + 1) * rows / (2 * samples) * columns.width..];
                let weight = T::ONE / T::from_f64((sample + 1) as f64);
                guesses.iter_mut().zip(row).for_each(|(guess, x)| *guess += (x.widen() - *guess) * weight);
            }
        });
        let mut guesses = lines.of(|column| guesses[column]);
        for _ in 0..2 {
            let accumulate = |span: Range<usize>, sums: &mut [T], squares: &mut [T]| {
                vectorized!(isa, T, {
                    for (start, len) in pass.lines(span) {
                        add_moments(&x[start..][..len], guesses, sums, squares);
                    }
                })
            };
            // SAFETY: earlier borrows have ended.
            let [means, variances] = unsafe { lines.sum(accumulate) };
            let mut is_far_off = false;
            for ((mean, variance), &guess) in means.iter_mut().zip(variances).zip(guesses) {
                let error = *mean / count;
                *mean = guess + error;
                *variance = (*variance / count - error * error).larger(T::ZERO);
                is_far_off |= error * error > *variance * T::from_f64(FAR_OFF);
            }
            if !is_far_off {
                break;
            }
            guesses = lines.of(|column| means[column]);
        }
    })
}

#[inline(always)]
fn add_moments<S: Stored<Wide = T>, T: Float>(x: &[S], guesses: &[T], sums: &mut [T], squares: &mut [T]) {
    for ((x, &guess), (sum, square)) in x.iter().zip(guesses).zip(sums.iter_mut().zip(squares)) {
        let centred = x.widen() - guess;
        *sum += centred;
        *square += centred * centred;
    }
}

fn standardize<S: Stored<Wide = T>, T: Float>(pass: Pass, op: Standardize, has_residual: bool) -> Offer {
    kernel(Lines::<T>::bytes(pass.columns), move |launch| {
        let x = launch.input::<S>(0);
        let [scale, shifts, means, variances] = [1, 2, 3, 4].map(|index| launch.input::<T>(index));
        let residual = has_residual.then(|| launch.input::<S>(5));
        let mut lines = Lines::new(launch, pass.columns);
        let [shifts, means] = [shifts, means].map(|line| lines.of(|column| line[column]));
        let factors = lines.of(|column| scale[column] * inverse_deviation(op, variances[column]));
        pass.each_span(launch, |span| {
            vectorized!(pass.isa, T, {
                let gate = pass.gate.unwrap_or(Gate::OPEN);
                for (start, len) in pass.lines(span) {
                    // SAFETY: the spans are disjoint, and the output overlaps no input.
                    let y = unsafe { launch.output::<S>(0).write(start, len) };
                    let x = &x[start..][..len];
                    let [means, factors, shifts] = [&means[..len], &factors[..len], &shifts[..len]];
                    if let Some(residual) = residual {
                        let residual = &residual[start..][..len];
                        for at in 0..len {
                            let norm = normalized::<S, T>(x[at].widen() - means[at], factors[at], shifts[at]);
                            y[at] = S::narrow(gate.apply(norm + residual[at].widen()));
                        }
                    } else {
                        for at in 0..len {
                            let norm = normalized::<S, T>(x[at].widen() - means[at], factors[at], shifts[at]);
                            y[at] = S::narrow(gate.apply(norm));
                        }
                    }
                }
            })
        });
    })
}

/// The gradient of the norm's result, from that of the activation's.
struct Ungate<'a, T> {
    gate: Gate,
    factors: &'a [T],
    shifts: &'a [T],
}

impl<'a, T: Float> Ungate<'a, T> {
    /// The scale and the shift follow the op's own `inputs`.
    fn new<'b>(
        pass: Pass,
        launch: &Launch,
        lines: &mut Lines<'b, 'a, T>,
        inputs: usize,
        inverse_deviation: impl Fn(usize) -> T,
    ) -> Option<Self> {
        let gate = pass.gate?;
        let [scale, shifts] = [inputs, inputs + 1].map(|index| launch.input::<T>(index));
        let factors = lines.of(|column| scale[column] * inverse_deviation(column));
        Some(Self { gate, factors, shifts: lines.of(|column| shifts[column]) })
    }

    /// For a line of so many elements: a function of the position, the gradient and the centred input.
    #[inline(always)]
    fn of_line<S: Stored<Wide = T>>(&self, len: usize) -> impl Fn(usize, T, T) -> T {
        let gate = self.gate;
        let factors = &self.factors[..len];
        let shifts = &self.shifts[..len];
        #[inline(always)]
        move |at, g, centred| gate.gradient(g, normalized::<S, T>(centred, factors[at], shifts[at]))
    }
}

fn sums<S: Stored<Wide = T>, T: Float>(pass: Pass, op: Standardize) -> Offer {
    kernel(Lines::<T>::bytes(pass.columns), move |launch| {
        let [g, x] = [0, 1].map(|index| launch.input::<S>(index));
        let [means, variances] = [2, 3].map(|index| launch.input::<T>(index));
        let mut lines = Lines::new(launch, pass.columns);
        let means = lines.of(|column| means[column]);
        let ungate = Ungate::new(pass, launch, &mut lines, 4, |column| inverse_deviation(op, variances[column]));
        let accumulate = |span: Range<usize>, to_scale: &mut [T], to_shift: &mut [T]| {
            vectorized!(pass.isa, T, {
                for (start, len) in pass.lines(span) {
                    let g = &g[start..][..len];
                    let x = &x[start..][..len];
                    match &ungate {
                        Some(ungate) => add_terms(g, x, means, to_scale, to_shift, ungate.of_line::<S>(len)),
                        None => add_terms(g, x, means, to_scale, to_shift, |_, g, _| g),
                    }
                }
            })
        };
        // SAFETY: the only use of the outputs.
        let [to_scale, _] = unsafe { lines.sum(accumulate) };
        to_scale.iter_mut().zip(variances).for_each(|(sum, &variance)| *sum = *sum * inverse_deviation(op, variance));
    })
}

#[inline(always)]
fn add_terms<S: Stored<Wide = T>, T: Float>(
    g: &[S],
    x: &[S],
    means: &[T],
    to_scale: &mut [T],
    to_shift: &mut [T],
    ungate: impl Fn(usize, T, T) -> T,
) {
    let len = g.len();
    let x = &x[..len];
    let means = &means[..len];
    let to_scale = &mut to_scale[..len];
    let to_shift = &mut to_shift[..len];
    for at in 0..len {
        let centred = x[at].widen() - means[at];
        let g = ungate(at, g[at].widen(), centred);
        to_scale[at] += g * centred;
        to_shift[at] += g;
    }
}

/// What the input's gradient needs of each column.
struct Slopes<'a, T> {
    means: &'a [T],
    offsets: &'a [T],
    slopes: &'a [T],
    factors: &'a [T],
}

impl<T: Float> Slopes<'_, T> {
    /// The gradient of the output is `g`, or else what `to_x` holds.
    #[inline(always)]
    fn apply<S: Stored<Wide = T>>(&self, to_x: &mut [S], g: Option<&[S]>, x: &[S], ungate: impl Fn(usize, T, T) -> T) {
        let len = to_x.len();
        let x = &x[..len];
        let [means, offsets] = [&self.means[..len], &self.offsets[..len]];
        let [slopes, factors] = [&self.slopes[..len], &self.factors[..len]];
        let of = identity(
            #[inline(always)]
            |at: usize, g: S| {
                let centred = x[at].widen() - means[at];
                S::narrow((ungate(at, g.widen(), centred) - offsets[at] - centred * slopes[at]) * factors[at])
            },
        );
        if let Some(g) = g {
            for (at, (to_x, &g)) in to_x.iter_mut().zip(&g[..len]).enumerate() {
                *to_x = of(at, g);
            }
        } else {
            for (at, to_x) in to_x.iter_mut().enumerate() {
                *to_x = of(at, *to_x);
            }
        }
    }
}

fn gradient<S: Stored<Wide = T>, T: Float>(pass: Pass, op: Standardize) -> Offer {
    let count = T::from_f64(op.rows.bound().max(1) as f64);
    kernel(Lines::<T>::bytes(pass.columns), move |launch| {
        let x = launch.input::<S>(1);
        let [scale, means, variances, to_scale, to_shift] = [2, 3, 4, 5, 6].map(|index| launch.input::<T>(index));
        let inverse = |column: usize| inverse_deviation(op, variances[column]);
        let mut lines = Lines::new(launch, pass.columns);
        let ungate = Ungate::new(pass, launch, &mut lines, 7, inverse);
        let slopes = Slopes {
            means: lines.of(|column| means[column]),
            offsets: lines.of(|column| to_shift[column] / count),
            slopes: lines.of(|column| to_scale[column] * inverse(column) / count),
            factors: match &ungate {
                Some(ungate) => ungate.factors,
                None => lines.of(|column| scale[column] * inverse(column)),
            },
        };
        let g = launch.shared_input::<S>(0);
        let output = launch.output::<S>(0);
        let is_apart = g.as_ptr() != output.as_ptr();
        pass.each_span(launch, |span| {
            vectorized!(pass.isa, T, {
                for (start, len) in pass.lines(span) {
                    // SAFETY: the spans are disjoint, and the output is either the gradient or apart from it.
                    let (to_x, g) = unsafe { (output.write(start, len), is_apart.then(|| g.read(start, len))) };
                    match &ungate {
                        Some(ungate) => slopes.apply(to_x, g, &x[start..], ungate.of_line::<S>(len)),
                        None => slopes.apply(to_x, g, &x[start..], |_, g, _| g),
                    }
                }
            })
        });
    })
}
