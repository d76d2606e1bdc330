//! Peers that close, stop or die.

use std::time::{Duration, Instant};

use doorbell::{Access, Atomic, AtomicOp, ErrorKind, Label, Match, Pack, Remote, Until};
use rustix::process::Signal;

use crate::job::{Rank, job};
use crate::{failure, pattern};

const SIZES: [usize; 5] = [0, 8, 1000, 40_000, 300_000];

fn receive_all_sizes(rank: &mut Rank) {
    for len in SIZES {
        let mut bytes = vec![0u8; len];
        assert_eq!(rank.recv(1, &mut bytes).unwrap().len, len);
        assert!(bytes == pattern(len, 1));
    }
}

#[test]
fn done_sends_arrive_though_the_sender_makes_no_further_call() {
    job(2).run(|rank| {
        if rank.number == 0 {
            let peer = rank.other();
            SIZES.into_iter().for_each(|len| rank.send(peer, 1, &pattern(len, 1)).unwrap());
        } else {
            receive_all_sizes(rank);
        }
        rank.barrier();
    });
}

#[test]
fn done_sends_outlive_their_sender() {
    job(2).killing(0).run(|rank| {
        let peer = rank.meet();
        rank.barrier();
        if rank.number == 0 {
            (0..50u64).for_each(|number| rank.send(peer, 1, &[number]).unwrap());
            if rank.link.is("verbs") {
                // A process takes its work requests with it, so the device must have had time for them.
                std::thread::sleep(Duration::from_millis(500));
            }
            rank.die();
        }
        rank.barrier();
        let mut number = [0u64];
        for expected in 0..50 {
            rank.recv(Match::tag(1).from(peer), &mut number).unwrap();
            assert_eq!(number, [expected]);
            rank.idle(1);
        }
        assert_eq!(failure(rank.recv(Match::tag(1).from(peer), &mut number)), ErrorKind::PeerLost);
    });
}

#[test]
fn a_receiver_may_first_poll_after_the_sender_began_closing() {
    job(2).run(|rank| {
        if rank.number == 1 {
            rank.barrier();
            receive_all_sizes(rank);
            let peer = rank.other();
            return assert_eq!(
                failure(rank.recv(Match::tag(1).from(peer), &mut [0u8])),
                ErrorKind::Disconnected
            );
        }
        let peer = rank.other();
        let sends = SIZES.map(|len| rank.post_send(peer, 1, pattern(len, 1)));
        // SAFETY: no request is taken.
        unsafe { rank.raw() }.unwrap().engine().close();
        rank.barrier();
        rank.close().unwrap();
        sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
    });
}

#[test]
fn closing_does_not_wait_for_a_peer_that_has_everything() {
    job(2).run(|rank| {
        let peer = rank.meet();
        if rank.number == 0 {
            SIZES.into_iter().for_each(|len| rank.send(peer, 1, &pattern(len, 1)).unwrap());
            rank.close().unwrap();
        } else {
            receive_all_sizes(rank);
        }
        rank.barrier();
    });
}

#[test]
fn a_stopped_peer_with_full_buffers_is_waited_for_and_loses_nothing() {
    job(2).run(|rank| {
        let (peer, count) = (rank.meet(), 5000);
        rank.barrier();
        if rank.number == 1 {
            rank.barrier();
            let mut bytes = [0u8; 1000];
            return (0..count)
                .for_each(|seed| assert!(rank.recv(1, &mut bytes).is_ok() && bytes == *pattern(1000, seed)));
        }
        rank.stop(1);
        let sends: Vec<_> = (0..count).map(|seed| rank.post_send(peer, 1, pattern(1000, seed))).collect();
        rank.idle(1500);
        assert!(rank.test(&sends[0]) && !rank.test(&sends[count as usize - 1]));
        rank.signal(1, Signal::CONT);
        rank.barrier();
        sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
    });
}

#[test]
fn closing_on_a_stopped_peer_reports_its_deadline_and_says_which_sends_were_done() {
    job(2).set("CLOSE_TIMEOUT", "200ms").run(|rank| {
        let (peer, is_tcp) = (rank.meet(), rank.link.is("tcp"));
        rank.barrier();
        if rank.number == 1 {
            let (done, mut bytes) = (rank.gather(0)[0], [0u8; 1000]);
            (0..done)
                .for_each(|seed| assert!(rank.recv(1, &mut bytes).is_ok() && bytes == *pattern(1000, seed)));
            // A socket may have taken the beginning of a batch that was not done.
            let mut rest = std::iter::repeat_with(|| rank.recv(Match::tag(1).from(peer), &mut bytes));
            let error = if is_tcp { rest.find(Result::is_err) } else { rest.next() };
            assert_eq!(failure(error.unwrap()), ErrorKind::PeerLost);
            return rank.barrier();
        }
        rank.stop(1);
        let sends: Vec<_> = (0..5000).map(|seed| rank.post_send(peer, 1, pattern(1000, seed))).collect();
        let error = rank.close().unwrap_err();
        assert!(
            error.kind() == ErrorKind::TimedOut && error.to_string().contains("DOORBELL_CLOSE_TIMEOUT=200ms")
        );
        let outcomes: Vec<_> = sends
            .into_iter()
            .map(|send| rank.wait(send).map(drop).map_err(|failed| failed.error.kind()))
            .collect();
        let done = outcomes.partition_point(Result::is_ok);
        assert!(
            (1..5000).contains(&done)
                && outcomes[done..].iter().all(|outcome| *outcome == Err(ErrorKind::Disconnected))
        );
        rank.signal(1, Signal::CONT);
        rank.gather(done as u64);
        rank.barrier();
    });
}

