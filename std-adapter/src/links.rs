//! An endpoint's links together: which it has, their chores, and one descriptor to sleep on.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use doorbell_core::link::{Both, Loopback};
use doorbell_sys::{Mapping, Poller};

use crate::settings::{Key, Transport};
use crate::shm::Shm;
use crate::tcp::Tcp;
use crate::verbs::Verbs;
use crate::{Domain, Error, ErrorKind, notice};

/// In the order in which a peer is dialled.
pub(crate) type Links = Both<Shm, Both<Verbs, Both<Tcp, Loopback<'static>>>>;

/// Opens what the settings allow and the host has. A link that fails is done without, with a notice, for as
/// long as another is left.
pub(crate) fn open(id: u64, domain: &Domain, loopback: Loopback<'static>) -> Result<Links, Error> {
    let settings = domain.settings();
    let shm = Shm::new(id, domain).map_err(|cause| Error::system("open the shared-memory link", &cause))?;
    let networks = Verbs::new(id, domain).and_then(|verbs| Ok((verbs, Tcp::new(id, settings)?)));
    let (mut verbs, mut tcp) = networks.map_err(|cause| Error::system("open the network links", &cause))?;

    let mut problems = Vec::new();
    if settings.allows(Transport::Verbs) {
        problems = verbs.open(domain).unwrap_or_else(|error| vec![error.to_string()]);
    }
    let mut has_network = settings.allows(Transport::Tcp) || verbs.has_ports();
    match has_network.then(|| tcp.listen(settings, verbs.has_ports())) {
        Some(Err(error)) if error.kind() == ErrorKind::InvalidSetting => return Err(error),
        Some(Err(error)) => {
            problems.push(error.to_string());
            has_network = false;
        }
        _ => {}
    }
    if !has_network && !settings.allows(Transport::Shm) {
        let (kind, why) = if problems.is_empty() {
            (ErrorKind::InvalidSetting, "this host has no RDMA device".into())
        } else {
            (ErrorKind::System, problems.join("; "))
        };
        return Err(Error::explained(
            kind,
            format!("{} leaves no link: {why}", settings.quote(Key::Transports)),
        ));
    }
    if !problems.is_empty() {
        static NOTICES: std::sync::Once = std::sync::Once::new();
        NOTICES.call_once(|| problems.iter().for_each(notice::print));
    }
    Ok(Both::new(shm, Both::new(verbs, Both::new(tcp, loopback))))
}

/// What only the links' own kinds know.
pub(crate) struct Each<'a> {
    shm: &'a mut Shm,
    verbs: &'a mut Verbs,
    tcp: &'a mut Tcp,
}

impl<'a> Each<'a> {
    pub(crate) fn of(links: &'a mut Links) -> Self {
        Self { shm: &mut links.first, verbs: &mut links.second.first, tcp: &mut links.second.second.first }
    }

    /// A descriptor that is readable while any link's is.
    pub(crate) fn poller(&self) -> std::io::Result<Poller> {
        let (poller, descriptors): (_, [BorrowedFd<'_>; 3]) =
            (Poller::new()?, [self.shm.as_fd(), self.verbs.as_fd(), self.tcp.as_fd()]);
        descriptors.into_iter().try_for_each(|descriptor| poller.add(descriptor, 0)).map(|()| poller)
    }

    pub(crate) fn mapping_at(self, start: *mut u8) -> Option<Arc<Mapping>> {
        self.shm.mapping_at(start)
    }

    pub(crate) fn do_chores(self, now: Duration) {
        self.shm.do_chores(now);
        self.verbs.do_chores(now);
        self.tcp.do_chores(now);
    }

    /// Asks to be woken. Returns when we must wake by ourselves: `now` if there is news already.
    pub(crate) fn prepare_to_sleep(self, now: Duration) -> Option<Duration> {
        [self.shm.prepare_to_sleep(now), self.verbs.prepare_to_sleep(now), self.tcp.prepare_to_sleep(now)]
            .into_iter()
            .flatten()
            .min()
    }

    /// Ends what closed paths still wait for.
    pub(crate) fn abort(self) {
        self.verbs.abort();
        self.tcp.abort();
    }
}

/// Whether frames of a closed path are still on their way, and would be lost with the endpoint.
pub(crate) fn linger(links: &Links) -> bool {
    links.second.first.is_lingering() || links.second.second.first.is_lingering()
}

/// Whether a device may still use a buffer.
pub(crate) fn have_transfers(links: &Links) -> bool {
    links.second.first.has_transfers()
}
