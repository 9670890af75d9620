//! The vector instructions that kernels use, chosen at run time.

use std::fmt;

use super::number::Number;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Level {
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "aarch64")]
    Neon,
    Portable,
}

/// An instruction set that this processor has. No other can be named, which is what makes using it safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isa {
    level: Level,
    pairs: Pairs,
}

/// What multiplies pairs of `bf16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
enum Pairs {
    None,
    Vectors,
    Tiles,
}

/// Whether the code at hand is compiled with fused multiply-adds. It is a constant wherever it is used.
#[derive(Clone, Copy)]
pub(super) struct Fma(pub bool);

impl Isa {
    /// Those of this processor, best first.
    pub fn available() -> Vec<Self> {
        let plain = |level| Self { level, pairs: Pairs::None };
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            if is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512vl")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
            {
                if is_x86_feature_detected!("avx512bf16") {
                    all.extend(super::pairs::has_amx().then_some(Self { level: Level::Avx512, pairs: Pairs::Tiles }));
                    all.push(Self { level: Level::Avx512, pairs: Pairs::Vectors });
                }
                all.push(plain(Level::Avx512));
            }
            all.push(plain(Level::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        all.extend(std::arch::is_aarch64_feature_detected!("neon").then_some(plain(Level::Neon)));
        all.extend([plain(Level::Portable)]);
        all
    }

    /// The best of this processor.
    pub fn best() -> Self {
        Self::available()[0]
    }

    pub(super) fn level(self) -> Level {
        self.level
    }

    /// Whether it has dot products of `bf16`.
    pub fn has_bf16(self) -> bool {
        self.pairs != Pairs::None
    }

    #[cfg(target_arch = "x86_64")]
    pub(super) fn has_amx(self) -> bool {
        self.pairs == Pairs::Tiles
    }

    /// Runs loops over `T`, compiled for this instruction set; `body` must be `#[inline(always)]`.
    /// Only `f32` is worth a copy for each set.
    #[inline(always)]
    pub(super) fn run<T: Number, R>(self, body: impl FnOnce(Fma) -> R) -> R {
        #[cfg(target_arch = "x86_64")]
        if const { matches!(T::DTYPE, polyreme_core::DType::F32) } {
            #[target_feature(enable = "avx2,fma,avx512f,avx512vl,avx512bw,avx512dq")]
            fn avx512<R>(body: impl FnOnce(Fma) -> R) -> R {
                body(Fma(true))
            }
            #[target_feature(enable = "avx2,fma")]
            fn avx2<R>(body: impl FnOnce(Fma) -> R) -> R {
                body(Fma(true))
            }
            match self.level {
                // SAFETY: `available` has found these features.
                Level::Avx512 => return unsafe { avx512(body) },
                // SAFETY: likewise.
                Level::Avx2 => return unsafe { avx2(body) },
                Level::Portable => {}
            }
        }
        #[cfg(target_arch = "aarch64")]
        if self.level == Level::Neon {
            return body(Fma(true));
        }
        body(Fma(false))
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.pairs {
            Pairs::None => write!(f, "{}", format!("{:?}", self.level).to_lowercase()),
            Pairs::Vectors => write!(f, "avx512bf16"),
            Pairs::Tiles => write!(f, "amx"),
        }
    }
}

/// Asks for a cache line ahead of its use. The address need not be valid.
#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has it, and it takes any address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast())
    };
}

/// The same, for the second-level cache.
#[inline(always)]
pub(super) fn prefetch_far<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: likewise.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast())
    };
}

/// Runs a block of loops over `$T`, compiled for `$isa`.
macro_rules! vectorized {
    ($isa:expr, $T:ty, $body:block) => {
        vectorized!($isa, $T, |_| $body)
    };
    ($isa:expr, $T:ty, |$fma:pat_param| $body:block) => {
        $isa.run::<$T, _>(
            #[inline(always)]
            |$fma| $body,
        )
    };
}
pub(super) use vectorized;
