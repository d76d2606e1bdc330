//! What the library leaves alone in its process and on its machine.

use doorbell::{Access, Endpoint, ErrorKind};

use crate::job::{is_emulated, job, limit_descriptors, open_descriptors};
use crate::{failure, pattern};

fn status_line(name: &str) -> String {
    std::fs::read_to_string("/proc/self/status")
        .unwrap()
        .lines()
        .find(|line| line.starts_with(name))
        .unwrap()
        .into()
}

#[test]
fn it_starts_no_thread_takes_no_signal_and_names_no_file() {
    job(2).run(|rank| {
        let process = || (["Threads", "SigCgt", "SigIgn"].map(status_line), open_descriptors());
        let before = process();
        let mut endpoint = Endpoint::new().unwrap();
        let (address, mut buffer) =
            (rank.exchange(endpoint.address())[1 - rank.number], endpoint.domain().alloc(1 << 20).unwrap());
        let (peer, region) =
            (endpoint.add_peer(&address).unwrap(), endpoint.domain().region(1 << 20, Access::READ).unwrap());
        let send = endpoint.post_send(peer, 1, endpoint.domain().alloc(1 << 20).unwrap());
        endpoint.recv(1, &mut buffer).unwrap();
        endpoint.wait(send).unwrap();
        assert_eq!(process().0, before.0);

        // Whatever has no name cannot be left behind, however the process ends.
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        let shared: Vec<_> = maps.lines().filter(|line| line.contains("-s ")).collect();
        let is_nameless =
            |line: &&str| ["/memfd:doorbell", "/dev/infiniband/"].iter().any(|kind| line.contains(kind));
        assert!(
            shared.len() >= if rank.link.is("shm") { 5 } else { 3 } && shared.iter().all(is_nameless),
            "{shared:#?}"
        );
        let sockets = std::fs::read_to_string("/proc/self/net/unix").unwrap();
        let name = format!("doorbell-{:016x}", endpoint.address().id());
        assert!(sockets.lines().filter(|line| line.ends_with(&name)).all(|line| line.contains(" @")));
        assert!(sockets.contains(&name) || !rank.link.is("shm"));

        rank.barrier();
        drop((endpoint, buffer, region));
        assert_eq!(process(), before);
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("doorbell-heap"));
    });
}

#[test]
fn a_forked_child_cannot_harm_its_parent_and_can_start_afresh() {
    job(2).partly_needs_real_cpu("the emulator ignores MADV_WIPEONFORK").run(|rank| {
        let (peer, expected) = (rank.meet(), pattern(1 << 20, 1));
        let (mut buffer, region) =
            (rank.domain().alloc(1 << 20).unwrap(), rank.domain().region(8, Access::READ_WRITE).unwrap());
        if rank.number == 1 {
            rank.barrier();
            rank.recv(1, &mut buffer).unwrap();
            return assert!(buffer.to_vec() == expected);
        }
        buffer.write(0, &expected[..]);
        region.write(0, &7u64);
        let send = rank.post_send(peer, 1, buffer);
        // SAFETY: the process has no other thread that could hold a lock.
        let child = unsafe { libc::fork() };
        if child == 0 {
            assert!(is_emulated() || failure(rank.send(peer, 1, "")) == ErrorKind::Forked);
            assert_eq!(failure(rank.domain().alloc(1)), ErrorKind::Forked);
            let mut own = Endpoint::new().unwrap();
            let me = own.add_peer(&own.address()).unwrap();
            own.send(me, 1, "").and_then(|()| own.recv(1, &mut [0u8; 0])).unwrap();
            if !is_emulated() {
                drop((rank.wait(send), region, std::mem::replace(&mut **rank, own)));
            }
            std::process::exit(0);
        }
        let mut status = 1;
        // SAFETY: it waits for the child that was just made.
        assert_eq!((unsafe { libc::waitpid(child, &raw mut status, 0) }, status), (child, 0));
        rank.barrier();
        rank.wait(send).unwrap();
        assert_eq!(region.load::<u64>(0), 7);
    });
}

#[test]
fn running_out_of_descriptors_names_the_limit_and_the_remedy() {
    job(2)
        .on(|link| !link.is("verbs") || link.name == "verbs-socket")
        .noticing("raise it with `ulimit -n`")
        .run(|rank| {
            let peer = rank.other();
            if rank.number == 0 {
                limit_descriptors(64);
                let mut hoard: Vec<_> =
                    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
                // One is too few, and reading the count takes it.
                hoard.pop();
                let before = open_descriptors();
                assert!(Endpoint::new().unwrap_err().to_string().contains("the limit is 64 descriptors"));
                // Another host's peer needs only one.
                let last = (!rank.link.is("shm")).then(|| std::fs::File::open("/dev/null").unwrap());
                assert_eq!(failure(rank.send(peer, 1, "")), ErrorKind::System);
                drop(last);
                assert_eq!(open_descriptors(), before);
            }
            rank.barrier();
        });
}

#[test]
fn a_misspelt_setting_draws_a_notice() {
    job(1).set("EAGERLIMIT", "1k").noticing("the nearest is DOORBELL_EAGER_LIMIT").run(|rank| rank.barrier());
}

#[test]
fn a_limit_on_file_sizes_is_an_error_and_no_signal() {
    job(1).run(|rank| {
        let limit = rustix::process::Rlimit { current: Some(1 << 20), maximum: Some(1 << 20) };
        rustix::process::setrlimit(rustix::process::Resource::Fsize, limit).unwrap();
        let error = rank.domain().alloc(2 << 20).unwrap_err();
        assert!(error.to_string().contains("ulimit -f"), "{error}");
    });
}
