//! Real endpoints over a simulated network, on a virtual clock.
//!
//! A seed decides everything: the kind of paths, the capacities, the traffic and the faults. A failure
//! prints its seed, and `SEED=n cargo test --test simulator` runs that one alone.

mod batch;
mod connections;
mod crowd;
mod link;
mod messages;
mod network;
mod paths;
mod remote;
mod removals;
mod weather;
mod world;

use std::collections::BTreeMap;

use doorbell_core::{Counter, Error, Label, Match};

use crate::messages::Messages;
use crate::remote::Accesses;
use crate::weather::Seen;
use crate::world::{EMPTY, World};

const SEEDS: u64 = if cfg!(feature = "full") { 20_000 } else { 1_000 };

/// What all runs of a scenario have exercised. One seed alone is taken to have exercised everything.
struct Totals {
    is_one_seed: bool,
    counters: Vec<u64>,
    /// The number of seeds that saw each.
    seen: BTreeMap<Seen, u64>,
}

impl Totals {
    fn of(&self, counter: Counter) -> u64 {
        if self.is_one_seed { u64::MAX } else { self.counters[counter as usize] }
    }

    fn assert_seen(&self, all: &[Seen]) {
        for seen in all.iter().filter(|_| !self.is_one_seed) {
            let seeds = self.seen.get(seen).copied().unwrap_or(0);
            assert!(seeds > SEEDS / 50, "only {seeds} seeds exercised {seen:?}");
        }
    }
}

fn with_each_seed(scenario: impl Fn(&mut World)) -> Totals {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse().expect("SEED is a number"));
    let (mut counters, mut seen) = (vec![0u64; Counter::ALL.len()], BTreeMap::new());
    for seed in only.map_or(0..SEEDS, |seed| seed..seed + 1) {
        let mut world = World::new(seed);
        scenario(&mut world);
        counters
            .iter_mut()
            .zip(Counter::ALL)
            .for_each(|(total, &counter)| *total = total.saturating_add(world.count(counter)));
        world.network.borrow().seen.iter().for_each(|&what| *seen.entry(what).or_default() += 1);
    }
    Totals { is_one_seed: only.is_some(), counters, seen }
}

/// Random messages and remote accesses between all nodes. `disturb` is called between the steps.
fn traffic(world: &mut World, mut disturb: impl FnMut(&mut World)) -> (Messages, Accesses) {
    let (mut messages, mut accesses) = (Messages::default(), Accesses::new(world));
    for _ in 0..world.rng.usize(20..600) {
        let node = world.random_live_node();
        if world.rng.u8(..4) == 0 {
            accesses.act(world, node)
        } else {
            messages.act(world, node)
        }
        for _ in 0..world.rng.usize(..4) {
            world.step();
            accesses.check_signals();
        }
        messages.collect(world);
        accesses.collect(world);
        disturb(world);
    }
    (messages, accesses)
}

fn finish_and_verify(world: &mut World, (mut messages, mut accesses): (Messages, Accesses)) {
    world.run_until("all traffic has ended", |world| {
        accesses.check_signals();
        messages.drain(world) & accesses.drain(world)
    });
    messages.receive_the_rest(world);
    world.close_all();
    messages.verify(world);
    accesses.verify(world);
}

#[test]
fn everything_arrives_once_and_in_order() {
    let total = with_each_seed(|world| {
        let traffic = traffic(world, |_| {});
        finish_and_verify(world, traffic);
    });
    use Counter::*;
    for counter in [Unexpected, Early, Announced, BytesDirect, CreditStalls, Retries, Puts, Gets, Atomics] {
        assert!(total.of(counter) > SEEDS, "the seeds hardly exercised {counter:?}");
    }
    use Seen::*;
    total.assert_seen(&[Redial, DataSocket, LastResort, Witness, Dismissal]);
    total.assert_seen(&[TrialPassed, TrialFailed, SomeLanes, FallBack]);
    total.assert_seen(&[RingLagged, SendHeld, LateRead, PartPlaced, PartCopied, PartSplit]);
    total.assert_seen(&[InlineWrite, InlineFlush, DatagramTimedOut, Disconnected, Lingered]);
}

