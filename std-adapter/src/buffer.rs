//! What messages can be sent from and received into.

use std::ffi::c_void;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use doorbell_core::{Buffer, Piece};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{SharedBuffer, SharedBytes};

/// Something to send: slices, arrays and vectors of plain data, strings, [`SharedBytes`], [`Part`],
/// [`Gather`] and [`Pack`].
///
/// # Safety
/// The buffer is readable for as long as `self` is borrowed.
pub unsafe trait Source {
    /// Where the bytes are.
    fn source(&self) -> Buffer;
}

/// Something to receive into: slices, arrays and vectors of plain data, [`SharedBytes`], [`Part`],
/// [`Scatter`] and [`Unpack`]. A vector offers its length, not its capacity.
///
/// # Safety
/// The buffer may be filled with any bytes for as long as `self` is borrowed.
pub unsafe trait Target {
    /// Where the bytes go.
    fn target(&mut self) -> Buffer;
}

/// A [`Source`] or [`Target`] that an operation can take with it.
///
/// # Safety
/// Its buffer stays valid when the value is moved or forgotten, until the value is next used or dropped.
#[diagnostic::on_unimplemented(
    message = "a posted operation cannot own `{Self}`",
    note = "its bytes must stay in place after the call: use a `Vec`, a `Box` or a `SharedBuffer`, or a blocking call"
)]
pub unsafe trait Owned: Send + 'static {}

/// Implements both traits for containers that give out their elements as a slice.
macro_rules! contiguous {
    ($([$($generics:tt)*] $container:ty),+) => {$(
        // SAFETY: the slice lives as long as the borrow, and `IntoBytes` rules out padding.
        unsafe impl<T: IntoBytes + Immutable, $($generics)*> Source for $container {
            #[inline(always)]
            fn source(&self) -> Buffer {
                Buffer::contiguous(self.as_ptr().cast_mut().cast(), size_of_val(&self[..]))
            }
        }

        // SAFETY: the slice lives as long as the borrow, and `FromBytes` admits any bytes.
        unsafe impl<T: FromBytes + IntoBytes, $($generics)*> Target for $container {
            #[inline(always)]
            fn target(&mut self) -> Buffer {
                Buffer::contiguous(self.as_mut_ptr().cast(), size_of_val(&self[..]))
            }
        }
    )+};
}

contiguous!([] [T], [] Vec<T>, [const N: usize] [T; N]);

/// Implements a trait for pointers, by way of what they point to.
macro_rules! through {
    ($trait:ident::$method:ident($this:ty): $([$($generics:tt)*] $pointer:ty),+) => {$(
        // SAFETY: the pointee is borrowed for as long as the pointer is.
        unsafe impl<$($generics)*> $trait for $pointer {
            #[inline(always)]
            fn $method(self: $this) -> Buffer {
                (**self).$method()
            }
        }
    )+};
}

through!(Source::source(&Self): [T: Source + ?Sized] &T, [T: Source + ?Sized] Box<T>);
through!(Source::source(&Self): [T: Source + ?Sized] Arc<T>, [] String, [] SharedBuffer);
through!(Target::target(&mut Self): [T: Target + ?Sized] &mut T, [T: Target + ?Sized] Box<T>);
through!(Target::target(&mut Self): [] SharedBuffer);

// SAFETY: as for slices.
unsafe impl Source for str {
    fn source(&self) -> Buffer {
        self.as_bytes().source()
    }
}

// SAFETY: the bytes live as long as the borrow.
unsafe impl Source for SharedBytes {
    #[inline(always)]
    fn source(&self) -> Buffer {
        Buffer::contiguous(self.as_ptr(), self.len())
    }
}

// SAFETY: the bytes live as long as the borrow, and are in cells.
unsafe impl Target for SharedBytes {
    #[inline(always)]
    fn target(&mut self) -> Buffer {
        self.source()
    }
}

