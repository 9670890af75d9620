//! The communicator among GPUs. A collective is work on the communication stream, so the host waits for none.
//!
//! NCCL chooses the order of its sums. Where that is prescribed, or only some GPUs take part, the collective runs the
//! same schedule as on the host, with NCCL's sends and receives and our own additions.
//!
//! Collectives are captured in graphs only where each process has one GPU. With more, NCCL warns that the launch of a
//! graph may block, and so deadlock.

mod api;
mod clique;
mod graphs;
mod vote;

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

pub use api::version;
pub(crate) use clique::Clique;
use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t};
use polyreme_core::accelerator::{Accelerator, Replay, Stream};
use polyreme_core::communicator::{CaptureId, Communicator, JointCaptures, Offer, Transfer};
use polyreme_core::device::Launch;
use polyreme_core::executor::Canceller;
use polyreme_core::ir::Type;
use polyreme_core::ops::{Binary, Op, Reduction};
use polyreme_core::{DType, Result, ensure};
use polyreme_devices::cuda::{Cuda, Event, Loaded};
use polyreme_profiler::{LabelId, Recorder};
use vote::Vote;

use super::schedule::{Move, Schedule, Span};
use super::{Endpoint, Network};
use crate::Job;
use crate::collective::{Collective, Cuts, Kind, Sum};
use crate::job::Activity;

pub(crate) struct Nccl {
    own: Weak<Self>,
    clique: Arc<Clique>,
    network: Arc<Network>,
    place: usize,
    device: Cuda,
    activity: Arc<Activity>,
    /// The host cannot see in which of a step's collectives a GPU is.
    doing: Arc<str>,
    runs: AtomicUsize,
    /// `None` if collectives stay out of graphs.
    vote: Option<Mutex<Vote>>,
    recorder: Option<Recorder>,
}

/// One call of NCCL's. A span that this GPU does not have is `None`.
enum NcclCall {
    AllReduce(Span, Span),
    Reduce(Span, Option<Span>, usize),
    Broadcast(Span, usize),
    Send(Span, usize),
    Receive(Span, usize),
}

enum StreamOp {
    Group(Vec<NcclCall>),
    Copy(Span, Span),
    Add(Span, Span, Loaded),
}

struct Queued {
    nccl: Arc<Nccl>,
    steps: Vec<StreamOp>,
    scratch: usize,
    /// What a reduction adds.
    dtype: DType,
    done: Event,
    /// What the host waits for while NCCL connects to peers and enqueues it.
    starting: Arc<str>,
    label: Option<LabelId>,
}

impl Nccl {
    pub fn new(
        job: &Job,
        clique: &Arc<Clique>,
        network: &Arc<Network>,
        place: usize,
        device: Cuda,
        activity: Arc<Activity>,
        recorder: Option<Recorder>,
    ) -> Result<Arc<Self>> {
        let mut vote = None;
        if network.places.len() == job.ranks() {
            let endpoint = Endpoint::new(network, place, activity.clone(), None);
            vote = Some(Mutex::new(Vote::new(&endpoint, &job.group)?));
        }
        Ok(Arc::new_cyclic(|own| Self {
            own: own.clone(),
            clique: clique.clone(),
            network: network.clone(),
            place,
            device,
            activity,
            doing: "a step's NCCL collectives".into(),
            runs: 0.into(),
            vote,
            recorder,
        }))
    }

    fn member(&self) -> usize {
        self.network.places[self.place].local
    }

    /// Waits until the last group of calls is on its stream. NCCL first connects to any peer that is new.
    fn await_enqueued(&self, starting: &Arc<str>) -> Result<()> {
        let since = Instant::now();
        while self.clique.is_busy(self.member())? {
            self.wait(starting, since)?;
        }
        self.activity.resume(None);
        Ok(())
    }

    /// Spends a moment in a wait for other GPUs, and fails if that is in vain.
    fn wait(&self, doing: &Arc<str>, since: Instant) -> Result<()> {
        if since.elapsed() < Duration::from_millis(50) {
            std::thread::yield_now();
            return Ok(());
        }
        let watch = self.network.watch;
        self.clique.is_busy(self.member())?;
        watch.check()?;
        let waited = self.activity.wait(doing, None);
        // Among ranks, the watchdog keeps the time.
        ensure!(
            self.network.wire.is_some() || waited <= watch.timeout(),
            Peer,
            "{} has waited {} s for the other GPUs, in {doing}\n  is a data source or a GPU stuck? If a step is only slow, raise the timeout",
            self.network.places[self.place].name,
            watch.timeout().as_secs_f64()
        );
        std::thread::sleep(Duration::from_micros(50));
        Ok(())
    }
}

