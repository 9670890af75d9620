//! What `inspect` says about an ONNX model.

use polyreme_core::ir::Type;
use polyreme_formats::onnx::{Decision, Port};

use super::Onnx;
use crate::Result;
use crate::graph::Selection;
use crate::summary::{Row, Summary};

impl Onnx {
    pub(crate) fn summary(&self, selection: &Selection) -> Result<Summary> {
        let network = self.network();
        let floats = &self.trainable.floats;
        selection.check(
            &floats
                .iter()
                .filter(|float| float.decision != Decision::Constant)
                .flat_map(|float| &float.names)
                .collect::<Vec<_>>(),
        )?;
        let ports = |ports: Vec<Port>| ports.into_iter().map(|port| (port.name.clone(), port.to_string())).collect();
        let rows = floats.iter().map(|float| Row {
            names: float.names.clone(),
            ty: Type::fixed(float.stored.dtype(), float.stored.shape()),
            verdict: match float.decision {
                Decision::Weight if selection.learns(&float.names) => "learns",
                Decision::Weight => "frozen",
                Decision::Statistic => "statistic",
                Decision::StandIn | Decision::Constant => "constant",
            },
            reason: float.reason.clone(),
        });
        let copies = self.trainable.copies().into_iter().map(|(copy, original, transposed)| {
            format!("{:?} is {:?}{}", copy.names[0], original.names[0], if transposed { ", transposed" } else { "" })
        });
        Ok(Summary {
            large_ops: Vec::new(),
            title: format!("{}: opset {}, written by {:?}", network.file, network.opset, network.producer()),
            inputs: ports(network.inputs()),
            outputs: ports(network.outputs()),
            rows: rows.collect(),
            copies: copies.collect(),
            lost: self.trainable.lost().into_iter().map(|name| name.escape_debug().to_string()).collect(),
            unsupported: network.unsupported(),
        })
    }
}
