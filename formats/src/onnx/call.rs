//! One node being imported: its inputs and attributes, and a short way to write the ops that stand for it.

use std::cell::{RefCell, RefMut};
use std::collections::HashSet;

use polyreme_core::ir::{Builder, Dim, Shape, Size, Value};
use polyreme_core::ops::{Binary, Compare, Gather, Op, Select, Slice, Transpose};
use polyreme_core::{Array, DType, Element, Result, bail, ensure, error};

use super::import::{Importer, Names};
use super::names::Item;
use super::proto::Node;
use super::sizes::{Known, is_list};
use super::{operators, tensor};

/// The most entries of a list of sizes or axes.
const MAX_LIST: usize = 1 << 16;

/// The longest axis for which a table of positions is made.
const MAX_POSITIONS: usize = 1 << 24;

pub(super) const ONE: Dim = Dim::Fixed(1);

pub(super) struct Call<'a> {
    /// In a cell, so that ops can be nested in one expression.
    b: RefCell<&'a mut Builder>,
    pub importer: &'a Importer<'a>,
    pub node: &'a Node,
    pub names: &'a Names<'a>,
    pub opset: i64,
    inputs: Vec<Option<Value>>,
}

/// An operand: a value, or a number of the other operand's type.
#[derive(Clone, Copy)]
pub(super) enum Term {
    Value(Value),
    Number(f64),
}

impl From<Value> for Term {
    fn from(value: Value) -> Self {
        Self::Value(value)
    }
}

impl From<f64> for Term {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

macro_rules! binary {
    ($($name:ident = $op:expr;)+) => {$(
        pub fn $name(&self, left: impl Into<Term>, right: impl Into<Term>) -> Result<Value> {
            self.op($op, &self.pair(left.into(), right.into()))
        }
    )+};
}

/// What the node says.
impl<'a> Call<'a> {
    pub fn new(
        b: &'a mut Builder,
        importer: &'a Importer<'a>,
        node: &'a Node,
        names: &'a Names<'a>,
        inputs: Vec<Option<Value>>,
    ) -> Self {
        Self { b: RefCell::new(b), importer, node, names, opset: importer.network.opset, inputs }
    }

    /// An input that is a tensor, unless it is left out.
    pub fn optional(&self, index: usize) -> Option<Value> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn input(&self, index: usize) -> Result<Value> {
        match (self.optional(index), self.node.input(index)) {
            (Some(value), _) => Ok(value),
            (None, "") => bail!(Data, "its input {index} is missing"),
            (None, name) => self.names.get(name),
        }
    }

    /// An input of any kind. One that is left out is absent.
    pub fn item(&self, index: usize) -> Result<Item> {
        match self.node.input(index) {
            "" => Ok(Item::Absent),
            name => self.names.item(name).cloned(),
        }
    }

    /// Those from `first` on.
    pub fn items(&self, first: usize) -> Result<Vec<Item>> {
        (first..self.inputs.len()).map(|index| self.item(index)).collect()
    }

    /// The first input.
    pub fn x(&self) -> Result<Value> {
        self.input(0)
    }

    /// The inputs from `first` on.
    pub fn inputs(&self, first: usize) -> Result<Vec<Value>> {
        (first..self.inputs.len()).map(|index| self.input(index)).collect()
    }

    pub fn wants(&self, output: usize) -> bool {
        !self.node.output(output).is_empty()
    }

    pub fn int(&self, name: &str, default: i64) -> i64 {
        self.node.attribute(name).map_or(default, |attribute| attribute.int.unwrap_or(0))
    }

    pub fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub fn float(&self, name: &str, default: f32) -> f64 {
        self.node.attribute(name).map_or(default, |attribute| attribute.float.unwrap_or(0.0)).into()
    }