/// NCCL's own collectives, unless they will not do. Slices differ in length, so each is a call of its own, in one group.
fn native(Collective { kind, group, .. }: &Collective, inputs: &[&Type], outputs: &[&Type]) -> Option<Vec<StreamOp>> {
    let whole = |buffer: usize| Span {
        buffer,
        offset: 0,
        bytes: inputs.iter().chain(outputs).nth(buffer).map_or(0, |ty| ty.bytes()),
    };
    let slices = |cuts: &Cuts| -> Vec<(usize, usize, std::ops::Range<usize>)> {
        let of_tensor = |tensor: usize| {
            let size = outputs[tensor].dtype.size();
            cuts[tensor].iter().enumerate().map(move |(owner, cut)| (tensor, owner, cut.start * size..cut.end * size))
        };
        (0..cuts.len()).flat_map(of_tensor).filter(|slice| !slice.2.is_empty()).collect()
    };
    let output = |tensor: usize| whole(inputs.len() + tensor);
    let mut copies = Vec::new();
    // NCCL's own maximum and minimum would drop a NaN.
    let calls = match kind {
        Kind::AllReduce(Sum { tree: None, reduction: Reduction::Sum }) => {
            (0..inputs.len()).map(|tensor| NcclCall::AllReduce(whole(tensor), output(tensor))).collect()
        }
        Kind::ReduceScatter(Sum { tree: None, reduction: Reduction::Sum }, cuts) => slices(cuts)
            .into_iter()
            .map(|(tensor, owner, bytes)| {
                NcclCall::Reduce(whole(tensor).part(bytes), (owner == group.own).then(|| output(tensor)), owner)
            })
            .collect(),
        Kind::AllGather(cuts) => {
            let broadcast = |(tensor, owner, bytes)| {
                let place = output(tensor).part(bytes);
                copies.extend(
                    (owner == group.own && output(tensor).bytes > 0).then_some(StreamOp::Copy(whole(tensor), place)),
                );
                NcclCall::Broadcast(if owner == group.own { whole(tensor) } else { place }, owner)
            };
            slices(cuts).into_iter().map(broadcast).collect()
        }
        Kind::Broadcast(from) => {
            (0..inputs.len() + outputs.len()).map(|buffer| NcclCall::Broadcast(whole(buffer), *from)).collect()
        }
        _ => return None,
    };
    Some([StreamOp::Group(calls)].into_iter().chain(copies).collect())
}

impl Communicator for Nccl {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Arc<dyn Transfer>> {
        let collective: &Collective = op.downcast().expect("distribution has made it");
        let places = &collective.group.places;
        let dtype = outputs.first().map(|ty| ty.dtype).filter(|&dtype| dtype != DType::Bool).unwrap_or(DType::U8);
        let reduction = if let Kind::AllReduce(sum) | Kind::ReduceScatter(sum, _) = &collective.kind {
            sum.reduction
        } else {
            Reduction::Sum
        };
        let of_move = |step: Move| match step {
            Move::Copy(from, to) => Ok(StreamOp::Copy(from, to)),
            Move::Add(from, to) => {
                let ty = Type::fixed(dtype, &[to.bytes / dtype.size()]);
                Ok(StreamOp::Add(from, to, self.device.load(&Binary::of(reduction), &[&ty, &ty], &[&ty])?))
            }
        };
        // On a GPU, each copy is a launch, so packing small messages would cost more than it saves.
        let schedule = Schedule::new(collective, inputs, outputs, false);
        let sent = schedule.sent();
        let (steps, scratch) = match native(collective, inputs, outputs)
            .filter(|_| places.len() == self.network.places.len())
        {
            Some(steps) => (steps, 0),
            None => {
                let rounds = schedule.rounds.into_iter().flat_map(|round| {
                    let sends = round.sends.into_iter().map(|(member, span)| NcclCall::Send(span, places[member]));
                    let calls = sends
                        .chain(round.receives.into_iter().map(|(member, span)| NcclCall::Receive(span, places[member])))
                        .collect();
                    [Ok(StreamOp::Group(calls))].into_iter().chain(round.after.into_iter().map(of_move))
                });
                (rounds.collect::<Result<_>>()?, schedule.scratch)
            }
        };
        let label = self.recorder.as_ref().map(|recorder| recorder.label(collective.label(sent)));
        Ok(Arc::new(Queued {
            nccl: self.own.upgrade().expect("it is borrowed"),
            steps,
            scratch,
            dtype,
            done: self.device.event()?,
            starting: format!("NCCL's start of {collective:?}").into(),
            label,
        }))
    }

    fn joint_captures(&self) -> Option<&dyn JointCaptures> {
        self.vote.is_some().then_some(self)
    }

