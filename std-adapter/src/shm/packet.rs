//! What goes through a channel's socket.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use doorbell_sys::{MemoryFile, Socket};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// Names this file and the layout of the shared memory.
const MAGIC: [u8; 7] = [b'd', b'b', b's', b'h', b'm', 0, doorbell_core::WIRE_VERSION];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Wire {
    magic: [u8; 7],
    kind: u8,
    value: u64,
}

static_assertions::assert_eq_size!(Wire, [u8; 16]);

/// A packet, with `F` for each memory file that travels in it.
#[derive(Debug)]
pub(super) enum Packet<F> {
    /// From the dialler: the rings, its bell, and the number to ring that with.
    Hello { rings: F, bell: F, path: u32 },
    /// The listener's bell and number.
    Welcome { bell: F, path: u32 },
    /// Look at the rings.
    Wake,
    /// A segment that later frames will refer to.
    Segment { file: F, name: u64, writable: bool },
}

impl Packet<BorrowedFd<'_>> {
    pub(super) fn send(&self, socket: &Socket) -> io::Result<()> {
        let (kind, value, files): (_, _, &[_]) = match *self {
            Self::Hello { rings, bell, path } => (1, path.into(), &[rings, bell]),
            Self::Welcome { bell, path } => (2, path.into(), &[bell]),
            Self::Wake => (3, 0, &[]),
            Self::Segment { file, name, writable } => (4 + u8::from(writable), name, &[file]),
        };
        socket.send(Wire { magic: MAGIC, kind, value }.as_bytes(), files)
    }
}

impl Packet<MemoryFile> {
    /// The next packet.
    ///
    /// # Errors
    /// `WouldBlock` if there is none, `QuotaExceeded` if its files were lost for lack of descriptors,
    /// `InvalidData` for anything that is not a packet, and another kind once the peer has hung up.
    pub(super) fn receive(socket: &Socket) -> io::Result<Self> {
        let mut wire = Wire::new_zeroed();
        let packet = socket.receive(wire.as_mut_bytes())?;
        let [first, second] = packet.files;
        let adopt = |file: Option<OwnedFd>| {
            let missing =
                if packet.lost_files { io::ErrorKind::QuotaExceeded } else { io::ErrorKind::InvalidData };
            MemoryFile::adopt(file.ok_or(missing)?).map_err(|_| io::Error::from(io::ErrorKind::InvalidData))
        };
        let (path, name) = (wire.value as u32, wire.value);
        match wire.kind {
            _ if packet.len == 0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ if packet.len != size_of::<Wire>() || wire.magic != MAGIC => {
                Err(io::ErrorKind::InvalidData.into())
            }
            1 => Ok(Self::Hello { rings: adopt(first)?, bell: adopt(second)?, path }),
            2 => Ok(Self::Welcome { bell: adopt(first)?, path }),
            3 => Ok(Self::Wake),
            4 | 5 => Ok(Self::Segment { file: adopt(first)?, name, writable: wire.kind == 5 }),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
