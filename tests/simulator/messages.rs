//! Random sends, receives, claims and cancellations, and MPI's rules to judge the outcome by.

use doorbell_core::{Error, Label, Match, Request, Stall, Started, Status, Until};

use crate::weather::Seen;
use crate::world::{Loan, World};

/// Bytes after each receive buffer, which must stay as they are.
const GUARD: [u8; 8] = *b"<guard!>";

/// A tag, or `None` for an untagged message.
type Tag = Option<u64>;

#[derive(Clone, Copy, Debug)]
enum Progress {
    Pending(Request),
    Over(Result<(), Error>, Option<Status>),
}

struct Send {
    from: usize,
    to: usize,
    tag: Tag,
    data: Option<u64>,
    loan: Loan,
    progress: Progress,
    was_cancelled: bool,
}

#[derive(Clone, Copy, Debug)]
struct Pattern {
    source: Option<usize>,
    tag: Tag,
    ignore: u64,
}

impl Pattern {
    fn accepts(&self, send: &Send) -> bool {
        self.source.is_none_or(|source| source == send.from)
            && self.tag.map(|tag| tag | self.ignore) == send.tag.map(|tag| tag | self.ignore)
    }

    fn at(&self, world: &mut World, node: usize) -> Match {
        let pattern = self.tag.map_or(Match::untagged(), |tag| Match::tag(tag).ignoring(self.ignore));
        self.source.map_or(pattern, |source| pattern.from(world.peer(node, source)))
    }
}

struct Receive {
    node: usize,
    pattern: Pattern,
    loan: Loan,
    progress: Progress,
    was_cancelled: bool,
}

impl Receive {
    /// Whether it holds what `send` sent, or as much of it as fits.
    fn holds(&self, status: &Status, send: &Send) -> bool {
        let (room, sent) = (self.loan.bytes.len() - GUARD.len(), &send.loan.bytes);
        let expected = if sent.len() > room { Err(Error::Truncated) } else { Ok(()) };
        (status.tag, status.length, status.data, status.outcome.result())
            == (send.tag.unwrap_or(0), sent.len() as u64, send.data, expected)
            && self.loan.bytes[..room.min(sent.len())] == sent[..room.min(sent.len())]
    }
}

/// Every operation so far, in the order posted.
#[derive(Default)]
pub(crate) struct Messages {
    sends: Vec<Send>,
    receives: Vec<Receive>,
}

fn random_tag(world: &mut World) -> Tag {
    (world.rng.u8(..6) != 0).then(|| world.rng.u64(..6))
}

impl Messages {
    pub(crate) fn act(&mut self, world: &mut World, node: usize) {
        let other = world.rng.usize(..world.nodes.len());
        let ignore = world.rng.choice([0, 0, 1 << 32, 1, 6, u64::MAX]).unwrap();
        let pattern = Pattern { source: world.rng.bool().then_some(other), tag: random_tag(world), ignore };
        match world.rng.u8(..20) {
            0 => self.cancel(world, node),
            1 | 2 => _ = self.claim(world, node, pattern),
            3..=9 => self.receive(world, node, pattern),
            _ => self.send(world, node, other),
        }
    }

    fn send(&mut self, world: &mut World, from: usize, to: usize) {
        let (len, tag) = (world.random_length(), random_tag(world));
        let mut loan = Loan::new(vec![0; len]);
        world.rng.fill(&mut loan.bytes);
        let data = (world.rng.u8(..4) == 0).then(|| world.rng.u64(..));
        let until = [Until::Delivered, Until::Matched].get(world.rng.usize(..8)).copied().unwrap_or_default();
        let label = tag.map_or(Label::untagged(), Label::tag).until(until);
        let (label, peer, buffer) = (
            data.map_or(label, |data| label.with_data(data)),
            world.peer(from, to),
            loan.lend(world, len, true),
        );
        let (is_posted, unrung) = (world.rng.bool(), world.link(from).unrung());
        let endpoint = world.at(from);
        // SAFETY: the loan is kept for the rest of the run.
        let started = unsafe {
            if is_posted {
                endpoint.post_send(peer, label, buffer)
            } else {
                endpoint.send(peer, label, buffer)
            }
        };
        if world.link(from).unrung() > unrung {
            assert!(is_posted && matches!(started, Ok(Started::Pending(_))), "a send was not rung for");
            world.network.borrow_mut().note(Seen::SendHeld);
        }
        if started == Ok(Started::Done(())) {
            world.link(from).assert_has_left(&loan.bytes);
        }
        let progress = match started {
            Ok(Started::Pending(request)) => Progress::Pending(request),
            Err(Error::TooManyRequests) => return world.take_back(&loan),
            result => {
                world.take_back(&loan);
                Progress::Over(result.map(drop), None)
            }
        };
        self.sends.push(Send { from, to, tag, data, loan, progress, was_cancelled: false });
    }

