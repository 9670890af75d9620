//! Every op, against the plain reference and finite differences. The larger shapes cross tile and part boundaries.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use polyreme_core::ir::{Builder, Shape, Value};
use polyreme_core::ops::*;
use polyreme_core::{Array, DType};

use crate::harness::Draw::{self, Any, Integers, Positive};
use crate::harness::check;
use crate::plain::{Plain, with};

fn op(op: impl Op + Clone, draws: &[Draw], reference: impl Fn(&[Plain]) -> Plain) {
    check(&op, draws, |b, x| b.apply(op.clone(), x), reference);
}

fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

#[test]
fn unary() {
    let gelu_tanh = |x: f64| 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    for &unary in Unary::ALL {
        let f = |x: f64| match unary {
            Unary::Neg => -x,
            Unary::Abs => x.abs(),
            Unary::Sign => x.signum(),
            Unary::Relu => x.max(0.0),
            Unary::Relu6 => x.clamp(0.0, 6.0),
            Unary::Floor => x.floor(),
            Unary::Ceil => x.ceil(),
            Unary::Round => x.round_ties_even(),
            Unary::Sqrt => x.sqrt(),
            Unary::Exp => x.exp(),
            Unary::Log => x.ln(),
            Unary::Sin => x.sin(),
            Unary::Cos => x.cos(),
            Unary::Tanh => x.tanh(),
            Unary::Erf => libm::erf(x),
            Unary::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            Unary::Softplus => x.exp().ln_1p(),
            Unary::Gelu => 0.5 * x * (1.0 + libm::erf(x * FRAC_1_SQRT_2)),
            Unary::GeluTanh => gelu_tanh(x),
            Unary::Silu => silu(x),
            Unary::GeluSlope | Unary::GeluTanhSlope | Unary::SiluSlope => unreachable!("checked as gradients"),
        };
        for shape in [&[3, 211][..], &[], &[0, 2]]
            .into_iter()
            .filter(|_| !matches!(unary, Unary::GeluSlope | Unary::GeluTanhSlope | Unary::SiluSlope))
        {
            let draw = if matches!(unary, Unary::Sqrt | Unary::Log) { Positive(shape) } else { Any(shape) };
            op(unary, &[draw], |x| Plain::zip(x, |x| f(x[0])));
        }
    }
}

const BROADCASTS: [[&[usize]; 2]; 6] = [
    [&[2, 3], &[2, 3]],
    [&[4, 1, 5], &[3, 1]],
    [&[], &[7]],
    [&[0, 3], &[1, 3]],
    [&[131, 9], &[9]],
    [&[2, 700], &[2, 1]],
];

#[test]
fn binary() {
    for (&binary, [left, right]) in Binary::ALL.iter().flat_map(|op| BROADCASTS.map(|shapes| (op, shapes))) {
        let f = |a: f64, b: f64| match binary {
            Binary::Add => a + b,
            Binary::Sub => a - b,
            Binary::Mul => a * b,
            Binary::Div => a / b,
            Binary::Rem => a % b,
            Binary::Pow => a.powf(b),
            Binary::Max => a.max(b),
            Binary::Min => a.min(b),
            Binary::SwiGlu => silu(a) * b,
            Binary::ReluGrad => a * f64::from(b > 0.0),
            Binary::Relu6Grad => a * f64::from(b > 0.0 && b < 6.0),
        };
        let left = if binary == Binary::Pow { Positive(left) } else { Any(left) };
        let right = if matches!(binary, Binary::Div | Binary::Rem) { Positive(right) } else { Any(right) };
        op(binary, &[left, right], |x| Plain::zip(x, |x| f(x[0], x[1])));
    }
    op(Binary::Mul, &[Any(&[45, 1001]), Any(&[1001])], |x| Plain::zip(x, |x| x[0] * x[1]));
}

