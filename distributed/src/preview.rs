//! What each place of a layout would hold and send, found without starting any.

use std::collections::HashMap;

use polyreme_core::Result;
use polyreme_core::compiler::{Compiler, Request};
use polyreme_core::device::Device;
use polyreme_core::ir::{Operation, Program, Type, Value};

use crate::collective::Collective;
use crate::mesh::{Address, Arrangement, Seat};
use crate::transport::sent_bytes;

/// One place's part of a step.
pub struct Preview {
    /// Its replica, and its stage in that.
    pub position: [usize; 2],
    /// Its rows of the batch.
    pub rows: usize,
    /// The first and the last layer of its forward pass.
    pub layers: Option<[String; 2]>,
    /// Its estimated time, in some unit.
    pub cost: f64,
    /// The bytes of its variables, those of its other tensors at their peak, and those that it sends.
    pub bytes: [usize; 3],
}

/// For a program that reads batches of `rows`, on places of which `gpus` says whether each is one.
pub fn preview(
    program: &Program,
    rows: usize,
    gpus: &[bool],
    arrangement: &Arrangement,
    cpu: std::sync::Arc<dyn Device>,
) -> Result<Vec<Preview>> {
    let address = |(rank, &is_gpu): (usize, &bool)| Address {
        rank,
        host: 0,
        local: 0,
        name: String::new(),
        gpu: is_gpu.then(String::new),
        memory: usize::MAX,
    };
    let places: Vec<Address> = gpus.iter().enumerate().map(address).collect();
    let of_place = |place: usize| {
        let seat = Seat::new(&places, place, arrangement)?;
        let own = seat.share(seat.shards()).rows(rows).len();
        let inputs: Vec<Option<Type>> =
            program.inputs().iter().map(|input| Some(Type::new(input.ty.dtype, input.ty.shape.with(0, own)))).collect();
        let position = [seat.replicas.own, seat.chain.own];
        let mut compiler = Compiler::new(cpu.clone());
        compiler.partitioner = Some(Box::new(seat));
        let request = Request { program, fetch: &[], inputs: &inputs, rows: Some(rows), branches: &[] };
        let piece = compiler.compile(request)?.program;
        let computing = piece.main().nodes.iter().filter(|node| matches!(node.operation, Operation::Compute(_)));
        let differentiated: Vec<_> =
            computing.clone().filter(|node| node.is_backward()).filter_map(|node| node.origin.name.clone()).collect();
        Ok(Preview {
            position,
            rows: own,
            layers: differentiated
                .last()
                .zip(differentiated.first())
                .map(|(first, last)| [first.to_string(), last.to_string()]),
            cost: computing.map(|node| arrangement.balance.cost(&piece, node)).sum::<f64>()
                / arrangement.balance.speed_of_kind(gpus[place]),
            bytes: bytes(&piece),
        })
    };
    (0..gpus.len()).map(of_place).collect()
}

fn bytes(program: &Program) -> [usize; 3] {
    let (nodes, mut roots, mut spans) =
        (&program.main().nodes, HashMap::<Value, Value>::new(), HashMap::<Value, [usize; 2]>::new());
    let (mut variables, mut sent) = (0, 0);
    for (at, node) in nodes.iter().enumerate() {
        node.inputs
            .iter()
            .for_each(|input| _ = spans.entry(*roots.get(input).unwrap_or(input)).and_modify(|span| span[1] = at));
        match &node.operation {
            Operation::Load(id) => variables += program.variable(*id).ty.bytes(),
            // What is stored is mostly made in its variable.
            Operation::Store(_) => _ = spans.remove(roots.get(&node.inputs[0]).unwrap_or(&node.inputs[0])),
            Operation::Compute(op) if op.is_view() => {
                _ = roots.insert(node.outputs[0], *roots.get(&node.inputs[0]).unwrap_or(&node.inputs[0]))
            }
            _ => spans.extend(node.outputs.iter().map(|&output| (output, [at; 2]))),
        }
        if let Operation::Collective(op) = &node.operation {
            let collective: &Collective = op.downcast().expect("distribution has made it");
            sent += sent_bytes(collective, &program.types_of(&node.inputs), &program.types_of(&node.outputs));
        }
    }
    let mut changes = vec![0isize; nodes.len() + 1];
    for (value, [first, last]) in spans {
        changes[first] += program.ty(value).bytes() as isize;
        changes[last + 1] -= program.ty(value).bytes() as isize;
    }
    let peak = changes.into_iter().scan(0, |live, change| Some(std::mem::replace(live, *live + change) + change)).max();
    [variables, peak.unwrap_or(0) as usize, sent]
}
