//! The frames, all little-endian.
//!
//! A frame starts with a 32-bit head. If its low three bits are not zero, it is a *numbered* frame: the
//! low byte is its [`Shape`], the rest its number, and an [`Envelope`] and a payload follow. Such frames
//! cost credit and take effect in order. Otherwise the head names a *control* frame, which needs no
//! storage at the receiver and waits for nothing.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::error::Outcome;
use crate::link::{Frame, Window};
use crate::sequence::Seq;
use crate::{Atomic, AtomicOp, Width};

/// No header of a data frame is longer.
pub(crate) const MAX_HEADER: usize = 56;

/// What a numbered frame is, and which fields it has.
#[derive(Clone, Copy, PartialEq, Eq, FromZeros)]
pub(crate) struct Shape(pub(crate) u8);

impl Shape {
    /// A message with its payload. If `length` is more than that, [`More`] frames bring the rest.
    pub(crate) const MESSAGE: Self = Self(1);
    /// A message whose sender keeps the payload. This payload is the sender's [`Window`].
    pub(crate) const ANNOUNCE: Self = Self(2);
    /// Bytes for region `tag` at offset `data`.
    pub(crate) const PUT: Self = Self(3);
    /// Asks for `length` bytes of region `tag` at offset `data`.
    pub(crate) const GET: Self = Self(4);
    /// An atomic on region `tag` at offset `data`. See [`encode_atomic`].
    pub(crate) const ATOMIC: Self = Self(5);
    /// Asks for the description of region `tag`.
    pub(crate) const ATTACH: Self = Self(6);
    const KIND: u8 = 7;

    /// The message is for untagged receives.
    pub(crate) const UNTAGGED: u8 = 8;
    /// The envelope has `data`.
    pub(crate) const DATA: u8 = 16;
    /// The envelope has `length` and `token`.
    pub(crate) const LONG: u8 = 32;
    /// The sender of this message waits for [`Finished`].
    pub(crate) const CONFIRM: u8 = 64;
    /// This atomic is the signal of the put before it, and is dropped if that was refused.
    pub(crate) const SIGNAL: u8 = 128;

    #[inline(always)]
    pub(crate) fn kind(self) -> Self {
        Self(self.0 & Self::KIND)
    }

    #[inline(always)]
    pub(crate) fn has(self, flag: u8) -> bool {
        self.0 & flag != 0
    }

    #[inline(always)]
    pub(crate) fn with(self, flag: u8, present: bool) -> Self {
        Self(self.0 | if present { flag } else { 0 })
    }

    pub(crate) fn is_control(self) -> bool {
        self.kind().0 == 0
    }

    pub(crate) fn is_message(self) -> bool {
        matches!(self.kind(), Self::MESSAGE | Self::ANNOUNCE)
    }
}

/// The fields of a numbered frame.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Envelope {
    pub(crate) shape: Shape,
    pub(crate) tag: u64,
    pub(crate) data: u64,
    /// Without [`Shape::LONG`], the payload's length.
    pub(crate) length: u64,
    /// The sender's operation, for replies, or zero.
    pub(crate) token: u64,
}

impl Envelope {
    /// Reads the fields after the head, and leaves the payload in `frame`.
    #[inline(always)]
    pub(crate) fn read(shape: Shape, frame: &mut Frame<'_>) -> Option<Self> {
        let mut field = || frame.take::<U64>().map(U64::get);
        let tag = field()?;
        let data = if shape.has(Shape::DATA) { field()? } else { 0 };
        let (length, token) =
            if shape.has(Shape::LONG) { (field()?, field()?) } else { (frame.len() as u64, 0) };
        Some(Self { shape, tag, data, length, token })
    }

    pub(crate) fn header(&self, number: Seq) -> Header {
        let mut header = Header::new(number.head(self.shape.0)).and(&U64::new(self.tag));
        if self.shape.has(Shape::DATA) {
            header = header.and(&U64::new(self.data));
        }
        if self.shape.has(Shape::LONG) {
            header = header.and(&[self.length, self.token].map(U64::new));
        }
        header
    }
}

