//! The one table of settings: name, type, range, default and help.
//!
//! Each is read from the environment as `DOORBELL_<NAME>`, and can be set in code:
//!
//! ```
//! let mut settings = doorbell::Settings::from_env()?;
//! settings.set("unexpected_limit", "64MiB")?;
//! let endpoint = doorbell::Domain::new(settings)?.endpoint()?;
//! # Ok::<(), doorbell::Error>(())
//! ```

mod synonym;
mod value;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::sync::Once;
use std::time::Duration;

pub use synonym::Synonym;
pub use value::Type;
use value::{AUTO, KIB, MIB, MICROSECOND, SECOND, TIB};

use crate::{Error, ErrorKind, notice};

const PREFIX: &str = "DOORBELL_";

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Setting {
    /// Its name in code.
    pub name: &'static str,
    /// What values it takes.
    pub accepts: Type,
    /// Its value unless it is set.
    pub default: u64,
    /// What it does.
    pub help: &'static str,
}

impl Setting {
    /// Its name in the environment.
    pub fn variable(&self) -> String {
        format!("{PREFIX}{}", self.name.to_ascii_uppercase())
    }
}

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $key:ident, $name:literal: $accepts:expr, $default:expr;)+) => {
        /// A setting, by its place in [`TABLE`].
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Key { $($(#[doc = $help])+ $key),+ }

        /// Every setting.
        pub const TABLE: &[Setting] = &[$(
            Setting { name: $name, accepts: $accepts, default: $default, help: concat!($($help),+).trim_ascii() }
        ),+];
    };
}

settings! {
    /// The links that may carry data. Each peer gets the first that connects out of shm, verbs and tcp. There
    /// is no proxy in this release.
    Transports, "transports": Type::List(&["shm", "verbs", "tcp", "proxy"]), 0b0111;
    /// The longest message that is sent without waiting for its receive.
    EagerLimit, "eager_limit": Type::Size(0, 16 * MIB), 256 * KIB;
    /// An endpoint's cap on memory for messages that have no receive yet, from all peers together. It also
    /// limits the peers to one for each KiB.
    UnexpectedLimit, "unexpected_limit": Type::Size(64 * KIB, TIB), 256 * MIB;
    /// The most peers that an endpoint knows of.
    MaxPeers, "max_peers": Type::Count(1, crate::Peer::MAX as u64), 65536;
    /// The most operations that an endpoint has outstanding.
    MaxRequests, "max_requests": Type::Count(1, doorbell_core::Capacity::MAX_SLOTS as u64), 1 << 20;
    /// The most regions in a domain.
    MaxRegions, "max_regions": Type::Count(1, 1 << 24), 4096;
    /// The most ports that an endpoint listens on.
    MaxListeners, "max_listeners": Type::Count(1, 1 << 16), 64;
    /// How long an idle wait spins before it yields. It yields sooner while others want the CPU.
    SpinTime, "spin_time": Type::Time(0, 3600 * SECOND), 30 * MICROSECOND;
    /// How long it then yields before it sleeps.
    YieldTime, "yield_time": Type::Time(0, 3600 * SECOND), 1000 * MICROSECOND;
    /// How long closing waits for peers to take what was sent to them.
    CloseTimeout, "close_timeout": Type::Time(0, 7 * 24 * 3600 * SECOND), 30 * SECOND;
    /// How long another host may be silent before its peers are lost. A peer that only computes is not.
    PeerTimeout, "peer_timeout": Type::Time(3 * SECOND, 12 * 3600 * SECOND), 30 * SECOND;
    /// The first wait before a request to connect is repeated. Each further wait is twice as long.
    ConnectRetry, "connect_retry": Type::Time(100 * MICROSECOND, 60 * SECOND), 5000 * MICROSECOND;
    /// The longest such wait.
    ConnectRetryMax, "connect_retry_max": Type::Time(100 * MICROSECOND, 600 * SECOND), 400_000 * MICROSECOND;
    /// The ring that carries frames to a local peer.
    ShmRing, "shm_ring": Type::Size(4 * KIB, 2 * MIB), 24 * KIB;
    /// How much an endpoint's rings may grow while they are full, all together, in each direction.
    ShmRingGrowth, "shm_ring_growth": Type::Size(0, 6 * MIB), 1536 * KIB;
    /// The shortest message from a shared buffer that its receiver copies directly.
    ShmDirectFrom, "shm_direct_from": Type::Size(32, TIB), 16 * KIB;
    /// Whether the side that sleeps pays for the memory fence, by membarrier. Otherwise each send does.
    ShmMembarrier, "shm_membarrier": Type::Switch, 1;
    /// The network interfaces, or their addresses, at which other hosts reach an endpoint, best first.
    TcpInterface, "tcp_interface": Type::Names, AUTO;
    /// The lowest port to listen on. An endpoint takes the first that is free.
    TcpPort, "tcp_port": Type::AutoOr(1, 65535), AUTO;
    /// The RDMA devices to use, best first, each as name or name:port.
    VerbsDevice, "verbs_device": Type::Names, AUTO;
    /// The port to use on each device.
    VerbsPort, "verbs_port": Type::AutoOr(1, 255), AUTO;
    /// The most ports that one connection uses.
    VerbsPaths, "verbs_paths": Type::Count(1, 2), 2;
    /// The shortest message that uses the second port.
    VerbsStripeFrom, "verbs_stripe_from": Type::Size(32, 1024 * MIB), 32 * KIB;
    /// How peers set their connections to this endpoint up.
    VerbsConnect, "verbs_connect": Type::Choice(&["socket", "datagram", "rdmacm"]), 0;
    /// How long a new queue pair, or a way of connecting, may stay silent before the next way is taken.
    VerbsConnectTimeout, "verbs_connect_timeout": Type::Time(10_000 * MICROSECOND, 600 * SECOND), 3 * SECOND;
    /// The index of the GID to use.
    VerbsGid, "verbs_gid": Type::AutoOr(0, 255), AUTO;
    /// The largest MTU to use. A connection takes the smallest that its two ends allow.
    VerbsMtu, "verbs_mtu": Type::Choice(&["auto", "256", "512", "1024", "2048", "4096"]), 0;
    /// The partition key, whose membership bit is ignored. By default it is the port's first.
    VerbsPkey, "verbs_pkey": Type::AutoOr(1, 0xFFFF), AUTO;
    /// The service level.
    VerbsServiceLevel, "verbs_service_level": Type::Count(0, 15), 0;
    /// The traffic class.
    VerbsTrafficClass, "verbs_traffic_class": Type::Count(0, 255), 0;
    /// A packet is sent again after 4.096 microseconds times two to this power.
    VerbsAckTimer, "verbs_ack_timer": Type::Count(1, 31), 18;
    /// How often it is sent again before the peer is lost. Soft-RoCE takes 7 to mean for ever.
    VerbsAckRetries, "verbs_ack_retries": Type::Count(0, 7), 6;
    /// InfiniBand's code for how long a sender waits when no receive is posted: 1 is 10 microseconds, 12 is
    /// 0.64 ms, 31 is 492 ms and 0 is 655 ms.
    VerbsRnrTimer, "verbs_rnr_timer": Type::Count(0, 31), 12;
    /// How often it then tries again. With fewer than 7, which means for ever, a busy peer can be lost.
    VerbsRnrRetries, "verbs_rnr_retries": Type::Count(0, 7), 7;
    /// The longest packet that is copied into its work request. A device may allow less.
    VerbsInline, "verbs_inline": Type::Size(0, KIB), 128;
    /// The 8 KiB buffers that a port's peers share for their packets. Half as many again are for sending.
    VerbsReceives, "verbs_receives": Type::Count(64, 16384), 256;
    /// The shortest message from a shared buffer or a region that goes by RDMA.
    VerbsDirectFrom, "verbs_direct_from": Type::Size(32, TIB), 16 * KIB;
    /// The shortest transfer for which other memory is registered. Shorter ones are copied.
    VerbsRegisterFrom, "verbs_register_from": Type::Size(32, TIB), 256 * KIB;
    /// OpenSHMEM: the symmetric heap of each PE. Only the pages that are touched cost memory.
    SymmetricSize, "symmetric_size": Type::Size(0, 16 * TIB), 4096 * MIB;
    /// OpenSHMEM: whether a PE may set a lock that it holds, and must then clear it as often. Otherwise that ends
    /// the job.
    LockRecursive, "lock_recursive": Type::Switch, 0;
    /// OpenSHMEM: which calls are logged. 1 is set-up, memory, teams and contexts, 2 adds collectives and locks,
    /// and 3 or more adds remote accesses and waits.
    ApiVerbose, "api_verbose": Type::Count(0, i32::MAX as u64), 0;
    /// OpenSHMEM: whether every PE connects to every other at the start, and not on first use.
    PreconnectAll, "preconnect_all": Type::Switch, 0;
    /// OpenSHMEM: how long a PE waits for a debugger before it ends the job for an error.
    AbortDelay, "abort_delay": Type::Seconds, 0;
    /// OpenSHMEM: whether it first prints its stack.
    AbortPrintStack, "abort_print_stack": Type::Switch, 0;
}

/// A link that [`Key::Transports`] can name.
#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Shm,
    Verbs,
    Tcp,
}

/// A value for every setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    values: [u64; TABLE.len()],
    /// For each setting of [`Type::Names`] that has some, by its index.
    names: BTreeMap<usize, Vec<String>>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { values: std::array::from_fn(|index| TABLE[index].default), names: BTreeMap::new() }
    }
}

