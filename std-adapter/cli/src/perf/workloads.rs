//! The measured work. Both processes run the same code, each in its role.

use std::time::Instant;

use anyhow::{Result, ensure};
use doorbell::{Access, Atomic, AtomicOp, Endpoint, Match, Peer, Received, Remote, Request, SharedBuffer};

use super::payload::{Coverage, Payload};
use super::plan::{Buffers, Task, Test};

const DATA: u64 = 1;
const SIGNAL: u64 = 2;
const FIRST_SCATTERED_TAG: u64 = 16;

const WINDOW: usize = 64;

/// A stream's buffers together. It is larger than a core's own caches, as in real use.
pub(super) const ARENA: usize = 16 << 20;

/// The most round trips that are timed one by one.
const SAMPLES: usize = 1 << 21;

/// By what factor the rounds of one trial may exceed those of the last.
const MAX_GROWTH: u64 = 8;

/// How many buffers a stream has.
pub(super) fn window(len: usize) -> usize {
    (ARENA / len.max(1)).clamp(1, WINDOW)
}

#[derive(Default)]
pub(super) struct Timing {
    /// The mean for one message or access.
    pub(super) seconds: f64,
    /// For latency: half of each round trip, in nanoseconds and in order of size.
    pub(super) samples: Vec<f32>,
}

pub(super) struct Pair {
    pub(super) endpoint: Endpoint,
    pub(super) peer: Peer,
    pub(super) leads: bool,
}

/// Buffers, and the requests that own them while they are in flight.
struct Batch<B: Payload> {
    idle: Vec<B>,
    sends: Vec<Request<B>>,
    receives: Vec<Request<B, Received>>,
}

impl<B: Payload> Batch<B> {
    fn new(pair: &Pair, count: usize, len: usize) -> Result<Self> {
        let idle = (0..count).map(|_| B::new(pair.endpoint.domain(), len)).collect::<Result<_>>()?;
        Ok(Self { idle, sends: Vec::with_capacity(count), receives: Vec::with_capacity(count) })
    }

    /// Sends each buffer with the tag and number that `label` gives for its place.
    #[inline(always)]
    fn send(&mut self, pair: &mut Pair, coverage: Coverage, label: impl Fn(usize) -> (u64, u64)) {
        self.sends.extend(self.idle.drain(..).enumerate().map(
            #[inline(always)]
            |(place, mut buffer)| {
                let (tag, number) = label(place);
                buffer.stamp(number, coverage);
                pair.endpoint.post_send(pair.peer, tag, buffer)
            },
        ));
    }

    #[inline(always)]
    fn receive(&mut self, pair: &mut Pair, tag: impl Fn(usize) -> u64) {
        self.receives.extend(self.idle.drain(..).enumerate().map(
            #[inline(always)]
            |(place, buffer)| pair.endpoint.post_recv(Match::tag(tag(place)).from(pair.peer), buffer),
        ));
    }

    /// Waits for all. The receives must hold the numbers from `first` on.
    #[inline(always)]
    fn finish(&mut self, pair: &mut Pair, first: u64, coverage: Coverage) -> Result<()> {
        for send in self.sends.drain(..) {
            self.idle.push(pair.endpoint.wait(send).map_err(doorbell::Error::from)?.0);
        }
        for (number, receive) in (first..).zip(self.receives.drain(..)) {
            let (buffer, _) = pair.endpoint.wait(receive).map_err(doorbell::Error::from)?;
            buffer.check(number, coverage)?;
            self.idle.push(buffer);
        }
        Ok(())
    }
}

impl Pair {
    pub(super) fn run(&mut self, task: &Task) -> Result<Timing> {
        match task.buffers {
            Buffers::Private => self.run_with::<Vec<u8>>(task),
            Buffers::Shared => self.run_with::<SharedBuffer>(task),
        }
    }

    fn run_with<B: Payload>(&mut self, task: &Task) -> Result<Timing> {
        match task.test {
            Test::Latency => self.ping_pong::<B>(task),
            Test::Rate | Test::Bandwidth => self.stream::<B>(task),
            Test::MatchPosted | Test::MatchUnexpected => self.matching(task),
            Test::Put | Test::Get | Test::Atomic => self.access(task),
        }
    }

    /// Passes a number from the leader to the follower, or the other way.
    #[inline(always)]
    fn tell(&mut self, from_leader: bool, number: u64) -> Result<u64> {
        let mut word = [number];
        if self.leads == from_leader {
            self.endpoint.send(self.peer, SIGNAL, &word)?;
        } else {
            self.endpoint.recv(Match::tag(SIGNAL).from(self.peer), &mut word)?;
        }
        Ok(word[0])
    }

    /// Seconds per round: one round with every byte checked, then ever more until they fill the time.
    #[inline(always)]
    fn timed(
        &mut self,
        task: &Task,
        mut round: impl FnMut(&mut Self, u64, Coverage) -> Result<()>,
    ) -> Result<f64> {
        round(self, 0, Coverage::Whole)?;
        let (mut next, mut rounds) = (1, 1);
        loop {
            let start = Instant::now();
            (next..next + rounds).try_for_each(|number| round(self, number, Coverage::Ends))?;
            let (elapsed, done) = (start.elapsed(), rounds);
            let growth = (1.1 * task.time.div_duration_f64(elapsed)).min(MAX_GROWTH as f64);
            next += rounds;
            rounds = self
                .tell(true, if elapsed >= task.time { 0 } else { (rounds as f64 * growth).ceil() as u64 })?;
            ensure!(rounds <= done.saturating_mul(MAX_GROWTH), "the leader asks for too many rounds");
            if rounds == 0 {
                return Ok(elapsed.as_secs_f64() / done as f64);
            }
        }
    }