    pub fn text(&self, name: &str, default: &'a str) -> &'a str {
        self.node.attribute(name).and_then(|attribute| str::from_utf8(attribute.text.as_ref()?).ok()).unwrap_or(default)
    }

    pub fn ints(&self, name: &str) -> Option<Vec<i64>> {
        self.node.attribute(name).map(|attribute| attribute.ints.clone())
    }

    /// The type that the elements are computed in whose type an attribute names.
    pub fn element_type(&self, name: &str, default: DType) -> Result<DType> {
        self.node.attribute(name).map_or(Ok(default), |_| tensor::dtype(self.int(name, 0)))
    }

    /// The elements of a value that decides a shape.
    pub fn known(&self, value: Value) -> Result<Array> {
        self.follow(value)?.pinned(&self.b.borrow())
    }

    /// The same, but a list of sizes keeps its symbols.
    pub fn follow(&self, value: Value) -> Result<Known> {
        let known = self.importer.follow(&self.b.borrow(), value, true)?;
        let known = known.ok_or_else(|| {
            error!(Data, "a size or axis of it depends on the data, but must follow from shapes and constants")
        })?;
        let count: usize = self.sizes(value).iter().product();
        ensure!(count <= MAX_LIST, Data, "it is given more than {MAX_LIST} sizes or axes");
        Ok(known)
    }

    /// What has been picked from a list of sizes, as a constant if it has no free axis in it. Passes then see the number.
    pub fn settled(&self, picked: Value) -> Result<Value> {
        let mut b = self.b();
        let is_from_list = is_list(&b, self.x()?) && is_list(&b, picked);
        match is_from_list.then(|| self.importer.follow(&b, picked, false)).transpose()? {
            Some(Some(Known::Array(array))) => Ok(b.constant(array)),
            _ => Ok(picked),
        }
    }

    /// The number in a value that is one constant.
    pub fn constant_number(&self, value: Value) -> Result<Option<f64>> {
        if Dim::product(&self.shape(value)) != ONE {
            return Ok(None);
        }
        self.importer.known(&self.b.borrow(), value, false)?.map(|array| array.item()).transpose()
    }

    /// The integers of an input that decides a shape, with the free axes as symbols.
    pub fn size_list(&self, index: usize) -> Result<Vec<Size>> {
        Ok(self.follow(self.input(index)?)?.sizes())
    }

    /// The same, as numbers.
    pub fn list(&self, index: usize) -> Result<Vec<i64>> {
        Ok(self.size_list(index)?.into_iter().map(|size| self.b().axes().pin(size)).collect())
    }

    /// The same, for an input that is one number.
    pub fn integer(&self, index: usize) -> Result<i64> {
        match self.list(index)?[..] {
            [number] => Ok(number),
            _ => bail!(Data, "its input {index} must be one number"),
        }
    }

    /// Sizes that were an attribute in older opsets, and are an input in newer ones.
    pub fn size_setting(&self, name: &str, index: usize) -> Result<Option<Vec<Size>>> {
        match self.optional(index) {
            Some(_) => self.size_list(index).map(Some),
            None => Ok(self.ints(name).map(|numbers| numbers.into_iter().map(Size::Number).collect())),
        }
    }

    /// The axes that have these sizes.
    pub fn dims(&self, sizes: &[Size]) -> Result<Shape> {
        let dim = |&size: &Size| match size {
            Size::Number(number) => Ok(Dim::Fixed(counts(&[number])?[0])),
            Size::Symbolic(polynomial) => {
                ensure!(self.is_at_most(0.into(), size), Data, "{size} is negative, and so no size");
                Ok(Dim::Symbolic(polynomial))
            }
        };
        sizes.iter().map(dim).collect()
    }

    pub fn is_at_most(&self, small: Size, large: Size) -> bool {
        self.b().axes().is_at_most(small, large)
    }

    /// Integers that were an attribute in older opsets, and are an input in newer ones.
    pub fn setting(&self, name: &str, index: usize) -> Result<Option<Vec<i64>>> {
        Ok(self.optional(index).map(|_| self.list(index)).transpose()?.or_else(|| self.ints(name)))
    }

    /// The attribute `axis`, of the first input.
    pub fn axis(&self, default: i64) -> Result<usize> {
        position(self.int("axis", default), self.rank(self.x()?))
    }
}

/// An axis that may be counted from the end.
pub(super) fn position(axis: i64, rank: usize) -> Result<usize> {
    let from_start = if axis < 0 { axis + rank as i64 } else { axis };
    usize::try_from(from_start)
        .ok()
        .filter(|&axis| axis < rank)
        .ok_or_else(|| error!(Data, "there is no axis {axis} among {rank}"))
}

pub(super) fn positions(axes: &[i64], rank: usize) -> Result<Vec<usize>> {
    let found: Vec<usize> = axes.iter().map(|&axis| position(axis, rank)).collect::<Result<_>>()?;
    ensure!(HashSet::<&usize>::from_iter(&found).len() == found.len(), Data, "the axes {axes:?} repeat");
    Ok(found)
}

pub(super) fn size(dim: Dim) -> Size {
    Size::of(dim).expect("the program is being lowered")
}

pub(super) fn counts(numbers: &[i64]) -> Result<Vec<usize>> {
    let count = |&number: &i64| usize::try_from(number).ok().filter(|&count| count < 1 << 40);
    numbers.iter().map(count).collect::<Option<_>>().ok_or_else(|| error!(Data, "{numbers:?} are not all sizes"))
}

/// Ops.
impl<'a> Call<'a> {
    pub fn b(&self) -> RefMut<'_, &'a mut Builder> {
        self.b.borrow_mut()
    }

    pub fn dtype(&self, x: Value) -> DType {
        self.b().dtype(x)
    }

    /// The type for a computation of many steps on `x`: `f64` if it has that, and else `f32`.
    pub fn wide_float(&self, x: Value) -> DType {
        if self.dtype(x) == DType::F64 { DType::F64 } else { DType::F32 }
    }

    pub fn shape(&self, x: Value) -> Shape {
        self.b().shape(x)
    }

    /// The size of an axis as a number, which pins the free axes in it.
    pub fn pin(&self, dim: Dim) -> usize {
        self.b().pin(dim)
    }

    /// The same, for all axes of a value.
    pub fn sizes(&self, x: Value) -> Vec<usize> {
        self.b().sizes(x)
    }

