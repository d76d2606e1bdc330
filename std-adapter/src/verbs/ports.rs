//! Finding the ports of this host's RDMA devices, and choosing those to use.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use doorbell_sys::verbs::abi::{self, DeviceAttr, PortAttr};
use doorbell_sys::verbs::{self, Context, Device, GidEntry, GidKind};

use super::rail::{PACKET, Rail};
use super::tuning::Tuning;
use super::{explain, gid};
use crate::settings::Key;
use crate::{Error, Settings};

/// The bit of a partition key without which a port reaches only those that have it.
const FULL_MEMBER: u16 = 0x8000;

/// One address of an [`RdmaPort`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaGid {
    /// Its place in the port's table.
    pub index: u8,
    /// `InfiniBand`, `RoCE v1` or `RoCE v2`.
    pub kind: &'static str,
    /// The address.
    pub address: IpAddr,
    /// It is the one that is offered to a peer of which nothing is known.
    pub is_preferred: bool,
}

/// What an endpoint makes of a port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It uses it.
    Used,
    /// The settings leave it out, or it has better ones.
    Spare(String),
    /// It is not connected to a working fabric.
    Inactive(&'static str),
    /// It cannot be used, for this reason.
    Unusable(String),
}

/// A port of an RDMA device, or with number zero a device that could not be asked about its ports.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RdmaPort {
    /// The device's name.
    pub device: String,
    /// The port's number.
    pub number: u8,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: &'static str,
    /// Its active MTU in bytes.
    pub mtu: u32,
    /// Its InfiniBand local id, or zero.
    pub lid: u16,
    /// Its addresses.
    pub gids: Vec<RdmaGid>,
    /// Whether it is used, or why not.
    pub verdict: Verdict,
}

impl RdmaPort {
    /// Opens every port as an endpoint would, to see which work.
    ///
    /// # Errors
    /// [`ErrorKind::System`](crate::ErrorKind::System) if libibverbs is missing or cannot list the devices.
    pub fn survey(settings: &Settings) -> Result<Vec<Self>, Error> {
        open_best(settings, &Tuning::of(settings)).map(|(ports, _)| ports)
    }

    /// `device:number`.
    pub fn name(&self) -> String {
        if self.number == 0 { self.device.clone() } else { format!("{}:{}", self.device, self.number) }
    }
}

/// A port that can be used.
#[derive(Debug)]
pub(super) struct Port {
    pub(super) name: String,
    pub(super) context: Arc<Context>,
    pub(super) limits: DeviceAttr,
    pub(super) number: u8,
    pub(super) attributes: PortAttr,
    /// Those that the settings allow.
    pub(super) gids: Vec<GidEntry>,
    pub(super) pkey: u16,
    pub(super) pkey_index: u16,
}

impl Port {
    pub(super) fn is_infiniband(&self) -> bool {
        self.attributes.link_layer != abi::IBV_LINK_LAYER_ETHERNET
    }

    /// Reads what a subnet manager or an administrator can change.
    pub(super) fn refresh(&mut self, tuning: &Tuning) -> io::Result<()> {
        self.attributes = self.context.query_port(self.number)?;
        self.gids = self.context.gids(self.number, self.attributes.gid_tbl_len);
        self.gids.retain(|entry| tuning.gid.is_none_or(|index| entry.index == index));
        Ok(())
    }

    /// Finds the partition, and says why the port will not do.
    fn check(&mut self, settings: &Settings) -> Result<(), Verdict> {
        match self.attributes.state {
            abi::IBV_PORT_ACTIVE => {}
            abi::IBV_PORT_INIT | abi::IBV_PORT_ARMED => {
                return Err(Verdict::Inactive("no subnet manager has activated it"));
            }
            _ => return Err(Verdict::Inactive("its link is down")),
        }
        let longest = self.attributes.max_msg_sz;
        if (longest as usize) < PACKET {
            return Err(Verdict::Unusable(format!(
                "its longest message has {longest} bytes, and {PACKET} are needed"
            )));
        }
        let lacks =
            |what: &str, key| Verdict::Unusable(format!("it has no {what} for {}", settings.quote(key)));
        self.gids.first().ok_or_else(|| lacks("GID", Key::VerbsGid))?;
        let wanted = settings.chosen(Key::VerbsPkey).map(|pkey| pkey as u16 & !FULL_MEMBER);
        let mut table = (0..self.attributes.pkey_tbl_len)
            .filter_map(|index| Some((self.context.pkey(self.number, index).ok()?, index)));
        let suits = |pkey| pkey != 0 && wanted.is_none_or(|wanted| pkey == wanted);
        let first = table.find(|&(pkey, _)| suits(pkey & !FULL_MEMBER));
        let first = first.ok_or_else(|| lacks("partition", Key::VerbsPkey))?;
        let full = std::iter::once(first).chain(table).find(|&(pkey, _)| pkey == first.0 | FULL_MEMBER);
        (self.pkey, self.pkey_index) = (first.0 & !FULL_MEMBER, full.unwrap_or(first).1);
        Ok(())
    }