    /// Allocating or loading on one GPU can wait for another's kernels, and those of NCCL wait for this GPU in turn. So
    /// no place launches until all of its process have what they need.
    fn begin(&self, canceller: &Canceller) -> Result<()> {
        let all = (self.runs.fetch_add(1, Relaxed) + 1) * self.clique.len();
        let since = Instant::now();
        self.clique.with(self.member(), |_| Ok(self.clique.arrivals.fetch_add(1, SeqCst)))?;
        while self.clique.arrivals.load(SeqCst) < all {
            canceller.check()?;
            self.idle(since)?;
        }
        self.network.watch.note_progress();
        self.activity.resume(Some(&self.doing));
        Ok(())
    }

    fn progress(&self) -> Result<()> {
        Ok(())
    }

    fn idle(&self, since: Instant) -> Result<()> {
        self.wait(&self.doing, since)
    }

    fn abandon(&self) -> bool {
        self.clique.abort();
        false
    }

    fn reset(&self) {}
}

impl JointCaptures for Nccl {
    fn agree(&self, offer: Offer, canceller: &Canceller) -> Result<Option<CaptureId>> {
        let vote = self.vote.as_ref().expect("only then does it make joint captures");
        vote.lock().expect("nothing panics under it").hold(offer, canceller)
    }

    fn keep(&self, replay: Box<dyn Replay>) -> Box<dyn Replay> {
        self.clique.graphs.keep(replay)
    }
}

impl Queued {
    /// # Safety
    /// As for [`Transfer::start`], of which `operands` are the addresses.
    unsafe fn issue(&self, step: &StreamOp, operands: &[*mut u8]) -> Result<()> {
        let Nccl { clique, device, .. } = &*self.nccl;
        let api = clique.api;
        let stream = device.stream(Stream::Communication)?.cast();
        let at = |span: Span| operands[span.buffer].wrapping_add(span.offset);
        let bytes = ncclDataType_t::ncclUint8;
        let count = |span: Span| span.bytes / self.dtype.size();
        let dtype = match self.dtype {
            DType::F32 => ncclDataType_t::ncclFloat32,
            DType::F64 => ncclDataType_t::ncclFloat64,
            DType::Bf16 => ncclDataType_t::ncclBfloat16,
            DType::I32 => ncclDataType_t::ncclInt32,
            DType::I64 => ncclDataType_t::ncclInt64,
            _ => bytes,
        };
        let how = ncclRedOp_t::ncclSum;
        // SAFETY: the caller's promise, and each span lies in its operand. Only a root's result is written.
        unsafe {
            let call = |handle, call: &NcclCall| match *call {
                NcclCall::AllReduce(from, to) => {
                    (api.all_reduce)(at(from).cast(), at(to).cast(), count(to), dtype, how, handle, stream)
                }
                NcclCall::Reduce(from, to, root) => (api.reduce)(
                    at(from).cast(),
                    at(to.unwrap_or(from)).cast(),
                    count(from),
                    dtype,
                    how,
                    root as c_int,
                    handle,
                    stream,
                ),
                NcclCall::Broadcast(span, root) => {
                    (api.broadcast)(at(span).cast(), at(span).cast(), span.bytes, bytes, root as c_int, handle, stream)
                }
                NcclCall::Send(span, peer) => {
                    (api.send)(at(span).cast(), span.bytes, bytes, peer as c_int, handle, stream)
                }
                NcclCall::Receive(span, peer) => {
                    (api.receive)(at(span).cast(), span.bytes, bytes, peer as c_int, handle, stream)
                }
            };
            match step {
                StreamOp::Group(calls) => {
                    clique.with(self.nccl.member(), |handle| {
                        api.group(|| calls.iter().try_for_each(|own| api.check(call(handle, own))))
                    })?;
                    self.nccl.await_enqueued(&self.starting)
                }
                StreamOp::Copy(from, to) => device.copy(Stream::Communication, at(*from), at(*to), to.bytes),
                StreamOp::Add(from, to, add) => add.launch(Stream::Communication, &[at(*to), at(*from), at(*to)]),
            }
        }
    }
}

impl Transfer for Queued {
    fn scratch(&self) -> usize {
        self.scratch
    }

    unsafe fn start(self: Arc<Self>, launch: &Launch) -> Result<()> {
        let (device, operands): (_, Vec<*mut u8>) = (&self.nccl.device, launch.addresses().collect());
        device.order(Stream::Compute, Stream::Communication)?;
        // SAFETY: the caller's promise.
        let issue = |step| unsafe { self.issue(step, &operands) };
        device.timed(Stream::Communication, self.label, &mut || self.steps.iter().try_for_each(issue))?;
        self.done.record(Stream::Communication)
    }

    fn is_done(&self) -> bool {
        true
    }

    fn join(&self) -> Result<bool> {
        self.done.hold(Stream::Compute).map(|()| true)
    }

    fn idle(&self, since: Instant) -> Result<()> {
        self.nccl.idle(since)
    }
}
