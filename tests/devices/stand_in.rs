//! Running a test with the stand-in for libibverbs, and looking inside that.

use std::ffi::{CStr, CString, c_char, c_void};
use std::process::Command;

const DEVICES: &str = "STAND_IN_DEVICES";
const IN_CHILD: &str = "DEVICES_TEST_CHILD";

/// Two InfiniBand devices on one fabric.
pub(crate) const TWO: &str = "a lid=1; b lid=2";

/// Runs the calling test again in a process that has these devices. It must print exactly these notices, in
/// each of which `*` stands for any text.
pub(crate) fn with_devices(devices: &str, notices: &[&str], test: impl FnOnce()) {
    if std::env::var_os(IN_CHILD).is_some() {
        // SAFETY: it touches no memory. The signal ends a test that hangs.
        unsafe { libc::alarm(60) };
        return test();
    }
    let (program, folder) = (std::env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let library = program.with_file_name("libdoorbell_stand_in.so");
    assert!(library.exists(), "cargo has not built {}", library.display());
    for name in ["libibverbs.so.1", "librdmacm.so.1"] {
        std::os::unix::fs::symlink(&library, folder.path().join(name)).unwrap();
    }
    let output = Command::new(program)
        .args([std::thread::current().name().unwrap(), "--exact", "--nocapture"])
        .envs([(IN_CHILD, "1"), (DEVICES, devices)])
        .env("LD_LIBRARY_PATH", folder.path())
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{}\n{stderr}", output.status);
    let are_expected = stderr.lines().count() == notices.len()
        && stderr
            .lines()
            .zip(notices)
            .all(|(line, pattern)| line.starts_with("doorbell[") && says(line, pattern));
    assert!(are_expected, "expected the notices {notices:#?}, but got:\n{stderr}");
}

/// Whether `text` has the parts of `pattern` between its stars, in order.
pub(crate) fn says(text: &str, pattern: &str) -> bool {
    pattern.split('*').try_fold(text, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: both are C strings, and loading the stand-in runs nothing.
    let address = unsafe {
        let library = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "the stand-in does not load");
        libc::dlsym(library, name.as_ptr())
    };
    assert!(!address.is_null(), "this libibverbs is not the stand-in");
    address
}

fn ask(function: &CStr, name: &str) -> u64 {
    type Query = unsafe extern "C" fn(*const c_char) -> u64;
    let name = CString::new(name).unwrap();
    // SAFETY: both of the stand-in's queries have this signature, and take a C string.
    unsafe { std::mem::transmute::<*mut c_void, Query>(symbol(function))(name.as_ptr()) }
}

/// A count over the whole process.
pub(crate) fn count(name: &str) -> u64 {
    ask(c"stand_in_count", name)
}

/// By how much some counts grow while `work` runs.
pub(crate) fn growth<const N: usize>(names: [&str; N], work: impl FnOnce()) -> [u64; N] {
    let before = names.map(count);
    work();
    std::array::from_fn(|index| count(names[index]) - before[index])
}

/// An attribute of the queue pair that was connected last, which is the dialler's.
pub(crate) fn last(name: &str) -> u64 {
    ask(c"stand_in_last", name)
}

/// Makes a device report an `IBV_EVENT_`.
pub(crate) fn raise(device: &CStr, event: u32) {
    type Raise = unsafe extern "C" fn(*const c_char, u32);
    // SAFETY: that is its signature, and it takes a C string.
    unsafe { std::mem::transmute::<*mut c_void, Raise>(symbol(c"stand_in_raise"))(device.as_ptr(), event) }
}
