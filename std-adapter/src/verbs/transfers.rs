//! RDMA reads and writes. A transfer is cut into chunks, which take turns on the connection's lanes and go
//! through send buffers if the local memory is not registered.

use std::collections::VecDeque;

use doorbell_core::link::{Custody, Sink, Transfer};
use doorbell_sys::verbs::abi::{self, Sge};

use super::Verbs;
use super::posting::{Debts, Work};
use super::rail::PACKET;
use super::registry::{Keys, Passing};
use crate::{Access, ErrorKind};

const JOBS: u16 = 256;

/// Packets wait behind a chunk, so it is far shorter than most devices allow.
const MAX_CHUNK: usize = 1 << 20;

/// Soft-RoCE counts each lost packet against the retries until a write is acknowledged, so a long one would use
/// them up on a lossy network.
const MAX_WRITE: usize = 64 << 10;

#[derive(Debug)]
struct Job {
    transfer: Transfer,
    /// The lane for the next chunk, and the one after.
    lanes: [u32; 2],
    registration: Option<(Passing, Keys)>,
    chunk: usize,
    /// The bytes that have been posted, until all have.
    issued: Option<usize>,
    /// Chunks that are not over.
    pending: u32,
    failure: Option<ErrorKind>,
}

#[derive(Debug, Default)]
pub(super) struct Transfers {
    jobs: Vec<Option<Job>>,
    vacant: Vec<u16>,
    /// Those that have more to post, oldest first.
    hungry: VecDeque<u16>,
}

// SAFETY: the pointers are to buffers that were lent to the endpoint, whichever thread that moves to.
unsafe impl Send for Transfers {}

impl Transfers {
    pub(super) fn new() -> Self {
        let jobs = (0..JOBS).map(|_| None).collect();
        Self { jobs, vacant: (0..JOBS).rev().collect(), hungry: VecDeque::with_capacity(JOBS.into()) }
    }

    #[inline(always)]
    pub(super) fn are_fed(&self) -> bool {
        self.hungry.is_empty()
    }

    pub(super) fn under_way(&self) -> usize {
        self.jobs.len() - self.vacant.len()
    }

    pub(super) fn end_chunk(&mut self, number: u16, failure: Option<ErrorKind>, sink: &mut impl Sink) {
        if let Some(job) = &mut self.jobs[usize::from(number)] {
            (job.pending, job.failure) = (job.pending - 1, job.failure.or(failure));
        }
        self.report_if_over(number, sink);
    }

    fn report_if_over(&mut self, number: u16, sink: &mut impl Sink) -> bool {
        let over = self.jobs[usize::from(number)].take_if(|job| job.pending == 0 && job.issued.is_none());
        let Some(Job { transfer, failure, .. }) = over else { return false };
        self.vacant.push(number);
        sink.transferred(transfer.id, failure.map_or(Ok(()), Err));
        true
    }
}

impl Verbs {
    pub(super) fn start_transfer(&mut self, path: u32, transfer: Transfer) -> Result<Custody, ErrorKind> {
        let (Transfer { local, len, access, .. }, stripe_from) = (transfer, self.tuning.stripe_from);
        let (lane, rail) = self.lane_and_rail(path).ok_or(ErrorKind::Unreachable)?;
        if !lane.takes_work() || !lane.has_room(rail) || self.transfers.vacant.is_empty() {
            return Err(ErrorKind::Busy);
        }
        let other = self.lanes.get(path).and_then(|lane| lane.sibling).filter(|_| len >= stripe_from);
        let (needs, rights) = if access == Access::READ {
            (Access::WRITE, abi::IBV_ACCESS_LOCAL_WRITE)
        } else {
            (Access::READ, 0)
        };
        let registration = (len > PACKET).then(|| self.keys_for(local, len, needs, rights)).flatten();
        let chunk =
            if registration.is_some() { self.chunk_size(len, access, other.is_some()) } else { PACKET };
        let is_copied = access == Access::WRITE && registration.is_none();

        let number = self.transfers.vacant.pop().ok_or(ErrorKind::Busy)?;
        let lanes = [path, other.unwrap_or(path)];
        self.transfers.jobs[usize::from(number)] =
            Some(Job { transfer, lanes, registration, chunk, issued: Some(0), pending: 0, failure: None });
        if self.feed(number)
            && self.transfers.jobs[usize::from(number)].as_ref().is_some_and(|job| job.failure.is_none())
        {
            return Ok(if is_copied { Custody::Owner } else { Custody::Device });
        }
        self.transfers.hungry.push_back(number);
        self.call_for_errands();
        Ok(Custody::Device)
    }

