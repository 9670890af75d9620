//! The communicators that NCCL gives the GPUs of one process, from their start to their end.
//!
//! NCCL allows an abort only of a non-blocking communicator, and only while no thread is inside a call. So every wait for
//! it is a poll with a timeout. The two calls that may still block, to abort and to destroy, get threads of their own.

use std::ffi::c_int;
use std::io::Write;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, RwLock};
use std::thread::JoinHandle;
use std::time::Duration;

use cudarc::nccl::sys::{ncclComm, ncclComm_t, ncclUniqueId};
use polyreme_core::{Result, ensure};
use polyreme_devices::cuda::{Gpu, Handle};

use super::api::{Api, Config, IN_PROGRESS, api};
use super::graphs::Graphs;
use crate::Job;
use crate::job::{Activity, Watch};

/// How long NCCL gets to abort or to destroy, and after an abort that sticks, the process to end.
const DEADLINE: Duration = Duration::from_secs(3);

/// The longest wait for NCCL to finalize. That may need other ranks, which this one may be about to tell of an error.
const FINALIZING: Duration = Duration::from_secs(10);

pub(super) const STOPPED: &str = "NCCL was stopped after an error; make a new executor";

#[derive(Clone, Copy)]
struct Member {
    gpu: &'static Gpu,
    handle: Handle<ncclComm>,
}

pub(crate) struct Clique {
    pub(super) api: &'static Api,
    watch: &'static Watch,
    members: Vec<Member>,
    is_ended: AtomicBool,
    /// Held for reading by each thread that is inside a call.
    in_use: RwLock<()>,
    pub(super) graphs: Graphs,
    /// How often its places have been ready to launch a run.
    pub(super) arrivals: AtomicUsize,
}

impl Clique {
    /// Joins the `all` GPUs of a job, of which these are the numbers from `first` on.
    pub fn join(
        job: &Job,
        watch: &'static Watch,
        gpus: &[&'static Gpu],
        first: usize,
        all: usize,
    ) -> Result<Arc<Self>> {
        let api = api()?;
        let id = shared_id(api, job)?;
        let mut config = Config::NON_BLOCKING;
        let mut handles = vec![std::ptr::null_mut(); gpus.len()];
        let begun = api.group(|| {
            for (local, (gpu, handle)) in gpus.iter().zip(&mut handles).enumerate() {
                gpu.bind()?;
                // SAFETY: the GPU's context is bound, and the handle's place and the settings outlive the wait below.
                api.check(unsafe { (api.init)(handle, all as c_int, id, (first + local) as c_int, &mut config) })?;
            }
            Ok(())
        });

        let members = gpus.iter().zip(&handles).map(|(&gpu, &handle)| Member { gpu, handle: Handle(handle) });
        let clique = Self {
            api,
            watch,
            members: members.filter(|member| !member.handle.0.is_null()).collect(),
            is_ended: false.into(),
            in_use: RwLock::new(()),
            graphs: Graphs::default(),
            arrivals: 0.into(),
        };
        // The wait has its own timeout, whose error says more than the watchdog's would.
        if let Err(error) = begun.and_then(|()| job.excused(|| clique.await_peers(all))) {
            clique.abort();
            return Err(error);
        }
        Ok(Arc::new(clique))
    }

    fn await_peers(&self, all: usize) -> Result<()> {
        let timeout = self.watch.timeout();
        ensure!(
            self.is_ready_within(timeout)?,
            Peer,
            "NCCL has not connected the job's {all} GPUs within {} s\n  NCCL_DEBUG=INFO shows how far it gets; between hosts, \
             check NCCL_SOCKET_IFNAME and the firewall. If it is only slow, raise the timeout",
            timeout.as_secs_f64()
        );
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.members.len()
    }

    pub(super) fn with<T>(&self, member: usize, work: impl FnOnce(ncclComm_t) -> Result<T>) -> Result<T> {
        let _in_use = self.in_use.read().expect("nothing panics under it");
        ensure!(!self.is_ended.load(SeqCst), Cancelled, "{STOPPED}");
        work(self.members[member].handle.0)
    }

    /// Whether a member's last call is still in progress. An error that NCCL has had since then shows here.
    pub(super) fn is_busy(&self, member: usize) -> Result<bool> {
        let mut state = 0;
        // SAFETY: the communicator is alive, and the other is a place for a code.
        self.with(member, |handle| self.api.check(unsafe { (self.api.async_error)(handle, &mut state) }))?;
        self.api.check(state)?;
        Ok(state == IN_PROGRESS)
    }

    fn is_ready_within(&self, timeout: Duration) -> Result<bool> {
        poll(timeout, || {
            self.watch.check()?;
            let mut is_ready = true;
            // One that waits must not hide the error of the next.
            for member in 0..self.len() {
                is_ready &= !self.is_busy(member)?;
            }
            Ok(is_ready)
        })
    }

    /// If NCCL does not stop, its kernels may never end, and nor may anything that waits for them, such as an exit.
    pub(super) fn abort(&self) {
        if self.is_ended.swap(true, SeqCst) {
            return;
        }
        let is_unused = happens_in_time(|| self.in_use.try_write().is_ok());
        if is_unused && self.free(self.api.abort) {
            return;
        }
        self.mark_stuck();
        let _ = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(DEADLINE);
            let _ = writeln!(std::io::stderr(), "NCCL does not stop after an error, so the process ends");
            // SAFETY: it ends the process without running anything that could wait for the GPU.
            unsafe { libc::_exit(1) }
        });
    }

    fn finalize(&self) -> Result<()> {
        self.api.group(|| {
            for member in &self.members {
                member.gpu.bind()?;
                // SAFETY: the communicator is alive, and no call on it is in progress.
                self.api.check(unsafe { (self.api.finalize)(member.handle.0) })?;
            }
            Ok(())
        })?;
        let timeout = self.watch.timeout().min(FINALIZING);
        ensure!(
            self.is_ready_within(timeout)?,
            Peer,
            "NCCL has not finalized within {} s; all ranks should drop an executor together",
            timeout.as_secs_f64()
        );
        Ok(())
    }

    /// Aborts or destroys all communicators, each on a thread, since one may wait for the next. False if that sticks.
    fn free(&self, how: unsafe extern "C" fn(ncclComm_t) -> c_int) -> bool {
        let mut threads = Vec::new();
        for &member in &self.members {
            threads.push(std::thread::Builder::new().spawn(move || member.free(how)));
        }
        // NCCL waits until the graphs are gone, and they wait for their kernels, which only its abort may end.
        let graphs = self.graphs.take_all();
        threads.push(std::thread::Builder::new().spawn(move || drop(graphs)));
        happens_in_time(|| threads.iter().all(|thread| thread.as_ref().is_ok_and(JoinHandle::is_finished)))
    }

    fn mark_stuck(&self) {
        for member in &self.members {
            member.gpu.is_stuck.store(true, Relaxed);
        }
    }
}