    /// In training, the axis of this node's input `x` that has the batch in it.
    pub fn batch_axis(&self, x: Value) -> Option<usize> {
        self.importer.rebatch?.axis(self.node.output(0), &self.shape(x))
    }

    pub fn rank(&self, x: Value) -> usize {
        self.b().rank(x)
    }

    /// The sizes of a value that must have `N` axes.
    pub fn exactly<const N: usize>(&self, x: Value) -> Result<[Dim; N]> {
        let sizes = self.shape(x);
        sizes[..].try_into().map_err(|_| error!(Data, "an input has shape {sizes:?}, but needs {N} axes"))
    }

    pub fn op(&self, op: impl Op, inputs: &[Value]) -> Result<Value> {
        self.b().apply(op, inputs)
    }

    /// What another node, of one input and one output, gives for `x`.
    pub fn import_as(&self, node: &Node, x: Value) -> Result<Value> {
        let mut b = self.b();
        let call = Call::new(&mut b, self.importer, node, self.names, vec![Some(x)]);
        operators::import(&call)?[0].tensor(node.output(0))
    }

    binary! {
        add = Binary::Add;
        sub = Binary::Sub;
        mul = Binary::Mul;
        div = Binary::Div;
        rem = Binary::Rem;
        less = Compare::Less;
        equal = Compare::Equal;
        and = Binary::Min;
        or = Binary::Max;
    }

    pub fn not(&self, x: Value) -> Result<Value> {
        self.equal(x, 0.0)
    }

    pub fn select(&self, condition: Value, on_true: impl Into<Term>, on_false: impl Into<Term>) -> Result<Value> {
        let [on_true, on_false] = self.pair(on_true.into(), on_false.into());
        self.op(Select, &[condition, on_true, on_false])
    }

    fn pair(&self, left: Term, right: Term) -> [Value; 2] {
        let dtype = if let (Term::Value(value), _) | (_, Term::Value(value)) = (left, right) {
            self.dtype(value)
        } else {
            DType::F32
        };
        [left, right].map(|term| match term {
            Term::Value(value) => value,
            Term::Number(number) => self.b().scalar(dtype, number),
        })
    }

    /// `x` times a number, with no op for 1.
    pub fn scale(&self, x: Value, factor: f64) -> Result<Value> {
        if factor == 1.0 { Ok(x) } else { self.mul(x, factor) }
    }

    pub fn cast(&self, x: Value, dtype: DType) -> Result<Value> {
        self.b().cast(x, dtype)
    }

    pub fn reshape(&self, x: Value, sizes: &[Dim]) -> Result<Value> {
        self.b().reshape(x, sizes)
    }

    pub fn permute(&self, x: Value, axes: &[usize]) -> Result<Value> {
        if axes.iter().copied().eq(0..self.rank(x)) { Ok(x) } else { self.op(Transpose { axes: axes.to_vec() }, &[x]) }
    }

    pub fn move_axis(&self, x: Value, from: usize, to: usize) -> Result<Value> {
        self.permute(x, &Transpose::moving(self.rank(x), from, to).axes)
    }

    pub fn narrow(&self, x: Value, axis: usize, start: impl Into<Dim>, len: impl Into<Dim>) -> Result<Value> {
        let slice = Slice::run(axis, start, len);
        let is_whole = slice.start == Dim::Fixed(0) && self.shape(x).get(axis) == Some(&slice.len);
        if is_whole { Ok(x) } else { self.op(slice, &[x]) }
    }

    pub fn gather(&self, x: Value, axis: usize, positions: Value) -> Result<Value> {
        self.op(Gather { axis, from_end: true }, &[x, self.cast(positions, DType::I64)?])
    }

    /// A vector as a tensor of `rank` axes that varies along `axis`.
    pub fn along(&self, vector: Value, axis: usize, rank: usize) -> Result<Value> {
        let len = Dim::product(&self.shape(vector));
        self.reshape(vector, &(0..rank).map(|own| if own == axis { len } else { ONE }).collect::<Vec<_>>())
    }

    /// 0, 1, .. as `i64`. It takes no memory until it is needed.
    pub fn iota(&self, len: impl Into<Dim>) -> Result<Value> {
        self.b().iota(len.into())
    }

    /// The position of each element of `x` on one axis. The other axes have size 1.
    pub fn positions_along(&self, x: Value, axis: usize) -> Result<Value> {
        self.along(self.iota(self.shape(x)[axis])?, axis, self.rank(x))
    }

    /// The size of an axis as a scalar.
    pub fn scalar_of(&self, dim: Dim) -> Result<Value> {
        self.b().size(DType::I64, size(dim))
    }

    /// A constant vector.
    pub fn table<T: Element>(&self, len: usize, entry: impl Fn(usize) -> T) -> Result<Value> {
        ensure!(len <= MAX_POSITIONS, Data, "it makes an axis of {len}, and the limit is {MAX_POSITIONS}");
        let array = Array::new(&[len], &(0..len).map(entry).collect::<Vec<T>>())?;
        Ok(self.b().constant(array))
    }
}