impl Settings {
    /// The defaults, changed by the `DOORBELL_*` variables. An empty variable counts as unset, and an
    /// unknown one draws a notice that names the nearest setting.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidSetting`], which says what is accepted.
    pub fn from_env() -> Result<Self, Error> {
        static NOTICES: Once = Once::new();
        let (settings, unknown) = Self::from_variables(std::env::vars_os())?;
        NOTICES.call_once(|| unknown.iter().for_each(notice::print));
        Ok(settings)
    }

    fn from_variables(
        variables: impl Iterator<Item = (OsString, OsString)>,
    ) -> Result<(Self, Vec<Error>), Error> {
        let (mut settings, mut unknown) = (Self::default(), Vec::new());
        for (variable, text) in variables {
            let (variable, text) = (variable.to_string_lossy(), text.to_string_lossy());
            match variable.strip_prefix(PREFIX).map(find) {
                Some(Ok(index)) if !text.trim().is_empty() => settings.store(index, &text)?,
                Some(Err(error)) => unknown.push(error),
                _ => {}
            }
        }
        Ok((settings, unknown))
    }

    /// Sets one, by its name in either letter case and its value as the environment would spell it.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidSetting`], which names the nearest setting or says what is accepted.
    pub fn set(&mut self, name: &str, value: &str) -> Result<&mut Self, Error> {
        self.store(find(name.strip_prefix(PREFIX).unwrap_or(name))?, value)?;
        Ok(self)
    }

