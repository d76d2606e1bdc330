//! Puts and gets. Each tries the direct way inline, and leaves all else to one function that checks everything.
//!
//! The parameters are in the order of the entry points', so that calling that function moves no register.

#![expect(
    improper_ctypes_definitions,
    reason = "only Rust calls them: such a function cannot unwind, so it is jumped to"
)]

use std::mem::MaybeUninit;

use doorbell::raw::copy_whole;
use doorbell::{Access, Atomic, AtomicOp};

use crate::atomics;
use crate::call::{Call, Level};
use crate::constants::{SIGNAL_ADD, SIGNAL_SET};
use crate::contexts::Ctx;
use crate::fabric::{Completion, Far, Transfer, Way};
use crate::space::Target;

#[inline(always)]
pub(crate) fn bytes_of<T>(count: usize) -> usize {
    count.saturating_mul(size_of::<T>())
}

/// Copies between local bytes and a PE's that are mapped.
#[inline(always)]
unsafe fn copy(way: Way, ours: *mut u8, theirs: *mut u8, len: usize) {
    // SAFETY: the crate's terms for ours, and theirs have been found symmetric.
    unsafe { if way == Way::Put { copy_whole(ours, theirs, len) } else { copy_whole(theirs, ours, len) } }
}

#[inline(always)]
pub(crate) unsafe fn put_value<T>(dest: *mut T, value: T, pe: i32, ctx: Ctx, call: Call) {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn checked<T>(dest: *mut T, mut value: T, pe: i32, ctx: Ctx, call: Call) {
        let transfer = Transfer::new(Way::Put, &raw mut value, size_of::<T>(), Completion::Blocking);
        // SAFETY: the put is blocking, so the value outlives it.
        unsafe { transfer_checked(call, ctx, transfer, dest.cast(), pe) };
    }
    // SAFETY: theirs have been found symmetric.
    unsafe {
        match ctx.direct(dest, size_of::<T>(), pe) {
            Some(theirs) => theirs.cast::<T>().write_unaligned(value),
            None => checked(dest, value, pe, ctx, call),
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn get_value<T>(source: *const T, pe: i32, ctx: Ctx, call: Call) -> T {
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn checked<T>(source: *const T, pe: i32, ctx: Ctx, call: Call) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        let transfer = Transfer::new(Way::Get, value.as_mut_ptr(), size_of::<T>(), Completion::Blocking);
        // SAFETY: the get is blocking, and fills the value.
        unsafe {
            transfer_checked(call, ctx, transfer, source.cast(), pe);
            value.assume_init()
        }
    }
    // SAFETY: as in `put_value`.
    unsafe {
        match ctx.direct(source, size_of::<T>(), pe) {
            Some(theirs) => theirs.cast::<T>().read_unaligned(),
            None => checked(source, pe, ctx, call),
        }
    }
}

#[inline(always)]
pub(crate) unsafe fn put<T>(
    dest: *mut T,
    source: *const T,
    count: usize,
    pe: i32,
    ctx: Ctx,
    call: Call,
    completion: Completion,
) {
    // SAFETY: the crate's terms.
    unsafe {
        transfer(
            call,
            ctx,
            Transfer::new(Way::Put, source, bytes_of::<T>(count), completion),
            dest.cast(),
            pe,
        )
    };
}

#[inline(always)]
pub(crate) unsafe fn get<T>(
    dest: *mut T,
    source: *const T,
    count: usize,
    pe: i32,
    ctx: Ctx,
    call: Call,
    completion: Completion,
) {
    // SAFETY: the crate's terms.
    unsafe {
        transfer(
            call,
            ctx,
            Transfer::new(Way::Get, dest, bytes_of::<T>(count), completion),
            source.cast(),
            pe,
        )
    };
}

#[inline(always)]
unsafe fn transfer(call: Call, ctx: Ctx, transfer: Transfer, symmetric: *const u8, pe: i32) {
    /// It takes the parts, so that the direct way need not put the whole in memory.
    #[cold]
    #[inline(never)]
    unsafe extern "C" fn checked(
        symmetric: *const u8,
        ours: *mut u8,
        len: usize,
        pe: i32,
        ctx: Ctx,
        call: Call,
        way: Way,
        completion: Completion,
    ) {
        // SAFETY: the crate's terms.
        unsafe { transfer_checked(call, ctx, Transfer { way, ours, len, completion }, symmetric, pe) };
    }
    let Transfer { way, ours, len, completion } = transfer;
    // SAFETY: the crate's terms.
    unsafe {
        match ctx.direct(symmetric, len, pe) {
            Some(theirs) if !ours.is_null() => copy(way, ours, theirs, len),
            _ => checked(symmetric, ours, len, pe, ctx, call, way, completion),
        }
    }
}

/// Checks a transfer whose far end spans `span` bytes. An empty one has no target, and may name any address.
#[track_caller]
fn aim(
    call: Call,
    ctx: Ctx,
    transfer: &Transfer,
    (symmetric, span): (*const u8, usize),
    pe: i32,
) -> Option<Target> {
    let world =
        call.enter(Level::Accesses, format_args!("{} bytes at {symmetric:p} on PE {pe}", transfer.len));
    let (pe, access) =
        (ctx.resolve(call, world, pe), if transfer.way == Way::Put { Access::WRITE } else { Access::READ });
    (transfer.len != 0).then(|| {
        call.required(transfer.ours, "the local buffer");
        world.target(call, symmetric, span, access, pe)
    })
}

/// As [`aim`], by the direct way if that is open.
#[inline(always)]
fn reach(
    call: Call,
    ctx: Ctx,
    transfer: &Transfer,
    (symmetric, span): (*const u8, usize),
    pe: i32,
) -> Option<Target> {
    let theirs = ctx.direct(symmetric, span, pe).filter(|_| !transfer.ours.is_null());
    theirs.map(Target::Mapped).or_else(|| aim(call, ctx, transfer, (symmetric, span), pe))
}

#[inline(never)]
unsafe fn transfer_checked(call: Call, ctx: Ctx, transfer: Transfer, symmetric: *const u8, pe: i32) {
    // SAFETY: the crate's terms.
    unsafe {
        match aim(call, ctx, &transfer, (symmetric, transfer.len), pe) {
            Some(Target::Mapped(theirs)) => copy(transfer.way, transfer.ours, theirs, transfer.len),
            Some(Target::Far(far)) => transfer_far(call, ctx, transfer, far),
            None => {}
        }
    }
}

unsafe fn transfer_far(call: Call, ctx: Ctx, transfer: Transfer, far: Far) {
    let world = call.world();
    let transfer = Transfer { ours: world.space.for_engine(transfer.ours, transfer.len), ..transfer };
    // SAFETY: the crate's terms. The engine's address has the same pages.
    unsafe { world.fabric.transfer(call, ctx.stream(call), transfer, far) };
}

#[inline(always)]
pub(crate) unsafe fn put_signal<T>(
    call: Call,
    ctx: Ctx,
    (dest, source, count): (*mut T, *const T, usize),
    signal: (*mut u64, u64, i32),
    pe: i32,
    completion: Completion,
) {
    let transfer = Transfer::new(Way::Put, source, bytes_of::<T>(count), completion);
    // SAFETY: the crate's terms.
    unsafe { put_and_signal(call, ctx, transfer, dest.cast(), signal, pe) };
}

#[inline(never)]
unsafe fn put_and_signal(
    call: Call,
    ctx: Ctx,
    transfer: Transfer,
    dest: *mut u8,
    (word, value, op): (*mut u64, u64, i32),
    pe: i32,
) {
    let atomic = match op {
        SIGNAL_SET => Atomic::u64(AtomicOp::Swap, value),
        SIGNAL_ADD => Atomic::u64(AtomicOp::Add, value),
        _ => call.fail(format_args!("{op} is neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD")),
    };
    // SAFETY: the crate's terms. A mapped update releases.
    unsafe {
        match reach(call, ctx, &transfer, (dest, transfer.len), pe) {
            Some(Target::Mapped(theirs)) => copy(Way::Put, transfer.ours, theirs, transfer.len),
            Some(Target::Far(far)) if transfer.fits_a_frame() => {
                let Target::Far(word) = atomics::aim(call, ctx, word.cast(), &atomic, pe) else {
                    unreachable!("it is the same PE")
                };
                return call.world().fabric.put_signal(call, ctx.stream(call), transfer, far, (word, atomic));
            }
            Some(Target::Far(far)) => {
                transfer_far(call, ctx, transfer, far);
                ctx.stream(call).fence();
            }
            None => {}
        }
        atomics::update(word, atomics::Operation::of(atomic), pe, ctx, call);
    }
}

pub(crate) unsafe fn put_strided<T>(
    call: Call,
    ctx: Ctx,
    dest: (*mut T, isize),
    source: (*const T, isize),
    count: usize,
    pe: i32,
) {
    // SAFETY: the crate's terms.
    unsafe { strided(call, ctx, Way::Put, (source.0.cast_mut(), source.1), dest, count, pe) };
}

pub(crate) unsafe fn get_strided<T>(
    call: Call,
    ctx: Ctx,
    dest: (*mut T, isize),
    source: (*const T, isize),
    count: usize,
    pe: i32,
) {
    // SAFETY: the crate's terms.
    unsafe { strided(call, ctx, Way::Get, dest, (source.0.cast_mut(), source.1), count, pe) };
}

/// The bytes from the first to the last of `count` elements that lie `stride` apart.
pub(crate) fn strided_span<T>(call: Call, count: usize, stride: isize) -> usize {
    if stride < 1 && count > 1 {
        call.fail(format_args!("the stride {stride} is less than 1"));
    }
    count
        .checked_sub(1)
        .map_or(0, |last| bytes_of::<T>(last.saturating_mul(stride as usize).saturating_add(1)))
}

/// Copies `count` elements, each side with its own stride.
#[inline(always)]
pub(crate) unsafe fn copy_strided<T>(
    (to, to_stride): (*mut T, isize),
    (from, from_stride): (*const T, isize),
    count: usize,
) {
    for index in 0..count as isize {
        // SAFETY: the caller's promise of both arrays.
        unsafe {
            to.offset(index * to_stride).write_unaligned(from.offset(index * from_stride).read_unaligned())
        };
    }
}

#[inline(never)]
unsafe fn strided<T>(
    call: Call,
    ctx: Ctx,
    way: Way,
    ours: (*mut T, isize),
    (symmetric, stride): (*mut T, isize),
    count: usize,
    pe: i32,
) {
    let whole = Transfer::new(way, ours.0, bytes_of::<T>(count), Completion::Blocking);
    let (_, span) = (strided_span::<T>(call, count, ours.1), strided_span::<T>(call, count, stride));
    // SAFETY: the crate's terms. Deferred gets are complete before this returns, and puts so short are copied.
    unsafe {
        if ours.1 == 1 && stride == 1 {
            return transfer(call, ctx, whole, symmetric.cast(), pe);
        }
        match reach(call, ctx, &whole, (symmetric.cast(), span), pe) {
            Some(Target::Mapped(theirs)) if way == Way::Put => {
                copy_strided((theirs.cast(), stride), (ours.0, ours.1), count)
            }
            Some(Target::Mapped(theirs)) => copy_strided(ours, (theirs.cast(), stride), count),
            Some(Target::Far(far)) => {
                let (fabric, stream) = (&call.world().fabric, ctx.stream(call));
                for index in 0..count {
                    let element = Transfer::new(
                        way,
                        ours.0.add(index * ours.1 as usize),
                        size_of::<T>(),
                        Completion::Deferred,
                    );
                    fabric.transfer(call, stream, element, far.plus(bytes_of::<T>(index * stride as usize)));
                }
                if way == Way::Get {
                    fabric.flush_one(call, far.pe);
                }
            }
            None => {}
        }
    }
}