    fn receive(&mut self, world: &mut World, node: usize, pattern: Pattern) {
        let (len, wanted) = (world.random_length().max(world.random_length()), pattern.at(world, node));
        // SAFETY: the loan is kept for the rest of the run.
        self.post(world, node, pattern, len, |world, buffer| unsafe {
            world.at(node).receive(wanted, buffer)
        });
    }

    /// Returns whether it found a message.
    fn claim(&mut self, world: &mut World, node: usize, pattern: Pattern) -> bool {
        let wanted = pattern.at(world, node);
        // A claim needs a request in order to be received, so see first that there is one.
        let peer = world.peer(node, node);
        let Ok(Started::Pending(spare)) = world.nodes[node].endpoint.ended(peer) else {
            self.free_a_request_if_stalled(world, node);
            return false;
        };
        world.nodes[node].endpoint.cancel(spare).unwrap();
        world.take(node, spare).unwrap();
        let probed = world.nodes[node].endpoint.probe(wanted);
        let Ok(Some((claim, status))) = world.nodes[node].endpoint.claim(wanted) else { return false };
        assert_eq!(probed, Ok(Some(status)));
        // SAFETY: the loan is kept for the rest of the run.
        self.post(world, node, pattern, status.length.min(1 << 17) as usize, |world, buffer| unsafe {
            world.at(node).receive_claimed(claim, buffer)
        });
        true
    }

    /// Sends that wait for a node's own receives can fill its table, and leave it no request to receive with.
    fn free_a_request_if_stalled(&mut self, world: &mut World, node: usize) {
        if matches!(world.nodes[node].endpoint.stall(), Some(Stall::Receiving(_)))
            && let Some(send) = self.sends.iter_mut().rfind(|send| {
                send.from == node && !send.was_cancelled && matches!(send.progress, Progress::Pending(_))
            })
            && let Progress::Pending(request) = send.progress
        {
            send.was_cancelled = true;
            world.at(node).cancel(request).unwrap();
        }
    }

    fn post(
        &mut self,
        world: &mut World,
        node: usize,
        pattern: Pattern,
        len: usize,
        start: impl FnOnce(&mut World, doorbell_core::Buffer) -> Result<Started<Status>, Error>,
    ) {
        let mut loan = Loan::new([&vec![0xDD; len][..], &GUARD].concat());
        let buffer = loan.lend(world, len, false);
        let progress = match start(world, buffer) {
            Ok(Started::Pending(request)) => Progress::Pending(request),
            Ok(Started::Done(status)) => Progress::Over(status.outcome.result(), Some(status)),
            Err(Error::TooManyRequests) => return world.take_back(&loan),
            Err(error) => Progress::Over(Err(error), None),
        };
        if matches!(progress, Progress::Over(..)) {
            world.take_back(&loan);
        }
        self.receives.push(Receive { node, pattern, loan, progress, was_cancelled: false });
    }

    fn cancel(&mut self, world: &mut World, node: usize) {
        let sends = self
            .sends
            .iter_mut()
            .filter(|send| send.from == node)
            .map(|send| (send.progress, &mut send.was_cancelled));
        let receives = self
            .receives
            .iter_mut()
            .filter(|receive| receive.node == node)
            .map(|receive| (receive.progress, &mut receive.was_cancelled));
        let pending: Vec<_> =
            sends.chain(receives).filter(|(progress, _)| matches!(progress, Progress::Pending(_))).collect();
        if let Some((Progress::Pending(request), was_cancelled)) = world.rng.choice(pending) {
            *was_cancelled = true;
            world.at(node).cancel(request).unwrap();
        }
    }

