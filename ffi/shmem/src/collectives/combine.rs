//! The operations of reductions.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};

use num_complex::Complex;

/// The bits of a `long double`, with which only `glue.c` can calculate.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct LongDouble([u64; 2]);

unsafe extern "C" {
    safe fn doorbell_long_double_sum(a: LongDouble, b: LongDouble) -> LongDouble;
    safe fn doorbell_long_double_product(a: LongDouble, b: LongDouble) -> LongDouble;
    safe fn doorbell_long_double_is_less(a: LongDouble, b: LongDouble) -> bool;
}

pub(crate) trait Number: Copy {
    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
}

pub(crate) trait Real: Copy {
    fn is_less(self, other: Self) -> bool;
}

macro_rules! implement {
    ($trait:ident for $($kind:ty),+ => $methods:tt) => {$(impl $trait for $kind $methods)+};
}

implement!(Number for i8, i16, i32, i64, u8, u16, u32, u64 => {
    fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
    fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
});
implement!(Number for f32, f64, Complex<f32>, Complex<f64> => {
    fn plus(self, other: Self) -> Self { self + other }
    fn times(self, other: Self) -> Self { self * other }
});
implement!(Number for LongDouble => {
    fn plus(self, other: Self) -> Self { doorbell_long_double_sum(self, other) }
    fn times(self, other: Self) -> Self { doorbell_long_double_product(self, other) }
});
implement!(Real for i8, i16, i32, i64, u8, u16, u32, u64, f32, f64 => {
    fn is_less(self, other: Self) -> bool { self < other }
});
implement!(Real for LongDouble => {
    fn is_less(self, other: Self) -> bool { doorbell_long_double_is_less(self, other) }
});

/// An operation on arrays of `T`.
#[derive(Clone, Copy)]
pub(crate) struct Combine<T> {
    kernel: unsafe fn(*mut u8, *const u8, *const u8, usize),
    element_len: usize,
    element: PhantomData<T>,
}

impl<T> Combine<T> {
    pub(super) fn untyped(self) -> Combine<u8> {
        Combine { kernel: self.kernel, element_len: self.element_len, element: PhantomData }
    }

    pub(super) fn element_len(self) -> usize {
        self.element_len
    }

    /// # Safety
    /// Each array has `len` bytes of whole elements. The result may be one of the others, but overlaps neither else.
    pub(super) unsafe fn apply(self, result: *mut u8, a: *const u8, b: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.kernel)(result, a, b, len / self.element_len) };
    }
}

/// A batch is read before it is written, so the compiler can use vectors though the arrays may be the same.
#[inline(always)]
unsafe fn each<T: Copy>(
    result: *mut T,
    a: *const T,
    b: *const T,
    count: usize,
    operation: impl Fn(T, T) -> T,
) {
    const BATCH: usize = 16;
    let batched = count / BATCH * BATCH;
    // SAFETY: as for `Combine::apply`.
    unsafe {
        for start in (0..batched).step_by(BATCH) {
            let [a, b] = [a, b].map(|array| array.add(start).cast::<[T; BATCH]>().read_unaligned());
            result
                .add(start)
                .cast::<[T; BATCH]>()
                .write_unaligned(std::array::from_fn(|index| operation(a[index], b[index])));
        }
        for index in batched..count {
            result
                .add(index)
                .write_unaligned(operation(a.add(index).read_unaligned(), b.add(index).read_unaligned()));
        }
    }
}

macro_rules! operations {
    ($($name:ident[$($bounds:tt)+] = $operation:expr;)+) => {$(
        pub(crate) fn $name<T: Copy + $($bounds)+>() -> Combine<T> {
            // SAFETY: as for `Combine::apply`, which alone calls it.
            let kernel = |result: *mut u8, a: *const u8, b: *const u8, count| unsafe {
                each::<T>(result.cast(), a.cast(), b.cast(), count, $operation)
            };
            Combine { kernel, element_len: size_of::<T>(), element: PhantomData }
        }
    )+};
}

operations! {
    and[BitAnd<Output = T>] = |a, b| a & b;
    or[BitOr<Output = T>] = |a, b| a | b;
    xor[BitXor<Output = T>] = |a, b| a ^ b;
    max[Real] = |a, b| if a.is_less(b) { b } else { a };
    min[Real] = |a, b| if b.is_less(a) { b } else { a };
    sum[Number] = T::plus;
    prod[Number] = T::times;
}
