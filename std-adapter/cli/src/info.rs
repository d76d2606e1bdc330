//! `doorbell info`.

use std::fmt::Write;

use anyhow::Result;
use doorbell::{Abilities, Address, Domain, MAX_PRIVATE_DATA, Settings, WIRE_VERSION};
use serde::Serialize;

#[derive(Serialize)]
struct Info {
    version: &'static str,
    wire_version: u8,
    links: Vec<Link>,
    limits: Vec<Limit>,
    settings: Vec<Setting>,
}

#[derive(Serialize)]
struct Link {
    name: &'static str,
    usable: bool,
    /// What it can do here, or why it is unusable.
    detail: String,
}

#[derive(Serialize)]
struct Limit {
    name: &'static str,
    value: u64,
}

#[derive(Serialize)]
struct Setting {
    variable: String,
    value: String,
    default: String,
    accepts: String,
    help: &'static str,
}

fn shared_memory(settings: &Settings) -> Link {
    let abilities =
        Domain::new(settings.clone()).and_then(|domain| domain.endpoint()).and_then(|_| Abilities::probe());
    let has = |has| if has { "available" } else { "not available" };
    let describe = |can: &Abilities| {
        format!("membarrier {}, process descriptors {}", has(can.membarrier), has(can.process_descriptors))
    };
    Link {
        name: "shm",
        usable: abilities.is_ok(),
        detail: abilities.as_ref().map_or_else(ToString::to_string, describe),
    }
}

fn gather() -> Result<Info> {
    let settings = Settings::from_env()?;
    let capacity = settings.capacity();
    let limits = [
        ("peers", capacity.peers.into()),
        ("requests", capacity.requests.into()),
        ("unexpected_messages", capacity.unexpected_messages.into()),
        ("unexpected_bytes", capacity.unexpected_bytes as u64),
        ("private_data_bytes", MAX_PRIVATE_DATA as u64),
        ("address_bytes", Address::SIZE as u64),
    ];
    Ok(Info {
        version: env!("CARGO_PKG_VERSION"),
        wire_version: WIRE_VERSION,
        links: vec![
            shared_memory(&settings),
            Link { name: "self", usable: true, detail: "from an endpoint to itself".into() },
        ],
        limits: limits.map(|(name, value)| Limit { name, value }).into(),
        settings: (settings.iter())
            .map(|(setting, value)| Setting {
                variable: setting.variable(),
                value: setting.accepts.show(value),
                default: setting.accepts.show(setting.default),
                accepts: setting.accepts.to_string(),
                help: setting.help,
            })
            .collect(),
    })
}

pub(crate) fn report(json: bool) -> Result<String> {
    let info = gather()?;
    if json {
        return Ok(serde_json::to_string_pretty(&info)? + "\n");
    }
    let mut text = format!("Doorbell {}, wire version {}\n\nLinks\n", info.version, info.wire_version);
    for Link { name, usable, detail } in &info.links {
        writeln!(text, "  {name:6}{}: {detail}", if *usable { "usable" } else { "unusable" })?;
    }
    writeln!(text, "\nLimits of an endpoint")?;
    for Limit { name, value } in &info.limits {
        writeln!(text, "  {:22}{value:>10}", name.replace('_', " "))?;
    }
    writeln!(text, "\nSettings")?;
    let paragraph = textwrap::Options::new(100).initial_indent("      ").subsequent_indent("      ");
    for Setting { variable, value, default, accepts, help } in &info.settings {
        let changed = if value == default { String::new() } else { format!("  (default {default})") };
        writeln!(
            text,
            "  {variable}={value}{changed}\n{}",
            textwrap::fill(&format!("{help} It is {accepts}."), &paragraph)
        )?;
    }
    Ok(text)
}
