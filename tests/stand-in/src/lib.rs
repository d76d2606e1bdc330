//! Stands in for libibverbs, so that tests can have devices that the machine lacks, and make them fail.
//!
//! Link to it as `libibverbs.so.1` and `librdmacm.so.1` from a folder in `LD_LIBRARY_PATH`. [`device`]
//! says how to describe devices. `control`, `region` and `queue_pair` make objects, and `traffic` uses them.
//! Tests look inside with [`stand_in_count`] and [`stand_in_last`], and interfere with [`stand_in_raise`].
//!
//! It is as strict as hardware, and aborts on misuse that hardware would not survive. It differs in that the
//! fabric spans one process, a request runs while it is posted, retries run out at once, reading an event
//! never blocks, and there is no connection manager.

mod control;
pub mod device;
mod queue_pair;
mod region;
mod traffic;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{CStr, c_char};
use std::os::fd::OwnedFd;
use std::sync::{LazyLock, Mutex, MutexGuard};

use doorbell_sys::verbs::abi::*;
use rustix::event::EventfdFlags;

use device::Device;
use region::Region;
use traffic::{Cq, Qp, Receives};

/// The address of an object that was handed out. Looking up one that is gone aborts.
type Key = usize;

fn key<T>(object: *const T) -> Key {
    object.expose_provenance()
}

/// A queue with a descriptor that is readable while it holds anything.
struct Events<T> {
    queue: VecDeque<T>,
    descriptor: OwnedFd,
}

impl<T> Events<T> {
    fn new() -> Result<Self, i32> {
        let descriptor = rustix::event::eventfd(0, EventfdFlags::SEMAPHORE | EventfdFlags::CLOEXEC);
        Ok(Self { queue: VecDeque::new(), descriptor: descriptor.map_err(|error| error.raw_os_error())? })
    }

    fn push(&mut self, event: T) {
        self.queue.push_back(event);
        rustix::io::write(&self.descriptor, &1u64.to_ne_bytes()).expect("an eventfd counts");
    }

    fn take(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T> {
        let place = self.queue.iter().position(wanted)?;
        rustix::io::read(&self.descriptor, &mut [0; 8]).expect("only the library reads its descriptors");
        self.queue.remove(place)
    }
}

struct Context {
    device: &'static Device,
    /// Each type, with the queue pair that it is about, if any.
    events: Events<(u32, Option<Key>)>,
}

#[derive(Default)]
struct Fabric {
    /// Every device that was ever described.
    devices: Vec<&'static Device>,
    contexts: BTreeMap<Key, Context>,
    /// The completion queues that have fired on each channel.
    channels: BTreeMap<Key, Events<Key>>,
    cqs: BTreeMap<Key, Cq>,
    srqs: BTreeMap<Key, Receives>,
    ways: BTreeMap<Key, AhAttr>,
    /// By local key.
    regions: BTreeMap<u32, Region>,
    /// By number, which is unique across devices.
    qps: BTreeMap<u32, Qp>,
    /// The queue pairs whose next request waits for a receive buffer.
    stalled: BTreeSet<u32>,
    /// The queue pairs of events that were read and not yet acknowledged.
    unacknowledged: Vec<Key>,
    serial: u32,
    counts: BTreeMap<&'static str, u64>,
    bytes: BTreeMap<&'static str, u64>,
    last_connected: Option<QpAttr>,
}

fn fabric() -> MutexGuard<'static, Fabric> {
    static FABRIC: LazyLock<Mutex<Fabric>> = LazyLock::new(Mutex::default);
    FABRIC.lock().expect("a panic aborts")
}

impl Fabric {
    fn count(&mut self, name: &'static str) {
        *self.counts.entry(name).or_default() += 1;
    }

    fn device(&self, context: *const RawContext) -> &'static Device {
        self.contexts[&key(context)].device
    }
}

/// # Safety
/// `name` must be a C string that lives for `'a`.
unsafe fn text<'a>(name: *const c_char) -> &'a str {
    // SAFETY: the caller's promise.
    unsafe { CStr::from_ptr(name) }.to_str().expect("names are UTF-8")
}

