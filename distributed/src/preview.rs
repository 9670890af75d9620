//! What each place of a layout would hold, launch and send, found without starting any.

use std::collections::HashMap;
use std::sync::Arc;

use polyreme_core::compiler::{Budget, Compiler, Fitted, Footprint, LargeOps, Request};
use polyreme_core::device::Device;
use polyreme_core::ir::{Node, Operation, Program, Type};
use polyreme_core::passes::Passes;
use polyreme_core::{Error, Result};
use polyreme_devices::cuda::AnyGpu;

use crate::memory::{self, Pool};
use crate::mesh::{Arrangement, Circles, MeshPosition};
use crate::transport::{Address, sent_bytes};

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
    /// The memory of each place, if that is known.
    pub budget: Option<Budget>,
    /// Whether the first member of the first replica with as many rows may stand for the others. Their slices differ a little.
    pub is_rough: bool,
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
#[derive(Clone)]
pub struct PlacePreview {
    /// Its replica.
    pub replica: usize,
    /// Its stage in that.
    pub stage: usize,
    /// Its number among the places that share that stage's products.
    pub member: usize,
    /// Its rows of the batch.
    pub rows: usize,
    /// The first and the last layer of its forward pass.
    pub layers: Option<[String; 2]>,
    /// Its estimated time, in some unit.
    pub cost: f64,
    /// Its memory, launches and traffic.
    pub footprint: Footprint,
    /// Its arithmetic, with what it computes again.
    pub flops: u64,
    /// The collectives that it takes part in.
    pub collectives: usize,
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
        let replicas = self.arrangement.replicas(self.places)?;
        let width = self.arrangement.width();
        let members = self.arrangement.members.unwrap_or(1);
        let first = MeshPosition::new(&addresses, 0, self.arrangement, Circles::default())?;

        let mut preview = Preview::default();
        let mut known = HashMap::<_, Vec<PlacePreview>>::new();
        for (replica, member) in (0..replicas).flat_map(|replica| (0..members).map(move |member| (replica, member))) {
            let own = replica * width + member;
            let shards = first.shards_of(replica);
            let share = first.share(shards.clone());
            let kinds =
                Vec::from_iter(addresses[own..][..width - member].iter().step_by(members).map(|own| own.gpu.is_some()));
            let key = (share.rows(rows).len(), shards.len(), kinds, (!self.is_rough).then_some(own));
            if !known.contains_key(&key) {
                let mesh = MeshPosition::new(&addresses, own, self.arrangement, Circles::default())?;
                let (stages, large_ops) = self.chain(mesh, &addresses, program, rows, packing(share.parts))?;
                preview.large_ops = large_ops;
                known.insert(key.clone(), stages);
            }
            preview.places.extend(known[&key].iter().map(|stage| PlacePreview { replica, member, ..stage.clone() }));
        }
        preview.places.sort_by_key(|place| (place.replica, place.stage, place.member));
        Ok(preview)
    }

    /// The stages of a place's chain. The batch has `rows`, or is `packed` into so many sequences of such a length.
    fn chain(
        &self,
        mesh: MeshPosition,
        addresses: &[Address],
        program: &Program,
        rows: usize,
        packed: Option<[usize; 2]>,
    ) -> Result<(Vec<PlacePreview>, LargeOps)> {
        let chain = mesh.chain.places.clone();
        let share = mesh.share(mesh.shards());
        let sequences = packed.map_or(rows, |[sequences, _]| sequences);
        let mut inputs = Vec::new();
        for input in program.inputs() {
            let mut shape = input.ty.shape.with(0, share.rows(sequences).len());
            if let Some([_, length]) = packed.filter(|_| shape.get(1).is_some_and(|dim| dim.fixed().is_none())) {
                shape = shape.with(1, length);
            }
            inputs.push(Some(Type::new(input.ty.dtype, shape)));
        }

        let mut compiler = Compiler::new(self.cpu.clone());
        compiler.passes = self.passes;
        if mesh.partitions() {
            compiler.partitioner = Some(Box::new(mesh));
        }
        let fetch = &program.main().results;
        let whole = compiler.compile_replica(Request {
            program,
            fetch,
            inputs: &inputs,
            rows: Some(sequences),
            branches: &[],
        })?;

        let mut stages = Vec::new();
        for (stage, address) in chain.iter().map(|&place| &addresses[place]).enumerate() {
            let is_gpu = address.gpu.is_some();
            compiler.device = if is_gpu { Arc::new(AnyGpu) } else { self.cpu.clone() };
            compiler.budget = self.budget.clone().unwrap_or_else(|| address.budget.clone());
            let piece = match &compiler.partitioner {
                Some(partitioner) if chain.len() > 1 => partitioner.cut(&whole.program, stage)?,
                _ => whole.program.clone(),
            };
            let layers = layers(&piece);
            let cost = self.cost(&piece, is_gpu);
            let Fitted { program: piece, refusal } = compiler.finish(piece)?;
            stages.push(PlacePreview {
                replica: 0,
                stage,
                member: 0,
                rows: share.rows(rows).len(),
                layers,
                cost,
                footprint: compiler.footprint(&piece)?,
                flops: computing(&piece).filter(|node| !node.is_view()).map(|node| piece.flops(node)).sum(),
                collectives: piece.main().nodes.iter().filter(|node| node.has_collective()).count(),
                sent: sent(&piece),
                refusal,
            });
        }
        Ok((stages, whole.large_ops))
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
                    Some(memory::process_bytes(cpu_places, self.places.div_ceil(self.gpus.len()))),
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
