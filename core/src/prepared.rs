//! A kernel together with what errors and traces say about it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use polyreme_profiler::{Category, Label, LabelId, Recorder, Track};

use crate::Result;
use crate::accelerator::{Accelerator, Stream};
use crate::communicator::{Communicator, Transfer};
use crate::device::{Device, Kernel, Launch};
use crate::ir::{Node, Origin, Program, Type, describe};
use crate::ops::Op;

pub(crate) struct Preparer<'a> {
    pub device: &'a dyn Device,
    pub recorder: Option<&'a Recorder>,
    pub communicator: Option<&'a dyn Communicator>,
}

pub(crate) struct Prepared {
    /// `None` if there is no element to compute.
    kernel: Option<Box<dyn Kernel>>,
    /// `None` if the caller names the op in errors.
    description: Option<Box<str>>,
    label: Option<LabelId>,
}

impl Preparer<'_> {
    pub fn node(&self, program: &Program, node: &Node, op: &dyn Op) -> Result<Prepared> {
        self.op(op, &program.types_of(&node.inputs), &program.types_of(&node.outputs), Some(node))
    }

    pub fn collective(&self, program: &Program, node: &Node, op: &dyn Op) -> Result<Arc<dyn Transfer>> {
        let communicator = self.communicator.expect("only distribution makes collectives");
        communicator.prepare(op, &program.types_of(&node.inputs), &program.types_of(&node.outputs))
    }

    pub fn op(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type], node: Option<&Node>) -> Result<Prepared> {
        let origin = node.map(|node| &node.origin);
        let description = origin.map(|origin| describe(op.name(), inputs, origin).into());
        let needed = outputs.iter().any(|output| output.elements() > 0);
        let kernel = needed.then(|| self.device.prepare(op, inputs, outputs)).transpose();
        let kernel = kernel.map_err(|error| {
            error.context(format!("cannot run {}", describe(op.name(), inputs, origin.unwrap_or(&Origin::default()))))
        })?;
        let label = self.recorder.map(|recorder| {
            let label = Label::new(Category::Kernel, op.name())
                .with("flops", op.flops(inputs, outputs))
                .with("bytes", inputs.iter().chain(outputs).map(|ty| ty.bytes()).sum::<usize>())
                .with("inputs", inputs.iter().map(|ty| ty.to_string()).collect::<Vec<_>>());
            let label = if node.is_some_and(Node::is_backward) { label.with("backward", true) } else { label };
            recorder.label(label.with("origin", origin.map(Origin::label).unwrap_or_default()))
        });
        Ok(Prepared { kernel, description, label })
    }
}

impl Prepared {
    pub fn waits(&self) -> bool {
        self.kernel.as_ref().is_some_and(|kernel| kernel.waits())
    }

    pub fn scratch(&self) -> usize {
        self.kernel.as_ref().map_or(0, |kernel| kernel.scratch())
    }

    #[inline]
    pub fn run(&self, launch: &Launch, track: Option<&Track>, accelerator: Option<&dyn Accelerator>) -> Result<()> {
        let Some(kernel) = &self.kernel else { return Ok(()) };
        if let Some(accelerator) = accelerator {
            return accelerator.timed(Stream::Compute, self.label, &mut || self.run(launch, None, None));
        }
        let slice = track.zip(self.label).map(|(track, label)| (track, label, Instant::now()));
        let result = catch_unwind(AssertUnwindSafe(|| kernel.run(launch)));
        if let Some((track, label, start)) = slice {
            track.record(label, start);
        }
        let result = result.unwrap_or_else(|payload| Err(crate::panicked(payload)));
        result.map_err(|error| match &self.description {
            Some(description) => error.context(format!("{description} failed")),
            None => error,
        })
    }
}