/// A count over the whole process. An unknown name aborts.
///
/// | Name | Counts |
/// |---|---|
/// | `doorbells` | calls of `ibv_post_send` |
/// | `work_requests` | requests that send queues accepted |
/// | `signalled`, `inline`, `rdma_reads`, `rdma_writes`, `datagrams` | those of each sort |
/// | `not_ready` | requests that had to wait for a receive buffer |
/// | `dropped` | datagrams that did not arrive |
/// | `failed` | requests that ended in an error other than a flush |
/// | `registrations` | regions ever made |
/// | `stale_regions` | regions, live or not, whose first page was unmapped while they were registered |
/// | `live_regions`, `live_queue_pairs`, `live_contexts` | what exists now |
/// | `bytes:DEVICE` | payload of the successful requests that were posted on that device |
///
/// # Safety
/// `name` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_count(name: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let (name, mut fabric) = (unsafe { text(name) }, fabric());
    if let Some(device) = name.strip_prefix("bytes:") {
        return fabric.bytes.get(device).copied().unwrap_or(0);
    }
    match name {
        "live_regions" => return fabric.regions.len() as u64,
        "live_queue_pairs" => return fabric.qps.len() as u64,
        "live_contexts" => return fabric.contexts.len() as u64,
        "stale_regions" => fabric.find_stale_regions(|_| true),
        "doorbells" | "work_requests" | "signalled" | "inline" | "rdma_reads" | "rdma_writes" => {}
        "datagrams" | "not_ready" | "dropped" | "failed" | "registrations" => {}
        _ => panic!("nothing counts {name}"),
    }
    fabric.counts.get(name).copied().unwrap_or(0)
}

/// An attribute, by its C name, of the reliable queue pair that last became ready to send. `path_mtu` is in
/// bytes. An unknown name aborts, as does asking before there is one.
///
/// # Safety
/// `name` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_last(name: *const c_char) -> u64 {
    let last = fabric().last_connected.expect("no queue pair has been connected");
    // SAFETY: the caller's promise.
    match unsafe { text(name) } {
        "path_mtu" => device::mtu_bytes(last.path_mtu) as u64,
        "sgid_index" => last.ah_attr.grh.sgid_index.into(),
        "traffic_class" => last.ah_attr.grh.traffic_class.into(),
        "hop_limit" => last.ah_attr.grh.hop_limit.into(),
        "is_global" => last.ah_attr.is_global.into(),
        "sl" => last.ah_attr.sl.into(),
        "port_num" => last.port_num.into(),
        "dlid" => last.ah_attr.dlid.into(),
        "max_inline_data" => last.cap.max_inline_data.into(),
        "pkey_index" => last.pkey_index.into(),
        "timeout" => last.timeout.into(),
        "retry_cnt" => last.retry_cnt.into(),
        "rnr_retry" => last.rnr_retry.into(),
        "min_rnr_timer" => last.min_rnr_timer.into(),
        name => panic!("no attribute is called {name}"),
    }
}

/// Raises an `IBV_EVENT_` on every context of a device, and does what it reports.
///
/// `PORT_ERR` takes the port down until `PORT_ACTIVE`. `DEVICE_FATAL` fails every queue pair of the device. A
/// type that is about a queue pair is raised for each reliable one, and fails it if it is an error.
///
/// # Safety
/// `device` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stand_in_raise(device: *const c_char, event_type: u32) {
    // SAFETY: the caller's promise.
    let (name, mut fabric) = (unsafe { text(device) }, fabric());
    assert!(fabric.devices.iter().any(|device| device.name == name), "no device is called {name}");
    if matches!(event_type, IBV_EVENT_PORT_ERR | IBV_EVENT_PORT_ACTIVE) {
        let devices = fabric.devices.iter().filter(|device| device.name == name);
        devices.for_each(|device| device.set_up(event_type == IBV_EVENT_PORT_ACTIVE));
    }
    let fails_qp = (IBV_EVENT_QP_FATAL..=IBV_EVENT_QP_ACCESS_ERR).contains(&event_type);
    let about_qp = fails_qp || event_type == IBV_EVENT_QP_LAST_WQE_REACHED;
    if !about_qp {
        let contexts = fabric.contexts.values_mut().filter(|context| context.device.name == name);
        contexts.for_each(|context| context.events.push((event_type, None)));
    }
    let qps = fabric.qps.iter().filter(|(_, qp)| qp.device.name == name && (qp.reliable || !about_qp));
    for number in qps.map(|(&number, _)| number).collect::<Vec<_>>() {
        if about_qp {
            fabric.raise(number, event_type);
        }
        if fails_qp || event_type == IBV_EVENT_DEVICE_FATAL {
            fabric.fail(number);
        }
    }
    fabric.resume();
}
