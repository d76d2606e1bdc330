//! Every way in which a PE ends: `shmem_finalize`, `exit`, `shmem_global_exit`, and an error.

use std::backtrace::Backtrace;
use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::fmt::{self, Display};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use doorbell::Settings;
use doorbell::launch::Launcher;
use doorbell::raw::print_notice;
use doorbell::settings::Key;
use doorbell_sys::{process, program};

use crate::call::{Call, Level};
use crate::collectives::Collective;
use crate::fabric::Fabric;
use crate::world::{Phase, RANK_AND_SIZE, World};
use crate::{contexts, lock};

/// In a global exit: how long the caller's handlers get, and then the other PEs before the launcher kills them.
const HANDLER_PATIENCE: Duration = Duration::from_secs(5);
pub(crate) const EXIT_PATIENCE: Duration = Duration::from_secs(10);

const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

static LAUNCHER: Mutex<Option<Launcher>> = Mutex::new(None);

/// The seconds of `abort_delay`, and `abort_print_stack`.
static ABORT_CONTROLS: OnceLock<(u64, bool)> = OnceLock::new();

/// The status with which the process is exiting.
static STATUS: AtomicI32 = AtomicI32::new(0);

/// This PE has called `shmem_global_exit`, and its handlers still have time.
static RUNS_HANDLERS: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// In the thread that has called `shmem_global_exit`: the way to the others, and its status.
    static GLOBAL_EXIT: Cell<Option<(&'static Fabric, i32)>> = const { Cell::new(None) };
}

