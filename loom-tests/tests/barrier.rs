//! Nobody leaves a barrier before all have arrived, and then each sees what the others did before.

#![cfg(loom)]

use std::sync::Arc;

use doorbell_core::Edge;
use doorbell_core::barrier::{Arrivals, Goal, Party};
use doorbell_loom_tests::{Watched, check, until};

fn reach(goal: Goal<'_>) {
    until(|| goal.is_reached().then_some(()));
}

/// Two parties take turns to add to a value, with a round between the turns.
fn take_turns() {
    let shared = Arc::new((Arrivals::default(), Watched::default()));
    let run = |me: u32, (arrivals, value): &(Arrivals, Watched)| {
        let party = Party::new(arrivals, 2, 0);
        for round in 0..3 {
            if round % 2 == me {
                assert_eq!(value.increment(), round);
            }
            reach(party.arrive());
        }
    };
    let theirs = shared.clone();
    let other = loom::thread::spawn(move || run(1, &theirs));
    run(0, &shared);
    other.join().unwrap();
}

#[test]
fn rounds_follow_each_other() {
    check(None, take_turns);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_relaxed_arrival_is_a_race() {
    check(Some(Edge::Arrival), take_turns);
}

/// The leader of a pair stands for it at a second barrier, where the third party is.
#[test]
fn a_leader_joins_two_barriers() {
    check(None, || {
        let shared = Arc::new((Arrivals::default(), Arrivals::default(), Watched::default()));
        let (for_follower, for_outsider) = (shared.clone(), shared.clone());
        let follower = loom::thread::spawn(move || {
            for_follower.2.increment();
            _ = Party::new(&for_follower.0, 2, 0).arrive();
        });
        let outsider = loom::thread::spawn(move || {
            reach(Party::new(&for_outsider.1, 2, 0).arrive());
            assert_eq!(for_outsider.2.increment(), 1);
        });
        let (pair, top) = (Party::new(&shared.0, 2, 0), Party::new(&shared.1, 2, 0));
        reach(pair.others());
        _ = top.arrive();
        assert!(pair.arrive().is_reached());
        follower.join().and(outsider.join()).unwrap();
    });
}
