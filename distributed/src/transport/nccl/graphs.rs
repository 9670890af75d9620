//! The graphs that hold a communicator. An abort waits until all are destroyed, so it must be able to take them from
//! the plans that replay them.

use std::sync::{Arc, Mutex, Weak};

use polyreme_core::accelerator::Replay;
use polyreme_core::{Result, bail};

use super::clique::STOPPED;

/// Empty once its graph has been taken.
type Slot = Mutex<Option<Box<dyn Replay>>>;

#[derive(Default)]
pub(super) struct Graphs(Mutex<Vec<Weak<Slot>>>);

struct Kept(Arc<Slot>);

impl Graphs {
    /// What replays a graph until that is taken.
    pub fn keep(&self, graph: Box<dyn Replay>) -> Box<dyn Replay> {
        let slot = Arc::new(Mutex::new(Some(graph)));
        let mut slots = self.0.lock().expect("nothing panics under it");
        slots.retain(|other| other.strong_count() > 0);
        slots.push(Arc::downgrade(&slot));
        Box::new(Kept(slot))
    }

    pub fn take_all(&self) -> Vec<Box<dyn Replay>> {
        let slots = self.0.lock().expect("nothing panics under it");
        let alive = slots.iter().filter_map(Weak::upgrade);
        alive.filter_map(|slot| slot.lock().expect("nothing panics under it").take()).collect()
    }
}

impl Replay for Kept {
    unsafe fn launch(&self) -> Result<()> {
        let slot = self.0.lock().expect("nothing panics under it");
        let Some(graph) = &*slot else { bail!(Cancelled, "{STOPPED}") };
        // SAFETY: the caller's promise.
        unsafe { graph.launch() }
    }
}
