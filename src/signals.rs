//! Notes SIGTERM, SIGINT and SIGUSR1 while a training run listens. It never ends the process.
//!
//! The program's own handlers are still called meanwhile, and afterwards each signal does what it did before. That is why
//! this calls `sigaction` itself: the crates for signals cannot take a handler away again.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use libc::{SIGINT, SIGTERM, SIGUSR1};
use polyreme_core::error;
use polyreme_distributed::Job;

use crate::Result;

const TICK: Duration = Duration::from_millis(20);
/// How long training has to answer a signal before the trace is rescued.
const BEFORE_RESCUE: Duration = Duration::from_millis(180);
/// One signal may come twice within this time, to a process and to its group.
const ECHO: Duration = Duration::from_millis(800);

static SLOTS: [Slot; 3] = [Slot::new(SIGTERM), Slot::new(SIGINT), Slot::new(SIGUSR1)];
static LISTENERS: Mutex<usize> = Mutex::new(0);
/// The number of the first signal, or 0.
static RECEIVED: AtomicI32 = AtomicI32::new(0);

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

/// A signal, and what the program had set for it.
struct Slot {
    signal: c_int,
    earlier: Mutex<Option<Earlier>>,
    /// The handler that ours calls, in atomics, for a handler may not lock.
    earlier_handler: AtomicUsize,
    takes_info: AtomicBool,
    /// A handler that came during one run may call ours, which calls it during the next.
    is_calling: AtomicBool,
}

/// What taking a signal has replaced.
struct Earlier {
    action: libc::sigaction,
    /// What our handler called until then. It may still be called itself, by a handler that came during an earlier run.
    chained: Chained,
}

#[derive(Clone, Copy)]
struct Chained {
    handler: usize,
    takes_info: bool,
}

fn is_function(handler: usize) -> bool {
    ![libc::SIG_DFL, libc::SIG_IGN].contains(&handler)
}

impl Slot {
    const fn new(signal: c_int) -> Self {
        Self {
            signal,
            earlier: Mutex::new(None),
            earlier_handler: AtomicUsize::new(libc::SIG_DFL),
            takes_info: AtomicBool::new(false),
            is_calling: AtomicBool::new(false),
        }
    }

    fn action(&self) -> libc::sigaction {
        // SAFETY: zeros are a valid action, and without a new one the call only reads.
        unsafe {
            let mut action = std::mem::zeroed();
            libc::sigaction(self.signal, std::ptr::null(), &mut action);
            action
        }
    }

    fn is_taken(&self) -> bool {
        self.action().sa_sigaction == note as Handler as usize
    }

    fn take(&self) {
        if self.is_taken() {
            return;
        }
        let action = self.action();
        let takes_info = action.sa_flags & libc::SA_SIGINFO != 0;
        let chained = self.chain_to(Chained { handler: action.sa_sigaction, takes_info });
        *self.earlier.lock().expect("nothing panics under it") = Some(Earlier { action, chained });

        // A program with a handler has chosen whether the signal interrupts its system calls.
        let restarts =
            if is_function(action.sa_sigaction) { action.sa_flags & libc::SA_RESTART } else { libc::SA_RESTART };
        let mut own = action;
        own.sa_sigaction = note as Handler as usize;
        own.sa_flags = libc::SA_SIGINFO | restarts | (action.sa_flags & libc::SA_ONSTACK);
        // SAFETY: `note` only uses atomics, and calls the earlier handler.
        unsafe { libc::sigaction(self.signal, &own, std::ptr::null_mut()) };
    }

    /// Sets what our handler calls, and gives what it called before.
    fn chain_to(&self, next: Chained) -> Chained {
        let handler = self.earlier_handler.swap(libc::SIG_DFL, SeqCst);
        let takes_info = self.takes_info.swap(next.takes_info, SeqCst);
        self.earlier_handler.store(next.handler, SeqCst);
        Chained { handler, takes_info }
    }

