//! Attention, from the product of its weights and its values back to the product of its queries and its keys.

use super::masks::{Mask, Masks};
use super::numbers::{repeated_number, viewed};
use super::{Uses, either_order};
use crate::Result;
use crate::ir::{Builder, Dim, Node, Shape, Value};
use crate::ops::{
    Attention, AttentionInputs, Binary, Broadcast, Cast, Compare, Condition, Distribution, Hiding, MatMul, Random,
    Reshape, Select, Slice, Softmax, Transpose,
};

/// Dropout of the weights.
struct Dropout {
    rate: f64,
    draws: Random,
    key: Value,
}

/// What is done to the dot products before the softmax.
#[derive(Default)]
struct Scoring {
    /// What is added, each with the factor that it is scaled by afterwards.
    terms: Vec<(Value, f64)>,
    /// Where the scores are kept, and what takes their place elsewhere.
    kept: Option<Kept>,
    scale: f64,
}

struct Kept {
    condition: Value,
    where_true: bool,
    otherwise: f64,
}

/// The attention that a product of these `inputs` ends.
pub(super) fn find(
    b: &mut Builder,
    uses: &Uses,
    masks: &mut Masks,
    op: MatMul,
    inputs: &[Value],
) -> Result<Option<Value>> {
    let ([weights, values], false, false) = (inputs, op.transpose_left, op.transpose_right) else { return Ok(None) };
    // With a single matrix of weights, the product is as likely a layer on a softmax.
    if b.rank(*weights) < 3 {
        return Ok(None);
    }
    let Some((scores, dropout)) = softmax_input(b, uses, *weights) else { return Ok(None) };
    let Some((product, scoring)) = scoring(b, scores) else { return Ok(None) };
    let shape = b.shape(scores);
    let leading = &shape[..shape.len() - 2];
    let value_leading = &b.shape(*values)[..b.rank(*values) - 2];
    let stays = Shape::broadcast(leading, value_leading).is_ok_and(|both| *both == *leading);
    // Wider heads are spelled out again, which only pays where a row may see nothing.
    let is_masked = scoring.kept.is_some() || !scoring.terms.is_empty();
    let widest = if is_masked && dropout.is_none() { usize::MAX } else { Attention::MAX_WIDTH };
    let fits = |x: Value| b.shape(x)[b.rank(x) - 1].fixed().is_some_and(|width| width <= widest);
    let dtype = b.dtype(*values);
    let is_alike = b.dtype(product.inputs[0]) == dtype && b.shape(product.outputs[0]) == shape;
    if !stays || !is_alike || !fits(product.inputs[0]) || !fits(*values) {
        return Ok(None);
    }

    let (queries, query_scale) = unscaled(b, product.inputs[0]);
    let (keys, key_scale) = keys(b, &product)?;
    let mut op = Attention::new(scoring.scale * query_scale * key_scale);
    let operands = match [keys, *values].map(|x| unrepeated(b, x, leading)) {
        [Some((keys, heads)), Some((values, others))] if heads == others => {
            let shared =
                |b: &mut Builder, x: Value, like: Value| b.reshape(x, &b.shape(like).with(leading.len() - 1, heads));
            [queries, shared(b, keys.source, keys.repeated)?, shared(b, values.source, values.repeated)?]
        }
        _ => [queries, keys, *values],
    };
    let mut given = AttentionInputs::new(operands);
    let Some(mask) = scoring.mask(b, masks, scores)? else { return Ok(None) };
    given.bias = mask.bias.map(|bias| b.cast(bias, dtype)).transpose()?;
    given.conditions = mask.conditions;
    op.hiding = mask.hiding;
    op.is_causal = mask.is_causal;
    if let Some(Dropout { rate, draws, key }) = dropout {
        if draws.rows.is_some_and(|rows| rows.axis >= leading.len()) {
            return Ok(None);
        }
        op.dropout = rate;
        let shape = leading.iter().copied().chain([Dim::Fixed(2)]).collect();
        given.seeds = Some(b.apply(Random { shape, ..draws }, &[key])?);
    }
    b.attention(op, leading, &given).map(Some)
}

/// An op of attention with what its bias says of hidden keys as conditions.
pub(super) fn refine(b: &mut Builder, masks: &mut Masks, op: Attention, inputs: &[Value]) -> Result<Option<Value>> {
    let slots = op.slots();
    let Some(bias) = slots.bias else { return Ok(None) };
    let mut mask = Mask { hiding: op.hiding, is_causal: op.is_causal, ..Mask::default() };
    if let Some(first) = slots.bounds {
        for index in 0..b.shape(inputs[first])[2].size() {
            let [bounds, marks] = [0, 1].map(|side| b.apply(Slice::run(2, index, 1), &[inputs[first + side]]));
            let bounds = b.apply(Transpose { axes: vec![0, 1, 3, 2] }, &[bounds?])?;
            mask.conditions.push(Condition { bounds, marks: marks? });
        }
    }
    masks.add_term(b, &mut mask, inputs[bias], 1.0)?;
    if mask.bias == Some(inputs[bias]) {
        return Ok(None);
    }
    let swap = || Transpose { axes: vec![0, 2, 1, 3] };
    let [queries, keys, values] = [0, 1, 2].map(|index| b.apply(swap(), &[inputs[index]]));
    let given = AttentionInputs {
        operands: [queries?, keys?, values?],
        bias: mask.bias,
        conditions: mask.conditions,
        seeds: slots.seeds.map(|seeds| inputs[seeds]),
    };
    let op = Attention { hiding: mask.hiding, is_causal: mask.is_causal, ..op };
    let attended = b.attention(op, &b.shape(given.operands[0])[..2], &given)?;
    b.apply(swap(), &[attended]).map(Some)
}

