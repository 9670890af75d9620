//! Ops on each element by itself. Inputs broadcast as in NumPy, and element types never convert unasked.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::sharding::broadcasting;
use super::{Backward, Gradients, Index, Op, operands, same_dtype, same_float};
use crate::ir::{Builder, Shape, Type, Value};
use crate::{DType, Result, bail, ensure};

/// Declares a family of ops that differ in nothing but their formula.
macro_rules! family {
    ($(#[$about:meta])* $family:ident { $($(#[$doc:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $family {
            $(#[doc = concat!("`", $name, "`.")] $(#[$doc])* $variant,)+
        }

        impl $family {
            /// Every member.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            fn label(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }
        }
    };
}

family! {
    /// A function of one number. All pass NaN on.
    Unary {
        Neg = "neg",
        Abs = "abs",
        Sign = "sign",
        Relu = "relu",
        /// `relu`, but at most 6. Of floats only.
        Relu6 = "relu6",
        Floor = "floor",
        Ceil = "ceil",
        /// Halves go to the even neighbour.
        Round = "round",
        Sqrt = "sqrt",
        Exp = "exp",
        Log = "log",
        Sin = "sin",
        Cos = "cos",
        Tanh = "tanh",
        Erf = "erf",
        Sigmoid = "sigmoid",
        Softplus = "softplus",
        Gelu = "gelu",
        /// The approximation through `tanh`.
        GeluTanh = "gelu_tanh",
        /// The derivative of `gelu`.
        GeluSlope = "gelu_slope",
        /// The derivative of `gelu_tanh`.
        GeluTanhSlope = "gelu_tanh_slope",
        /// `x sigmoid(x)`.
        Silu = "silu",
        /// The derivative of `silu`.
        SiluSlope = "silu_slope",
    }
}

family! {
    /// A function of two numbers. Integers wrap around, and dividing one by zero gives zero.
    Binary {
        Add = "add",
        Sub = "sub",
        Mul = "mul",
        /// Integers round towards zero.
        Div = "div",
        /// The remainder, with the sign of the dividend.
        Rem = "rem",
        Pow = "pow",
        /// Passes NaN on. Of truth values: or.
        Max = "max",
        /// Passes NaN on. Of truth values: and.
        Min = "min",
        /// Zero where the second input is not positive, and else the first.
        ReluGrad = "relu_grad",
        /// Zero where the second input is not strictly between 0 and 6, and else the first.
        Relu6Grad = "relu6_grad",
        /// The `silu` of the first input, times the second. Of floats only.
        SwiGlu = "swiglu",
    }
}

family! {
    /// A comparison, which gives truth values.
    Compare {
        Equal = "equal",
        NotEqual = "not_equal",
        Less = "less",
        LessEqual = "less_equal",
    }
}

impl Binary {
    /// The op that combines two parts of a reduction.
    pub fn of(reduction: super::Reduction) -> Self {
        match reduction {
            super::Reduction::Sum | super::Reduction::SumSquares => Self::Add,
            super::Reduction::Product => Self::Mul,
            super::Reduction::Max => Self::Max,
            super::Reduction::Min => Self::Min,
        }
    }
}

fn broadcast(dtype: DType, inputs: &[&Type]) -> Result<Vec<Type>> {
    let shape = inputs.iter().try_fold(Shape::default(), |shape, input| Shape::broadcast(&shape, &input.shape))?;
    Ok(vec![Type::new(dtype, shape)])
}

impl Op for Unary {
    fn name(&self) -> &str {
        self.label()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x] = operands(inputs)?;
        if x.dtype == DType::Bool || !matches!(self, Self::Neg | Self::Abs | Self::Sign | Self::Relu) {
            same_float(inputs)?;
        }
        Ok(vec![x.clone()])
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let x = at.inputs[0];
        let y = at.outputs[0];
        let g = at.gradient()?;
        let slope = match self {
            Self::Sign | Self::Floor | Self::Ceil | Self::Round => return Ok(Vec::new()),
            Self::Neg => return Ok(vec![Some(b.apply(Self::Neg, &[g])?)]),
            Self::Relu => return Ok(vec![Some(b.apply(Binary::ReluGrad, &[g, y])?)]),
            Self::Relu6 => return Ok(vec![Some(b.apply(Binary::Relu6Grad, &[g, y])?)]),
            Self::Log => return Ok(vec![Some(b.apply(Binary::Div, &[g, x])?)]),
            Self::Sqrt => b.number_with(0.5, Binary::Div, y)?,
            Self::Abs => b.apply(Self::Sign, &[x])?,
            Self::Exp => y,
            Self::Sin => b.apply(Self::Cos, &[x])?,
            Self::Cos => {
                let sine = b.apply(Self::Sin, &[x])?;
                b.apply(Self::Neg, &[sine])?
            }
            Self::Tanh => {
                let square = b.mul(y, y)?;
                b.number_with(1.0, Binary::Sub, square)?
            }
            Self::Erf => {
                let negated = b.apply(Self::Neg, &[x])?;
                let exponent = b.mul(x, negated)?;
                let bell = b.apply(Self::Exp, &[exponent])?;
                b.with_number(bell, Binary::Mul, FRAC_2_SQRT_PI)?
            }
            Self::Sigmoid => {
                let rest = b.number_with(1.0, Binary::Sub, y)?;
                b.mul(y, rest)?
            }
            Self::Softplus => b.apply(Self::Sigmoid, &[x])?,
            Self::Gelu => b.apply(Self::GeluSlope, &[x])?,
            Self::GeluTanh => b.apply(Self::GeluTanhSlope, &[x])?,
            Self::Silu => b.apply(Self::SiluSlope, &[x])?,
            Self::GeluSlope | Self::GeluTanhSlope | Self::SiluSlope => bail!(Invalid, "it has no gradient"),
        };
        Ok(vec![Some(b.mul(g, slope)?)])
    }

    fn in_place(&self, _: usize, _: usize) -> bool {
        true
    }
}

