//! Elementwise ops, their fused chains and all copies, as generated bodies of one strided kernel.

use std::fmt::Write;

use polyreme_core::DType;
use polyreme_core::ir::Type;
use polyreme_core::ops::{
    Binary, Broadcast, Compare, Concat, Formula, Fused, Op, Slice, Split, Standardize, StandardizeGrad, Transpose,
    Unary, Unslice,
};

use super::{At, Recipe, computed, each, stored};

/// How a kernel walks a tensor: where it starts, and its stride along each axis of the walk.
pub(super) struct View {
    at: At,
    strides: Vec<isize>,
}

fn strides(sizes: &[usize]) -> Vec<isize> {
    (0..sizes.len()).map(|axis| sizes[axis + 1..].iter().product::<usize>() as isize).collect()
}

impl View {
    /// A dense tensor of type `ty`, repeated to `sizes`.
    pub fn of(at: At, ty: &Type, sizes: &[usize]) -> Self {
        let own = [vec![1; sizes.len() - ty.rank()], ty.shape.sizes()].concat();
        Self {
            at,
            strides: strides(&own)
                .into_iter()
                .zip(own)
                .map(|(stride, size)| if size == 1 { 0 } else { stride })
                .collect(),
        }
    }

    fn sliced(at: At, ty: &Type, Slice { axis, start, len, step }: Slice) -> Self {
        let start = start.size();
        let len = len.size();
        let mut strides = strides(&ty.shape.sizes());
        let at = at.plus(if len > 0 { start * strides[axis] as usize * ty.dtype.size() } else { 0 });
        strides[axis] *= if len > 1 { step } else { 1 };
        Self { at, strides }
    }
}

impl Recipe<'_> {
    /// Runs `body` at each position of `sizes`. It reaches operand `n` as `AT(type, n)`, and `extra` as `REAL(EXTRA + n)`.
    pub(super) fn map(&mut self, dtype: DType, sizes: &[usize], views: &[View], body: &str, extra: &[f64]) {
        // Axes that all operands walk as one are one, which spares a division each. The fastest comes first.
        let mut axes: Vec<(usize, Vec<isize>)> = Vec::new();
        for (axis, &size) in sizes.iter().enumerate().rev().filter(|&(_, &size)| size != 1) {
            let strides: Vec<isize> = views.iter().map(|view| view.strides[axis]).collect();
            match axes.last_mut() {
                Some((inner, own))
                    if own.iter().zip(&strides).all(|(own, stride)| own * *inner as isize == *stride) =>
                {
                    *inner *= size
                }
                _ => axes.push((size, strides)),
            }
        }
        let (count, room) = (sizes.iter().product::<usize>(), axes.len().max(5));
        let mut numbers = vec![count as u64, axes.len() as u64];
        numbers.extend((0..room).map(|axis| axes.get(axis).map_or(1, |(size, _)| *size as u64)));
        numbers.extend(
            (0..views.len() * room).map(|at| axes.get(at % room).map_or(0, |(_, strides)| strides[at / room] as u64)),
        );
        numbers.extend(extra.iter().map(|real| real.to_bits()));
        let defines = format!(
            "#define OPERANDS {}\n#define AXES {room}\n#define WORDS {}\n#define BODY {body}",
            views.len(),
            views.len() + numbers.len()
        );
        let addresses: Vec<At> = views.iter().map(|view| view.at).collect();
        self.call(
            self.source(dtype, &defines, include_str!("../kernels/map.cu")),
            "map",
            each(count),
            &addresses,
            &numbers,
        );
    }

    fn copy(&mut self, sizes: &[usize], from: View, to: View) {
        let word = match self.outputs[0].dtype.size() {
            1 => DType::U8,
            2 => DType::Bf16,
            4 => DType::I32,
            _ => DType::I64,
        };
        self.map(word, sizes, &[from, to], "AT(T, 1) = AT(T, 0);", &[]);
    }

    /// All inputs and outputs, each repeated to the shape of the first output.
    fn elementwise(&mut self, dtype: DType, body: &str, extra: &[f64]) {
        let sizes = self.outputs[0].shape.sizes();
        let views: Vec<View> = self
            .inputs
            .iter()
            .chain(self.outputs)
            .enumerate()
            .map(|(index, ty)| View::of(At(index, 0), ty, &sizes))
            .collect();
        self.map(dtype, &sizes, &views, body, extra);
    }

    /// All loads come before all stores, so an output may be an input.
    fn fused(&mut self, Fused { links, results, .. }: &Fused) {
        let (mut dtypes, mut body): (Vec<DType>, _) = (self.inputs.iter().map(|ty| ty.dtype).collect(), String::new());
        for (index, &dtype) in dtypes.iter().enumerate() {
            let _ = write!(body, "const {} v{index} = wide(AT({}, {index})); ", computed(dtype), stored(dtype));
        }
        for link in links {
            let formula = expression(
                link.formula,
                &link.operands.iter().map(|operand| format!("v{operand}")).collect::<Vec<_>>(),
                dtypes[link.operands[0]],
                link.dtype,
            );
            // Each link rounds as its own op would, so the bits do not depend on where a chain was cut.
            let _ = write!(
                body,
                "const {} v{} = wide(Narrow<{}>::of({formula})); ",
                computed(link.dtype),
                dtypes.len(),
                stored(link.dtype)
            );
            dtypes.push(link.dtype);
        }
        for (operand, &result) in (self.inputs.len()..).zip(results) {
            let _ = write!(body, "AT({0}, {operand}) = Narrow<{0}>::of(v{result}); ", stored(dtypes[result]));
        }
        self.elementwise(DType::F32, &body, &[]);
    }
}

