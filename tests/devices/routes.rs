//! What a queue pair is told: its route, its MTU and the settings.

use crate::pair::Pair;
use crate::stand_in::{TWO, count, growth, last, with_devices};

#[test]
fn infiniband_carries_everything_by_local_routes() {
    with_devices(TWO, &[], || {
        for way in ["socket", "datagram"] {
            let choices = |device| format!("{device} transports=verbs verbs_connect={way}");
            let [datagrams, reads, writes] = growth(["datagrams", "rdma_reads", "rdma_writes"], || {
                Pair::new(&choices("a"), &choices("b")).check_everything();
            });
            assert_eq!(["is_global", "dlid"].map(last), [0, 2]);
            assert!(reads > 0 && writes > 0 && (datagrams > 0) == (way == "datagram"));
        }
        assert_eq!(count("dropped"), 0);
    });
}

#[test]
fn another_infiniband_subnet_gets_a_global_route() {
    with_devices("a lid=1 gids=ib/fec0:0:0:1::1; b lid=2 gids=ib/fec0:0:0:2::1", &[], || {
        Pair::new("a", "b").ping_pong(8);
        assert_eq!(last("is_global"), 1);
    });
}

#[test]
fn rails_are_paired_by_subnet_whatever_their_order() {
    let devices = "a lid=1 fabric=x gids=ib/fec0:0:0:1::1; b lid=1 fabric=y gids=ib/fec0:0:0:2::1;
        c lid=2 fabric=x gids=ib/fec0:0:0:1::2; d lid=2 fabric=y gids=ib/fec0:0:0:2::2";
    with_devices(devices, &[], || {
        Pair::over(&["verbs"; 2], "a,b", "d,c").check_everything();
        Pair::new("a,b", "d").check_everything();
    });
}

#[test]
fn roce_carries_everything_by_global_routes() {
    // With datagrams, a GID is also an address that TCP may try.
    with_devices("a gids=v1/127.0.0.2,v2/127.0.0.2; b gids=v2/127.0.0.3,v1/127.0.0.3", &[], || {
        for way in ["socket", "datagram"] {
            Pair::new(&format!("a verbs_connect={way}"), &format!("b verbs_connect={way}"))
                .check_everything();
            assert_eq!(["is_global", "sgid_index"].map(last), [1, 1]);
            assert_eq!(count("datagrams") > 0, way == "datagram");
        }
    });
}

#[test]
fn a_gid_is_chosen_by_type_and_reach_and_not_by_index() {
    let devices = "usual gids=v1/fe80::1,v2/fe80::1,v1/192.0.2.1,v2/192.0.2.1;
        holes gids=-,v2/192.0.2.2,-,v2/fe80::2,v1/192.0.2.2,v1/fe80::2;
        old gids=v1/fe80::3,v1/192.0.2.3;
        local gids=v2/fe80::4;
        nets gids=v2/198.51.100.5,v2/fd00::5,v2/192.0.2.5;
        six gids=v2/fe80::6,v2/fd00::6";
    with_devices(devices, &[], || {
        for (dialler, other, index) in [
            ("usual", "holes", 3),
            ("holes", "usual", 1),
            ("usual", "old", 2),
            ("holes", "old", 4),
            ("old", "holes", 1),
            ("local", "holes", 0),
            ("usual", "nets", 3),
            ("six", "nets", 1),
            ("usual verbs_gid=0", "holes", 0),
            ("holes verbs_gid=3", "usual", 3),
            ("usual", "holes verbs_gid=4", 2),
        ] {
            Pair::new(dialler, other).ping_pong(8);
            assert_eq!(last("sgid_index"), index, "{dialler} to {other}");
        }
    });
}

#[test]
fn the_smaller_mtu_is_taken() {
    with_devices("a; b; small mtu=1024", &[], || {
        for (dialler, other, mtu) in [
            ("a", "b", 4096),
            ("a", "small", 1024),
            ("small", "a", 1024),
            ("a verbs_mtu=512", "small", 512),
            ("a", "b verbs_mtu=256", 256),
            ("small verbs_mtu=2048", "a", 1024),
        ] {
            Pair::new(dialler, other).ping_pong(5000);
            assert_eq!(last("path_mtu"), mtu, "{dialler} to {other}");
        }
    });
}

#[test]
fn each_setting_reaches_the_queue_pair() {
    with_devices("idle lid=9; a lid=1 ports=2 pkeys=ffff,0,8001; b lid=2 pkeys=8001,ffff", &[], || {
        let settings = [
            ("verbs_port=2", "port_num", 2),
            ("verbs_pkey=0x1", "pkey_index", 2),
            ("verbs_service_level=5", "sl", 5),
            ("verbs_traffic_class=106", "traffic_class", 106),
            ("verbs_ack_timer=11", "timeout", 11),
            ("verbs_ack_retries=3", "retry_cnt", 3),
            ("verbs_rnr_timer=21", "min_rnr_timer", 21),
            ("verbs_rnr_retries=4", "rnr_retry", 4),
            ("verbs_inline=200", "max_inline_data", 200),
            ("verbs_mtu=2048", "path_mtu", 2048),
        ];
        let choices = settings.map(|(setting, ..)| setting).join(" ");
        Pair::new(&format!("a {choices}"), "b").ping_pong(8);
        for (setting, attribute, value) in settings {
            assert_eq!(last(attribute), value, "{setting}");
        }
        assert!(count("bytes:a") > 0 && count("bytes:idle") == 0);
        for (device, port) in [("a:1", 1), ("a:2", 2), ("a:2,a:1 verbs_paths=1", 2)] {
            Pair::new(device, "b verbs_pkey=0xffff").ping_pong(8);
            assert_eq!(last("port_num"), port);
        }
    });
}

/// Two limited members of a partition cannot talk.
#[test]
fn full_membership_of_a_partition_is_preferred() {
    with_devices("a lid=1 pkeys=7fff,8001,ffff; b lid=2 pkeys=7fff,ffff", &[], || {
        for choices in ["a", "a verbs_pkey=0x7fff"] {
            Pair::new(choices, "b").ping_pong(8);
            assert_eq!(last("pkey_index"), 2);
        }
    });
}

#[test]
fn a_device_may_allow_less_inline_or_none() {
    with_devices("less inline=40; none inline=0; b", &[], || {
        for (device, inline) in [("less", 1..=40), ("none", 0..=0), ("b verbs_inline=0", 0..=0)] {
            Pair::new(device, "b").check_everything();
            assert!(inline.contains(&last("max_inline_data")), "{device}");
        }
    });
}

#[test]
fn transfers_keep_within_the_longest_message_of_a_device() {
    with_devices("a; b; short message=65536; shorter message=10000", &[], || {
        Pair::new("short", "shorter").check_everything();
        Pair::over(&["verbs"; 2], "a,short", "b,shorter").check_everything();
    });
}