    /// Its signalling rate in Gb/s, roughly. The two fields are sets of one bit.
    fn rate(&self) -> u32 {
        let pick = |values: &[u32], bit: u8| values.get(bit.trailing_zeros() as usize).copied().unwrap_or(1);
        pick(&[1, 4, 8, 12, 2], self.attributes.active_width)
            * pick(&[2, 5, 10, 10, 14, 25, 50, 100], self.attributes.active_speed)
    }

    fn report(&self, device: &str, verdict: Verdict) -> RdmaPort {
        let preferred = gid::to_offer(&self.gids, &[]);
        let describe = |entry: GidEntry| RdmaGid {
            index: entry.index,
            kind: match entry.kind {
                GidKind::Ib => "InfiniBand",
                GidKind::RoceV1 => "RoCE v1",
                GidKind::RoceV2 => "RoCE v2",
            },
            address: Ipv6Addr::from(entry.gid).to_canonical(),
            is_preferred: Some(entry) == preferred,
        };
        RdmaPort {
            device: device.into(),
            number: self.number,
            link_layer: if self.is_infiniband() { "InfiniBand" } else { "Ethernet" },
            mtu: 128 << self.attributes.active_mtu.min(abi::IBV_MTU_4096),
            lid: self.attributes.lid,
            gids: self
                .context
                .gids(self.number, self.attributes.gid_tbl_len)
                .into_iter()
                .map(describe)
                .collect(),
            verdict,
        }
    }
}

fn ports_of(device: &Device, tuning: &Tuning) -> Result<Vec<Port>, String> {
    if !device.is_infiniband_transport() {
        return Err("it speaks iWARP or another transport that is not InfiniBand's".into());
    }
    let ask = || {
        let context = device.open()?;
        let limits = context.query_device()?;
        let port = |number| {
            let (name, context) = (format!("{}:{number}", device.name()), context.clone());
            let mut port = Port {
                name,
                context,
                limits,
                number,
                attributes: PortAttr::ZERO,
                gids: Vec::new(),
                pkey: 0,
                pkey_index: 0,
            };
            port.refresh(tuning).map(|()| port)
        };
        (1..=limits.phys_port_cnt).map(port).collect::<io::Result<_>>()
    };
    ask().map_err(|cause| explain("open it", &cause).to_string())
}

/// Where the settings put a port in the order of preference, if they allow it.
fn rank(settings: &Settings, device: &str, number: u8) -> Result<usize, Verdict> {
    let left_out = |key| Verdict::Spare(format!("{} leaves it out", settings.quote(key)));
    if number != 0 && settings.chosen(Key::VerbsPort).is_some_and(|wanted| wanted != number.into()) {
        return Err(left_out(Key::VerbsPort));
    }
    let names_it = |name: &String| match name.split_once(':') {
        Some((name, port)) => name == device && (number == 0 || port.parse() == Ok(number)),
        None => name == device,
    };
    match settings.names(Key::VerbsDevice) {
        [] => Ok(0),
        names => names.iter().position(names_it).ok_or_else(|| left_out(Key::VerbsDevice)),
    }
}

/// A report on every port, and the best of them opened: those named first, or else the fastest.
pub(super) fn open_best(settings: &Settings, tuning: &Tuning) -> Result<(Vec<RdmaPort>, Vec<Rail>), Error> {
    let devices = verbs::devices().map_err(|cause| Error::system("list the RDMA devices", &cause))?;
    if !devices.is_empty() {
        // It is too late only if another library has registered memory, and then a fork is its affair.
        _ = verbs::prepare_for_fork();
    }
    let (mut reports, mut candidates) = (Vec::new(), Vec::new());
    for device in &devices {
        let name = device.name();
        let ports = ports_of(device, tuning).unwrap_or_else(|problem| {
            let verdict = rank(settings, name, 0).err().unwrap_or(Verdict::Unusable(problem));
            reports.push(RdmaPort {
                device: name.into(),
                number: 0,
                link_layer: "",
                mtu: 0,
                lid: 0,
                gids: Vec::new(),
                verdict,
            });
            Vec::new()
        });
        for mut port in ports {
            let place =
                rank(settings, name, port.number).and_then(|place| port.check(settings).map(|()| place));
            reports.push(port.report(name, place.clone().err().unwrap_or(Verdict::Used)));
            candidates.extend(place.ok().map(|place| (place, reports.len() - 1, port)));
        }
    }
    candidates
        .sort_by_key(|(place, _, port)| (*place, std::cmp::Reverse((port.rate(), port.is_infiniband()))));
    let mut rails = Vec::new();
    for (_, report, port) in candidates {
        if rails.len() >= settings.size(Key::VerbsPaths) {
            reports[report].verdict =
                Verdict::Spare(format!("it is beyond {}", settings.quote(Key::VerbsPaths)));
            continue;
        }
        match Rail::open(port, tuning) {
            Ok(rail) => rails.push(rail),
            Err(cause) => {
                reports[report].verdict = Verdict::Unusable(explain("set up its queues", &cause).to_string())
            }
        }
    }
    Ok((reports, rails))
}