/// The `length` field and the payload of a [`Shape::ATOMIC`] frame.
pub(crate) fn encode_atomic(atomic: &Atomic) -> (u64, [U64; 2]) {
    (atomic.op as u64 | (atomic.width as u64) << 8, [atomic.operand, atomic.expected].map(U64::new))
}

pub(crate) fn decode_atomic(code: u64, [operand, expected]: [U64; 2]) -> Option<Atomic> {
    let width = [Width::U64, Width::U32].into_iter().find(|&width| width as u64 == code >> 8)?;
    Some(Atomic {
        op: AtomicOp::from_code(code as u8)?,
        width,
        operand: operand.get(),
        expected: expected.get(),
    })
}

/// A header on its way to a link.
pub(crate) struct Header {
    bytes: [u8; MAX_HEADER],
    len: usize,
}

impl Header {
    fn new(head: u32) -> Self {
        Self { bytes: [0; MAX_HEADER], len: 0 }.and(&U32::new(head))
    }

    #[must_use]
    pub(crate) fn and<T: IntoBytes + Immutable>(mut self, value: &T) -> Self {
        self.bytes[self.len..][..size_of::<T>()].copy_from_slice(value.as_bytes());
        self.len += size_of::<T>();
        self
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

/// A control frame's fields.
pub(crate) trait Control: FromBytes + IntoBytes + Immutable + Sized {
    const HEAD: u32;

    fn header(&self) -> Header {
        const { assert!(size_of::<Self>() + size_of::<u32>() <= MAX_HEADER) };
        Header::new(Self::HEAD).and(self)
    }
}

macro_rules! control_frames {
    ($(
        $(#[$doc:meta])+ $name:ident = $number:literal { $($(#[$note:meta])* $field:ident: $type:ty,)* }
    )+) => {$(
        $(#[$doc])+
        #[derive(FromBytes, IntoBytes, Immutable)]
        #[repr(C)]
        pub(crate) struct $name { $($(#[$note])* pub(crate) $field: $type,)* }

        impl Control for $name {
            const HEAD: u32 = $number << 8;
        }
    )+};
}

control_frames! {
    /// The receiver's grant, and what it has taken in order.
    Credit = 1 {
        /// Counts these frames, so that an overtaken one is ignored.
        serial: U32,
        limit: U32,
        block_limit: U32,
        received: U32,
        /// Counts refused puts and atomics.
        refusals: U32,
        last_refusal: Outcome,
        tight: u8,
        exhausted: u8,
    }
    /// Asks for a [`Credit`] as the frames before number `through` are taken.
    AckRequest = 2 {
        through: U32,
    }
    /// An announced message has matched: send `length` bytes, or help to copy them into `window`.
    Clear = 3 {
        send: U64,
        receive: U64,
        length: U64,
        window: Window,
        ticket: u8,
    }
    /// A fragment for a cleared receive or a get.
    Data = 4 {
        receive: U64,
        offset: U64,
    }
    /// The next fragment of the last message. Only the first of several ordered paths carries it.
    More = 5 {}
    /// The sender has finished with a ticket, and copied this much.
    Copied = 6 {
        receive: U64,
        bytes: U64,
        ticket: u8,
    }
    /// An operation is over at its target.
    Finished = 7 {
        token: U64,
        /// What an atomic fetched.
        value: U64,
        outcome: Outcome,
    }
    /// Takes back a message, if it has not matched.
    Recall = 8 {
        send: U64,
        tag: U64,
        untagged: u8,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_fixed() {
        let shape = Shape::MESSAGE.with(Shape::DATA | Shape::LONG, true);
        let header = Envelope { shape, tag: 1, data: 2, length: 3, token: 4 }.header(Seq::new(0xAA_BBCC));
        let fields = [1u64, 2, 3, 4].map(u64::to_le_bytes);
        assert_eq!(header.bytes(), [&[49, 0xCC, 0xBB, 0xAA], fields.as_flattened()].concat());

        for cut in 4..header.len {
            assert!(Envelope::read(shape, &mut Frame::from(&header.bytes()[4..cut])).is_none());
        }
        let read = Envelope::read(shape, &mut Frame::from(&header.bytes()[4..])).unwrap();
        assert_eq!([read.tag, read.data, read.length, read.token], [1, 2, 3, 4]);
    }
}