fn expression(formula: Formula, x: &[String], from: DType, to: DType) -> String {
    let function = match formula {
        Formula::Unary(Unary::Neg) => "negated",
        Formula::Unary(Unary::Abs) => "magnitude",
        Formula::Unary(Unary::Sign) => "sign_of",
        Formula::Unary(Unary::Relu) => return format!("gated({0}, {0})", x[0]),
        Formula::Unary(Unary::Round) => "rint",
        Formula::Unary(ref op) => op.name(),
        Formula::Binary(Binary::Add) => "plus",
        Formula::Binary(Binary::Sub) => "minus",
        Formula::Binary(Binary::Mul) => "times",
        Formula::Binary(Binary::Div) => "over",
        Formula::Binary(Binary::Rem) => "left_over",
        Formula::Binary(Binary::Pow) => "power",
        Formula::Binary(Binary::Max) => "larger",
        Formula::Binary(Binary::Min) => "smaller",
        Formula::Binary(Binary::ReluGrad) => "gated",
        Formula::Binary(Binary::SwiGlu) => "swiglu",
        Formula::Compare(Compare::Equal) => return x.join(" == "),
        Formula::Compare(Compare::NotEqual) => return x.join(" != "),
        Formula::Compare(Compare::Less) => return x.join(" < "),
        Formula::Compare(Compare::LessEqual) => return x.join(" <= "),
        Formula::Select => return format!("{} ? {} : {}", x[0], x[1], x[2]),
        Formula::Cast if to == DType::Bool => return format!("{} != 0", x[0]),
        Formula::Cast if from.is_float() && !to.is_float() => {
            return format!("saturated<{to}>({}, {})", x[0], bounds(to).join(", "));
        }
        Formula::Cast => return x[0].clone(),
    };
    format!("{function}({})", x.join(", "))
}

/// The lowest and the highest value of a type, in CUDA.
pub(super) fn bounds(dtype: DType) -> [&'static str; 2] {
    match dtype {
        DType::Bool => ["0", "1"],
        DType::U8 => ["0", "255"],
        DType::I32 => ["(-2147483647 - 1)", "2147483647"],
        DType::I64 => ["(-9223372036854775807ll - 1)", "9223372036854775807ll"],
        _ => ["-INFINITE", "INFINITE"],
    }
}

pub(super) fn offer(recipe: &mut Recipe, op: &dyn Op) -> Option<()> {
    let (inputs, outputs) = (recipe.inputs, recipe.outputs);
    let (sizes, first) = (outputs[0].shape.sizes(), recipe.output(0));
    let whole = |at: At, ty: &Type| View::of(at, ty, &ty.shape.sizes());
    if let Some(fused) = op
        .downcast::<Fused>()
        .cloned()
        .or_else(|| Fused::of_one(op, inputs.len(), outputs[0]).filter(|_| op.downcast::<Broadcast>().is_none()))
    {
        recipe.fused(&fused);
    } else if op.downcast::<Broadcast>().is_some() {
        recipe.copy(&sizes, View::of(At(0, 0), inputs[0], &sizes), whole(first, outputs[0]));
    } else if let Some(Transpose { axes }) = op.downcast() {
        let own = strides(&inputs[0].shape.sizes());
        recipe.copy(
            &sizes,
            View { at: At(0, 0), strides: axes.iter().map(|&axis| own[axis]).collect() },
            whole(first, outputs[0]),
        );
    } else if let Some(&slice) = op.downcast() {
        recipe.copy(&sizes, View::sliced(At(0, 0), inputs[0], slice), whole(first, outputs[0]));
    } else if let Some(&Unslice { slice, .. }) = op.downcast() {
        recipe.zero(0);
        recipe.copy(&inputs[0].shape.sizes(), whole(At(0, 0), inputs[0]), View::sliced(first, outputs[0], slice));
    } else if let Some(&Concat { axis }) = op.downcast() {
        inputs.iter().enumerate().fold(0, |start, (index, ty)| {
            let part = ty.shape.sizes();
            recipe.copy(
                &part,
                whole(At(index, 0), ty),
                View::sliced(first, outputs[0], Slice::run(axis, start, part[axis])),
            );
            start + part[axis]
        });
    } else if let Some(&Split { axis, .. }) = op.downcast() {
        outputs.iter().enumerate().fold(0, |start, (index, ty)| {
            let part = ty.shape.sizes();
            recipe.copy(
                &part,
                View::sliced(At(0, 0), inputs[0], Slice::run(axis, start, part[axis])),
                whole(recipe.output(index), ty),
            );
            start + part[axis]
        });
    } else if let Some(Standardize { epsilon, .. }) = op.downcast() {
        let body = "AT(T, 5) = STORED((wide(AT(T, 0)) - wide(AT(T, 3))) * (wide(AT(T, 1)) * inverse_deviation(wide(AT(T, 4)), REAL(EXTRA))) + wide(AT(T, 2)));";
        recipe.elementwise(inputs[0].dtype, body, &[*epsilon]);
    } else {
        let StandardizeGrad(Standardize { epsilon, rows, .. }) = op.downcast()?;
        let body = "const A inverse = inverse_deviation(wide(AT(T, 4)), REAL(EXTRA)), rows = (A)REAL(EXTRA + 1); \
                    const A slope = wide(AT(T, 5)) * inverse / rows, offset = wide(AT(T, 6)) / rows; \
                    AT(T, 7) = STORED((wide(AT(T, 0)) - offset - (wide(AT(T, 1)) - wide(AT(T, 3))) * slope) * (wide(AT(T, 2)) * inverse));";
        recipe.elementwise(inputs[0].dtype, body, &[*epsilon, rows.bound() as f64]);
    }
    Some(())
}
