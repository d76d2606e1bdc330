//! A reader sees only values that a counter has had, and never goes back.

#![cfg(loom)]

use std::sync::Arc;

use doorbell_core::{Counter, Counters, Edge, SplitCount};
use doorbell_loom_tests::check;

const BELOW_CARRY: u64 = u32::MAX as u64 - 1;

fn read_while_counting<C: Default + Send + Sync + 'static>(add: fn(&C, u64), get: fn(&C) -> u64) {
    let count = Arc::new(C::default());
    add(&count, BELOW_CARRY);
    let writer = loom::thread::spawn({
        let count = count.clone();
        move || [3, 1].into_iter().for_each(|amount| add(&count, amount))
    });
    let seen = [get(&count), get(&count)];
    assert!(
        seen.is_sorted()
            && seen.iter().all(|value| [0, 3, 4].map(|added| BELOW_CARRY + added).contains(value)),
        "a torn count"
    );
    writer.join().unwrap();
    assert_eq!(get(&count), BELOW_CARRY + 4);
}

#[test]
fn counters_are_never_torn() {
    check(None, || {
        read_while_counting::<Counters>(
            |all, amount| all.add(Counter::BytesSent, amount),
            |all| all.get(Counter::BytesSent),
        )
    });
}

#[test]
fn a_split_count_is_never_torn_by_a_carry() {
    check(None, || read_while_counting(SplitCount::add, SplitCount::get));
}

#[test]
#[should_panic = "a torn count"]
fn a_carry_needs_its_halves_ordered() {
    check(Some(Edge::CounterCarry), || read_while_counting(SplitCount::add, SplitCount::get));
}
