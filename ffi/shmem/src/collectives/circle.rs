//! The algorithms, each among a flat circle of PEs. All take a logarithmic number of steps, except the all-to-all
//! of long blocks, which sends each block once.

use std::ops::Range;
use std::ptr::null_mut;

use doorbell::raw::{Buffer, Piece};

use super::Collective;
use super::combine::Combine;

/// From this many bytes on, each PE reduces only a share of them.
pub(super) const LONG_REDUCTION: usize = 16 << 10;

/// A long reduction goes in chunks that stay in the cache: this much for each PE, up to so many PEs.
const CHUNK_FOR_EACH: usize = 256 << 10;
const CHUNK_SHARES: usize = 16;

/// An all-to-all among this many PEs or more passes blocks on, if they are at most so long.
const RELAYING_PES: usize = 4;
const RELAYED_BLOCK: usize = 256;

/// A group keeps no larger buffer between calls.
const KEPT: usize = 4 << 20;

/// The buffers of one group.
#[derive(Default)]
pub(crate) struct Scratch {
    bytes: Vec<u128>,
    pieces: [Vec<Piece>; 2],
    pub(super) packed: Vec<u128>,
    pub(super) bounds: Vec<usize>,
}

// SAFETY: the pieces mean nothing between calls.
unsafe impl Send for Scratch {}

impl Scratch {
    pub(super) fn trim(&mut self) {
        self.packed.shrink_to(KEPT / size_of::<u128>());
    }
}

/// At least `len` bytes, aligned for any element.
pub(super) fn room(buffer: &mut Vec<u128>, len: usize) -> *mut u8 {
    buffer.reserve_exact(len.div_ceil(size_of::<u128>()));
    buffer.as_mut_ptr().cast()
}

/// An array with a block for each rank.
#[derive(Clone, Copy)]
pub(super) enum Blocks<'a> {
    Equal(*mut u8, usize),
    /// With the offset of each block, and of the end.
    Unequal(*mut u8, &'a [usize]),
}

impl Blocks<'_> {
    pub(super) fn of(self, ranks: Range<usize>) -> Piece {
        let (array, [start, end]) = match self {
            Self::Equal(array, len) => (array, [ranks.start, ranks.end].map(|rank| rank.saturating_mul(len))),
            Self::Unequal(array, bounds) => (array, [ranks.start, ranks.end].map(|rank| bounds[rank])),
        };
        piece(array, start..end)
    }
}

fn piece(array: *const u8, range: Range<usize>) -> Piece {
    Piece { start: array.cast_mut().wrapping_add(range.start), len: range.len() }
}

/// The powers of two below `size`: how far away a PE's partner is in each step.
pub(crate) fn distances(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|power| 1 << power)
}

/// Some ranks of a group, among which this PE is at the place `me`.
#[derive(Clone, Copy)]
pub(super) struct Circle<'a> {
    pub(super) collective: Collective<'a>,
    pub(super) ranks: &'a [u32],
    pub(super) me: usize,
}

/// A place in a circle, with the bytes that go there or come from there.
type Leg<'a> = Option<(usize, &'a [Piece])>;

