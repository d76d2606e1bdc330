//! The command, as a user runs it.

use std::process::{Command, Output};

use serde_json::{Value, json};

fn doorbell(arguments: &str, settings: &[(&str, &str)]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_doorbell"))
        .args(arguments.split(' '))
        .envs(settings.iter().copied())
        .output()
        .unwrap()
}

fn stdout(output: Output) -> String {
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn results(arguments: &str) -> Vec<Value> {
    let mut report: Value = serde_json::from_str(&stdout(doorbell(arguments, &[]))).unwrap();
    assert_eq!(report["path"], "shm");
    serde_json::from_value(report["results"].take()).unwrap()
}

#[test]
fn perf_prints_every_test_beside_its_floor() {
    let table = stdout(doorbell("perf --time 1ms", &[]));
    for test in [
        "latency",
        "rate",
        "bandwidth",
        "match-posted",
        "match-unexpected",
        "put",
        "get",
        "atomic",
        "floor",
        "p99",
    ] {
        assert!(table.contains(test), "{table}");
    }
}

#[test]
fn perf_sweeps_sizes_with_either_kind_of_buffer() {
    for buffers in ["private", "shared"] {
        let rows = results(&format!(
            "perf latency rate put get --sizes 0..3,13,20K --buffers {buffers} --time 1ms --json"
        ));
        let sizes: Vec<_> = rows.iter().map(|row| row["size"].as_u64().unwrap()).collect();
        assert_eq!(sizes, [0, 1, 2, 3, 13, 20480].repeat(4));
        assert!(rows.iter().all(|row| row["buffers"] == buffers
            && row["value"].as_f64() > Some(0.0)
            && row["floor"].as_f64() > Some(0.0)));
        let percentiles =
            ["p50", "p90", "p99", "p999"].map(|name| rows[0]["percentiles"][name].as_f64().unwrap());
        assert!(percentiles[0] > 0.0 && percentiles.is_sorted());
    }
}

#[test]
fn perf_over_tcp_names_its_path_and_has_no_floor() {
    let settings = [("DOORBELL_TRANSPORTS", "tcp"), ("DOORBELL_TCP_INTERFACE", "lo")];
    let report: Value =
        serde_json::from_str(&stdout(doorbell("perf latency -s 8 -t 1ms --json", &settings))).unwrap();
    assert_eq!((&report["path"], &report["results"][0]["floor"]), (&json!("tcp"), &Value::Null));
}

#[test]
fn bad_input_is_told_what_is_accepted() {
    for (arguments, settings, complaint) in [
        ("perf --sizes 2T", &[][..], "a size from 0 to 1GiB"),
        ("perf --sizes 8..4", &[], "must run upwards"),
        ("perf --time 5", &[], "a time with a unit"),
        ("perf --cpus 0,99999", &[], "there is no CPU 99999"),
        ("perf", &[("DOORBELL_TRANSPORTS", "proxy")], "names no link that this release has"),
        ("info", &[("DOORBELL_MAX_PEERS", "many")], "must be a whole number from 1 to 1048575"),
    ] {
        let output = doorbell(arguments, settings);
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && output.stdout.is_empty() && message.matches(complaint).count() == 1,
            "{message}"
        );
    }
}

#[test]
fn info_shows_links_limits_and_settings() {
    let text = stdout(doorbell("info", &[("DOORBELL_EAGER_LIMIT", "16k"), ("DOORBELL_MAX_PEERS", "77")]));
    for expected in ["shm   usable", " 77\n", "DOORBELL_EAGER_LIMIT=16KiB  (default 256KiB)"] {
        assert!(text.contains(expected), "{text}");
    }
}

/// What `info` prints, as text and as JSON.
fn info(settings: &[(&str, &str)]) -> (String, Value) {
    let json = stdout(doorbell("info --json", settings));
    (stdout(doorbell("info", settings)), serde_json::from_str(&json).unwrap())
}

/// The same, with a file from beside this program as libibverbs.
fn info_with_library(file: &str, settings: &[(&str, &str)]) -> (String, Value) {
    let (folder, library) =
        (tempfile::tempdir().unwrap(), std::env::current_exe().unwrap().with_file_name(file));
    std::os::unix::fs::symlink(library, folder.path().join("libibverbs.so.1")).unwrap();
    let common = [("LD_LIBRARY_PATH", folder.path().to_str().unwrap()), ("DOORBELL_TCP_INTERFACE", "lo")];
    info(&[&common, settings].concat())
}

const STAND_IN: &str = "libdoorbell_stand_in.so";

