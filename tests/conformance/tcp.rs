//! What only sockets and other hosts bring: strangers, other versions, wrong addresses and partitions.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use doorbell::{Address, ErrorKind, Match, WIRE_VERSION};

use crate::job::{MEMORY_FIGURES, Rank, is_emulated, job, memory, open_descriptors};
use crate::links::Link;
use crate::{failure, pattern};

fn loopback(link: &Link) -> bool {
    link.name == "tcp"
}

fn hosts(link: &Link) -> bool {
    link.name == "hosts"
}

fn call(address: &Address) -> TcpStream {
    TcpStream::connect((Ipv4Addr::LOCALHOST, address.contact().port.get())).unwrap()
}

fn preface(version: u8, address: &Address) -> Vec<u8> {
    [&b"dbtcp"[..], &[version, 30, 0], &address.id().to_le_bytes()].concat()
}

/// The same address, with other bytes at an offset of its contacts.
fn altered(address: &Address, offset: usize, new: &[u8]) -> Address {
    let mut bytes = address.to_bytes();
    bytes[2 + offset..][..new.len()].copy_from_slice(new);
    Address::from_bytes(&bytes).unwrap()
}

fn ip(arguments: &str) {
    assert!(Command::new("ip").args(arguments.split(' ')).status().unwrap().success());
}

/// Takes a host off the switch until it is dropped. Its cable stays in, so nothing tells it or its peers.
struct Partition(usize);

impl Partition {
    fn of(host: usize) -> Self {
        ip(&format!("-n switch link set eth{host} nomaster"));
        ip(&format!("-n switch link set six{host} nomaster"));
        Self(host)
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        ip(&format!("-n switch link set eth{} master fabric", self.0));
        ip(&format!("-n switch link set six{} master fabric", self.0));
        // Each side has given up resolving the other by now.
        (0..3).for_each(|host| ip(&format!("-n host{host} neighbour flush all")));
    }
}

#[test]
fn strangers_cost_bounded_memory_and_delay_nobody() {
    job(2).on(loopback).partly_needs_real_cpu(MEMORY_FIGURES).run(|rank| {
        if rank.number == 0 {
            let before = (open_descriptors(), memory("RssAnon"));
            rank.barrier();
            let peer = rank.recv(1, &mut [0u8; 0]).unwrap().peer;
            rank.idle(50);
            assert!(open_descriptors() <= before.0 + 66);
            assert!(is_emulated() || memory("RssAnon") <= before.1 + (1 << 20));
            rank.send(peer, 1, "").unwrap();
            return rank.barrier();
        }
        rank.barrier();
        let address = rank.addresses[0];
        let greeted = |record: &[u8]| [&preface(WIRE_VERSION, &address), record].concat();
        let callers: Vec<_> = (0..600)
            .map(|seed| {
                let words = match seed % 6 {
                    0 => b"GET / HTTP/1.1\r\nHost: x\r\n\r\n".to_vec(),
                    1 => pattern(20_000, seed),
                    2 => greeted(&pattern(20_000, seed)),
                    // A frame that is too long, a lent one, and half of a short one.
                    3 => {
                        greeted(&[60_000u32, 1 << 31 | 1 << 28 | 4, 200][seed as usize / 6 % 3].to_le_bytes())
                    }
                    4 => greeted(&[]),
                    _ => Vec::new(),
                };
                let mut caller = call(&address);
                _ = caller.write_all(&words);
                caller
            })
            .collect();
        let peer = rank.other();
        rank.send(peer, 1, "").and_then(|()| rank.recv(1, &mut [0u8; 0])).unwrap();
        rank.barrier();
        drop(callers);
    });
}

#[test]
fn a_silent_stranger_is_hung_up_on_in_time() {
    job(2).on(loopback).set("PEER_TIMEOUT", "3s").run(|rank| {
        let peer = rank.meet();
        if rank.number == 1 {
            assert_eq!(call(&rank.addresses[0]).read_to_end(&mut Vec::new()).unwrap(), 16);
        }
        assert_eq!(rank.meet(), peer);
    });
}