#[test]
fn comparisons_selections_and_casts() {
    for &compare in Compare::ALL {
        let f = |a: f64, b: f64| [a == b, a != b, a < b, a <= b][compare as usize];
        op(compare, &[Integers(&[9, 5], -2, 2), Integers(&[5], -2, 2)], |x| Plain::zip(x, |x| f(x[0], x[1]).into()));
        op(compare, &[Any(&[9, 5]), Any(&[5])], |x| Plain::zip(x, |x| f(x[0], x[1]).into()));
    }
    let select =
        |b: &mut Builder, x: &[Value]| b.cast(x[0], DType::Bool).and_then(|mask| b.apply(Select, &[mask, x[1], x[2]]));
    let draws = [Integers(&[6, 1, 4], -1, 2), Any(&[3, 4]), Any(&[])];
    check("select", &draws, select, |x| Plain::zip(x, |x| if x[0] != 0.0 { x[1] } else { x[2] }));
    op(Cast { to: DType::F64 }, &[Any(&[19])], |x| x[0].clone());
    op(Cast { to: DType::I32 }, &[Any(&[19])], |x| Plain::zip(x, |x| x[0].trunc()));
}

#[test]
fn movement() {
    let transposes: [(&[usize], &[usize]); 5] = [
        (&[37, 21], &[1, 0]),
        (&[3, 5, 7, 18], &[0, 3, 1, 2]),
        (&[2, 3, 4, 5], &[2, 0, 3, 1]),
        (&[2, 0, 3], &[2, 1, 0]),
        (&[2, 330, 50], &[0, 2, 1]),
    ];
    for (shape, axes) in transposes {
        op(Transpose { axes: axes.to_vec() }, &[Any(shape)], |x| x[0].transpose(axes));
    }
    op(Reshape { shape: Shape::fixed(&[4, 3]) }, &[Any(&[2, 6])], |x| Plain {
        shape: vec![4, 3],
        data: x[0].data.clone(),
    });
    op(Identity { differentiable: true }, &[Any(&[3])], |x| x[0].clone());
    op(Broadcast { shape: Shape::fixed(&[2, 3, 5, 4]) }, &[Any(&[3, 1, 4])], |x| {
        Plain::new(&[2, 3, 5, 4], |at| x[0].at(at))
    });
}

#[test]
fn slices() {
    for (axis, start, len, step) in [(1, 1, 3, 2), (2, 4, 3, -2), (0, 1, 1, 1), (1, 0, 0, 1)] {
        let slice = Slice { step, ..Slice::run(axis, start, len) };
        let source = |index: usize| usize::wrapping_add_signed(start, index as isize * step);
        let shape = with(&[3, 7, 5], axis, len);
        op(slice, &[Any(&[3, 7, 5])], |x| Plain::new(&shape, |at| x[0].at(&with(at, axis, source(at[axis])))));
        op(Unslice { slice, size: [3, 7, 5][axis].into() }, &[Any(&shape)], |x| {
            Plain::new(&[3, 7, 5], |at| {
                (0..len).find(|&own| source(own) == at[axis]).map_or(0.0, |own| x[0].at(&with(at, axis, own)))
            })
        });
    }
    op(Concat { axis: 1 }, &[Any(&[2, 3, 4]), Any(&[2, 0, 4]), Any(&[2, 2, 4])], |x| {
        Plain::new(&[2, 5, 4], |at| if at[1] < 3 { x[0].at(at) } else { x[2].at(&with(at, 1, at[1] - 3)) })
    });
    let middle =
        |b: &mut Builder, x: &[Value]| Ok(b.apply_all(Split { axis: 1, sizes: Shape::fixed(&[2, 3, 1]) }, x)?[1]);
    check("split", &[Any(&[4, 6])], middle, |x| Plain::new(&[4, 3], |at| x[0].at(&[at[0], at[1] + 2])));
}

