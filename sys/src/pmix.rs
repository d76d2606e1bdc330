//! The client side of PMIx, from `libpmix.so.2`. Its layouts and numbers are those of the PMIx standard's ABI.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::ptr::{null, null_mut};

use crate::library::Library;

const BOOL: u16 = 1;
const STRING: u16 = 3;
const UINT32: u16 = 14;
const GLOBAL: u8 = 3;
const RANK_WILDCARD: u32 = u32::MAX - 1;

#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Proc {
    namespace: [c_char; 256],
    rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
union Data {
    flag: bool,
    number: u32,
    string: *mut c_char,
    largest: [usize; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

macro_rules! table {
    ($($field:ident = $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[derive(Debug)]
        struct Table {
            $($field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Table {
            fn load() -> Result<Self, String> {
                let library = Library::open("libpmix.so.2")?;
                Ok(Self {$($field: {
                    let address = library.find(stringify!($name), "PMIx 2")?;
                    // SAFETY: the standard gives it this signature, and the library stays loaded.
                    unsafe { std::mem::transmute::<*const (), unsafe extern "C" fn($($argument),*) -> $result>(address) }
                },)*})
            }
        }
    };
}

table! {
    init = PMIx_Init(*mut Proc, *mut Info, usize) -> c_int;
    finalize = PMIx_Finalize(*const Info, usize) -> c_int;
    abort = PMIx_Abort(c_int, *const c_char, *mut Proc, usize) -> c_int;
    put = PMIx_Put(u8, *const c_char, *mut Value) -> c_int;
    commit = PMIx_Commit() -> c_int;
    fence = PMIx_Fence(*const Proc, usize, *const Info, usize) -> c_int;
    get = PMIx_Get(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
    error_string = PMIx_Error_string(c_int) -> *const c_char;
}

/// This process's session with its PMIx server. The library counts sessions, so an MPI can have its own.
///
/// Each method fails with the name of the call and PMIx's own words.
#[derive(Debug)]
pub struct Client {
    table: Table,
    me: Proc,
}

#[expect(clippy::missing_errors_doc, reason = "stated once, above")]
impl Client {
    /// Connects. The library starts a thread.
    pub fn connect() -> io::Result<Self> {
        let table = Table::load().map_err(io::Error::other)?;
        let mut client = Self { table, me: Proc { namespace: [0; 256], rank: 0 } };
        // SAFETY: it fills in the process, and is given no list.
        let status = unsafe { (client.table.init)(&raw mut client.me, null_mut(), 0) };
        client.check("PMIx_Init", status).map(|()| client)
    }

    fn check(&self, call: &str, status: c_int) -> io::Result<()> {
        // SAFETY: any status has a static string.
        let text = || unsafe { CStr::from_ptr((self.table.error_string)(status)) }.to_string_lossy();
        if status == 0 { Ok(()) } else { Err(io::Error::other(format!("{call} failed: {}", text()))) }
    }

    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.me.rank
    }

    /// The number of processes in the job.
    pub fn size(&self) -> io::Result<u32> {
        // SAFETY: the value is of that kind.
        self.value(RANK_WILDCARD, c"pmix.job.size", UINT32).map(|data| unsafe { data.number })
    }

    /// Publishes a string, and waits until every process has published its own.
    pub fn exchange(&self, key: &CStr, text: &CStr) -> io::Result<()> {
        const COLLECT: &[u8] = b"pmix.collect";
        let mut value = Value { kind: STRING, data: Data { string: text.as_ptr().cast_mut() } };
        let mut collect =
            Info { key: [0; 512], flags: 0, value: Value { kind: BOOL, data: Data { flag: true } } };
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        let everyone = Proc { rank: RANK_WILDCARD, ..self.me };
        // SAFETY: each call only reads what it is given, and copies what it keeps.
        unsafe {
            self.check("PMIx_Put", (self.table.put)(GLOBAL, key.as_ptr(), &raw mut value))?;
            self.check("PMIx_Commit", (self.table.commit)())?;
            self.check("PMIx_Fence", (self.table.fence)(&raw const everyone, 1, &raw const collect, 1))
        }
    }

    /// The string that a process has published.
    pub fn get(&self, rank: u32, key: &CStr) -> io::Result<String> {
        let data = self.value(rank, key, STRING)?;
        // SAFETY: the value is a string from `malloc`, and is ours.
        unsafe {
            let text = CStr::from_ptr(data.string).to_string_lossy().into_owned();
            libc::free(data.string.cast());
            Ok(text)
        }
    }

    fn value(&self, rank: u32, key: &CStr, kind: u16) -> io::Result<Data> {
        let (process, mut found) = (Proc { rank, ..self.me }, null_mut());
        // SAFETY: on success it returns a value from `malloc`, which is ours.
        let value = unsafe {
            self.check(
                "PMIx_Get",
                (self.table.get)(&raw const process, key.as_ptr(), null(), 0, &raw mut found),
            )?;
            let value = found.read();
            libc::free(found.cast::<c_void>());
            value
        };
        if value.kind == kind {
            Ok(value.data)
        } else {
            Err(io::Error::other(format!("{key:?} has the wrong type")))
        }
    }

    /// Asks the launcher to end the job.
    pub fn abort(&self, status: i32) -> io::Result<()> {
        // SAFETY: the message is a string, and no list means every process.
        self.check("PMIx_Abort", unsafe { (self.table.abort)(status, c"".as_ptr(), null_mut(), 0) })
    }

    /// Ends the session.
    pub fn finalize(self) -> io::Result<()> {
        // SAFETY: it is given no list.
        self.check("PMIx_Finalize", unsafe { (self.table.finalize)(null(), 0) })
    }
}