#[test]
fn another_wire_version_is_refused_in_words_that_it_understands() {
    job(2).on(loopback).run(|rank| {
        if rank.number == 1 {
            let (address, mut answer) = (rank.addresses[0], Vec::new());
            let mut caller = call(&address);
            caller.write_all(&preface(WIRE_VERSION + 1, &address)).unwrap();
            caller.read_to_end(&mut answer).unwrap();
            assert_eq!(answer, preface(WIRE_VERSION, &address));

            // Not the other rank's address: that may connect to us meanwhile.
            let address = rank.domain().endpoint().unwrap().address();
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let port = listener.local_addr().unwrap().port().to_le_bytes();
            let peer = rank.add_peer(&altered(&address, 2, &port)).unwrap();
            let send = rank.post_send(peer, 1, "");
            let mut newer = listener.accept().unwrap().0;
            newer.write_all(&preface(WIRE_VERSION + 1, &address)).unwrap();
            assert_eq!(failure(rank.wait(send)), ErrorKind::WrongVersion);
            rank.remove_peer(peer).unwrap();
        }
        rank.meet();
    });
}

#[test]
fn a_port_that_someone_else_has_taken_over_leads_nowhere() {
    job(2).on(loopback).run(|rank| {
        if rank.number == 1 {
            let gone = rank.domain().endpoint().unwrap().address();
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let ports = [rank.addresses[0].contact().port.get(), listener.local_addr().unwrap().port()];
            std::thread::spawn(move || {
                let answer = |caller: std::io::Result<TcpStream>| {
                    _ = caller.unwrap().write_all(b"SSH-2.0-Something_1.0\r\n")
                };
                listener.incoming().for_each(answer)
            });
            for port in ports {
                let peer = rank.add_peer(&altered(&gone, 2, &port.to_le_bytes())).unwrap();
                assert!(matches!(
                    failure(rank.send(peer, 1, "")),
                    ErrorKind::Unreachable | ErrorKind::PeerLost
                ));
                rank.remove_peer(peer).unwrap();
            }
        }
        rank.meet();
    });
}

#[test]
fn a_posted_send_on_an_idle_path_leaves_at_once() {
    job(2).on(|link| !link.is("shm")).run(|rank| {
        let (peer, mut number) = (rank.meet(), [0u64]);
        if rank.number == 1 {
            for expected in 0..3 {
                rank.recv(1, &mut number).unwrap();
                assert_eq!(number, [expected]);
                rank.barrier();
            }
            return;
        }
        // No call follows any of these before it has arrived.
        for number in 0..3u64 {
            std::thread::sleep(Duration::from_millis(5));
            drop(rank.post_send(peer, 1, vec![number]));
            rank.barrier();
        }
    });
}

#[test]
fn a_peer_that_computes_for_far_longer_than_the_timeout_is_not_lost() {
    let busy = Duration::from_secs(if cfg!(feature = "full") { 130 } else { 7 });
    job(3).on(|link| hosts(link) || link.name == "verbs-socket").set("PEER_TIMEOUT", "3s").run(|rank| {
        // Rank 1 leaves the connection idle, and rank 2 lets it fill up.
        let count = |number| if number == 2 { 300 } else { 0 };
        if rank.number != 0 {
            let peer = rank.greet(0);
            std::thread::sleep(busy);
            let mut bytes = vec![0u8; 8000];
            (0..count(rank.number))
                .for_each(|seed| assert!(rank.recv(1, &mut bytes).is_ok() && bytes == pattern(8000, seed)));
            return rank.send(peer, 2, "").unwrap();
        }
        let peers = [1, 2].map(|number| rank.greet(number));
        let sends: Vec<_> =
            (0..count(2)).map(|seed| rank.post_send(peers[1], 1, pattern(8000, seed))).collect();
        peers.into_iter().for_each(|peer| _ = rank.recv(Match::tag(2).from(peer), &mut [0u8; 0]).unwrap());
        sends.into_iter().for_each(|send| drop(rank.wait(send).unwrap()));
    });
}

/// What the survivor is doing when the other host is cut off.
#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Waiting,
    Sending,
    Stuck,
}

