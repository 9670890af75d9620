//! What a program can do with channels. A channel is an `i64` scalar that names it within one run, so it can be
//! captured by a block and carried round a loop like any value.

use super::Type;
use crate::{DType, Result, ensure};

/// One way for an exchange to go.
#[derive(Clone, Debug)]
pub struct Case {
    /// Whether it sends. If not, it receives.
    pub send: bool,
    /// The type of the channel's tensors.
    pub ty: Type,
}

/// An operation on channels.
#[derive(Clone, Debug)]
pub enum Communication {
    /// Gives a new channel that buffers up to `capacity` tensors.
    Make {
        /// The type of its tensors.
        ty: Type,
        /// With 0, a sender waits for its receiver.
        capacity: usize,
    },
    /// Closes its input.
    Close,
    /// Does one of its cases. It takes each case's channel, followed by the tensor if the case sends. It gives the
    /// number of that case, whether its channel was open or not yet drained, and a tensor for each case that receives:
    /// zeros, unless it is what was received.
    Exchange {
        /// What it may do.
        cases: Vec<Case>,
        /// Whether it waits until a case is ready. If not, it may do nothing, and gives -1.
        wait: bool,
    },
}

impl Communication {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Make { .. } => "channel",
            Self::Close => "close",
            Self::Exchange { cases, wait: true } if cases.len() == 1 && cases[0].send => "send",
            Self::Exchange { cases, wait: true } if cases.len() == 1 => "receive",
            Self::Exchange { .. } => "select_channel",
        }
    }

    pub(super) fn infer(&self, inputs: &[&Type]) -> Result<Vec<Type>> {
        let channel = Type::fixed(DType::I64, &[]);
        let (expected, outputs) = match self {
            Self::Make { ty, .. } => {
                ensure!(ty.shape.is_fixed(), Invalid, "a channel's tensors need a fixed shape, not {ty}");
                ty.check_size()?;
                (Vec::new(), vec![channel.clone()])
            }
            Self::Close => (vec![&channel], Vec::new()),
            Self::Exchange { cases, .. } => {
                let received = cases.iter().filter(|case| !case.send).map(|case| case.ty.clone());
                let expected = cases.iter().flat_map(|case| [Some(&channel), case.send.then_some(&case.ty)]).flatten();
                (
                    expected.collect(),
                    [channel.clone(), Type::fixed(DType::Bool, &[])].into_iter().chain(received).collect(),
                )
            }
        };
        ensure!(expected.len() == inputs.len(), Invalid, "it takes {} inputs", expected.len());
        for (expected, given) in expected.into_iter().zip(inputs) {
            ensure!(expected.agrees_with(given), Invalid, "the channel carries {expected}, not {given}");
        }
        Ok(outputs)
    }
}
