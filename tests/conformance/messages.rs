//! Sends and receives of every kind.

use std::time::Duration;

use doorbell::raw::Completion;
use doorbell::{Counter, ErrorKind, Gather, Label, Match, Pack, Part, Received, Scatter, Unpack, Until};

use crate::job::job;
use crate::{failure, pattern};

/// Nothing, and a byte either side of each size at which something changes.
fn sizes() -> impl Iterator<Item = usize> {
    let thresholds = [
        1,
        4,
        8,
        16,
        32,
        48,
        64,
        128,
        1344,
        2112,
        4096,
        8192,
        8228,
        16 << 10,
        32 << 10,
        64 << 10,
        256 << 10,
        512 << 10,
    ];
    thresholds.into_iter().flat_map(|size| size - 1..=size + 1).chain([3_000_001])
}

#[test]
fn every_size_arrives_whole_whether_its_receive_is_early_or_late() {
    job(2).run(|rank| {
        let peer = rank.meet();
        assert_eq!(rank.paths(peer).unwrap(), rank.link.paths);
        for (len, is_late) in sizes().flat_map(|len| [(len, false), (len, true)]) {
            let expected = pattern(len, len as u64);
            if rank.number == 0 {
                rank.recv(0, &mut [0u8; 0]).unwrap();
                rank.send(peer, 1, &expected).unwrap();
                continue;
            }
            let early = (!is_late).then(|| rank.post_recv(1, vec![0u8; len]));
            rank.send(peer, 0, "").unwrap();
            let request = early.unwrap_or_else(|| {
                assert_eq!(rank.probe(1, None).unwrap().len, len);
                rank.post_recv(1, vec![0u8; len])
            });
            let (bytes, message) = rank.wait(request).unwrap();
            assert!(bytes == expected, "{len} bytes");
            assert_eq!(message, Received { peer, tag: 1, len, data: None });
        }
    });
}

#[test]
fn shared_buffers_are_copied_once_from_any_offset() {
    job(2).run(|rank| {
        let (peer, mut shared) = (rank.meet(), rank.domain().alloc(4 << 20).unwrap());
        for (len, both_shared) in sizes().flat_map(|len| [(len, false), (len, true)]) {
            let (expected, mut private) = (pattern(len, len as u64 + u64::from(both_shared)), vec![0u8; len]);
            if rank.number == 0 {
                shared.write(3, &expected[..]);
                rank.send(peer, 1, &shared[3..3 + len]).unwrap();
            } else if both_shared {
                shared.fill(0);
                rank.recv(1, &mut shared[5..5 + len]).unwrap();
                assert!(
                    shared[5..5 + len].to_vec() == expected && shared.load::<u8>(5 + len) == 0,
                    "{len} bytes"
                );
            } else {
                rank.recv(1, &mut private).unwrap();
                assert!(private == expected, "{len} bytes");
            }
        }
        let direct = rank.counters().get(Counter::BytesDirect);
        let long: usize = sizes().filter(|&len| len >= 16 << 10).sum();
        assert_eq!(
            rank.gather(direct).iter().sum::<u64>(),
            if rank.link.is("tcp") { 0 } else { 2 * long as u64 }
        );
    });
}

#[test]
fn either_side_finishes_a_shared_copy_alone() {
    job(2).on_shared_memory().run(|rank| {
        let (peer, len, me) = (rank.meet(), 2 << 20, rank.number);
        let mut buffer = rank.domain().alloc(len).unwrap();
        for copier in [1, 0] {
            let expected = pattern(len, copier as u64);
            buffer.write(0, &if me == 0 { expected.clone() } else { vec![0; len] }[..]);
            let before = rank.counters().get(Counter::BytesDirect);
            buffer = if me == 0 {
                let send = rank.post_send(peer, 1, buffer);
                rank.barrier();
                rank.barrier();
                while copier == 0 && rank.progress().unwrap() {}
                rank.barrier();
                rank.wait(send).unwrap().0
            } else {
                rank.barrier();
                rank.probe(1, None).unwrap();
                let receive = rank.post_recv(1, buffer);
                while copier == 1 && !rank.test(&receive) {}
                rank.barrier();
                rank.barrier();
                rank.wait(receive).unwrap().0
            };
            assert!(buffer.to_vec() == expected);
            // Posting the receive copies one chunk.
            let copied = rank.counters().get(Counter::BytesDirect) - before;
            assert!(
                if me == copier { copied >= (len - (256 << 10)) as u64 } else { copied <= 256 << 10 },
                "{copied}"
            );
        }
    });
}

