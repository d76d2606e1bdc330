//! Memory that peers may put to, get from and update.

use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use doorbell_core::Piece;
use doorbell_sys::process;

use crate::heap::Purpose;
use crate::pins::Range;
use crate::{Access, Domain, Error, ErrorKind, Failed, Owned, SharedBuffer, SharedBytes, Target};

/// Memory that peers can reach by its [key](Self::key), until it is dropped.
///
/// ```
/// use doorbell::{Access, Atomic, AtomicOp, Endpoint};
///
/// let mut endpoint = Endpoint::new()?;
/// let region = endpoint.domain().region(4096, Access::READ_WRITE)?;
///
/// // A peer that has been told the key; here, the endpoint itself.
/// let owner = endpoint.add_peer(&endpoint.address())?;
/// let remote = endpoint.attach(owner, region.key())?;
/// endpoint.put(&remote, 8, b"doorbell")?;
/// assert_eq!(endpoint.fetch(&remote, 0, Atomic::u64(AtomicOp::Add, 5))?, 0);
/// endpoint.flush(owner)?;
///
/// assert_eq!((region.load::<u64>(0), region[8..16].to_vec()), (5, b"doorbell".to_vec()));
/// # Ok::<(), doorbell::Error>(())
/// ```
pub struct Region<B = SharedBuffer> {
    registration: Registration,
    piece: Piece,
    /// Always initialised. The wrapper keeps the compiler from assuming that nothing else reaches its bytes.
    buffer: MaybeUninit<B>,
}

// SAFETY: the pointer is into the buffer, which goes with it.
unsafe impl<B: Send> Send for Region<B> {}
// SAFETY: a shared reference reaches only the key and `SharedBytes`.
unsafe impl<B> Sync for Region<B> {}

#[derive(Debug)]
pub(crate) struct Registration {
    domain: Domain,
    key: u64,
    /// What devices may keep registered.
    range: Option<Arc<Range>>,
}

impl Registration {
    /// # Safety
    /// The bytes stay valid, and are used only as [`SharedBytes`], until [`Self::end`].
    pub(crate) unsafe fn new(
        domain: &Domain,
        region: doorbell_core::Region,
        is_for_devices: bool,
    ) -> Result<Self, Error> {
        let doorbell_core::Region { key, base, len, access } = region;
        // SAFETY: the caller's promise.
        unsafe { domain.regions()?.register(region) }?;
        let range = is_for_devices.then(|| domain.heap().pins().add(base, len, access, Some(key)));
        Ok(Self { domain: domain.clone(), key, range })
    }

    pub(crate) fn end(&self) {
        if let Ok(regions) = self.domain.regions() {
            self.range.iter().for_each(|range| self.domain.heap().pins().end(range));
            _ = regions.deregister(self.key);
        }
    }
}

impl Domain {
    /// A zeroed region with a random key. Local peers map it, so their accesses need no call by its owner.
    /// It holds a descriptor.
    ///
    /// # Errors
    /// [`ErrorKind::TooManyRegions`], and as for [`Self::alloc`].
    pub fn region(&self, len: usize, access: Access) -> Result<Region, Error> {
        self.region_with_key(random_key()?, len, access)
    }

    /// As [`Self::region`], with a key that peers can know without being told.
    ///
    /// # Errors
    /// Also [`ErrorKind::InUse`].
    pub fn region_with_key(&self, key: u64, len: usize, access: Access) -> Result<Region, Error> {
        let buffer = self.heap().alloc(Purpose::Region { writable: access.contains(Access::WRITE) }, len)?;
        Ok(self.register(Some(key), buffer, access)?)
    }

    /// Makes a region of a contiguous buffer, with this key or a random one. Peers' accesses are carried out
    /// by an RDMA device, or else by the endpoint that they are connected to when it makes progress.
    ///
    /// # Errors
    /// [`ErrorKind::TooManyRegions`], [`ErrorKind::InUse`] and [`ErrorKind::InvalidArgument`].
    pub fn register<B: Owned + Target>(
        &self,
        key: Option<u64>,
        buffer: B,
        access: Access,
    ) -> Result<Region<B>, Failed<B>> {
        let mut buffer = MaybeUninit::new(buffer);
        // SAFETY: it has just been initialised.
        let piece = unsafe { buffer.assume_init_mut() }.target().as_piece();
        let register = || {
            let (piece, key) = (piece.ok_or(ErrorKind::InvalidArgument)?, key.map_or_else(random_key, Ok)?);
            let region = doorbell_core::Region { key, base: piece.start, len: piece.len, access };
            // SAFETY: the buffer is `Owned`, and is neither used nor dropped before the registration ends.
            Ok((piece, unsafe { Registration::new(self, region, true) }?))
        };
        match register() {
            Ok((piece, registration)) => Ok(Region { registration, piece, buffer }),
            // SAFETY: as above.
            Err(error) => Err(Failed { error, buffer: unsafe { buffer.assume_init() } }),
        }
    }
}

fn random_key() -> Result<u64, Error> {
    process::random().map(u64::from_ne_bytes).map_err(|cause| Error::system("choose a key", &cause))
}

impl<B> Region<B> {
    /// The number by which peers name it.
    pub fn key(&self) -> u64 {
        self.registration.key
    }

    /// Ends the registration, and returns the buffer. Peers that have mapped a region from
    /// [`Domain::region`] can reach it until its buffer is dropped.
    pub fn into_inner(self) -> B {
        let this = ManuallyDrop::new(self);
        this.registration.end();
        // SAFETY: each field is read once, and `this` is not dropped.
        unsafe {
            drop(std::ptr::read(&raw const this.registration));
            this.buffer.assume_init_read()
        }
    }
}

impl<B> Deref for Region<B> {
    type Target = SharedBytes;

    #[inline]
    fn deref(&self) -> &SharedBytes {
        // SAFETY: the buffer has lent these bytes until it is next used.
        unsafe { &*SharedBytes::at(self.piece.start, self.piece.len) }
    }
}

impl<B> DerefMut for Region<B> {
    fn deref_mut(&mut self) -> &mut SharedBytes {
        // SAFETY: as in `deref`.
        unsafe { &mut *SharedBytes::at(self.piece.start, self.piece.len) }
    }
}

impl<B> Drop for Region<B> {
    fn drop(&mut self) {
        self.registration.end();
        // SAFETY: it is initialised, and no access to it is under way any more.
        unsafe { self.buffer.assume_init_drop() };
    }
}

impl<B> std::fmt::Debug for Region<B> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Region({} bytes)", self.len())
    }
}
