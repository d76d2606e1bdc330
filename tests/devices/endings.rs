//! Devices that fail, and what is left after an end.

use doorbell::{Endpoint, ErrorKind, Match};
use doorbell_sys::verbs::abi::{
    IBV_EVENT_DEVICE_FATAL, IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR, IBV_EVENT_QP_FATAL,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::pair::{MIB, Pair, carry, check_message, connect, open, pattern, serving, settle, shared, until};
use crate::stand_in::{TWO, count, raise, with_devices};

const LIVE: [&str; 4] = ["live_queue_pairs", "live_regions", "live_contexts", "stale_regions"];

/// Takes an endpoint to where it would sleep, and checks that `event` wakes it.
fn check_wakes(endpoint: &mut Endpoint, event: impl FnOnce()) {
    let mut event = Some(event);
    until(|| {
        while endpoint.progress().unwrap() {}
        let (descriptor, timeout) = endpoint.prepare_to_sleep().unwrap();
        let is_readable =
            || poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        if timeout.is_some_and(|timeout| timeout.is_zero()) || is_readable() {
            return false;
        }
        event.take().unwrap()();
        assert!(is_readable(), "the sleeper is not woken");
        true
    });
}

/// A hub has one peer on each of its devices, of which the first fails.
fn check_failure(event: u32, notices: &[&str]) {
    let devices = "a gids=v2/192.0.2.1; b gids=v2/192.0.2.2; c gids=v2/198.51.100.1; d gids=v2/198.51.100.2";
    with_devices(devices, notices, || {
        let (mut hub, mut victim, mut bystander) = (open("a,c"), open("b"), open("d"));
        let (to_hub, to_victim) = connect(&mut victim, &mut hub).unwrap();
        let (_, to_bystander) = connect(&mut bystander, &mut hub).unwrap();
        let receive = hub.post_recv(Match::tag(2).from(to_victim), vec![0u8; 8]);
        let send = hub.post_send(to_victim, 2, pattern(MIB));
        let watch = victim.watch(to_hub);
        check_wakes(&mut hub, || raise(c"a", event));
        assert_eq!(hub.wait(receive).unwrap_err().error.kind(), ErrorKind::PeerLost);
        assert_eq!(hub.wait(send).unwrap_err().error.kind(), ErrorKind::PeerLost);
        // Its own device is well, so it finds out when it sends.
        _ = victim.send(to_hub, 2, "anyone?");
        assert_eq!(serving(&mut hub, || victim.wait(watch)).unwrap_err().error.kind(), ErrorKind::PeerLost);
        assert_eq!(hub.paths(to_bystander).unwrap(), ["verbs"]);
        check_message((&mut hub, to_bystander), &mut bystander, MIB);
        drop((hub, victim, bystander));
        assert_eq!(LIVE.map(count), [0; 4]);
    });
}

#[test]
fn a_fatal_device_event_fails_only_the_connections_through_it() {
    check_failure(IBV_EVENT_DEVICE_FATAL, &["a:1 reports"]);
}

#[test]
fn a_fatal_queue_pair_event_fails_only_its_connection() {
    check_failure(IBV_EVENT_QP_FATAL, &[]);
}

#[test]
fn a_message_wakes_a_sleeper() {
    with_devices(TWO, &[], || {
        let mut pair = Pair::new("a", "b");
        pair.ping_pong(8);
        check_wakes(&mut pair.b, || pair.a.send(pair.to_b, 1, "wake").unwrap());
        assert_eq!(pair.b.recv(1, &mut [0u8; 8]).unwrap().len, 4);
    });
}

#[test]
fn an_idle_connection_outlasts_a_port_that_comes_back() {
    with_devices(TWO, &["a:1 reports"], || {
        let mut pair = Pair::new("a", "b");
        pair.ping_pong(8);
        settle(&mut pair.a, &mut pair.b);
        for event in [IBV_EVENT_PORT_ERR, IBV_EVENT_PORT_ACTIVE] {
            check_wakes(&mut pair.a, || raise(c"a", event));
            pair.a.progress().unwrap();
        }
        pair.ping_pong(MIB);
        let mut third = open("b");
        let (to_third, _) = connect(&mut pair.a, &mut third).unwrap();
        assert_eq!(pair.a.paths(to_third).unwrap(), ["verbs"]);
    });
}

#[test]
fn endpoints_leave_nothing_behind_even_if_their_memory_outlives_them() {
    with_devices("a lid=1; b lid=2; c lid=3; d lid=4", &[], || {
        for way in ["socket", "datagram"] {
            let choices = |devices| format!("{devices} verbs_connect={way}");
            let mut pair = Pair::over(&["verbs"; 2], &choices("a,c"), &choices("b,d"));
            let (region, source) = (pair.region(MIB), shared(&pair.a, &pattern(MIB)));
            let buffers = carry((&mut pair.a, pair.to_b), &mut pair.b, source, vec![0u8; MIB]);
            serving(&mut pair.b, || pair.a.close()).unwrap();
            pair.b.close().unwrap();
            drop(pair);
            assert_eq!(LIVE.map(count), [0; 4]);
            drop((region, buffers));
        }
    });
}

#[test]
fn a_servers_queue_pairs_go_when_its_clients_have_left() {
    with_devices(TWO, &[], || {
        for way in ["socket", "datagram"] {
            let mut server = open(&format!("b verbs_connect={way} verbs_receives=64"));
            let before = LIVE.map(count);
            // Enough to use its receive buffers up, if each took a few with it.
            for _ in 0..30 {
                let mut client = open(&format!("a verbs_connect={way} verbs_receives=64"));
                let to_server = client.add_peer(&server.address()).unwrap();
                check_message((&mut client, to_server), &mut server, 20_000);
                assert_eq!(client.paths(to_server).unwrap(), ["verbs"]);
                serving(&mut server, || drop(client));
            }
            until(|| server.progress().is_ok() && LIVE.map(count) == before);
        }
        assert_eq!(count("not_ready"), 0);
    });
}