#[cfg(feature = "full")]
#[test]
fn messages_and_accesses_go_beyond_four_gibibytes() {
    job(2).on_shared_memory().alone().run(|rank| {
        let (peer, longest) = (rank.meet(), (4usize << 30) + 1);
        let mut region = rank.domain().region_with_key(1, longest, doorbell::Access::READ_WRITE).unwrap();
        let mut private = vec![0u8; longest];
        let mark = |round: u64, len: usize| {
            (0..len - 8).step_by(1_000_003).chain([len - 8]).map(move |at| (at, at as u64 ^ round << 56))
        };
        rank.barrier();
        for (round, len) in (1..).zip([(2 << 30) - 1, (2 << 30) + 1, longest - 1, longest]) {
            let remotes = [doorbell::Remote::by_key(peer, 1)];
            if rank.number == 0 {
                mark(round, len)
                    .for_each(|(at, value)| private[at..at + 8].copy_from_slice(&value.to_ne_bytes()));
                rank.send(peer, 1, &private[..len]).unwrap();
                rank.put(&remotes[0], 0, &private[..len]).and_then(|()| rank.flush(peer)).unwrap();
                rank.send(peer, 2, "").unwrap();
                assert_eq!(rank.recv(3, &mut region[..len]).unwrap().len, len);
            } else {
                assert_eq!(rank.recv(1, &mut private).unwrap().len, len);
                assert!(mark(round, len).all(|(at, value)| private[at..at + 8] == value.to_ne_bytes()));
                rank.recv(2, &mut [0u8; 0]).unwrap();
                rank.send(peer, 3, &region[..len]).unwrap();
            }
            assert!(mark(round, len).all(|(at, value)| region.load::<u64>(at) == value));
        }
    });
}

#[test]
fn truncation_reports_the_true_length_and_harms_nothing() {
    job(2).run(|rank| {
        let peer = rank.meet();
        let cases =
            [9, 100, 20_000, 300_000].into_iter().flat_map(|len| [(len, 0), (len, len / 2), (len, len - 1)]);
        for ((len, room), (is_late, is_shared)) in
            cases.flat_map(|case| [(false, false), (true, false), (true, true)].map(|way| (case, way)))
        {
            let (expected, buffer) = (pattern(len, 7), rank.domain().alloc(len).unwrap());
            if rank.number == 0 {
                buffer.write(0, &expected[..]);
                rank.recv(0, &mut [0u8; 0]).unwrap();
                if is_shared { rank.send(peer, 1, &buffer) } else { rank.send(peer, 1, &expected) }.unwrap();
                continue;
            }
            if is_late {
                rank.send(peer, 0, "").and_then(|()| rank.probe(1, None)).unwrap();
            }
            let request = rank.post_recv(1, Part::new(buffer, ..room));
            if !is_late {
                rank.send(peer, 0, "").unwrap();
            }
            let failed = rank.wait(request).unwrap_err();
            assert_eq!(failed.error.truncated(), Some(&Received { peer, tag: 1, len, data: None }));
            assert!(failed.buffer.buffer.to_vec() == [&expected[..room], &vec![0; len - room]].concat());
        }
    });
}

