//! Connecting queue pairs through the offers in the engine's connection frames.
//!
//! The active side offers one on each rail. The passive side answers those that it has a port for, nearest
//! addresses first. The active side then sends an empty packet on each, which the peer's device acknowledges
//! by itself: only that shows that two ports are on one fabric.

use std::io;
use std::net::Ipv4Addr;

use doorbell_core::Contact;
use doorbell_core::link::{Joined, Offer, Owner, Side};
use doorbell_core::queue_pair::State;
use doorbell_sys::process;
use doorbell_sys::verbs::GidEntry;
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::lane::{Lane, Terms};
use super::ports::Port;
use super::posting::Debts;
use super::tuning::Tuning;
use super::{Verbs, explain, gid};
use crate::{Error, ErrorKind};

/// The kind of this link's records in an offer.
pub(super) const KIND: u8 = 1;

/// One end of a queue pair.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Record {
    /// Which of the connection's two lanes it is.
    pub(super) order: u8,
    /// The kinds that `gid` comes in. An answer has the one that it has chosen.
    kinds: gid::Kinds,
    pub(super) mtu: u8,
    pub(super) reads: u8,
    lid: U16,
    pkey: U16,
    number: U32,
    /// The queue pair that it is connected to, or zero.
    counterpart: U32,
    psn: U32,
    gid: gid::Gid,
}

impl Record {
    pub(super) fn new(port: &Port, number: u32, tuning: &Tuning) -> io::Result<Self> {
        Ok(Self {
            mtu: port.attributes.active_mtu.min(tuning.mtu) as u8,
            reads: port.limits.max_qp_rd_atom.min(port.limits.max_qp_init_rd_atom).clamp(1, 16) as u8,
            lid: port.attributes.lid.into(),
            pkey: port.pkey.into(),
            number: number.into(),
            psn: (u32::from_ne_bytes(process::random()?) >> 8).into(),
            ..Self::new_zeroed()
        })
    }
}

fn records(offer: &Offer) -> impl Iterator<Item = Record> {
    offer
        .records(KIND)
        .filter_map(|bytes| Record::read_from_bytes(bytes).ok())
        .filter(|record| record.order < 2)
}

impl Verbs {
    pub(super) fn open_lane(&mut self, rail: usize, owner: Owner) -> Option<u32> {
        let lane = Lane::open(&mut self.rails[rail], rail, owner, &self.tuning);
        let name = &self.rails[rail].port.name;
        let lane = lane
            .map_err(|cause| self.trouble.print(explain(format_args!("make a queue pair on {name}"), &cause)))
            .ok()?;
        let (number, path) = (lane.number, self.lanes.insert(lane));
        self.rails[rail].lanes.insert(number, path);
        // Traffic puts lanes on this list, and must not allocate.
        self.debtors.reserve((self.lanes.span() as usize).saturating_sub(self.debtors.len()));
        self.review_by(process::now() + self.probe_interval());
        self.call_for_errands();
        Some(path)
    }

    /// Opens lanes on the rails from `first` on.
    pub(super) fn open_lanes(&mut self, first: usize, owner: Owner, side: Side<'_>) -> Vec<u32> {
        let mut rails: Vec<_> =
            (first..self.rails.len()).filter(|&rail| self.rails[rail].is_usable()).collect();
        match side {
            Side::Active(contact) if contact.links & Contact::VERBS == 0 => Vec::new(),
            Side::Active(contact) => {
                rails.into_iter().filter_map(|rail| self.propose(rail, owner, contact)).collect()
            }
            Side::Passive(offer) => {
                let mut offered: Vec<_> =
                    records(offer).filter(|record| usize::from(record.order) >= first).collect();
                let has_both = !(offered.is_empty() || rails.is_empty());
                let pairs: Vec<_> = std::iter::from_fn(|| self.nearest(&mut offered, &mut rails)).collect();
                if has_both && pairs.is_empty() && first == 0 {
                    self.trouble.print("a peer's RDMA ports share no kind of address or no partition with ours, so verbs are not used with it");
                }
                pairs
                    .into_iter()
                    .filter_map(|(theirs, rail, from)| self.answer(rail, &from, &theirs, owner))
                    .collect()
            }
        }
    }

    fn propose(&mut self, rail: usize, owner: Owner, contact: &Contact) -> Option<u32> {
        let [second, third] = contact.more_ipv4.map(|ip| Ipv4Addr::from(ip).to_ipv6_mapped().octets());
        let table = &self.rails[rail].port.gids;
        let gid = gid::to_offer(table, &[contact.ip, second, third])?.gid;
        let (kinds, path) = (gid::kinds_of(table, &gid), self.open_lane(rail, owner)?);
        let record = &mut self.lanes.get_mut(path)?.record;
        (record.order, record.gid, record.kinds) = (rail as u8, gid, kinds);
        Some(path)
    }