    /// A handler that the program has set meanwhile stays.
    fn give_back(&self) {
        let earlier = self.earlier.lock().expect("nothing panics under it");
        if let Some(earlier) = earlier.as_ref().filter(|_| self.is_taken()) {
            // SAFETY: it is the action that the system has given.
            unsafe { libc::sigaction(self.signal, &earlier.action, std::ptr::null_mut()) };
            self.chain_to(earlier.chained);
        }
    }

    fn call_earlier(&self, info: *mut libc::siginfo_t, context: *mut c_void) {
        let handler = self.earlier_handler.load(SeqCst);
        if !is_function(handler) || self.is_calling.swap(true, SeqCst) {
            return;
        }
        // SAFETY: it is the address of a handler, whose flags have said which arguments it takes.
        unsafe {
            if self.takes_info.load(SeqCst) {
                std::mem::transmute::<usize, Handler>(handler)(self.signal, info, context);
            } else {
                std::mem::transmute::<usize, extern "C" fn(c_int)>(handler)(self.signal);
            }
        }
        self.is_calling.store(false, SeqCst);
    }
}

fn slot(signal: c_int) -> &'static Slot {
    SLOTS.iter().find(|slot| slot.signal == signal).expect("only these are handled")
}

/// Its address tells it from other handlers, so it must have only one.
#[inline(never)]
extern "C" fn note(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let _ = RECEIVED.compare_exchange(0, signal, SeqCst, SeqCst);
    slot(signal).call_earlier(info, context);
}

/// Keeps these signals from ending this process, for good.
pub(crate) fn outlive() {
    SLOTS.iter().for_each(Slot::take);
}

/// While any lives, the signals are noted.
pub(crate) struct Listener {
    is_under_way: Arc<AtomicBool>,
    /// Dropping it ends the thread that follows a signal up.
    _alive: Sender<()>,
}

impl Listener {
    pub fn start() -> Result<Self> {
        let mut listeners = LISTENERS.lock().expect("nothing panics under it");
        if *listeners == 0 {
            RECEIVED.store(0, SeqCst);
        }

        let is_under_way = Arc::new(AtomicBool::new(false));
        let shared = is_under_way.clone();
        let (alive, dropped) = channel();
        let thread = std::thread::Builder::new().name("signals".to_owned());
        let spawned = thread.spawn(move || follow_up(&dropped, &shared));
        spawned.map_err(|cause| error!(System, "cannot listen for signals: {cause}"))?;

        *listeners += 1;
        SLOTS.iter().for_each(Slot::take);
        Ok(Self { is_under_way, _alive: alive })
    }

    /// The number of the first signal, or 0.
    pub fn received(&self) -> i32 {
        RECEIVED.load(SeqCst)
    }

    /// Notes that training has got to where it answers signals after each step.
    pub fn note_under_way(&self) {
        self.is_under_way.store(true, SeqCst);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let mut listeners = LISTENERS.lock().expect("nothing panics under it");
        *listeners -= 1;
        if *listeners == 0 {
            SLOTS.iter().for_each(Slot::give_back);
        }
    }
}

/// Does what a signal asks for that training has not answered yet.
fn follow_up(dropped: &Receiver<()>, is_under_way: &AtomicBool) {
    let lives_for = |time| dropped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
    while RECEIVED.load(SeqCst) == 0 {
        if !lives_for(TICK) {
            return;
        }
    }

    // A kill may follow SIGTERM, and a step that has not ended by now may be waiting for a rank that has crashed.
    let may_be_killed = || RECEIVED.load(SeqCst) == SIGTERM || !is_under_way.load(SeqCst);
    if lives_for(BEFORE_RESCUE) && may_be_killed() {
        Job::rescue();
    }

    // A later Ctrl-C is the program's again, so that a run that is stuck cannot shut it out.
    if lives_for(ECHO) {
        slot(SIGINT).give_back();
    }
}
