//! Teams: their handles, and how they are split.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use crate::call::{Call, Level};
use crate::collectives::{Collective, Group, MAX_TEAMS, combine};
use crate::constants::TEAM_NUM_CONTEXTS;
use crate::world::World;
use crate::{contexts, lock};

/// `shmem_team_t`: a number that is never used again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct TeamHandle(pub(crate) usize);

impl TeamHandle {
    pub(crate) const INVALID: Self = Self(0);
    pub(crate) const WORLD: Self = Self(1);
    const SHARED: Self = Self(2);
}

/// `shmem_team_config_t`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct TeamConfig {
    num_contexts: i32,
}

/// What a program asks of a new team, and where its handle goes.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub(crate) config: *const TeamConfig,
    pub(crate) mask: i64,
    pub(crate) team: *mut TeamHandle,
}

pub(crate) struct Team {
    pub(crate) group: Group,
    config: TeamConfig,
}

#[derive(Default)]
pub(crate) struct Teams {
    /// None only during start-up.
    world: Option<Arc<Team>>,
    /// All of them, and the last handle that was given out.
    by_handle: Mutex<(BTreeMap<TeamHandle, Arc<Team>>, usize)>,
    /// The splits that this PE has named.
    splits: AtomicU32,
}

impl Teams {
    pub(crate) fn predefined(call: Call, world: &World) -> Self {
        let mut teams = Self::default();
        teams.add(Group::of_team(call, world, (0..world.size()).collect(), 1), TeamConfig::default());
        let local = (0..world.size()).filter(|&pe| world.is_local(pe)).collect();
        teams.add(Group::of_team(call, world, local, 2), TeamConfig::default());
        teams.world = teams.find(call, TeamHandle::WORLD);
        teams
    }

    #[inline]
    pub(crate) fn world(&self) -> &Team {
        self.world.as_ref().expect("start-up is over")
    }

    fn add(&self, group: Group, config: TeamConfig) -> TeamHandle {
        let (teams, last) = &mut *lock(&self.by_handle);
        *last += 1;
        teams.insert(TeamHandle(*last), Arc::new(Team { group, config }));
        TeamHandle(*last)
    }

    /// None for `SHMEM_TEAM_INVALID`.
    pub(crate) fn find(&self, call: Call, handle: TeamHandle) -> Option<Arc<Team>> {
        let team = lock(&self.by_handle).0.get(&handle).cloned();
        if team.is_none() && handle != TeamHandle::INVALID {
            call.fail("the team was destroyed, or never made");
        }
        team
    }
}

pub(crate) fn my_pe(call: Call, team: TeamHandle) -> i32 {
    call.world().teams.find(call, team).map_or(-1, |team| team.group.rank() as i32)
}

pub(crate) fn n_pes(call: Call, team: TeamHandle) -> i32 {
    call.world().teams.find(call, team).map_or(-1, |team| team.group.members().len() as i32)
}

pub(crate) unsafe fn get_config(call: Call, team: TeamHandle, mask: i64, config: *mut TeamConfig) -> i32 {
    let Some(team) = call.world().teams.find(call, team) else { return 1 };
    if wants_contexts(call, mask) {
        // SAFETY: the crate's terms.
        unsafe { call.give(config, "config", team.config) };
    }
    0
}

fn wants_contexts(call: Call, mask: i64) -> bool {
    if mask & !i64::from(TEAM_NUM_CONTEXTS) != 0 {
        call.fail(format_args!("the mask {mask:#x} has bits other than SHMEM_TEAM_NUM_CONTEXTS"));
    }
    mask != 0
}

pub(crate) fn translate(call: Call, from: TeamHandle, pe: i32, to: TeamHandle) -> i32 {
    let teams = &call.world().teams;
    let both = teams.find(call, from).zip(teams.find(call, to));
    let rank =
        both.and_then(|(from, to)| to.group.rank_of(*from.group.members().get(usize::try_from(pe).ok()?)?));
    rank.map_or(-1, |rank| rank as i32)
}

