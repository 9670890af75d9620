//! Dense row-major arrays in host memory: what is fed, fetched and kept in a scope.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use smallvec::SmallVec;

use crate::ir::Type;
use crate::{DType, Element, Memory, Result, ensure, with_element};

/// A dense row-major array. Clones are cheap: they share memory until one of them is written.
#[derive(Clone)]
pub struct Array {
    dtype: DType,
    shape: SmallVec<[usize; 6]>,
    storage: Storage,
}

#[derive(Clone)]
enum Storage {
    /// May be longer than the elements need, so that a short batch can reuse a full one's memory.
    Own(Arc<Memory>),
    /// Never written, and aligned only as its elements are.
    Borrowed(Bytes),
}

impl Storage {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(memory) => memory,
            Self::Borrowed(bytes) => bytes,
        }
    }

    /// Copies the bytes first, if anything else can see them.
    fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        let is_unshared = matches!(self, Self::Own(memory) if Arc::strong_count(memory) == 1);
        if !is_unshared {
            let mut copy = Memory::zeroed(self.bytes().len())?;
            copy.copy_from_slice(self.bytes());
            *self = Self::Own(Arc::new(copy));
        }
        let Self::Own(memory) = self else { unreachable!("copied above") };
        Ok(Arc::get_mut(memory).expect("copied above"))
    }
}

/// Shows an owner's elements as bytes.
struct Lender<O, T> {
    owner: O,
    element: PhantomData<fn() -> T>,
}

impl<O: AsRef<[T]>, T: Element> AsRef<[u8]> for Lender<O, T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self.owner.as_ref())
    }
}

impl Array {
    /// An array of zeros.
    pub fn zeros(dtype: DType, shape: &[usize]) -> Result<Self> {
        let ty = Type::fixed(dtype, shape);
        ty.check_size()?;
        let memory = Memory::zeroed(ty.bytes())?;
        Ok(Self { dtype, shape: shape.into(), storage: Storage::Own(Arc::new(memory)) })
    }

