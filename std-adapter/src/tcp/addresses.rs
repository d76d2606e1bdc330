//! Which of this host's addresses an endpoint gives out, and in which order it tries a peer's.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use doorbell_core::Contact;
use doorbell_sys::tcp::{self, Interface};

use crate::settings::Key;
use crate::{Error, ErrorKind, Settings};

/// An IP address as a [`Contact`] has it.
pub(crate) fn as_ipv6(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    }
}

/// Where an endpoint can be reached over TCP.
#[derive(Clone, Debug, Default)]
pub struct Addresses {
    /// Best first. An address has room for three, of which one can be IPv6.
    offered: Vec<Interface>,
    /// All that this host has.
    own: Vec<IpAddr>,
}

impl Addresses {
    /// Looks at the host's interfaces.
    ///
    /// # Errors
    /// [`ErrorKind::InvalidSetting`] if `tcp_interface` names none that is up, and [`ErrorKind::System`].
    pub fn choose(settings: &Settings) -> Result<Self, Error> {
        let all = tcp::interfaces().map_err(|cause| Error::system("list the network interfaces", &cause))?;
        Self::among(&all, settings)
    }

    fn among(all: &[Interface], settings: &Settings) -> Result<Self, Error> {
        let usable = all.iter().filter(|up| !matches!(up.ip, IpAddr::V6(ip) if ip.is_unicast_link_local()));
        let names = settings.names(Key::TcpInterface);
        let rank = |up: &Interface| match names {
            [] => Some(usize::from(up.is_bridge)),
            _ => names.iter().position(|name| *name == up.name || name.parse() == Ok(up.ip)),
        };
        let mut offered: Vec<_> = usable.clone().filter(|up| rank(up).is_some()).cloned().collect();
        offered.sort_by_key(|up| (rank(up), up.ip.is_ipv6()));
        if names.is_empty() && offered.iter().any(|up| !up.ip.is_loopback()) {
            offered.retain(|up| !up.ip.is_loopback());
        }
        let mut has_ipv6 = false;
        offered.retain(|up| up.ip.is_ipv4() || !std::mem::replace(&mut has_ipv6, true));
        offered.truncate(3);
        if offered.is_empty() && !names.is_empty() {
            let known: Vec<_> = usable.map(|up| format!("{} {}", up.name, up.ip)).collect();
            let (setting, known) = (settings.quote(Key::TcpInterface), known.join(", "));
            let message = format!("{setting} names no interface that is up; there are: {known}");
            return Err(Error::explained(ErrorKind::InvalidSetting, message));
        }
        Ok(Self { offered, own: all.iter().map(|up| up.ip).collect() })
    }

    /// The interfaces and addresses that peers are told of, best first.
    pub fn offered(&self) -> impl Iterator<Item = (&str, IpAddr)> {
        self.offered.iter().map(|up| (&*up.name, up.ip))
    }

    /// The one address to listen at, if the owner has asked for a single interface.
    pub(super) fn sole(&self, settings: &Settings) -> Option<IpAddr> {
        self.offered.first().filter(|_| settings.names(Key::TcpInterface).len() == 1).map(|up| up.ip)
    }

    pub(super) fn keep_first(&mut self) {
        self.offered.truncate(1);
    }

    /// Fills in the fields that another link has left free.
    pub(super) fn describe(&self, contact: &mut Contact) {
        let mut ips: Vec<_> = self.offered.iter().map(|up| up.ip).collect();
        if contact.ip == [0; 16] && !ips.is_empty() {
            contact.ip = as_ipv6(ips.remove(ips.iter().position(IpAddr::is_ipv6).unwrap_or(0)));
        }
        let ipv4 = ips.into_iter().filter_map(|ip| if let IpAddr::V4(ip) = ip { Some(ip) } else { None });
        contact.more_ipv4.iter_mut().zip(ipv4).for_each(|(field, ip)| *field = ip.octets());
    }

    /// A peer's addresses. One that this host has too comes last: it is a bridge that both hosts happen to
    /// have, unless the peer is on this host, and then any will do.
    pub(super) fn candidates(&self, contact: &Contact) -> Vec<IpAddr> {
        let first = Ipv6Addr::from(contact.ip).to_canonical();
        let all = [first].into_iter().chain(contact.more_ipv4.map(|ip| Ipv4Addr::from(ip).into()));
        let mut ips: Vec<IpAddr> = all.filter(|ip| !ip.is_unspecified()).collect();
        ips.sort_by_key(|ip| (self.own.contains(ip), ip.is_ipv6()));
        ips.dedup();
        ips
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    fn host(number: u8, interface: &str) -> Result<Addresses, Error> {
        let all = [
            ("lo", "127.0.0.1".into()),
            ("docker0", "172.17.0.1".into()),
            ("eth0", "fe80::1".into()),
            ("eth0", format!("fd00::{number}")),
            ("eth0", format!("fd01::{number}")),
            ("eth0", format!("10.0.0.{number}")),
        ];
        let up = |(name, ip): (&str, String)| Interface {
            name: name.into(),
            ip: ip.parse().unwrap(),
            is_bridge: name == "docker0",
        };
        Addresses::among(&all.map(up), Settings::default().set("tcp_interface", interface)?)
    }

    fn tried(interface: &str) -> Vec<String> {
        let mut contact = Contact::new_zeroed();
        host(2, interface).unwrap().describe(&mut contact);
        host(1, "auto").unwrap().candidates(&contact).iter().map(IpAddr::to_string).collect()
    }

    #[test]
    fn an_address_that_both_hosts_have_is_tried_last() {
        assert_eq!(tried("auto"), ["10.0.0.2", "fd00::2", "172.17.0.1"]);
        assert_eq!(tried("docker0,10.0.0.2"), ["10.0.0.2", "172.17.0.1"]);
        assert_eq!(tried("fd01::2"), ["fd01::2"]);
    }

    #[test]
    fn a_wrong_name_is_told_the_right_ones() {
        assert!(
            host(1, "ETH0")
                .unwrap_err()
                .to_string()
                .contains("ETH0 names no interface that is up; there are: lo 127.0.0.1, docker0")
        );
    }
}
