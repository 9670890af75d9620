//! The ONNX nodes that stand for each op.

use polyreme_core::ir::{self, Dim, Value};
use polyreme_core::ops::*;
use polyreme_core::{Array, DType, Result, bail, ensure, error};

use super::Exporter;
use crate::onnx::proto::{Attribute, Node};
use crate::onnx::tensor;

/// `reduce_sum` as `ReduceSum`.
fn camel_case(name: &str) -> String {
    name.split('_').map(|word| word[..1].to_uppercase() + &word[1..]).collect()
}

fn sliding(window: &Window) -> Vec<Attribute> {
    let each = |name, entry: fn(&WindowAxis) -> usize| Attribute::of_ints(name, window.axes.iter().map(entry));
    let pads = Attribute::of_ints(
        "pads",
        [0, 1].into_iter().flat_map(|side| window.axes.iter().map(move |axis| axis.padding[side])),
    );
    vec![
        each("kernel_shape", |axis| axis.size),
        each("strides", |axis| axis.stride),
        each("dilations", |axis| axis.dilation),
        pads,
    ]
}

impl Exporter<'_> {
    pub(super) fn op(&mut self, node: &ir::Node) -> Result<()> {
        let x = node.inputs[0];
        let output = node.outputs[0];
        let dtype = self.program.ty(x).dtype;
        let undefined: &[&str] = match dtype {
            DType::U8 => &["neg", "relu", "pow", "reduce_sum", "reduce_product", "reduce_sum_squares", "cumsum"],
            DType::Bool => &["less", "less_equal"],
            DType::Bf16 => &["conv", "max_pool", "avg_pool", "sin", "cos", "round", "softplus"],
            _ => &[],
        };
        ensure!(
            !undefined.contains(&node.operation.name()),
            Invalid,
            "ONNX does not define it for {dtype}; cast the input"
        );
        let written = if let Some(op) = node.op::<Transpose>() {
            let (name, pending) = self.values[&x].clone();
            (name, Some(pending.map_or(op.clone(), |first| first.then(op))))
        } else if let Some((operator, attributes)) = channels_first(node) {
            let rank = self.program.ty(x).rank();
            let to_first = Transpose::moving(rank, rank - 1, 1);
            let mut inputs = vec![self.transposed(x, Some(&to_first))];
            inputs.extend(node.inputs[1..].iter().map(|&input| self.name(input)));
            (self.node(operator, inputs, attributes), Some(to_first.inverse()))
        } else if let Some(op) = node.op::<MatMul>() {
            (self.matmul(*op, &node.inputs), None)
        } else if let Some(op) = node.op::<PlainAttention>() {
            (self.attention(*op, &node.inputs)?, None)
        } else {
            let inputs: Vec<String> = node.inputs.iter().map(|&input| self.name(input)).collect();
            (self.plain(node, inputs)?, None)
        };
        self.values.insert(output, written);
        Ok(())
    }

    fn matmul(&mut self, op: MatMul, inputs: &[Value]) -> String {
        let ranks = [0, 1].map(|side| self.program.ty(inputs[side]).rank());
        let flags = [op.transpose_left, op.transpose_right];
        if ranks == [2, 2] {
            let inputs = inputs.iter().map(|&input| self.name(input)).collect();
            return self.node(
                "Gemm",
                inputs,
                vec![Attribute::of_int("transA", flags[0].into()), Attribute::of_int("transB", flags[1].into())],
            );
        }
        let sides = [0, 1].map(|side| {
            self.transposed(
                inputs[side],
                flags[side].then(|| Transpose::moving(ranks[side], ranks[side] - 2, ranks[side])).as_ref(),
            )
        });
        let product = self.node("MatMul", sides.into(), Vec::new());
        let Some(&bias) = inputs.get(2) else { return product };
        let bias = self.name(bias);
        self.node("Add", vec![product, bias], Vec::new())
    }

    /// The opset that is written has no operator for it.
    fn attention(&mut self, op: PlainAttention, inputs: &[Value]) -> Result<String> {
        let dtype = self.program.ty(inputs[0]).dtype;
        let number = |number: f64| Array::from_f64s(dtype, &[], &[number]);
        let products = self.matmul(MatMul { transpose_left: false, transpose_right: true }, &inputs[..2]);
        let scale = self.constant(&number(op.scale)?);
        let mut scores = self.node("Mul", vec![products, scale], Vec::new());
        if op.causal {
            let sizes = self.node("Shape", vec![scores.clone()], vec![Attribute::of_int("start", -2)]);
            let lowest = self.constant(&number(f64::NEG_INFINITY)?);
            let hidden = self.node("Expand", vec![lowest, sizes], Vec::new());
            let above_diagonal = self.constant(&Array::scalar(1i64));
            let mask = self.node("Trilu", vec![hidden, above_diagonal], Vec::new());
            scores = self.node("Add", vec![scores, mask], Vec::new());
        }
        let weights = self.node("Softmax", vec![scores], Vec::new());
        let values = self.name(inputs[2]);
        Ok(self.node("MatMul", vec![weights, values], Vec::new()))
    }

    fn plain(&mut self, node: &ir::Node, mut inputs: Vec<String>) -> Result<String> {
        let ty = self.program.ty(node.inputs[0]);
        let axis = |axis: usize| Attribute::of_int("axis", axis as i64);
        let mut operator = camel_case(node.operation.name());
        let mut attributes = Vec::new();
        if let Some(op) = node.op::<Unary>() {
            if *op == Unary::GeluTanh {
                operator = "Gelu".into();
                attributes = vec![Attribute::of_text("approximate", "tanh")];
            } else if *op == Unary::Relu6 {
                operator = "Clip".into();
                for bound in [0.0, 6.0] {
                    inputs.push(self.constant(&Array::from_f64s(ty.dtype, &[], &[bound])?));
                }
            }
        } else if let Some(op) = node.op::<Binary>() {
            match (op, ty.dtype) {
                (Binary::Max, DType::Bool) => operator = "Or".into(),
                (Binary::Min, DType::Bool) => operator = "And".into(),
                (Binary::Rem, _) => (operator, attributes) = ("Mod".into(), vec![Attribute::of_int("fmod", 1)]),
                _ => {}
            }
        } else if let Some(op) = node.op::<Compare>() {
            match op {
                Compare::LessEqual => operator = "LessOrEqual".into(),
                Compare::NotEqual => (operator, inputs) = ("Not".into(), vec![self.node("Equal", inputs, Vec::new())]),
                _ => {}
            }
        } else if node.op::<Select>().is_some() {
            operator = "Where".into();
        } else if node.op::<Identity>().is_some() {
            operator = "Identity".into();
        } else if let Some(Cast { to }) = node.op() {
            attributes.push(Attribute::of_int("to", tensor::code(*to).into()));
        } else if let Some(Reshape { shape }) = node.op() {
            inputs.push(self.shape(shape, true)?);
        } else if let Some(Broadcast { shape }) = node.op() {
            operator = "Expand".into();
            inputs.push(self.shape(shape, false)?);
        } else if let Some(&Slice { axis, start, len, step }) = node.op() {
            let start = start.size();
            let len = len.size();
            let end = start as i64 + len as i64 * step as i64;
            inputs.extend(
                [start as i64, if end < 0 { i64::MIN } else { end }, axis as i64, step as i64]
                    .map(|number| self.list([number])),
            );
        } else if let Some(op) = node.op::<Split>() {
            inputs.push(self.list(op.sizes.iter().map(|size| size.size() as i64)));
            let outputs = self.outputs(node);
            self.graph.nodes.push(Node::new("Split", inputs, outputs.clone(), vec![axis(op.axis)]));
            return Ok(outputs[0].clone());
        } else if let Some(own) = node.op::<Concat>().map(|op| op.axis).or(node.op::<Gather>().map(|op| op.axis)) {
            attributes.push(axis(own));
        } else if let Some(Reduce { axes, keep, .. }) = node.op() {
            operator = operator.replace("Squares", "Square").replace("Product", "Prod");
            inputs.push(self.list(axes.clone().map(|axis| axis as i64)));
            attributes
                .extend([Attribute::of_int("keepdims", (*keep).into()), Attribute::of_int("noop_with_empty_axes", 1)]);
        } else if let Some(op) = node.op::<ArgExtreme>() {
            operator = if op.largest { "ArgMax" } else { "ArgMin" }.into();
            attributes.extend([
                axis(op.axis),
                Attribute::of_int("keepdims", op.keep.into()),
                Attribute::of_int("select_last_index", op.last.into()),
            ]);
        } else if let Some(op) = node.op::<CumSum>() {
            operator = "CumSum".into();
            attributes = vec![
                Attribute::of_int("reverse", op.reverse.into()),
                Attribute::of_int("exclusive", op.exclusive.into()),
            ];
            inputs.push(self.constant(&Array::scalar(op.axis as i64)));
        } else if let Some(Extent { axes }) = node.op() {
            let sizes = self.node("Shape", inputs, Vec::new());
            let picks = self.list(axes.iter().map(|&axis| axis as i64));
            let picked = self.node("Gather", vec![sizes, picks], Vec::new());
            inputs = vec![self.node("ReduceProd", vec![picked], vec![Attribute::of_int("keepdims", 0)])];
            operator = "Cast".into();
            attributes = vec![Attribute::of_int("to", tensor::code(ty.dtype).into())];
        } else if let Some(&LayerNorm { epsilon }) = node.op() {
            operator = "LayerNormalization".into();
            attributes = vec![Attribute::of_float("epsilon", epsilon)];
        } else if node.op::<Softmax>().is_none() {
            bail!(Invalid, "ONNX has nothing like it; save the weights as .safetensors");
        }
        Ok(self.node(&operator, inputs, attributes))
    }

    /// A shape as a tensor. With `open`, one axis that is not fixed can be left to the reader.
    fn shape(&mut self, shape: &[Dim], open: bool) -> Result<String> {
        let size = |dim: &Dim| dim.fixed().map_or(-1, |size| size as i64);
        if shape.iter().filter(|dim| dim.fixed().is_none()).count() <= usize::from(open) {
            return Ok(self.list(shape.iter().map(size)));
        }
        let mut parts = Vec::new();
        for dim in shape {
            if !matches!(dim, Dim::Named(_)) {
                parts.push(self.list([size(dim)]));
                continue;
            }
            let written =
                self.program.inputs().iter().filter(|input| self.graph.inputs.iter().any(|own| own.name == input.name));
            let source = written
                .into_iter()
                .find_map(|input| Some((input.name.clone(), input.ty.shape.iter().position(|own| own == dim)? as i64)));
            let (input, axis) = source.ok_or_else(|| error!(Invalid, "no input has the axis {dim}"))?;
            parts.push(self.node(
                "Shape",
                vec![input],
                vec![Attribute::of_int("start", axis), Attribute::of_int("end", axis + 1)],
            ));
        }
        Ok(self.node("Concat", parts, vec![Attribute::of_int("axis", 0)]))
    }
}

