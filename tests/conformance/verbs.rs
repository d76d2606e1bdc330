//! What only real verbs bring: the ways of connecting, devices that work alone, and two of them at once.

use std::time::Duration;

use doorbell::{Access, Counter, ErrorKind, Label, Match, Settings};

use crate::job::{job, open_descriptors};
use crate::links::Link;
use crate::{failure, pattern};

fn verbs(link: &Link) -> bool {
    link.is("verbs")
}

/// The TCP connections that this machine has dialled so far.
fn sockets_dialled() -> u64 {
    let table = std::fs::read_to_string("/proc/net/snmp").unwrap();
    let mut rows = table.lines().filter(|line| line.starts_with("Tcp:")).map(str::split_whitespace);
    let mut cells = rows.next().unwrap().zip(rows.next().unwrap());
    cells.find(|&(name, _)| name == "ActiveOpens").unwrap().1.parse().unwrap()
}

fn packets_sent(device: &str) -> u64 {
    let counter = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/sent_pkts");
    // The kernel keeps a value for some milliseconds.
    std::thread::sleep(Duration::from_millis(50));
    std::fs::read_to_string(counter).unwrap().trim().parse().unwrap()
}

#[test]
fn only_the_socket_way_dials_a_socket_and_keeps_a_descriptor_for_each_peer() {
    job(4).on(verbs).set("VERBS_CONNECT_TIMEOUT", "60s").alone().run(|rank| {
        let (before, by_socket) = (
            (sockets_dialled(), open_descriptors()),
            !["verbs-datagram", "verbs-rdmacm"].contains(&rank.link.name),
        );
        rank.barrier();
        if rank.number == 0 {
            for number in 1..4 {
                let peer = rank.peer(number);
                rank.send(peer, 1, "").and_then(|()| rank.recv(1, &mut [0u8; 0])).unwrap();
            }
            let each = usize::from(by_socket);
            assert_eq!(
                (sockets_dialled(), open_descriptors()),
                (before.0 + 3 * each as u64, before.1 + 3 * each)
            );
        } else {
            let peer = rank.recv(1, &mut [0u8; 0]).unwrap().peer;
            rank.send(peer, 1, "").unwrap();
        }
        rank.barrier();
    });
}

#[test]
fn a_first_connect_outlasts_every_timer() {
    let timers = [("CONNECT_RETRY_MAX", "20ms"), ("VERBS_CONNECT_TIMEOUT", "1s"), ("PEER_TIMEOUT", "3s")];
    timers
        .into_iter()
        .fold(job(2), |job, (name, value)| job.set(name, value))
        .on(|link| !link.is("shm"))
        .run(|rank| {
            if rank.number == 1 {
                std::thread::sleep(Duration::from_secs(6));
                rank.recv(1, &mut [0u8; 5]).unwrap();
            } else {
                let peer = rank.other();
                rank.send(peer, 1, "first").unwrap();
                assert_eq!(rank.paths(peer).unwrap(), rank.link.paths);
            }
        });
}

#[test]
fn puts_and_gets_need_no_call_by_the_owner() {
    job(2).on(verbs).run(|rank| {
        let (peer, len) = (rank.meet(), 9 << 20);
        let region = rank.domain().register(Some(1), vec![0u8; len], Access::READ_WRITE).unwrap();
        rank.barrier();
        let remote = rank.attach(peer, 1).unwrap();
        rank.meet();
        for (seed, len) in (0..).zip([1, 100, 5000, 100_000, len]) {
            let (bytes, mut got) = (pattern(len, seed), vec![0u8; len]);
            if rank.number == 0 {
                rank.put(&remote, 0, &bytes).and_then(|()| rank.flush(peer)).unwrap();
                rank.get(&remote, 0, &mut got).unwrap();
            }
            rank.barrier();
            assert!(if rank.number == 0 { got } else { region[..len].to_vec() } == bytes, "{len} bytes");
            rank.barrier();
        }
    });
}

#[test]
fn a_dropped_region_is_out_of_the_devices_reach() {
    job(2).on(verbs).run(|rank| {
        let peer = rank.meet();
        let region = rank.domain().register(Some(1), vec![0u8; 64], Access::READ_WRITE).unwrap();
        rank.barrier();
        let remote = rank.attach(peer, 1).unwrap();
        rank.meet();
        let bytes = region.into_inner();
        rank.barrier();
        if rank.number == 0 {
            let error = failure(rank.put(&remote, 0, "late").and_then(|()| rank.flush(peer)));
            assert!(matches!(error, ErrorKind::AccessDenied | ErrorKind::PeerLost));
        }
        rank.barrier();
        assert_eq!(bytes, [0; 64]);
    });
}

