//! The commonest traffic: runs of short tagged messages, in order and paid for.
//!
//! A run does what `arrive` would do with each of its messages, but keeps its state in registers and makes
//! no call. It ends at the first frame that is anything else, and hands that on.

use super::op::{Flags, Op, Phase};
use super::pair::Pair;
use super::parcel::{Keeping, Store};
use super::{Engine, Slot};
use crate::blocks::INLINE;
use crate::copy::{SHORT, copy_short};
use crate::credit::Grant;
use crate::link::{Flow, Frame};
use crate::matching::{Key, Quick};
use crate::table::{Id, Linked};
use crate::wire::Shape;
use crate::{Counter, Counters};

/// How a run ended: at a frame that it did not take, or at the end of the poll.
pub(super) type End<'a> = Result<Frame<'a>, Flow>;

/// What a run took.
struct Taken {
    messages: u32,
    bytes: usize,
}

/// Offers each frame that is a plain message of up to `longest` bytes to `place`, until that declines one or
/// pauses.
#[inline(always)]
fn run<'a>(
    grant: &mut Grant,
    longest: usize,
    frames: &mut impl Iterator<Item = Frame<'a>>,
    mut place: impl FnMut(u64, Frame<'a>) -> Option<Flow>,
) -> (End<'a>, Taken) {
    let (first, gate) = (grant.account.next, grant.gate);
    let (mut next, mut bytes) = (first, 0);
    let end = loop {
        let Some(frame) = frames.next() else { break Err(Flow::Continue) };
        let mut payload = frame;
        let Some((head, tag)) = payload.take_head_and_tag() else { break Ok(frame) };
        let len = payload.len();
        if head != next.head(Shape::MESSAGE.0) || next == gate {
            break Ok(frame);
        }
        if len > INLINE {
            core::hint::cold_path();
            if len > longest || grant.account.blocks() <= grant.low_blocks {
                break Ok(frame);
            }
        }
        let Some(flow) = place(tag, payload) else { break Ok(frame) };
        (next, bytes) = (next.plus(1), bytes + len);
        if len > INLINE {
            core::hint::cold_path();
            grant.account.spend_blocks(1);
        }
        if flow == Flow::Pause {
            break Err(flow);
        }
    };
    grant.account.next = next;
    (end, Taken { messages: next.since(first), bytes })
}

impl Op {
    /// Whether a receive needs nothing but a copy for a message of this length.
    #[inline(always)]
    fn is_plain_for(&self, len: usize) -> bool {
        len <= self.capacity && self.flags == Flags::empty()
    }

    /// # Safety
    /// It is a posted receive that [is plain for](Self::is_plain_for) the payload, which is short.
    #[inline(always)]
    unsafe fn fill(&mut self, key: Key, payload: Frame<'_>) {
        (self.pattern.tag, self.pattern.source) = (key.tag, key.source);
        (self.length, self.phase) = (payload.len() as u64, Phase::Done);
        // SAFETY: the buffer is lent and contiguous, and the length is within it and the frame.
        unsafe { copy_short(payload.start(), self.start, payload.len()) };
    }
}

impl Engine<'_> {
    #[inline(always)]
    pub(super) fn take_run<'a>(
        &mut self,
        slot: Slot,
        frames: &mut impl Iterator<Item = Frame<'a>>,
    ) -> End<'a> {
        let (pair, mut ops) = (&mut self.pairs[slot], self.ops.reborrow());
        let (source, has_fresh) = (pair.live, self.posted.has_fresh());
        let (end, taken) = match self.posted.quickly(&mut ops) {
            Quick::Fresh(mut head) => {
                let result = run(
                    &mut pair.grant,
                    SHORT,
                    frames,
                    #[inline(always)]
                    |tag, payload| {
                        let (op, key) = (&mut ops[head], Key { tag, source });
                        (op.pattern.accepts(key) && op.is_plain_for(payload.len())).then_some(())?;
                        head = op.links().next;
                        // SAFETY: just checked.
                        unsafe { op.fill(key, payload) };
                        Some(if head == Id::NONE { Flow::Pause } else { Flow::Continue })
                    },
                );
                self.posted.skip_fresh(&mut ops, head);
                result
            }
            Quick::Indexed(mut class) if self.last_was_unexpected && !has_fresh && !pair.leaving => {
                return store_run(pair, &mut self.store, self.counters, frames, |key| {
                    class.has_receive_for(&ops, key)
                });
            }
            Quick::Indexed(mut class) => {
                let (end, taken) = run(
                    &mut pair.grant,
                    SHORT,
                    frames,
                    #[inline(always)]
                    |tag, payload| {
                        let key = Key { tag, source };
                        let id = class.take(&ops, key, |op| op.is_plain_for(payload.len()))?;
                        // SAFETY: just checked.
                        unsafe { ops[id].fill(key, payload) };
                        Some(if class.members() == 0 { Flow::Pause } else { Flow::Continue })
                    },
                );
                let members = class.members();
                self.posted.end_run(members);
                (end, taken)
            }
            Quick::Empty if !pair.leaving => {
                return store_run(pair, &mut self.store, self.counters, frames, |_| false);
            }
            _ => return frames.next().ok_or(Flow::Continue),
        };
        self.count(Counter::MessagesReceived, taken.messages.into());
        self.count(Counter::BytesReceived, taken.bytes as u64);
        end
    }
}

/// A run of messages that have no receive, which `is_expected` decides.
#[inline(always)]
fn store_run<'a>(
    pair: &mut Pair,
    store: &mut Store<'_>,
    counters: &Counters,
    frames: &mut impl Iterator<Item = Frame<'a>>,
    mut is_expected: impl FnMut(Key) -> bool,
) -> End<'a> {
    let source = pair.live;
    let (end, taken) = run(
        &mut pair.grant,
        INLINE,
        frames,
        #[inline(always)]
        |tag, payload| {
            let id = if is_expected(Key { tag, source }) { None } else { store.parcels.allocate() }?;
            let mut parcels = store.parcels.reborrow();
            let parcel = &mut parcels[id];
            (parcel.tag, parcel.source, parcel.length, parcel.token) = (tag, source, payload.len() as u64, 0);
            (parcel.shape, parcel.status) = (Shape::MESSAGE, Keeping::Unexpected);
            // SAFETY: the payload is no longer than the body.
            unsafe { copy_short(payload.start(), parcel.body.as_mut_ptr(), payload.len().min(INLINE)) };
            store.unexpected.push(&mut parcels, id);
            Some(Flow::Continue)
        },
    );
    (pair.held, store.used) = (pair.held + taken.messages, store.used + taken.messages);
    counters.add(Counter::Unexpected, taken.messages.into());
    end
}
