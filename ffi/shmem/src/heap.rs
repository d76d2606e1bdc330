//! The symmetric heap. Every PE makes the same calls, so each keeps its own books and finds the same offsets.

use std::collections::BTreeMap;
use std::ptr::null_mut;

use doorbell::raw::{Extents, print_notice};

use crate::call::{Call, Level};
use crate::collectives::Collective;
use crate::world::World;
use crate::{ending, lock};

/// Blocks share no cache line.
const GRAIN: usize = 64;

pub(crate) struct Heap {
    free: Extents,
    /// The length of each block, by its offset.
    blocks: BTreeMap<usize, usize>,
    /// From here on, nothing has ever been handed out.
    used_up_to: usize,
    has_run_out: bool,
}

impl Heap {
    pub(crate) fn new(len: usize) -> Self {
        let mut free = Extents::default();
        free.give(0..len);
        Self { free, blocks: BTreeMap::new(), used_up_to: 0, has_run_out: false }
    }

    fn take(&mut self, world: &World, size: usize, align: usize) -> Option<usize> {
        let len = size.checked_next_multiple_of(GRAIN);
        let Some((offset, len)) = len.and_then(|len| Some((self.free.take(len, align.max(GRAIN))?, len)))
        else {
            if !std::mem::replace(&mut self.has_run_out, true) && world.me == 0 {
                print_notice(format_args!(
                    "the symmetric heap has no room for {size} bytes: its longest free part has {} of its {}, \
                     which SHMEM_SYMMETRIC_SIZE sets",
                    self.free.longest(),
                    world.space.heap().len()
                ));
            }
            return None;
        };
        self.record(world, offset, len);
        Some(offset)
    }

    fn record(&mut self, world: &World, offset: usize, len: usize) {
        self.blocks.insert(offset, len);
        if offset + len > self.used_up_to {
            let dumped = |used: usize| used.next_multiple_of(1 << 20);
            if dumped(offset + len) > dumped(self.used_up_to) {
                world.space.dump_heap_up_to(dumped(offset + len));
            }
            self.used_up_to = offset + len;
        }
    }

    /// The offset and the length of a block.
    fn find(&self, call: Call, world: &World, block: *mut u8) -> (usize, usize) {
        let offset = block.addr().wrapping_sub(world.space.heap().addr());
        let len = self.blocks.get(&offset);
        (
            offset,
            *len.unwrap_or_else(|| {
                call.fail(format_args!("{block:p} is not a block of the symmetric heap, or was freed"))
            }),
        )
    }

    fn give_back(&mut self, (offset, len): (usize, usize)) {
        self.blocks.remove(&offset);
        self.free.give(offset..offset + len);
    }

    fn resize_in_place(
        &mut self,
        world: &World,
        (offset, len): (usize, usize),
        size: usize,
    ) -> Option<usize> {
        let end = offset.checked_add(size.checked_next_multiple_of(GRAIN)?)?;
        if end < offset + len {
            self.free.give(end..offset + len);
        } else if end > offset + len && !self.free.take_exactly(offset + len..end) {
            return None;
        }
        self.record(world, offset, end - offset);
        Some(offset)
    }
}

fn address(world: &World, offset: Option<usize>) -> *mut u8 {
    offset.map_or(null_mut(), |offset| world.space.heap().cast::<u8>().wrapping_add(offset))
}

pub(crate) fn allocate(call: Call, size: usize, align: usize) -> *mut u8 {
    let world = call.enter(Level::Resources, format_args!("{size} bytes"));
    if size == 0 {
        return null_mut();
    } else if !align.is_power_of_two() {
        call.fail(format_args!("the alignment {align} is not a power of two"));
    }
    let offset = (align <= world.space.heap_alignment()).then(|| lock(&world.heap).take(world, size, align));
    Collective::of_world(call, world).barrier();
    address(world, offset.flatten())
}

pub(crate) fn allocate_zeros(call: Call, size: usize) -> *mut u8 {
    let world = call.enter(Level::Resources, format_args!("{size} bytes"));
    if size == 0 {
        return null_mut();
    }
    let mut heap = lock(&world.heap);
    let (used_up_to, offset) = (heap.used_up_to, heap.take(world, size, GRAIN));
    drop(heap);
    if let Some(start) = offset {
        // SAFETY: the bytes lie in the new block. The rest of it has never been touched.
        unsafe { address(world, offset).write_bytes(0, size.min(used_up_to.saturating_sub(start))) };
    }
    Collective::of_world(call, world).barrier();
    address(world, offset)
}

pub(crate) fn resize(call: Call, block: *mut u8, size: usize) -> *mut u8 {
    if block.is_null() {
        return allocate(call, size, GRAIN);
    } else if size == 0 {
        free(call, block);
        return null_mut();
    }
    let world = call.enter(Level::Resources, format_args!("{block:p} to {size} bytes"));
    let old = lock(&world.heap).find(call, world, block);
    Collective::of_world(call, world).barrier();
    let mut heap = lock(&world.heap);
    let offset = heap.resize_in_place(world, old, size).or_else(|| {
        let offset = heap.take(world, size, GRAIN)?;
        // SAFETY: both blocks are in use, and the new one is longer.
        unsafe { address(world, Some(offset)).copy_from_nonoverlapping(block, old.1) };
        heap.give_back(old);
        Some(offset)
    });
    drop(heap);
    Collective::of_world(call, world).barrier();
    address(world, offset)
}

pub(crate) fn free(call: Call, block: *mut u8) {
    if ending::is_exiting() {
        return;
    }
    let world = call.enter(Level::Resources, format_args!("{block:p}"));
    if !block.is_null() {
        let old = lock(&world.heap).find(call, world, block);
        Collective::of_world(call, world).barrier();
        lock(&world.heap).give_back(old);
    }
}
