//! The inputs of an accelerator, double-buffered: while a run reads one slot, the next batch goes up into the other.
//!
//! A run ends only when its kernels have, so the slot that it did not use is free for as long as it lasts.

use std::collections::HashMap;

use polyreme_profiler::LabelId;

use crate::accelerator::{Accelerator, Allocation, Stream};
use crate::ir::Input;
use crate::reader::Ticket;
use crate::{Array, Result};

struct Slot {
    pinned: Box<dyn Allocation>,
    resident: Box<dyn Allocation>,
    /// The batch that it holds, if that is known.
    ticket: Option<Ticket>,
}

/// An input's slots. The first is that of the run under way, or else of the last.
pub(super) struct Pair([Slot; 2]);

#[derive(Default)]
pub(super) struct Uploads {
    /// By reader and then by name. Feeds are under the empty name.
    pairs: HashMap<String, HashMap<String, Pair>>,
    pub label: Option<LabelId>,
}

impl Slot {
    fn fill(
        &mut self,
        accelerator: &dyn Accelerator,
        array: &Array,
        ticket: Option<Ticket>,
        label: Option<LabelId>,
    ) -> Result<()> {
        let bytes = array.bytes();
        let pinned = self.pinned.address();
        let resident = self.resident.address();
        assert!(bytes.len() <= self.pinned.bytes());
        self.ticket = ticket;
        // SAFETY: no kernel reads this slot. If an upload that was never used still does, the next replaces its work.
        unsafe {
            pinned.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
            accelerator
                .timed(Stream::Copy, label, &mut || accelerator.copy(Stream::Copy, pinned, resident, bytes.len()))
        }
    }
}

impl Uploads {
    fn pair(&mut self, input: &Input) -> Option<&mut Pair> {
        self.pairs.get_mut(input.reader.as_deref().unwrap_or_default())?.get_mut(&input.name)
    }

    /// Where an input of this run lies, once the copy stream has done what it has now.
    pub fn take(
        &mut self,
        accelerator: &dyn Accelerator,
        input: &Input,
        array: &Array,
        ticket: Option<Ticket>,
    ) -> Result<*mut u8> {
        let bytes = array.bytes().len();
        let label = self.label;
        if self.pair(input).is_none_or(|pair| pair.0[0].pinned.bytes() < bytes) {
            let slot = || {
                Ok::<_, crate::Error>(Slot {
                    pinned: accelerator.allocate(bytes, true)?,
                    resident: accelerator.allocate(bytes, false)?,
                    ticket: None,
                })
            };
            self.pairs
                .entry(input.reader.clone().unwrap_or_default())
                .or_default()
                .insert(input.name.clone(), Pair([slot()?, slot()?]));
        }
        let Pair(slots) = self.pair(input).expect("just made");
        slots.reverse();
        if ticket.is_none() || slots[0].ticket != ticket {
            slots[0].fill(accelerator, array, ticket, label)?;
        }
        Ok(slots[0].resident.address())
    }

    /// Sends a field of the next batch ahead. It allocates nothing, because that could wait for the GPU.
    pub fn send_ahead(
        &mut self,
        accelerator: &dyn Accelerator,
        input: &Input,
        array: &Array,
        ticket: Ticket,
    ) -> Result<()> {
        let label = self.label;
        let free = self
            .pair(input)
            .map(|pair| &mut pair.0[1])
            .filter(|slot| slot.ticket != Some(ticket) && slot.pinned.bytes() >= array.bytes().len());
        free.map_or(Ok(()), |slot| slot.fill(accelerator, array, Some(ticket), label))
    }
}