/// Its pages are replaced between the transfers, which a registration that was kept would miss.
#[test]
fn memory_that_is_mapped_anew_is_sent_anew() {
    job(2).on(verbs).run(|rank| {
        let (peer, len, mut got) = (rank.meet(), 1 << 20, vec![0u8; 1 << 20]);
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let mut start = std::ptr::null_mut();
        for seed in 0..4 {
            if rank.number == 1 {
                assert!(rank.recv(1, &mut got).is_ok() && got == pattern(len, seed));
                assert!(rank.recv(2, &mut got).is_ok() && got == pattern(len, seed));
                continue;
            }
            // SAFETY: only the test's own mapping is replaced, and no slice of it is alive.
            let private = unsafe {
                start = libc::mmap(
                    start,
                    len,
                    rights,
                    flags | if seed == 0 { 0 } else { libc::MAP_FIXED },
                    -1,
                    0,
                );
                std::slice::from_raw_parts_mut(start.cast::<u8>(), len)
            };
            let shared = rank.domain().alloc(len).unwrap();
            private.copy_from_slice(&pattern(len, seed));
            shared.write(0, private);
            rank.send(peer, 1, private).and_then(|()| rank.send(peer, 2, &shared)).unwrap();
        }
        assert!(rank.number == 0 || rank.counters().get(Counter::BytesDirect) == 8 << 20);
    });
}

#[test]
fn long_messages_use_both_devices_and_short_ones_the_first() {
    job(2).on(|link| link.name == "verbs-both").set("EAGER_LIMIT", "64k").alone().run(|rank| {
        let peer = rank.meet();
        // By RDMA, streamed in fragments, whole on the second path, and whole on the first.
        for (len, count, shares) in
            [(4 << 20, 2, 35..65), (200_000, 20, 25..75), (4000, 1000, 80..101), (100, 1000, 0..5)]
        {
            rank.barrier();
            let (before, mut bytes) = (["rxe0", "rxe1"].map(packets_sent), vec![0u8; len]);
            rank.barrier();
            for _ in 0..count {
                if rank.number == 0 {
                    rank.send(peer, 1, &bytes).unwrap()
                } else {
                    _ = rank.recv(1, &mut bytes).unwrap()
                }
            }
            rank.barrier();
            let [first, second] =
                [0, 1].map(|device| packets_sent(["rxe0", "rxe1"][device]) - before[device]);
            assert!(
                shares.contains(&(100 * second / (first + second))),
                "{len} bytes: {first} and {second} packets"
            );
        }
    });
}

#[test]
fn the_sequence_ring_restores_the_order_of_two_paths() {
    job(2).on(|link| link.name == "verbs-both").run(|rank| {
        let (peer, mut bytes) = (rank.meet(), vec![0u8; 8000]);
        let len = |number: u64| if number.is_multiple_of(3) { 8000 } else { 8 };
        let mut early = 0;
        while early == 0 {
            if rank.number == 0 {
                let send = |number| {
                    rank.post_send(peer, Label::tag(1).with_data(number), pattern(len(number), number))
                };
                (0..90)
                    .map(send)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|send| drop(rank.wait(send).unwrap()));
            }
            for number in (0..90).filter(|_| rank.number == 1).collect::<Vec<_>>() {
                let message = rank.recv(Match::tag(1).from(peer), &mut bytes).unwrap();
                assert!(message.data == Some(number) && bytes[..message.len] == pattern(len(number), number));
            }
            let count = rank.counters().get(Counter::Early);
            early = rank.gather(count)[1];
        }
    });
}

#[test]
fn each_peer_gets_the_best_link_that_both_sides_have() {
    job(1).on(|link| link.name == "verbs-both").run(|_| {
        let endpoint = |transports: &str| {
            let mut settings = Settings::default();
            settings.set("transports", transports).unwrap();
            doorbell::Domain::new(settings).unwrap().endpoint().unwrap()
        };
        let mut ours = endpoint("shm,verbs,tcp");
        for (transports, expected) in
            [("shm,verbs,tcp", &["shm"][..]), ("verbs,tcp", &["verbs", "verbs"]), ("tcp", &["tcp"])]
        {
            let mut theirs = endpoint(transports);
            let peer = ours.add_peer(&theirs.address()).unwrap();
            let other = std::thread::spawn(move || theirs.recv(1, &mut [0u8; 0]).map(|_| theirs));
            ours.send(peer, 1, "").unwrap();
            assert_eq!(ours.paths(peer).unwrap(), expected);
            let mut theirs = other.join().unwrap().unwrap();
            let closing = std::thread::spawn(move || theirs.close());
            ours.disconnect(peer).and(closing.join().unwrap()).unwrap();
        }
    });
}

#[test]
fn a_low_limit_on_locked_memory_is_named_with_its_remedy() {
    job(1).on(|link| link.name == "verbs-socket").run(|rank| {
        let limit = rustix::process::Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) };
        rustix::process::setrlimit(rustix::process::Resource::Memlock, limit).unwrap();
        // SAFETY: it only drops the privilege that overrides the limit.
        assert_eq!(unsafe { libc::seteuid(65534) }, 0);
        let error = rank.domain().endpoint().unwrap_err().to_string();
        assert!(error.contains("RLIMIT_MEMLOCK) is 64 KiB: raise it with `ulimit -l`"), "{error}");
    });
}