    fn store(&mut self, index: usize, text: &str) -> Result<(), Error> {
        self.values[index] = parse(&TABLE[index], text)?;
        self.names.remove(&index);
        if matches!(TABLE[index].accepts, Type::Names) && self.values[index] != AUTO {
            self.names.insert(index, value::items(text).map(Into::into).collect());
        }
        Ok(())
    }

    /// A setting's value, as the environment would spell it.
    pub fn show(&self, setting: &Setting) -> String {
        let Ok(index) = find(setting.name) else { return String::new() };
        self.names
            .get(&index)
            .map_or_else(|| setting.accepts.show(self.values[index]), |names| names.join(","))
    }

    /// Each setting with its value: bytes, a count, nanoseconds, 0 or 1, a bit for each list item, the
    /// index of a choice, seconds, or the number of names. `auto` and for ever are `u64::MAX`.
    pub fn iter(&self) -> impl Iterator<Item = (&'static Setting, u64)> {
        TABLE.iter().zip(self.values)
    }

    /// How much an endpoint with these settings can hold.
    pub fn capacity(&self) -> doorbell_core::Capacity {
        let capacity = doorbell_core::Capacity {
            peers: self.get(Key::MaxPeers) as u32,
            requests: self.get(Key::MaxRequests) as u32,
            listeners: self.get(Key::MaxListeners) as u32,
            early: 512,
            unexpected_messages: 0,
            unexpected_bytes: 0,
        };
        capacity.with_unexpected_memory(self.size(Key::UnexpectedLimit))
    }

    /// One value, as [`Self::iter`] gives it.
    pub fn get(&self, key: Key) -> u64 {
        self.values[key as usize]
    }

    /// Its value, unless that is `auto`.
    pub(crate) fn chosen(&self, key: Key) -> Option<u64> {
        Some(self.get(key)).filter(|&value| value != AUTO)
    }

    pub(crate) fn names(&self, key: Key) -> &[String] {
        self.names.get(&(key as usize)).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn allows(&self, transport: Transport) -> bool {
        self.get(Key::Transports) >> transport as u32 & 1 != 0
    }

    pub(crate) fn size(&self, key: Key) -> usize {
        self.get(key).try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn time(&self, key: Key) -> Duration {
        Duration::from_nanos(self.get(key))
    }

    /// `DOORBELL_NAME=value`, for messages.
    pub fn quote(&self, key: Key) -> String {
        let setting = &TABLE[key as usize];
        format!("{}={}", setting.variable(), self.show(setting).escape_debug())
    }
}

fn find(name: &str) -> Result<usize, Error> {
    let lower = name.to_ascii_lowercase();
    TABLE.iter().position(|setting| setting.name == lower).ok_or_else(|| {
        let start: String = lower.chars().take(64).collect();
        let nearest = TABLE.iter().min_by_key(|setting| strsim::damerau_levenshtein(&start, setting.name));
        let (name, nearest) = (name.escape_debug(), nearest.map(Setting::variable).unwrap_or_default());
        Error::explained(
            ErrorKind::InvalidSetting,
            format!("{PREFIX}{name} is not a setting; the nearest is {nearest}"),
        )
    })
}

fn parse(setting: &Setting, text: &str) -> Result<u64, Error> {
    setting.accepts.parse(text).ok_or_else(|| {
        let message = format!("{} is {text:?}, but must be {}", setting.variable(), setting.accepts);
        Error::explained(ErrorKind::InvalidSetting, message)
    })
}

#[cfg(test)]
mod tests;
