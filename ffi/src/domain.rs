//! Settings, domains, shared buffers and regions.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::{Mutex, MutexGuard, PoisonError};

use doorbell::raw::Buffer;
use doorbell::{Access, ErrorKind, Owned, SharedBuffer, SharedBytes, Target};

use crate::error::remember;
use crate::guard::{Outcome, array, guard, required};

/// Peers may get from the region.
pub const DOORBELL_READ: u32 = 1;
/// Peers may put into the region. Atomics that change a word need both rights.
pub const DOORBELL_WRITE: u32 = 2;

/// A value for every setting.
pub struct Settings(doorbell::Settings);

/// Settings, regions and shared buffers, for any number of endpoints. Any thread may use it.
pub struct Domain {
    pub(crate) inner: doorbell::Domain,
    /// By address.
    buffers: Mutex<BTreeMap<usize, SharedBuffer>>,
}

impl Domain {
    fn buffers(&self) -> MutexGuard<'_, BTreeMap<usize, SharedBuffer>> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Memory that peers can reach by its key. Any thread may use it.
pub struct Region {
    key: u64,
    start: *mut u8,
    _registration: Box<dyn Send>,
}

/// Moves a new value to the heap, and its handle to `out`.
pub(crate) unsafe fn create<T>(out: *mut *mut T, make: impl FnOnce() -> Outcome<T>) -> c_int {
    guard(|| {
        let (out, value) = (required(out)?, make()?);
        // SAFETY: the output is not null, so it is valid.
        unsafe { out.write(Box::into_raw(Box::new(value))) };
        Ok(())
    })
}

/// Drops what [`create`] made, if anything.
pub(crate) unsafe fn destroy<T>(handle: *mut T) {
    // SAFETY: a handle that is not null came from `create`, and is given up.
    guard(|| required(handle).map(|handle| drop(unsafe { Box::from_raw(handle.as_ptr()) })));
}

pub(crate) unsafe fn text<'a>(string: *const c_char) -> Outcome<std::borrow::Cow<'a, str>> {
    // SAFETY: a string that is not null is terminated.
    Ok(unsafe { CStr::from_ptr(required(string)?.as_ptr()) }.to_string_lossy())
}

/// The defaults, changed by the `DOORBELL_*` variables.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_settings_new(settings: *mut *mut Settings) -> c_int {
    // SAFETY: the common terms.
    unsafe { create(settings, || doorbell::Settings::from_env().map(Settings).map_err(remember)) }
}

/// Sets one setting, such as `"eager_limit"` to `"16k"`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_settings_set(
    settings: *mut Settings,
    name: *const c_char,
    value: *const c_char,
) -> c_int {
    // SAFETY: the common terms.
    guard(|| unsafe {
        required(settings)?.as_mut().0.set(&text(name)?, &text(value)?).map(drop).map_err(remember)
    })
}

/// Frees settings. Domains that were made from them keep their own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_settings_free(settings: *mut Settings) {
    // SAFETY: the common terms.
    unsafe { destroy(settings) }
}

/// A domain with these settings, or with those of the environment if `settings` is null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_domain_new(settings: *const Settings, domain: *mut *mut Domain) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        create(domain, || {
            let inner = settings.as_ref().map_or_else(doorbell::Domain::from_env, |settings| {
                doorbell::Domain::new(settings.0.clone())
            });
            Ok(Domain { inner: inner.map_err(remember)?, buffers: Mutex::default() })
        })
    }
}

/// Frees a domain's handle and its buffers. Its endpoints and regions stay valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_domain_free(domain: *mut Domain) {
    // SAFETY: the common terms.
    unsafe { destroy(domain) }
}

/// A zeroed buffer that starts on a page and that local peers can map, so that a long message from any part
/// of it is copied once. A peer that has mapped one buffer can read and write all of the domain's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_buffer_new(
    domain: *const Domain,
    length: usize,
    buffer: *mut *mut c_void,
) -> c_int {
    // SAFETY: the common terms.
    guard(|| unsafe {
        let (domain, out) = (required(domain)?.as_ref(), required(buffer)?);
        let buffer = domain.inner.alloc(length).map_err(remember)?;
        out.write(buffer.as_ptr().cast());
        domain.buffers().insert(buffer.as_ptr().addr(), buffer);
        Ok(())
    })
}

/// Frees a buffer that no operation uses any more. Null is no buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_buffer_free(domain: *const Domain, buffer: *mut c_void) -> c_int {
    guard(|| {
        // SAFETY: the common terms.
        let freed = unsafe { required(domain)?.as_ref() }.buffers().remove(&buffer.addr());
        if freed.is_some() || buffer.is_null() { Ok(()) } else { Err(ErrorKind::InvalidArgument) }
    })
}

/// Memory that its C owner keeps valid for as long as it is registered.
struct Foreign(*mut [u8]);

// SAFETY: the owner's promise holds for every thread.
unsafe impl Send for Foreign {}
// SAFETY: the owner's promise does not depend on this value.
unsafe impl Owned for Foreign {}
// SAFETY: the owner's promise. A region that peers may not write is never written.
unsafe impl Target for Foreign {
    fn target(&mut self) -> Buffer {
        Buffer::contiguous(self.0.cast(), self.0.len())
    }
}

fn rights(access: u32) -> Outcome<Access> {
    u8::try_from(access).ok().and_then(Access::from_bits).ok_or(ErrorKind::InvalidArgument)
}

impl Region {
    fn of<B: Send + 'static>(region: doorbell::Region<B>) -> Self {
        Self { key: region.key(), start: SharedBytes::as_ptr(&region), _registration: Box::new(region) }
    }
}

/// A region of new zeroed memory that local peers map, so that their accesses need no call by its owner.
/// `key` points to the key to use, or is null for a random one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_region_new(
    domain: *const Domain,
    length: usize,
    access: u32,
    key: *const u64,
    region: *mut *mut Region,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        create(region, || {
            let (domain, access) = (&required(domain)?.as_ref().inner, rights(access)?);
            let region = key.as_ref().map_or_else(
                || domain.region(length, access),
                |&key| domain.region_with_key(key, length, access),
            );
            region.map(Region::of).map_err(remember)
        })
    }
}

/// A region of the caller's memory, which must stay valid until the region is freed. Peers' accesses are
/// carried out when the endpoint that they are connected to makes progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_region_register(
    domain: *const Domain,
    start: *mut c_void,
    length: usize,
    access: u32,
    key: *const u64,
    region: *mut *mut Region,
) -> c_int {
    // SAFETY: the common terms.
    unsafe {
        create(region, || {
            let (domain, memory) = (&required(domain)?.as_ref().inner, Foreign(array(start.cast(), length)?));
            domain
                .register(key.as_ref().copied(), memory, rights(access)?)
                .map(Region::of)
                .map_err(|failed| remember(failed.error))
        })
    }
}

/// The number by which peers name a region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_region_key(region: *const Region) -> u64 {
    // SAFETY: the common terms.
    unsafe { region.as_ref() }.map_or(0, |region| region.key)
}

/// A region's first byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_region_start(region: *const Region) -> *mut c_void {
    // SAFETY: the common terms.
    unsafe { region.as_ref() }.map_or(std::ptr::null_mut(), |region| region.start.cast())
}

/// Closes a region to peers, and frees its memory if `doorbell_region_new` made that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn doorbell_region_free(region: *mut Region) {
    // SAFETY: the common terms.
    unsafe { destroy(region) }
}