#[test]
fn info_shows_the_addresses_offered_and_the_links_left_out() {
    let (text, json) = info(&[("DOORBELL_TRANSPORTS", "tcp"), ("DOORBELL_TCP_INTERFACE", "127.0.0.1")]);
    let links = "Links
  shm   unusable: DOORBELL_TRANSPORTS=tcp leaves it out
  verbs unusable: DOORBELL_TRANSPORTS=tcp leaves it out
  tcp   usable: peers are offered these addresses, best first
        lo 127.0.0.1
  self  usable";
    assert!(text.contains(links), "{text}");
    assert_eq!(json["links"][2]["addresses"], json!([{"interface": "lo", "address": "127.0.0.1"}]));
    let (text, _) = info(&[("DOORBELL_TRANSPORTS", "shm,tcp"), ("DOORBELL_TCP_INTERFACE", "Absent0")]);
    for expected in ["shm   usable", "tcp   unusable: DOORBELL_TCP_INTERFACE=Absent0 names no interface"] {
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn info_shows_names_as_they_were_typed() {
    let (text, json) =
        info(&[("DOORBELL_TRANSPORTS", "shm"), ("DOORBELL_VERBS_DEVICE", "Mlx5_0:1 007,\x1b[m")]);
    assert!(text.contains(r"DOORBELL_VERBS_DEVICE=Mlx5_0:1,007,\u{1b}[m  (default auto)"), "{text}");
    let mut settings = json["settings"].as_array().unwrap().iter();
    let device = settings.find(|setting| setting["variable"] == "DOORBELL_VERBS_DEVICE").unwrap();
    assert_eq!(device["value"], "Mlx5_0:1,007,\x1b[m");
}

#[test]
fn info_shows_every_port_and_why_it_is_not_used() {
    let devices = "ib0 lid=3 gids=ib/fe80::9; roce0 mtu=1024 gids=v1/192.0.2.1,-,v2/192.0.2.1; \
                   dark down gids=v2/fd00::1; locked open=13";
    let (text, json) =
        info_with_library(STAND_IN, &[("STAND_IN_DEVICES", devices), ("DOORBELL_VERBS_PATHS", "1")]);
    let verbs = "  verbs usable: through ib0:1
        ib0:1 (InfiniBand, MTU 4096, LID 3) is used
          GID 0   InfiniBand  fe80::9  (preferred)
        roce0:1 (Ethernet, MTU 1024) is not used: it is beyond DOORBELL_VERBS_PATHS=1
          GID 0   RoCE v1     192.0.2.1
          GID 2   RoCE v2     192.0.2.1  (preferred)
        dark:1 (Ethernet, MTU 4096) is not used: its link is down
          GID 0   RoCE v2     fd00::1  (preferred)
        locked is not used: cannot open it: Permission denied";
    assert!(text.contains(verbs), "{text}");
    let ports = json["links"][1]["ports"].as_array().unwrap();
    let verdicts: Vec<_> = ports.iter().map(|port| &port["verdict"]).collect();
    assert_eq!(verdicts, ["used", "spare", "inactive", "unusable"]);
    let first = json!({
        "device": "ib0", "port": 1, "link_layer": "InfiniBand", "mtu": 4096, "lid": 3,
        "verdict": "used", "reason": null,
        "gids": [{"index": 0, "kind": "InfiniBand", "address": "fe80::9", "preferred": true}],
    });
    assert_eq!(ports[0], first);
}

#[test]
fn info_says_why_there_are_no_verbs() {
    for (library, settings, why) in [
        // A folder cannot be loaded, and keeps the search from going on to the system's library.
        (".", &[][..], "cannot load libibverbs.so.1"),
        (STAND_IN, &[], "this host has no RDMA device"),
        (STAND_IN, &[("STAND_IN_DEVICES", "dark down")], "no port can be used"),
    ] {
        let verbs = info_with_library(library, settings).1["links"][1].take();
        assert!(verbs["usable"] == false && verbs["detail"].as_str().unwrap().contains(why), "{verbs}");
    }
}

#[test]
fn the_manual_lists_every_setting_as_it_is() {
    let info: Value = serde_json::from_str(&stdout(doorbell("info --json", &[]))).unwrap();
    let row = |setting: &Value| {
        let [variable, default, accepts, help] =
            ["variable", "default", "accepts", "help"].map(|field| setting[field].as_str().unwrap());
        format!("| `{variable}` | `{default}` | {accepts} | {help} |\n")
    };
    let table: String = info["settings"].as_array().unwrap().iter().map(row).collect();
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md")).unwrap();
    assert!(manual.contains(&format!("---|\n{table}\n")), "docs/settings.md should have:\n{table}");
}
