//! Sleeping and waking. No wait here has a timeout, so a lost wake-up is a hang.

use std::time::{Duration, Instant};

use doorbell::Match;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::time::{ClockId, clock_gettime};

use crate::job::job;

fn spin(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {}
}

#[test]
fn a_send_that_races_with_going_to_sleep_wakes_the_receiver() {
    job(2).set("SPIN_TIME", "0").set("YIELD_TIME", "0").set("SHM_RING_GROWTH", "0").alone().run(|rank| {
        let (peer, mut rng, mut bytes) = (rank.meet(), fastrand::Rng::with_seed(1), vec![0u8; 60_000]);
        for round in 0..if cfg!(feature = "full") { 50_000 } else { 4000 } {
            // The longest fills the ring, so that its sender sleeps until there is room.
            let len = rng.choice([8, 8, 200, 60_000]).unwrap();
            let delay = Duration::from_nanos(rng.u64(..15_000));
            if round % 2 == rank.number {
                spin(delay);
                rank.send(peer, 1, &bytes[..len]).unwrap();
            } else {
                assert_eq!(rank.recv(1, &mut bytes).unwrap().len, len);
            }
        }
    });
}

#[test]
fn a_parked_peer_is_heard_while_another_keeps_the_endpoint_busy() {
    job(3).run(|rank| {
        if rank.number != 0 {
            let (peer, mut rng) = (rank.greet(0), fastrand::Rng::with_seed(1));
            for _ in 0..30 * (rank.number - 1) {
                std::thread::sleep(Duration::from_micros(rng.u64(5000..30_000)));
                rank.send(peer, 2, "").and_then(|()| rank.recv(2, &mut [0u8; 0])).unwrap();
            }
            while rank.number == 1
                && rank
                    .send(peer, 1, "")
                    .and_then(|()| rank.recv(Match::any_tag(), &mut [0u8; 0]))
                    .unwrap()
                    .tag
                    == 1
            {}
            return;
        }
        let ([busy, _], mut rare) = ([1, 2].map(|number| rank.greet(number)), 0);
        while rare < 30 {
            let message = rank.recv(Match::any_tag(), &mut [0u8; 0]).unwrap();
            rank.send(message.peer, message.tag, "").unwrap();
            rare += message.tag - 1;
        }
        rank.recv(1, &mut [0u8; 0]).and_then(|_| rank.send(busy, 0, "")).unwrap();
    });
}

#[test]
fn a_long_wait_takes_almost_no_cpu() {
    job(3).run(|rank| {
        if rank.number != 0 {
            let peer = rank.greet(0);
            if rank.number == 1 {
                std::thread::sleep(Duration::from_millis(600));
                rank.send(peer, 1, "").unwrap();
            }
            return;
        }
        // One peer has left, and that must not keep the sleeper awake either.
        _ = [1, 2].map(|number| rank.greet(number));
        let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap();
        let before = cpu();
        rank.recv(1, &mut [0u8; 0]).unwrap();
        assert!(cpu() - before < Duration::from_millis(60), "{:?}", cpu() - before);
    });
}

#[test]
fn an_event_loop_can_sleep_on_the_descriptor() {
    job(2).run(|rank| {
        let peer = rank.other();
        for round in 0..200u64 {
            let (send, receive) =
                (rank.post_send(peer, 1, vec![round; 10_000]), rank.post_recv(1, vec![0u64; 10_000]));
            while !(rank.test(&send) & rank.test(&receive)) {
                if !rank.progress().unwrap() {
                    let (descriptor, timeout) = rank.prepare_to_sleep().unwrap();
                    let timeout = timeout.map(|timeout| Timespec::try_from(timeout).unwrap());
                    rustix::event::poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], timeout.as_ref())
                        .unwrap();
                }
            }
            assert!(rank.wait(send).unwrap().0 == rank.wait(receive).unwrap().0);
        }
    });
}

/// With spinning alone each step would cost a time slice, and this would take minutes.
#[test]
fn eight_ranks_pass_a_token_on_however_few_cores() {
    job(8).run(|rank| {
        let (next, mut token) = (rank.peer((rank.number + 1) % 8), [0u64]);
        // Each packet that a guest drops holds the token up for a whole timeout.
        for lap in 0..if rank.link.is("verbs") { 500 } else { 5000 } {
            if rank.number != 0 || lap != 0 {
                rank.recv(1, &mut token).unwrap();
            }
            assert_eq!(token, [8 * lap + rank.number as u64]);
            rank.send(next, 1, &[token[0] + 1]).unwrap();
        }
        if rank.number == 0 {
            rank.recv(1, &mut token).unwrap();
        }
    });
}
