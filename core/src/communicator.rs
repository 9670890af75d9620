//! What the executors ask of whatever moves tensors between places.

use std::sync::Arc;
use std::time::Instant;

use crate::Result;
use crate::accelerator::Replay;
use crate::cancel::Canceller;
use crate::device::Launch;
use crate::ir::Type;
use crate::ops::Op;

/// One place's way to the others. No call blocks for long: transfers move while they are polled.
pub trait Communicator: Send + Sync {
    /// Makes this place's part of a collective, for these types.
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Arc<dyn Transfer>>;

    /// Moves the transfers that are under way. It is called between kernels.
    fn progress(&self) -> Result<()>;

    /// Gives up all transfers after a failure, and says whether another process may still touch their memory.
    fn abandon(&self) -> bool;

    /// Lets the places of one process begin again in step, after all have given up a run.
    fn reset(&self);

    /// Its means to put collectives into an accelerator's captures. All places have them, or none.
    fn joint_captures(&self) -> Option<&dyn JointCaptures> {
        None
    }

    /// Called when an accelerator has all that a run needs, before it launches anything.
    fn begin(&self, _canceller: &Canceller) -> Result<()> {
        Ok(())
    }

    /// Spends a moment for a place that has waited for its accelerator `since` then. It fails if that is in vain.
    fn idle(&self, _since: Instant) -> Result<()> {
        std::thread::yield_now();
        self.progress()
    }
}

/// The most captures of one plan. Each holds addresses, and inputs take turns in two slots, so this is enough for two scopes.
pub const CAPTURES: usize = 4;

/// The name that all places have for a capture that they have made together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CaptureId(pub u64);

/// What a place could do in the run that begins.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// Whether its plan can be captured yet.
    pub may_capture: bool,
    /// The joint captures of the plan that hold this run's addresses.
    pub fitting: [Option<CaptureId>; CAPTURES],
}

/// Captures that hold collectives. All places make one in the same run, and replay it in the same runs.
pub trait JointCaptures {
    /// The capture for this run: one that all have offered, or else a new one. `None` if some place may not capture.
    /// All places call it before each run.
    fn agree(&self, offer: Offer, canceller: &Canceller) -> Result<Option<CaptureId>>;

    /// Takes charge of a part of such a capture, which must be destroyed if the transfers are abandoned.
    fn keep(&self, replay: Box<dyn Replay>) -> Box<dyn Replay>;
}

/// A collective made ready for fixed types. Places that share collectives start them in the same order.
pub trait Transfer: Send + Sync {
    /// How many bytes of scratch memory it needs.
    fn scratch(&self) -> usize;

    /// Starts it.
    ///
    /// # Safety
    /// The promises of [`Launch::new`] hold until it is done, or has been abandoned.
    unsafe fn start(self: Arc<Self>, launch: &Launch) -> Result<()>;

    /// Whether its outputs are written and its inputs free.
    fn is_done(&self) -> bool;

    /// Lets the kernels that are launched from now on use its operands, unless the host has to wait for that.
    fn join(&self) -> Result<bool> {
        Ok(self.is_done())
    }

    /// Spends a moment for a place that has had nothing else to do `since` then. It fails if the wait is in vain.
    fn idle(&self, since: Instant) -> Result<()>;
}
