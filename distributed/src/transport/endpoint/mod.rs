//! A place's communicator on the host: it keeps the collectives under way, and moves them on whenever it is polled.

mod flight;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Instant;

pub(super) use flight::Flight;
use polyreme_core::communicator::{Communicator, Transfer};
use polyreme_core::ir::Type;
use polyreme_core::ops::Op;
use polyreme_core::{Array, Memory, Result};
use polyreme_profiler::{Lanes, Recorder};

use super::Network;
use crate::collective::Collective;
use crate::job::Activity;

pub(crate) struct Endpoint {
    own: Weak<Self>,
    place: usize,
    network: Arc<Network>,
    activity: Arc<Activity>,
    traffic: Mutex<Traffic>,
    /// The length of the list of flights, which kernels look at without taking the lock.
    in_flight: AtomicUsize,
    recorder: Option<Recorder>,
}

struct Traffic {
    flights: Vec<Arc<Flight>>,
    /// For each place, how many collectives this one has had with it.
    counts: Vec<u32>,
    lanes: Option<Lanes>,
}

impl Endpoint {
    pub fn new(
        network: &Arc<Network>,
        place: usize,
        activity: Arc<Activity>,
        tracing: Option<(Recorder, String)>,
    ) -> Arc<Self> {
        let lanes = tracing.as_ref().map(|(recorder, prefix)| recorder.lanes(&format!("{prefix}communication")));
        Arc::new_cyclic(|own| Self {
            own: own.clone(),
            place,
            network: network.clone(),
            activity,
            traffic: Mutex::new(Traffic { flights: Vec::new(), counts: vec![0; network.places.len()], lanes }),
            in_flight: 0.into(),
            recorder: tracing.map(|(recorder, _)| recorder),
        })
    }

    fn traffic(&self) -> MutexGuard<'_, Traffic> {
        self.traffic.lock().expect("nothing panics under it")
    }

    /// Runs a collective of arrays to its end.
    pub fn exchange(&self, collective: &Collective, inputs: &[Array]) -> Result<Vec<Array>> {
        let types = Vec::from_iter(inputs.iter().map(Type::of));
        let flight = self.flight(collective, &Vec::from_iter(&types), &Vec::from_iter(&collective.outputs));

        let mut addresses = Vec::from_iter(inputs.iter().map(|input| input.bytes().as_ptr().cast_mut()));
        let mut outputs = Vec::new();
        for ty in &collective.outputs {
            let mut output = Array::zeros(ty.dtype, &ty.shape.sizes())?;
            addresses.push(output.write_bytes(<[u8]>::as_mut_ptr)?);
            outputs.push(output);
        }
        let mut scratch = Memory::zeroed(flight.scratch())?;
        addresses.push(scratch.as_mut_ptr());

        let since = Instant::now();
        // SAFETY: the memory is held, untouched, until the flight is done, or for good.
        let mut outcome = unsafe { flight.clone().begin(addresses.into_iter()) };
        while outcome.is_ok() && !flight.is_done() {
            outcome = flight.idle(since);
        }
        if let Err(error) = outcome {
            self.abandon();
            std::mem::forget((inputs.to_vec(), outputs, scratch));
            return Err(error);
        }
        Ok(outputs)
    }

    pub(super) fn flight(&self, collective: &Collective, inputs: &[&Type], outputs: &[&Type]) -> Arc<Flight> {
        Arc::new(Flight::new(self.own.upgrade().expect("it is borrowed"), collective, inputs, outputs))
    }
}

impl Communicator for Endpoint {
    fn prepare(&self, op: &dyn Op, inputs: &[&Type], outputs: &[&Type]) -> Result<Arc<dyn Transfer>> {
        Ok(self.flight(op.downcast().expect("distribution has made it"), inputs, outputs))
    }

    fn progress(&self) -> Result<()> {
        if self.in_flight.load(Relaxed) == 0 {
            return Ok(());
        }
        let Ok(mut traffic) = self.traffic.try_lock() else { return Ok(()) };

        let Traffic { flights, lanes, .. } = &mut *traffic;
        let mut index = 0;
        while let Some(flight) = flights.get(index) {
            if flight.poll(lanes.as_mut())? {
                self.activity.resume(None);
                flights.remove(index).land();
            } else {
                index += 1;
            }
        }
        self.in_flight.store(flights.len(), Relaxed);
        Ok(())
    }

    fn reset(&self) {
        self.abandon();
        self.traffic().counts.fill(0);
    }

    fn abandon(&self) -> bool {
        self.network.withdraw(self.place);
        self.in_flight.store(0, Relaxed);
        let abandoned = self.traffic().flights.drain(..).count();
        abandoned > 0 && self.network.wire.is_some()
    }
}
