//! One launch of a kernel of ours. Its arguments are named here, and become the fields of `Arguments` in its source.

use std::fmt::Write;

use polyreme_core::DType;

use super::{At, Tensor, stored};

/// The threads of a block, unless a kernel needs another number.
pub const THREADS: usize = 256;

/// Eight bytes of a kernel's parameter.
#[derive(Clone, Copy)]
pub enum Word {
    Address(At),
    Number(u64),
}

/// How many neighbouring elements a thread takes at once, and how it reaches them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Lanes {
    pub count: usize,
    /// Whether they are aligned, and so take one access.
    pub are_packed: bool,
    /// Whether the last pack may lack some.
    pub are_ragged: bool,
}

impl Lanes {
    pub const ONE: Self = Self { count: 1, are_packed: false, are_ragged: false };

    /// As many as make 16 bytes, up to eight.
    pub fn packed(dtype: DType) -> Self {
        Self { count: 16 / dtype.size().max(2), are_packed: true, are_ragged: false }
    }
}

pub struct Call {
    /// That of the function in the file.
    pub name: &'static str,
    file: &'static str,
    /// What comes before the file.
    definitions: String,
    fields: String,
    lanes: Lanes,
    /// The type `A`, unless it is the one that the op's first input is computed in.
    pub(super) computed: Option<DType>,
    pub(super) has_wide_indices: bool,
    pub words: Vec<Word>,
    pub grid: [usize; 2],
    pub block: [usize; 3],
    /// Bytes of dynamic shared memory.
    pub shared: usize,
    /// The bytes that it reads and writes, each counted once.
    pub traffic: usize,
}

impl Call {
    pub fn new(name: &'static str, file: &'static str) -> Self {
        Self {
            name,
            file,
            definitions: String::new(),
            fields: String::new(),
            lanes: Lanes::ONE,
            computed: None,
            has_wide_indices: false,
            words: Vec::new(),
            grid: [1, 1],
            block: [THREADS, 1, 1],
            shared: 0,
            traffic: 0,
        }
    }

    fn field(mut self, ty: &str, name: &str, words: impl IntoIterator<Item = Word>) -> Self {
        let _ = writeln!(self.fields, "    alignas(8) {ty} {name};");
        self.words.extend(words);
        self
    }

    fn tensor(mut self, qualifier: &str, name: &str, tensor: Tensor) -> Self {
        self.traffic += tensor.bytes();
        self.field(&format!("{qualifier}{}*", stored(tensor.dtype)), name, [Word::Address(tensor.at)])
    }

    pub fn reads(self, name: &str, tensor: Tensor) -> Self {
        self.tensor("const ", name, tensor)
    }

    pub fn writes(self, name: &str, tensor: Tensor) -> Self {
        self.tensor("", name, tensor)
    }

    /// The kernel asks `Arguments::has_<name>`.
    pub fn may_read(self, name: &str, tensor: Option<Tensor>) -> Self {
        self.optional(name, tensor, Self::reads)
    }

    /// Likewise.
    pub fn may_write(self, name: &str, tensor: Option<Tensor>) -> Self {
        self.optional(name, tensor, Self::writes)
    }

    fn optional(mut self, name: &str, tensor: Option<Tensor>, add: fn(Self, &str, Tensor) -> Self) -> Self {
        let _ = writeln!(self.fields, "    static constexpr bool has_{name} = {};", tensor.is_some());
        match tensor {
            Some(tensor) => add(self, name, tensor),
            None => self,
        }
    }

    /// Gives it `faults`, where it notes a position that is out of range under this number.
    pub fn faults(self, number: u64) -> Self {
        self.field("Faults", "faults", [Word::Address(At::FAULT), Word::Number(number)])
    }

    /// An `I`.
    pub fn count(self, name: &str, count: usize) -> Self {
        self.field("I", name, [Word::Number(count as u64)])
    }

    pub fn integer(self, name: &str, integer: i64) -> Self {
        self.field("i64", name, [Word::Number(integer as u64)])
    }