// SAFETY: the elements are on the heap.
unsafe impl<T: Send + 'static> Owned for Vec<T> {}
// SAFETY: the value is on the heap, and nothing else can reach it.
unsafe impl<T: Send + ?Sized + 'static> Owned for Box<T> {}
// SAFETY: the value is on the heap, and this reference keeps it shared.
unsafe impl<T: Send + Sync + ?Sized + 'static> Owned for Arc<T> {}
// SAFETY: the value is borrowed for ever.
unsafe impl<T: Sync + ?Sized> Owned for &'static T {}
// SAFETY: the value is borrowed for ever.
unsafe impl<T: Send + ?Sized> Owned for &'static mut T {}
// SAFETY: the text is on the heap.
unsafe impl Owned for String {}
// SAFETY: the bytes are in a mapping that the buffer keeps.
unsafe impl Owned for SharedBuffer {}

fn piece_of(buffer: Buffer) -> Piece {
    buffer.as_piece().expect("the buffer must be contiguous")
}

/// A range of bytes in an owned buffer, for posting less than all of it.
#[derive(Debug)]
pub struct Part<B> {
    /// The whole.
    pub buffer: B,
    range: (Bound<usize>, Bound<usize>),
}

impl<B> Part<B> {
    /// The `bytes` of `buffer`. Using it panics if they are out of range, or if the buffer is not contiguous.
    pub fn new(buffer: B, bytes: impl RangeBounds<usize>) -> Self {
        Self { buffer, range: (bytes.start_bound().cloned(), bytes.end_bound().cloned()) }
    }

    #[inline]
    fn cut(&self, whole: Buffer) -> Buffer {
        let whole = piece_of(whole);
        // SAFETY: the buffer has vouched for these bytes, and cells make no claim about their contents.
        let whole = unsafe { &*SharedBytes::at(whole.start, whole.len) };
        whole[self.range].source()
    }
}

// SAFETY: it is a checked part of the inner buffer.
unsafe impl<B: Source> Source for Part<B> {
    #[inline]
    fn source(&self) -> Buffer {
        self.cut(self.buffer.source())
    }
}

// SAFETY: it is a checked part of the inner buffer.
unsafe impl<B: Target> Target for Part<B> {
    #[inline]
    fn target(&mut self) -> Buffer {
        let whole = self.buffer.target();
        self.cut(whole)
    }
}

// SAFETY: the inner buffer's promise.
unsafe impl<B: Owned> Owned for Part<B> {}

/// Several contiguous buffers, with the list of their addresses on the heap.
#[derive(Debug)]
struct Pieces<B> {
    buffers: Vec<B>,
    list: Vec<Piece>,
}

// SAFETY: the addresses are of the buffers that travel with them.
unsafe impl<B: Send> Send for Pieces<B> {}

impl<B> Pieces<B> {
    fn new(buffers: impl IntoIterator<Item = B>, locate: impl Fn(&mut B) -> Buffer) -> Self {
        let mut buffers: Vec<B> = buffers.into_iter().collect();
        Self { list: buffers.iter_mut().map(locate).map(piece_of).collect(), buffers }
    }

    fn buffer(&self) -> Buffer {
        Buffer::scattered(&self.list).expect("the total length must fit a usize")
    }
}

/// Several contiguous buffers, sent as one message.
///
/// ```
/// # use doorbell::{Endpoint, Gather, Scatter};
/// # let mut endpoint = Endpoint::new()?;
/// # let peer = endpoint.add_peer(&endpoint.address())?;
/// endpoint.send(peer, 1, &Gather::new(["door", "bell"]))?;
/// let (mut head, mut rest) = ([0u8; 2], [0u8; 6]);
/// endpoint.recv(1, &mut Scatter::new([&mut head[..], &mut rest[..]]))?;
/// assert_eq!((&head, &rest), (b"do", b"orbell"));
/// # Ok::<(), doorbell::Error>(())
/// ```
#[derive(Debug)]
pub struct Gather<B>(Pieces<B>);

impl<B: Source> Gather<B> {
    /// # Panics
    /// If a buffer is not contiguous.
    pub fn new(buffers: impl IntoIterator<Item = B>) -> Self {
        Self(Pieces::new(buffers, |buffer| B::source(buffer)))
    }