    /// Chunks of a registered transfer are alike, and each lane gets as many.
    fn chunk_size(&self, len: usize, access: Access, is_striped: bool) -> usize {
        let longest = self
            .rails
            .iter()
            .map(|rail| rail.port.attributes.max_msg_sz as usize)
            .fold(if access == Access::WRITE { MAX_WRITE } else { MAX_CHUNK }, usize::min);
        let chunks = len.div_ceil(longest).next_multiple_of(if is_striped { 2 } else { 1 });
        len.div_ceil(chunks).next_multiple_of(4096).min(longest)
    }

    /// Posts what there is room for. Returns whether a transfer has ended.
    pub(super) fn feed_transfers(&mut self, sink: &mut impl Sink) -> bool {
        let mut any = false;
        for _ in 0..self.transfers.hungry.len() {
            let Some(number) = self.transfers.hungry.pop_front() else { break };
            if self.feed(number) {
                any |= self.transfers.report_if_over(number, sink);
            } else {
                self.transfers.hungry.push_back(number);
            }
        }
        any
    }

    /// Returns whether the job has no more to post.
    fn feed(&mut self, number: u16) -> bool {
        let Some(lanes) = self.transfers.jobs[usize::from(number)].as_ref().map(|job| job.lanes) else {
            return true;
        };
        while let Some((path, work)) = self.next_chunk(number) {
            self.stage(path, &work);
            if work.opcode == abi::IBV_WR_RDMA_WRITE {
                self.defer(path, Debts::SETTLE);
            }
        }
        lanes.into_iter().for_each(|path| self.post_chain(path));
        self.transfers.jobs[usize::from(number)].as_ref().is_none_or(|job| job.issued.is_none())
    }

    fn next_chunk(&mut self, number: u16) -> Option<(u32, Work)> {
        let job = self.transfers.jobs[usize::from(number)].as_mut()?;
        let (Transfer { access, window, local, len: total, .. }, offset, path) =
            (job.transfer, job.issued?, job.lanes[0]);
        // A lane's number is not reused before a poll has seen it closed.
        let Some(lane) = self.lanes.get_mut(path).filter(|lane| lane.takes_work() && job.failure.is_none())
        else {
            (job.issued, job.failure) = (None, job.failure.or(Some(ErrorKind::PeerLost)));
            return None;
        };
        let rail = Some(&mut self.rails[lane.rail]).filter(|rail| lane.has_room(rail))?;
        let (start, len, is_write) =
            (local.wrapping_add(offset), job.chunk.min(total - offset), access == Access::WRITE);
        let mut work = Work::new(if is_write { abi::IBV_WR_RDMA_WRITE } else { abi::IBV_WR_RDMA_READ }, 0);
        work.local = Sge { addr: start.expose_provenance() as u64, length: len as u32, lkey: rail.lkey };
        if let Some((_, keys)) = &job.registration {
            work.local.lkey = keys[lane.rail].0;
        } else if is_write && len <= lane.inline as usize {
            work.flags = abi::IBV_SEND_INLINE;
        } else {
            let (buffer, _) = lane.take_buffer(rail, PACKET)?;
            (work.buffer, work.local.addr) = (Some(buffer), rail.buffer(buffer).addr() as u64);
            rail.destinations[usize::from(buffer)] = (start.addr(), len);
            if is_write {
                // SAFETY: the transfer's memory is readable, and a chunk fits the buffer, which is ours.
                unsafe { rail.buffer(buffer).copy_from_nonoverlapping(start, len) };
            }
        }
        work.remote = (
            window.start.get().wrapping_add(offset as u64),
            (window.name.get() >> (32 * lane.record.order)) as u32,
        );
        (work.job, job.pending, job.issued) =
            (Some(number), job.pending + 1, Some(offset + len).filter(|&issued| issued < total));
        job.lanes.reverse();
        Some((path, work))
    }
}
