//! Random puts, gets and atomics, checked against a private copy of each region.
//!
//! Each initiator has its own part of every node's region, and fences only where two of its accesses
//! overlap. All of them also add to one shared word.

use std::ops::Range;

use doorbell_core::{Access, Atomic, AtomicOp, Error, Region, RegionInfo, Remote, Request, Signal, Started};

use crate::weather::Seen;
use crate::world::{Loan, World};

const KEY: u64 = 77;

// The layout of one initiator's part, which follows the shared word.
const SIGNAL: Range<usize> = 0..8;
const SIGNALLED: Range<usize> = 8..2008;
const FREE: Range<usize> = 2008..30_000;

fn part(initiator: usize) -> usize {
    8 + initiator * FREE.end
}

enum Expect {
    Nothing,
    Bytes(Vec<u8>),
    Value(u64),
    Attached,
    /// With the number of operations before it.
    Flushed(usize),
}

/// One initiator's dealings with one target.
struct Dealings {
    from: usize,
    to: usize,
    remote: Remote,
    /// Its part of the target's region.
    part: *const [u8],
    started: usize,
    /// What its part should hold once all has landed.
    shadow: Vec<u8>,
    unfenced: Vec<Range<usize>>,
    pending: Vec<(Request, Loan, Expect)>,
    additions: u64,
    is_flushed: bool,
}

pub(crate) struct Accesses {
    /// Each node's region. The words keep it aligned.
    regions: Vec<*mut [u64]>,
    dealings: Vec<Dealings>,
    is_garbled: bool,
}

impl Accesses {
    pub(crate) fn new(world: &mut World) -> Self {
        let count = world.nodes.len();
        let regions: Vec<_> =
            (0..count).map(|_| Box::into_raw(vec![0u64; part(count) / 8].into_boxed_slice())).collect();
        for (node, &words) in world.nodes.iter().zip(&regions) {
            // SAFETY: the memory lives until the scenario is over.
            unsafe {
                node.regions.register(Region {
                    key: KEY,
                    base: words.cast(),
                    len: part(count),
                    access: Access::READ_WRITE,
                })
            }
            .unwrap();
        }
        Self { regions, dealings: Vec::new(), is_garbled: world.is_garbling() }
    }

    fn bytes(&self, node: usize) -> &[u8] {
        // SAFETY: the simulation has one thread, and no endpoint runs while this is borrowed.
        zerocopy::IntoBytes::as_bytes(unsafe { &*self.regions[node] })
    }

    pub(crate) fn act(&mut self, world: &mut World, from: usize) {
        let to = world.rng.usize(..world.nodes.len());
        let known = self.dealings.iter().position(|dealings| (dealings.from, dealings.to) == (from, to));
        let index = known.unwrap_or_else(|| {
            let (remote, shadow) = (Remote::by_key(world.peer(from, to), KEY), vec![0; FREE.end]);
            self.dealings.push(Dealings {
                from,
                to,
                remote,
                part: std::ptr::slice_from_raw_parts(
                    self.regions[to].cast::<u8>().wrapping_add(part(from)),
                    FREE.end,
                ),
                started: 0,
                shadow,
                unfenced: Vec::new(),
                pending: Vec::new(),
                additions: 0,
                is_flushed: true,
            });
            self.dealings.len() - 1
        });
        let dealings = &mut self.dealings[index];
        match world.rng.u8(..12) {
            0 => dealings.attach(world),
            1 => dealings.flush(world),
            2 | 3 => dealings.put_signal(world),
            4 | 5 => dealings.atomic(world),
            6 => dealings.add_to_shared_word(world),
            kind => dealings.put_or_get(world, kind < 10),
        }
    }

    /// A signal that has landed implies all the bytes before it.
    pub(crate) fn check_signals(&self) {
        for dealings in self.dealings.iter().filter(|_| !self.is_garbled) {
            let part = &self.bytes(dealings.to)[part(dealings.from)..];
            assert!(
                part[SIGNALLED].iter().all(|&byte| byte >= part[SIGNAL.start]),
                "a signal overtook its put"
            );
        }
    }

    pub(crate) fn collect(&mut self, world: &mut World) {
        for dealings in
            self.dealings.iter_mut().filter(|dealings| !world.is_dead(dealings.from)).collect::<Vec<_>>()
        {
            for (request, loan, expect) in std::mem::take(&mut dealings.pending) {
                match world.take(dealings.from, request) {
                    Some(status) => {
                        dealings.judge(world, status.outcome.result().map(|()| status.data), &loan, &expect)
                    }
                    None => dealings.pending.push((request, loan, expect)),
                }
            }
        }
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.dealings.iter().all(|dealings| dealings.pending.is_empty())
    }

