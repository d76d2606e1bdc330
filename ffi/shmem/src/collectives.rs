//! Collectives, on a team or an active set.
//!
//! A `group` knows which of its PEs share a host. This module composes each collective from the algorithms in
//! `circle`, on the host and among the hosts' leaders. Those send messages, so no PE writes to a buffer of one
//! that has not arrived yet, and the deprecated work arrays are not needed.

mod circle;
pub(crate) mod combine;
mod group;

pub(crate) use circle::distances;
use doorbell::{Access, Until};
pub(crate) use group::{ANNEX_LEN, Group, Groups, MAX_TEAMS};

use self::circle::{Blocks, Circle, Scratch};
use self::combine::Combine;
use crate::call::{Call, Level};
use crate::contexts::Ctx;
use crate::lock;
use crate::rma::{bytes_of, copy_strided, strided_span};
use crate::teams::TeamHandle;
use crate::world::World;

/// A root waits for its receivers once in so many broadcasts. Otherwise it could run so far ahead that it uses up
/// its credit, and holds up its other threads.
const BROADCASTS_AHEAD: u32 = 64;

/// One call of a collective.
#[derive(Clone, Copy)]
pub(crate) struct Collective<'a> {
    call: Call,
    world: &'a World,
    group: &'a Group,
    /// When its sends are complete.
    until: Until,
}

