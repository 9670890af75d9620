//! The choices that recipes have: which fast paths they may take, and where their thresholds lie.

/// A faster way to compute some ops. Each op also has a plain way, against which this one is proved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// Loads and stores of 16 bytes in our own kernels.
    Vectors,
    /// Products with a bias or an activation, through cuBLASLt.
    Epilogues,
    /// Attention on tensor cores.
    Attention,
    /// Convolutions through cuDNN.
    Convolutions,
}

impl Path {
    /// Each of them.
    pub const ALL: [Self; 4] = [Self::Vectors, Self::Epilogues, Self::Attention, Self::Convolutions];

    /// What messages call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Vectors => "16-byte accesses",
            Self::Epilogues => "cuBLASLt's epilogues",
            Self::Attention => "attention on tensor cores",
            Self::Convolutions => "cuDNN's convolutions",
        }
    }
}

/// A set of fast paths, as a bit for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paths(pub u8);

impl Paths {
    /// Only the plain kernels.
    pub const NONE: Self = Self(0);
    /// All fast paths.
    pub const ALL: Self = Self((1 << Path::ALL.len()) - 1);

    /// Whether it has this one.
    pub fn has(self, path: Path) -> bool {
        self.0 & 1 << path as u8 != 0
    }

    /// These and one more.
    pub fn with(self, path: Path) -> Self {
        Self(self.0 | 1 << path as u8)
    }

    /// These but one.
    pub fn without(self, path: Path) -> Self {
        Self(self.0 & !(1 << path as u8))
    }

    /// Its members.
    pub fn iter(self) -> impl Iterator<Item = Path> {
        Path::ALL.into_iter().filter(move |&path| self.has(path))
    }
}

/// The sizes at which recipes change their ways.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A convolution makes patches for as many images at a time as fit in so many bytes, or for one.
    pub patch_bytes: usize,
    /// The loss head makes so many bytes of logits at a time.
    pub logit_bytes: usize,
    /// With an operand of so many elements, indices have 64 bits.
    pub wide_indices: usize,
    /// With fewer elements a kernel takes no longer than its launch, so the plain one does, which serves all shapes.
    pub packed_elements: usize,
    /// From so many multiplications on, a product of odd sizes is worth copies that are aligned for tensor cores.
    pub aligned_product: usize,
}

impl Limits {
    /// Those for real work.
    pub const REAL: Self = Self {
        patch_bytes: 256 << 20,
        logit_bytes: 512 << 20,
        wide_indices: 1 << 30,
        packed_elements: 1 << 13,
        aligned_product: 1 << 30,
    };

    /// Those with which small tensors go the ways of large ones.
    pub const LOWERED: Self =
        Self { patch_bytes: 1 << 12, logit_bytes: 1 << 12, wide_indices: 0, packed_elements: 0, aligned_product: 0 };
}

/// What a recipe is written for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Target {
    pub paths: Paths,
    pub limits: Limits,
}
