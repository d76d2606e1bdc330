//! Real endpoints over a simulated network, on a virtual clock.
//!
//! A seed decides everything: the kind of paths, the capacities, the traffic and the faults. A failure
//! prints its seed, and `SEED=n cargo test --test simulator` runs that one alone.

mod connections;
mod link;
mod messages;
mod network;
mod remote;
mod world;

use doorbell_core::{Counter, Error};

use crate::messages::Messages;
use crate::remote::Accesses;
use crate::world::World;

const SEEDS: u64 = if cfg!(feature = "full") { 20_000 } else { 1_000 };

/// Runs a scenario with each seed, and returns the counters of all runs together.
fn with_each_seed(scenario: impl Fn(&mut World)) -> impl Fn(Counter) -> u64 {
    let only = std::env::var("SEED").ok().map(|seed| seed.parse().expect("SEED is a number"));
    let mut totals = vec![0u64; Counter::ALL.len()];
    for seed in only.map_or(0..SEEDS, |seed| seed..seed + 1) {
        let mut world = World::new(seed);
        scenario(&mut world);
        totals
            .iter_mut()
            .zip(Counter::ALL)
            .for_each(|(total, &counter)| *total = total.saturating_add(world.count(counter)));
    }
    move |counter| if only.is_some() { u64::MAX } else { totals[counter as usize] }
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
        assert!(total(counter) > SEEDS, "the seeds hardly exercised {counter:?}");
    }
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
    assert!(total(Counter::PeersLost) > SEEDS / 2);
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
    assert!(total(Counter::BadFrames) > SEEDS / 4);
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
    assert!(with_each_seed(connections::scenario)(Counter::Retries) > SEEDS);
}
