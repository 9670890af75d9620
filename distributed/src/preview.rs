//! What each place of a layout would hold, launch and send, found without starting any.

use std::sync::Arc;

use polyreme_core::compiler::{Compiler, Fitted, Footprint, LargeOps, Request};
use polyreme_core::device::Device;
use polyreme_core::ir::{Node, Operation, Program, Type};
use polyreme_core::passes::Passes;
use polyreme_core::{Error, Result};
use polyreme_devices::cuda::AnyGpu;

use crate::memory::{self, Pool};
use crate::mesh::{Address, Arrangement, Seat};
use crate::transport::sent_bytes;

/// A job that is not started. Each rank is taken to have a host like this one to itself.
pub struct Sketch<'a> {
    /// For each place of a rank, whether it is a GPU.
    pub gpus: Vec<bool>,
    /// The places of all ranks.
    pub places: usize,
    /// How they share the work.
    pub arrangement: &'a Arrangement,
    /// The host's processor.
    pub cpu: Arc<dyn Device>,
    /// The optional passes.
    pub passes: Passes,
}

/// A step on all places.
#[derive(Default)]
pub struct Preview {
    /// The large ops of the model.
    pub large_ops: LargeOps,
    /// In the order of the job's places.
    pub places: Vec<PlacePreview>,
}

/// One place's part of a step.
pub struct PlacePreview {
    /// Its replica.
    pub replica: usize,
    /// Its stage in that.
    pub stage: usize,
    /// Its rows of the batch.
    pub rows: usize,
    /// The first and the last layer of its forward pass.
    pub layers: Option<[String; 2]>,
    /// Its estimated time, in some unit.
    pub cost: f64,
    /// Its memory, launches and traffic.
    pub footprint: Footprint,
    /// The bytes that it sends.
    pub sent: usize,
    /// Why it would be refused.
    pub refusal: Option<Error>,
}

impl Sketch<'_> {
    /// For a program that reads batches of `rows`. Where those are packed, `packing` gives the sequences and their length
    /// for a number of shards.
    pub fn preview(
        &self,
        program: &Program,
        rows: usize,
        packing: &dyn Fn(usize) -> Option<[usize; 2]>,
    ) -> Result<Preview> {
        let addresses = self.addresses();
        let mut preview = Preview::default();
        while preview.places.len() < addresses.len() {
            let seat = Seat::new(&addresses, preview.places.len(), self.arrangement)?;
            let replica = seat.replicas.own;
            let chain = seat.chain.places.clone();
            let share = seat.share(seat.shards());
            let own_rows = share.rows(rows).len();
            let packed = packing(share.parts);
            let sequences = packed.map_or(rows, |[sequences, _]| sequences);
            let mut inputs = Vec::new();
            for input in program.inputs() {
                let mut shape = input.ty.shape.with(0, share.rows(sequences).len());
                if let Some([_, length]) = packed {
                    shape = shape.with(1, length);
                }
                inputs.push(Some(Type::new(input.ty.dtype, shape)));
            }
            let mut compiler = Compiler::new(self.cpu.clone());
            compiler.passes = self.passes;
            if seat.shard_count() > 1 || seat.stage_count() > 1 {
                compiler.partitioner = Some(Box::new(seat));
            }
            let fetch = &program.main().results;
            let whole = compiler.compile_replica(Request {
                program,
                fetch,
                inputs: &inputs,
                rows: Some(sequences),
                branches: &[],
            })?;
            for (stage, address) in chain.iter().map(|&place| &addresses[place]).enumerate() {
                let is_gpu = address.gpu.is_some();
                compiler.device = if is_gpu { Arc::new(AnyGpu) } else { self.cpu.clone() };
                compiler.budget = address.budget.clone();
                let piece = match &compiler.partitioner {
                    Some(partitioner) if chain.len() > 1 => partitioner.cut(&whole.program, stage)?,
                    _ => whole.program.clone(),
                };
                let layers = layers(&piece);
                let cost = self.cost(&piece, is_gpu);
                let Fitted { program: piece, refusal } = compiler.finish(piece)?;
                let footprint = compiler.footprint(&piece)?;
                let sent = sent(&piece);
                preview.places.push(PlacePreview {
                    replica,
                    stage,
                    rows: own_rows,
                    layers,
                    cost,
                    footprint,
                    sent,
                    refusal,
                });
            }
            preview.large_ops = whole.large_ops;
        }
        Ok(preview)
    }

    fn addresses(&self) -> Vec<Address> {
        let cpu_places = self.gpus.iter().filter(|&&is_gpu| !is_gpu).count();
        let pools = Pool::of_process();
        let on_host = vec![pools.as_slice(); cpu_places];
        let address = |(rank, &is_gpu): (usize, &bool)| Address {
            rank,
            host: 0,
            local: 0,
            name: String::new(),
            gpu: is_gpu.then(String::new),
            budget: match is_gpu {
                true => memory::budget(&[], &[], None, self.arrangement),
                false => memory::budget(
                    &pools,
                    &on_host,
                    Some(memory::process_bytes(cpu_places, self.places / self.gpus.len())),
                    self.arrangement,
                ),
            },
        };
        self.gpus.iter().cycle().take(self.places).enumerate().map(address).collect()
    }

    fn cost(&self, piece: &Program, is_gpu: bool) -> f64 {
        let balance = &self.arrangement.balance;
        computing(piece).map(|node| balance.cost(piece, node)).sum::<f64>() / balance.speed_of_kind(is_gpu)
    }
}

fn computing(piece: &Program) -> impl DoubleEndedIterator<Item = &Node> {
    piece.main().nodes.iter().filter(|node| matches!(node.operation, Operation::Compute(_)))
}

fn layers(piece: &Program) -> Option<[String; 2]> {
    let names = || computing(piece).filter(|node| node.is_backward()).filter_map(|node| node.origin.name.as_deref());
    Some([names().next_back()?.to_owned(), names().next()?.to_owned()])
}

fn sent(piece: &Program) -> usize {
    let bytes = |node: &Node| {
        let Operation::Collective(op) = &node.operation else { return 0 };
        let collective = op.downcast().expect("distribution has made it");
        sent_bytes(collective, &piece.types_of(&node.inputs), &piece.types_of(&node.outputs))
    };
    piece.main().nodes.iter().map(bytes).sum()
}
