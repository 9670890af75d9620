//! A steady step allocates no tensor, and memory stays flat. The allocator counts for the whole process, so this file
//! has one test.

use std::alloc::{GlobalAlloc, Layout as Request, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use polyreme::models::BuiltIn;
use polyreme::nn::{Linear, dropout};
use polyreme::optim::{Optimizer, Schedule};
use polyreme::{Array, Data, DataLoader, Event, Layout, Length, Model, Result, Tensor, Trainer};

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static BUFFERS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, request: Request) -> *mut u8 {
        // A tensor's memory is plain bytes, with a cache line to spare. A thread's first wait on a channel and the waking
        // of a helper allocate too, but those are structs.
        BUFFERS.fetch_add(usize::from(request.align() == 1 && request.size() >= 64), Relaxed);
        ALLOCATIONS.fetch_add(1, Relaxed);
        LIVE_BYTES.fetch_add(request.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(request) }
    }

    unsafe fn dealloc(&self, address: *mut u8, request: Request) {
        LIVE_BYTES.fetch_sub(request.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(address, request) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The allocations of buffers, all allocations, and the growth of the heap from step `settled` to the last.
fn watch(model: impl Model, data: Data, threads: usize, settled: u64, steps: u64) -> Result<[isize; 3]> {
    let mut marks = Vec::with_capacity(2);
    let optimizer = Optimizer::adamw(1e-3).clip_norm(1.0).schedule(Schedule::Cosine);
    let trainer = Trainer::new(model, optimizer).layout(Layout::new().threads(threads)).on_event(|event| {
        if matches!(event, Event::Step(step) if step.step == settled || step.step == steps) {
            marks.push([&BUFFERS, &ALLOCATIONS, &LIVE_BYTES].map(|count| count.load(Relaxed) as isize));
        }
    });
    trainer.fit(DataLoader::new(data).batch_size(4), Length::Steps(steps))?;
    Ok([0, 1, 2].map(|count| marks[1][count] - marks[0][count]))
}

/// Ten samples, so that every epoch ends on a short batch.
fn data(x: Array, label: &[usize]) -> Result<Data> {
    Data::from_arrays([("x", x), ("label", Array::new(label, &vec![1i64; label.iter().product()])?)])
}

#[test]
fn steady_steps_allocate_nothing_and_memory_is_flat() -> Result<()> {
    let images = || data(Array::new(&[10, 1, 8, 8], &[0.5f32; 640])?, &[10]);
    let tokens = data(Array::new(&[10, 8], &[3i64; 80])?, &[10, 8])?;
    for (model, data) in
        [(BuiltIn::Mlp, images()?), (BuiltIn::Cnn, images()?), (BuiltIn::Resnet, images()?), (BuiltIn::Gpt, tokens)]
    {
        let [buffers, all, _] = watch(model, data, 1, 6, 36)?;
        assert!(buffers == 0 && all < 10, "{model:?}: {buffers} buffers and {all} allocations in 30 steps");
    }
    assert_eq!(watch(BuiltIn::Cnn, images()?, 2, 6, 40)?[0], 0, "on two threads");

    let small = |x: &Tensor| Linear::new("head", 2).forward(&dropout(&x.flatten(1)?, 0.5)?);
    let [buffers, _, growth] = watch(small, images()?, 2, 100, 10_100)?;
    assert!(buffers == 0 && growth < 4096, "{buffers} buffers, {growth} more bytes");

    // The count sees tensors where there are some.
    let before = BUFFERS.load(Relaxed);
    Tensor::scalar(1f32).relu()?;
    assert!(BUFFERS.load(Relaxed) > before);
    Ok(())
}