#[test]
fn gathers() {
    let gather = Gather { axis: 1, from_end: true };
    let place = |position: f64| position.rem_euclid(5.0) as usize;
    op(gather, &[Any(&[3, 5, 2]), Integers(&[2, 4], -5, 5)], |x| {
        Plain::new(&[3, 2, 4, 2], |at| x[0].at(&[at[0], place(x[1].at(&at[1..3])), at[3]]))
    });
    op(Gather { axis: 0, from_end: false }, &[Any(&[300, 130]), Integers(&[200], 0, 300)], |x| {
        Plain::new(&[200, 130], |at| x[0].at(&[x[1].data[at[0]] as usize, at[1]]))
    });
    op(ScatterAdd { gather, size: 5.into() }, &[Any(&[3, 9]), Integers(&[9], -5, 5)], |x| {
        Plain::new(&[3, 5], |at| {
            (0..9).filter(|&own| place(x[1].data[own]) == at[1]).map(|own| x[0].at(&[at[0], own])).sum()
        })
    });
}

#[test]
fn reductions() {
    let small: [(&[usize], &[usize]); 6] = [
        (&[3, 37], &[1]),
        (&[37, 3], &[0]),
        (&[2, 3, 4, 5], &[1, 2]),
        (&[2, 3, 4], &[0, 2]),
        (&[3, 0, 2], &[1]),
        (&[4], &[]),
    ];
    let large: [(&[usize], &[usize]); 3] = [(&[70_001], &[0]), (&[2, 5003, 7], &[1]), (&[130, 301], &[0])];
    for reduction in [Reduction::Sum, Reduction::SumSquares, Reduction::Product, Reduction::Max, Reduction::Min] {
        let f = |x: &[f64]| match reduction {
            Reduction::Sum => x.iter().sum(),
            Reduction::SumSquares => x.iter().map(|x| x * x).sum(),
            Reduction::Product => x.iter().product(),
            Reduction::Max => x.iter().copied().fold(f64::NEG_INFINITY, f64::max),
            Reduction::Min => x.iter().copied().fold(f64::INFINITY, f64::min),
        };
        for (shape, axes) in small.iter().chain(large.iter().filter(|_| reduction == Reduction::Sum)) {
            check(
                (reduction, shape),
                &[Any(shape)],
                |b, x| b.reduce(reduction, x[0], axes, true),
                |x| x[0].reduce(axes, f),
            );
        }
    }
    check(
        "mean",
        &[Any(&[2, 3, 4])],
        |b, x| b.mean(x[0], &[0, 2], false),
        |x| Plain { shape: vec![3], ..x[0].reduce(&[0, 2], |x| x.iter().sum::<f64>() / 8.0) },
    );
    for (first, second) in [(false, false), (false, true), (true, false), (true, true)] {
        op(ArgExtreme { axis: 1, largest: first, last: second, keep: true }, &[Integers(&[4, 9, 3], 0, 4)], |x| {
            x[0].reduce(&[1], |x| {
                let best = x.iter().copied().reduce(if first { f64::max } else { f64::min }).unwrap();
                (if second { x.iter().rposition(|&x| x == best) } else { x.iter().position(|&x| x == best) }).unwrap()
                    as f64
            })
        });
        op(CumSum { axis: 1, reverse: first, exclusive: second }, &[Any(&[2, 5, 3])], |x| {
            let counts = |own: usize, at: usize| if own == at { !second } else { (own > at) == first };
            Plain::new(&[2, 5, 3], |at| {
                (0..5).filter(|&own| counts(own, at[1])).map(|own| x[0].at(&with(at, 1, own))).sum()
            })
        });
    }
}

#[test]
fn matrix_products() {
    let cases: [(&[usize], &[usize], [usize; 3]); 11] = [
        (&[], &[], [20, 2101, 33]),
        (&[], &[], [150, 7, 300]),
        (&[], &[], [1, 1, 1]),
        (&[], &[], [7, 5, 19]),
        (&[], &[], [13, 270, 150]),
        (&[], &[], [530, 9, 47]),
        (&[], &[], [3, 0, 4]),
        (&[], &[], [0, 3, 4]),
        (&[2, 3], &[], [4, 5, 6]),
        (&[2, 1], &[3], [8, 9, 33]),
        (&[], &[2], [6, 16, 64]),
    ];
    for (left_stack, right_stack, [rows, depth, columns]) in cases {
        for (transpose_left, transpose_right) in [(false, false), (false, true), (true, false), (true, true)] {
            let left = [left_stack, &if transpose_left { [depth, rows] } else { [rows, depth] }].concat();
            let right = [right_stack, &if transpose_right { [columns, depth] } else { [depth, columns] }].concat();
            let draws = [Any(&left), Any(&right), Any(&[columns])];
            op(MatMul { transpose_left, transpose_right }, &draws[..2 + usize::from(transpose_right)], |x| {
                let product = x[0].transpose_matrices(transpose_left).matmul(&x[1].transpose_matrices(transpose_right));
                Plain::zip(&[&[product], &x[2..]].concat(), |terms| terms.iter().sum())
            });
        }
    }
}