    pub fn integers(self, name: &str, integers: &[i64]) -> Self {
        let words = integers.iter().map(|&integer| Word::Number(integer as u64));
        self.field("i64", &format!("{name}[{}]", integers.len()), words)
    }

    pub fn real(self, name: &str, real: f64) -> Self {
        self.field("f64", name, [Word::Number(real.to_bits())])
    }

    /// An `i32`, for a kernel that has no registers to spare.
    pub fn int(self, name: &str, count: usize) -> Self {
        self.field("i32", name, [Word::Number(count as u64)])
    }

    /// An `f32`, likewise.
    pub fn float(self, name: &str, real: f64) -> Self {
        self.field("f32", name, [Word::Number((real as f32).to_bits().into())])
    }

    pub fn flag(self, name: &str, flag: bool) -> Self {
        self.field("bool", name, [Word::Number(flag.into())])
    }

    pub fn divisor(self, name: &str, size: usize) -> Self {
        self.field("Divisor", name, divisor(size))
    }

    pub fn divisors(self, name: &str, sizes: &[usize]) -> Self {
        self.field("Divisor", &format!("{name}[{}]", sizes.len()), sizes.iter().flat_map(|&size| divisor(size)))
    }

    /// A number that is compiled in. Each value of it costs a compilation.
    pub fn constant(mut self, name: &str, value: usize) -> Self {
        let _ = writeln!(self.definitions, "constexpr int {name} = {value};");
        self
    }

    /// A macro.
    pub fn define(mut self, name: &str, text: &str) -> Self {
        let _ = writeln!(self.definitions, "#define {name} {text}");
        self
    }

    pub fn lanes(self, lanes: Lanes) -> Self {
        Self { lanes, ..self }
    }

    pub fn computes_in(self, dtype: DType) -> Self {
        Self { computed: Some(dtype), ..self }
    }

    pub fn grid(self, grid: [usize; 2], block: [usize; 3]) -> Self {
        Self { grid, block, ..self }
    }

    /// A grid for a kernel that strides over `count` items. Beyond what fills any GPU, threads take several each.
    pub fn each(self, count: usize) -> Self {
        self.grid([count.div_ceil(THREADS).min(4096), 1], [THREADS, 1, 1])
    }

    pub fn shared(self, shared: usize) -> Self {
        Self { shared, ..self }
    }

    /// What profilers and sanitizers call the kernel.
    pub fn entry(&self) -> String {
        format!("polyreme_{}", self.name)
    }

    /// It depends on types and constants, but not on the arguments' values.
    pub fn source(&self) -> String {
        let Self { name, file, definitions, fields, lanes, .. } = self;
        let Lanes { count, are_packed, are_ragged } = lanes;
        let computed = super::computed(self.computed.expect("the recipe has set it"));
        let [index, offset] = if self.has_wide_indices { ["u64", "i64"] } else { ["unsigned", "int"] };
        let most_threads = if self.block.iter().product::<usize>() <= THREADS { THREADS } else { 1024 };
        let entry = self.entry();
        let prelude = include_str!("../kernels/prelude.cu");
        let formulas = include_str!("../kernels/formulas.cu");
        format!(
            "#define COMPUTED {computed}\n#define INDEX {index}\n#define SIGNED_INDEX {offset}\n\
             constexpr int LANES = {count};\nconstexpr bool PACKED = {are_packed};\nconstexpr bool RAGGED = {are_ragged};\n\
             {prelude}\n{formulas}\n{definitions}\n{file}\nstruct Arguments {{\n{fields}}};\n\n\
             ENTRY({entry}, {name}, {most_threads})\n"
        )
    }
}

/// The size, and the factor and shift with which an index below 2^31 is divided by it (Granlund and Montgomery).
fn divisor(size: usize) -> [Word; 2] {
    let size = size.max(1) as u64;
    let shift = size.next_power_of_two().trailing_zeros();
    let factor = ((u128::from(size.next_power_of_two() - size) << 32) / u128::from(size)) as u64 + 1;
    [Word::Number(size), Word::Number(factor | u64::from(shift) << 32)]
}