    /// Flushes, and says whether all has ended.
    pub(crate) fn drain(&mut self, world: &mut World) -> bool {
        self.collect(world);
        let mut is_over = true;
        for dealings in &mut self.dealings {
            if !world.is_dead(dealings.from) {
                if !dealings.is_flushed {
                    dealings.flush(world);
                }
                is_over &= dealings.is_flushed && dealings.pending.is_empty();
            }
        }
        is_over
    }

    pub(crate) fn verify(&self, world: &World) {
        let alive = |dealings: &&Dealings| !world.is_dead(dealings.from) && !world.is_dead(dealings.to);
        for dealings in self.dealings.iter().filter(alive) {
            assert!(
                self.bytes(dealings.to)[part(dealings.from)..][..FREE.end] == dealings.shadow,
                "a region differs after a flush"
            );
        }
        for node in (0..world.nodes.len()).filter(|_| world.live_nodes().len() == world.nodes.len()) {
            let additions: u64 = self
                .dealings
                .iter()
                .filter(|dealings| dealings.to == node)
                .map(|dealings| dealings.additions)
                .sum();
            assert_eq!(self.bytes(node)[..8], additions.to_ne_bytes());
        }
    }
}

impl Drop for Accesses {
    fn drop(&mut self) {
        // SAFETY: they came from boxes, and no endpoint runs any more.
        self.regions.iter().for_each(|&words| drop(unsafe { Box::from_raw(words) }));
    }
}

impl Dealings {
    /// Fences if need be, and returns the offset in the region.
    fn prepare(&mut self, world: &mut World, range: &Range<usize>) -> u64 {
        if self.unfenced.iter().any(|earlier| earlier.start < range.end && range.start < earlier.end) {
            world.at(self.from).fence(self.remote.peer()).unwrap();
            self.unfenced.clear();
        }
        self.unfenced.push(range.clone());
        (part(self.from) + range.start) as u64
    }

    /// Records a new operation. Returns false if it was refused for lack of a request.
    fn record(
        &mut self,
        world: &mut World,
        started: Result<Started<Option<u64>>, Error>,
        loan: Loan,
        expect: Expect,
    ) -> bool {
        if started == Err(Error::TooManyRequests) {
            world.take_back(&loan);
            return false;
        }
        self.is_flushed = matches!(expect, Expect::Flushed(_));
        self.started += 1;
        match started {
            Ok(Started::Pending(request)) => self.pending.push((request, loan, expect)),
            Ok(Started::Done(value)) => self.judge(world, Ok(value), &loan, &expect),
            Err(error) => self.judge(world, Err(error), &loan, &expect),
        }
        true
    }

    fn judge(&mut self, world: &mut World, result: Result<Option<u64>, Error>, loan: &Loan, expect: &Expect) {
        world.take_back(loan);
        match (result, expect) {
            (Err(error), _) => world.assert_excused(error, self.to),
            _ if world.is_garbling() || world.is_dead(self.to) || world.excuse.is_some() => {}
            (Ok(_), Expect::Bytes(bytes)) => assert!(loan.bytes == *bytes, "a get read the wrong bytes"),
            (Ok(value), Expect::Value(expected)) => assert_eq!(value, Some(*expected)),
            // Later accesses would be in the shadow, and need not have landed.
            (Ok(_), &Expect::Flushed(before)) if before + 1 == self.started => {
                // SAFETY: the regions outlive the dealings, and no endpoint runs while this is borrowed.
                assert!(unsafe { &*self.part } == self.shadow, "a flush was done before an access");
                let mut network = world.network.borrow_mut();
                if self.remote.is_direct() && network.seen.contains(&Seen::InlineWrite) {
                    network.note(Seen::InlineFlush);
                }
            }
            (Ok(_), Expect::Attached) => {
                self.remote =
                    self.remote.described_by(&zerocopy::FromBytes::read_from_bytes(&loan.bytes).unwrap())
            }
            _ => {}
        }
    }

