//! How a client finds a server on another host.
//!
//! The server tells every caller on a TCP port its address, without the secret, and hangs up. It never reads
//! there, so no caller can hold it up. The client then connects by whichever link reaches that address.

use std::fmt;
use std::io::{ErrorKind as IoErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use doorbell::{Address, Admission, Endpoint, ErrorKind, Match, Queue};

use super::TASK;
use super::workloads::Pair;

pub(super) const DEFAULT_PORT: u16 = 13338;

/// Opens the greeting, and is the client's private data. Its number changes with the tasks and workloads.
const PROTOCOL: &str = "doorbell-perf 1";

/// The endpoint's port, which is no TCP port.
const SERVICE: u32 = 1;

/// How long a client waits for each step of the meeting.
const PATIENCE: Duration = Duration::from_secs(5);

/// How often a waiting server looks for callers, and how many it greets before it turns to its endpoint.
const INTERVAL: Duration = Duration::from_millis(50);
const BATCH: usize = 1024;

/// Where a server listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Place {
    host: String,
    port: u16,
}

/// Takes the brackets off an IPv6 address.
fn bare(host: &str) -> &str {
    host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host)
}

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (host, port) = match text.rsplit_once(':') {
            // The last group of a bare IPv6 address is no port.
            Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
                (host, port.parse().ok().filter(|&port| port != 0).ok_or("the port must be from 1 to 65535")?)
            }
            _ => (text, DEFAULT_PORT),
        };
        let host = bare(host);
        let is_ipv6 = host.split('%').next().is_some_and(|ip| ip.parse::<Ipv6Addr>().is_ok());
        if host.is_empty() || host.contains([':', '[', ']']) && !is_ipv6 {
            return Err("it must be HOST, HOST:PORT or [IPV6]:PORT");
        }
        Ok(Self { host: host.into(), port })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

fn bind(host: Option<&str>, port: u16) -> Result<TcpListener> {
    let Some(host) = host.map(bare) else {
        // The first takes IPv4 too. The second is for a machine without IPv6.
        let all = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
        return TcpListener::bind(&all.map(|ip| SocketAddr::new(ip, port))[..])
            .with_context(|| format!("cannot listen on port {port}"));
    };
    TcpListener::bind((host, port))
        .with_context(|| format!("cannot listen on {}", Place { host: host.into(), port }))
}

/// Waits for one client, and tells it which CPU this side keeps to.
pub(super) fn await_client(host: Option<&str>, port: u16, cpu: Option<usize>) -> Result<Pair> {
    let mut endpoint = Endpoint::new()?;
    endpoint.listen(SERVICE, Admission::Anyone)?;
    let greeting = format!("{PROTOCOL} {}\n", endpoint.address().without_secret().expose_hex());
    let listener = bind(host, port)?;
    listener.set_nonblocking(true)?;
    eprintln!("Listening on {}", listener.local_addr()?);
    let peer = loop {
        for mut caller in listener.incoming().take(BATCH).map_while(Result::ok) {
            // A new socket has room for it, and a failure is the caller's alone.
            _ = caller.write_all(greeting.as_bytes());
        }
        match endpoint.incoming(Some(INTERVAL)) {
            Ok(incoming) if incoming.private_data == PROTOCOL.as_bytes() => {
                // One that has given up meanwhile is not the client.
                if let Ok(peer) = endpoint.accept(incoming, Queue::default(), b"") {
                    match endpoint.send(peer, TASK, &serde_json::to_vec(&cpu)?) {
                        Ok(()) => break peer,
                        Err(_) => endpoint.remove_peer(peer)?,
                    }
                }
            }
            Ok(incoming) => _ = endpoint.reject(incoming, b""),
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            Err(error) => return Err(error.into()),
        }
    };
    endpoint.stop_listening(SERVICE)?;
    while let Ok(latecomer) = endpoint.incoming(Some(Duration::ZERO)) {
        _ = endpoint.reject(latecomer, b"");
    }
    Ok(Pair { endpoint, peer, leads: false })
}

/// Tries each address of the host.
fn dial(place: &Place) -> Result<TcpStream> {
    let mut failure = anyhow!("the host has no address");
    for address in (place.host.as_str(), place.port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, PATIENCE) {
            Ok(stream) => return Ok(stream),
            Err(error) => failure = error.into(),
        }
    }
    Err(failure)
}

fn read_greeting(mut stream: TcpStream) -> Result<Address> {
    let (deadline, mut bytes, mut len) = (Instant::now() + PATIENCE, [0; 256], 0);
    while len < bytes.len() && !bytes[..len].contains(&b'\n') {
        let left = deadline.saturating_duration_since(Instant::now());
        stream.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        match stream.read(&mut bytes[len..]) {
            Ok(0) => break,
            Ok(more) => len += more,
            Err(error) if error.kind() == IoErrorKind::Interrupted => {}
            Err(error) if error.kind() == IoErrorKind::WouldBlock => bail!("no greeting in {PATIENCE:?}"),
            Err(error) => return Err(error.into()),
        }
    }
    let hex =
        str::from_utf8(&bytes[..len]).ok().and_then(|text| text.strip_prefix(PROTOCOL)?.strip_prefix(' '));
    Ok(hex.context("what answers is not `doorbell perf --server` of this release")?.parse()?)
}

/// Connects to a server, and learns which CPU it keeps to.
pub(super) fn call_server(place: &Place) -> Result<(Pair, Option<usize>)> {
    let mut endpoint = Endpoint::new()?;
    let address = dial(place).and_then(read_greeting).with_context(|| format!("no server at {place}"))?;
    let peer = endpoint.connect(&address, SERVICE, Queue::default(), PROTOCOL.as_bytes())?;
    let welcome = Match::tag(TASK).from(peer);
    // Unlike `wait_connected`, a probe gives up.
    if let Err(error) = endpoint.probe(welcome, Some(PATIENCE)) {
        return Err(match error.kind() {
            ErrorKind::Rejected | ErrorKind::NoListener => {
                anyhow!("the server at {place} has another client")
            }
            _ => anyhow!(error).context(format!("the server at {place} answers, but no link connects to it")),
        });
    }
    let mut text = [0u8; 32];
    let len = endpoint.recv(welcome, &mut text)?.len;
    Ok((Pair { endpoint, peer, leads: true }, serde_json::from_slice(&text[..len])?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_are_read_as_people_write_them() {
        for (text, expected) in [
            ("node-7", "node-7:13338"),
            ("node-7:80", "node-7:80"),
            ("127.0.0.1:80", "127.0.0.1:80"),
            ("::1", "[::1]:13338"),
            ("::1:80", "[::1:80]:13338"),
            ("[::1]", "[::1]:13338"),
            ("[::1]:80", "[::1]:80"),
            ("[fe80::1%eth0]:80", "[fe80::1%eth0]:80"),
        ] {
            assert_eq!(text.parse::<Place>().unwrap().to_string(), expected);
        }
        for text in ["", ":80", "node:", "node:0", "node:65536", "a:b:c", "[::1", "[::1]80", "[]:80"] {
            assert!(text.parse::<Place>().is_err(), "{text}");
        }
    }
}