#[test]
fn a_buffer_that_its_sender_took_back_is_never_received() {
    job(2).on_shared_memory().set("CLOSE_TIMEOUT", "50ms").run(|rank| {
        let (peer, buffer) = (rank.meet(), rank.domain().alloc(1 << 20).unwrap());
        if rank.number == 0 {
            let send = rank.post_send(peer, 1, buffer);
            rank.barrier();
            assert_eq!(failure(rank.close()), ErrorKind::TimedOut);
            rank.wait(send).unwrap_err().buffer.fill(0xBA);
            return rank.barrier();
        }
        let claimed = rank.claim(1, None).unwrap();
        rank.barrier();
        rank.barrier();
        let receive = rank.post_recv_claimed(claimed, buffer);
        assert_eq!(failure(rank.wait(receive)), ErrorKind::PeerLost);
    });
}

/// Rank 0 has every kind of operation outstanding towards ranks 1 and 2, and then kills rank 1.
fn kill_with_everything_outstanding(rank: &mut Rank) {
    let mut bytes = vec![0u8; 300_000];
    if rank.number != 0 {
        let (to, _region) = (rank.greet(0), rank.domain().region_with_key(1, 8, Access::READ).unwrap());
        // Packed, so that no device can fetch it without its sender.
        let fill = |_: usize, bytes: &mut [u8]| bytes.fill(0);
        let _announced = rank.post_send(to, 4, Box::new(Pack { len: bytes.len(), fill }));
        rank.barrier();
        rank.barrier();
        rank.send(to, 1, "").and_then(|()| rank.send(to, 5, "")).unwrap();
        [2, 3].into_iter().for_each(|tag| _ = rank.recv(tag, &mut bytes).unwrap());
        rank.recv(6, &mut bytes).unwrap();
        return;
    }
    let peers = [1, 2].map(|number| rank.greet(number));
    rank.barrier();
    let from_anyone = rank.post_recv(5, vec![0u8; 8]);
    let [doomed, spared] = peers.map(|peer| {
        let receives = [1, 4].map(|tag| rank.post_recv(Match::tag(tag).from(peer), bytes.clone()));
        let long = rank.post_send(peer, 2, bytes.clone());
        let synchronous = rank.post_send(peer, Label::tag(3).until(Until::Matched), vec![0u8]);
        (receives, [long, synchronous, rank.post_get(&Remote::by_key(peer, 1), 0, vec![0u8; 8])])
    });
    rank.idle(10);
    let killed = Instant::now();
    rank.signal(1, Signal::KILL);
    doomed.0.into_iter().for_each(|request| assert_eq!(failure(rank.wait(request)), ErrorKind::PeerLost));
    doomed.1.into_iter().for_each(|request| assert_eq!(failure(rank.wait(request)), ErrorKind::PeerLost));
    assert!(killed.elapsed() < rank.link.time_to_notice());
    assert_eq!(failure(rank.send(peers[0], 1, "")), ErrorKind::PeerLost);
    rank.barrier();
    spared.0.into_iter().for_each(|request| drop(rank.wait(request).unwrap()));
    spared.1.into_iter().for_each(|request| drop(rank.wait(request).unwrap()));
    assert_eq!(rank.wait(from_anyone).unwrap().1.peer, peers[1]);
    rank.send(peers[1], 6, "").unwrap();
}

#[test]
fn a_killed_peer_fails_exactly_what_depends_on_it() {
    job(3).killing(1).alone().run(kill_with_everything_outstanding);
}