fn survive_a_partition(rank: &mut Rank, activity: Activity) {
    let bytes = vec![0u8; 200_000];
    if rank.number != 0 {
        let peer = rank.greet(0);
        if rank.number == 2 {
            rank.recv(1, &mut [0u8; 0]).unwrap();
        }
        rank.barrier();
        return assert!(rank.number == 2 || rank.recv(Match::tag(9).from(peer), &mut [0u8; 0]).is_err());
    }
    let [doomed, spared] = [1, 2].map(|number| rank.greet(number));
    let mut sends = Vec::new();
    if activity == Activity::Stuck {
        sends.extend((0..20).map(|_| rank.post_send(doomed, 1, bytes.clone())));
        rank.idle(2000);
    }
    let (partition, cut) = (Partition::of(1), Instant::now());
    if activity == Activity::Sending {
        sends.extend((0..20).map(|_| rank.post_send(doomed, 1, bytes.clone())));
    }
    assert_eq!(failure(rank.recv(Match::tag(1).from(doomed), &mut [0u8; 0])), ErrorKind::PeerLost);
    assert!((Duration::from_secs(1)..Duration::from_secs(8)).contains(&cut.elapsed()), "{:?}", cut.elapsed());
    sends.pop().into_iter().for_each(|last| assert_eq!(failure(rank.wait(last)), ErrorKind::PeerLost));
    rank.send(spared, 1, "").unwrap();

    let mut endpoint = rank.domain().endpoint().unwrap();
    let unreachable = endpoint.add_peer(&rank.addresses[1]).unwrap();
    assert!(
        activity != Activity::Waiting || failure(endpoint.send(unreachable, 1, "")) == ErrorKind::Unreachable
    );
    drop(partition);
    rank.barrier();
}

#[test]
fn a_host_that_is_cut_off_is_lost_while_we_wait() {
    job(3)
        .on(hosts)
        .set("PEER_TIMEOUT", "3s")
        .alone()
        .run(|rank| survive_a_partition(rank, Activity::Waiting));
}

#[test]
fn a_host_that_is_cut_off_is_lost_while_we_send() {
    job(3)
        .on(hosts)
        .set("PEER_TIMEOUT", "3s")
        .alone()
        .run(|rank| survive_a_partition(rank, Activity::Sending));
}

#[test]
fn a_host_that_is_cut_off_is_lost_while_its_socket_is_full() {
    job(3).on(hosts).set("PEER_TIMEOUT", "3s").alone().run(|rank| survive_a_partition(rank, Activity::Stuck));
}

#[test]
fn a_partition_that_heals_in_time_loses_nothing() {
    job(2).on(hosts).alone().run(|rank| {
        let (peer, mut bytes) = (rank.meet(), vec![0u8; 3 << 20]);
        if rank.number == 1 {
            rank.recv(1, &mut bytes).unwrap();
            return assert!(bytes == pattern(3 << 20, 1));
        }
        let partition = Partition::of(1);
        let send = rank.post_send(peer, 1, pattern(3 << 20, 1));
        rank.idle(1000);
        assert!(!rank.test(&send));
        drop(partition);
        rank.wait(send).unwrap();
    });
}

/// Both hosts have the bridge's address, and both listen there on the same port.
#[test]
fn an_identical_bridge_address_does_not_mislead() {
    job(2).on(hosts).set("TCP_INTERFACE", "docker0,eth0").set("TCP_PORT", "7700").alone().run(|rank| {
        let contacts = [0, 1].map(|number| *rank.addresses[number].contact());
        assert_eq!((contacts[0].ip, contacts[0].port), (contacts[1].ip, contacts[1].port));
        let peer = rank.meet();
        assert_eq!(rank.paths(peer).unwrap(), ["tcp"]);
    });
}

#[test]
fn an_address_that_is_silent_or_another_endpoints_is_passed_over() {
    job(3).on(hosts).set("TCP_INTERFACE", "eth0,docker0").set("TCP_PORT", "7700").alone().run(|rank| {
        if rank.number == 1 {
            // Nobody has the first address, rank 2 has the second, and only the third is rank 0's.
            let misleading =
                [&Ipv4Addr::new(10, 7, 0, 99).to_ipv6_mapped().octets()[..], &[10, 7, 0, 3], &[10, 7, 0, 1]]
                    .concat();
            rank.addresses[0] = altered(&rank.addresses[0], 6, &misleading);
            let (started, peer) = (Instant::now(), rank.peer(0));
            rank.send(peer, 1, "").unwrap();
            assert!(started.elapsed() < Duration::from_secs(3), "it waited for the kernel to give up");
            let bystander = rank.peer(2);
            return rank.send(bystander, 2, "").unwrap();
        }
        assert_eq!(rank.recv(Match::any_tag(), &mut [0u8; 0]).unwrap().tag, 1 + rank.number as u64 / 2);
    });
}
