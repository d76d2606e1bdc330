//! What is registered with a device, and for how long.

use doorbell::{Access, Counter, ErrorKind};

use crate::pair::{MIB, Pair, carry, pattern, serving, settle, shared};
use crate::stand_in::{TWO, count, growth, with_devices};

fn moved_directly(pair: &Pair) -> u64 {
    pair.a.counters().get(Counter::BytesDirect) + pair.b.counters().get(Counter::BytesDirect)
}

#[test]
fn shared_buffers_are_registered_once_and_until_they_are_dropped() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        let before = count("live_regions");
        // Later buffers may have the addresses of earlier ones.
        for len in [MIB, MIB - 1, 64 << 10] {
            let (bytes, direct) = (pattern(len), moved_directly(&pair));
            let mut buffers = (shared(&pair.a, &bytes), pair.b.domain().alloc(len).unwrap());
            for expected in [2, 0, 0] {
                let (made, reads) = (count("registrations"), count("rdma_reads"));
                buffers.1.fill(0);
                buffers = carry((&mut pair.a, pair.to_b), &mut pair.b, buffers.0, buffers.1);
                assert_eq!([count("registrations") - made, count("rdma_reads") - reads], [expected, 1]);
                assert!(buffers.1.to_vec() == bytes);
            }
            assert_eq!(moved_directly(&pair) - direct, 3 * len as u64);
            drop(buffers);
            assert_eq!(["live_regions", "stale_regions"].map(count), [before, 0]);
        }
    });
}

#[test]
fn other_memory_is_copied_or_registered_for_one_transfer() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        let before = count("live_regions");
        for (len, expected) in [(100_000, 0), (MIB, 2), (MIB, 2), (MIB + 1, 2)] {
            assert_eq!(growth(["registrations"], || pair.send(len)), [expected]);
            assert_eq!(["live_regions", "stale_regions"].map(count), [before, 0]);
        }
    });
}

#[test]
fn a_region_is_registered_once_and_until_it_is_dropped() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        let (before, source) = (count("live_regions"), shared(&pair.a, &pattern(MIB)));
        let (region, _) = pair.region(MIB);
        for expected in [1, 0, 0] {
            region.fill(0);
            let grown = growth(["registrations", "rdma_writes"], || {
                let remote = pair.attach(region.key());
                pair.a.put(&remote, 0, &*source).and_then(|()| pair.a.flush(pair.to_b)).unwrap();
            });
            assert!(grown == [expected, 16] && region.to_vec() == pattern(MIB), "{grown:?}");
        }
        assert_eq!(count("live_regions"), before + 2);
        drop((region, source));
        assert_eq!(["live_regions", "stale_regions"].map(count), [before, 0]);
    });
}

#[test]
fn puts_and_gets_complete_while_the_owner_makes_no_call() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        let region = pair.b.domain().register(None, vec![0u8; 3 * MIB], Access::READ_WRITE).unwrap();
        let remote = pair.attach(region.key());
        assert!(remote.is_direct());
        // More of them than the owner has receive buffers.
        for len in (1..300).chain([8192, 100_000, 3 * MIB]) {
            let (bytes, mut back) = (pattern(len), vec![0u8; len]);
            pair.a.put(&remote, 0, &bytes).and_then(|()| pair.a.flush(pair.to_b)).unwrap();
            pair.a.get(&remote, 0, &mut back).unwrap();
            assert!(region[..len].to_vec() == bytes && back == bytes, "{len} bytes have changed");
        }
    });
}

#[test]
fn a_handle_to_a_region_that_has_ended_touches_nothing() {
    with_devices(TWO, &[], || {
        for (len, is_put) in [(8, true), (8, false), (MIB, true), (MIB, false)] {
            let mut pair = Pair::new("a", "b");
            let region = pair.b.domain().register(None, vec![1u8; MIB], Access::READ_WRITE).unwrap();
            let remote = pair.attach(region.key());
            let (theirs, mut ours) = (region.into_inner(), vec![2u8; len]);
            let outcome = serving(&mut pair.b, || match is_put {
                true => pair.a.put(&remote, 0, &ours).and_then(|()| pair.a.flush(pair.to_b)),
                false => pair.a.get(&remote, 0, &mut ours),
            });
            let kind = outcome.unwrap_err().kind();
            // The device ends the connection, which a flush may learn of first.
            assert!(kind == ErrorKind::AccessDenied || is_put && kind == ErrorKind::PeerLost, "{kind:?}");
            settle(&mut pair.a, &mut pair.b);
            assert!(theirs == vec![1; MIB] && ours == vec![2; len]);
        }
        assert_eq!(count("stale_regions"), 0);
    });
}