    /// Takes the requests that are complete.
    pub(crate) fn collect(&mut self, world: &mut World) {
        let sends = self.sends.iter_mut().map(|send| (send.from, &send.loan, &mut send.progress, true));
        let receives = self
            .receives
            .iter_mut()
            .map(|receive| (receive.node, &receive.loan, &mut receive.progress, false));
        for (node, loan, progress, is_send) in sends.chain(receives) {
            if let Progress::Pending(request) = *progress
                && !world.is_dead(node)
                && let Some(status) = world.take(node, request)
            {
                *progress = Progress::Over(status.outcome.result(), Some(status));
                world.take_back(loan);
                if is_send && status.outcome.result().is_ok() && !world.is_garbling() {
                    world.link(node).assert_has_left(&loan.bytes);
                }
            }
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        let mut all = self
            .sends
            .iter()
            .map(|send| send.progress)
            .chain(self.receives.iter().map(|receive| receive.progress));
        all.all(|progress| matches!(progress, Progress::Over(..)))
    }

    /// Cancels the receives that have not matched, takes whatever has come, and says whether all has ended.
    pub(crate) fn drain(&mut self, world: &mut World) -> bool {
        for receive in self.receives.iter_mut().filter(|receive| !receive.was_cancelled) {
            if let Progress::Pending(request) = receive.progress
                && !world.is_dead(receive.node)
            {
                receive.was_cancelled = true;
                world.at(receive.node).cancel(request).unwrap();
            }
        }
        self.collect(world);
        let mut found = false;
        for (node, tag) in world.live_nodes().into_iter().flat_map(|node| [(node, Some(0)), (node, None)]) {
            found |= self.claim(world, node, Pattern { source: None, tag, ignore: u64::MAX });
        }
        let is_over = |node, progress| world.is_dead(node) || matches!(progress, Progress::Over(..));
        !found
            && self.sends.iter().all(|send| is_over(send.from, send.progress))
            && self.receives.iter().all(|receive| is_over(receive.node, receive.progress))
    }

    /// Done sends may still be on their way.
    pub(crate) fn receive_the_rest(&mut self, world: &mut World) {
        world.run_until("the last messages are in", |world| !world.step() & self.drain(world));
    }

    pub(crate) fn verify(&self, world: &mut World) {
        let mut is_taken: Vec<bool> = self
            .sends
            .iter()
            .map(|send| matches!(send.progress, Progress::Over(Err(Error::Cancelled), _)))
            .collect();
        for receive in self.receives.iter().filter(|receive| !world.is_dead(receive.node)).collect::<Vec<_>>()
        {
            assert!(receive.loan.bytes.ends_with(&GUARD));
            let Progress::Over(result, status) = receive.progress else {
                panic!("a receive never completed")
            };
            let handle = status.and_then(|status| status.peer);
            let source =
                (0..world.nodes.len()).find(|&other| Some(world.peer(receive.node, other)) == handle);
            match (result, status, source.or(receive.pattern.source)) {
                (Err(Error::Cancelled), ..) => assert!(receive.was_cancelled),
                (Ok(()) | Err(Error::Truncated), Some(status), Some(source)) => {
                    // Of a dead sender's messages, those that needed it are gone.
                    let (index, send) = (self.sends.iter().enumerate())
                        .filter(|&(index, send)| {
                            !is_taken[index]
                                && (send.from, send.to) == (source, receive.node)
                                && receive.pattern.accepts(send)
                        })
                        .find(|(_, send)| !world.is_dead(source) || receive.holds(&status, send))
                        .expect("a message came that was never sent");
                    assert!(
                        receive.holds(&status, send),
                        "{:?} got {status:?}, not send {index}",
                        receive.pattern
                    );
                    is_taken[index] = true;
                }
                (result, _, source) => {
                    world.assert_excused(result.unwrap_err(), source.expect("any source never fails"))
                }
            }
        }
        self.verify_sends(world, &is_taken);
    }

    fn verify_sends(&self, world: &World, is_taken: &[bool]) {
        for (index, send) in self.sends.iter().enumerate() {
            match send.progress {
                Progress::Pending(_) => assert!(world.is_dead(send.from)),
                Progress::Over(Err(Error::Cancelled), _) => assert!(send.was_cancelled),
                Progress::Over(Err(error), _) => world.assert_excused(error, send.to),
                // An empty message of a dead sender may have been taken for its twin.
                Progress::Over(Ok(()), _) => {
                    let is_ambiguous = world.is_dead(send.from) && self.has_twin(index);
                    assert!(
                        is_taken[index] || is_ambiguous || world.is_dead(send.to),
                        "send {index} was done but never arrived"
                    );
                }
            }
        }
    }

    fn has_twin(&self, index: usize) -> bool {
        let likeness = |send: &Send| (send.from, send.to, send.tag, send.data, send.loan.bytes.len());
        self.sends[..index].iter().any(|earlier| likeness(earlier) == likeness(&self.sends[index]))
    }
}
