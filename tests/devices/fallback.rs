//! What is used, and what is said, when a device will not do.

use doorbell::{Endpoint, ErrorKind};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::pair::{MIB, Pair, connect, open, try_open};
use crate::stand_in::{TWO, count, growth, says, with_devices};

const APART: &str = "a lid=1 fabric=x; b lid=2 fabric=y";
const UNREACHED: &str = "a:1 does not reach a peer's RDMA port";
const LIMIT: &str = "locked memory (RLIMIT_MEMLOCK) is 64 KiB*ulimit -l";

fn refusal(a: &mut Endpoint, b: &mut Endpoint) -> ErrorKind {
    connect(a, b).unwrap_err().kind()
}

/// The stand-in has a limit of its own, but this one is what the library reports.
fn lower_the_limit() {
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), ..getrlimit(Resource::Memlock) }).unwrap();
}

/// Device `a` cannot be used, for a cause that is said once.
fn check_unusable(devices: &str, choices: &str, cause: &str) {
    with_devices(devices, &[cause], || {
        lower_the_limit();
        let error = try_open(&format!("{choices} transports=verbs")).unwrap_err();
        assert!(says(&error.to_string(), &format!("DOORBELL_TRANSPORTS=verbs*{cause}")), "{error}");
        assert_eq!(["live_contexts", "live_regions"].map(count), [0, 0]);
        Pair::over(&["tcp"], choices, "b").ping_pong(MIB);
        Pair::over(&["tcp"], "b", choices).ping_pong(8);
    });
}

#[test]
fn a_device_that_does_not_open_leaves_tcp() {
    check_unusable("a open=13; b", "a", "a is not used*Permission denied");
}

#[test]
fn an_iwarp_device_leaves_tcp() {
    check_unusable("a iwarp; b", "a", "a is not used*iWARP");
}

#[test]
fn a_port_that_is_down_leaves_tcp() {
    check_unusable("a down; b", "a", "a:1 is not used*link is down");
}

#[test]
fn a_device_whose_messages_are_shorter_than_a_packet_leaves_tcp() {
    check_unusable("a message=4096; b", "a", "a:1 is not used*4096 bytes");
}

#[test]
fn a_port_that_does_not_exist_is_told_those_that_do() {
    check_unusable(TWO, "a verbs_port=2", "DOORBELL_VERBS_PORT=2 name no RDMA port*a:1, b:1");
}

#[test]
fn a_gid_that_is_a_hole_is_named() {
    check_unusable("a gids=-,v2/192.0.2.9; b", "a verbs_gid=0", "a:1 is not used*DOORBELL_VERBS_GID=0");
}

#[test]
fn a_partition_that_the_port_lacks_is_named() {
    check_unusable(TWO, "a verbs_pkey=5", "a:1 is not used*DOORBELL_VERBS_PKEY=5");
}

#[test]
fn a_low_limit_on_locked_memory_is_named_with_its_remedy() {
    check_unusable("a locked=65536; b", "a", &format!("a:1 is not used*{LIMIT}"));
}

#[test]
fn what_cannot_be_registered_is_copied() {
    let notice = format!("so it is copied*{LIMIT}");
    // There is room for the port's own buffers, and for little else.
    with_devices("a locked=3500000; b", &[&notice], || {
        lower_the_limit();
        Pair::new("a", "b").check_everything();
    });
}

#[test]
fn a_region_that_cannot_be_registered_is_served_by_its_owner() {
    let notice = format!("so it is copied*{LIMIT}");
    with_devices("a; b locked=3500000", &[&notice], || {
        lower_the_limit();
        let mut pair = Pair::new("a", "b");
        assert!(!pair.region(MIB).1.is_direct());
        pair.check_everything();
    });
}

#[test]
fn fabrics_that_do_not_meet_leave_tcp_with_one_notice() {
    with_devices(APART, &[UNREACHED], || {
        let mut pair = Pair::over(&["tcp"], "a", "b");
        pair.check_everything();
        let mut third = open("b");
        let (to_third, _) = connect(&mut pair.a, &mut third).unwrap();
        assert_eq!(pair.a.paths(to_third).unwrap(), ["tcp"]);
    });
}

#[test]
fn fabrics_that_do_not_meet_are_unreachable_if_either_side_requires_verbs() {
    with_devices(APART, &[UNREACHED; 3], || {
        let only = "transports=verbs";
        for (a, b) in [(only, only), (only, ""), ("", only)] {
            assert_eq!(
                refusal(&mut open(&format!("a {a}")), &mut open(&format!("b {b}"))),
                ErrorKind::Unreachable
            );
        }
    });
}

#[test]
fn datagrams_that_do_not_arrive_leave_tcp() {
    with_devices(APART, &[UNREACHED], || {
        Pair::over(
            &["tcp"],
            "a verbs_connect=datagram verbs_connect_timeout=50ms",
            "b verbs_connect=datagram",
        )
        .ping_pong(8);
        assert!(count("dropped") > 0);
    });
}

#[test]
fn infiniband_and_ethernet_leave_tcp() {
    with_devices("a lid=1; b", &["share no kind of address"], || Pair::over(&["tcp"], "a", "b").ping_pong(8));
}

#[test]
fn either_of_two_rails_does_when_the_other_is_cut_off() {
    let devices = "a lid=1; b lid=2; c lid=3 fabric=x; d lid=4 fabric=y";
    with_devices(devices, &["c:1 does not reach"; 2], || {
        Pair::new("a,c", "b,d").check_everything();
        Pair::new("c,a", "d,b").check_everything();
        assert_eq!(["bytes:c", "bytes:d"].map(count), [0, 0]);
    });
}

#[test]
fn an_excluded_transport_is_never_used() {
    with_devices("a; b; broken open=13", &[], || {
        let mut pair = Pair::over(&["tcp"], "auto transports=tcp", "auto transports=tcp");
        assert_eq!(["live_contexts", "registrations"].map(count), [0, 0]);
        let posted = growth(["work_requests"], || {
            Pair::over(&["tcp"], "a transports=tcp", "b").ping_pong(MIB);
            Pair::over(&["tcp"], "a", "b transports=tcp").ping_pong(MIB);
        });
        assert_eq!(posted, [0]);
        assert_eq!(refusal(&mut pair.a, &mut open("b transports=verbs")), ErrorKind::Unreachable);
        assert_eq!(refusal(&mut open("a transports=verbs"), &mut pair.b), ErrorKind::Unreachable);
    });
}

#[test]
fn settings_for_a_device_raise_no_alarm_on_a_host_with_none() {
    with_devices("", &[], || {
        Pair::over(&["tcp"], "mlx5_0 verbs_gid=3", "auto").ping_pong(8);
        let error = try_open("auto transports=verbs").unwrap_err();
        assert!(error.to_string().contains("no RDMA device"), "{error}");
    });
}