unsafe extern "C" {
    #[link_name = "stdout"]
    static STDOUT: *mut libc::FILE;
    fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// Takes charge of the session with the launcher.
pub(crate) fn adopt(launcher: Launcher) {
    extern "C" fn note_status(status: c_int, _: *mut c_void) {
        STATUS.store(status, Ordering::Relaxed);
    }
    *lock(&LAUNCHER) = Some(launcher);
    // SAFETY: the handler does nothing with its argument.
    unsafe { on_exit(note_status, null_mut()) };
}

pub(crate) fn with_launcher<T>(work: impl FnOnce(&mut Launcher) -> T) -> T {
    // Only a thread that is ending the process takes it away.
    let result = lock(&LAUNCHER).as_mut().map(work);
    result.unwrap_or_else(|| wait_for_the_end())
}

fn take_launcher() -> Option<Launcher> {
    LAUNCHER.try_lock().ok()?.take()
}

fn finish_session() {
    take_launcher().into_iter().for_each(Launcher::finish);
}

pub(crate) fn heed(settings: &Settings) {
    ABORT_CONTROLS.get_or_init(|| (settings.get(Key::AbortDelay), settings.get(Key::AbortPrintStack) != 0));
}

pub(crate) fn finalize(call: Call) {
    if Phase::now() == Phase::Finalized || is_exiting() {
        return;
    }
    // SAFETY: the standard lets no other call overlap this one, or follow it.
    drop(unsafe { Box::from_raw(wind_up(call)) });
    // An MPI may share the session, and may still need it.
    if !program::defines(c"MPI_Init") {
        finish_session();
    }
}

fn wind_up(call: Call) -> *mut World {
    let world = call.enter(Level::Resources, format_args!(""));
    contexts::destroy_all(call, world, |_| true);
    world.fabric.expect_departures();
    Collective::of_world(call, world).barrier();
    world.fabric.stop();
    World::leave(Phase::Finalized)
}

/// It runs after the program's `atexit` handlers and destructors, which may still make calls.
#[used]
#[unsafe(link_section = ".fini_array.00099")]
static DESTRUCTOR: extern "C" fn() = {
    extern "C" fn destruct() {
        match Phase::now() {
            Phase::Running if let Some((fabric, status)) = GLOBAL_EXIT.get() => {
                finish_global_exit(fabric, status)
            }
            // A PE that fails must not wait for the others. The launcher ends them.
            Phase::Running if STATUS.load(Ordering::Relaxed) != 0 => return,
            Phase::Running => {
                // SAFETY: the stream exists for as long as the process. This PE may be killed while it waits.
                unsafe { libc::fflush(STDOUT) };
                // Other threads may still be running, so the world is not freed.
                wind_up(Call::new(&"exit"));
            }
            Phase::Fresh | Phase::Forked => return,
            Phase::Finalized => {}
        }
        finish_session();
    }
    destruct
};

/// In a forked child: nothing of the parent's is to be used or ended.
pub(crate) fn disown() {
    if RANK_AND_SIZE.get().is_none() {
        return;
    }
    // SAFETY: the pointer is null or that of the world, which no other thread exists to free.
    let world = unsafe { World::leave(Phase::Forked).as_ref() };
    if let Some(Err(cause)) = world.map(|world| world.space.make_heap_private()) {
        die(format_args!("cannot give a forked child its own heap: {cause}"));
    }
}

/// The caller exits as usual. Its destructor then has every other PE flush its output and exit too.
pub(crate) fn global_exit(call: Call, status: i32) -> ! {
    static IS_EXITING: AtomicBool = AtomicBool::new(false);
    let world = call.enter(Level::Resources, format_args!("status {status}"));
    if IS_EXITING.swap(true, Ordering::Relaxed) {
        wait_for_the_end();
    }
    let fabric: &Fabric = &world.fabric;
    RUNS_HANDLERS.store(true, Ordering::Relaxed);
    GLOBAL_EXIT.set(Some((fabric, status)));
    // A handler may wait for PEs that know nothing yet, as `MPI_Finalize` does.
    _ = std::thread::Builder::new().spawn(move || {
        std::thread::sleep(HANDLER_PATIENCE);
        finish_global_exit(fabric, status)
    });
    // SAFETY: it is what the standard asks for, and only one thread gets here.
    unsafe { libc::exit(status) }
}

/// Whether this thread runs the handlers of a global exit, for which no other PE will come to a barrier.
pub(crate) fn is_exiting() -> bool {
    GLOBAL_EXIT.get().is_some()
}

/// Another PE's global exit must not cut this one's short.
pub(crate) fn wait_for_handlers() {
    while RUNS_HANDLERS.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn finish_global_exit(fabric: &Fabric, status: i32) -> ! {
    RUNS_HANDLERS.store(false, Ordering::Relaxed);
    if fabric.announce_exit(status) {
        std::thread::sleep(EXIT_PATIENCE);
    }
    flush_output();
    end_job(status)
}

/// For a process that will not call `exit`. A thread that is blocked in reading would hold it up for ever.
pub(crate) fn flush_output() {
    let (flushed, has_flushed) = std::sync::mpsc::channel();
    // SAFETY: null stands for every stream.
    _ = std::thread::Builder::new().spawn(move || flushed.send(unsafe { libc::fflush(null_mut()) }));
    _ = has_flushed.recv_timeout(FLUSH_PATIENCE);
}

/// Exits as part of a global exit, of which every PE knows.
pub(crate) fn exit_in_concert(status: i32) -> ! {
    finish_session();
    exit_now(status)
}

pub(crate) fn end_job(status: i32) -> ! {
    take_launcher().into_iter().for_each(|launcher| launcher.abort(status));
    exit_now(status)
}

/// Reports an error, and ends the job.
pub(crate) fn abort(message: fmt::Arguments<'_>) -> ! {
    static IS_ABORTING: AtomicBool = AtomicBool::new(false);
    if Phase::now() == Phase::Forked {
        die(message);
    } else if IS_ABORTING.swap(true, Ordering::Relaxed) {
        wait_for_the_end();
    }
    let who = RANK_AND_SIZE.get().map(|(me, _)| format!("PE {me} on {}: ", process::host_name()));
    print_notice(format_args!("{}{message}", who.unwrap_or_default()));
    let (delay, prints_stack) = ABORT_CONTROLS.get().copied().unwrap_or_default();
    if prints_stack {
        print_notice(format_args!("the stack:\n{}", Backtrace::force_capture().to_string().trim_end()));
    }
    if delay != 0 {
        let time = if delay == u64::MAX { "ever".into() } else { format!("{delay} s") };
        print_notice(format_args!(
            "waiting for {time} before the job is ended: try `gdb -p {}`",
            std::process::id()
        ));
        std::thread::sleep(Duration::from_secs(delay));
    }
    flush_output();
    end_job(1)
}

/// Reports an error, and ends this process alone.
pub(crate) fn die(message: impl Display) -> ! {
    print_notice(message);
    exit_now(1)
}

fn exit_now(status: i32) -> ! {
    // SAFETY: it runs no handler, so it does not matter what other threads are doing.
    unsafe { libc::_exit(status) }
}

fn wait_for_the_end() -> ! {
    loop {
        std::thread::sleep(Duration::MAX);
    }
}
