//! Setting connections up through librdmacm.
//!
//! Its requests have no room for a connection frame. So it only connects a lane on the first rail, and the
//! engine's frames follow on that. Whatever goes wrong before, the engine dials again by the socket.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;

use doorbell_core::link::Owner;
use doorbell_core::{Address, Contact};
use doorbell_sys::tcp;
use doorbell_sys::verbs::abi;
use doorbell_sys::verbs::cm::{Channel, Event, EventKind, Id, Param};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::lane::{Lane, Terms};
use super::rail::Rail;
use super::tuning::Tuning;
use super::{Verbs, gid};
use crate::ErrorKind;

/// The token of the listener. Each other is a lane's.
const LISTENER: u64 = u64::MAX;

/// The most lanes whose peer has not proved itself. The oldest makes way; a real peer dials again.
const STRANGERS: usize = 64;

/// Events dealt with at a time.
const EVENTS: usize = 32;

/// The private data of a request and of its answer.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Note {
    listener: U64,
    mtu: u8,
    reserved: [u8; 7],
}

#[derive(Debug)]
pub(super) struct Manager {
    pub(super) channel: Arc<Channel>,
    listener: Id,
    ip: IpAddr,
}

/// A RoCE GID is an IP address. An InfiniBand port has one if IPoIB runs on it.
fn address_of(rail: &Rail) -> io::Result<IpAddr> {
    let ip = if rail.port.is_infiniband() {
        let device = rail.port.name.split(':').next().unwrap_or_default();
        let interfaces = Path::new("/sys/class/infiniband").join(device).join("device/net");
        let is_ours = |up: &tcp::Interface| {
            let port = std::fs::read_to_string(interfaces.join(&up.name).join("dev_port"));
            port.is_ok_and(|port| port.trim().parse() == Ok(rail.port.number - 1))
        };
        tcp::interfaces()?.into_iter().find(is_ours).map(|up| up.ip)
    } else {
        gid::to_offer(&rail.port.gids, &[]).map(|entry| Ipv6Addr::from(entry.gid).to_canonical())
    };
    ip.ok_or_else(|| io::Error::other("the port has no IP address"))
}

impl Manager {
    pub(super) fn open(rail: &Rail, tuning: &Tuning) -> io::Result<Self> {
        let (channel, ip) = (Channel::new()?, address_of(rail)?);
        let listener = Id::new(&channel, LISTENER)?;
        listener.set_type_of_service(tuning.traffic_class)?;
        listener.bind(SocketAddr::new(ip, 0))?;
        listener.listen()?;
        Ok(Self { channel, listener, ip })
    }

    pub(super) fn describe(&self, contact: &mut Contact) {
        contact.links |= Contact::RDMACM;
        contact.verbs_service = u32::from(self.listener.port()).into();
        contact.ip = crate::tcp::as_ipv6(self.ip);
    }
}

impl Lane {
    fn param(&self, listener: u64, reads: u8, tuning: &Tuning) -> Param {
        Param {
            qp_num: self.number,
            responder_resources: reads,
            initiator_depth: reads,
            retry_count: tuning.ack_retries,
            rnr_retry_count: tuning.rnr_retries,
            srq: true,
            private_data: zerocopy::transmute!(Note {
                listener: listener.into(),
                mtu: self.record.mtu,
                reserved: [0; 7]
            }),
        }
    }

    /// Takes the path from the manager, and all else from the settings. Returns the depth of reads.
    fn follow(&mut self, peer: &Param, tuning: &Tuning) -> io::Result<u8> {
        let (id, note): (_, Note) =
            (self.id.as_ref().ok_or(io::ErrorKind::NotConnected)?, zerocopy::transmute!(peer.private_data));
        let (init, receive, send) = (
            id.qp_attr(abi::IBV_QPS_INIT)?.0,
            id.qp_attr(abi::IBV_QPS_RTR)?.0,
            id.qp_attr(abi::IBV_QPS_RTS)?.0,
        );
        let terms = Terms {
            route: receive.ah_attr,
            mtu: receive.path_mtu.min(self.record.mtu.min(note.mtu).into()),
            their_number: receive.dest_qp_num,
            their_psn: receive.rq_psn,
            our_psn: send.sq_psn,
            reads: self.record.reads.min(peer.responder_resources).max(1),
        };
        self.join_partition(init.port_num, init.pkey_index)?;
        self.connect(&terms, tuning).map(|()| terms.reads)
    }
}

impl Verbs {
    pub(super) fn dial_manager(&mut self, address: &Address, owner: Owner) -> Option<u32> {
        let (manager, contact) = (self.manager.as_ref()?, address.contact());
        let to =
            SocketAddr::new(Ipv6Addr::from(contact.ip).to_canonical(), contact.verbs_service.get() as u16);
        let id = Id::new(&manager.channel, self.lanes.vacant().into()).ok()?;
        id.set_type_of_service(self.tuning.traffic_class).ok()?;
        id.resolve_address(Some(SocketAddr::new(manager.ip, 0)), to, self.tuning.connect_timeout).ok()?;
        let path = self.open_lane(0, owner)?;
        let lane = self.lanes.get_mut(path)?;
        (lane.id, lane.listener) = (Some(id), address.id());
        self.set_deadline(path, self.tuning.connect_timeout);
        Some(path)
    }

    pub(super) fn read_manager(&mut self) {
        for _ in 0..EVENTS {
            let Some(event) = self.manager.as_ref().and_then(|manager| manager.channel.next_event()) else {
                return;
            };
            match event.token {
                LISTENER => _ = self.take_call(event),
                path => self.take_event(path as u32, &event),
            }
        }
    }

    /// A request is rejected by dropping its id.
    fn take_call(&mut self, event: Event) -> Option<()> {
        let note: Note = zerocopy::transmute!(event.peer.private_data);
        let id = event.id.filter(|_| note.listener.get() == self.id)?;
        if self.strangers.len() >= STRANGERS {
            self.close_lane(self.strangers[0]);
        }
        let path = self.open_lane(0, Owner::NOBODY)?;
        id.set_token(path.into());
        let lane = self.lanes.get_mut(path)?;
        lane.id = Some(id);
        let answer =
            lane.follow(&event.peer, &self.tuning).map(|reads| lane.param(self.id, reads, &self.tuning));
        if answer.and_then(|answer| lane.id.iter().try_for_each(|id| id.accept(&answer))).is_ok() {
            self.strangers.push(path);
            self.set_deadline(path, self.tuning.peer_timeout);
        } else {
            self.fail(path, ErrorKind::TimedOut);
        }
        Some(())
    }

    fn take_event(&mut self, path: u32, event: &Event) {
        let Some(lane) = self.lanes.get_mut(path).filter(|lane| lane.ending.is_none()) else { return };
        let Some(id) = &lane.id else { return };
        let result = match event.kind {
            EventKind::AddressResolved => id.resolve_route(self.tuning.connect_timeout),
            EventKind::RouteResolved => {
                id.connect(&lane.param(lane.listener, lane.record.reads, &self.tuning))
            }
            EventKind::ConnectResponse => {
                lane.deadline = None;
                lane.follow(&event.peer, &self.tuning)
                    .and_then(|_| lane.id.iter().try_for_each(Id::establish))
            }
            EventKind::Established | EventKind::Other(_) => Ok(()),
            EventKind::Disconnected | EventKind::DeviceRemoved => {
                _ = id.disconnect();
                return self.fail(path, ErrorKind::PeerLost);
            }
            _ => Err(io::ErrorKind::NotConnected.into()),
        };
        if result.is_err() {
            self.fail(path, ErrorKind::TimedOut);
        }
    }
}
