//! The op by which a place takes part in a collective.
//!
//! One collective moves several tensors, as if they were joined. So a bucket of gradients is sent from where the
//! backward pass has written them, and never copied into a buffer first.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use polyreme_core::Result;
use polyreme_core::ir::{Builder, Operation, Type, Value};
use polyreme_core::ops::{Op, Reduction};
use polyreme_profiler::{Category, Label};

use crate::tree::Tree;

/// Some ranks that make MPI's own collectives together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Circle(#[cfg_attr(not(feature = "mpi"), expect(dead_code))] pub usize);

/// The places that take part.
#[derive(Debug)]
pub(crate) struct Group {
    /// Each member's place, numbered across the job.
    pub places: Vec<usize>,
    /// The member that this place is.
    pub own: usize,
    /// With a part for each member.
    pub tree: Arc<Tree>,
    /// What MPI knows it as, if MPI's own collectives are to do the work.
    pub circle: Option<Circle>,
}

/// For each tensor, the elements of each member. Together they are all of its elements.
pub(crate) type Cuts = Vec<Vec<Range<usize>>>;

/// The elements of each member, if those lie in the members' order, between these bounds.
pub(crate) fn between(bounds: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    Vec::from_iter(bounds).windows(2).map(|pair| pair[0]..pair[1]).collect()
}

impl Group {
    /// The elements of each member, if those lie between these bounds in the order that takes the fewest messages.
    pub fn deal(&self, bounds: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
        let slices = between(bounds);
        if self.circle.is_some() {
            return slices;
        }
        let mut dealt = slices.clone();
        for (&part, slice) in self.tree.root.order.iter().zip(slices) {
            dealt[self.tree.holders[part]] = slice;
        }
        dealt
    }
}

/// A reduction. Its inputs are all tensors of this member's first part, then those of its second, and so on.
#[derive(Clone, Debug)]
pub(crate) struct Sum {
    pub reduction: Reduction,
    /// The order of the additions, if it is prescribed.
    pub tree: Option<Arc<Tree>>,
}

#[derive(Clone, Debug)]
pub(crate) enum Kind {
    AllReduce(Sum),
    /// Each member gets its elements of the result.
    ReduceScatter(Sum, Cuts),
    /// Each member gives its elements. Of a tensor that it has whole, its output may be empty.
    AllGather(Cuts),
    /// Only this member has inputs, and only the others have outputs.
    Broadcast(usize),
    Send(usize),
    Receive(usize),
}

pub(crate) struct Collective {
    pub kind: Kind,
    /// What it moves, for errors and traces.
    pub subject: String,
    pub group: Arc<Group>,
    pub outputs: Vec<Type>,
    /// Whether it makes whole weights of their slices.
    pub gathers_weights: bool,
}

impl Collective {
    pub fn new(kind: Kind, subject: impl Into<String>, group: &Arc<Group>, outputs: Vec<Type>) -> Self {
        Self { kind, subject: subject.into(), group: group.clone(), outputs, gathers_weights: false }
    }

    /// Adds it to a program.
    pub fn add(self, b: &mut Builder, inputs: &[Value]) -> Result<Vec<Value>> {
        Ok(b.add(Operation::Collective(Arc::new(self)), inputs, Vec::new())?.into_vec())
    }

    /// What a trace says of it, when this place sends so many bytes.
    pub fn label(&self, sent: usize) -> Label {
        let Group { places, own, .. } = &*self.group;
        let among = match self.kind {
            Kind::Send(to) => format!("place {} to {}", places[*own], places[to]),
            Kind::Receive(from) => format!("place {} to {}", places[from], places[*own]),
            _ => format!("{} places from {} to {}", places.len(), places[0], places[places.len() - 1]),
        };
        Label::new(Category::Comm, self.name()).with("of", &*self.subject).with("bytes", sent).with("among", among)
    }
}

impl Op for Collective {
    fn name(&self) -> &str {
        match self.kind {
            Kind::AllReduce(_) => "all_reduce",
            Kind::ReduceScatter(..) => "reduce_scatter",
            Kind::AllGather(_) => "all_gather",
            Kind::Broadcast(_) => "broadcast_from",
            Kind::Send(_) => "send_to",
            Kind::Receive(_) => "receive_from",
        }
    }

    fn infer(&self, _: &[&Type]) -> Result<Vec<Type>> {
        Ok(self.outputs.clone())
    }

    fn gathers_weights(&self) -> bool {
        self.gathers_weights
    }

    fn attributes(&self) -> Option<String> {
        Some(format!("of {}", self.subject))
    }
}

impl fmt::Debug for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {}", self.name(), self.subject)
    }
}