/// What a value is a copy of, in the same or another float type.
fn uncast(b: &Builder, mut value: Value) -> Value {
    loop {
        let cast = b.made_by::<Cast>(value).map(|(_, source)| source);
        match cast.or_else(|| viewed(b, value)) {
            Some(source) if b.dtype(source).is_float() && b.ty(source).shape == b.ty(value).shape => value = source,
            _ => return value,
        }
    }
}

/// The scores that some weights are the softmax of, and the dropout in between.
fn softmax_input(b: &Builder, uses: &Uses, weights: Value) -> Option<(Value, Option<Dropout>)> {
    let mut weights = Some(weights).filter(|&weights| uses.is_single(weights)).map(|weights| uncast(b, weights))?;
    let dropout = undropped(b, weights).map(|(source, dropout)| {
        weights = uncast(b, source);
        dropout
    });
    // The guard that turns the NaN of a row that sees nothing into zeros.
    if let Some(node) = b.producer(weights).filter(|node| node.op::<Select>().is_some()) {
        let [is_nan, zero, guarded] = node.inputs[..] else { return None };
        let guards =
            b.operands(is_nan, Compare::NotEqual) == Some([guarded; 2]) && repeated_number(b, zero) == Some(0.0);
        weights = guards.then(|| uncast(b, guarded))?;
    }
    let (Softmax { log: false }, scores) = b.made_by(weights)? else { return None };
    Some((scores, dropout))
}

/// What a value is the dropout of, as that op is lowered.
fn undropped(b: &Builder, dropped: Value) -> Option<(Value, Dropout)> {
    let node = b.producer(dropped).filter(|node| node.op::<Select>().is_some())?;
    let [rate, draws] = b.operands(node.inputs[0], Compare::LessEqual)?;
    let (random, key) =
        b.made_by::<Random>(draws).filter(|(random, _)| random.distribution == Distribution::Uniform)?;
    let [source, factor] = b.operands(node.inputs[1], Binary::Mul)?;
    let rate = b.number(rate).filter(|rate| (0.0..1.0).contains(rate) && *rate > 0.0)?;
    // The factor may have been rounded to `bf16`.
    let keeps_the_mean = (b.number(factor)? * (1.0 - rate) - 1.0).abs() < 0.005;
    let is_dropout = keeps_the_mean && b.number(node.inputs[2]) == Some(0.0) && random.shape == b.shape(source);
    is_dropout.then_some((source, Dropout { rate, draws: random, key }))
}

/// What a value is a multiple of, if an op makes it so, and the factor.
fn multiple_of(b: &Builder, value: Value) -> Option<(Value, f64)> {
    let of_product = |factors| either_order(factors).into_iter().find_map(|[x, factor]| Some((x, b.number(factor)?)));
    let of_quotient = |[x, divisor]: [Value; 2]| Some((x, 1.0 / b.number(divisor)?));
    let found =
        b.operands(value, Binary::Mul).and_then(of_product).or_else(|| of_quotient(b.operands(value, Binary::Div)?));
    found.filter(|&(x, factor)| b.ty(x) == b.ty(value) && factor.is_normal() && factor > 0.0)
}

fn unscaled(b: &Builder, mut value: Value) -> (Value, f64) {
    let mut scale = 1.0;
    while let Some((source, factor)) = multiple_of(b, value) {
        value = source;
        scale *= factor;
    }
    (value, scale)
}

/// The product that some scores come from, and how.
fn scoring(b: &Builder, scores: Value) -> Option<(Node, Scoring)> {
    const MOST_STEPS: usize = 8;
    let mut scoring = Scoring { scale: 1.0, ..Scoring::default() };
    let product = find_product(b, scores, &mut scoring, MOST_STEPS)?;
    Some((product.clone(), scoring))
}

