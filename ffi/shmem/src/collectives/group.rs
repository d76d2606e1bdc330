//! The PEs of a team or an active set, arranged by host.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use doorbell::Access;
use doorbell::raw::Extents;
use doorbell::raw::barrier::{Arrivals, Party};

use super::Collective;
use super::circle::Scratch;
use crate::call::Call;
use crate::lock;
use crate::world::World;

/// The most teams that a PE belongs to at once.
pub(crate) const MAX_TEAMS: usize = 4096;

/// The most PEs that count their arrivals in one word. More make a tree of such cells.
const RADIX: usize = 8;

/// A cell's word has a pair of cache lines in its leader's annex. A team's tree is at most seven high.
const CELL_LEN: usize = 128;
pub(crate) const ANNEX_LEN: usize = 8 * MAX_TEAMS * CELL_LEN;

/// The active sets that are remembered.
const ACTIVE_SETS: usize = 64;

/// This PE's part in one level of a team's barrier on its host.
pub(super) struct Cell {
    pub(super) party: Party<'static>,
    /// This PE stands for the cell at the next level, or among the hosts.
    pub(super) leads_on: bool,
    /// Its offset in the annex, if that is this PE's.
    own_offset: Option<usize>,
}

pub(crate) struct Group {
    /// The number in the world of each rank. They rise or fall.
    members: Vec<u32>,
    rank: usize,
    /// That of its messages. Collectives follow each other in the same order everywhere, and so do these.
    pub(super) tag: u64,
    /// The ranks, host by host, and where in that each host starts and the last one ends.
    by_host: Vec<u32>,
    host_starts: Vec<usize>,
    leaders: Vec<u32>,
    /// For each rank: its host, and its place on that.
    places: Vec<(u32, u32)>,
    /// From the bottom up. Only a team has any, since they must be agreed on.
    cells: Option<Vec<Cell>>,
    broadcasts: AtomicU32,
    pub(super) scratch: Mutex<Scratch>,
}

impl Group {
    fn new(world: &World, members: Vec<u32>, tag: u64) -> Self {
        let rank = members.iter().position(|&pe| pe == world.me).expect("this PE is a member");
        let host_of = |rank: u32| world.hosts[members[rank as usize] as usize];
        let mut by_host: Vec<u32> = (0..members.len() as u32).collect();
        by_host.sort_by_key(|&rank| host_of(rank));
        let (mut host_starts, mut leaders, mut places) = (vec![0], Vec::new(), vec![(0, 0); members.len()]);
        for (host, ranks) in by_host.chunk_by(|&a, &b| host_of(a) == host_of(b)).enumerate() {
            (0..).zip(ranks).for_each(|(place, &rank)| places[rank as usize] = (host as u32, place));
            host_starts.push(host_starts[host] + ranks.len());
            leaders.push(ranks[0]);
        }
        Self {
            members,
            rank,
            tag,
            by_host,
            host_starts,
            leaders,
            places,
            cells: None,
            broadcasts: AtomicU32::new(0),
            scratch: Mutex::default(),
        }
    }

    pub(crate) fn for_startup(world: &World) -> Self {
        Self::new(world, (0..world.size()).collect(), 0)
    }

    /// It is collective among the members.
    pub(crate) fn of_team(call: Call, world: &World, members: Vec<u32>, tag: u64) -> Self {
        let mut group = Self::new(world, members, tag);
        let ((neighbours, me), mut cells) = (group.neighbours(), Vec::new());
        let strides = std::iter::successors(Some(1), |stride| Some(stride * RADIX));
        for stride in strides.take_while(|&stride| stride < neighbours.len() && me.is_multiple_of(stride)) {
            let first = me / (stride * RADIX) * (stride * RADIX);
            let ranks: Vec<_> = neighbours[first..].iter().copied().step_by(stride).take(RADIX).collect();
            let is_top = stride * RADIX >= neighbours.len() && !group.has_several_hosts();
            cells.extend(
                (ranks.len() > 1)
                    .then(|| group.join_cell(call, world, &ranks, (me - first) / stride, is_top)),
            );
        }
        group.cells = Some(cells);
        group
    }

