//! Registering the memory that RDMA reads and writes.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use doorbell_core::link::{Exposure, Window};
use doorbell_sys::verbs::{Mr, abi};

use super::rail::Rail;
use super::{Verbs, explain};
use crate::pins::Range;
use crate::{Access, Domain};

/// The most messages that are registered at once. Further ones are copied.
const MESSAGES: usize = 256;

/// A registration's local and remote key, for each rail.
pub(super) type Keys = [(u32, u32); 2];

/// Registrations that last for one transfer or message, for each rail.
pub(super) type Passing = [Option<Mr>; 2];

/// What a range is registered for. Whoever is sent a message from a region gets no right to write to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Purpose {
    Messages,
    Region(u64),
}

#[derive(Debug)]
pub(super) struct Registry {
    endpoint: u64,
    domain: Domain,
    /// This endpoint's view of the domain's ranges, so that using one takes no lock.
    known: BTreeMap<(Purpose, usize), (Arc<Range>, Keys)>,
    /// All that hold a registration of ours.
    ranges: Vec<Arc<Range>>,
    messages: Vec<(Window, Passing)>,
}

fn register(rails: &[Rail], start: usize, len: usize, rights: u32) -> io::Result<(Passing, Keys)> {
    let (mut registrations, mut keys) = (Passing::default(), Keys::default());
    for ((rail, registration), keys) in rails.iter().zip(&mut registrations).zip(&mut keys) {
        // SAFETY: the memory is lent for these rights until its transfer, message or range ends, and the
        // registration is dropped then.
        let made = registration
            .insert(unsafe { Mr::new(&rail.pd, std::ptr::with_exposed_provenance_mut(start), len, rights) }?);
        *keys = (made.lkey(), made.rkey());
    }
    Ok((registrations, keys))
}

impl Registry {
    pub(super) fn new(endpoint: u64, domain: &Domain) -> Self {
        Self {
            endpoint,
            domain: domain.clone(),
            known: BTreeMap::new(),
            ranges: Vec::new(),
            messages: Vec::new(),
        }
    }

    /// Traffic must not allocate.
    pub(super) fn reserve(&mut self) {
        self.messages.reserve(MESSAGES);
    }

    /// The keys of the range that holds some bytes and allows `access` to them, if there is one.
    fn lasting(
        &mut self,
        rails: &[Rail],
        purpose: Purpose,
        (start, len): (usize, usize),
        access: Access,
    ) -> io::Result<Option<Keys>> {
        let suits = |range: &Range| {
            let is_meant = purpose == Purpose::Messages || range.key.map(Purpose::Region) == Some(purpose);
            is_meant && range.is_live() && range.holds(start, len) && range.access.contains(access)
        };
        if let Some((_, (_, keys))) = self
            .known
            .range((purpose, 0)..=(purpose, start))
            .next_back()
            .filter(|(_, (range, _))| suits(range))
        {
            return Ok(Some(*keys));
        }
        let Some(range) = self.domain.heap().pins().find(start, suits).filter(|range| range.len != 0) else {
            return Ok(None);
        };
        self.known.retain(|_, (range, _)| range.is_live());
        self.ranges.retain(|range| range.is_live());
        let right = |access, right| if range.access.contains(access) { right } else { 0 };
        let remote_write = if purpose == Purpose::Messages { 0 } else { abi::IBV_ACCESS_REMOTE_WRITE };
        let rights = right(Access::READ, abi::IBV_ACCESS_REMOTE_READ)
            | right(Access::WRITE, abi::IBV_ACCESS_LOCAL_WRITE | remote_write);
        let (registrations, keys) = register(rails, range.start, range.len, rights)?;
        let is_kept =
            registrations.into_iter().flatten().all(|registration| range.keep(self.endpoint, registration));
        self.ranges.push(range.clone());
        self.known.insert((purpose, range.start), (range, keys));
        Ok(is_kept.then_some(keys))
    }

    pub(super) fn withdraw(&mut self, window: Window) {
        if let Some(at) = self.messages.iter().position(|(known, _)| *known == window) {
            self.messages.swap_remove(at);
        }
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        self.ranges.iter().for_each(|range| range.forget(self.endpoint));
    }
}

impl Verbs {
    /// Keys with which a device may `access` local memory for a message or a transfer, unless copying is
    /// cheaper. Memory that is not a range of the domain is registered with `rights`.
    pub(super) fn keys_for(
        &mut self,
        start: *mut u8,
        len: usize,
        access: Access,
        rights: u32,
    ) -> Option<(Passing, Keys)> {
        let start = start.expose_provenance();
        let found = match self.registry.lasting(&self.rails, Purpose::Messages, (start, len), access) {
            Ok(None) if len >= self.tuning.register_from => {
                register(&self.rails, start, len, rights).map(Some)
            }
            found => found.map(|keys| keys.map(|keys| (Passing::default(), keys))),
        };
        self.unless_refused(found)
    }

    fn unless_refused<T>(&mut self, found: io::Result<Option<T>>) -> Option<T> {
        found
            .map_err(|cause| self.pinning.print(explain("register memory for RDMA, so it is copied", &cause)))
            .ok()?
    }

    /// A window's name is its remote key on each of the connection's lanes.
    pub(super) fn open_window(
        &mut self,
        path: u32,
        start: *mut u8,
        len: usize,
        why: Exposure,
    ) -> Option<Window> {
        let (passing, keys) = match why {
            Exposure::Message(Access::READ) if self.registry.messages.len() < MESSAGES => {
                self.keys_for(start, len, Access::READ, abi::IBV_ACCESS_REMOTE_READ)?
            }
            Exposure::Message(_) => return None,
            Exposure::Region(access, key) => {
                let found =
                    self.registry.lasting(&self.rails, Purpose::Region(key), (start.addr(), len), access);
                (Passing::default(), self.unless_refused(found)?)
            }
        };
        let lane = self.lanes.get(path)?;
        let lanes = [lane].into_iter().chain(lane.sibling.and_then(|sibling| self.lanes.get(sibling)));
        let name =
            lanes.fold(0, |name, lane| name | u64::from(keys[lane.rail].1) << (32 * lane.record.order));
        let window = Window { name: name.into(), start: (start.addr() as u64).into() };
        self.registry.messages.extend(passing[0].is_some().then_some((window, passing)));
        Some(window)
    }
}