#[test]
fn messages_of_mixed_sizes_match_in_order_under_any_masks() {
    job(3).run(|rank| {
        let script = |sender: usize| {
            let mut rng = fastrand::Rng::with_seed(sender as u64);
            (0..600u64)
                .map(move |number| (number, rng.u64(..4), rng.choice([0, 8, 200, 9000, 300_000]).unwrap()))
        };
        if rank.number != 0 {
            let to = rank.peer(0);
            let sends = script(rank.number).map(|(number, tag, len)| {
                rank.post_send(to, Label::tag(tag).with_data(number), pattern(len, number))
            });
            return sends.collect::<Vec<_>>().into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
        }
        let (mut left, mut rng) = (
            [1, 2].map(|sender| (rank.peer(sender), script(sender).collect::<Vec<_>>())),
            fastrand::Rng::with_seed(0),
        );
        let mut bytes = vec![0u8; 300_000];
        while let Some((peer, waiting)) =
            rng.choice(left.iter().filter(|(_, waiting)| !waiting.is_empty()).collect::<Vec<_>>())
        {
            let (tag, ignore) =
                (rng.choice(waiting).unwrap().1, rng.choice([0, 1 << 32, 1, u64::MAX]).unwrap());
            let pattern_of_tags = Match::tag(tag).ignoring(ignore);
            let message = rank
                .recv(if rng.bool() { pattern_of_tags } else { pattern_of_tags.from(*peer) }, &mut bytes)
                .unwrap();
            let (_, waiting) = left.iter_mut().find(|(peer, _)| *peer == message.peer).unwrap();
            let (number, tag, len) =
                waiting.remove(waiting.iter().position(|sent| sent.1 | ignore == tag | ignore).unwrap());
            assert_eq!((message.data, message.tag, message.len), (Some(number), tag, len));
            assert!(bytes[..len] == pattern(len, number));
        }
    });
}

#[test]
fn a_receive_takes_nothing_that_it_does_not_name() {
    job(3).run(|rank| {
        if rank.number != 0 {
            let to = rank.greet(0);
            if rank.number == 2 {
                rank.send(to, 1, "tagged")
                    .and_then(|()| rank.send(to, Label::untagged().with_data(u64::MAX), "untagged"))
                    .unwrap();
            }
            return rank.barrier();
        }
        let first = rank.greet(1);
        let decoys =
            [Match::tag(1).from(first), Match::tag(2), Match::untagged().from(first), Match::shared_queue(1)];
        let decoys = decoys.map(|decoy| rank.post_recv(decoy, vec![0u8; 8]));
        let second = rank.greet(2);
        assert_eq!(
            rank.recv(Match::untagged(), &mut [0u8; 8]).unwrap(),
            Received { peer: second, tag: 0, len: 8, data: Some(u64::MAX) }
        );
        assert_eq!(
            rank.recv(Match::any_tag(), &mut [0u8; 8]).unwrap(),
            Received { peer: second, tag: 1, len: 6, data: None }
        );
        for decoy in decoys {
            rank.cancel(&decoy);
            assert_eq!(failure(rank.wait(decoy)), ErrorKind::Cancelled);
        }
        rank.barrier();
    });
}

#[test]
fn a_send_waits_for_as_much_as_it_asks() {
    job(2).run(|rank| {
        let peer = rank.meet();
        if rank.number == 1 {
            rank.barrier();
            rank.barrier();
            rank.recv(9, &mut [0u8; 0]).unwrap();
            return (1..=4).for_each(|tag| _ = rank.recv(tag, &mut vec![0u8; 300_000]).unwrap());
        }
        rank.barrier();
        let sends = [
            (1, Until::Sent, 8),
            (2, Until::Delivered, 8),
            (3, Until::Matched, 8),
            (4, Until::Matched, 300_000),
        ];
        let [sent, delivered, matched, long] =
            sends.map(|(tag, until, len)| rank.post_send(peer, Label::tag(tag).until(until), vec![0u8; len]));
        rank.idle(20);
        assert_eq!(
            [&sent, &delivered, &matched, &long].map(|send| rank.test(send)),
            [true, false, false, false]
        );
        rank.barrier();
        rank.wait(delivered).unwrap();
        rank.idle(20);
        assert_eq!([&matched, &long].map(|send| rank.test(send)), [false, false]);
        rank.send(peer, 9, "").unwrap();
        [matched, long].into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
    });
}

#[test]
fn a_claimed_message_is_out_of_reach_of_other_receives() {
    job(2).run(|rank| {
        let peer = rank.meet();
        for len in [5, 30_000, 300_000] {
            if rank.number == 0 {
                let sends = [0, 1].map(|seed| rank.post_send(peer, 1, pattern(len, seed)));
                sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
                continue;
            }
            let claimed = rank.claim(Match::any_tag(), None).unwrap();
            let (mut first, mut second) = (vec![0u8; claimed.message.len], vec![0u8; len]);
            rank.recv(1, &mut second).and_then(|_| rank.recv_claimed(claimed, &mut first)).unwrap();
            assert!([first, second] == [0, 1].map(|seed| pattern(len, seed)));
        }
        assert_eq!(failure(rank.probe(1, Some(Duration::ZERO))), ErrorKind::TimedOut);
    });
}