fn axis(size: usize, stride: usize, dilation: usize, padding: [usize; 2]) -> WindowAxis {
    WindowAxis { size, stride, dilation, padding }
}

#[test]
fn convolutions() {
    let uneven = Window { axes: vec![axis(3, 2, 2, [1, 2]), axis(2, 3, 1, [0, 3])], ceil: false };
    let cases: [(&[usize], usize, usize, Window); 16] = [
        (&[3, 9, 7, 51], 51, 51, Window::uniform(2, 3, 1, 1)),
        (&[9, 23, 21, 35], 35, 35, Window::uniform(2, 3, 2, 1)),
        (&[2, 29, 30, 2], 5, 1, Window::uniform(2, 3, 1, 1)),
        (&[2, 3, 650], 18, 1, Window::uniform(1, 2, 1, 1)),
        (&[1, 2, 3, 2], 3, 1, Window::uniform(2, 7, 1, 3)),
        (&[2, 5, 6, 3], 4, 1, Window::uniform(2, 3, 1, 1)),
        (&[3, 14, 15, 1], 17, 1, Window::uniform(2, 3, 1, 1)),
        (&[2, 7, 7, 4], 6, 2, Window::uniform(2, 3, 2, 1)),
        (&[2, 6, 5, 5], 70, 1, Window::uniform(2, 1, 2, 0)),
        (&[1, 9, 8, 4], 8, 4, uneven),
        (&[2, 11, 2], 3, 1, Window::uniform(1, 4, 1, 0)),
        (&[1, 4, 3, 5, 2], 3, 1, Window::uniform(3, 2, 2, 1)),
        (&[1, 2, 2, 70], 131, 1, Window::uniform(2, 3, 1, 1)),
        (&[1, 1, 1, 2], 2, 1, Window::uniform(2, 3, 3, 4)),
        (&[0, 4, 4, 2], 3, 1, Window::uniform(2, 3, 1, 1)),
        (&[2, 3, 3, 0], 3, 1, Window::uniform(2, 3, 1, 1)),
    ];
    for (index, (image, outputs, groups, window)) in cases.into_iter().enumerate() {
        let inputs = image[image.len() - 1] / groups;
        let last = image.len() - 1;
        let weights: Vec<usize> =
            [outputs, inputs].into_iter().chain(window.axes.iter().map(|axis| axis.size)).collect();
        let draws = [Any(image), Any(&weights), Any(&[outputs])];
        op(Conv { window: window.clone(), groups }, &draws[..3 - index % 2], |x| {
            x[0].slide(&window, outputs, |at, taps| {
                let first = at[last] / (outputs / groups) * inputs;
                let terms =
                    taps.iter().filter_map(|(tap, pixel)| Some((tap, pixel.as_ref()?))).flat_map(|(tap, pixel)| {
                        (0..inputs).map(move |input| {
                            x[0].at(&with(pixel, last, first + input))
                                * x[1].at(&[&[at[last], input], &tap[..]].concat())
                        })
                    });
                terms.sum::<f64>() + x.get(2).map_or(0.0, |bias| bias.at(at))
            })
        });
    }
}

