//! OpenSHMEM 1.5. `docs/openshmem.md` is its manual.
//!
//! - `entries` are generated from `table/`, and call the module of their chapter: `rma`, `atomics`, `waits`,
//!   `locks`, `heap`, `teams`, `contexts`, `collectives`, `queries`.
//! - `space` finds a symmetric object in another PE. On this host that is an address, and the access is a plain
//!   copy or atomic. `globals` makes that so for the program's variables.
//! - `fabric` reaches every other PE, and carries the collectives' messages, through one endpoint.
//! - `startup` builds the `world` of all these, and `ending` has every way out of it.
//!
//! Every unsafe function here has the same terms: each pointer is valid as the standard requires of the call.
//! A symmetric address is checked, and any other is trusted.

// The archive has the C API too, so that a program needs only one.
extern crate doorbell_ffi;

mod atomics;
mod call;
mod collectives;
mod contexts;
mod ending;
mod fabric;
mod globals;
mod heap;
mod locks;
mod queries;
mod rma;
mod settings;
mod space;
mod startup;
mod teams;
mod waits;
mod world;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the process at the entry point, so nothing sees what it left behind.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[expect(dead_code, reason = "some are only for programs")]
mod constants {
    include!(concat!(env!("OUT_DIR"), "/constants.rs"));
}

#[expect(unused_unsafe, clippy::undocumented_unsafe_blocks, clippy::unused_unit, reason = "generated alike")]
mod entries {
    use std::arch::global_asm;
    use std::ffi::c_char;
    use std::ptr::null;

    use doorbell::AtomicOp::{Add, And, Or, Swap, Xor};
    use num_complex::Complex;

    use crate::atomics::{load, op, swap_if};
    use crate::call::Call;
    use crate::collectives::combine::{self, LongDouble};
    use crate::collectives::{on_set, on_team};
    use crate::constants::CMP_NE;
    use crate::contexts::Ctx;
    use crate::fabric::Completion::{Blocking, Deferred};
    use crate::teams::{Order, TeamConfig, TeamHandle};
    use crate::waits::Mode::{Test, Wait};
    use crate::waits::Values::{Each, One};
    use crate::waits::Words;
    use crate::{atomics, collectives, contexts, ending, heap, locks, queries, rma, startup, teams, waits};

    include!(concat!(env!("OUT_DIR"), "/entries.rs"));
}
