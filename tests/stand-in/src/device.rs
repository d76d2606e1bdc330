//! The devices, and which of them reach each other.
//!
//! Each `ibv_get_device_list` reads `STAND_IN_DEVICES`. Semicolons part the devices. Each is a name and any
//! of the words below. Unset, the variable stands for a kernel without RDMA.
//!
//! ```text
//! ib0 lid=3 pkeys=7fff,8001; roce0 fabric=b mtu=1024 gids=v1/fe80::1,-,v2/192.0.2.1
//! ```
//!
//! | Word | Meaning | Without it |
//! |---|---|---|
//! | `lid=N` | InfiniBand, with this LID | Ethernet |
//! | `iwarp` | reports iWARP as its transport | InfiniBand's transport |
//! | `fabric=NAME` | reaches only devices of that fabric | a common one |
//! | `ports=N` | this many ports, all alike | one |
//! | `doorbell=MICROSECONDS` | the least that `ibv_post_send` takes | no time |
//! | `down` | the port is down | active |
//! | `mtu=BYTES` | the active MTU | 4096 |
//! | `inline=BYTES` | the most that a queue pair can ask for | 256 |
//! | `message=BYTES` | the longest message | 1 GiB |
//! | `pkeys=HEX,...` | the partition keys | `ffff` |
//! | `gids=TYPE/IP,...` | the GID table: `TYPE` is `ib`, `v1` or `v2`, and `-` is a hole | one `ib` or `v2` |
//! | `ifindex=N` | the network interface of its GIDs | 0 |
//! | `open=ERRNO` | opening fails with this number | it opens |
//! | `locked=BYTES` | its regions, in whole pages, beyond which registering gives `ENOMEM` | no limit |

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use doorbell_sys::verbs::abi::*;

pub(crate) fn mtu_bytes(mtu: u32) -> usize {
    128 << mtu
}

/// An entry of a GID table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Address {
    pub(crate) ip: Ipv6Addr,
    pub(crate) kind: u32,
}

impl Address {
    fn parse(text: &str) -> Option<Self> {
        let (kind, ip) = text.split_once('/')?;
        let kinds = [("ib", IBV_GID_TYPE_IB), ("v1", IBV_GID_TYPE_ROCE_V1), ("v2", IBV_GID_TYPE_ROCE_V2)];
        let ip = match ip.parse().ok()? {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Some(Self { ip, kind: kinds.iter().find(|known| known.0 == kind)?.1 })
    }

    /// The address, if packets from it have an IPv4 header.
    fn ipv4(self) -> Option<Ipv4Addr> {
        self.ip.to_ipv4_mapped().filter(|_| self.kind == IBV_GID_TYPE_ROCE_V2)
    }
}

const UDP: u8 = 17;
const BASE_TRANSPORT_HEADER: u8 = 0x1b;

/// The two ends of a packet that has a routing header.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Route {
    pub(crate) from: Address,
    pub(crate) to: Address,
}

impl Route {
    /// What the receiver of a datagram finds. An IPv4 header takes only the second half.
    pub(crate) fn header(self) -> [u8; GRH_SIZE] {
        let mut header = [0; GRH_SIZE];
        if let Some((from, to)) = self.from.ipv4().zip(self.to.ipv4()) {
            (header[20], header[29]) = (0x45, UDP);
            header[32..].copy_from_slice([from.octets(), to.octets()].as_flattened());
        } else {
            header[0] = 0x60;
            header[6] = if self.from.kind == IBV_GID_TYPE_ROCE_V2 { UDP } else { BASE_TRANSPORT_HEADER };
            header[8..].copy_from_slice([self.from.ip.octets(), self.to.ip.octets()].as_flattened());
        }
        header
    }

    pub(crate) fn from_header(header: &[u8; GRH_SIZE], device: &Device) -> Self {
        let ipv4 = |at: usize| Ipv4Addr::from(std::array::from_fn(|i| header[at + i])).to_ipv6_mapped();
        let ipv6 = |at: usize| Ipv6Addr::from(std::array::from_fn::<u8, 16, _>(|i| header[at + i]));
        let (from, to, kind) = match (header[0] >> 4, header[6], device.lid) {
            (6, UDP, _) => (ipv6(8), ipv6(24), IBV_GID_TYPE_ROCE_V2),
            (6, _, None) => (ipv6(8), ipv6(24), IBV_GID_TYPE_ROCE_V1),
            (6, _, Some(_)) => (ipv6(8), ipv6(24), IBV_GID_TYPE_IB),
            _ => (ipv4(32), ipv4(36), IBV_GID_TYPE_ROCE_V2),
        };
        Self { from: Address { ip: from, kind }, to: Address { ip: to, kind } }
    }
}

