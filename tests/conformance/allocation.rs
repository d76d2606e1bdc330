//! Steady traffic allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use doorbell::{Access, Atomic, AtomicOp, Label, Match, Peer, Remote, SharedBuffer, Until};

use crate::job::{Rank, job};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only counts, and leaves the work to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(start, layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc_zeroed(layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

type Buffers = (Vec<u8>, SharedBuffer, Vec<u8>);

/// Every protocol once, with expected and unexpected arrivals.
fn round(
    rank: &mut Rank,
    peer: Peer,
    regions: &[Remote],
    (private, shared, mut incoming): Buffers,
) -> Buffers {
    let sends = (rank.post_send(peer, 1, private), rank.post_send(peer, 2, shared));
    for len in [8, 500, 30_000] {
        rank.send(peer, Label::tag(3).with_data(1).until(Until::Delivered), &incoming[..len]).unwrap();
    }
    for tag in [3, 3, 3, 2, 1] {
        let receive = rank.post_recv(Match::tag(tag).ignoring(1 << 40), incoming);
        incoming = rank.wait(receive).unwrap().0;
    }
    for region in regions {
        rank.put(region, 8, &incoming[..100])
            .and_then(|()| rank.fence(peer))
            .and_then(|()| rank.get(region, 8, &mut incoming[..100]))
            .unwrap();
        rank.fetch(region, 0, Atomic::u64(AtomicOp::Add, 1)).and_then(|_| rank.flush(peer)).unwrap();
    }
    (rank.wait(sends.0).unwrap().0, rank.wait(sends.1).unwrap().0, incoming)
}

#[test]
fn steady_traffic_allocates_nothing() {
    job(2).run(|rank| {
        let (_region, len) = (rank.domain().region_with_key(1, 4096, Access::READ_WRITE).unwrap(), 300_000);
        let (start, peer) = (ALLOCATIONS.get(), rank.meet());
        let regions = [rank.attach(peer, 1).unwrap(), Remote::by_key(peer, 1)];
        let mut buffers = (vec![0; len], rank.domain().alloc(len).unwrap(), vec![0; len]);
        // Part of connecting and mapping is left to the link's next chores.
        for _ in 0..3 {
            buffers = round(rank, peer, &regions, buffers);
            rank.idle(20);
        }
        let warm = ALLOCATIONS.get();
        let _buffers = (0..300).fold(buffers, |buffers, _| round(rank, peer, &regions, buffers));
        // Long enough for the rarest chore too.
        rank.idle(1100);
        assert!(warm > start, "connecting allocates, and the allocator sees that");
        assert_eq!(ALLOCATIONS.get(), warm);
        rank.meet();
    });
}