#[test]
fn pools() {
    let cases: [(&[usize], Window); 5] = [
        (&[3, 6, 7, 51], Window::uniform(2, 2, 2, 0)),
        (&[2, 5, 5, 2], Window::uniform(2, 3, 1, 1)),
        (&[1, 8, 6, 3], Window { axes: vec![axis(3, 2, 1, [1, 1]), axis(2, 3, 2, [0, 1])], ceil: true }),
        (&[5, 900, 9], Window::uniform(1, 3, 2, 1)),
        (&[1, 3, 4, 5, 2], Window::uniform(3, 2, 1, 0)),
    ];
    for (image, window) in cases {
        let pool = |x: &Plain, f: &dyn Fn(&[f64], usize) -> f64| {
            x.slide(&window, image[image.len() - 1], |_, taps| {
                f(&taps.iter().filter_map(|(_, pixel)| Some(x.at(pixel.as_ref()?))).collect::<Vec<_>>(), taps.len())
            })
        };
        op(MaxPool { window: window.clone() }, &[Any(image)], |x| {
            pool(&x[0], &|x, _| x.iter().copied().fold(f64::MIN, f64::max))
        });
        for count_padding in [false, true] {
            op(AvgPool { window: window.clone(), count_padding }, &[Any(image)], |x| {
                pool(&x[0], &|x, taps| x.iter().sum::<f64>() / if count_padding { taps } else { x.len() } as f64)
            });
        }
    }
}

#[test]
fn norms() {
    for shape in [&[4, 5][..], &[2, 3, 37], &[2100, 19], &[0, 3]] {
        let last = shape.len() - 1;
        let features = &shape[shape.len() - 1..];
        let plain = |axes: Vec<usize>| {
            move |x: &[Plain]| {
                let mean = |x: &[f64]| x.iter().sum::<f64>() / x.len() as f64;
                let squares = Plain::zip(&x[..1], |x| x[0] * x[0]);
                let moments = [x[0].reduce(&axes, mean), squares.reduce(&axes, mean)];
                Plain::zip(&[x, &moments].concat(), |x| {
                    (x[0] - x[3]) / (x[4] - x[3] * x[3] + 1e-3).sqrt() * x[1] + x[2]
                })
            }
        };
        let inputs = [Any(shape), Any(features), Any(features)];
        op(LayerNorm { epsilon: 1e-3 }, &inputs, plain(vec![last]));
        op(BatchNorm { epsilon: 1e-3 }, &inputs, plain((0..last).collect()));
    }
}

#[test]
fn rms_norm() {
    for shape in [&[4, 5][..], &[2, 3, 37], &[2100, 19], &[0, 3]] {
        let last = shape.len() - 1;
        op(RmsNorm { epsilon: 1e-3 }, &[Any(shape), Any(&shape[last..])], |x| {
            let squares = x[0].reduce(&[last], |x| x.iter().map(|x| x * x).sum::<f64>() / x.len() as f64);
            Plain::zip(&[x[0].clone(), x[1].clone(), squares], |x| x[0] / (x[2] + 1e-3).sqrt() * x[1])
        });
    }
}

#[test]
fn rotary_embedding() {
    for (shape, table) in [(&[2, 5, 3, 6][..], &[1, 5, 1, 6][..]), (&[2, 3, 700, 8], &[700, 8]), (&[4, 2], &[4, 2])] {
        let last = shape.len() - 1;
        let half = shape[last] / 2;
        op(Rotary { transposed: false }, &[Any(shape), Any(table), Any(table)], |x| {
            let turned = Plain::new(shape, |at| match at[last].checked_sub(half) {
                Some(first) => x[0].at(&with(at, last, first)),
                None => -x[0].at(&with(at, last, at[last] + half)),
            });
            Plain::zip(&[x, &[turned]].concat(), |x| x[0] * x[1] + x[3] * x[2])
        });
    }
}

