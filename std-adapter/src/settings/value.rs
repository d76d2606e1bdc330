//! The types of settings, and how their values are written.

use std::fmt;
use std::time::Duration;

pub(super) const KIB: u64 = 1 << 10;
pub(super) const MIB: u64 = 1 << 20;
pub(super) const TIB: u64 = 1 << 40;
pub(super) const MICROSECOND: u64 = 1000;
pub(super) const SECOND: u64 = 1_000_000_000;

/// What a setting accepts, with the least and the greatest value. `Display` says it in words.
#[derive(Clone, Copy, Debug)]
pub enum Type {
    /// Bytes, with an optional unit: `64k`, `1.5 MiB`. Every unit is a power of 1024.
    Size(u64, u64),
    /// A whole number.
    Count(u64, u64),
    /// Nanoseconds, written with a unit: `20us`, `1.5s`, `2m`.
    Time(u64, u64),
    /// On or off.
    Switch,
    /// One or more of these names, with commas between.
    List(&'static [&'static str]),
}

impl Type {
    /// The value that `text` stands for, in either letter case, if it is in range.
    pub fn parse(self, text: &str) -> Option<u64> {
        let text = text.trim().to_lowercase();
        let within = |min, max, value| (min..=max).contains(&value).then_some(value);
        match self {
            Self::Size(min, max) => {
                within(min, max, parse_size::Config::new().with_binary().parse_size(text).ok()?)
            }
            Self::Count(min, max) => within(min, max, text.parse().ok()?),
            Self::Time(min, max) => {
                within(min, max, humantime::parse_duration(&text).ok()?.as_nanos().try_into().ok()?)
            }
            Self::Switch => match &*text {
                "1" | "on" | "yes" | "y" | "true" => Some(1),
                "0" | "off" | "no" | "n" | "false" => Some(0),
                _ => None,
            },
            Self::List(names) => {
                let mut items = text.split([',', ' ']).filter(|item| !item.is_empty());
                let bits = items
                    .try_fold(0, |bits, item| Some(bits | 1 << names.iter().position(|&name| name == item)?));
                bits.filter(|&bits| bits != 0)
            }
        }
    }

    /// A value in a form that [`Self::parse`] reads.
    pub fn show(self, value: u64) -> String {
        match self {
            Self::Size(..) => {
                let power = if value == 0 { 0 } else { (value.trailing_zeros() / 10).min(4) };
                format!("{}{}", value >> (10 * power), ["", "KiB", "MiB", "GiB", "TiB"][power as usize])
            }
            Self::Count(..) => value.to_string(),
            Self::Time(..) => humantime::format_duration(Duration::from_nanos(value)).to_string(),
            Self::Switch => if value == 0 { "off" } else { "on" }.into(),
            Self::List(names) => {
                let chosen = names.iter().enumerate().filter(|(index, _)| value >> index & 1 != 0);
                chosen.map(|(_, &name)| name).collect::<Vec<_>>().join(",")
            }
        }
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Size(min, max) => write!(f, "a size from {} to {}", self.show(min), self.show(max)),
            Self::Count(min, max) => write!(f, "a whole number from {min} to {max}"),
            Self::Time(min, max) => {
                write!(f, "a time with a unit, from {} to {}", self.show(min), self.show(max))
            }
            Self::Switch => write!(f, "on or off"),
            Self::List(names) => write!(f, "a list out of {}", names.join(",")),
        }
    }
}
