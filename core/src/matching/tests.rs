//! The matcher against two plain lists.

use std::mem::MaybeUninit;
use std::vec;
use std::vec::Vec;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

use super::*;
use crate::Memory;

#[derive(Clone, Copy, Debug)]
enum Action {
    Post { source: Option<u32>, tag: u64, ignore: u64 },
    Arrive { source: u32, tag: u64 },
    Cancel { back: u32 },
}

/// Mostly MPI's masks, and enough others to overflow the classes of both queues.
fn action(posts: u32) -> impl Strategy<Value = Action> {
    let ignore = prop_oneof![4 => Just(0), 2 => Just(1 << 32), 1 => Just(u64::MAX), 2 => 0..16u64];
    let post = (prop::option::weighted(0.7, 1..4u32), 0..48u64, ignore);
    prop_oneof![
        posts => post.prop_map(|(source, tag, ignore)| Action::Post { source, tag, ignore }),
        10 => (1..4u32, 0..48u64).prop_map(|(source, tag)| Action::Arrive { source, tag }),
        1 => (0..40u32).prop_map(|back| Action::Cancel { back }),
    ]
}

fn peer(number: u32) -> Peer {
    Peer::from_bits(number).unwrap()
}

fn take<T>(list: &mut Vec<(u32, T)>, wanted: impl Fn(&(u32, T)) -> bool) -> Option<u32> {
    list.iter().position(wanted).map(|position| list.remove(position).0)
}

#[test]
fn agrees_with_plain_lists() {
    let config =
        ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let scripts = (3..30u32).prop_flat_map(|posts| prop::collection::vec(action(posts), 0..600));
    TestRunner::new(config).run(&scripts, play).unwrap();
}

fn play(actions: Vec<Action>) -> Result<(), TestCaseError> {
    let mut memory = vec![MaybeUninit::uninit(); Matcher::size(600)];
    let mut matcher = Matcher::new(Memory::new(&mut memory), 600).unwrap();
    let (mut receives, mut messages) = (Vec::new(), Vec::new());
    let fits = |(from, wanted, ignore): (Option<u32>, u64, u64), (source, tag): (u32, u64)| {
        from.is_none_or(|from| from == source) && wanted | ignore == tag | ignore
    };
    for (name, action) in (0u32..).zip(actions) {
        match action {
            Action::Post { source, tag, ignore } => {
                let expected = take(&mut messages, |&(_, message)| fits((source, tag, ignore), message));
                receives.extend(expected.is_none().then_some((name, (source, tag, ignore))));
                let pattern = Match::tag(tag).ignoring(ignore);
                let pattern = source.map_or(pattern, |source| pattern.from(peer(source)));
                prop_assert_eq!(matcher.post(name, pattern), Ok(expected));
            }
            Action::Arrive { source, tag } => {
                let expected = take(&mut receives, |&(_, receive)| fits(receive, (source, tag)));
                messages.extend(expected.is_none().then_some((name, (source, tag))));
                prop_assert_eq!(matcher.arrive(name, peer(source), tag), Ok(expected));
            }
            Action::Cancel { back } => {
                let name = name.wrapping_sub(back);
                prop_assert_eq!(matcher.cancel(name), take(&mut receives, |entry| entry.0 == name).is_some());
            }
        }
    }
    Ok(())
}
