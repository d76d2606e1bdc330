//! Contexts: each numbers PEs as its team does, and has its own accesses to complete.

use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::call::{Call, Level};
use crate::constants::{CTX_NOSTORE, CTX_PRIVATE, CTX_SERIALIZED};
use crate::fabric::Stream;
use crate::lock;
use crate::space;
use crate::teams::TeamHandle;
use crate::world::World;

const MAX_CONTEXTS: usize = 8192;

/// `shmem_ctx_t`: an index into [`CONTEXTS`].
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Ctx(usize);

struct Context {
    /// Its team's members, which outlive it. There are none while the slot is vacant.
    members: AtomicPtr<u32>,
    size: AtomicUsize,
    team: AtomicUsize,
    stream: Stream,
}

static CONTEXTS: [Context; MAX_CONTEXTS] = [const {
    Context {
        members: AtomicPtr::new(null_mut()),
        size: AtomicUsize::new(0),
        team: AtomicUsize::new(0),
        stream: Stream::new(),
    }
}; MAX_CONTEXTS];

/// The contexts that the program has made, in order.
static MADE: Mutex<Vec<Ctx>> = Mutex::new(Vec::new());

impl Ctx {
    const INVALID: Self = Self(0);
    pub(crate) const DEFAULT: Self = Self(1);

    #[inline(always)]
    fn members(self) -> Option<&'static [u32]> {
        let context = CONTEXTS.get(self.0)?;
        let size = context.size.load(Acquire);
        // SAFETY: a team ends its contexts before it goes.
        (size != 0).then(|| unsafe { std::slice::from_raw_parts(context.members.load(Relaxed), size) })
    }

    fn checked_members(self, call: Call) -> &'static [u32] {
        self.members().unwrap_or_else(|| {
            call.fail(if self == Self::INVALID {
                "the context is SHMEM_CTX_INVALID"
            } else {
                "the context was destroyed, or never made"
            })
        })
    }

    /// As [`space::direct`], for a PE of this context's team.
    #[inline(always)]
    pub(crate) fn direct<T>(self, address: *const T, len: usize, pe: i32) -> Option<*mut u8> {
        let pe = if self == Self::DEFAULT { pe as u32 } else { *self.members()?.get(pe as usize)? };
        space::direct(address, len, pe)
    }

    #[inline(always)]
    pub(crate) fn stream(self, call: Call) -> &'static Stream {
        if self != Self::DEFAULT {
            self.checked_members(call);
        }
        &CONTEXTS[self.0].stream
    }

    /// A PE's number in the world.
    pub(crate) fn resolve(self, call: Call, world: &World, pe: i32) -> u32 {
        if self == Self::DEFAULT {
            return World::rank_in(call, pe, world.size() as usize) as u32;
        }
        let members = self.checked_members(call);
        members[World::rank_in(call, pe, members.len())]
    }
}

pub(crate) unsafe fn create(call: Call, team: TeamHandle, options: i64, result: *mut Ctx) -> i32 {
    let world = call.enter(Level::Resources, format_args!("options {options:#x}"));
    let are_known = options & !i64::from(CTX_SERIALIZED | CTX_PRIVATE | CTX_NOSTORE) == 0;
    let mut made = lock(&MADE);
    let first = Ctx::DEFAULT.0 + 1;
    let place = (0..made.len()).find(|&place| made[place].0 != first + place).unwrap_or(made.len());
    let found = world.teams.find(call, team).filter(|_| are_known).zip(CONTEXTS.get(first + place));
    let ctx = found.map_or(Ctx::INVALID, |(found, context)| {
        context.members.store(found.group.members().as_ptr().cast_mut(), Relaxed);
        context.team.store(team.0, Relaxed);
        context.size.store(found.group.members().len(), Release);
        made.insert(place, Ctx(first + place));
        made[place]
    });
    // SAFETY: the crate's terms.
    unsafe { call.give(result, "ctx", ctx) };
    (ctx == Ctx::INVALID).into()
}

pub(crate) fn destroy(call: Call, ctx: Ctx) {
    let world = call.enter(Level::Resources, format_args!(""));
    if ctx == Ctx::DEFAULT {
        call.fail("the default context cannot be destroyed");
    } else if ctx != Ctx::INVALID {
        end(call, world, ctx);
    }
}

/// Destroys the contexts whose team is `chosen`.
pub(crate) fn destroy_all(call: Call, world: &World, chosen: impl Fn(TeamHandle) -> bool) {
    let doomed: Vec<_> = lock(&MADE).iter().copied().filter(|&ctx| chosen(team_of(ctx))).collect();
    doomed.into_iter().for_each(|ctx| end(call, world, ctx));
}

fn end(call: Call, world: &World, ctx: Ctx) {
    complete(call, world, ctx);
    let mut made = lock(&MADE);
    made.retain(|&other| other != ctx);
    CONTEXTS[ctx.0].size.store(0, Release);
}

fn team_of(ctx: Ctx) -> TeamHandle {
    if ctx == Ctx::DEFAULT { TeamHandle::WORLD } else { TeamHandle(CONTEXTS[ctx.0].team.load(Relaxed)) }
}

pub(crate) unsafe fn get_team(call: Call, ctx: Ctx, result: *mut TeamHandle) -> i32 {
    call.world();
    let team = (ctx != Ctx::INVALID).then(|| ctx.stream(call)).map(|_| team_of(ctx));
    // SAFETY: the crate's terms.
    unsafe { call.give(result, "team", team.unwrap_or(TeamHandle::INVALID)) };
    team.is_none().into()
}

#[inline(always)]
pub(crate) fn fence(call: Call, ctx: Ctx) {
    call.enter(Level::Accesses, format_args!(""));
    if ctx != Ctx::INVALID {
        ctx.stream(call).fence();
        std::sync::atomic::fence(Ordering::AcqRel);
    }
}

#[inline(always)]
pub(crate) fn quiet(call: Call, ctx: Ctx) {
    let world = call.enter(Level::Accesses, format_args!(""));
    if ctx != Ctx::INVALID {
        complete(call, world, ctx);
    }
}

#[inline(always)]
fn complete(call: Call, world: &World, ctx: Ctx) {
    world.fabric.flush(call, ctx.stream(call));
    std::sync::atomic::fence(Ordering::SeqCst);
}
