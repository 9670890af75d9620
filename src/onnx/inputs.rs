//! Matches a model's inputs with the fields of the data, and converts those to the types that the model declares.

use polyreme_core::{bail, ensure};
use polyreme_formats::onnx::{Axis, Port};

use crate::data::Bytes;
use crate::model::BATCH;
use crate::{Batch, Dim, Result, Tensor};

/// An input takes the field of its name. A single one that has none takes the single field that is left.
pub(super) fn bind(ports: &[Port], batch: &Batch) -> Result<Vec<Tensor>> {
    let data = batch.data;
    let is_named = |port: &&Port| data.position(&port.name).or(data.column(&port.name)).is_some();
    let is_taken = |field: &usize| {
        data.label().ok() == Some(*field) || ports.iter().any(|port| data.position(&port.name) == Some(*field))
    };
    let (unnamed, spare): (Vec<&Port>, Vec<usize>) = (
        ports.iter().filter(|port| !is_named(port)).collect(),
        (0..data.fields().len()).filter(|field| !is_taken(field)).collect(),
    );
    let bind = |port: &Port| {
        data.check_read(&port.name)?;
        let name = match (is_named(&port), &unnamed[..], &spare[..]) {
            (true, ..) => &port.name,
            (false, [_], &[0, ..]) if data.sentences().is_some() => &data.fields()[0].name,
            (false, [_], &[field]) => &data.fields()[field].name,
            _ => bail!(
                Data,
                "the model needs the input {:?}, {port}, but {data} has {:?}; name the arrays after the inputs",
                port.name,
                data.names()
            ),
        };
        let tensor = batch.get(name)?;
        let given = tensor.ty();
        let dtype = port.dtype.unwrap_or(tensor.dtype());
        ensure!(
            dtype.is_float() || data.images().is_none() || data.position(name) != Some(0),
            Data,
            "the model's input {:?} is {port}, but images come as floats; export it with an input of float32",
            port.name
        );
        let converted = reshape(port, &tensor).and_then(|tensor| batch.convert(name, &tensor, dtype, Bytes::Numbers));
        converted.map_err(|error| {
            error.context(format!("the model's input {:?} is {port}, but {data} gives it {given}", port.name))
        })
    };
    ports.iter().map(bind).collect()
}

/// The tensor that has an input's name.
pub(super) fn find(port: &Port, given: &[(&str, &Tensor)]) -> Result<Tensor> {
    let Some(&(_, tensor)) = given.iter().find(|(name, _)| *name == port.name) else {
        let names = Vec::from_iter(given.iter().map(|(name, _)| name));
        bail!(Invalid, "the model needs the input {:?}, {port}, but was given {names:?}", port.name)
    };
    let shape = tensor.shape();
    ensure!(
        shape.first() == Some(&BATCH) && !shape.contains(&Dim::Unknown) && port.dtype == Some(tensor.dtype()),
        Invalid,
        "the model's input {:?} is {port}, but was given {}; call its first axis \"batch\", and give each other a \
         size or a name",
        port.name,
        tensor.ty()
    );
    Ok(tensor.clone())
}

/// Axes of size 1 may come or go, and either side may be flat. Any other change would put the numbers in the wrong
/// places.
fn reshape(port: &Port, tensor: &Tensor) -> Result<Tensor> {
    let sizes: Vec<usize> = tensor.shape()[1..].iter().filter_map(|dim| dim.fixed()).collect();
    let has_free_length = matches!(port.shape.as_deref(), None | Some([_, Axis::Free(_)])) && tensor.rank() == 2;
    if port.admits(1, &sizes) || has_free_length {
        return Ok(tensor.clone());
    }
    let fixed = |axis: &Axis| if let Axis::Fixed(size) = axis { Some(*size) } else { None };
    let wanted: Option<Vec<usize>> = port.shape.as_ref().and_then(|axes| axes.get(1..)?.iter().map(fixed).collect());
    let essential = |sizes: &[usize]| sizes.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    let fits = |wanted: &Vec<usize>| {
        let have = essential(&sizes);
        let want = essential(wanted);
        have == want
            || (have.len().min(want.len()) == 1
                && want.iter().try_fold(1, |product: usize, &size| product.checked_mul(size))
                    == Some(have.iter().product()))
    };
    let Some(wanted) = wanted.filter(fits) else {
        bail!(Data, "each input needs the batch as its first axis, and the other axes must agree")
    };
    tensor.reshape(&[BATCH].into_iter().chain(wanted.into_iter().map(Dim::Fixed)).collect::<Vec<_>>())
}