#[test]
fn a_product_with_its_cross_entropy() {
    for (rows, transposed, has_bias) in [(7, true, true), (600, false, false), (2100, true, false), (0, false, true)] {
        let width = 5;
        let classes = 19;
        let weights = if transposed { [classes, width] } else { [width, classes] };
        let draws = [Integers(&[rows], -6, classes as i64), Any(&[rows, width]), Any(&weights), Any(&[classes])];
        let build = |output: usize| {
            move |b: &mut Builder, x: &[Value]| {
                let is_ignored = b.with_number(x[0], Compare::Less, 0.0)?;
                let ignored = b.scalar(DType::I64, IGNORED_LABEL as f64);
                let mut inputs = vec![b.apply(Select, &[is_ignored, ignored, x[0]])?];
                let wide = if b.dtype(x[1]) == DType::F64 { DType::F64 } else { DType::F32 };
                for &factor in &x[1..] {
                    inputs.push(b.cast(factor, wide)?);
                }
                let op = LinearCrossEntropy { transposed, has_bias, rounds: false, gradients: None, band: None };
                Ok(b.apply_all(op, &inputs)?[output])
            }
        };
        let logarithms = |x: &[Plain]| {
            let products = x[1].matmul(&x[2].transpose_matrices(transposed));
            Plain::zip(&[&[products], &x[3..]].concat(), |x| x.iter().sum()).log_softmax()
        };
        let of_label = |x: &[Plain], f: &dyn Fn(&[f64], usize) -> f64| {
            let all = logarithms(x);
            let row = |at: usize| &all.data[at * classes..][..classes];
            Plain::new(&[rows], |at| if x[0].at(at) < 0.0 { 0.0 } else { f(row(at[0]), x[0].at(at) as usize) })
        };
        let draws = &draws[..3 + usize::from(has_bias)];
        check("losses", draws, build(0), |x| of_label(x, &|row, label| -row[label]));
        check("hits", draws, build(1), |x| of_label(x, &|row, label| row.iter().all(|&x| x <= row[label]).into()));
    }
}

#[test]
fn softmax_and_cross_entropy() {
    for shape in [&[3, 10][..], &[2, 5, 1], &[9, 1100], &[0, 4]] {
        op(Softmax { log: true }, &[Any(shape)], |x| x[0].log_softmax());
        op(Softmax { log: false }, &[Any(shape)], |x| Plain::zip(&[x[0].log_softmax()], |x| x[0].exp()));
        let (&classes, rows) = shape.split_last().unwrap();
        op(CrossEntropy, &[Any(shape), Integers(rows, 0, classes as i64)], |x| {
            let logarithms = x[0].log_softmax();
            Plain::new(rows, |at| -logarithms.at(&[at, &[x[1].at(at) as usize]].concat()))
        });
    }
    op(CrossEntropy, &[Any(&[2, 3]), Integers(&[2], IGNORED_LABEL, IGNORED_LABEL + 1)], |_| Plain::new(&[2], |_| 0.0));
}

#[test]
fn squares_are_summed_block_by_block() {
    let x = Array::from_f64s(DType::F32, &[2, BLOCK + 3], &vec![2.0; 2 * BLOCK + 6]).unwrap();
    let sums = crate::harness::run(&[x], |b, x| b.apply(BlockSquares, x)).unwrap();
    assert_eq!(sums.to_f64s(), [BLOCK, BLOCK, 6].map(|count| 4.0 * count as f64));
}

#[test]
fn dropout_scales_what_it_keeps() {
    let dropout = |b: &mut Builder, x: &[Value]| {
        let key = b.constant(Array::new(&[2], &[1i64, 2])?);
        b.apply_all(Dropout { rate: 0.25, stream: 3, batch_axis: None }, &[x[0], key])
    };
    let kept =
        crate::harness::run(&[Array::zeros(DType::F32, &[200, 100]).unwrap()], |b, x| Ok(dropout(b, x)?[1])).unwrap();
    let kept = Plain { shape: vec![200, 100], data: kept.to_f64s() };
    assert!((kept.data.iter().sum::<f64>() / 20_000.0 - 0.75).abs() < 0.01);
    check(
        "dropout",
        &[Any(&[200, 100])],
        |b, x| Ok(dropout(b, x)?[0]),
        |x| Plain::zip(&[x[0].clone(), kept.clone()], |x| x[0] * x[1] / 0.75),
    );
}
