//! Atomics. A CPU carries out each: ours if the word is mapped, and else its owner's. So all are atomic together.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use doorbell::{Access, Atomic, AtomicOp, Width};

use crate::call::{Call, Level};
use crate::contexts::Ctx;
use crate::fabric::Reply;
use crate::space::Target;

/// A type that atomics take.
pub(crate) trait Word: Copy {
    const WIDTH: Width = if size_of::<Self>() == 8 { Width::U64 } else { Width::U32 };
    fn to_word(self) -> u64;
    fn from_word(word: u64) -> Self;
}

macro_rules! words {
    ($($bits:ty: $($kind:ty),+;)+) => {$($(
        impl Word for $kind {
            #[inline(always)]
            fn to_word(self) -> u64 {
                <$bits>::from_ne_bytes(self.to_ne_bytes()).into()
            }

            #[inline(always)]
            fn from_word(word: u64) -> Self {
                Self::from_ne_bytes((word as $bits).to_ne_bytes())
            }
        }
    )+)+};
}

words!(u32: u32, i32, f32; u64: u64, i64, f64;);

/// An atomic on a `T`.
#[derive(Clone, Copy)]
pub(crate) struct Operation<T>(Atomic, PhantomData<T>);

impl<T: Word> Operation<T> {
    #[inline(always)]
    pub(crate) fn of(atomic: Atomic) -> Self {
        Self(Atomic { width: T::WIDTH, ..atomic }, PhantomData)
    }
}

#[inline(always)]
pub(crate) fn op<T: Word>(op: AtomicOp, operand: T) -> Operation<T> {
    Operation::of(Atomic::u64(op, operand.to_word()))
}

#[inline(always)]
pub(crate) fn load<T: Word>() -> Operation<T> {
    Operation::of(Atomic::u64(AtomicOp::Load, 0))
}

#[inline(always)]
pub(crate) fn swap_if<T: Word>(expected: T, new: T) -> Operation<T> {
    Operation::of(Atomic::u64(AtomicOp::CompareSwap, new.to_word()).expecting(expected.to_word()))
}

/// Where the word is, if it is mapped and aligned.
#[inline(always)]
fn direct<T>(word: *const T, pe: i32, ctx: Ctx) -> Option<*mut u8> {
    ctx.direct(word, size_of::<T>(), pe).filter(|theirs| theirs.addr().is_multiple_of(size_of::<T>()))
}

impl<T: Word> Operation<T> {
    #[inline(always)]
    unsafe fn apply(self, theirs: *mut u8) -> T {
        // SAFETY: the caller has it from `direct`, so it is valid and the only error cannot happen.
        T::from_word(unsafe { self.0.apply(theirs).unwrap_unchecked() })
    }

    /// It is passed in parts, so that the direct way need not put the whole in memory.
    #[inline(always)]
    unsafe fn checked(
        self,
        word: *const T,
        pe: i32,
        ctx: Ctx,
        call: Call,
        result: Option<*mut T>,
        waits: bool,
    ) -> T {
        #[cold]
        #[inline(never)]
        unsafe fn out_of_line<T: Word>(
            at: (*const T, i32),
            by: (Ctx, Call),
            op: AtomicOp,
            values: (u64, u64),
            result: Option<*mut T>,
            waits: bool,
        ) -> u64 {
            let atomic = Atomic { op, width: T::WIDTH, operand: values.0, expected: values.1 };
            let reply = result.map_or(if waits { Reply::Now } else { Reply::None }, |result| {
                Reply::Later(result.cast(), T::WIDTH)
            });
            // SAFETY: the crate's terms.
            unsafe { checked(at.0.cast(), atomic, at.1, by.0, by.1, reply) }
        }
        // SAFETY: the crate's terms.
        T::from_word(unsafe {
            out_of_line((word, pe), (ctx, call), self.0.op, (self.0.operand, self.0.expected), result, waits)
        })
    }
}

#[inline(always)]
pub(crate) unsafe fn fetch<T: Word>(
    word: *const T,
    operation: Operation<T>,
    pe: i32,
    ctx: Ctx,
    call: Call,
) -> T {
    // SAFETY: the crate's terms.
    unsafe {
        match direct(word, pe, ctx) {
            Some(theirs) => operation.apply(theirs),
            None => operation.checked(word, pe, ctx, call, None, true),
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn fetch_later<T: Word>(
    result: *mut T,
    word: *const T,
    operation: Operation<T>,
    pe: i32,
    ctx: Ctx,
    call: Call,
) {
    // SAFETY: the crate's terms.
    unsafe {
        match direct(word, pe, ctx) {
            Some(theirs) if !result.is_null() => result.write_unaligned(operation.apply(theirs)),
            _ => _ = operation.checked(word, pe, ctx, call, Some(result), false),
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn update<T: Word>(word: *mut T, operation: Operation<T>, pe: i32, ctx: Ctx, call: Call) {
    let Atomic { op, operand, .. } = operation.0;
    // SAFETY: the crate's terms. A store is as atomic as a swap, and need not wait.
    unsafe {
        match (direct(word, pe, ctx), op, T::WIDTH) {
            (Some(theirs), AtomicOp::Swap, Width::U64) => {
                AtomicU64::from_ptr(theirs.cast()).store(operand, Ordering::Release)
            }
            (Some(theirs), AtomicOp::Swap, Width::U32) => {
                AtomicU32::from_ptr(theirs.cast()).store(operand as u32, Ordering::Release)
            }
            (Some(theirs), ..) => _ = operation.apply(theirs),
            (None, ..) => _ = operation.checked(word, pe, ctx, call, None, false),
        }
    }
}

pub(crate) fn aim(call: Call, ctx: Ctx, word: *const u8, atomic: &Atomic, pe: i32) -> Target {
    let Atomic { op, width, operand, .. } = *atomic;
    let world = call.enter(Level::Accesses, format_args!("{op:?} {operand:#x} at {word:p} on PE {pe}"));
    let access = if op == AtomicOp::Load { Access::READ } else { Access::WRITE };
    let target = world.target(call, word, width.bytes() as usize, access, ctx.resolve(call, world, pe));
    if !word.addr().is_multiple_of(width.bytes() as usize) {
        call.fail(format_args!("{word:p} is not aligned to {} bytes", width.bytes()));
    }
    target
}

#[inline(never)]
unsafe fn checked(word: *const u8, atomic: Atomic, pe: i32, ctx: Ctx, call: Call, reply: Reply) -> u64 {
    if let Reply::Later(result, _) = reply {
        call.required(result, "fetch");
    }
    // SAFETY: the crate's terms, and theirs has been found symmetric.
    unsafe {
        match aim(call, ctx, word, &atomic, pe) {
            Target::Mapped(theirs) => reply.give(call.check(atomic.apply(theirs))),
            Target::Far(far) => call.world().fabric.atomic(call, ctx.stream(call), far, atomic, reply),
        }
    }
}
