//! The wire over MPI. It has a communicator of its own, so an application may use MPI beside it.

use std::ffi::{CStr, c_int};
use std::mem::{MaybeUninit, forget};

use mpi::Threading;
use mpi::ffi::{self, MPI_Comm, MPI_Request, MPI_Status};
use mpi::traits::{AsRaw, Communicator};
use polyreme_core::{DType, Result, ensure, error};

use super::{Call, Circle, Request, TESTED_AT_ONCE, Wire};

pub(crate) struct Mpi {
    world: MPI_Comm,
    last_tag: u32,
    pub rank: usize,
    pub ranks: usize,
}

// SAFETY: the handle is never freed, and `join` has made sure that any thread may call MPI.
unsafe impl Send for Mpi {}
// SAFETY: likewise.
unsafe impl Sync for Mpi {}

const _: () = assert!(size_of::<MPI_Request>() <= size_of::<usize>(), "a handle is a pointer or an int");
const _: () = assert!(size_of::<MPI_Comm>() <= size_of::<usize>(), "a handle is a pointer or an int");

/// The name and version of the library.
pub(crate) fn version() -> String {
    let version = mpi::environment::library_version().unwrap_or_default();
    version.split([',', '\n', '\0']).next().unwrap_or_default().to_owned()
}

fn check(code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let mut text = [0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1];
    let mut len = 0;
    // SAFETY: the buffer has the room that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    Err(error!(System, "MPI has failed: {}", CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy()))
}

impl Mpi {
    pub fn join() -> Result<Self> {
        let (universe, threading) = mpi::initialize_with_threading(Threading::Multiple).ok_or_else(|| {
            error!(Setting, "the application has started MPI itself; call Job::current() in place of that")
        })?;
        let world = universe.world().duplicate();
        let handle = world.as_raw();
        let rank = world.rank() as usize;
        let ranks = world.size() as usize;
        // Dropping the universe would finalise, and so wait for ranks that may be waiting for this one.
        forget((world, universe));
        ensure!(
            threading == Threading::Multiple,
            System,
            "{} does not grant MPI_THREAD_MULTIPLE; use a build that does",
            version()
        );
        let mut bound = std::ptr::null::<c_int>();
        let mut found = 0;
        // SAFETY: both handles are valid, and this attribute, which the world always has, is a pointer to an int.
        let last_tag = unsafe {
            check(ffi::MPI_Comm_set_errhandler(handle, ffi::RSMPI_ERRORS_RETURN))?;
            check(ffi::MPI_Comm_get_attr(
                ffi::RSMPI_COMM_WORLD,
                ffi::MPI_TAG_UB as c_int,
                (&raw mut bound).cast(),
                &mut found,
            ))?;
            *bound as u32
        };
        Ok(Self { world: handle, last_tag, rank, ranks })
    }
}

impl Request {
    fn handle(&mut self) -> *mut MPI_Request {
        (&raw mut self.0).cast()
    }
}

fn bytes_in(status: &MaybeUninit<MPI_Status>) -> Result<usize> {
    let mut count = 0;
    // SAFETY: the status began as zeros, and MPI has filled it in.
    check(unsafe { ffi::MPI_Get_count(status.as_ptr(), ffi::RSMPI_UINT8_T, &mut count) }).map(|()| count as usize)
}

fn count(bytes: usize) -> c_int {
    bytes.try_into().expect("schedules cut long messages")
}

impl Wire for Mpi {
    unsafe fn send(&self, bytes: *const [u8], rank: usize, tag: u32) -> Result<Request> {
        let mut request = Request(0);
        // SAFETY: the caller keeps the bytes.
        check(unsafe {
            ffi::MPI_Isend(
                bytes.cast(),
                count(bytes.len()),
                ffi::RSMPI_UINT8_T,
                rank as c_int,
                tag as c_int,
                self.world,
                request.handle(),
            )
        })?;
        Ok(request)
    }

    unsafe fn receive(&self, bytes: *mut [u8], rank: usize, tag: u32) -> Result<Request> {
        let mut request = Request(0);
        // SAFETY: the caller keeps the bytes.
        check(unsafe {
            ffi::MPI_Irecv(
                bytes.cast(),
                count(bytes.len()),
                ffi::RSMPI_UINT8_T,
                rank as c_int,
                tag as c_int,
                self.world,
                request.handle(),
            )
        })?;
        Ok(request)
    }

