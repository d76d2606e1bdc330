//! Completion queues, shared receive queues and queue pairs.
//!
//! Each keeps the provider's function beside its handle, so that posting or polling is one indirect call.

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use super::abi::*;
use super::library::Verbs;
use super::{Context, Handle, Pd, check, prepare_descriptor, text};

/// The library's words for a [`Wc::status`].
pub fn status_text(status: u32) -> &'static str {
    // SAFETY: it gives a static string for any number.
    Verbs::get().map_or("unknown", |verbs| unsafe { text((verbs.ibv_wc_status_str)(status)) })
}

#[derive(Debug)]
struct CompletionChannel {
    raw: Handle<RawCompChannel>,
    context: Arc<Context>,
}

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its one queue has been destroyed, or was never made.
        unsafe { (self.context.verbs.ibv_destroy_comp_channel)(self.raw.get()) };
    }
}

/// A completion queue. To sleep on it: [`arm`](Self::arm), [`poll`](Self::poll) once more, wait until it is
/// readable, and [`take_events`](Self::take_events).
#[derive(Debug)]
pub struct Cq {
    raw: Handle<RawCq>,
    poll: PollCq,
    arm: ReqNotifyCq,
    channel: CompletionChannel,
}

impl Cq {
    /// A queue with room for at least `entries` completions. One too many ruins it.
    ///
    /// # Errors
    /// If the device has no such queue, or `ENOMEM` beyond the limit on locked memory.
    pub fn new(context: &Arc<Context>, entries: u32) -> io::Result<Arc<Self>> {
        let (poll, arm) = context.operation(|ops| ops.poll_cq.zip(ops.req_notify_cq))?;
        let (verbs, entries) = (context.verbs, c_int::try_from(entries).unwrap_or(c_int::MAX));
        // SAFETY: the context is open.
        let raw = Handle::new(unsafe { (verbs.ibv_create_comp_channel)(context.raw.get()) })?;
        let channel = CompletionChannel { raw, context: context.clone() };
        // SAFETY: the channel belongs to this context, and every device has vector zero.
        let made =
            unsafe { (verbs.ibv_create_cq)(context.raw.get(), entries, null_mut(), channel.raw.get(), 0) };
        let queue = Self { raw: Handle::new(made)?, poll, arm, channel };
        prepare_descriptor(queue.as_fd())?;
        Ok(Arc::new(queue))
    }

    /// Moves completions to the start of `completions`, and says how many.
    ///
    /// # Errors
    /// If the queue or the device is broken.
    #[inline(always)]
    pub fn poll(&self, completions: &mut [Wc]) -> io::Result<usize> {
        let room = completions.len().min(c_int::MAX as usize) as c_int;
        // SAFETY: the queue is alive, and the provider writes at most `room` entries.
        let count = unsafe { (self.poll)(self.raw.get(), room, completions.as_mut_ptr()) };
        if count < 0 {
            std::hint::cold_path();
            // Providers return codes of their own here, which are not error numbers.
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        // SAFETY: the provider returns how many it wrote. Saying so saves the caller a bounds check.
        unsafe { std::hint::assert_unchecked(count as usize <= completions.len()) };
        Ok(count as usize)
    }

    /// Makes the next completion, but none that is already there, turn the queue readable.
    ///
    /// # Errors
    /// If the device is broken.
    pub fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is alive.
        check(unsafe { (self.arm)(self.raw.get(), 0) })
    }

    /// Reads and acknowledges what made the queue readable, and says whether there was anything.
    pub fn take_events(&self) -> bool {
        let (verbs, mut queue, mut token, mut any) =
            (self.channel.context.verbs, null_mut(), null_mut(), false);
        // SAFETY: the channel is alive, and the call writes only `queue` and `token`.
        while unsafe { (verbs.ibv_get_cq_event)(self.channel.raw.get(), &mut queue, &mut token) } == 0 {
            // SAFETY: the channel serves this queue alone.
            unsafe { (verbs.ibv_ack_cq_events)(self.raw.get(), 1) };
            any = true;
        }
        any
    }
}

