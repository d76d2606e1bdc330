//! Many connections to one listener, while connection frames are lost, doubled and reordered.

use doorbell_core::{Admission, Error, Label, Match, Peer, Queue, Started};

use crate::world::{EMPTY, World};

const SERVER: usize = 0;
const PORT: u32 = 80;

/// Runs an operation to its end, while the server answers callers: it accepts even numbers.
fn finish(
    world: &mut World,
    node: usize,
    accepted: &mut Vec<(u8, Peer)>,
    started: Result<Started, Error>,
) -> Result<(), Error> {
    let Started::Pending(request) = started? else { return Ok(()) };
    let mut outcome = None;
    world.run_until("a connection's operation ends", |world| {
        while let Some((caller, PORT, &[number])) = world.nodes[SERVER].endpoint.next_caller().unwrap() {
            // A caller whose answer was lost may have given up this attempt and made another.
            match number % 2 {
                0 => accepted
                    .extend(world.at(SERVER).accept(caller, Queue::Own, b"yes").map(|peer| (number, peer))),
                _ => _ = world.at(SERVER).reject(caller, b"no"),
            }
        }
        outcome = outcome.or_else(|| world.take(node, request));
        outcome.is_some()
    });
    outcome.unwrap().outcome.result()
}

pub(crate) fn scenario(world: &mut World) {
    if let Some(datagrams) = &mut world.network.borrow_mut().weather.datagrams {
        datagrams.reach_listeners = true;
    }
    let (address, mut accepted) = (world.at(SERVER).address(), Vec::new());
    let is_open = world.rng.bool();
    world
        .at(SERVER)
        .listen(PORT, if is_open { Admission::Anyone } else { Admission::AddressHolders })
        .unwrap();
    let attempts: Vec<_> = (0..world.rng.u8(1..7))
        .map(|number| {
            let (node, has_secret, port) = (
                world.rng.usize(1..world.nodes.len()),
                world.rng.u8(..4) != 0,
                PORT + u32::from(world.rng.u8(..6) == 0),
            );
            let address = if has_secret { address } else { address.without_secret() };
            let expected = match (has_secret, port == PORT) {
                (true, false) => Err(Error::NoListener),
                (false, listens) if !(listens && is_open) => Err(Error::WrongSecret),
                _ if number % 2 == 1 => Err(Error::Rejected),
                _ => Ok(()),
            };
            (
                number,
                node,
                world.at(node).connect(&address, port, Queue::default(), &[number]).unwrap(),
                expected,
            )
        })
        .collect();

    for (number, node, peer, expected) in attempts {
        let established = world.at(node).established(peer);
        assert_eq!(finish(world, node, &mut accepted, established), expected);
        let answer: &[u8] = expected
            .map_or_else(|error| if error == Error::Rejected { &b"no"[..] } else { b"" }, |()| b"yes");
        assert_eq!(world.at(node).private_data(peer), Ok(answer));
        if expected.is_ok() {
            send_and_leave(world, node, peer, number, &mut accepted);
        }
        world.at(node).remove_peer(peer).unwrap();
        assert_eq!(world.at(node).state(peer), Err(Error::UnknownPeer));
    }
    world.close_all();
}

/// What was sent before a disconnect can be received after it, and only by name.
fn send_and_leave(world: &mut World, node: usize, peer: Peer, number: u8, accepted: &mut Vec<(u8, Peer)>) {
    // SAFETY: the buffer is empty.
    let sent = unsafe { world.at(node).send(peer, Label::untagged().with_data(number.into()), EMPTY) };
    let left = world.at(node).disconnect(peer);
    assert_eq!((finish(world, node, accepted, sent), finish(world, node, accepted, left)), (Ok(()), Ok(())));

    let server = world.at(SERVER);
    assert_eq!(server.probe(Match::untagged()), Ok(None));
    let received = accepted.extract_if(.., |&mut (caller, _)| caller == number).filter_map(|(_, caller)| {
        // SAFETY: the buffer is empty.
        let started = unsafe { server.receive(Match::untagged().from(caller), EMPTY) };
        server.remove_peer(caller).unwrap();
        if let Ok(Started::Done(status)) = started { status.data } else { None }
    });
    assert_eq!(received.collect::<Vec<_>>(), [u64::from(number)]);
}