impl Op for Binary {
    fn name(&self) -> &str {
        self.label()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let dtype = same_dtype(&operands::<2>(inputs)?)?;
        if matches!(self, Self::SwiGlu | Self::Relu6Grad) {
            same_float(inputs)?;
        }
        let allowed = dtype != DType::Bool || matches!(self, Self::Max | Self::Min);
        ensure!(allowed, Invalid, "it needs numbers, not bool; cast the inputs");
        broadcast(dtype, inputs)
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let left = at.inputs[0];
        let right = at.inputs[1];
        let y = at.outputs[0];
        let g = at.gradient()?;
        let zero = b.scalar(b.dtype(g), 0.0);
        let (to_left, to_right) = match self {
            Self::Add => (g, g),
            Self::Sub => (g, b.apply(Unary::Neg, &[g])?),
            Self::Mul => (b.mul(g, right)?, b.mul(g, left)?),
            Self::Div => {
                let to_left = b.apply(Self::Div, &[g, right])?;
                let product = b.mul(to_left, y)?;
                (to_left, b.apply(Unary::Neg, &[product])?)
            }
            Self::Rem => {
                let removed = b.apply(Self::Sub, &[y, left])?;
                let quotient = b.apply(Self::Div, &[removed, right])?;
                (g, b.mul(g, quotient)?)
            }
            Self::Pow => {
                // Where the exponent or the base is zero, the formulas give 0 times infinity, and the limit is 0.
                let lowered = b.with_number(right, Self::Sub, 1.0)?;
                let power = b.apply(Self::Pow, &[left, lowered])?;
                let logarithm = b.apply(Unary::Log, &[left])?;
                let mut term = |factor, slope, vanishes| {
                    let slope = b.mul(factor, slope)?;
                    let vanishes = b.apply(Compare::Equal, &[vanishes, zero])?;
                    let slope = b.apply(Select, &[vanishes, zero, slope])?;
                    b.mul(g, slope)
                };
                (term(right, power, right)?, term(y, logarithm, left)?)
            }
            Self::Max | Self::Min => {
                let tie = b.apply(Compare::Equal, &[left, right])?;
                let half = b.with_number(g, Self::Mul, 0.5)?;
                let share = b.apply(Select, &[tie, half, g])?;
                let mut unless_less = |small, large| {
                    let loses = b.apply(Compare::Less, &[small, large])?;
                    b.apply(Select, &[loses, zero, share])
                };
                let to_larger = unless_less(left, right)?;
                let to_smaller = unless_less(right, left)?;
                if *self == Self::Max { (to_larger, to_smaller) } else { (to_smaller, to_larger) }
            }
            Self::SwiGlu => {
                let slope = b.apply(Unary::SiluSlope, &[left])?;
                let to_gate = b.mul(g, right)?;
                (b.mul(to_gate, slope)?, b.apply(Self::SwiGlu, &[left, g])?)
            }
            Self::ReluGrad | Self::Relu6Grad => {
                let passed = b.apply(*self, &[g, right])?;
                return Ok(vec![Some(b.sum_like(passed, left)?)]);
            }
        };
        Ok(vec![Some(b.sum_like(to_left, left)?), Some(b.sum_like(to_right, right)?)])
    }