#[test]
fn a_cancelled_send_has_one_outcome() {
    job(2).run(|rank| {
        let (peer, mut delivered, mut cancelled) = (rank.meet(), Vec::new(), 0);
        for round in 0..400u64 {
            let (len, until) = if round % 2 == 0 { (300_000, Until::Sent) } else { (8, Until::Matched) };
            if rank.number == 0 {
                let send = rank.post_send(peer, Label::tag(1).with_data(round).until(until), vec![0u8; len]);
                rank.cancel(&send);
                match rank.wait(send) {
                    Ok(_) => delivered.push(round),
                    Err(failed) => cancelled += u32::from(failed.error.kind() == ErrorKind::Cancelled),
                }
                rank.send(peer, 2, "").unwrap();
            } else {
                // In some rounds nobody receives, and in others the receive races with a cancellation too.
                let receive = rank.post_recv(if round % 3 == 0 { 3 } else { 1 }, vec![0u8; len]);
                if round % 5 == 0 {
                    rank.progress().unwrap();
                    rank.cancel(&receive);
                }
                rank.recv(2, &mut [0u8; 0]).unwrap();
                rank.cancel(&receive);
                delivered.extend(rank.wait(receive).ok().and_then(|(_, message)| message.data));
            }
        }
        assert!(rank.number == 1 || cancelled >= 400 / 3 && cancelled as usize + delivered.len() == 400);
        let sums = rank.gather(delivered.iter().map(|round| round * round + 1).sum());
        assert_eq!(sums[0], sums[1]);
    });
}

#[test]
fn pieces_and_callbacks_meet_in_every_combination() {
    job(2).run(|rank| {
        let peer = rank.meet();
        for (len, packs, unpacks) in [3, 5000, 50_000, 400_000]
            .into_iter()
            .flat_map(|len| [0, 1, 2, 3].map(|way| (len, way & 1 != 0, way & 2 != 0)))
        {
            let (expected, mut got) = (pattern(len, 3), vec![0u8; len]);
            match (rank.number, packs, unpacks) {
                (0, false, _) => rank
                    .send(
                        peer,
                        1,
                        &Gather::new([&expected[..1], &[], &expected[1..len / 2], &expected[len / 2..]]),
                    )
                    .unwrap(),
                (0, true, _) => {
                    let fill =
                        |at: usize, bytes: &mut [u8]| bytes.copy_from_slice(&expected[at..at + bytes.len()]);
                    rank.send(peer, 1, &Pack { len, fill }).unwrap();
                }
                (_, _, false) => _ = rank.recv(1, &mut Scatter::new(got.chunks_mut(777))).unwrap(),
                (_, _, true) => {
                    let take = |at: usize, bytes: &[u8]| got[at..at + bytes.len()].copy_from_slice(bytes);
                    rank.recv(1, &mut Unpack { len, take }).unwrap();
                }
            }
            assert!(rank.number == 0 || got == expected, "{len} bytes");
        }
    });
}

#[test]
fn an_endpoint_is_its_own_peer() {
    job(1).run(|rank| {
        let me = rank.peer(0);
        for len in sizes() {
            let send = rank.post_send(me, Label::tag(1).until(Until::Matched), pattern(len, 1));
            let mut bytes = vec![0u8; len];
            assert_eq!(rank.recv(Match::tag(1).from(me), &mut bytes).unwrap().len, len);
            assert!(rank.wait(send).unwrap().0 == bytes);
        }
        assert_eq!(rank.paths(me).unwrap(), ["self"]);
    });
}

