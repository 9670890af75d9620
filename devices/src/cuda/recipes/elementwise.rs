//! Elementwise ops, their fused chains, rotary embedding and all copies.

use std::fmt::Write;

use polyreme_core::DType;
use polyreme_core::ops::{
    Binary, Broadcast, Compare, Concat, Formula, Fused, Op, Rotary, Slice, Split, Transpose, Unary, Unslice,
};

use super::map::{Map, View, strides};
use super::{Recipe, Tensor, computed, stored};

fn sliced(tensor: Tensor, sizes: &[usize], slice: Slice) -> View {
    let mut view = View::dense(tensor, sizes);
    if slice.len.size() > 0 {
        view = view.from(slice.start.size() * view.strides[slice.axis] as usize);
    }
    if slice.len.size() > 1 {
        view.strides[slice.axis] *= slice.step;
    }
    view
}

impl Recipe<'_> {
    /// An input, repeated to the shape of the first output.
    fn repeated_input(&self, index: usize) -> View {
        View::repeated(self.input(index), &self.inputs[index].shape.sizes(), self.outputs[0].rank())
    }

    fn whole_input(&self, index: usize) -> View {
        View::dense(self.input(index), &self.inputs[index].shape.sizes())
    }

    fn whole_output(&self, index: usize) -> View {
        View::dense(self.output(index), &self.outputs[index].shape.sizes())
    }

    /// All loads come before all stores, so an output may be an input.
    fn fused(&mut self, fused: &Fused) {
        let mut dtypes = Vec::from_iter(self.inputs.iter().map(|ty| ty.dtype));
        let mut names = Vec::from_iter((0..dtypes.len()).map(|input| format!("x{input}[lane]")));
        let mut body = String::new();
        for link in &fused.links {
            let operands = Vec::from_iter(link.operands.iter().map(|&operand| names[operand].clone()));
            let formula = expression(link.formula, &operands, dtypes[link.operands[0]], link.dtype);
            let name = format!("v{}", names.len());
            // Each link rounds as its own op would, so the bits do not depend on where a chain was cut.
            let _ =
                write!(body, "const {} {name} = wide(as<{}>({formula})); ", computed(link.dtype), stored(link.dtype));
            names.push(name);
            dtypes.push(link.dtype);
        }
        for (output, &result) in fused.results.iter().enumerate() {
            let _ = write!(body, "y{output}[lane] = {}; ", names[result]);
        }
        self.map(Map {
            sizes: &self.outputs[0].shape.sizes(),
            inputs: &Vec::from_iter((0..self.inputs.len()).map(|index| self.repeated_input(index))),
            outputs: &Vec::from_iter((0..self.outputs.len()).map(|index| self.whole_output(index))),
            body: Some(&body),
        });
    }

    /// A thread takes the same features of both halves.
    fn rotary(&mut self, rotary: Rotary) {
        let mut sizes = self.outputs[0].shape.sizes();
        let half = sizes.pop().expect("it has an axis of features") / 2;
        sizes.push(half);
        let halves = |view: View| [view.from(0), view.from(half)];
        // The inputs are the halves of the features, of the cosines and of the sines.
        let body = if rotary.transposed {
            "y0[lane] = x0[lane] * x2[lane] + x1[lane] * x5[lane]; y1[lane] = x1[lane] * x3[lane] - x0[lane] * x4[lane];"
        } else {
            "y0[lane] = x0[lane] * x2[lane] - x1[lane] * x4[lane]; y1[lane] = x1[lane] * x3[lane] + x0[lane] * x5[lane];"
        };
        self.map(Map {
            sizes: &sizes,
            inputs: [0, 1, 2].map(|index| halves(self.repeated_input(index))).as_flattened(),
            outputs: &halves(self.whole_output(0)),
            body: Some(body),
        });
    }

    fn concat(&mut self, axis: usize) {
        let sizes = self.outputs[0].shape.sizes();
        let mut start = 0;
        for (index, ty) in self.inputs.iter().enumerate() {
            let part = ty.shape.sizes();
            let to = sliced(self.output(0), &sizes, Slice::run(axis, start, part[axis]));
            self.copy(&part, self.whole_input(index), to);
            start += part[axis];
        }
    }

    fn split(&mut self, axis: usize) {
        let sizes = self.inputs[0].shape.sizes();
        let mut start = 0;
        for (index, ty) in self.outputs.iter().enumerate() {
            let part = ty.shape.sizes();
            let from = sliced(self.input(0), &sizes, Slice::run(axis, start, part[axis]));
            self.copy(&part, from, self.whole_output(index));
            start += part[axis];
        }
    }
}

pub(super) fn expression(formula: Formula, x: &[String], from: DType, to: DType) -> String {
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
        Formula::Binary(Binary::Relu6Grad) => "relu6_grad",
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
    let sizes = recipe.outputs[0].shape.sizes();
    if op.downcast::<Broadcast>().is_some() {
        recipe.copy(&sizes, recipe.repeated_input(0), recipe.whole_output(0));
    } else if let Some(fused) = op.downcast::<Fused>() {
        recipe.fused(fused);
    } else if let Some(fused) = Fused::of_one(op, recipe.inputs.len(), recipe.outputs[0]) {
        recipe.fused(&fused);
    } else if let Some(Transpose { axes }) = op.downcast() {
        let own = strides(&recipe.inputs[0].shape.sizes());
        let from = View { start: recipe.input(0), strides: axes.iter().map(|&axis| own[axis]).collect() };
        recipe.copy(&sizes, from, recipe.whole_output(0));
    } else if let Some(&slice) = op.downcast() {
        let from = sliced(recipe.input(0), &recipe.inputs[0].shape.sizes(), slice);
        recipe.copy(&sizes, from, recipe.whole_output(0));
    } else if let Some(&Unslice { slice, .. }) = op.downcast() {
        recipe.zero(recipe.output(0));
        let to = sliced(recipe.output(0), &sizes, slice);
        recipe.copy(&recipe.inputs[0].shape.sizes(), recipe.whole_input(0), to);
    } else if let Some(&Concat { axis }) = op.downcast() {
        recipe.concat(axis);
    } else if let Some(&Split { axis, .. }) = op.downcast() {
        recipe.split(axis);
    } else {
        recipe.rotary(*op.downcast()?);
    }
    Some(())
}
