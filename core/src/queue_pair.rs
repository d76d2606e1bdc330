//! The state of a queue pair, with InfiniBand's rules for a reliable connection.
//!
//! The state decides what happens to work: refused, held, carried out or flushed.

use zerocopy::FromZeros;

/// A queue pair's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromZeros)]
#[repr(u8)]
pub enum State {
    /// Unused.
    Reset = 0,
    /// Holds posted work, and takes no frame.
    Init,
    /// Takes frames, and still holds posted sends.
    ReadyToReceive,
    /// Fully working.
    ReadyToSend,
    /// Finishes the sends that it has, and takes no more.
    SendDrain,
    /// All work has been flushed with an error, and new work is refused.
    Error,
}

/// What moves a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A connection is wanted.
    Init,
    /// The peer's end is known.
    Receive,
    /// The peer is ready to receive.
    Send,
    /// The connection is ending.
    Drain,
    /// The connection has ended.
    Fail,
    /// The pair is to be used again.
    Reset,
}

/// An event that its state does not allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refused<S, E> {
    /// The state, which is unchanged.
    pub state: S,
    /// The event.
    pub event: E,
}

impl State {
    /// The state after `event`.
    ///
    /// # Errors
    /// If the event is not allowed here.
    pub const fn on(self, event: Event) -> Result<Self, Refused<Self, Event>> {
        Ok(match (self, event) {
            (_, Event::Reset) => Self::Reset,
            (Self::Reset | Self::Init, Event::Init) => Self::Init,
            (Self::Init, Event::Receive) => Self::ReadyToReceive,
            (Self::ReadyToReceive | Self::ReadyToSend | Self::SendDrain, Event::Send) => Self::ReadyToSend,
            (Self::ReadyToSend | Self::SendDrain, Event::Drain) => Self::SendDrain,
            (
                Self::Init | Self::ReadyToReceive | Self::ReadyToSend | Self::SendDrain | Self::Error,
                Event::Fail,
            ) => Self::Error,
            (state, event) => return Err(Refused { state, event }),
        })
    }

    /// Whether a send may be posted. Before [`Self::ReadyToSend`] it is held.
    pub const fn takes_sends(self) -> bool {
        matches!(self, Self::Init | Self::ReadyToReceive | Self::ReadyToSend)
    }

    /// Whether a receive that names this peer may be posted.
    pub const fn takes_receives(self) -> bool {
        !matches!(self, Self::Reset | Self::Error)
    }

    /// Whether data frames pass, in both directions.
    pub const fn carries_data(self) -> bool {
        matches!(self, Self::ReadyToSend | Self::SendDrain)
    }
}

#[cfg(test)]
mod tests {
    use super::{Event as E, State::*};

    #[test]
    fn every_state_and_event() {
        let (init, rtr, rts, sqd) = (Some(Init), Some(ReadyToReceive), Some(ReadyToSend), Some(SendDrain));
        let (error, reset) = (Some(Error), Some(Reset));
        let events = [E::Init, E::Receive, E::Send, E::Drain, E::Fail, E::Reset];
        let table = [
            (Reset, [init, None, None, None, None, reset]),
            (Init, [init, rtr, None, None, error, reset]),
            (ReadyToReceive, [None, None, rts, None, error, reset]),
            (ReadyToSend, [None, None, rts, sqd, error, reset]),
            (SendDrain, [None, None, rts, sqd, error, reset]),
            (Error, [None, None, None, None, error, reset]),
        ];
        for (state, row) in table {
            for (event, next) in events.into_iter().zip(row) {
                assert_eq!(state.on(event), next.ok_or(super::Refused { state, event }));
            }
        }
    }
}
