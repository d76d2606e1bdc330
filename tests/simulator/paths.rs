//! Connections whose paths end, or prove useless, while they are being made.

use std::time::Duration;

use doorbell_core::connection::State;
use doorbell_core::link::Usage;
use doorbell_core::{Admission, Error, Label, Match, Queue, Until};

use crate::weather::{MAX_DELAY, Unread};
use crate::world::{EMPTY, World};

/// The socket may carry no data, and lanes are missing or all fail.
pub(crate) fn none_for_data(world: &mut World) {
    {
        let weather = &mut world.network.borrow_mut().weather;
        weather.socket.usage = Usage::Setup;
        (weather.lanes.are_tried, weather.lanes.failure, weather.lanes.sure) = (true, 1.0, None);
    }
    let address = world.at(1).address();
    world.at(1).listen(1, Admission::AddressHolders).unwrap();
    let peers = [world.peer(0, 1), world.at(0).connect(&address, 1, Queue::default(), b"").unwrap()];
    let attempts = peers.map(|peer| world.at(0).established(peer));
    world.settle();
    if let Some((caller, ..)) = world.at(1).next_caller().unwrap() {
        world.at(1).accept(caller, Queue::default(), b"").unwrap();
    }
    for attempt in attempts {
        assert_eq!(world.finish(0, attempt), Err(Error::Unreachable));
    }
    world.close_all();
}

/// The caller closes all its paths behind RTU and DREQ, which the end of another may overtake.
pub(crate) fn closed_once_made(world: &mut World) {
    let address = world.at(1).address();
    world.at(1).listen(1, Admission::AddressHolders).unwrap();
    let server = world.at(0).connect(&address, 1, Queue::default(), b"").unwrap();
    world.settle();
    let (caller, ..) = world.at(1).next_caller().unwrap().unwrap();
    let client = world.at(1).accept(caller, Queue::default(), b"").unwrap();
    let ended = world.at(1).ended(client);
    while world.nodes[0].endpoint.state(server) != Ok(State::Established) {
        assert!(world.step());
    }
    world.at(0).close();
    assert_eq!(world.finish(1, ended), Ok(()));
    world.close_all();
}

/// The passive side computes for longer than any timer, at any moment of the set-up. The active side may do
/// so first, until the other's datagram path has just timed out.
pub(crate) fn busy_while_made(world: &mut World) {
    world.network.borrow_mut().weather.lanes.are_tried = true;
    let datagrams = world.network.borrow().weather.datagrams;
    let peer = world.peer(0, 1);
    // SAFETY: the buffer is empty.
    let sent = unsafe { world.at(0).send(peer, Label::tag(1).until(Until::Delivered), EMPTY) };
    for _ in 0..3 {
        (0..world.rng.usize(..12)).for_each(|_| _ = world.step());
        if let Some(datagrams) = datagrams.filter(|_| world.rng.bool()) {
            world.keep_busy(0, datagrams.silence + 10 * MAX_DELAY);
        }
        world.keep_busy(1, Duration::from_secs(2));
    }
    assert_eq!(world.finish(0, sent), Ok(()));
    world.settle();
    assert_eq!(world.at(0).state(peer), Ok(State::Established));
    world.close_all();
}

/// A link may write its backlog while it is polled. The peer can take that and hang up before the engine has asked.
pub(crate) fn hung_up_behind_a_backlog(world: &mut World) {
    {
        let weather = &mut world.network.borrow_mut().weather;
        (weather.datagrams, weather.lanes.count, weather.lanes.sure) = (None, 0, None);
        (weather.socket.usage, weather.unread) = (Usage::Data, Unread::Lingers);
    }
    let peer = world.peer(0, 1);
    let established = world.at(0).established(peer);
    world.finish(0, established).unwrap();
    world.settle();
    world.network.borrow_mut().weather.socket.clogging = 1.0;
    // SAFETY: the buffer is empty.
    let sent = unsafe { world.at(0).send(peer, Label::tag(1), EMPTY) };
    world.network.borrow_mut().weather.socket.clogging = 0.0;
    world.keep_busy(0, 2 * MAX_DELAY);
    let ends: Vec<_> = (0..)
        .zip(&world.network.borrow().ends)
        .filter(|(_, end)| end.node == 0)
        .map(|(index, _)| index)
        .collect();
    assert!(ends.into_iter().all(|end| world.network.borrow_mut().ring(end)));
    world.keep_busy(0, 2 * MAX_DELAY);
    assert!(world.at(1).probe(Match::tag(1)).unwrap().is_some());
    world.at(1).close();
    world.keep_busy(0, 10 * MAX_DELAY);
    assert_eq!(world.finish(0, sent), Ok(()));
    world.close_all();
}