    /// The buffers again.
    pub fn into_inner(self) -> Vec<B> {
        self.0.buffers
    }
}

/// Several contiguous buffers, filled from one message. See [`Gather`].
#[derive(Debug)]
pub struct Scatter<B>(Pieces<B>);

impl<B: Target> Scatter<B> {
    /// # Panics
    /// If a buffer is not contiguous.
    pub fn new(buffers: impl IntoIterator<Item = B>) -> Self {
        Self(Pieces::new(buffers, B::target))
    }

    /// The buffers again.
    pub fn into_inner(self) -> Vec<B> {
        self.0.buffers
    }
}

// SAFETY: the buffers have been neither moved nor used since they gave their addresses.
unsafe impl<B> Source for Gather<B> {
    fn source(&self) -> Buffer {
        self.0.buffer()
    }
}

// SAFETY: as for `Gather`.
unsafe impl<B> Target for Scatter<B> {
    fn target(&mut self) -> Buffer {
        self.0.buffer()
    }
}

// SAFETY: the buffers and the list are on the heap.
unsafe impl<B: Send + 'static> Owned for Gather<B> {}
// SAFETY: as for `Gather`.
unsafe impl<B: Send + 'static> Owned for Scatter<B> {}

/// Callbacks get a private copy of each fragment, in steps of this size: the fragment itself is shared.
const STEP: usize = 4096;

fn steps(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(STEP).map(move |start| start..len.min(start + STEP))
}

/// A message of `len` bytes that a function produces a piece at a time, so that it is never whole in
/// memory. The function fills its slice with the bytes from the given offset on. Box it to post it.
///
/// A panic in the function aborts the process.
#[derive(Debug)]
pub struct Pack<F> {
    /// The length of the message.
    pub len: usize,
    /// The function.
    pub fill: F,
}

// SAFETY: the context is the function, which is borrowed with `self`.
unsafe impl<F: Fn(usize, &mut [u8]) + Sync> Source for Pack<F> {
    fn source(&self) -> Buffer {
        unsafe extern "C" fn pack<F: Fn(usize, &mut [u8])>(
            fill: *mut c_void,
            offset: usize,
            to: *mut u8,
            len: usize,
        ) {
            // SAFETY: the context is an `F`, and the engine lends the fragment.
            let (fill, fragment) = unsafe { (&*fill.cast::<F>(), &*SharedBytes::at(to, len)) };
            let mut copy = [0; STEP];
            for step in steps(len) {
                fill(offset + step.start, &mut copy[..step.len()]);
                fragment.write(step.start, &copy[..step.len()]);
            }
        }
        Buffer::packed(pack::<F>, (&raw const self.fill).cast_mut().cast(), self.len)
    }
}

/// Room for `len` bytes that a function consumes a piece at a time, each with its offset, in any order.
/// Box it to post it.
///
/// A panic in the function aborts the process.
#[derive(Debug)]
pub struct Unpack<F> {
    /// The most bytes that it takes.
    pub len: usize,
    /// The function.
    pub take: F,
}

// SAFETY: the context is the function, which is borrowed exclusively with `self`.
unsafe impl<F: FnMut(usize, &[u8])> Target for Unpack<F> {
    fn target(&mut self) -> Buffer {
        unsafe extern "C" fn unpack<F: FnMut(usize, &[u8])>(
            take: *mut c_void,
            offset: usize,
            from: *mut u8,
            len: usize,
        ) {
            // SAFETY: the context is an `F`, and the engine lends the fragment.
            let (take, fragment) = unsafe { (&mut *take.cast::<F>(), &*SharedBytes::at(from, len)) };
            let mut copy = [0; STEP];
            for step in steps(len) {
                fragment.read(step.start, &mut copy[..step.len()]);
                take(offset + step.start, &copy[..step.len()]);
            }
        }
        Buffer::packed(unpack::<F>, (&raw mut self.take).cast(), self.len)
    }
}
