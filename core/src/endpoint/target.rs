//! Peers' puts, gets and atomics on this endpoint's regions. Each is checked against key, bounds and rights.

use zerocopy::IntoBytes;

use super::arrive::{Checked, Violation};
use super::parcel::{Keeping, Parcel};
use super::remote::{RegionInfo, access_for};
use super::service::{Blocked, Step, emit};
use super::{Endpoint, Engine, Slot};
use crate::blocks::INLINE;
use crate::copy::{copy, copy_whole};
use crate::link::{Exposure, Frame, Link, Shortcut, Window};
use crate::table::Id;
use crate::wire::{Control, Data, Envelope, Finished, Shape, decode_atomic};
use crate::{Access, Error, Outcome, Pinned};

impl<'m> Engine<'m> {
    fn pin(&self, key: u64) -> Result<Pinned<'m>, Error> {
        self.regions.pin(key).ok_or(Error::AccessDenied)
    }

    /// Carries out a remote access whose turn has come, or queues its answer.
    pub(super) fn serve_access(
        &mut self,
        slot: Slot,
        envelope: &Envelope,
        mut payload: Frame<'_>,
    ) -> Checked {
        let result = match envelope.shape.kind() {
            Shape::PUT => {
                self.write(slot, envelope, 0, payload);
                return Ok(());
            }
            Shape::ATOMIC => {
                let atomic =
                    decode_atomic(envelope.length, payload.take().ok_or(Violation)?).ok_or(Violation)?;
                if envelope.shape.has(Shape::SIGNAL) && self.pairs[slot].remote.refused_last_put {
                    return Ok(());
                }
                Some(self.pin(envelope.tag).and_then(|region| {
                    let word = region.locate(envelope.data, atomic.width.bytes(), access_for(&atomic))?;
                    // SAFETY: the word lies in a pinned region that allows the access.
                    unsafe { atomic.apply(word) }
                }))
            }
            _ => None,
        };
        if envelope.token == 0 {
            self.note_outcome(slot, result.unwrap_or(Ok(0)).map(drop));
            return Ok(());
        }
        let parcel =
            self.keep(slot, self.key(slot, envelope), envelope, [0; INLINE][..].into(), Keeping::Serving);
        let parcel = parcel.ok_or(Violation)?;
        match result {
            Some(result) => self.answer(parcel, result),
            None => self.queue_answer(slot, parcel),
        }
        Ok(())
    }

    /// As [`Self::serve_access`], for one that waited in a sequence ring.
    pub(super) fn serve_stored_access(&mut self, slot: Slot, parcel: Id<Parcel>) -> Checked {
        let (envelope, body) = (self.store.parcels[parcel].envelope(), self.store.parcels[parcel].body);
        let is_put = envelope.shape.kind() == Shape::PUT;
        if is_put {
            self.each_run(parcel, envelope.length as usize, |engine, within, run| {
                engine.write(slot, &envelope, within, run)
            });
        }
        self.discard(parcel);
        if is_put { Ok(()) } else { self.serve_access(slot, &envelope, body[..].into()) }
    }

    /// Writes the bytes that lie `within` a put's payload, if the whole of it is allowed.
    fn write(&mut self, slot: Slot, put: &Envelope, within: usize, bytes: Frame<'_>) {
        let result = self.pin(put.tag).and_then(|region| {
            let to = region.locate(put.data, put.length, Access::WRITE)?;
            // SAFETY: the bytes are part of a payload that fits the pinned region, which allows writing.
            unsafe { copy_whole(bytes.start(), to.add(within), bytes.len()) };
            Ok(())
        });
        self.pairs[slot].remote.refused_last_put = result.is_err();
        self.note_outcome(slot, result);
    }

    /// Nobody waits for a write, so a refusal travels with the next credit, for a flush to find.
    fn note_outcome(&mut self, slot: Slot, result: Result<(), Error>) {
        if let Err(error) = result {
            let remote = &mut self.pairs[slot].remote;
            (remote.refusals, remote.last_refusal) = (remote.refusals.wrapping_add(1), error.into());
        }
    }
}

impl<L: Link> Endpoint<'_, L> {
    /// Sends the next frame of the oldest answer.
    pub(super) fn send_answer(&mut self, slot: Slot) -> Step {
        let id = self.engine.pairs[slot].answers.first().ok_or(Blocked)?;
        let Parcel { status, token, data, length, .. } = self.engine.store.parcels[id];
        let (value, outcome) = match status {
            Keeping::Finishing => (data, Error::from_code(length as u8).map_or(Outcome::OK, Outcome::from)),
            _ => match self.send_region_data(slot, id) {
                Ok(step) => return step,
                Err(outcome) => (0, outcome),
            },
        };
        self.send_control(slot, &Finished { token: token.into(), value: value.into(), outcome })?;
        self.engine.drop_answer(slot, id);
        Ok(())
    }

    /// Sends a fragment for a get or an attach, or returns the outcome if there is nothing to send.
    fn send_region_data(&mut self, slot: Slot, id: Id<Parcel>) -> Result<Step, Outcome> {
        let (request, routes) = (self.engine.store.parcels[id].envelope(), &self.engine.pairs[slot].routes);
        let (region, path) = (self.engine.pin(request.tag)?, routes.paths[0]);
        let [sent, _]: [u64; 2] = zerocopy::transmute!(self.engine.store.parcels[id].body);
        let info;
        let (start, total) = if request.shape.kind() == Shape::ATTACH {
            let window = (routes.shortcut != Shortcut::None).then(|| {
                self.link.expose(
                    routes.shortcut_path,
                    region.base,
                    region.len,
                    Exposure::Region(region.access, region.key),
                )
            });
            let window = window.flatten().unwrap_or(Window::NONE);
            info = RegionInfo { length: (region.len as u64).into(), window, access: region.access.bits() };
            (info.as_bytes().as_ptr(), size_of_val(&info))
        } else {
            (region.locate(request.data, request.length, Access::READ)?.cast_const(), request.length as usize)
        };
        if total == 0 {
            return Err(Outcome::OK);
        }
        let header = Data { receive: request.token.into(), offset: sent.into() }.header();
        let len = (total - sent as usize).min(self.fragment_size(path));
        // SAFETY: the source is `info` or a pinned region that allows reading, and the link lends `len`
        // bytes.
        let step = emit(&mut self.link, path, header.bytes(), len, &mut |to| unsafe {
            copy(start.add(sent as usize), to, len)
        });
        if step.is_ok() {
            self.engine.pairs[slot].note_control_sent();
            self.engine.store.parcels[id].body = zerocopy::transmute!([sent + len as u64, 0]);
            if sent as usize + len == total {
                self.engine.drop_answer(slot, id);
            }
        }
        Ok(step)
    }
}

impl Engine<'_> {
    pub(super) fn drop_answer(&mut self, slot: Slot, id: Id<Parcel>) {
        self.pairs[slot].answers.remove(&mut self.store.parcels, id);
        self.discard(id);
    }
}