    fn start(
        &mut self,
        world: &mut World,
        (bytes, is_source): (Vec<u8>, bool),
        expect: Expect,
        start: impl FnOnce(&mut World, &Remote, doorbell_core::Buffer, *mut u8) -> Result<Started, Error>,
    ) -> bool {
        let (len, mut loan) = (bytes.len(), Loan::new(bytes));
        let buffer = loan.lend(world, len, is_source);
        let started =
            start(world, &self.remote, buffer, loan.bytes.as_mut_ptr()).map(|started| match started {
                Started::Done(()) => Started::Done(None),
                Started::Pending(request) => Started::Pending(request),
            });
        self.record(world, started, loan, expect)
    }

    fn attach(&mut self, world: &mut World) {
        let (from, room) = (self.from, (vec![0; size_of::<RegionInfo>()], false));
        // SAFETY: the loan is kept until the operation completes.
        self.start(world, room, Expect::Attached, |world, remote, _, info| unsafe {
            world.at(from).attach(remote, info.cast())
        });
    }

    fn flush(&mut self, world: &mut World) {
        let from = self.from;
        self.start(world, (Vec::new(), true), Expect::Flushed(self.started), |world, remote, _, _| {
            world.at(from).flush(remote.peer())
        });
    }

    fn put_or_get(&mut self, world: &mut World, is_put: bool) {
        let (from, start) = (self.from, world.rng.usize(FREE));
        let range = start..FREE.end.min(start + world.random_length());
        let (offset, mut bytes) = (self.prepare(world, &range), vec![0; range.len()]);
        world.rng.fill(&mut bytes);
        let expect =
            if is_put { Expect::Nothing } else { Expect::Bytes(self.shadow[range.clone()].to_vec()) };
        let accepted = self.start(world, (bytes.clone(), is_put), expect, |world, remote, buffer, _| {
            // SAFETY: the loan is kept until the operation completes.
            unsafe {
                if is_put {
                    world.at(from).put(remote, offset, buffer)
                } else {
                    world.at(from).get(remote, offset, buffer)
                }
            }
        });
        if accepted && is_put {
            self.shadow[range].copy_from_slice(&bytes);
        }
    }

    fn put_signal(&mut self, world: &mut World) {
        let (from, round) = (self.from, self.shadow[SIGNAL.start].saturating_add(1));
        let offset = self.prepare(world, &(SIGNAL.start..SIGNALLED.end));
        let atomic = Atomic::u64(AtomicOp::Swap, u64::from_ne_bytes([round; 8]));
        if self.start(
            world,
            (vec![round; SIGNALLED.len()], true),
            Expect::Nothing,
            |world, region, buffer, _| {
                // SAFETY: the loan is kept until the operation completes.
                unsafe {
                    world.at(from).put_signal(
                        region,
                        offset + SIGNALLED.start as u64,
                        buffer,
                        Signal { region, offset, atomic },
                    )
                }
            },
        ) {
            self.shadow[SIGNAL.start..SIGNALLED.end].fill(round);
        }
    }

    fn atomic(&mut self, world: &mut World) {
        let at = world.rng.usize(FREE.start..FREE.start + 64) & !3;
        let (offset, operand) = (self.prepare(world, &(at..at + 4)), world.rng.u32(..));
        let old = u32::from_ne_bytes(self.shadow[at..at + 4].try_into().unwrap());
        let (atomic, new) = match world.rng.u8(..4) {
            0 => (Atomic::u32(AtomicOp::Add, operand), old.wrapping_add(operand)),
            1 => (Atomic::u32(AtomicOp::Xor, operand), old ^ operand),
            2 => (Atomic::u32(AtomicOp::CompareSwap, operand).expecting(old.into()), operand),
            _ => (Atomic::u32(AtomicOp::CompareSwap, operand).expecting((!old).into()), old),
        };
        let mut loan = Loan::new(Vec::new());
        loan.lend(world, 0, true);
        let started = world.at(self.from).fetch(&self.remote, offset, atomic).map(|started| match started {
            Started::Done(value) => Started::Done(Some(value)),
            Started::Pending(request) => Started::Pending(request),
        });
        if self.record(world, started, loan, Expect::Value(old.into())) {
            self.shadow[at..at + 4].copy_from_slice(&new.to_ne_bytes());
        }
    }

    fn add_to_shared_word(&mut self, world: &mut World) {
        let (from, one) = (self.from, Atomic::u64(AtomicOp::Add, 1));
        let accepted = self.start(world, (Vec::new(), true), Expect::Nothing, |world, remote, _, _| {
            world.at(from).update(remote, 0, one)
        });
        self.additions += u64::from(accepted);
    }
}