#[test]
fn a_killed_peer_fails_only_what_depends_on_it() {
    let total = with_each_seed(|world| {
        let traffic = traffic(world, |world| {
            if world.rng.u32(..150) == 0 && world.live_nodes().len() > 1 {
                let victim = world.random_live_node();
                world.kill(victim);
            }
        });
        finish_and_verify(world, traffic);
    });
    assert!(total.of(Counter::PeersLost) > SEEDS / 2);
    total.assert_seen(&[Seen::PeerLost, Seen::TimedOut, Seen::Unreachable, Seen::Shut]);
}

/// Nothing can be said of the data then, but no endpoint may panic, lose a request or misuse the link.
#[test]
fn garbled_frames_do_no_harm() {
    let total = with_each_seed(|world| {
        world.network.borrow_mut().garbles = true;
        let (mut messages, mut accesses) = traffic(world, |_| {});
        world.settle();
        world.abort_all();
        messages.collect(world);
        accesses.collect(world);
        assert!(messages.is_idle() && accesses.is_idle(), "a request outlived its endpoint's end");
    });
    assert!(total.of(Counter::BadFrames) > SEEDS / 4);
}

#[test]
fn closing_in_the_middle_of_traffic_completes_every_request() {
    _ = with_each_seed(|world| {
        let (mut messages, mut accesses) = traffic(world, |_| {});
        world.excuse = Some(Error::Disconnected);
        world.close_all();
        messages.collect(world);
        accesses.collect(world);
        assert!(messages.is_idle() && accesses.is_idle());
    });
}

#[test]
fn listeners_accept_reject_and_disconnect() {
    assert!(with_each_seed(connections::scenario).of(Counter::Retries) > SEEDS);
}

#[test]
fn a_peer_without_a_data_path_is_unreachable() {
    with_each_seed(paths::none_for_data).assert_seen(&[Seen::TrialFailed, Seen::Redial]);
}

#[test]
fn a_caller_that_closes_once_it_is_connected_says_goodbye() {
    with_each_seed(paths::closed_once_made).assert_seen(&[Seen::Lingered, Seen::Disconnected]);
}

#[test]
fn a_peer_that_is_busy_while_a_connection_is_made_is_waited_for() {
    with_each_seed(paths::busy_while_made).assert_seen(&[Seen::DatagramTimedOut, Seen::Redial]);
}

#[test]
fn sends_outlive_the_removal_of_their_peer_and_keep_their_order() {
    _ = with_each_seed(removals::while_connecting);
}

#[test]
fn an_endpoint_can_remove_and_add_itself() {
    _ = with_each_seed(removals::of_its_own_address);
}

#[test]
fn a_caller_that_is_accepted_and_left_at_once_gets_a_goodbye() {
    _ = with_each_seed(removals::right_after_accepting);
}

#[test]
fn a_message_that_is_turned_away_half_sent_holds_up_no_acknowledgement() {
    _ = with_each_seed(removals::while_fragments_arrive);
}

#[test]
fn a_multi_receive_buffer_that_runs_out_of_requests_says_so_and_loses_nothing() {
    _ = with_each_seed(|world| {
        let (peer, mut room) = (world.peer(0, 1), [0u8; 8]);
        // SAFETY: the room outlives the buffer's completion.
        unsafe { world.at(1).receive_many(Match::any_tag(), (room.as_mut_ptr(), 8), 0, 0) }
            .map(drop)
            .unwrap();
        let mut sent = 0;
        while world.at(1).probe(Match::any_tag()) == Ok(None) {
            // SAFETY: the buffer is empty.
            let send = unsafe { world.at(0).send(peer, Label::tag(sent), EMPTY) };
            assert_eq!(world.finish(0, send), Ok(()));
            world.settle();
            sent += 1;
        }
        let mut reported: Vec<_> = std::iter::from_fn(|| world.at(1).next_completion()).collect();
        assert_eq!(reported.pop().unwrap().status.outcome.result(), Err(Error::TooManyRequests));
        let waiting = world.at(1).probe(Match::any_tag()).unwrap();
        assert!(reported.iter().map(|part| part.status).chain(waiting).map(|status| status.tag).eq(0..sent));
    });
}

#[test]
fn a_send_that_has_arrived_is_done_though_its_peer_hangs_up_at_once() {
    with_each_seed(paths::hung_up_behind_a_backlog);
}