    /// Takes the offered end and the rail that are nearest to each other off their lists.
    fn nearest(
        &self,
        offered: &mut Vec<Record>,
        rails: &mut Vec<usize>,
    ) -> Option<(Record, usize, GidEntry)> {
        let pairs = offered.iter().flat_map(|theirs| rails.iter().map(move |&rail| (*theirs, rail)));
        let reachable = pairs.filter_map(|(theirs, rail)| {
            let port = Some(&self.rails[rail].port).filter(|port| port.pkey == theirs.pkey.get())?;
            Some((theirs, rail, gid::to_reach(&port.gids, &theirs.gid, theirs.kinds)?))
        });
        // On InfiniBand only the subnet prefix says anything.
        let distance = |(theirs, rail, from): &(Record, usize, GidEntry)| {
            let telling = if self.rails[*rail].port.is_infiniband() { 64 } else { 128 };
            telling - gid::nearness(&from.gid, &theirs.gid).min(telling)
        };
        let (theirs, rail, from) = reachable.min_by_key(distance)?;
        offered.retain(|record| record.order != theirs.order);
        rails.retain(|&other| other != rail);
        Some((theirs, rail, from))
    }

    fn answer(&mut self, rail: usize, from: &GidEntry, theirs: &Record, owner: Owner) -> Option<u32> {
        let path = self.open_lane(rail, owner)?;
        let record = &mut self.lanes.get_mut(path)?.record;
        (record.order, record.gid, record.kinds) = (theirs.order, from.gid, gid::bit(from.kind));
        if self.connect(path, theirs) {
            return Some(path);
        }
        self.close_lane(path);
        None
    }

    fn connect(&mut self, path: u32, theirs: &Record) -> bool {
        let Some(lane) = self.lanes.get_mut(path) else { return false };
        let (rail, ours) = (&self.rails[lane.rail], lane.record);
        let suits = |entry: &&GidEntry| {
            entry.gid == ours.gid && gid::bit(entry.kind) & ours.kinds & theirs.kinds != 0
        };
        let Some(from) = rail.port.gids.iter().find(suits) else { return false };
        let terms = Terms {
            route: rail.route(from, theirs.lid.get(), theirs.gid, &self.tuning),
            mtu: ours.mtu.min(theirs.mtu).into(),
            their_number: theirs.number.get(),
            their_psn: theirs.psn.get(),
            our_psn: ours.psn.get(),
            reads: ours.reads.min(theirs.reads),
        };
        lane.record.counterpart = theirs.number;
        let what =
            format_args!("connect to a peer through {}, so it is not used with that peer", rail.port.name);
        lane.connect(&terms, &self.tuning)
            .map_err(|cause| self.trouble.print(Error::system(what, &cause)))
            .is_ok()
    }

    pub(super) fn join_lane(&mut self, path: u32, offer: &Offer) -> Option<Joined> {
        let lane = self.lanes.get(path).filter(|lane| lane.ending.is_none())?;
        let is_ours =
            |theirs: &Record| theirs.counterpart == lane.record.number && theirs.order == lane.record.order;
        let is_answered =
            |theirs: &Record| theirs.number == lane.record.counterpart && theirs.order == lane.record.order;
        let theirs = records(offer).find(|theirs| is_ours(theirs) || is_answered(theirs))?;
        if lane.state == State::Init {
            self.connect(path, &theirs).then_some(())?;
            let lane = self.lanes.get_mut(path)?;
            lane.is_on_trial = true;
            // A peer that is busy and has no receive left is silent too, so without a fallback we wait for it.
            if lane.has_fallback {
                self.set_deadline(path, self.tuning.connect_timeout);
            }
            self.owe(path, Debts::PROBE);
        }
        Some(if self.lanes.get(path)?.is_on_trial { Joined::Trying } else { Joined::Yes })
    }

    pub(super) fn give_up_trial(&mut self, path: u32, why: &str) {
        if let Some(lane) = self.lanes.get(path) {
            let port = &self.rails[lane.rail].port.name;
            self.trouble.print(format_args!(
                "{port} does not reach a peer's RDMA port ({why}), so it is not used with that peer"
            ));
        }
        self.fail(path, ErrorKind::TimedOut);
    }

    pub(super) fn establish_lane(&mut self, path: u32) {
        let Some(lane) = self.lanes.get_mut(path).filter(|lane| lane.takes_work()) else { return };
        lane.is_established = true;
        if lane.trust().is_err() {
            return self.fail(path, ErrorKind::PeerLost);
        }
        // The engine establishes a connection's lanes one after the other.
        let (owner, order, earlier) =
            (lane.owner, lane.record.order, std::mem::replace(&mut self.newest, path));
        let is_sibling = |other: &&mut Lane| {
            other.owner == owner && other.is_established && !other.is_closed && other.record.order != order
        };
        if let Some(other) = self.lanes.get_mut(earlier).filter(is_sibling) {
            other.sibling = Some(path);
            self.lanes.get_mut(path).into_iter().for_each(|lane| lane.sibling = Some(earlier));
        }
        self.owe(path, Debts::WELCOME);
    }
}
