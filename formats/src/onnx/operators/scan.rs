//! `Scan`, which is unrolled: a loop over one axis of some tensors.

use polyreme_core::ir::Value;
use polyreme_core::{Result, ensure};

use super::sequence::unstack;
use super::subgraph::Subgraph;
use super::{Call, Operator, several};
use crate::onnx::call::position;
use crate::onnx::names::Item;

const ATTRIBUTES: &str =
    "body num_scan_inputs scan_input_axes scan_input_directions scan_output_axes scan_output_directions";

pub(super) const ALL: &[Operator] = &[several("Scan", ATTRIBUTES, scan).since(9)];

/// An entry of an attribute that has one for each scanned input or output.
fn entry(c: &Call, name: &str, index: usize) -> i64 {
    c.ints(name).and_then(|entries| entries.get(index).copied()).unwrap_or(0)
}

fn scan(c: &Call) -> Result<Vec<Value>> {
    let body = Subgraph::of(c, "body")?;
    let mut state = c.inputs(0)?;
    let count = c.int("num_scan_inputs", 0);
    ensure!((1..=state.len() as i64).contains(&count), Data, "it cannot scan {count} of {} inputs", state.len());
    let scanned = state.split_off(state.len() - count as usize);
    let carried = state.len();
    ensure!(body.graph.outputs.len() >= carried, Data, "its body gives too few outputs");

    let mut inputs = Vec::new();
    for (index, x) in scanned.into_iter().enumerate() {
        let mut slices = unstack(c, x, position(entry(c, "scan_input_axes", index), c.rank(x))?)?;
        if entry(c, "scan_input_directions", index) != 0 {
            slices.reverse();
        }
        inputs.push(slices);
    }
    let trips = inputs[0].len();
    ensure!(inputs.iter().all(|slices| slices.len() == trips), Data, "the axes that it scans differ in length");

    let mut outputs = vec![Vec::new(); body.graph.outputs.len() - carried];
    body.unroll(Some(trips), |trip| {
        let slices = inputs.iter().map(|slices| slices[trip]);
        let arguments = Vec::from_iter(state.iter().copied().chain(slices).map(Item::Tensor));
        state = body.tensors(&mut c.b(), &arguments)?;
        for (rows, row) in outputs.iter_mut().zip(state.split_off(carried)) {
            rows.push(row);
        }
        Ok(true)
    })?;

    for (index, mut rows) in outputs.into_iter().enumerate() {
        if entry(c, "scan_output_directions", index) != 0 {
            rows.reverse();
        }
        state.push(body.stacked(carried + index, &rows, entry(c, "scan_output_axes", index))?);
    }
    Ok(state)
}
