//! The types of settings, and how their values are written.

use std::fmt;
use std::time::Duration;

pub(super) const KIB: u64 = 1 << 10;
pub(super) const MIB: u64 = 1 << 20;
pub(super) const TIB: u64 = 1 << 40;
pub(super) const MICROSECOND: u64 = 1000;
pub(super) const SECOND: u64 = 1_000_000_000;

/// The value of `auto`.
pub(super) const AUTO: u64 = u64::MAX;

pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| letter == ',' || letter.is_whitespace()).filter(|item| !item.is_empty())
}

/// What a setting accepts, with the least and the greatest value. `Display` says it in words.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Type {
    /// Bytes, with an optional unit: `64k`, `1.5 MiB`. Every unit is a power of 1024.
    Size(u64, u64),
    /// A whole number, in decimal or as `0x7fff`.
    Count(u64, u64),
    /// Nanoseconds, written with a unit: `20us`, `1.5s`, `2m`.
    Time(u64, u64),
    /// Whole seconds, or a negative number for ever.
    Seconds,
    /// On or off.
    Switch,
    /// One or more of these names, with commas between.
    List(&'static [&'static str]),
    /// One of these names.
    Choice(&'static [&'static str]),
    /// `auto`, or a whole number.
    AutoOr(u64, u64),
    /// `auto`, or names of any kind with commas between. [`Settings::show`](super::Settings::show) has them.
    Names,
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
            Self::AutoOr(..) | Self::Names if text == "auto" => Some(AUTO),
            Self::Count(min, max) | Self::AutoOr(min, max) => {
                let (digits, radix) = text.strip_prefix("0x").map_or((&*text, 10), |digits| (digits, 16));
                within(min, max, u64::from_str_radix(digits, radix).ok()?)
            }
            Self::Choice(names) => names.iter().position(|&name| name == text).map(|index| index as u64),
            Self::Names => within(1, 64, items(&text).count() as u64),
            Self::Time(min, max) => {
                within(min, max, humantime::parse_duration(&text).ok()?.as_nanos().try_into().ok()?)
            }
            Self::Seconds => text.parse::<i32>().ok().map(|seconds| seconds.try_into().unwrap_or(u64::MAX)),
            Self::Switch => match &*text {
                "1" | "on" | "yes" | "y" | "true" => Some(1),
                "0" | "off" | "no" | "n" | "false" => Some(0),
                _ => None,
            },
            Self::List(names) => {
                let bits = items(&text)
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
            Self::AutoOr(..) | Self::Names if value == AUTO => "auto".into(),
            Self::Count(..) | Self::AutoOr(..) | Self::Names => value.to_string(),
            Self::Choice(names) => names.get(value as usize).copied().unwrap_or_default().into(),
            Self::Time(..) => humantime::format_duration(Duration::from_nanos(value)).to_string(),
            Self::Seconds => value.cast_signed().to_string(),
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
            Self::Choice(names) => write!(f, "one of {}", names.join(",")),
            Self::AutoOr(min, max) => write!(f, "auto, or {}", Self::Count(min, max)),
            Self::Names => write!(f, "auto, or a list of names"),
            Self::Seconds => write!(f, "whole seconds, or -1 for ever"),
            Self::Switch => write!(f, "on or off"),
            Self::List(names) => write!(f, "a list out of {}", names.join(",")),
        }
    }
}
