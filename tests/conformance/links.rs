//! The links that the suite runs on, and the settings that select each.
//!
//! `CONFORMANCE_LINKS` names those to run on, with commas between. Those beyond [`ANYWHERE`] need what
//! `tests/hosts/run` or `tests/guest/run` sets up.

use std::time::Duration;

type Settings = &'static [(&'static str, &'static str)];

/// Where each rank is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    /// On this host, with all its devices.
    Together,
    /// In a network namespace of its own.
    OwnHost,
    /// On one Soft-RoCE device, and its neighbours on the other.
    OwnDevice,
}

pub(crate) struct Link {
    pub(crate) name: &'static str,
    /// What [`doorbell::Endpoint::paths`] gives.
    pub(crate) paths: &'static [&'static str],
    pub(crate) place: Place,
    settings: &'static [Settings],
}

const ANYWHERE: &str = "shm,shm-frugal,tcp";

const EAGER_SLEEP: Settings = &[("SPIN_TIME", "2us"), ("YIELD_TIME", "0")];
const SMALLEST_RINGS: Settings = &[("SHM_MEMBARRIER", "off"), ("SHM_RING", "4k"), ("SHM_RING_GROWTH", "0")];

/// A lost packet is sent again after 67 ms, and a dead peer is noticed within about a second.
const VERBS: Settings = &[("TRANSPORTS", "verbs"), ("VERBS_ACK_TIMER", "14"), ("PEER_TIMEOUT", "5s")];

const fn link(
    name: &'static str,
    paths: &'static [&'static str],
    place: Place,
    settings: &'static [Settings],
) -> Link {
    Link { name, paths, place, settings }
}

const LINKS: &[Link] = &[
    link("shm", &["shm"], Place::Together, &[&[("TRANSPORTS", "shm")]]),
    link("shm-frugal", &["shm"], Place::Together, &[&[("TRANSPORTS", "shm")], SMALLEST_RINGS, EAGER_SLEEP]),
    link("tcp", &["tcp"], Place::Together, &[&[("TRANSPORTS", "tcp"), ("TCP_INTERFACE", "lo")]]),
    link("hosts", &["tcp"], Place::OwnHost, &[]),
    link("hosts-ipv6", &["tcp"], Place::OwnHost, &[&[("TCP_INTERFACE", "six0")], EAGER_SLEEP]),
    link("verbs-socket", &["verbs"], Place::OwnDevice, &[VERBS]),
    link(
        "verbs-datagram",
        &["verbs"],
        Place::OwnDevice,
        &[VERBS, &[("VERBS_CONNECT", "datagram")], EAGER_SLEEP],
    ),
    link("verbs-rdmacm", &["verbs"], Place::OwnDevice, &[VERBS, &[("VERBS_CONNECT", "rdmacm")]]),
    link("verbs-both", &["verbs", "verbs"], Place::Together, &[VERBS, &[("VERBS_STRIPE_FROM", "1k")]]),
];

pub(crate) fn named(name: &str) -> &'static Link {
    LINKS.iter().find(|link| link.name == name).unwrap_or_else(|| panic!("there is no link {name:?}"))
}

pub(crate) fn selected() -> Vec<&'static Link> {
    std::env::var("CONFORMANCE_LINKS").as_deref().unwrap_or(ANYWHERE).split(',').map(named).collect()
}

impl Link {
    /// The kind of its paths.
    pub(crate) fn is(&self, kind: &str) -> bool {
        self.paths[0] == kind
    }

    pub(crate) fn settings(&self, rank: usize) -> impl Iterator<Item = (&'static str, &'static str)> {
        let device = (self.place == Place::OwnDevice).then_some(("VERBS_DEVICE", ["rxe0", "rxe1"][rank % 2]));
        self.settings.iter().copied().flatten().copied().chain(device)
    }

    /// How soon a killed peer must be reported. Verbs may have to probe it, in an emulated guest.
    pub(crate) fn time_to_notice(&self) -> Duration {
        Duration::from_secs(if self.is("verbs") { 10 } else { 1 })
    }

    /// The words that start a rank in its place.
    pub(crate) fn launcher(&self, rank: usize) -> String {
        if self.place == Place::OwnHost { format!("ip netns exec host{rank} ") } else { String::new() }
    }
}