#[inline(always)]
pub(crate) fn on_team(call: Call, handle: TeamHandle, work: impl FnOnce(Collective<'_>)) -> i32 {
    let world = call.enter(Level::Synchronization, format_args!(""));
    let found = (handle != TeamHandle::WORLD).then(|| world.teams.find(call, handle));
    let found = found.map(|team| team.unwrap_or_else(|| call.fail("the team is SHMEM_TEAM_INVALID")));
    work(Collective::new(call, world, &found.as_deref().unwrap_or_else(|| world.teams.world()).group));
    0
}

#[inline(always)]
pub(crate) fn on_set(call: Call, set: [i32; 3], sync: *mut i64, work: impl FnOnce(Collective<'_>)) {
    let world = call.enter(Level::Synchronization, format_args!("start, log stride and size {set:?}"));
    work(Collective::new(call, world, &world.groups.active_set(call, world, set, sync)));
}

#[inline(always)]
pub(crate) fn barrier_all(call: Call) {
    on_team(call, TeamHandle::WORLD, |it| it.barrier());
}

#[inline(always)]
pub(crate) fn sync_all(call: Call) {
    on_team(call, TeamHandle::WORLD, |it| it.sync());
}

impl<'a> Collective<'a> {
    #[inline(always)]
    pub(crate) fn new(call: Call, world: &'a World, group: &'a Group) -> Self {
        Self { call, world, group, until: Until::Sent }
    }

    pub(crate) fn of_world(call: Call, world: &'a World) -> Self {
        Self::new(call, world, &world.teams.world().group)
    }

    fn circle(self, (ranks, me): (&'a [u32], usize)) -> Circle<'a> {
        Circle { collective: self, ranks, me }
    }

    /// Every PE, those of one host together.
    fn everyone(self) -> Circle<'a> {
        self.circle(self.group.by_host())
    }

    /// The PEs on this host, of which the first leads.
    fn neighbours(self) -> Circle<'a> {
        self.circle(self.group.neighbours())
    }

    /// The hosts' leaders, if this PE is one.
    fn leaders(self) -> Option<Circle<'a>> {
        self.group.leaders().map(|leaders| self.circle(leaders))
    }

    fn size(self) -> usize {
        self.group.members().len()
    }

    fn require<T>(self, (dest, dest_len): (*mut T, usize), (source, source_len): (*const T, usize)) {
        self.world.space.require(self.call, dest, dest_len, Access::WRITE);
        self.world.space.require(self.call, source, source_len, Access::READ);
    }

    /// A count that the deprecated calls take as an `int`.
    pub(crate) fn count(self, count: i32) -> usize {
        count.try_into().unwrap_or_else(|_| self.call.fail(format_args!("the count {count} is negative")))
    }

    #[inline(always)]
    pub(crate) fn barrier(self) {
        self.world.fabric.flush(self.call, Ctx::DEFAULT.stream(self.call));
        self.sync();
    }

    #[inline(always)]
    pub(crate) fn sync(self) {
        match self.group.cells() {
            Some([only]) if !only.leads_on => {
                let goal = only.party.arrive();
                self.world.fabric.watch(|| goal.is_reached());
            }
            Some(cells) => self.sync_by_cells(cells),
            None => self.sync_by_messages(),
        }
    }

    #[inline(never)]
    fn sync_by_cells(self, cells: &[group::Cell]) {
        let Some((cell, higher)) = cells.split_first() else {
            return self.leaders().into_iter().for_each(Circle::sync);
        };
        if cell.leads_on {
            self.world.fabric.watch(|| cell.party.others().is_reached());
            self.sync_by_cells(higher);
        }
        let goal = cell.party.arrive();
        self.world.fabric.watch(|| goal.is_reached());
    }

    #[inline(never)]
    fn sync_by_messages(self) {
        self.neighbours().sync();
        if self.group.has_several_hosts() {
            self.leaders().into_iter().for_each(Circle::sync);
            // SAFETY: there are no bytes.
            unsafe { self.neighbours().broadcast(0, std::ptr::null_mut(), 0) };
        }
    }

    /// The deprecated calls leave the root's own destination alone.
    #[inline(always)]
    pub(crate) unsafe fn broadcast<T>(
        self,
        dest: *mut T,
        source: *const T,
        count: usize,
        root: i32,
        fills_root: bool,
    ) {
        // SAFETY: the crate's terms.
        unsafe { self.broadcast_bytes(dest.cast(), source.cast(), bytes_of::<T>(count), root, fills_root) };
    }

    unsafe fn broadcast_bytes(
        mut self,
        dest: *mut u8,
        source: *const u8,
        len: usize,
        root: i32,
        fills_root: bool,
    ) {
        if self.group.count_broadcast().is_multiple_of(BROADCASTS_AHEAD) {
            self.until = Until::Matched;
        }
        let root = World::rank_in(self.call, root, self.size());
        let (is_root, (host, place)) = (root == self.group.rank(), self.group.place_of(root));
        self.require((dest, len), (source, if is_root { len } else { 0 }));
        let bytes = if is_root { source.cast_mut() } else { dest };
        // A root that does not lead its host tells that host first, and so its leader.
        let is_first = place != 0 && host == self.group.place_of(self.group.rank()).0;
        // SAFETY: both are symmetric, and the root only reads.
        unsafe {
            if is_first {
                self.neighbours().broadcast(place, bytes, len);
            }
            self.leaders().into_iter().for_each(|leaders| leaders.broadcast(host, bytes, len));
            if !is_first {
                self.neighbours().broadcast(0, bytes, len);
            }
            if is_root && fills_root && len != 0 && source != dest {
                dest.copy_from(source, len);
            }
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn reduce<T>(self, dest: *mut T, source: *const T, count: usize, combine: Combine<T>) {
        self.require((dest, bytes_of::<T>(count)), (source, bytes_of::<T>(count)));
        // SAFETY: both are symmetric.
        unsafe { self.reduce_anywhere(dest, source, count, combine) };
    }

    /// As [`Self::reduce`], for any memory.
    #[inline(always)]
    pub(crate) unsafe fn reduce_anywhere<T>(
        self,
        dest: *mut T,
        source: *const T,
        count: usize,
        combine: Combine<T>,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.reduce_bytes(dest.cast(), source.cast(), bytes_of::<T>(count), combine.untyped()) };
    }

    unsafe fn reduce_bytes(self, dest: *mut u8, source: *const u8, len: usize, combine: Combine<u8>) {
        let scratch = &mut *lock(&self.group.scratch);
        // SAFETY: the caller's promise.
        unsafe {
            if len >= circle::LONG_REDUCTION || !self.group.has_several_hosts() {
                // Its first and longest steps are between neighbours.
                return self.everyone().reduce(dest, source, len, combine, scratch);
            }
            self.neighbours().reduce(dest, source, len, combine, scratch);
            self.leaders().into_iter().for_each(|leaders| leaders.reduce(dest, dest, len, combine, scratch));
            self.neighbours().broadcast(0, dest, len);
        }
    }

    #[inline(always)]
    pub(crate) unsafe fn collect_equal<T>(self, dest: *mut T, source: *const T, count: usize) {
        // SAFETY: the crate's terms.
        unsafe {
            self.collect_bytes(
                Blocks::Equal(dest.cast(), bytes_of::<T>(count)),
                source.cast(),
                &mut lock(&self.group.scratch),
            )
        };
    }

    #[inline(always)]
    pub(crate) unsafe fn collect<T>(self, dest: *mut T, source: *const T, count: usize) {
        // SAFETY: the crate's terms.
        unsafe { self.collect_unequal(dest.cast(), source.cast(), bytes_of::<T>(count)) };
    }

    unsafe fn collect_unequal(self, dest: *mut u8, source: *const u8, len: usize) {
        let scratch = &mut *lock(&self.group.scratch);
        let mut bounds = std::mem::take(&mut scratch.bounds);
        bounds.clear();
        bounds.resize(self.size() + 1, 0);
        bounds[self.group.rank() + 1] = len;
        // SAFETY: the list has a length for each PE after its zero, and the rest is the crate's terms.
        unsafe {
            self.gather(Blocks::Equal(bounds[1..].as_mut_ptr().cast(), size_of::<usize>()), scratch);
            (1..bounds.len()).for_each(|rank| bounds[rank] = bounds[rank].saturating_add(bounds[rank - 1]));
            self.collect_bytes(Blocks::Unequal(dest, &bounds), source, scratch);
        }
        scratch.bounds = bounds;
    }

    unsafe fn collect_bytes(self, blocks: Blocks<'_>, source: *const u8, scratch: &mut Scratch) {
        let (whole, own) = (blocks.of(0..self.size()), blocks.of(self.group.rank()..self.group.rank() + 1));
        self.require((whole.start, whole.len), (source, own.len));
        // SAFETY: both are symmetric.
        unsafe {
            doorbell::raw::copy_whole(source, own.start, own.len);
            self.gather(blocks, scratch);
        }
    }

    /// Each PE has its own block of `len` bytes in place, and gets all the others.
    pub(crate) unsafe fn gather_in_place(self, all: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe { self.gather(Blocks::Equal(all, len), &mut lock(&self.group.scratch)) };
    }

    unsafe fn gather(self, blocks: Blocks<'_>, scratch: &mut Scratch) {
        let (neighbours, whole) = (self.neighbours(), blocks.of(0..self.size()));
        // SAFETY: the caller's promise of all the blocks.
        unsafe {
            neighbours.gather(blocks, |place| &neighbours.ranks[place..=place], scratch);
            if self.group.has_several_hosts() {
                self.leaders()
                    .into_iter()
                    .for_each(|leaders| leaders.gather(blocks, |host| self.group.ranks_on(host), scratch));
                neighbours.broadcast(0, whole.start, whole.len);
            }
        }
    }

    pub(crate) unsafe fn all_to_all<T>(self, dest: (*mut T, isize), source: (*const T, isize), count: usize) {
        let (total, len) = (count.saturating_mul(self.size()), bytes_of::<T>(count));
        let span = |stride| strided_span::<T>(self.call, total, stride);
        self.require((dest.0, span(dest.1)), (source.0, span(source.1)));
        let (everyone, scratch) = (self.everyone(), &mut *lock(&self.group.scratch));
        // SAFETY: both are symmetric, and the packed arrays have room for every element.
        unsafe {
            if dest.1 == 1 && source.1 == 1 && source.0 != dest.0 {
                return everyone.all_to_all(dest.0.cast(), source.0.cast(), len, scratch);
            }
            let mut packed = std::mem::take(&mut scratch.packed);
            let out = circle::room(&mut packed, 2 * bytes_of::<T>(total)).cast::<T>();
            copy_strided((out, 1), source, total);
            everyone.all_to_all(out.add(total).cast(), out.cast(), len, scratch);
            copy_strided(dest, (out.add(total), 1), total);
            scratch.packed = packed;
        }
        scratch.trim();
    }
}
