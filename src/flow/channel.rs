//! `go` blocks, and the channels between them.

use std::sync::Arc;

use polyreme_core::ir::{self, Communication, Operation, Type};

use super::block::{Open, add};
use super::carried::Carried;
use crate::{DType, Graph, Result, Tensor};

/// A queue of tensors of one type between the blocks of a program. Each run makes it anew.
///
/// As in Go: a sender waits until there is room or a receiver; a closed channel gives what it still holds, and then
/// says that it is closed; and sending on it, or closing it again, is an error. No gradient passes through it.
#[derive(Clone, Debug)]
pub struct Channel {
    number: Tensor,
    ty: Type,
}

/// One way for [`Graph::select`] to go.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Case<'a> {
    /// Sends the tensor on the channel.
    Send(&'a Channel, &'a Tensor),
    /// Receives from the channel.
    Receive(&'a Channel),
}

/// What [`Graph::select`] has done.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Selected {
    /// The number of the case, as an `i64`; -1 for none.
    pub case: Tensor,
    /// False if it did nothing, or received from a channel that is closed and drained.
    pub ok: Tensor,
    /// A tensor for each case that receives: zeros, unless it is what was received.
    pub received: Vec<Tensor>,
}

impl Carried for Channel {
    fn visit(&mut self, visit: &mut dyn FnMut(&mut Tensor)) -> Result<()> {
        self.number.visit(visit)
    }
}

impl Channel {
    /// Sends a tensor.
    #[track_caller]
    pub fn send(&self, tensor: &Tensor) -> Result<()> {
        self.number.graph().select(&[Case::Send(self, tensor)]).map(drop)
    }

    /// Receives a tensor and `true`; or, once the channel is closed and drained, zeros and `false`.
    #[track_caller]
    pub fn receive(&self) -> Result<(Tensor, Tensor)> {
        let mut selected = self.number.graph().select(&[Case::Receive(self)])?;
        Ok((selected.received.remove(0), selected.ok))
    }

    /// Closes it.
    #[track_caller]
    pub fn close(&self) -> Result<()> {
        self.number.graph().communicate(Communication::Close, &[&self.number]).map(drop)
    }
}

impl Graph {
    /// Makes a channel that buffers up to `capacity` tensors. With 0, each sender waits for its receiver.
    #[track_caller]
    pub fn channel(&self, dtype: DType, shape: &[usize], capacity: usize) -> Result<Channel> {
        let ty = Type::fixed(dtype, shape);
        Ok(Channel { number: self.communicate(Communication::Make { ty: ty.clone(), capacity }, &[])?.remove(0), ty })
    }

    /// Records a block that runs beside the one that starts it.
    ///
    /// It gets copies of the tensors and channels that it uses, as they are when it starts. It cannot touch a variable.
    /// Its error fails the run, and if it is still alive when the main block ends, it is cancelled. A run in which
    /// every block waits fails at once, and lists what each waits for.
    #[track_caller]
    pub fn go(&self, block: impl FnOnce() -> Result<()>) -> Result<()> {
        let origin = self.check_recording("a go block")?;
        self.check_outside_rule("a go block")?;
        let (open, _) = Open::new(self, &[], false)?;
        block()?;
        add(self, origin, Operation::Go, &[], vec![open.close()]).map(drop)
    }

    /// Waits until one of the cases is ready, and does it. If several are, which one may differ from run to run.
    #[track_caller]
    pub fn select(&self, cases: &[Case]) -> Result<Selected> {
        self.exchange(cases, true)
    }

    /// Like [`Self::select`], but does nothing if no case is ready.
    #[track_caller]
    pub fn try_select(&self, cases: &[Case]) -> Result<Selected> {
        self.exchange(cases, false)
    }

    #[track_caller]
    fn exchange(&self, cases: &[Case], wait: bool) -> Result<Selected> {
        let parts = cases.iter().map(|case| match *case {
            Case::Send(channel, tensor) => (channel, Some(tensor)),
            Case::Receive(channel) => (channel, None),
        });
        let inputs: Vec<&Tensor> =
            parts.clone().flat_map(|(channel, tensor)| [&channel.number].into_iter().chain(tensor)).collect();
        let cases =
            parts.map(|(channel, tensor)| ir::Case { send: tensor.is_some(), ty: channel.ty.clone() }).collect();
        let mut received = self.communicate(Communication::Exchange { cases, wait }, &inputs)?;
        Ok(Selected { case: received.remove(0), ok: received.remove(0), received })
    }

    #[track_caller]
    fn communicate(&self, what: Communication, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.check_recording("a channel")?;
        self.check_outside_rule("a channel")?;
        self.apply(inputs, |b, inputs| {
            Ok(b.add(Operation::Communicate(Arc::new(what)), inputs, Vec::new())?.into_vec())
        })
    }
}
