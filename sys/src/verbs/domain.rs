//! Protection domains, and the regions and address handles in them.

use std::io;
use std::sync::Arc;

use super::abi::*;
use super::{Context, Handle};

/// A protection domain: its queue pairs can reach its regions, and no others.
#[derive(Debug)]
pub struct Pd {
    pub(super) raw: Handle<RawPd>,
    pub(super) context: Arc<Context>,
}

impl Pd {
    /// An empty domain.
    ///
    /// # Errors
    /// If the device refuses.
    pub fn new(context: &Arc<Context>) -> io::Result<Arc<Self>> {
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (context.verbs.ibv_alloc_pd)(context.raw.get()) })?;
        Ok(Arc::new(Self { raw, context: context.clone() }))
    }

    /// Its device.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }
}

impl Drop for Pd {
    fn drop(&mut self) {
        // SAFETY: each child held a reference, so none is left.
        unsafe { (self.context.verbs.ibv_dealloc_pd)(self.raw.get()) };
    }
}

/// Memory that is pinned, and that the device knows by its keys.
#[derive(Debug)]
pub struct Mr {
    raw: Handle<RawMr>,
    pd: Arc<Pd>,
}

impl Mr {
    /// Registers `len` bytes with the `IBV_ACCESS_` rights in `access`. Peers use our addresses for them.
    ///
    /// # Safety
    /// Until the region is dropped, the bytes must be fit to be read or written at any time, as far as the
    /// remote rights in `access` allow.
    ///
    /// # Errors
    /// `ENOMEM` beyond the [limit on locked memory](super::locked_memory_limit), and `EFAULT` if the pages
    /// are not mapped with such rights.
    pub unsafe fn new(pd: &Arc<Pd>, start: *mut u8, len: usize, access: u32) -> io::Result<Self> {
        // SAFETY: the domain is alive, and the caller answers for the bytes.
        let raw =
            Handle::new(unsafe { (pd.context.verbs.ibv_reg_mr)(pd.raw.get(), start.cast(), len, access) })?;
        Ok(Self { raw, pd: pd.clone() })
    }

    /// The key for our own work requests.
    #[inline]
    pub fn lkey(&self) -> u32 {
        // SAFETY: the region is alive, and its keys do not change.
        unsafe { (*self.raw.get()).lkey }
    }

    /// The key for a peer's work requests.
    #[inline]
    pub fn rkey(&self) -> u32 {
        // SAFETY: the region is alive, and its keys do not change.
        unsafe { (*self.raw.get()).rkey }
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        // SAFETY: the region is ours. A request that still names it fails with a protection error.
        unsafe { (self.pd.context.verbs.ibv_dereg_mr)(self.raw.get()) };
    }
}

/// The way to a port, for datagrams.
#[derive(Debug)]
pub struct Ah {
    raw: Handle<RawAh>,
    pd: Arc<Pd>,
}

impl Ah {
    /// The way that `attributes` describe. On Ethernet this may wait for the neighbour to answer.
    ///
    /// # Errors
    /// If they do not suit the port, or there is no route.
    pub fn new(pd: &Arc<Pd>, attributes: &AhAttr) -> io::Result<Self> {
        // The C signature leaves the provider free to write.
        let mut attributes = *attributes;
        // SAFETY: the domain is alive, and the call keeps no pointer.
        let raw =
            Handle::new(unsafe { (pd.context.verbs.ibv_create_ah)(pd.raw.get(), &raw mut attributes) })?;
        Ok(Self { raw, pd: pd.clone() })
    }

    /// The way back to the sender of a datagram, from its completion and the start of its buffer.
    ///
    /// # Errors
    /// If the header names no address of `port`, or there is no route.
    pub fn for_reply(pd: &Arc<Pd>, completion: &Wc, grh: &[u8; GRH_SIZE], port: u8) -> io::Result<Self> {
        #[repr(C, align(8))]
        struct Aligned([u8; GRH_SIZE]);
        let (create, grh) = (pd.context.verbs.ibv_create_ah_from_wc, Aligned(*grh));
        // SAFETY: the domain is alive, and the call only reads the completion and the header.
        let raw = Handle::new(unsafe { create(pd.raw.get(), completion, (&raw const grh).cast(), port) })?;
        Ok(Self { raw, pd: pd.clone() })
    }

    /// Addresses a datagram to a queue pair at the end of this way. The handle must outlive the request.
    #[inline]
    pub fn address(&self, request: &mut SendWr, qp_num: u32, qkey: u32) {
        request.remote_addr = self.raw.get().expose_provenance() as u64;
        request.rkey = qp_num;
        request.remote_qkey = qkey;
    }
}

impl Drop for Ah {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and whoever posted with it promised to keep it until the completion.
        unsafe { (self.pd.context.verbs.ibv_destroy_ah)(self.raw.get()) };
    }
}
