//! Tells the names that authors give from those that exporters make up, and recovers the former where it can.

use super::super::proto::{Node, ValueInfo, lookup};

/// Words that exporters name values after: their own, and those of the ops that were folded into the value.
const MADE_UP: &str = "val const constant cst tmp node tensor scalar scalar_tensor scalar_tensor_default \
    lifted_tensor const_fold_opt const_slice initializer init generated_var to_copy to clone alias detach contiguous \
    copy convert_element_type convert_element_type_default cast full ones zeros one zero arange linspace eye tril \
    triu where masked_fill expand repeat view unsafe_view reshape squeeze unsqueeze permute transpose slice select \
    index cat concat stack add sub rsub mul div pow neg exp log sqrt rsqrt sin cos reciprocal clamp sum matmul gather \
    eps epsilon eager_tmp generated_tensor";

/// Words that authors use too, but without a number.
const NUMBERED: &str = "value temp var v c t x y n";

/// Whether a name looks like one that the model's author gave.
pub(super) fn is_authored(name: &str) -> bool {
    let lower = name.to_lowercase();
    if lower.contains('/') {
        // TensorFlow names every value by its path, and reads a variable through one op.
        return lower.contains("readvariableop")
            || ["kernel", "bias", "gamma", "beta"].iter().any(|end| lower.trim_end_matches(":0").ends_with(end));
    }
    let stem = lower.trim_matches(|c: char| c.is_ascii_digit() || "_.:".contains(c));
    let marked = ["onnx::", "p2o.", "helper.", "auto.", "const_", "constant_", "lifted_tensor"]
        .iter()
        .any(|mark| lower.starts_with(mark))
        || ["constant", ".tmp_", "lifted_tensor"].iter().any(|mark| lower.contains(mark));
    !stem.is_empty()
        && !marked
        && !MADE_UP.split_whitespace().chain(NUMBERED.split(' ').filter(|_| stem != lower)).any(|word| word == stem)
}

/// The last part of a dotted name.
pub(super) fn last_part(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}

/// Whether a name is one that only parameters have, and no buffers.
pub(super) fn sounds_like_parameter(name: &str) -> bool {
    ["weight", "bias", "gamma", "beta"].contains(&last_part(name))
}

/// The items of a Python list of strings.
fn items(list: &str) -> Vec<&str> {
    list.split('\'').skip(1).step_by(2).collect()
}

/// Whether PyTorch's exporter has marked a tensor as a parameter, or as something else.
pub(super) fn is_parameter(info: &ValueInfo) -> Option<bool> {
    lookup(&info.metadata, "pkg.torch.export.graph_signature.InputSpec.kind").map(|kind| kind == "PARAMETER")
}

const FOLDED_FROM: &str = "pkg.onnxscript.optimizer.folded_from";

/// Whether PyTorch's exporter has computed a tensor, which then has the name of an op.
pub(super) fn is_folded(info: &ValueInfo) -> bool {
    lookup(&info.metadata, FOLDED_FROM).is_some()
}

/// The tensors that PyTorch's exporter has computed this one from.
pub(super) fn folded_sources(info: &ValueInfo) -> Vec<&str> {
    lookup(&info.metadata, FOLDED_FROM).map_or(Vec::new(), |list| items(list))
}

/// The one named tensor that PyTorch's exporter has computed this one from.
pub(super) fn folded_from(info: &ValueInfo) -> Option<&str> {
    let mut sources = folded_sources(info)
        .into_iter()
        .filter(|source| is_authored(source) && (source.contains('.') || sounds_like_parameter(source)));
    sources.next().filter(|_| sources.next().is_none())
}

/// The dotted path of the module that a node came from, as either of PyTorch's exporters records it.
pub(super) fn module(node: &Node) -> Option<String> {
    if let Some(scopes) = lookup(&node.metadata, "pkg.torch.onnx.name_scopes") {
        return items(scopes).into_iter().rev().nth(1).filter(|path| !path.is_empty()).map(str::to_owned);
    }
    // As in "/layers/layers.0/linear/MatMul", where a container's name comes twice.
    let parts: Vec<&str> = node.name.strip_prefix('/')?.rsplit_once('/')?.0.split('/').collect();
    let repeated = |at: usize| {
        parts.get(at + 1).and_then(|next| next.strip_prefix(parts[at])).is_some_and(|rest| rest.starts_with('.'))
    };
    Some((0..parts.len()).filter(|&at| !repeated(at)).map(|at| parts[at]).collect::<Vec<_>>().join("."))
}

/// Whether `other` is the same input of a later call of the same layer. The older exporter numbers such calls.
pub(super) fn is_same_layer(first: (&Node, usize), other: (&Node, usize)) -> bool {
    let Some((own, theirs)) = module(first.0).zip(module(other.0)) else { return false };
    let is_later_call = other.0.name.starts_with('/')
        && theirs.rsplit_once('_').is_some_and(|(path, call)| path == own && call.parse::<u32>().is_ok());
    (own == theirs || is_later_call) && (&first.0.operator, first.1) == (&other.0.operator, other.1)
}

/// What PyTorch's layers call the tensor in this input.
pub(super) fn slot_name((node, index): (&Node, usize)) -> Option<&'static str> {
    Some(match (node.operator.as_str(), index) {
        ("BatchNormalization", 3) => "running_mean",
        ("BatchNormalization", 4) => "running_var",
        ("RNN" | "GRU" | "LSTM", _) => ["", "weight_ih", "weight_hh", "bias"].get(index)?,
        ("Add", _) | (_, 2) => "bias",
        _ => "weight",
    })
}

/// The name that PyTorch would have for the tensor in this input.
pub(super) fn by_use(user: (&Node, usize)) -> Option<String> {
    Some(format!("{}.{}", module(user.0)?, slot_name(user)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_exporters_names_are_told_from_authors() {
        let authored = [
            "position",
            "temp",
            "0.weight",
            "W1",
            "b",
            "cls_token",
            "linear_0.b_0",
            "layer_scale_1",
            "model/dense/BiasAdd/ReadVariableOp:0",
        ];
        let made_up = [
            "val_76",
            "t_3",
            "eager_tmp_0",
            "onnx::MatMul_12",
            "417",
            "mul_3",
            "_to_copy",
            "/a/Constant_output_0",
            "p2o.helper.constant.3",
            "model/tf.math.multiply/Mul/y:0",
            "const_fold_opt__12",
            "a.lifted_tensor_0",
        ];
        assert_eq!((authored.map(is_authored), made_up.map(is_authored)), ([true; 9], [false; 12]));
    }
}