impl AsFd for Cq {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw.get()).fd) }
    }
}

impl Drop for Cq {
    fn drop(&mut self) {
        // SAFETY: no queue pair is left, and every event that was read is acknowledged.
        unsafe { (self.channel.context.verbs.ibv_destroy_cq)(self.raw.get()) };
    }
}

/// Receive buffers that several queue pairs draw on.
#[derive(Debug)]
pub struct Srq {
    raw: Handle<RawSrq>,
    post: PostSrqRecv,
    pd: Arc<Pd>,
}

impl Srq {
    /// A queue with room for at least `depth` requests of one buffer each.
    ///
    /// # Errors
    /// If the device has no such queue, or `ENOMEM` beyond the limit on locked memory.
    pub fn new(pd: &Arc<Pd>, depth: u32) -> io::Result<Arc<Self>> {
        let post = pd.context.operation(|ops| ops.post_srq_recv)?;
        let mut attributes = SrqInitAttr { max_wr: depth, max_sge: 1, ..SrqInitAttr::ZERO };
        // SAFETY: the domain is alive, and the call writes only `attributes`.
        let raw = Handle::new(unsafe { (pd.context.verbs.ibv_create_srq)(pd.raw.get(), &mut attributes) })?;
        Ok(Arc::new(Self { raw, post, pd: pd.clone() }))
    }

    /// Posts a chain of requests.
    ///
    /// # Safety
    /// The chain and its lists must be valid for the call. Each buffer is the device's until its completion
    /// is polled or the queue is gone.
    ///
    /// # Errors
    /// If a request is malformed or finds no room. Those before it are posted.
    #[inline(always)]
    pub unsafe fn post(&self, first: *mut RecvWr) -> io::Result<()> {
        // SAFETY: the queue is alive, and the caller answers for the chain.
        check(unsafe { (self.post)(self.raw.get(), first, MaybeUninit::uninit().as_mut_ptr()) })
    }
}

impl Drop for Srq {
    fn drop(&mut self) {
        // SAFETY: each queue pair held a reference, so none is left.
        unsafe { (self.pd.context.verbs.ibv_destroy_srq)(self.raw.get()) };
    }
}

/// The service of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpKind {
    /// A reliable connection.
    Rc,
    /// Unreliable datagrams.
    Ud,
}

/// The least that a queue pair must hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacities {
    /// Requests in the send queue.
    pub sends: u32,
    /// Requests in its own receive queue, if it shares none.
    pub receives: u32,
    /// Bytes in a request that is posted with `IBV_SEND_INLINE`.
    pub inline: u32,
}

/// A queue pair whose requests have at most one buffer each, and whose sends complete only if they are
/// signalled or fail.
#[derive(Debug)]
pub struct Qp {
    raw: Handle<RawQp>,
    post_send: PostSend,
    post_recv: PostRecv,
    inline_size: u32,
    pd: Arc<Pd>,
    _queues: (Arc<Cq>, Option<Arc<Srq>>),
    /// The library notes a new state without a lock.
    _not_sync: PhantomData<Cell<()>>,
}

