//! Peers that are given up at awkward moments.

use doorbell_core::{Admission, Error, Label, Match, Peer, Queue, Started, Until};

use crate::world::{EMPTY, Loan, World};

fn send(world: &mut World, node: usize, to: Peer, label: Label) -> Result<Started, Error> {
    // SAFETY: the buffer is empty.
    unsafe { world.at(node).send(to, label, EMPTY) }
}

/// Each round's send is still queued when its peer is removed and added again, and the peer may be calling.
pub(crate) fn while_connecting(world: &mut World) {
    let rounds = world.rng.u64(1..5);
    let receives: Vec<_> = (0..rounds)
        // SAFETY: the buffer is empty.
        .map(|_| unsafe { world.at(1).receive(Match::any_tag(), EMPTY) })
        .collect();
    if world.rng.bool() {
        let caller = world.peer(1, 0);
        _ = world.at(1).established(caller);
    }
    let sends: Vec<_> = (0..rounds)
        .map(|tag| {
            let peer = world.peer(0, 1);
            let sent = send(world, 0, peer, Label::tag(tag));
            world.at(0).remove_peer(peer).unwrap();
            sent
        })
        .collect();
    sends.into_iter().for_each(|sent| assert_eq!(world.finish(0, sent), Ok(())));
    for (tag, receive) in (0..).zip(receives) {
        let Ok(Started::Pending(request)) = receive else { panic!("nothing had been sent") };
        let status = world.wait(1, request);
        assert_eq!((status.outcome.result(), status.tag), (Ok(()), tag));
    }
    world.close_all();
}

pub(crate) fn of_its_own_address(world: &mut World) {
    for _ in 0..3 {
        let itself = world.peer(0, 0);
        let sent = send(world, 0, itself, Label::tag(1).until(Until::Delivered));
        assert_eq!(world.finish(0, sent), Ok(()));
        world.at(0).remove_peer(itself).unwrap();
    }
    world.close_all();
}

pub(crate) fn right_after_accepting(world: &mut World) {
    let address = world.at(1).address();
    world.at(1).listen(1, Admission::AddressHolders).unwrap();
    let server = world.at(0).connect(&address, 1, Queue::default(), b"").unwrap();
    let ended = world.at(0).ended(server);
    world.settle();
    let (caller, ..) = world.at(1).next_caller().unwrap().unwrap();
    let client = world.at(1).accept(caller, Queue::default(), b"").unwrap();
    if world.rng.bool() {
        world.at(1).remove_peer(client).unwrap()
    } else {
        world.at(1).close()
    }
    assert_eq!(world.finish(0, ended), Ok(()));
    world.close_all();
}

/// Node 1 is kept connected by a send of its own, and turns a message away before all of it has come.
pub(crate) fn while_fragments_arrive(world: &mut World) {
    let (receiver, sender) = (world.peer(0, 1), world.peer(1, 0));
    _ = send(world, 1, sender, Label::tag(9).until(Until::Matched));
    world.settle();
    world.at(1).remove_peer(sender).unwrap();

    for _ in 0..20 {
        // The first ones fill the link, so that the last may be held up between two fragments.
        let len = world.rng.usize(..10_000);
        let mut loans = [(); 3].map(|()| Loan::new(vec![0; len]));
        let sends = loans.each_mut().map(|loan| {
            let buffer = loan.lend(world, len, true);
            // SAFETY: the loan outlives the send.
            unsafe { world.at(0).send(receiver, Label::tag(1).until(Until::Matched), buffer) }
        });
        for (refused, loan) in sends.into_iter().zip(&loans) {
            assert_eq!(world.finish(0, refused), Err(Error::Disconnected));
            world.take_back(loan);
        }
        let acknowledged = send(world, 0, receiver, Label::tag(2).until(Until::Delivered));
        assert_eq!(world.finish(0, acknowledged), Ok(()));
    }
    world.close_all();
}
