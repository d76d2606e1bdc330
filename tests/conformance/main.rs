//! What every link must do, between real processes. Each test runs on each of the [`links`] that are
//! selected.

mod allocation;
mod connections;
mod endings;
mod flow;
mod host;
mod job;
mod links;
mod messages;
mod remote;
mod scale;
mod tcp;
mod verbs;
mod waiting;

/// Bytes that differ with `seed`, and have no short period that would hide a misplaced fragment.
fn pattern(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// The kind of error that a call must end with.
fn failure<T, E: Into<doorbell::Error>>(result: Result<T, E>) -> doorbell::ErrorKind {
    result.err().expect("it must fail").into().kind()
}