#[test]
fn a_multi_receive_buffer_reports_each_message_and_then_itself() {
    job(2).run(|rank| {
        let (peer, lengths) = (rank.meet(), [5, 0, 270_000, 24, 9000, 280_000, 3]);
        if rank.number == 0 {
            return (0..)
                .zip(lengths)
                .for_each(|(seed, len)| rank.send(peer, Label::untagged(), &pattern(len, seed)).unwrap());
        }
        rank.probe(Match::untagged(), None).unwrap();
        let mut buffers = [(); 2].map(|()| vec![0u8; 300_000]);
        // SAFETY: only this test's own requests are taken.
        let driver = unsafe { rank.raw() }.unwrap();
        let requests = [0, 1].map(|number| {
            // SAFETY: the buffers outlive their completions, which are all taken below.
            unsafe {
                driver.engine().receive_many(
                    Match::untagged(),
                    (buffers[number].as_mut_ptr(), 300_000),
                    64,
                    number as u64,
                )
            }
            .unwrap()
        });
        let mut entries: Vec<Completion> =
            (0..8).map(|_| driver.look(None, |engine| Ok(engine.next_completion())).unwrap()).collect();
        driver.engine().cancel(requests[1]).unwrap();
        entries.extend(driver.engine().next_completion());

        let place = |entry: &Completion| {
            entry.part.map(|part| part.addr() - buffers[entry.context as usize].as_ptr().addr())
        };
        for (number, expected) in
            [&[(0, 0), (8, 1), (8, 2), (270_008, 3), (270_032, 4)][..], &[(0, 5), (280_000, 6)]]
                .into_iter()
                .enumerate()
        {
            let mut own: Vec<_> = entries.iter().filter(|entry| entry.context == number as u64).collect();
            assert_eq!(own.pop().map(place), Some(None), "the buffer comes last");
            own.sort_by_key(|entry| (place(entry), entry.status.length));
            assert_eq!(own.len(), expected.len());
            for (entry, &(at, seed)) in own.into_iter().zip(expected) {
                assert_eq!((place(entry), entry.status.length), (Some(at), lengths[seed] as u64));
                assert!(buffers[number][at..][..lengths[seed]] == pattern(lengths[seed], seed as u64));
            }
        }
    });
}

#[test]
fn a_dropped_request_keeps_its_buffer_until_the_operation_ends() {
    job(2).run(|rank| {
        let peer = rank.meet();
        let bytes: std::sync::Arc<[u8]> = pattern(300_000, 1).into();
        if rank.number == 1 {
            rank.barrier();
            let mut got = vec![0u8; bytes.len()];
            rank.recv(1, &mut got).unwrap();
            return assert!(got == *bytes);
        }
        drop(rank.post_send(peer, 1, bytes.clone()));
        rank.idle(10);
        assert_eq!(std::sync::Arc::strong_count(&bytes), 2);
        rank.barrier();
        rank.wait_until(None, || std::sync::Arc::strong_count(&bytes) == 1).unwrap();
    });
}

#[test]
fn counters_can_be_read_while_traffic_runs() {
    job(2).run(|rank| {
        let (peer, counters, count) = (rank.meet(), rank.counters().clone(), 100_000);
        let counter = [Counter::BytesSent, Counter::BytesReceived][rank.number];
        let reader = std::thread::spawn(move || {
            let mut last = 0;
            while last < 8 * count {
                let now = counters.get(counter);
                assert!(now >= last && now.is_multiple_of(8));
                last = now;
                std::thread::yield_now();
            }
            last
        });
        for number in 0..count {
            if rank.number == 0 {
                rank.send(peer, 1, &[number]).unwrap()
            } else {
                _ = rank.recv(1, &mut [0u64]).unwrap()
            }
        }
        assert_eq!(reader.join().unwrap(), 8 * count);
    });
}

#[test]
fn a_panic_in_an_abandoned_buffer_cannot_unwind_out_of_a_later_receive() {
    struct Panics(u8);
    impl Drop for Panics {
        fn drop(&mut self) {
            if self.0 != 0 {
                std::panic::resume_unwind(Box::new(Panics(self.0 - 1)));
            }
        }
    }
    job(1).run(|rank| {
        let (itself, panics) = (rank.peer(0), Panics(2));
        let take = move |_: usize, _: &[u8]| _ = &panics;
        let abandoned = rank.post_recv(1, Box::new(Unpack { len: 8, take }));
        rank.cancel(&abandoned);
        drop(abandoned);
        let (send, mut bytes) = (rank.post_send(itself, 2, vec![7u8; 64]), [0u8; 64]);
        rank.recv(2, &mut bytes).unwrap();
        assert_eq!(rank.wait(send).unwrap().0, bytes);
    });
}
