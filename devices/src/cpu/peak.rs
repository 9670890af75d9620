//! Measures what the processor can do.

use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use polyreme_core::Result;
use polyreme_core::executor::Crew;

use super::Cpu;
use super::gemm::vector::Vector;
use super::isa::{Level, vectorized};

/// The best of several short runs, because a shared machine only ever makes one slower.
fn rate(amount: usize, mut work: impl FnMut()) -> f64 {
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_nanos().max(1)
    };
    amount as f64 / (0..30).map(time).min().expect("there are runs") as f64
}

/// Puts numbers out of all caches. Other processors than these two keep them.
fn evict(numbers: &[f32]) {
    for line in numbers.chunks(64 / size_of::<f32>()) {
        // SAFETY: the address is readable, and its content stays the same.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_clflush(line.as_ptr().cast());
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!("dc civac, {}", in(reg) line.as_ptr(), options(nostack, preserves_flags));
        }
    }
    std::sync::atomic::fence(SeqCst);
}

impl Cpu {
    /// What the copy of [`Self::cache_gbytes`] reads and writes.
    pub const CACHED_BYTES: usize = 8_000_000;

    /// The GFLOP/s of one core's products of `bf16`, if it has instructions for those.
    pub fn bf16_gflops(&self) -> Option<f64> {
        #[cfg(target_arch = "x86_64")]
        if self.isa.has_bf16() {
            let multiply = || super::pairs::peak_loop(self.isa);
            return Some(rate(multiply(), || _ = multiply()));
        }
        None
    }

    /// The GB/s that one core reads and writes in a copy through its last cache.
    pub fn cache_gbytes() -> f64 {
        let from = vec![1u8; Self::CACHED_BYTES / 2];
        let mut to = vec![0; from.len()];
        rate(Self::CACHED_BYTES, || black_box(&mut to).copy_from_slice(&from))
    }

    /// The GB/s that so many threads read and write together, as they update numbers that are in main memory.
    ///
    /// Outgrowing the cache could take a gigabyte, so each thread evicts a small buffer instead.
    pub fn memory_gbytes(self, threads: usize) -> Result<f64> {
        const BYTES: usize = 512 << 10;
        const ROUNDS: usize = 8;
        let arrivals = AtomicUsize::new(0);
        let rounds = Mutex::new([const { Vec::new() }; ROUNDS]);
        Crew::new("peak", threads)?.on_each(&|_| {
            let mut numbers = vec![1f32; BYTES / size_of::<f32>()];
            for round in 0..ROUNDS {
                evict(&numbers);
                // Waking from a barrier would take as long as the work.
                arrivals.fetch_add(1, SeqCst);
                while arrivals.load(SeqCst) < (round + 1) * threads {
                    std::thread::yield_now();
                }
                let start = Instant::now();
                vectorized!(self.isa, f32, {
                    for number in black_box(&mut numbers[..]) {
                        *number += 1.0;
                    }
                });
                let stretch = start..Instant::now();
                rounds.lock().expect("nothing panics under it")[round].push(stretch);
            }
        });

        let mut best = 0f64;
        for stretches in rounds.into_inner().expect("nothing panics under it") {
            let start = stretches.iter().map(|stretch| stretch.start).min().expect("there is a thread");
            let end = stretches.iter().map(|stretch| stretch.end).max().expect("there is a thread");
            best = best.max((2 * BYTES * threads) as f64 / (end - start).as_nanos().max(1) as f64);
            // Threads that have to share a core do not run at once, and what one does alone is then the better figure.
            for stretch in stretches {
                best = best.max((2 * BYTES) as f64 / (stretch.end - stretch.start).as_nanos().max(1) as f64);
            }
        }
        Ok(best)
    }

    /// The GFLOP/s of one core's multiply-adds in `f32`.
    pub fn gflops(self) -> f64 {
        #[cfg(target_arch = "aarch64")]
        use std::arch::aarch64::float32x4_t;
        #[cfg(target_arch = "x86_64")]
        use std::arch::x86_64::{__m256, __m512};
        match self.isa.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx512 => self.multiply_adds::<__m512>(),
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => self.multiply_adds::<__m256>(),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => self.multiply_adds::<float32x4_t>(),
            Level::Portable => self.multiply_adds::<[f32; 4]>(),
        }
    }

    /// `V` is a vector of its instruction set.
    fn multiply_adds<V: Vector<Item = f32>>(self) -> f64 {
        const CHAINS: usize = 12;
        const TRIPS: usize = 100_000;
        rate(2 * V::LANES * CHAINS * TRIPS, || {
            vectorized!(self.isa, f32, {
                // SAFETY: the processor has `V`.
                unsafe {
                    let (mut sums, factor) = black_box(([V::splat(1.0); CHAINS], V::splat(0.0)));
                    for _ in 0..TRIPS {
                        for sum in &mut sums {
                            *sum = sum.plus_product(*sum, factor);
                        }
                    }
                    black_box(sums);
                }
            })
        })
    }
}