/// The node of an op whose first input and output have their channels last.
fn channels_first(node: &ir::Node) -> Option<(&'static str, Vec<Attribute>)> {
    let pool = |window: &Window| [sliding(window), vec![Attribute::of_int("ceil_mode", window.ceil.into())]].concat();
    if let Some(Conv { window, groups }) = node.op() {
        Some(("Conv", [sliding(window), vec![Attribute::of_int("group", *groups as i64)]].concat()))
    } else if let Some(ConvInputGrad { conv: Conv { window, groups }, image }) = node.op() {
        let beyond = window.axes.iter().zip(&image[1..]).map(|(axis, size)| {
            let reach = axis.dilation * (axis.size - 1) + 1;
            (size.size() + axis.padding[0] + axis.padding[1] - reach) % axis.stride
        });
        let own = vec![Attribute::of_int("group", *groups as i64), Attribute::of_ints("output_padding", beyond)];
        Some(("ConvTranspose", [sliding(window), own].concat()))
    } else if let Some(MaxPool { window }) = node.op() {
        Some(("MaxPool", pool(window)))
    } else if let Some(AvgPool { window, count_padding }) = node.op() {
        Some((
            "AveragePool",
            [pool(window), vec![Attribute::of_int("count_include_pad", (*count_padding).into())]].concat(),
        ))
    } else {
        node.op().map(|&Normalize { epsilon }| ("BatchNormalization", vec![Attribute::of_float("epsilon", epsilon)]))
    }
}
