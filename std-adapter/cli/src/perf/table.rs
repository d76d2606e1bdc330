//! The figures, as rows for people and for JSON.

use std::fmt::{self, Write};

use serde::Serialize;

use super::Report;
use super::plan::{Buffers, Task, Test};
use super::workloads::Timing;

#[derive(Serialize)]
pub(super) struct Row {
    test: Test,
    /// Bytes, or for a matching test the depth.
    size: usize,
    buffers: Buffers,
    value: f64,
    unit: &'static str,
    floor: Option<f64>,
    percentiles: Option<Percentiles>,
    #[serde(skip)]
    size_text: String,
}

#[derive(Serialize)]
struct Percentiles {
    p50: f32,
    p90: f32,
    p99: f32,
    p999: f32,
}

impl Row {
    pub(super) fn new(task: &Task, Timing { seconds, samples }: Timing, floor: Option<f64>) -> Self {
        let bytes = task.size as f64;
        let (unit, convert): (_, &dyn Fn(f64) -> f64) = match task.test {
            Test::Rate => ("Mmsg/s", &|seconds| 1e-6 / seconds),
            Test::Bandwidth => ("GB/s", &|seconds| bytes * 1e-9 / seconds),
            Test::Put | Test::Get if task.size >= 4096 => ("GB/s", &|seconds| bytes * 1e-9 / seconds),
            _ => ("ns", &|seconds| seconds * 1e9),
        };
        let at = |permille: usize| samples[samples.len() * permille / 1000];
        let percentiles = (!samples.is_empty()).then(|| Percentiles {
            p50: at(500),
            p90: at(900),
            p99: at(990),
            p999: at(999),
        });
        let Task { test, size, buffers, .. } = *task;
        Self {
            test,
            size,
            buffers,
            value: convert(seconds),
            unit,
            floor: floor.map(convert),
            percentiles,
            size_text: task.size_text(),
        }
    }
}

/// Three significant digits, or all of the whole part.
fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].into_iter().take_while(|&limit| value < limit).count();
    format!("{value:.decimals$}")
}

fn heading(Report { path, server, cpus, .. }: &Report) -> String {
    let Some(server) = server else {
        let [first, second] = cpus.map(Option::unwrap_or_default);
        return format!("Two processes over {path}, on CPUs {first} and {second}");
    };
    let [ours, theirs] = cpus.map(|cpu| cpu.map_or(String::new(), |cpu| format!(" on CPU {cpu}")));
    format!("This client{ours} and the server at {server}{theirs}, over {path}")
}

pub(super) fn render(report: &Report) -> Result<String, fmt::Error> {
    let mut text = format!("{}. Messages were checked.\n\n", heading(report));
    let column = |floor: &str| if report.has_floor { format!("{floor:>9}") } else { String::new() };
    writeln!(text, "{:17}{:>10}  {:8}{:>9}{}  unit", "test", "size", "buffers", "result", column("floor"))?;
    for row in &report.results {
        let (test, buffers) = (row.test.name(), format!("{:?}", row.buffers).to_lowercase());
        let (value, floor) = (figure(row.value), column(&row.floor.map_or("-".into(), figure)));
        write!(text, "{test:17}{:>10}  {buffers:8}{value:>9}{floor}  {}", row.size_text, row.unit)?;
        if let Some(Percentiles { p50, p90, p99, p999 }) = row.percentiles {
            write!(text, "   p50 {p50:.0}, p90 {p90:.0}, p99 {p99:.0}, p99.9 {p999:.0}")?;
        }
        text.push('\n');
    }
    if report.has_floor {
        text += "\nThe floor is what these CPUs do with no library: pass a cache line, fill a bare ring, or copy.\n";
    }
    Ok(text)
}
