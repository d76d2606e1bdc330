//! The command, as a user runs it.

use std::process::{Command, Output};

use serde_json::Value;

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
fn bad_input_is_told_what_is_accepted() {
    for (arguments, settings, complaint) in [
        ("perf --sizes 2T", &[][..], "a size from 0 to 1GiB"),
        ("perf --sizes 8..4", &[], "must run upwards"),
        ("perf --time 5", &[], "a time with a unit"),
        ("perf --cpus 0,99999", &[], "there is no CPU 99999"),
        ("perf", &[("DOORBELL_TRANSPORTS", "tcp")], "leaves out shm"),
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
    assert!(
        stdout(doorbell("info", &[("DOORBELL_TRANSPORTS", "tcp")]))
            .contains("shm   unusable: DOORBELL_TRANSPORTS=tcp")
    );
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