impl Member {
    fn free(self, how: unsafe extern "C" fn(ncclComm_t) -> c_int) {
        // NCCL binds the context itself where it needs it.
        let _ = self.gpu.bind();
        // SAFETY: no thread is inside a call, and this is the handle's last use.
        unsafe { how(self.handle.0) };
    }
}

/// All runs have succeeded, or it would have been aborted. So no kernel is left, and the process can go on.
impl Drop for Clique {
    fn drop(&mut self) {
        if *self.is_ended.get_mut() {
            return;
        }
        let mut how = self.api.destroy;
        if let Err(error) = self.finalize() {
            how = self.api.abort;
            // Once the job has failed, one rank tells why.
            if self.watch.check().is_ok() {
                let _ = writeln!(std::io::stderr(), "warning: {error}\n  it is aborted instead");
            }
        }
        if !self.free(how) {
            self.mark_stuck();
            let _ = writeln!(
                std::io::stderr(),
                "warning: NCCL has not ended within {} s, so the GPUs' memory stays taken until the process ends\n  \
                 NCCL_DEBUG=INFO shows how far it gets",
                DEADLINE.as_secs()
            );
        }
    }
}

/// Rank 0's name for the communicator.
fn shared_id(api: &Api, job: &Job) -> Result<ncclUniqueId> {
    let mut id = ncclUniqueId { internal: [0; 128] };
    if job.rank() == 0 {
        // SAFETY: it is a place for an id.
        api.check(unsafe { (api.unique_id)(&mut id) })?;
    }
    let ids = job.all_gather("NCCL's id", &id.internal.to_vec())?;
    id.internal.copy_from_slice(&ids[0]);
    Ok(id)
}

/// Whether something comes to hold within a timeout. Time in which the process was suspended does not count.
fn poll(timeout: Duration, holds: impl Fn() -> Result<bool>) -> Result<bool> {
    let clock = Activity::default();
    let awaited = "NCCL".into();
    while !holds()? {
        if clock.wait(&awaited, None) > timeout {
            return Ok(false);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(true)
}

fn happens_in_time(holds: impl Fn() -> bool) -> bool {
    matches!(poll(DEADLINE, || Ok(holds())), Ok(true))
}
