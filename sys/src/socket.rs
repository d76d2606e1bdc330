//! Local packet sockets with abstract names, which leave no file and can carry descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, ReturnFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage, Shutdown,
};

use crate::PeerOf;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_FILES: usize = 2;

fn open() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// A listening socket. Dropping it refuses connections even if a forked child has a copy.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Listens under `name`, with the longest backlog that the system allows.
    ///
    /// # Errors
    /// If the name is taken, or the kernel refuses.
    pub fn bind(name: &str) -> io::Result<Self> {
        let socket = open()?;
        net::bind(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// The next connection.
    ///
    /// # Errors
    /// `WouldBlock` if there is none.
    pub fn accept(&self) -> io::Result<Socket> {
        Ok(Socket(net::accept_with(&self.0, FLAGS)?))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = net::shutdown(&self.0, Shutdown::Both);
        while self.accept().is_ok() {}
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// What one receive call returned.
#[derive(Debug)]
pub struct Packet {
    /// The bytes read. Zero means that the peer has hung up.
    pub len: usize,
    /// The descriptors that came with them.
    pub files: [Option<OwnedFd>; MAX_FILES],
    /// Some descriptors were dropped, as happens at the process's limit.
    pub lost_files: bool,
}

/// A connected socket. Dropping it hangs up even if a forked child has a copy.
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    /// Who is at the other end.
    pub fn peer(&self) -> PeerOf<'_> {
        PeerOf(self.0.as_fd())
    }

    /// Connects to a listener without waiting for it to accept.
    ///
    /// # Errors
    /// `ConnectionRefused` if there is none, and `WouldBlock` if its backlog is full.
    pub fn connect(name: &str) -> io::Result<Self> {
        let socket = open()?;
        net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        Ok(Self(socket))
    }

    /// Sends one packet with up to two descriptors. It never raises `SIGPIPE`.
    ///
    /// # Errors
    /// `WouldBlock` if the socket is full or the user has too many descriptors in flight.
    pub fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        match net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL) {
            Ok(_) => Ok(()),
            Err(Errno::TOOMANYREFS) => Err(io::ErrorKind::WouldBlock.into()),
            Err(error) => Err(error.into()),
        }
    }

    /// Receives one packet.
    ///
    /// # Errors
    /// `WouldBlock` if there is none.
    pub fn receive(&self, bytes: &mut [u8]) -> io::Result<Packet> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FILES))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            net::recvmsg(&self.0, &mut [IoSliceMut::new(bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        let mut files = [const { None }; MAX_FILES];
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                files.iter_mut().zip(received).for_each(|(slot, file)| *slot = Some(file));
            }
        }
        Ok(Packet { len: received.bytes, files, lost_files: received.flags.contains(ReturnFlags::CTRUNC) })
    }

    /// Tells the peer that nothing more will be sent.
    pub fn finish_sending(&self) {
        _ = net::shutdown(&self.0, Shutdown::Write);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
