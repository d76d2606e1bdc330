//! `doorbell info`.

use std::fmt::{self, Write};
use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use doorbell::{Abilities, Address, Domain, MAX_PRIVATE_DATA, Settings, WIRE_VERSION};
use doorbell::{RdmaGid, RdmaPort, TcpAddresses, Verdict};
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
    #[serde(skip_serializing_if = "Option::is_none")]
    ports: Option<Vec<Port>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    addresses: Option<Vec<Interface>>,
}

/// A port, or a device that could not be asked about its ports.
#[derive(Serialize)]
struct Port {
    device: String,
    port: Option<u8>,
    link_layer: Option<&'static str>,
    mtu: Option<u32>,
    lid: Option<u16>,
    verdict: &'static str,
    /// Why it is not used.
    reason: Option<String>,
    gids: Vec<Gid>,
}

#[derive(Serialize)]
struct Gid {
    index: u8,
    kind: &'static str,
    address: IpAddr,
    preferred: bool,
}

#[derive(Serialize)]
struct Interface {
    interface: String,
    address: IpAddr,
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

impl Link {
    fn new(name: &'static str, state: Result<String>) -> Self {
        let (usable, detail) = (state.is_ok(), state.unwrap_or_else(|error| error.to_string()));
        Self { name, usable, detail, ports: None, addresses: None }
    }

    fn write(&self, text: &mut String) -> fmt::Result {
        writeln!(
            text,
            "  {:6}{}: {}",
            self.name,
            if self.usable { "usable" } else { "unusable" },
            self.detail
        )?;
        for Interface { interface, address } in self.addresses.iter().flatten() {
            writeln!(text, "        {interface} {address}")?;
        }
        self.ports.iter().flatten().try_for_each(|port| port.write(text))
    }
}

impl Port {
    fn new(port: &RdmaPort) -> Self {
        let (verdict, reason) = match &port.verdict {
            Verdict::Used => ("used", None),
            Verdict::Spare(why) => ("spare", Some(why.clone())),
            Verdict::Inactive(why) => ("inactive", Some((*why).into())),
            Verdict::Unusable(why) => ("unusable", Some(why.clone())),
            other => ("unusable", Some(format!("{other:?}"))),
        };
        let gid = |gid: &RdmaGid| Gid {
            index: gid.index,
            kind: gid.kind,
            address: gid.address,
            preferred: gid.is_preferred,
        };
        let is_known = port.number != 0;
        Self {
            device: port.device.clone(),
            port: is_known.then_some(port.number),
            link_layer: is_known.then_some(port.link_layer),
            mtu: is_known.then_some(port.mtu),
            lid: (port.lid != 0).then_some(port.lid),
            verdict,
            reason,
            gids: port.gids.iter().map(gid).collect(),
        }
    }

    fn write(&self, text: &mut String) -> fmt::Result {
        write!(text, "        {}", self.device)?;
        if let (Some(port), Some(link_layer), Some(mtu)) = (self.port, self.link_layer, self.mtu) {
            let lid = self.lid.map(|lid| format!(", LID {lid}")).unwrap_or_default();
            write!(text, ":{port} ({link_layer}, MTU {mtu}{lid})")?;
        }
        match &self.reason {
            None => writeln!(text, " is used")?,
            Some(why) => writeln!(text, " is not used: {why}")?,
        }
        self.gids.iter().try_for_each(|Gid { index, kind, address, preferred }| {
            let mark = if *preferred { "  (preferred)" } else { "" };
            writeln!(text, "          GID {index:<4}{kind:12}{address}{mark}")
        })
    }
}

/// The settings with no link but this one, so that no other can hide its failure.
fn only(link: &str, settings: &Settings) -> Result<Settings> {
    let (transports, _) = settings
        .iter()
        .find(|(setting, _)| setting.name == "transports")
        .context("no setting names the links")?;
    let allowed = settings.show(transports);
    ensure!(allowed.split(',').any(|name| name == link), "{}={allowed} leaves it out", transports.variable());
    let mut settings = settings.clone();
    settings.set(transports.name, link)?;
    Ok(settings)
}

fn try_endpoint(settings: Settings) -> Result<()> {
    Ok(Domain::new(settings)?.endpoint().map(drop)?)
}

fn shared_memory(settings: &Settings) -> Link {
    let has = |has| if has { "available" } else { "not available" };
    let state = only("shm", settings).and_then(try_endpoint).and_then(|()| {
        let can = Abilities::probe()?;
        Ok(format!(
            "membarrier {}, process descriptors {}",
            has(can.membarrier),
            has(can.process_descriptors)
        ))
    });
    Link::new("shm", state)
}

fn verbs(settings: &Settings) -> Link {
    let mut ports = Vec::new();
    let state = only("verbs", settings).and_then(|mut settings| {
        ports = RdmaPort::survey(&settings)?;
        let used: Vec<_> =
            ports.iter().filter(|port| port.verdict == Verdict::Used).map(RdmaPort::name).collect();
        ensure!(!ports.is_empty(), "this host has no RDMA device");
        ensure!(!used.is_empty(), "no port can be used");
        // The way of connecting can fail too. The other ports would only repeat their reasons as notices.
        settings.set("verbs_device", &used.join(","))?;
        try_endpoint(settings).map(|()| format!("through {}", used.join(" and ")))
    });
    Link { ports: Some(ports.iter().map(Port::new).collect()), ..Link::new("verbs", state) }
}

fn tcp(settings: &Settings) -> Link {
    let mut addresses = Vec::new();
    let state = only("tcp", settings).and_then(|settings| {
        let interface = |(name, address): (&str, _)| Interface { interface: name.into(), address };
        addresses.extend(TcpAddresses::choose(&settings)?.offered().map(interface));
        ensure!(!addresses.is_empty(), "no network interface is up");
        try_endpoint(settings).map(|()| "peers are offered these addresses, best first".into())
    });
    Link { addresses: Some(addresses), ..Link::new("tcp", state) }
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
            verbs(&settings),
            tcp(&settings),
            Link::new("self", Ok("from an endpoint to itself".into())),
        ],
        limits: limits.map(|(name, value)| Limit { name, value }).into(),
        settings: (settings.iter())
            .map(|(setting, _)| Setting {
                variable: setting.variable(),
                value: settings.show(setting),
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
    info.links.iter().try_for_each(|link| link.write(&mut text))?;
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
            "  {variable}={}{changed}\n{}",
            value.escape_debug(),
            textwrap::fill(&format!("{help} It is {accepts}."), &paragraph)
        )?;
    }
    Ok(text)
}
