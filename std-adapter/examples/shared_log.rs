//! Writers append lines to a reader's region: an atomic reserves the room, and a put with a signal fills it.

use std::sync::atomic::Ordering;

use doorbell::{Access, Address, Atomic, AtomicOp, Endpoint, Error, Signal};

const KEY: u64 = 1;
const WRITERS: u64 = 3;

// The layout of the region.
const USED: usize = 0;
const FINISHED: usize = 8;
const TEXT: usize = 16;

fn append(reader: &Address, line: &str) -> Result<(), Error> {
    let mut endpoint = Endpoint::new()?;
    let reader = endpoint.add_peer(reader)?;
    let log = endpoint.attach(reader, KEY)?;
    let place = endpoint.fetch(&log, USED as u64, Atomic::u64(AtomicOp::Add, line.len() as u64))?;
    let signal = Signal { region: &log, offset: FINISHED as u64, atomic: Atomic::u64(AtomicOp::Add, 1) };
    endpoint.put_signal(&log, TEXT as u64 + place, line, signal)
}

fn main() -> Result<(), Error> {
    let mut endpoint = Endpoint::new()?;
    let (log, address) =
        (endpoint.domain().region_with_key(KEY, 4096, Access::READ_WRITE)?, endpoint.address());
    let writers: Vec<_> = (0..WRITERS)
        .map(|writer| std::thread::spawn(move || append(&address, &format!("hello from writer {writer}\n"))))
        .collect();

    endpoint.wait_until(None, || log.atomic_u64(FINISHED).load(Ordering::Acquire) == WRITERS)?;
    let used = log.load::<u64>(USED) as usize;
    print!("{}", String::from_utf8_lossy(&log[TEXT..][..used].to_vec()));
    endpoint.close()?;
    writers.into_iter().try_for_each(|writer| writer.join().expect("a writer panicked"))
}