    fn in_place(&self, _: usize, _: usize) -> bool {
        true
    }
}

impl Op for Compare {
    fn name(&self) -> &str {
        self.label()
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        same_dtype(&operands::<2>(inputs)?)?;
        broadcast(DType::Bool, inputs)
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }
}

/// The second input where the first is true, and else the third.
#[derive(Clone, Copy, Debug)]
pub struct Select;

impl Op for Select {
    fn name(&self) -> &str {
        "select"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [condition, on_true, on_false] = operands(inputs)?;
        ensure!(condition.dtype == DType::Bool, Invalid, "the condition must be bool, not {}", condition.dtype);
        broadcast(same_dtype(&[on_true, on_false])?, inputs)
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        let condition = at.inputs[0];
        let g = at.gradient()?;
        let zero = b.scalar(b.dtype(g), 0.0);
        let on_true = b.apply(Self, &[condition, g, zero])?;
        let on_false = b.apply(Self, &[condition, zero, g])?;
        Ok(vec![None, Some(b.sum_like(on_true, at.inputs[1])?), Some(b.sum_like(on_false, at.inputs[2])?)])
    }

    fn in_place(&self, _: usize, _: usize) -> bool {
        true
    }
}

/// Converts as Rust's `as` does; anything but zero is true.
#[derive(Clone, Copy, Debug)]
pub struct Cast {
    /// The new element type.
    pub to: DType,
}

impl Op for Cast {
    fn name(&self) -> &str {
        "cast"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        broadcast(self.to, &operands::<1>(inputs)?)
    }

    fn indices(&self, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<Index>> {
        Some(broadcasting(inputs, outputs, &[]))
    }

    fn gradient(&self, b: &mut Builder, at: &Backward) -> Result<Gradients> {
        Ok(vec![Some(b.cast(at.gradient()?, b.dtype(at.inputs[0]))?)])
    }

    fn attributes(&self) -> Option<String> {
        None
    }
}

/// The first input with the element type of the second, for when that is decided by a branch.
#[derive(Clone, Copy, Debug)]
pub struct CastLike;

impl Op for CastLike {
    fn name(&self) -> &str {
        "cast_like"
    }

    fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let [x, like] = operands(inputs)?;
        Ok(vec![Type::new(like.dtype, x.shape.clone())])
    }

    fn lower(&self, b: &mut Builder, inputs: &[Value]) -> Result<Option<Vec<Value>>> {
        Ok(Some(vec![b.cast(inputs[0], b.dtype(inputs[1]))?]))
    }
}

impl Builder {
    /// The product of two values.
    pub fn mul(&mut self, left: Value, right: Value) -> Result<Value> {
        self.apply(Binary::Mul, &[left, right])
    }

    /// `op` of `x` and a number of the same element type.
    pub fn with_number(&mut self, x: Value, op: impl Op, number: f64) -> Result<Value> {
        let number = self.scalar(self.dtype(x), number);
        self.apply(op, &[x, number])
    }

    /// `op` of a number and `x`, of the same element type.
    pub fn number_with(&mut self, number: f64, op: impl Op, x: Value) -> Result<Value> {
        let number = self.scalar(self.dtype(x), number);
        self.apply(op, &[number, x])
    }

    /// `x` with elements of type `to`.
    pub fn cast(&mut self, x: Value, to: DType) -> Result<Value> {
        if self.dtype(x) == to && !self.is_undecided(x) { Ok(x) } else { self.apply(Cast { to }, &[x]) }
    }
}