    fn join_cell(&self, call: Call, world: &World, ranks: &[u32], me: usize, is_top: bool) -> Cell {
        let annex = world.annex(call, self.members[ranks[0] as usize]);
        let arrivals = |offset: u64| {
            assert!(
                (offset as usize) < ANNEX_LEN && (offset as usize).is_multiple_of(CELL_LEN),
                "a cell lies in the annex"
            );
            // SAFETY: the annex stays mapped for longer than any group lives, and is used only for these.
            unsafe { &*annex.add(offset as usize).cast::<Arrivals>() }
        };
        let own_offset =
            (me == 0).then(|| lock(&world.groups.cells).take(CELL_LEN, 1).expect("teams are limited"));
        let mut terms = own_offset.map_or([0; 2], |offset| [offset as u64, arrivals(offset as u64).count()]);
        // SAFETY: those are the bytes of the array.
        unsafe {
            Collective::new(call, world, self).circle((ranks, me)).broadcast(
                0,
                terms.as_mut_ptr().cast(),
                size_of_val(&terms),
            )
        };
        Cell {
            party: Party::new(arrivals(terms[0]), ranks.len() as u32, terms[1]),
            leads_on: me == 0 && !is_top,
            own_offset,
        }
    }

    /// Gives back the words of its barrier.
    pub(crate) fn dissolve(&self, world: &World) {
        for offset in self.cells.iter().flatten().filter_map(|cell| cell.own_offset) {
            lock(&world.groups.cells).give(offset..offset + CELL_LEN);
        }
    }

    pub(crate) fn members(&self) -> &[u32] {
        &self.members
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn rank_of(&self, pe: u32) -> Option<usize> {
        let rises = self.members.first() <= self.members.last();
        self.members.binary_search_by(|member| if rises { member.cmp(&pe) } else { pe.cmp(member) }).ok()
    }

    #[inline(always)]
    pub(super) fn cells(&self) -> Option<&[Cell]> {
        self.cells.as_deref()
    }

    /// Returns how many there were before. One thread at a time uses a group.
    pub(super) fn count_broadcast(&self) -> u32 {
        let before = self.broadcasts.load(Ordering::Relaxed);
        self.broadcasts.store(before.wrapping_add(1), Ordering::Relaxed);
        before
    }

    pub(super) fn has_several_hosts(&self) -> bool {
        self.leaders.len() > 1
    }

    pub(super) fn place_of(&self, rank: usize) -> (usize, usize) {
        (self.places[rank].0 as usize, self.places[rank].1 as usize)
    }

    pub(super) fn ranks_on(&self, host: usize) -> &[u32] {
        &self.by_host[self.host_starts[host]..self.host_starts[host + 1]]
    }

    /// This and the next two give some ranks, and this PE's place among them.
    pub(super) fn by_host(&self) -> (&[u32], usize) {
        let (host, place) = self.place_of(self.rank);
        (&self.by_host, self.host_starts[host] + place)
    }

    pub(super) fn neighbours(&self) -> (&[u32], usize) {
        let (host, place) = self.place_of(self.rank);
        (self.ranks_on(host), place)
    }

    pub(super) fn leaders(&self) -> Option<(&[u32], usize)> {
        let (host, place) = self.place_of(self.rank);
        (place == 0).then_some((&self.leaders, host))
    }
}

/// An active set's start, log stride and size, and the place of its work array.
type SetName = ([i32; 3], (usize, usize));

/// What a PE's groups have in common.
pub(crate) struct Groups {
    /// The free parts of its annex.
    cells: Mutex<Extents>,
    active_sets: Mutex<BTreeMap<SetName, Arc<Group>>>,
}

impl Groups {
    pub(crate) fn new() -> Self {
        let mut cells = Extents::default();
        cells.give(0..ANNEX_LEN);
        Self { cells: Mutex::new(cells), active_sets: Mutex::default() }
    }

    /// Threads may use one set at once with different work arrays, so the array is part of the tag.
    pub(super) fn active_set(&self, call: Call, world: &World, set: [i32; 3], sync: *mut i64) -> Arc<Group> {
        world.space.require(call, sync, size_of::<i64>(), Access::WRITE);
        let (name, mut known) =
            ((set, world.space.locate(sync.addr(), 1).unwrap_or_default()), lock(&self.active_sets));
        if let Some(group) = known.get(&name) {
            return group.clone();
        }
        let [start, log_stride, size] = set.map(i64::from);
        let member = |rank: i64| start + (rank << log_stride.clamp(0, 31));
        let describe =
            format_args!("the active set with start {start}, log stride {log_stride} and size {size}");
        if start < 0 || log_stride < 0 || size < 1 || member(size - 1) >= world.size().into() {
            call.fail(format_args!("{describe} does not lie within the {} PEs", world.size()));
        }
        let (members, mut tag) =
            ((0..size).map(|rank| member(rank) as u32).collect::<Vec<_>>(), DefaultHasher::new());
        if !members.contains(&world.me) {
            call.fail(format_args!("this PE is not in {describe}"));
        }
        name.hash(&mut tag);
        if known.len() == ACTIVE_SETS {
            known.clear();
        }
        known.entry(name).or_insert(Arc::new(Group::new(world, members, tag.finish() | 1 << 63))).clone()
    }
}