#[test]
fn a_killed_peer_is_noticed_though_its_child_lives() {
    job(2).on(|link| link.is("shm")).killing(1).alone().run(|rank| {
        let peer = rank.meet();
        // SAFETY: the child only waits, and exits when the test closes its standard input.
        if rank.number == 1 && unsafe { libc::fork() } == 0 {
            let mut input = libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 };
            // SAFETY: both calls are safe after a fork.
            unsafe { libc::_exit(libc::poll(&raw mut input, 1, 120_000)) };
        }
        rank.barrier();
        if rank.number == 1 {
            // Long enough for the other to fall asleep.
            std::thread::sleep(Duration::from_millis(100));
            rank.die();
        }
        let started = Instant::now();
        assert_eq!(failure(rank.recv(Match::tag(1).from(peer), &mut [0u8])), ErrorKind::PeerLost);
        assert!(started.elapsed() < Duration::from_millis(1100));

        // The child has kept the listener open too.
        let mut endpoint = rank.domain().endpoint().unwrap();
        let ghost = endpoint.add_peer(&rank.addresses[1]).unwrap();
        assert!(matches!(failure(endpoint.send(ghost, 1, "")), ErrorKind::Unreachable | ErrorKind::PeerLost));
    });
}

#[test]
fn a_death_is_noticed_under_load_and_while_connecting() {
    job(4).killing(1).alone().run(|rank| match rank.number {
        0 => {
            let (victim, flooder) = (rank.peer(1), rank.greet(2));
            let (connecting, killed) = (rank.post_send(victim, 1, ""), Instant::now());
            rank.signal(1, Signal::KILL);
            while !rank.test(&connecting) {
                rank.send(flooder, 1, "").and_then(|()| rank.recv(1, &mut [0u8; 0])).unwrap();
            }
            assert!(killed.elapsed() < rank.link.time_to_notice());
            // A datagram does not show whether anybody was there.
            let error = failure(rank.wait(connecting));
            assert!(error == ErrorKind::PeerLost || error == ErrorKind::Unreachable && rank.link.is("verbs"));
            rank.send(flooder, 2, "").unwrap();
            rank.greet(3);
        }
        1 => std::thread::sleep(Duration::MAX),
        2 => {
            let peer = rank.greet(0);
            while rank.recv(Match::any_tag(), &mut [0u8; 0]).unwrap().tag == 1 {
                rank.send(peer, 1, "").unwrap();
            }
        }
        _ => _ = rank.greet(0),
    });
}

#[test]
fn an_exchange_followed_at_once_by_closing_loses_nothing() {
    let rounds = if cfg!(feature = "full") { 2000 } else { 100 };
    job(3).run(|rank| {
        let mut rng = fastrand::Rng::with_seed(rank.number as u64);
        for _ in 0..rounds {
            let mut endpoint = rank.domain().endpoint().unwrap();
            let peers: Vec<_> = rank
                .exchange(endpoint.address())
                .iter()
                .map(|address| endpoint.add_peer(address).unwrap())
                .collect();
            std::thread::sleep(Duration::from_micros(rng.u64(..300)));
            let sends: Vec<_> = peers
                .iter()
                .map(|&peer| endpoint.post_send(peer, 1, vec![7u8; rng.choice(SIZES).unwrap()]))
                .collect();
            let mut bytes = vec![0u8; 300_000];
            peers.iter().for_each(|&peer| _ = endpoint.recv(Match::tag(1).from(peer), &mut bytes).unwrap());
            endpoint.close().unwrap();
            sends.into_iter().for_each(|send| drop(endpoint.wait(send).unwrap()));
        }
    });
}

#[test]
fn both_sides_can_close_on_messages_that_nobody_will_receive() {
    job(2).run(|rank| {
        let peer = rank.meet();
        rank.barrier();
        let (send, receive) = (rank.post_send(peer, 1, vec![0u8; 300_000]), rank.post_recv(2, vec![0u8]));
        rank.close().unwrap();
        assert_eq!(
            (failure(rank.wait(send)), failure(rank.wait(receive))),
            (ErrorKind::Disconnected, ErrorKind::Cancelled)
        );
    });
}

#[test]
fn a_loop_of_remote_accesses_learns_that_the_owner_has_died() {
    job(2).killing(1).run(|rank| {
        let (peer, _region) = (rank.meet(), rank.domain().region_with_key(1, 8, Access::READ_WRITE).unwrap());
        rank.barrier();
        let remote = rank.attach(peer, 1).unwrap();
        rank.meet();
        if rank.number == 1 {
            rank.die();
        }
        let add = Atomic::u64(AtomicOp::Add, 1);
        let error = std::iter::repeat_with(|| rank.fetch(&remote, 0, add)).find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::PeerLost);
    });
}

#[test]
fn a_closed_endpoint_waits_for_nothing() {
    job(1).run(|rank| {
        rank.close().unwrap();
        assert_eq!(failure(rank.recv(1, &mut [0u8])), ErrorKind::Disconnected);
        assert_eq!(failure(rank.probe(1, None)), ErrorKind::Disconnected);
        assert_eq!(failure(rank.incoming(None)), ErrorKind::Disconnected);
    });
}