impl Qp {
    /// A queue pair in the reset state, with both sides completing on `cq`.
    ///
    /// # Errors
    /// If the parts are of different contexts, if the device cannot give the capacities (there is no other
    /// way to learn its inline limit), or `ENOMEM` beyond the limit on locked memory.
    pub fn new(
        pd: &Arc<Pd>,
        cq: &Arc<Cq>,
        srq: Option<&Arc<Srq>>,
        kind: QpKind,
        capacities: Capacities,
    ) -> io::Result<Self> {
        // A provider would take another's objects for its own.
        let ours = |context| Arc::ptr_eq(&pd.context, context);
        if !ours(&cq.channel.context) || srq.is_some_and(|srq| !ours(&srq.pd.context)) {
            return Err(io::Error::from_raw_os_error(libc::EINVAL));
        }
        let (post_send, post_recv) = pd.context.operation(|ops| ops.post_send.zip(ops.post_recv))?;
        let mut attributes = QpInitAttr {
            send_cq: cq.raw.get(),
            recv_cq: cq.raw.get(),
            srq: srq.map_or(null_mut(), |srq| srq.raw.get()),
            cap: QpCap {
                max_send_wr: capacities.sends,
                max_recv_wr: if srq.is_some() { 0 } else { capacities.receives },
                max_send_sge: 1,
                max_recv_sge: srq.is_none().into(),
                max_inline_data: capacities.inline,
            },
            qp_type: match kind {
                QpKind::Rc => IBV_QPT_RC,
                QpKind::Ud => IBV_QPT_UD,
            },
            ..QpInitAttr::ZERO
        };
        // SAFETY: the parts are alive and of one context, and the call writes only `attributes`.
        let raw = Handle::new(unsafe { (pd.context.verbs.ibv_create_qp)(pd.raw.get(), &mut attributes) })?;
        Ok(Self {
            raw,
            post_send,
            post_recv,
            inline_size: attributes.cap.max_inline_data,
            pd: pd.clone(),
            _queues: (cq.clone(), srq.cloned()),
            _not_sync: PhantomData,
        })
    }

    /// The most bytes that it takes inline, which may be more than was asked for.
    pub fn inline_size(&self) -> u32 {
        self.inline_size
    }

    /// Its number, by which peers, completions and events name it.
    #[inline]
    pub fn number(&self) -> u32 {
        // SAFETY: the queue pair is alive, and its number does not change.
        unsafe { (*self.raw.get()).qp_num }
    }

    /// Sets the attributes that the `IBV_QP_` bits of `mask` name.
    ///
    /// # Errors
    /// `EINVAL` if the mask or a value does not suit the change of state. Others if Ethernet has no route.
    pub fn modify(&self, attributes: &QpAttr, mask: u32) -> io::Result<()> {
        // The C signature leaves the provider free to write.
        let mut attributes = *attributes;
        // SAFETY: the queue pair is alive, and the call keeps no pointer.
        check(unsafe { (self.pd.context.verbs.ibv_modify_qp)(self.raw.get(), &mut attributes, mask) })
    }

    /// Posts a chain of requests to the send queue, and rings the doorbell once.
    ///
    /// # Safety
    /// The chain and its lists must be valid for the call. Address handles, and buffers that are not inline,
    /// are the device's until this or a later request has completed, or the queue pair is gone.
    ///
    /// # Errors
    /// If a request is malformed or finds no room. Those before it are posted.
    #[inline(always)]
    pub unsafe fn post_send(&self, first: *mut SendWr) -> io::Result<()> {
        // SAFETY: the queue pair is alive, and the caller answers for the chain.
        check(unsafe { (self.post_send)(self.raw.get(), first, MaybeUninit::uninit().as_mut_ptr()) })
    }

    /// Posts a chain of requests to its own receive queue.
    ///
    /// # Safety
    /// As for [`Srq::post`], and the queue pair must not share a receive queue.
    ///
    /// # Errors
    /// If a request is malformed or finds no room. Those before it are posted.
    #[inline(always)]
    pub unsafe fn post_recv(&self, first: *mut RecvWr) -> io::Result<()> {
        // SAFETY: the queue pair is alive, and the caller answers for the chain.
        check(unsafe { (self.post_recv)(self.raw.get(), first, MaybeUninit::uninit().as_mut_ptr()) })
    }
}

impl Drop for Qp {
    fn drop(&mut self) {
        // SAFETY: the queue pair is ours, and every event that was read is acknowledged.
        unsafe { (self.pd.context.verbs.ibv_destroy_qp)(self.raw.get()) };
    }
}
