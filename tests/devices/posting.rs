//! How many work requests and doorbells traffic takes, and on which device.

use std::time::Duration;

use doorbell::{Access, Atomic, AtomicOp, Remote};

use crate::pair::{MIB, Pair, check_message, connect, open, pattern, settle, until};
use crate::stand_in::{TWO, count, growth, with_devices};

/// A doorbell costs far more than a call of the library, however that was compiled.
const SLOW: &str = "a lid=1 doorbell=50; b lid=2";

#[test]
fn a_leg_of_a_small_ping_pong_is_one_inline_request() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        pair.ping_pong(8);
        let [requests, doorbells, inline, signalled] =
            growth(["work_requests", "doorbells", "inline", "signalled"], || {
                (0..500).for_each(|_| pair.ping_pong(8));
            });
        assert_eq!([requests, doorbells, inline], [1000; 3]);
        assert!((1..=50).contains(&signalled), "{signalled}");
    });
}

#[test]
fn a_posted_stream_is_coalesced_and_keeps_its_order() {
    with_devices(SLOW, &[], || {
        let mut pair = Pair::new("a", "b");
        pair.ping_pong(8);
        let Pair { a, b, to_b, .. } = &mut pair;
        let receives: Vec<_> = (0..2000).map(|_| b.post_recv(1, vec![0u64])).collect();
        let [requests] = growth(["work_requests"], || {
            let sends: Vec<_> = (0..2000u64).map(|number| a.post_send(*to_b, 1, vec![number])).collect();
            until(|| a.progress().is_ok() & b.test(receives.last().unwrap()));
            sends.into_iter().for_each(|send| _ = a.wait(send).unwrap());
        });
        assert!(requests <= 200, "{requests}");
        assert!(receives.into_iter().map(|receive| b.wait(receive).unwrap().0[0]).eq(0..2000));
    });
}

#[test]
fn posted_atomics_are_coalesced_too() {
    with_devices(SLOW, &[], || {
        let mut pair = Pair::new("a", "b");
        pair.ping_pong(8);
        let Pair { a, b, to_b, .. } = &mut pair;
        let region = b.domain().region(8, Access::READ_WRITE).unwrap();
        let (remote, increment) = (Remote::by_key(*to_b, region.key()), Atomic::u64(AtomicOp::Add, 1));
        let mut fetches = Vec::new();
        let [requests] = growth(["work_requests"], || {
            fetches.extend((0..50).map(|_| a.post_fetch(&remote, 0, increment)))
        });
        assert!(requests <= 25, "{requests}");
        until(|| b.progress().is_ok() & a.test(fetches.last().unwrap()));
        assert!(fetches.into_iter().map(|fetch| a.wait(fetch).unwrap().1).eq(0..50));
    });
}

#[test]
fn posted_sends_with_pauses_between_them_leave_at_once() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        pair.ping_pong(8);
        let mut sends = Vec::new();
        for len in [8, 8, 1000, 8] {
            // Longer than a path can count as busy, with the slowest of cycle counters.
            std::thread::sleep(Duration::from_millis(60));
            let posted =
                growth(["work_requests"], || sends.push(pair.a.post_send(pair.to_b, 1, pattern(len))));
            assert_eq!(posted, [1], "{len} bytes");
            let mut bytes = vec![0u8; len];
            pair.b.recv(1, &mut bytes).unwrap();
            assert_eq!(bytes, pattern(len));
        }
        sends.into_iter().for_each(|send| _ = pair.a.wait(send).unwrap());
    });
}

#[test]
fn a_long_eager_message_is_several_requests_to_a_doorbell() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        pair.ping_pong(128 << 10);
        let [requests, doorbells, reads] =
            growth(["work_requests", "doorbells", "rdma_reads"], || pair.send(128 << 10));
        assert!(reads == 0 && requests >= 16 && doorbells * 4 <= requests, "{requests} to {doorbells}");
    });
}

#[test]
fn senders_keep_to_their_share_of_the_queue_of_a_peer_that_does_not_poll() {
    with_devices(TWO, &[], || {
        let mut idle = open("b verbs_receives=128");
        let mut senders = [(); 3].map(|()| {
            let mut sender = open("a");
            let (to_idle, _) = connect(&mut sender, &mut idle).unwrap();
            check_message((&mut sender, to_idle), &mut idle, 8);
            settle(&mut sender, &mut idle);
            (sender, to_idle, Vec::new())
        });
        for (sender, to_idle, sends) in &mut senders {
            let [requests] = growth(["work_requests"], || {
                for _ in 0..200 {
                    sends.push(sender.post_send(*to_idle, 2, pattern(8000)));
                    sender.progress().unwrap();
                }
            });
            assert!((1..=128 / 4).contains(&requests), "{requests}");
        }
        assert_eq!(count("not_ready"), 0);

        // Nor does it hold up what they send to others.
        let (mut other, sender) = (open("b"), &mut senders[0].0);
        let (to_other, _) = connect(sender, &mut other).unwrap();
        check_message((sender, to_other), &mut other, 200_000);

        for _ in 0..600 {
            let receive = idle.post_recv(2, vec![0u8; 8000]);
            until(|| senders.iter_mut().all(|(sender, ..)| sender.progress().is_ok()) & idle.test(&receive));
            assert!(idle.wait(receive).unwrap().0 == pattern(8000));
        }
        for (sender, _, sends) in &mut senders {
            sends.drain(..).for_each(|send| _ = sender.wait(send).unwrap());
        }
        assert_eq!(count("not_ready"), 0);
    });
}

#[test]
fn long_messages_are_striped_evenly_and_short_ones_keep_to_the_first_device() {
    with_devices("a lid=1; b lid=2; c lid=3 fabric=x; d lid=4 fabric=x", &[], || {
        let mut pair = Pair::over(&["verbs"; 2], "a,c", "b,d");
        let mut shares = |len, times| {
            let [a, b, c, d] = growth(["bytes:a", "bytes:b", "bytes:c", "bytes:d"], || {
                (0..times).for_each(|_| pair.send(len));
            });
            (a + b, c + d)
        };
        for len in [8, 4000, 20_000, 200_000] {
            let (first, second) = shares(len, 50);
            assert!(first >= 50 * len as u64 && second == 0, "{len}: {first} and {second}");
        }
        for len in [300_000, MIB, 3 * MIB, 8 * MIB] {
            let (first, second) = shares(len, 1);
            assert!(first.min(second) >= len as u64 * 2 / 5, "{len}: {first} and {second}");
        }
        pair.check_everything();
    });
}