    /// An array of the given elements, last axis fastest.
    pub fn new<T: Element>(shape: &[usize], elements: &[T]) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    /// The same without a copy, of elements that stay where `owner` has them: in a `Vec`, an `Arc<[T]>`, or another library's
    /// buffer. The owner is dropped with the array's last clone. Its elements never change, for writing to the array copies them.
    ///
    /// ```
    /// # use polyreme_core::{Array, Error};
    /// let pixels: std::sync::Arc<[f32]> = vec![0.5; 6].into();
    /// let array = Array::from_owner(&[2, 3], pixels.clone())?;
    /// assert_eq!(array.as_slice::<f32>()?.as_ptr(), pixels.as_ptr());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_owner<T: Element>(shape: &[usize], owner: impl AsRef<[T]> + Send + 'static) -> Result<Self> {
        let bytes = Bytes::from_owner(Lender { owner, element: PhantomData });
        check_length(T::DTYPE, shape, &bytes)?;
        if bytes.is_empty() {
            return Self::zeros(T::DTYPE, shape);
        }
        Ok(Self { dtype: T::DTYPE, shape: shape.into(), storage: Storage::Borrowed(bytes) })
    }

    /// An array of no axes and one element.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self::new(&[], &[value]).expect("one element fits")
    }

    /// An array of the given numbers, converted to `dtype`.
    pub fn from_f64s(dtype: DType, shape: &[usize], numbers: &[f64]) -> Result<Self> {
        with_element!(dtype, T => Self::new(shape, &numbers.iter().map(|&x| T::from_f64(x)).collect::<Vec<T>>()))
    }

    /// An array of the given bytes in this machine's order. As a `bool`, any byte but zero is true.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<Self> {
        check_length(dtype, shape, bytes)?;
        let mut array = Self::zeros(dtype, shape)?;
        array.write_bytes(|own| own.copy_from_slice(bytes))?;
        Ok(array)
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as bytes in this machine's order.
    pub fn bytes(&self) -> &[u8] {
        &self.storage.bytes()[..self.shape.iter().product::<usize>() * self.dtype.size()]
    }

    /// The elements, if they are of type `T`.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect::<T>()?;
        Ok(bytemuck::checked::cast_slice(self.bytes()))
    }

    /// The elements for writing, if they are of type `T`.
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.expect::<T>()?;
        Ok(bytemuck::checked::cast_slice_mut(self.bytes_mut()?))
    }

    /// Lets `write` change the elements as bytes.
    pub fn write_bytes<R>(&mut self, write: impl FnOnce(&mut [u8]) -> R) -> Result<R> {
        let result = write(self.bytes_mut()?);
        if self.dtype == DType::Bool {
            self.bytes_mut()?.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(result)
    }

    /// The only element, as a number.
    pub fn item(&self) -> Result<f64> {
        ensure!(self.bytes().len() == self.dtype.size(), Invalid, "{} is not a single number", self.ty());
        with_element!(self.dtype, T => Ok(self.as_slice::<T>()?[0].to_f64()))
    }

    /// The elements as numbers.
    pub fn to_f64s(&self) -> Vec<f64> {
        self.iter_f64().collect()
    }

    /// The same, one at a time.
    pub fn iter_f64(&self) -> impl ExactSizeIterator<Item = f64> + Clone {
        let read: fn(&[u8]) -> f64 =
            with_element!(self.dtype, T => |bytes| bytemuck::checked::from_bytes::<T>(bytes).to_f64());
        self.bytes().chunks_exact(self.dtype.size()).map(read)
    }

    /// Its elements in another type. Floats round, and integers truncate and saturate.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype {
            return Ok(self.clone());
        }
        let mut converted = Self::zeros(dtype, &self.shape)?;
        with_element!(self.dtype, S => with_element!(dtype, T => {
            for (to, from) in converted.as_mut_slice::<T>()?.iter_mut().zip(self.as_slice::<S>()?) {
                *to = T::from_f64(from.to_f64());
            }
        }));
        Ok(converted)
    }

    /// The same elements under another shape.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let ty = Type::fixed(self.dtype, shape);
        ty.check_size()?;
        ensure!(ty.bytes() == self.bytes().len(), Invalid, "cannot reshape {} to {ty}", self.ty());
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    /// Its type.
    pub(crate) fn ty(&self) -> Type {
        Type::fixed(self.dtype, &self.shape)
    }

    /// Whether it has this type.
    pub(crate) fn is_of(&self, ty: &Type) -> bool {
        let sizes = self.shape.iter().map(|&size| Some(size));
        self.dtype == ty.dtype && sizes.eq(ty.shape.iter().map(|dim| dim.fixed()))
    }

    pub(crate) fn bytes_mut(&mut self) -> Result<&mut [u8]> {
        let len = self.bytes().len();
        Ok(&mut self.storage.bytes_mut()?[..len])
    }

    /// Changes the first axis, if the memory has room for that.
    pub(crate) fn set_rows(&mut self, rows: usize) -> bool {
        let row = self.shape[1..].iter().product::<usize>() * self.dtype.size();
        let fits = rows.saturating_mul(row) <= self.storage.bytes().len();
        if fits {
            self.shape[0] = rows;
        }
        fits
    }

    fn expect<T: Element>(&self) -> Result<()> {
        ensure!(self.dtype == T::DTYPE, Invalid, "cannot read {} as {}", self.ty(), T::DTYPE);
        Ok(())
    }
}

fn check_length(dtype: DType, shape: &[usize], bytes: &[u8]) -> Result<()> {
    let ty = Type::fixed(dtype, shape);
    ty.check_size()?;
    let given = bytes.len() / dtype.size();
    ensure!(ty.bytes() == bytes.len(), Invalid, "{ty} has {} elements, but {given} were given", ty.elements());
    Ok(())
}

/// Arrays are equal when their types, shapes and bits are: a NaN equals itself, and 0 does not equal -0.
impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes() == other.bytes()
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown = &self.bytes()[..self.bytes().len().min(SHOWN * self.dtype.size())];
        let mut texts: Vec<String> = with_element!(self.dtype, T => {
            bytemuck::checked::cast_slice(shown).iter().map(|x: &T| format!("{x:?}")).collect()
        });
        texts.extend((shown.len() < self.bytes().len()).then(|| "...".to_owned()));
        write!(f, "{} {{{}}}", self.ty(), texts.join(", "))
    }
}
