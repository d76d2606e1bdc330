//! TCP sockets, and this host's network interfaces.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One address of a network interface that is up.
#[derive(Clone, Debug)]
pub struct Interface {
    /// The interface's name.
    pub name: String,
    /// The address.
    pub ip: IpAddr,
    /// It is a bridge, as those are that container and virtual-machine managers make.
    pub is_bridge: bool,
}

/// Every address of every interface that is up, in the kernel's order.
///
/// # Errors
/// If the kernel refuses.
pub fn interfaces() -> io::Result<Vec<Interface>> {
    let up = if_addrs::get_if_addrs()?.into_iter().filter(if_addrs::Interface::is_oper_up);
    let is_bridge = |name: &str| Path::new("/sys/class/net").join(name).join("bridge").exists();
    Ok(up.map(|up| Interface { ip: up.ip(), is_bridge: is_bridge(&up.name), name: up.name }).collect())
}

fn open(ip: IpAddr) -> rustix::io::Result<OwnedFd> {
    let family = if ip.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    net::socket_with(family, SocketType::STREAM, FLAGS, None)
}

/// A listening socket. Dropping it refuses connections even if a forked child has a copy.
#[derive(Debug)]
pub struct Listener(OwnedFd);

impl Listener {
    /// Listens at one address, or at every one of both families. Port zero stands for any.
    ///
    /// # Errors
    /// `AddrInUse` if the port is taken.
    pub fn bind(ip: Option<IpAddr>, port: u16) -> io::Result<Self> {
        let address = SocketAddr::new(ip.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port);
        let socket = match open(address.ip()) {
            Err(Errno::AFNOSUPPORT) if ip.is_none() => {
                return Self::bind(Some(Ipv4Addr::UNSPECIFIED.into()), port);
            }
            socket => socket?,
        };
        if ip.is_none() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        // A job that is started again gets its ports back at once.
        sockopt::set_socket_reuseaddr(&socket, port != 0)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// The port that it listens on.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn port(&self) -> io::Result<u16> {
        Ok(SocketAddr::try_from(net::getsockname(&self.0)?)?.port())
    }

    /// The next connection.
    ///
    /// # Errors
    /// `WouldBlock` if there is none.
    pub fn accept(&self) -> io::Result<Socket> {
        Socket::new(net::accept_with(&self.0, FLAGS)?)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A connection that sends each write at once. Dropping it hangs up even if a forked child has a copy.
#[derive(Debug)]
pub struct Socket(OwnedFd);

fn transferred(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

fn message(pieces: &mut [libc::iovec; 2]) -> libc::msghdr {
    // SAFETY: zeros are an empty message.
    libc::msghdr { msg_iov: pieces.as_mut_ptr(), msg_iovlen: 2, ..unsafe { std::mem::zeroed() } }
}

fn piece(bytes: *const [u8]) -> libc::iovec {
    libc::iovec { iov_base: bytes.cast_mut().cast(), iov_len: bytes.len() }
}

impl Socket {
    fn new(socket: OwnedFd) -> io::Result<Self> {
        sockopt::set_tcp_nodelay(&socket, true)?;
        Ok(Self(socket))
    }

    /// Starts to connect. Until that has ended, sending would block; then it works, or says why not.
    ///
    /// # Errors
    /// If there is no route, or the kernel refuses.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::new(open(address.ip())?)?;
        match net::connect(&socket.0, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error.into()),
        }
    }

    /// Has the kernel probe an idle connection at this interval, and end it after so many go unanswered.
    ///
    /// # Errors
    /// If a value is out of the kernel's range.
    pub fn keep_alive(&self, interval: Duration, probes: u32) -> io::Result<()> {
        sockopt::set_tcp_keepidle(&self.0, interval)?;
        sockopt::set_tcp_keepintvl(&self.0, interval)?;
        sockopt::set_tcp_keepcnt(&self.0, probes)?;
        Ok(sockopt::set_socket_keepalive(&self.0, true)?)
    }

    /// Sends what there is room for of two pieces, and returns how much that was. It never raises `SIGPIPE`.
    ///
    /// # Safety
    /// Both are readable.
    ///
    /// # Errors
    /// `WouldBlock` if there is no room.
    #[inline]
    pub unsafe fn send(&self, first: *const [u8], second: *const [u8]) -> io::Result<usize> {
        let (socket, flags) = (self.0.as_raw_fd(), libc::MSG_NOSIGNAL);
        // SAFETY: the caller's promise.
        transferred(unsafe {
            match second.len() {
                0 => libc::send(socket, first.cast(), first.len(), flags),
                _ => libc::sendmsg(socket, &message(&mut [piece(first), piece(second)]), flags),
            }
        })
    }

    /// Receives into two pieces, one after the other. Zero means that the peer has hung up.
    ///
    /// # Safety
    /// Both are writable.
    ///
    /// # Errors
    /// `WouldBlock` if nothing has come.
    #[inline]
    pub unsafe fn receive(&self, first: *mut [u8], second: *mut [u8]) -> io::Result<usize> {
        let socket = self.0.as_raw_fd();
        // SAFETY: the caller's promise.
        transferred(unsafe {
            match first.len() {
                0 => libc::recv(socket, second.cast(), second.len(), 0),
                _ => libc::recvmsg(socket, &mut message(&mut [piece(first), piece(second)]), 0),
            }
        })
    }

    /// Tells the peer that nothing more will be sent.
    pub fn finish_sending(&self) {
        _ = net::shutdown(&self.0, Shutdown::Write);
    }

    /// The bytes that have come and wait to be received.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn unread(&self) -> io::Result<u64> {
        Ok(rustix::io::ioctl_fionread(&self.0)?)
    }

    /// The bytes that the peer's kernel has not acknowledged.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn unacknowledged(&self) -> io::Result<usize> {
        let mut bytes: libc::c_int = 0;
        // SAFETY: this request writes one `int`.
        transferred(unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) } as isize)?;
        Ok(bytes as usize)
    }

    /// A count of the segments of any kind that have come, if the kernel keeps one.
    pub fn segments_received(&self) -> Option<u32> {
        // `struct tcp_info` up to `tcpi_segs_in`, which the `libc` crate leaves out for some targets.
        let mut info = [0u32; 36];
        let mut len = size_of_val(&info) as libc::socklen_t;
        let (socket, start) = (self.0.as_raw_fd(), info.as_mut_ptr().cast());
        // SAFETY: the kernel writes at most `len` bytes.
        let result = unsafe { libc::getsockopt(socket, libc::SOL_TCP, libc::TCP_INFO, start, &raw mut len) };
        (result == 0 && len as usize == size_of_val(&info)).then_some(info[35])
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.finish_sending();
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
