//! Floods, and the cap on unexpected messages.

use doorbell::{Counter, ErrorKind, Match, Stall};

use crate::job::{MEMORY_FIGURES, is_emulated, job, memory};
use crate::{failure, pattern};

#[test]
fn a_flood_stays_under_the_cap_and_arrives_in_order() {
    const CAP: usize = 8 << 20;
    job(4).set("UNEXPECTED_LIMIT", "8M").stalling().partly_needs_real_cpu(MEMORY_FIGURES).run(|rank| {
        let len = |sender: usize| [0, 8, 1024, 8192][sender];
        let count = |sender: usize| if sender == 1 { 100_000 } else { 3 * CAP / len(sender) };
        let message = |sender: usize, number: usize| vec![number as u64; len(sender) / 8];
        if rank.number != 0 {
            let (to, me) = (rank.greet(0), rank.number);
            let sends: Vec<_> =
                (0..count(me)).map(|number| rank.post_send(to, 1, message(me, number))).collect();
            return sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
        }
        let (before, senders) = (memory("RssAnon"), [1, 2, 3].map(|sender| rank.greet(sender)));
        while !matches!(rank.stall(), Some(Stall::Receiving(_))) {
            rank.idle(1);
        }
        rank.idle(50);
        let grown = memory("RssAnon") - before;
        assert!(is_emulated() || (CAP / 16..CAP + (512 << 10)).contains(&grown), "grew by {grown}");
        for (sender, peer) in (1..).zip(senders) {
            let mut got = message(sender, 0);
            for number in 0..count(sender) {
                rank.recv(Match::tag(1).from(peer), &mut got).unwrap();
                assert!(got == message(sender, number));
            }
        }
    });
}

#[test]
fn the_last_of_a_hundred_thousand_messages_can_be_received_first() {
    job(2).run(|rank| {
        // Together they are beyond the default cap, so the later ones are only announced.
        let (peer, count, bytes): (_, _, std::sync::Arc<[u8]>) =
            (rank.other(), 100_000, pattern(2500, 1).into());
        if rank.number == 0 {
            let sends: Vec<_> = (0..count).map(|tag| rank.post_send(peer, tag, bytes.clone())).collect();
            sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
            return assert!((1..count / 2).contains(&rank.counters().get(Counter::Announced)));
        }
        let mut got = vec![0u8; bytes.len()];
        for tag in [count - 1].into_iter().chain(0..count - 1) {
            assert_eq!(rank.recv(tag, &mut got).unwrap().tag, tag);
            assert!(got == *bytes);
        }
        assert!(memory("VmHWM") < 280 << 20);
    });
}

#[test]
fn a_stall_names_its_limit_and_starves_no_other_peer() {
    job(3).set("UNEXPECTED_LIMIT", "64k").noticing("have filled DOORBELL_UNEXPECTED_LIMIT=64KiB").run(
        |rank| {
            let mut number = [0u64];
            match rank.number {
                0 => {
                    let flooder = rank.greet(1);
                    while rank.stall() != Some(Stall::Receiving(flooder)) {
                        rank.idle(1);
                    }
                    rank.idle(2500);
                    let other = rank.greet(2);
                    for (peer, expected) in [other, flooder]
                        .into_iter()
                        .flat_map(|peer| (0..1000).map(move |expected| (peer, expected)))
                    {
                        rank.recv(Match::tag(1).from(peer), &mut number).unwrap();
                        assert_eq!(number, [expected]);
                    }
                }
                _ => {
                    let to = rank.greet(0);
                    (0..1000u64).for_each(|number| rank.send(to, 1, &[number]).unwrap());
                }
            }
        },
    );
}

#[test]
fn long_messages_cross_while_both_directions_are_full() {
    job(2).run(|rank| {
        let (peer, me) = (rank.other(), rank.number as u64);
        let length = |number: u64| [100, 9000, 300_000][number as usize % 3];
        let sends: Vec<_> = (0..150)
            .map(|number| rank.post_send(peer, number, pattern(length(number), number + me)))
            .collect();
        for number in (0..150).rev() {
            let mut got = vec![0u8; length(number)];
            rank.recv(number, &mut got).unwrap();
            assert!(got == pattern(got.len(), number + 1 - me));
        }
        sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
    });
}

#[test]
fn a_full_table_of_requests_is_an_error_that_loses_nothing() {
    job(1).set("MAX_REQUESTS", "2").run(|rank| {
        let [first, second, third] = [1, 2, 3].map(|byte| rank.post_recv(1, vec![byte as u8]));
        let refused = rank.wait(third).unwrap_err();
        assert_eq!((refused.error.kind(), refused.buffer), (ErrorKind::TooManyRequests, vec![3]));
        rank.cancel(&second);
        assert_eq!(failure(rank.wait(second)), ErrorKind::Cancelled);
        let me = rank.peer(0);
        rank.send(me, 1, "x").unwrap();
        assert_eq!(rank.wait(first).unwrap().0, b"x");
    });
}
