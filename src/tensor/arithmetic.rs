//! Elementwise ops, operators and matrix products.

use std::ops::{Add, Div, Mul, Neg, Sub};

use polyreme_core::ensure;
use polyreme_core::ops::{Binary, CastLike, Compare, MatMul, Op, Select, Unary};

use super::Content;
use crate::{Array, DType, Result, Tensor};

/// What can stand beside a tensor in an op: a tensor, or a number, which takes that tensor's element type.
pub trait Operand: sealed::Beside {}

mod sealed {
    pub trait Beside {
        fn beside(self, other: &crate::Tensor) -> crate::Result<crate::Tensor>;
    }
}

impl<T: sealed::Beside> Operand for T {}

impl sealed::Beside for Tensor {
    fn beside(self, _: &Tensor) -> Result<Tensor> {
        Ok(self)
    }
}

impl sealed::Beside for &Tensor {
    fn beside(self, _: &Tensor) -> Result<Tensor> {
        Ok(self.clone())
    }
}

impl sealed::Beside for f64 {
    #[track_caller]
    fn beside(self, other: &Tensor) -> Result<Tensor> {
        let dtype = other.dtype();
        let origin = other.graph.origin();
        if matches!(other.content, Content::Traced(value) if other.graph.state().main.is_undecided(value)) {
            return Tensor::scalar(self).apply(CastLike, &[other]);
        }
        let array = Array::from_f64s(dtype, &[], &[self])?;
        ensure!(
            dtype.is_float() || array.item()? == self,
            Invalid,
            "{self} is no {dtype}{origin}; cast the tensor first"
        );
        Ok(other.graph.constant(array))
    }
}

macro_rules! numbers {
    ($($number:ty),+) => {$(
        impl sealed::Beside for $number {
            #[track_caller]
            fn beside(self, other: &Tensor) -> Result<Tensor> {
                let fits = self as f64 as $number == self || other.dtype().is_float();
                ensure!(fits, Invalid, "{self} is too large for a plain number; make a tensor of it");
                (self as f64).beside(other)
            }
        }
    )+};
}

numbers!(i32, i64, usize);

macro_rules! unary {
    ($($(#[$doc:meta])* $name:ident = $op:ident;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self) -> Result<Self> {
            self.apply(Unary::$op, &[])
        }
    )+};
}

macro_rules! binary {
    ($($(#[$doc:meta])* $name:ident = $method:ident($op:expr);)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, other: impl Operand) -> Result<Self> {
            self.$method($op, other)
        }
    )+};
}

impl Tensor {
    unary! {
        /// The magnitude.
        abs = Abs;
        /// -1, 0 or 1.
        sign = Sign;
        /// The largest whole number that is not above.
        floor = Floor;
        /// The smallest whole number that is not below.
        ceil = Ceil;
        /// The nearest whole number; halves go to the even one.
        round = Round;
        /// The square root.
        sqrt = Sqrt;
        /// The exponential.
        exp = Exp;
        /// The natural logarithm.
        log = Log;
        /// The sine.
        sin = Sin;
        /// The cosine.
        cos = Cos;
        /// The hyperbolic tangent.
        tanh = Tanh;
        /// The error function.
        erf = Erf;
        /// The logistic function.
        sigmoid = Sigmoid;
        /// `log(1 + exp(x))`, without overflow.
        softplus = Softplus;
        /// Zero in place of negative numbers. NaN stays.
        relu = Relu;
        /// [`Self::relu`], but at most 6.
        relu6 = Relu6;
        /// `x · sigmoid(x)`.
        silu = Silu;
        /// The exact GELU.
        gelu = Gelu;
        /// The GELU as approximated through `tanh`.
        gelu_tanh = GeluTanh;
    }

    binary! {
        /// The power.
        pow = before(Binary::Pow);
        /// The larger of each pair, or NaN if either is. Of truth values: or.
        maximum = before(Binary::Max);
        /// The smaller of each pair, or NaN if either is. Of truth values: and.
        minimum = before(Binary::Min);
        /// `==`, as truth values.
        equal = before(Compare::Equal);
        /// `!=`, as truth values.
        not_equal = before(Compare::NotEqual);
        /// `<`, as truth values.
        less = before(Compare::Less);
        /// `<=`, as truth values.
        less_equal = before(Compare::LessEqual);
        /// `>`, as truth values.
        greater = after(Compare::Less);
        /// `>=`, as truth values.
        greater_equal = after(Compare::LessEqual);
    }

    /// `on_true` where this tensor of truth values holds, and else `on_false`.
    #[track_caller]
    pub fn where_cond(&self, on_true: &Self, on_false: impl Operand) -> Result<Self> {
        self.apply(Select, &[on_true, &on_false.beside(on_true)?])
    }

    /// Converts the elements as Rust's `as` does; anything but zero is true.
    #[track_caller]
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        self.record(&[], |b, x| b.cast(x[0], dtype))
    }

    /// The product of the matrices in the last two axes. The other axes broadcast.
    #[track_caller]
    pub fn matmul(&self, right: &Self) -> Result<Self> {
        self.apply(MatMul::default(), &[right])
    }

    #[track_caller]
    fn before(&self, op: impl Op, other: impl Operand) -> Result<Self> {
        self.apply(op, &[&other.beside(self)?])
    }

    #[track_caller]
    fn after(&self, op: impl Op, other: impl Operand) -> Result<Self> {
        other.beside(self)?.apply(op, &[self])
    }
}

macro_rules! operators {
    ($tensor:ty) => {
        operators!($tensor, Add add, Sub sub, Mul mul, Div div);

        impl Neg for $tensor {
            type Output = Result<Tensor>;

            #[track_caller]
            fn neg(self) -> Result<Tensor> {
                self.apply(Unary::Neg, &[])
            }
        }
    };
    ($tensor:ty, $($name:ident $method:ident),+) => {$(
        impl<T: Operand> $name<T> for $tensor {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, other: T) -> Result<Tensor> {
                self.before(Binary::$name, other)
            }
        }

        impl $name<$tensor> for f64 {
            type Output = Result<Tensor>;

            #[track_caller]
            fn $method(self, tensor: $tensor) -> Result<Tensor> {
                tensor.after(Binary::$name, self)
            }
        }
    )+};
}

operators!(Tensor);
operators!(&Tensor);