impl Circle<'_> {
    fn ahead(self, distance: usize) -> usize {
        let place = self.me + distance;
        place.checked_sub(self.ranks.len()).unwrap_or(place)
    }

    fn behind(self, distance: usize) -> usize {
        self.ahead(self.ranks.len() - distance)
    }

    #[inline(always)]
    unsafe fn exchange(self, out: Leg<'_>, into: Leg<'_>) {
        let Collective { call, world, group, until } = self.collective;
        let prepare = |(place, pieces): (usize, &[Piece])| {
            let (buffer, len) = match *pieces {
                [Piece { start, len }] if len < 4096 => (Buffer::contiguous(start, len), len),
                [Piece { start, len }] => (Buffer::contiguous(world.space.for_engine(start, len), len), len),
                _ => (
                    Buffer::scattered(pieces).expect("they lie in one array"),
                    pieces.iter().map(|piece| piece.len).sum(),
                ),
            };
            (group.members()[self.ranks[place] as usize], buffer, len)
        };
        // SAFETY: the caller's promise of the pieces.
        unsafe {
            world.fabric.exchange(
                call,
                (group.tag, until),
                out.map(prepare).map(|(pe, buffer, _)| (pe, buffer)),
                into.map(prepare),
            )
        };
    }

    unsafe fn swap(self, partner: usize, out: Piece, into: Piece) {
        // SAFETY: the caller's promise.
        unsafe { self.exchange(Some((partner, &[out])), Some((partner, &[into]))) };
    }

    unsafe fn send(self, to: usize, bytes: Piece) {
        // SAFETY: the caller's promise.
        unsafe { self.exchange(Some((to, &[bytes])), None) };
    }

    unsafe fn receive(self, from: usize, bytes: Piece) {
        // SAFETY: the caller's promise.
        unsafe { self.exchange(None, Some((from, &[bytes]))) };
    }

    /// By dissemination.
    pub(super) fn sync(self) {
        let nothing = &[piece(null_mut(), 0..0)][..];
        for distance in distances(self.ranks.len()) {
            // SAFETY: there are no bytes.
            unsafe {
                self.exchange(Some((self.behind(distance), nothing)), Some((self.ahead(distance), nothing)))
            };
        }
    }

    /// Down a binomial tree.
    pub(super) unsafe fn broadcast(self, root: usize, bytes: *mut u8, len: usize) {
        let (size, bytes, from_root) = (self.ranks.len(), piece(bytes, 0..len), self.behind(root));
        let to_parent = if from_root == 0 { usize::MAX } else { 1 << from_root.trailing_zeros() };
        // SAFETY: the caller's promise.
        unsafe {
            if from_root != 0 {
                self.receive(self.behind(to_parent), bytes);
            }
            let children =
                distances(size).rev().filter(|&distance| distance < to_parent && from_root + distance < size);
            children.for_each(|distance| self.send(self.ahead(distance), bytes));
        }
    }

    /// Bruck's algorithm: in each step a PE passes on all that it has. At first it has the blocks that it `owns`.
    pub(super) unsafe fn gather<'r>(
        self,
        blocks: Blocks<'_>,
        owns: impl Fn(usize) -> &'r [u32],
        scratch: &mut Scratch,
    ) {
        for distance in distances(self.ranks.len()) {
            let count = distance.min(self.ranks.len() - distance);
            for (pieces, first) in scratch.pieces.iter_mut().zip([0, distance]) {
                pieces.clear();
                for &rank in (first..first + count).flat_map(|step| owns(self.ahead(step))) {
                    let block = blocks.of(rank as usize..rank as usize + 1);
                    match pieces.last_mut() {
                        Some(last) if last.start.wrapping_add(last.len) == block.start => {
                            last.len += block.len
                        }
                        _ => pieces.push(block),
                    }
                }
            }
            let [out, into] = &scratch.pieces;
            // SAFETY: the caller's promise of all the blocks.
            unsafe { self.exchange(Some((self.behind(distance), out)), Some((self.ahead(distance), into))) };
        }
    }

    /// Every PE gets the same bits, since each pair combines in the same order.
    pub(super) unsafe fn reduce(
        self,
        dest: *mut u8,
        source: *const u8,
        len: usize,
        combine: Combine<u8>,
        scratch: &mut Scratch,
    ) {
        let chunk = CHUNK_FOR_EACH * self.ranks.len().min(CHUNK_SHARES);
        let incoming = room(&mut scratch.bytes, len.min(chunk));
        for start in (0..).map(|index| index * chunk).take_while(|&start| start < len) {
            // SAFETY: the caller's promise, and the chunk lies within the arrays.
            unsafe {
                self.reduce_chunk(
                    dest.add(start),
                    source.add(start),
                    incoming,
                    chunk.min(len - start),
                    combine,
                )
            };
        }
    }

    /// Recursive doubling, or for long arrays Rabenseifner's halving and doubling. Both need a power of two, so the
    /// first PEs pair off until that many are left.
    unsafe fn reduce_chunk(
        self,
        dest: *mut u8,
        mut ours: *const u8,
        incoming: *mut u8,
        len: usize,
        combine: Combine<u8>,
    ) {
        let players = 1 << self.ranks.len().ilog2();
        let pairs = self.ranks.len() - players;
        let (is_paired, place_of) = (self.me < 2 * pairs, |player: usize| player + player.min(pairs));
        let player = if is_paired { self.me / 2 } else { self.me - pairs };
        // SAFETY: the caller's promise of three arrays, within which every range lies.
        unsafe {
            if is_paired && self.me % 2 == 1 {
                self.send(self.me - 1, piece(ours, 0..len));
                return self.receive(self.me - 1, piece(dest, 0..len));
            } else if is_paired {
                self.receive(self.me + 1, piece(incoming, 0..len));
                combine.apply(dest, ours, incoming, len);
                ours = dest;
            } else if players == 1 {
                return dest.copy_from(ours, len);
            }
            let share = |steps: usize, player: usize| share_of(len, combine.element_len(), steps, player);
            let halves = len >= LONG_REDUCTION;
            for (step, distance) in distances(players).enumerate() {
                let [kept, given] = [player, player ^ distance]
                    .map(|player| share(if halves { step + 1 } else { 0 }, player));
                self.swap(place_of(player ^ distance), piece(ours, given), piece(incoming, 0..kept.len()));
                let (own, theirs) = (ours.add(kept.start), incoming.cast_const());
                let (lower, higher) = if player & distance == 0 { (own, theirs) } else { (theirs, own) };
                combine.apply(dest.add(kept.start), lower, higher, kept.len());
                ours = dest;
            }
            for distance in distances(players).rev().filter(|_| halves) {
                let [kept, given] =
                    [player, player ^ distance].map(|player| share(distance.ilog2() as usize + 1, player));
                self.swap(place_of(player ^ distance), piece(dest, kept), piece(dest, given));
            }
            if is_paired {
                self.send(self.me + 1, piece(dest, 0..len));
            }
        }
    }

    /// Both arrays have a block of `len` bytes for each rank of the group, which is the whole circle.
    pub(super) unsafe fn all_to_all(
        self,
        dest: *mut u8,
        source: *const u8,
        len: usize,
        scratch: &mut Scratch,
    ) {
        let size = self.ranks.len();
        let block = |array: *const u8, place: usize| {
            Blocks::Equal(array.cast_mut(), len)
                .of(self.ranks[place] as usize..self.ranks[place] as usize + 1)
        };
        // SAFETY: the caller's promise, and the scratch has room for the blocks and for half of them twice.
        unsafe {
            if len == 0 {
                return;
            } else if size < RELAYING_PES || len > RELAYED_BLOCK {
                block(dest, self.me).start.copy_from(block(source, self.me).start, len);
                for (to, from) in (1..size).map(|distance| (self.ahead(distance), self.behind(distance))) {
                    self.exchange(Some((to, &[block(source, to)])), Some((from, &[block(dest, from)])));
                }
                return;
            }
            // Bruck again. Slot i holds the block that has i places to go, and each step moves it by one bit of i.
            let slots = room(&mut scratch.bytes, 2 * size * len);
            let (slot, out, into) = (
                |index: usize| slots.add(index * len),
                slots.add(size * len),
                slots.add((size + size / 2) * len),
            );
            (0..size).for_each(|index| slot(index).copy_from(block(source, self.ahead(index)).start, len));
            for distance in distances(size) {
                let moving = || (0..size).filter(|index| index & distance != 0).zip((0..).step_by(len));
                moving().for_each(|(index, offset)| out.add(offset).copy_from(slot(index), len));
                let [out_leg, into_leg] = [out, into].map(|array| [piece(array, 0..moving().count() * len)]);
                self.exchange(
                    Some((self.ahead(distance), &out_leg)),
                    Some((self.behind(distance), &into_leg)),
                );
                moving().for_each(|(index, offset)| slot(index).copy_from(into.add(offset), len));
            }
            (0..size).for_each(|index| block(dest, self.behind(index)).start.copy_from(slot(index), len));
        }
    }
}

/// The bytes that a player is left with after so many halvings, each by the next bit of its number.
fn share_of(len: usize, element_len: usize, steps: usize, player: usize) -> Range<usize> {
    (0..steps).fold(0..len, |range, step| {
        let middle = range.start + range.len() / element_len / 2 * element_len;
        if player >> step & 1 == 0 { range.start..middle } else { middle..range.end }
    })
}
