//! A box whose contents a forked child cannot reach.

use std::io;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use crate::Mapping;

/// Why a [`ForkLocal`] gives no access.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unavailable {
    /// This process has inherited it.
    Forked,
    /// [`ForkLocal::poison`] was called.
    Poisoned,
}

/// The kernel writes zero here in a child.
const USABLE: u32 = 1;
const POISONED: u32 = 2;

#[repr(C)]
struct Cell<T> {
    state: u32,
    value: T,
    mapping: Mapping,
}

/// Owns a value in pages that `fork` wipes, so that telling parent from child takes one compare.
///
/// A child neither sees the value nor drops it.
pub struct ForkLocal<T>(NonNull<Cell<T>>, PhantomData<T>);

// SAFETY: it owns the value, as a `Box` would.
unsafe impl<T: Send> Send for ForkLocal<T> {}

impl<T> ForkLocal<T> {
    /// Moves `value` in.
    ///
    /// # Errors
    /// If the kernel refuses the memory.
    pub fn new(value: T) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= 4096) };
        let mapping = Mapping::private(size_of::<Cell<T>>())?;
        let cell = mapping.start().cast();
        // SAFETY: the mapping is large enough, and aligned to a page.
        unsafe { cell.write(Cell { state: USABLE, value, mapping }) };
        Ok(Self(cell, PhantomData))
    }

    #[inline(always)]
    fn check(&self) -> Result<(), Unavailable> {
        // SAFETY: the cell is mapped while `self` lives, and its state is valid even when wiped.
        match unsafe { (*self.0.as_ptr()).state } {
            USABLE => Ok(()),
            POISONED => Err(Unavailable::Poisoned),
            _ => Err(Unavailable::Forked),
        }
    }

    /// The value.
    ///
    /// # Errors
    /// In a forked child, or once poisoned.
    #[inline(always)]
    pub fn get(&self) -> Result<&T, Unavailable> {
        // SAFETY: a usable cell holds its value, which is borrowed as `self` is.
        self.check().map(|()| unsafe { &(*self.0.as_ptr()).value })
    }

    /// The value, to change it.
    ///
    /// # Errors
    /// As for [`Self::get`].
    #[inline(always)]
    pub fn get_mut(&mut self) -> Result<&mut T, Unavailable> {
        // SAFETY: as in `get`.
        self.check().map(|()| unsafe { &mut (*self.0.as_ptr()).value })
    }

    /// Denies all further access. The value is still dropped.
    pub fn poison(&mut self) {
        if self.check().is_ok() {
            // SAFETY: the cell is mapped, and borrowed exclusively.
            unsafe { (*self.0.as_ptr()).state = POISONED };
        }
    }

    /// Gives up ownership for a pointer.
    pub fn into_raw(self) -> NonNull<()> {
        ManuallyDrop::new(self).0.cast()
    }

    /// Takes ownership back.
    ///
    /// # Safety
    /// `raw` came from [`Self::into_raw`] for this `T`, and no other owner is in use.
    #[inline(always)]
    pub unsafe fn from_raw(raw: NonNull<()>) -> Self {
        Self(raw.cast(), PhantomData)
    }
}

impl<T> Drop for ForkLocal<T> {
    fn drop(&mut self) {
        if self.check() != Err(Unavailable::Forked) {
            // SAFETY: the cell is intact, and is not used again. The mapping goes last, from this copy.
            drop(unsafe { self.0.read() });
        }
    }
}