#[derive(Default)]
pub(crate) struct Device {
    pub(crate) raw: RawDevice,
    pub(crate) description: String,
    pub(crate) name: String,
    pub(crate) lid: Option<u16>,
    fabric: String,
    pub(crate) ports: u8,
    pub(crate) doorbell: Duration,
    down: AtomicBool,
    pub(crate) mtu: u32,
    pub(crate) inline: u32,
    pub(crate) message: u32,
    pub(crate) pkeys: Vec<u16>,
    pub(crate) gids: Vec<Option<Address>>,
    pub(crate) ifindex: u32,
    pub(crate) open_error: Option<i32>,
    pub(crate) locked: Option<usize>,
}

impl Device {
    /// `serial` tells its default address from those of other devices.
    pub(crate) fn parse(description: &str, serial: u8) -> Option<Self> {
        let mut words = description.split_whitespace();
        let name = words.next().filter(|name| name.len() < 64)?;
        let mut device =
            Self { description: description.into(), name: name.into(), ports: 1, ..Self::default() };
        (device.mtu, device.inline, device.message, device.pkeys) =
            (IBV_MTU_4096, 256, 1 << 30, vec![0xffff]);
        device.raw.name[..name.len()].copy_from_slice(name.as_bytes());
        for word in words {
            match word.split_once('=').unwrap_or((word, "")) {
                ("lid", lid) => device.lid = Some(lid.parse().ok()?),
                ("iwarp", "") => device.raw.transport_type = IBV_TRANSPORT_IWARP,
                ("fabric", name) => device.fabric = name.into(),
                ("ports", count) => device.ports = count.parse().ok()?,
                ("doorbell", time) => device.doorbell = Duration::from_micros(time.parse().ok()?),
                ("down", "") => device.set_up(false),
                ("mtu", bytes) => {
                    device.mtu =
                        (IBV_MTU_256..=IBV_MTU_4096).find(|&mtu| bytes.parse() == Ok(mtu_bytes(mtu)))?;
                }
                ("inline", bytes) => device.inline = bytes.parse().ok()?,
                ("message", bytes) => device.message = bytes.parse().ok()?,
                ("pkeys", list) => {
                    device.pkeys = list
                        .split(',')
                        .map(|key| u16::from_str_radix(key, 16).ok())
                        .collect::<Option<_>>()?;
                }
                ("gids", list) => {
                    let entry = |text| if text == "-" { Some(None) } else { Address::parse(text).map(Some) };
                    device.gids = list.split(',').map(entry).collect::<Option<_>>()?;
                }
                ("ifindex", index) => device.ifindex = index.parse().ok()?,
                ("open", errno) => device.open_error = Some(errno.parse().ok()?),
                ("locked", bytes) => device.locked = Some(bytes.parse().ok()?),
                _ => return None,
            }
        }
        if device.gids.is_empty() {
            device.gids.push(Address::parse(&match device.lid {
                Some(lid) => format!("ib/fe80::1:{serial:x}:{lid:x}"),
                None => format!("v2/192.0.2.{serial}"),
            }));
        }
        Some(device)
    }

    pub(crate) fn has_port(&self, number: impl Into<u32>) -> bool {
        (1..=self.ports.into()).contains(&number.into())
    }

    pub(crate) fn is_up(&self) -> bool {
        !self.down.load(Ordering::Relaxed)
    }

    pub(crate) fn set_up(&self, up: bool) {
        self.down.store(!up, Ordering::Relaxed);
    }

    pub(crate) fn gid(&self, index: usize) -> Option<Address> {
        *self.gids.get(index)?
    }

    /// Whether the kernel would take `way`.
    pub(crate) fn accepts(&self, way: &AhAttr) -> bool {
        self.has_port(way.port_num)
            && way.sl < 16
            && (way.is_global == 0 || self.gid(way.grh.sgid_index.into()).is_some())
    }

    /// The routing header of packets along `way`, if they have one.
    pub(crate) fn route(&self, way: &AhAttr) -> Option<Route> {
        let from = self.gid(way.grh.sgid_index.into()).filter(|_| way.is_global != 0)?;
        Some(Route { from, to: Address { ip: way.grh.dgid.raw.into(), kind: from.kind } })
    }

    /// Whether packets along `way` arrive at `other`.
    pub(crate) fn reaches(&self, way: &AhAttr, other: &Self) -> bool {
        let by_gid = self.route(way).map(|Route { from, to }| {
            other.gids.contains(&Some(to)) && from.ipv4().is_some() == to.ipv4().is_some()
        });
        let addressed = match (self.lid, other.lid) {
            (Some(_), Some(lid)) => lid != 0 && way.dlid == lid && by_gid != Some(false),
            (None, None) => by_gid == Some(true),
            _ => false,
        };
        addressed && self.fabric == other.fabric && self.is_up() && other.is_up()
    }
}