fn find_product<'b>(b: &'b Builder, scores: Value, scoring: &mut Scoring, steps: usize) -> Option<&'b Node> {
    let steps = steps.checked_sub(1)?;
    let scores = uncast(b, scores);
    let node = b.producer(scores)?;
    if let Some(product) = node.op::<MatMul>() {
        return (!product.transpose_left && node.inputs.len() == 2).then_some(node);
    }
    if let Some((source, factor)) = multiple_of(b, scores) {
        scoring.scale *= factor;
        return find_product(b, source, scoring, steps);
    }
    if let Some(terms) = b.operands(scores, Binary::Add) {
        let leads_on = |&[source, _]: &[Value; 2]| {
            b.ty(source) == b.ty(scores) && find_product(b, source, &mut Scoring::default(), steps).is_some()
        };
        let [source, term] = either_order(terms).into_iter().find(leads_on)?;
        scoring.terms.push((term, scoring.scale));
        return find_product(b, source, scoring, steps);
    }
    // Only one mask replaces, and nothing may be added to a finite score that it has put there.
    node.op::<Select>().filter(|_| scoring.kept.is_none())?;
    let where_true = repeated_number(b, node.inputs[1]).is_none();
    let [source, otherwise] = if where_true { [1, 2] } else { [2, 1] }.map(|index| node.inputs[index]);
    let otherwise = repeated_number(b, otherwise)? * scoring.scale;
    let is_exact = scoring.terms.is_empty() || otherwise == f64::NEG_INFINITY;
    (otherwise <= Hiding::HIGHEST && is_exact).then_some(())?;
    scoring.kept = Some(Kept { condition: node.inputs[0], where_true, otherwise });
    find_product(b, source, scoring, steps)
}

impl Scoring {
    /// `None` if the op cannot do what is done to `scores`.
    fn mask(&self, b: &mut Builder, masks: &mut Masks, scores: Value) -> Result<Option<Mask>> {
        let mut mask = Mask::default();
        if let Some(Kept { condition, where_true, otherwise }) = self.kept
            && !masks.replace(b, &mut mask, condition, where_true, otherwise)?
        {
            if otherwise > f64::NEG_INFINITY {
                return Ok(None);
            }
            let [zero, lowest] = [0.0, otherwise].map(|number| b.scalar(b.dtype(scores), number));
            let choices = if where_true { [zero, lowest] } else { [lowest, zero] };
            mask.bias = Some(b.apply(Select, &[condition, choices[0], choices[1]])?);
        }
        for &(term, factor) in self.terms.iter().rev() {
            masks.add_term(b, &mut mask, term, factor)?;
        }
        Ok(Some(mask))
    }
}

/// The keys of a product as `[.., positions, features]`, and the factor that they have been scaled by.
fn keys(b: &mut Builder, product: &Node) -> Result<(Value, f64)> {
    let (right, outer_scale) = unscaled(b, product.inputs[1]);
    if product.op::<MatMul>().is_some_and(|product| product.transpose_right) {
        return Ok((right, outer_scale));
    }
    let swap = |rank: usize| Transpose::moving(rank, rank - 2, rank);
    let rank = b.rank(right);
    let wanted: Shape = swap(rank).axes.iter().map(|&axis| b.shape(right)[axis]).collect();
    // One exporter joins the leading axes around the transpose.
    let unjoined = |value: Value| b.made_by::<Reshape>(value).map_or(value, |(_, source)| source);
    let turned = unjoined(right);
    let source = b.made_by::<Transpose>(turned).filter(|(order, source)| {
        let own = b.rank(*source);
        own >= 2 && *order == swap(own) && b.shape(*source)[own - 2..] == wanted[rank - 2..]
    });
    let mut candidates = source.into_iter().flat_map(|(_, source)| [source, unjoined(source)]);
    match candidates.find(|&keys| b.shape(keys) == wanted) {
        Some(keys) => {
            let (keys, inner_scale) = unscaled(b, keys);
            Ok((keys, outer_scale * inner_scale))
        }
        None => Ok((b.apply(swap(rank), &[right])?, outer_scale)),
    }
}

/// Keys or values whose heads are each repeated for several heads of queries.
struct Repeated {
    source: Value,
    repeated: Value,
}

/// What `x` repeats the heads of, and how many those are.
fn unrepeated(b: &Builder, x: Value, leading: &[Dim]) -> Option<(Repeated, Dim)> {
    let shape = b.shape(x);
    let heads = *leading.last().filter(|_| leading.len() >= 2 && shape[..shape.len() - 2] == *leading)?;
    let mut spread = x;
    while let Some((_, source)) = b.made_by::<Reshape>(spread) {
        spread = source;
    }
    let (_, source) = b.made_by::<Broadcast>(spread).filter(|&(_, source)| b.rank(source) == b.rank(spread))?;
    let [few, many] = [source, spread].map(|value| b.shape(value));
    let [axis] = Vec::from_iter((0..few.len()).filter(|&axis| few[axis] != many[axis]))[..] else { return None };
    let repeats_matrices = Dim::product(&many[axis + 1..]) == Dim::product(&shape[leading.len()..]);
    let own_heads = heads.over(many[axis]).filter(|_| repeats_matrices)?;
    Some((Repeated { source, repeated: x }, own_heads))
}