    fn ping_pong<B: Payload>(&mut self, task: &Task) -> Result<Timing> {
        let (domain, from_peer) = (self.endpoint.domain(), Match::tag(DATA).from(self.peer));
        let (mut outgoing, mut incoming) = (B::new(domain, task.size)?, B::new(domain, task.size)?);
        let (mut samples, mut last) = (vec![0.0f32; if self.leads { SAMPLES } else { 0 }], Instant::now());
        samples.fill(-1.0);
        let mut rounds = 0;
        let seconds = self.timed(task, |pair, number, coverage| {
            outgoing.stamp(number, coverage);
            if pair.leads {
                pair.endpoint.send(pair.peer, DATA, &outgoing)?;
                // The clock is read while the message is on its way, so that it adds nothing.
                let now = Instant::now();
                samples[number as usize % SAMPLES] =
                    (now - std::mem::replace(&mut last, now)).as_nanos() as f32 / 2.0;
                rounds = number as usize;
            }
            pair.endpoint.recv(from_peer, &mut incoming)?;
            if !pair.leads {
                pair.endpoint.send(pair.peer, DATA, &outgoing)?;
            }
            incoming.check(number, coverage)
        })?;
        // The first two samples span the set-up and the round that checks every byte.
        samples.truncate(rounds + 1);
        samples.drain(..samples.len().saturating_sub(1).min(2));
        samples.sort_unstable_by(f32::total_cmp);
        Ok(Timing { seconds: seconds / 2.0, samples })
    }

    fn stream<B: Payload>(&mut self, task: &Task) -> Result<Timing> {
        let count = window(task.size);
        let mut batch = Batch::<B>::new(self, count, task.size)?;
        let seconds = self.timed(task, |pair, round, coverage| {
            if pair.leads {
                batch.send(pair, coverage, |place| (DATA, round + place as u64))
            } else {
                batch.receive(pair, |_| DATA)
            }
            batch.finish(pair, round, coverage)?;
            pair.tell(false, 0).map(drop)
        })?;
        Ok(Timing { seconds: seconds / count as f64, ..Timing::default() })
    }

    fn matching(&mut self, task: &Task) -> Result<Timing> {
        let (mut batch, mut order) =
            (Batch::<Vec<u8>>::new(self, task.size, 8)?, Vec::from_iter(0..task.size));
        fastrand::Rng::with_seed(0).shuffle(&mut order);
        let (tag, receives_first) =
            (|place: usize| FIRST_SCATTERED_TAG + place as u64 * 7919, task.test == Test::MatchPosted);
        let seconds = self.timed(task, |pair, round, coverage| {
            if pair.leads == receives_first {
                pair.tell(!pair.leads, 0)?;
            }
            if pair.leads {
                batch.send(pair, coverage, |place| (tag(order[place]), round + order[place] as u64))
            } else {
                batch.receive(pair, tag)
            }
            if pair.leads != receives_first {
                pair.tell(pair.leads, 0)?;
            }
            batch.finish(pair, round, coverage)?;
            pair.tell(false, 0).map(drop)
        })?;
        Ok(Timing { seconds: seconds / task.size as f64, ..Timing::default() })
    }

    /// The follower only holds the region, and makes progress while it waits to be told that all is over.
    fn access(&mut self, task: &Task) -> Result<Timing> {
        let (domain, words) = (self.endpoint.domain(), vec![0u64; task.size.div_ceil(8)]);
        let (key, _region): (_, Box<dyn Send>) = match task.buffers {
            Buffers::Shared => domain
                .region(task.size, Access::READ_WRITE)
                .map(|region| (region.key(), Box::new(region) as _))?,
            Buffers::Private => {
                let region =
                    domain.register(None, words, Access::READ_WRITE).map_err(doorbell::Error::from)?;
                (region.key(), Box::new(region))
            }
        };
        let key = self.tell(false, key)?;
        let region =
            if self.leads { self.endpoint.attach(self.peer, key)? } else { Remote::by_key(self.peer, key) };
        let (count, mut buffer) = (window(task.size), vec![0u8; task.size]);
        let seconds = self.timed(task, |pair, round, coverage| {
            if pair.leads {
                pair.access_round(task.test, &region, &mut buffer, (round, count), coverage)
            } else {
                Ok(())
            }
        })?;
        Ok(Timing { seconds: seconds / count as f64, ..Timing::default() })
    }

    #[inline(always)]
    fn access_round(
        &mut self,
        test: Test,
        region: &Remote,
        buffer: &mut Vec<u8>,
        (round, count): (u64, usize),
        coverage: Coverage,
    ) -> Result<()> {
        let endpoint = &mut self.endpoint;
        if test == Test::Atomic {
            return (round * count as u64..).take(count).try_for_each(|expected| {
                ensure!(
                    endpoint.fetch(region, 0, Atomic::u64(AtomicOp::Add, 1))? == expected,
                    "an addition was lost"
                );
                Ok(())
            });
        }
        // Each test has one access of the other kind in the untimed round, to check against.
        let [puts, gets] = [Test::Put, Test::Get]
            .map(|kind| if test == kind { count } else { usize::from(coverage == Coverage::Whole) });
        if coverage == Coverage::Whole {
            buffer.stamp(round, coverage);
        }
        (0..puts).try_for_each(|_| endpoint.put(region, 0, buffer))?;
        endpoint.flush(self.peer)?;
        if coverage == Coverage::Whole {
            buffer.fill(0);
        }
        (0..gets).try_for_each(|_| endpoint.get(region, 0, buffer))?;
        if coverage == Coverage::Whole { buffer.check(round, coverage) } else { Ok(()) }
    }
}