pub(crate) unsafe fn split_strided(call: Call, parent: TeamHandle, triplet: [i32; 3], order: Order) -> i32 {
    let [start, stride, size] = triplet.map(i64::from);
    let choose = |_, parent_size| {
        let is_valid = [start, start + stride * (size - 1)].iter().all(|end| (0..parent_size).contains(end));
        (is_valid && size >= 1 && (stride != 0 || size == 1)).then_some([[start, stride, size]])
    };
    // SAFETY: the crate's terms.
    unsafe { split(call, parent, [order], choose) }
}

pub(crate) unsafe fn split_2d(call: Call, parent: TeamHandle, xrange: i32, orders: [Order; 2]) -> i32 {
    let choose = |me: i64, parent_size: i64| {
        let width = Some(i64::from(xrange).min(parent_size)).filter(|&width| width >= 1)?;
        let (x, row_start) = (me % width, me / width * width);
        Some([
            [row_start, 1, width.min(parent_size - row_start)],
            [x, width, (parent_size - x - 1) / width + 1],
        ])
    };
    // SAFETY: the crate's terms.
    unsafe { split(call, parent, orders, choose) }
}

/// From this PE's rank in the parent and the parent's size, `choose` gives each team's start, stride and size.
unsafe fn split<const N: usize>(
    call: Call,
    parent: TeamHandle,
    orders: [Order; N],
    choose: impl FnOnce(i64, i64) -> Option<[[i64; 3]; N]>,
) -> i32 {
    let world = call.enter(Level::Resources, format_args!(""));
    // SAFETY: the crate's terms.
    let configs = orders.map(|order| unsafe {
        call.give(order.team, "the pointer for the new team", TeamHandle::INVALID);
        if wants_contexts(call, order.mask) {
            call.required(order.config, "config").read()
        } else {
            TeamConfig::default()
        }
    });
    let Some(parent) = world.teams.find(call, parent) else { return 1 };
    let members = parent.group.members();
    let Some(triplets) = choose(parent.group.rank() as i64, members.len() as i64) else { return 1 };
    let Some(first_tag) = agree_on_tags(call, world, &parent.group) else { return 1 };
    for (index, [start, stride, size]) in triplets.into_iter().enumerate() {
        let members: Vec<_> = (0..size).map(|rank| members[(start + rank * stride) as usize]).collect();
        if members.contains(&world.me) {
            let group = Group::of_team(call, world, members, first_tag + index as u64);
            // SAFETY: as above.
            unsafe { orders[index].team.write(world.teams.add(group, configs[index])) };
        }
    }
    0
}

/// The first of two tags that no other split has, unless some PE of the parent has too many teams.
fn agree_on_tags(call: Call, world: &World, parent: &Group) -> Option<u64> {
    let mut proposal = 0;
    if lock(&world.teams.by_handle).0.len() + 2 > MAX_TEAMS {
        proposal = u64::MAX;
    } else if parent.rank() == 0 {
        proposal = u64::from(world.me + 1) << 33
            | u64::from(world.teams.splits.fetch_add(1, Ordering::Relaxed)) << 1;
    }
    let place = &raw mut proposal;
    // SAFETY: it is one number, which is reduced in place.
    unsafe { Collective::new(call, world, parent).reduce_anywhere(place, place, 1, combine::max()) };
    (proposal != u64::MAX).then_some(proposal)
}

pub(crate) fn destroy(call: Call, handle: TeamHandle) {
    let world = call.enter(Level::Resources, format_args!(""));
    if handle == TeamHandle::WORLD || handle == TeamHandle::SHARED {
        call.fail("a predefined team cannot be destroyed");
    }
    if let Some(team) = world.teams.find(call, handle) {
        contexts::destroy_all(call, world, |owner| owner == handle);
        lock(&world.teams.by_handle).0.remove(&handle);
        team.group.dissolve(world);
    }
}
