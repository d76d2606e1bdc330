//! The queue lock excludes, hands over what its holder did, and leaves its words zero.

#![cfg(loom)]

use std::sync::Arc;

use doorbell_core::lock::{Lock, Word};
use doorbell_core::{Atomic, AtomicOp, Edge};
use doorbell_loom_tests::{Watched, check};
use loom::sync::Notify;
use loom::sync::atomic::AtomicU32;
use loom::sync::atomic::Ordering::{AcqRel, Acquire};

#[derive(Default)]
struct Memory {
    tail: AtomicU32,
    nodes: [AtomicU32; 3],
    guarded: Watched,
    /// Loom cannot end a search in which two threads spin. So three parties sleep, which hides faults of ordering.
    alarms: Option<[Notify; 3]>,
}

struct Party(Arc<Memory>, u32);

impl Lock for Party {
    fn party(&self) -> u32 {
        self.1
    }

    fn node(&self) -> &AtomicU32 {
        &self.0.nodes[self.1 as usize]
    }

    /// With the orderings of `Atomic::apply`.
    fn fetch(&self, word: Word, Atomic { op, operand, expected, .. }: Atomic) -> u32 {
        let word = if let Word::Node(party) = word { &self.0.nodes[party as usize] } else { &self.0.tail };
        match (op, operand as u32) {
            (AtomicOp::Swap, new) => word.swap(new, AcqRel),
            (AtomicOp::Or, bits) => word.fetch_or(bits, AcqRel),
            (AtomicOp::CompareSwap, new) => {
                word.compare_exchange(expected as u32, new, AcqRel, Acquire).unwrap_or_else(|old| old)
            }
            _ => unreachable!("the lock uses no {op:?}"),
        }
    }

    fn update(&self, word: Word, atomic: Atomic) {
        self.fetch(word, atomic);
        if let (Some(alarms), Word::Node(party)) = (&self.0.alarms, word) {
            alarms[party as usize].notify();
        }
    }

    fn wait(&self, mut done: impl FnMut() -> bool) {
        while !done() {
            self.0
                .alarms
                .as_ref()
                .map_or_else(loom::thread::yield_now, |alarms| alarms[self.1 as usize].wait());
        }
    }
}

/// Returns how often it had the lock.
type Role = fn(&Party) -> u32;

fn count(party: &Party) -> u32 {
    party.0.guarded.increment();
    party.release();
    1
}

fn once(party: &Party) -> u32 {
    party.acquire();
    count(party)
}

fn twice(party: &Party) -> u32 {
    once(party) + once(party)
}

fn if_free(party: &Party) -> u32 {
    if party.try_acquire() { count(party) } else { 0 }
}

fn contend(roles: &[Role]) {
    let memory = Arc::new(Memory { alarms: (roles.len() > 2).then(Default::default), ..Memory::default() });
    let start = |(number, &role): (u32, &Role)| {
        let party = Party(memory.clone(), number);
        loom::thread::spawn(move || role(&party))
    };
    let others: Vec<_> = (1..).zip(&roles[1..]).map(start).collect();
    let ours = roles[0](&Party(memory.clone(), 0));
    let turns = ours + others.into_iter().map(|other| other.join().unwrap()).sum::<u32>();
    assert_eq!(memory.guarded.increment(), turns);
    assert!(memory.nodes.iter().chain([&memory.tail]).all(|word| word.load(Acquire) == 0));
}

#[test]
fn a_party_can_queue_again_at_once() {
    check(None, || contend(&[twice, once]));
    check(None, || contend(&[twice, if_free]));
}

#[test]
fn an_attempt_does_not_disturb_the_queue() {
    check(None, || contend(&[once, once, if_free]));
}

#[test]
#[should_panic(expected = "Causality violation")]
fn a_relaxed_grant_is_a_race() {
    check(Some(Edge::LockGranted), || contend(&[once, once]));
}