    fn test(&self, request: &mut Request) -> Result<Option<usize>> {
        let mut done = 0;
        let mut status = MaybeUninit::zeroed();
        // SAFETY: the handle is one that MPI has given.
        check(unsafe { ffi::MPI_Test(request.handle(), &mut done, status.as_mut_ptr()) })?;
        (done != 0).then(|| bytes_in(&status)).transpose()
    }

    fn test_some(&self, requests: &[Request], done: &mut dyn FnMut(usize, usize)) -> Result<()> {
        let mut handles = [MaybeUninit::<MPI_Request>::uninit(); TESTED_AT_ONCE];
        for (handle, mut request) in handles.iter_mut().zip(requests.iter().copied()) {
            // SAFETY: MPI has written the handle there.
            handle.write(unsafe { request.handle().read() });
        }
        let mut statuses = [MaybeUninit::<MPI_Status>::zeroed(); TESTED_AT_ONCE];
        let mut positions = [0; TESTED_AT_ONCE];
        let mut finished = 0;
        // SAFETY: the first handles are written, and each list has room for as many.
        check(unsafe {
            ffi::MPI_Testsome(
                requests.len().min(TESTED_AT_ONCE) as c_int,
                handles.as_mut_ptr().cast(),
                &mut finished,
                positions.as_mut_ptr(),
                statuses.as_mut_ptr().cast(),
            )
        })?;
        for (&position, status) in positions.iter().zip(&statuses).take(finished.max(0) as usize) {
            done(position as usize, bytes_in(status)?);
        }
        Ok(())
    }

    fn circle(&self, colour: usize) -> Result<Circle> {
        let mut handle = 0usize;
        // SAFETY: the world is valid, and the new handle has room.
        check(unsafe {
            ffi::MPI_Comm_split(self.world, colour as c_int, self.rank as c_int, (&raw mut handle).cast())
        })?;
        Ok(Circle(handle))
    }

    unsafe fn call(&self, circle: Circle, call: &Call, from: *const [u8], to: *mut [u8]) -> Result<Request> {
        let mut request = Request(0);
        let handle = request.handle();
        // SAFETY: the caller keeps the bytes and the counts, and the circle is one that MPI has given.
        check(unsafe {
            let circle = (&raw const circle.0).cast::<MPI_Comm>().read();
            let float = |dtype| if dtype == DType::F64 { ffi::RSMPI_DOUBLE } else { ffi::RSMPI_FLOAT };
            match call {
                &Call::AllReduce(dtype) => {
                    let len = count(from.len() / dtype.size());
                    ffi::MPI_Iallreduce(from.cast(), to.cast(), len, float(dtype), ffi::RSMPI_SUM, circle, handle)
                }
                Call::ReduceScatter(dtype, counts) => {
                    let lengths = counts.lengths.as_ptr();
                    ffi::MPI_Ireduce_scatter(
                        from.cast(),
                        to.cast(),
                        lengths,
                        float(*dtype),
                        ffi::RSMPI_SUM,
                        circle,
                        handle,
                    )
                }
                Call::AllGather(counts) => {
                    let [lengths, starts] = [counts.lengths.as_ptr(), counts.starts.as_ptr()];
                    let byte = ffi::RSMPI_UINT8_T;
                    ffi::MPI_Iallgatherv(
                        from.cast(),
                        count(from.len()),
                        byte,
                        to.cast(),
                        lengths,
                        starts,
                        byte,
                        circle,
                        handle,
                    )
                }
            }
        })?;
        Ok(request)
    }

    fn probe(&self, tag: u32) -> Result<Option<(usize, usize)>> {
        let mut found = 0;
        let mut status = MaybeUninit::<MPI_Status>::zeroed();
        // SAFETY: all handles are valid, and a status of zeros is initialised.
        unsafe {
            check(ffi::MPI_Iprobe(ffi::RSMPI_ANY_SOURCE, tag as c_int, self.world, &mut found, status.as_mut_ptr()))?;
            (found != 0).then(|| Ok((status.assume_init_ref().MPI_SOURCE as usize, bytes_in(&status)?))).transpose()
        }
    }

    fn last_tag(&self) -> u32 {
        self.last_tag
    }

    fn close(&self) {
        // SAFETY: the process is ending, and the watchdog has made its last call.
        unsafe { ffi::MPI_Finalize() };
    }

    fn abort(&self) {
        // SAFETY: the handle is valid.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
    }
}
