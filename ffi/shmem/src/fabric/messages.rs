//! The tagged messages of collectives.

use doorbell::raw::{Buffer, Started};
use doorbell::{ErrorKind, Label, Match, Until};

use super::{Fabric, fail};
use crate::call::Call;

impl Fabric {
    /// Sends to one PE and receives exactly so many bytes from another, at once. Either may be left out.
    ///
    /// # Safety
    /// The buffers are valid until it returns.
    pub(crate) unsafe fn exchange(
        &self,
        call: Call,
        (tag, until): (u64, Until),
        out: Option<(u32, Buffer)>,
        into: Option<(u32, Buffer, usize)>,
    ) {
        let mut state = self.engage();
        // SAFETY: the caller's promise, and both are finished below.
        let (sent, mut received) = unsafe {
            let sent = out.map(|(pe, bytes)| {
                (pe, state.start(pe, |engine, peer| engine.send(peer, Label::tag(tag).until(until), bytes)))
            });
            let mut receive =
                |pe, bytes| state.start(pe, |engine, peer| engine.receive(Match::tag(tag).from(peer), bytes));
            (sent, into.map(|(pe, bytes, len)| (pe, receive(pe, bytes), len)))
        };
        if let Some((_, Ok(started), _)) = &mut received
            && let Started::Pending(request) = *started
            && let Some(status) = self.take_soon(&mut state, request)
        {
            *started = Started::Done(status);
        }
        drop(state);
        if let Some((pe, started, len)) = received {
            let status = match started.unwrap_or_else(|cause| fail(call, pe, cause)) {
                Started::Done(status) => status,
                Started::Pending(request) => self.take(call, pe, request),
            };
            match status.outcome.result() {
                Ok(()) if status.length == len as u64 => {}
                Ok(()) | Err(ErrorKind::Truncated) => call.fail(format_args!(
                    "PE {pe} sent {} bytes where {len} were due: it is in another collective, or was given \
                     other arguments",
                    status.length
                )),
                Err(cause) => fail(call, pe, cause),
            }
        }
        if let Some((pe, started)) = sent {
            self.finish(call, pe, started);
        }
    }
}
