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

mod value;

use std::ffi::OsString;
use std::sync::Once;
use std::time::Duration;

pub use value::Type;
use value::{KIB, MIB, MICROSECOND, SECOND, TIB};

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
        #[derive(Clone, Copy)]
        pub(crate) enum Key { $($key),+ }

        /// Every setting.
        pub const TABLE: &[Setting] = &[$(
            Setting { name: $name, accepts: $accepts, default: $default, help: concat!($($help),+).trim_ascii() }
        ),+];
    };
}

settings! {
    /// The links that may be used. Only shm exists in this release.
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
    /// The ring that carries frames to a local peer.
    ShmRing, "shm_ring": Type::Size(4 * KIB, 2 * MIB), 24 * KIB;
    /// How much an endpoint's rings may grow while they are full, all together, in each direction.
    ShmRingGrowth, "shm_ring_growth": Type::Size(0, 6 * MIB), 1536 * KIB;
    /// The shortest message from a shared buffer that its receiver copies directly.
    ShmDirectFrom, "shm_direct_from": Type::Size(32, TIB), 16 * KIB;
    /// Whether the side that sleeps pays for the memory fence, by membarrier. Otherwise each send does.
    ShmMembarrier, "shm_membarrier": Type::Switch, 1;
}

/// A value for every setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings([u64; TABLE.len()]);

impl Default for Settings {
    fn default() -> Self {
        Self(std::array::from_fn(|index| TABLE[index].default))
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
                Some(Ok(index)) if !text.trim().is_empty() => {
                    settings.0[index] = parse(&TABLE[index], &text)?
                }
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
        let index = find(name.strip_prefix(PREFIX).unwrap_or(name))?;
        self.0[index] = parse(&TABLE[index], value)?;
        Ok(self)
    }

    /// Each setting with its value: bytes, a count, nanoseconds, 0 or 1, or a bit for each list item.
    pub fn iter(&self) -> impl Iterator<Item = (&'static Setting, u64)> {
        TABLE.iter().zip(self.0)
    }

    /// How much an endpoint with these settings can hold.
    pub fn capacity(&self) -> doorbell_core::Capacity {
        let capacity = doorbell_core::Capacity {
            peers: self.get(Key::MaxPeers) as u32,
            requests: self.get(Key::MaxRequests) as u32,
            listeners: self.get(Key::MaxListeners) as u32,
            early: 64,
            unexpected_messages: 0,
            unexpected_bytes: 0,
        };
        capacity.with_unexpected_memory(self.size(Key::UnexpectedLimit))
    }

    pub(crate) fn get(&self, key: Key) -> u64 {
        self.0[key as usize]
    }

    pub(crate) fn size(&self, key: Key) -> usize {
        self.get(key).try_into().unwrap_or(usize::MAX)
    }

    pub(crate) fn time(&self, key: Key) -> Duration {
        Duration::from_nanos(self.get(key))
    }

    /// `DOORBELL_NAME=value`, for messages.
    pub(crate) fn quote(&self, key: Key) -> String {
        let setting = &TABLE[key as usize];
        format!("{}={}", setting.variable(), setting.accepts.show(self.get(key)))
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
