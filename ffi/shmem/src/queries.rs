//! What a PE can ask about the job and the library.

use std::ffi::c_char;
use std::ptr::null_mut;

use doorbell::Access;

use crate::call::Call;
use crate::constants::{MAJOR_VERSION, MINOR_VERSION, VENDOR_STRING};
use crate::space::{self, Target};
use crate::world::RANK_AND_SIZE;

#[inline]
fn rank_and_size(call: Call) -> (u32, u32) {
    RANK_AND_SIZE.get().copied().unwrap_or_else(|| call.fail_for_phase())
}

pub(crate) fn my_pe(call: Call) -> i32 {
    rank_and_size(call).0 as i32
}

pub(crate) fn n_pes(call: Call) -> i32 {
    rank_and_size(call).1 as i32
}

pub(crate) unsafe fn thread_level(call: Call, provided: *mut i32) {
    // SAFETY: the crate's terms.
    unsafe { call.give(provided, "provided", call.world().thread_level) };
}

pub(crate) fn pe_accessible(call: Call, pe: i32) -> i32 {
    ((pe as u32) < call.world().size()).into()
}

pub(crate) fn addr_accessible(call: Call, address: *const u8, pe: i32) -> i32 {
    pe_accessible(call, pe) & i32::from(call.world().space.is_symmetric(address.addr(), 1, Access::READ))
}

#[inline]
pub(crate) fn ptr(call: Call, address: *const u8, pe: i32) -> *mut u8 {
    space::direct(address, 1, pe as u32).unwrap_or_else(|| {
        let world = call.world();
        let is_near = addr_accessible(call, address, pe) != 0 && world.is_local(pe as u32);
        match is_near.then(|| world.target(call, address, 1, Access::READ, pe as u32)) {
            Some(Target::Mapped(theirs)) => theirs,
            _ => null_mut(),
        }
    })
}

pub(crate) unsafe fn version(call: Call, major: *mut i32, minor: *mut i32) {
    // SAFETY: the crate's terms.
    unsafe {
        call.give(major, "major", MAJOR_VERSION);
        call.give(minor, "minor", MINOR_VERSION);
    }
}

pub(crate) unsafe fn name(call: Call, name: *mut c_char) {
    const LEN: usize = VENDOR_STRING.count_bytes() + 1;
    const { assert!(LEN <= crate::constants::MAX_NAME_LEN as usize) };
    // SAFETY: the crate's terms, by which there is room for the longest name.
    unsafe { call.required(name, "name").as_ptr().copy_from(VENDOR_STRING.as_ptr(), LEN) };
}
