//! What a seed chooses for the network, and the things that it may thereby bring about.
//!
//! A connection starts on a *datagram* path or a *socket*, and *lanes* are offered over that.

use std::time::Duration;

use doorbell_core::link::{Delivery, Shortcut, Usage};

/// No frame, transfer or trial takes longer.
pub(crate) const MAX_DELAY: Duration = Duration::from_micros(3000);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Weather {
    pub(crate) datagrams: Option<Datagrams>,
    pub(crate) socket: Socket,
    pub(crate) lanes: Lanes,
    pub(crate) max_frame: usize,
    /// Frames and transfers that a path has room for.
    pub(crate) depth: usize,
    /// How long a buffered path is busy after it has sent.
    pub(crate) busy_for: Duration,
    pub(crate) unread: Unread,
    /// A node dies with its host, so nothing answers for it.
    pub(crate) deaths_are_silent: bool,
}

/// Lossy first paths, which never show the other end's close.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Datagrams {
    pub(crate) loss: f32,
    /// An end that has heard nothing for this long goes down.
    pub(crate) silence: Duration,
    /// They take first calls to listeners too.
    pub(crate) reach_listeners: bool,
}

/// Ordered, buffered first paths.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Socket {
    pub(crate) usage: Usage,
    pub(crate) is_transient: bool,
    pub(crate) min_message: usize,
    pub(crate) lend_from: usize,
    /// The chance that it stops taking its batch for a while, before each frame or part.
    pub(crate) clogging: f32,
}

/// Offered paths.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lanes {
    pub(crate) count: usize,
    pub(crate) delivery: Delivery,
    pub(crate) shortcut: Shortcut,
    pub(crate) shortcut_from: usize,
    pub(crate) second_from: usize,
    pub(crate) are_buffered: bool,
    pub(crate) are_tried: bool,
    /// The chance that a trial fails, for any lane but `sure`.
    pub(crate) failure: f32,
    pub(crate) sure: Option<usize>,
    /// The longest write of which the device takes a copy.
    pub(crate) inline: usize,
    /// They leave it to a witness to show a process's death.
    pub(crate) trust_witness: bool,
}

/// What a link says of the frames that a close would lose.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unread {
    Unknown,
    /// Those that the peer has not taken.
    Counted,
    /// None that have left, as the path lingers.
    Lingers,
}

impl Weather {
    pub(crate) fn choose(rng: &mut fastrand::Rng) -> Self {
        let mut lanes = Lanes::choose(rng);
        let usage = match rng.u8(..5) {
            // A mapped path must be its connection's quickest.
            0 if lanes.shortcut != Shortcut::Mapped => Usage::Data,
            1 | 2 if lanes.count != 0 => Usage::Setup,
            _ => Usage::LastResort,
        };
        lanes.sure = (usage == Usage::Setup).then(|| rng.usize(..lanes.count));
        let socket = Socket {
            usage,
            is_transient: rng.bool(),
            min_message: if rng.bool() { 0 } else { rng.usize(1..200) },
            lend_from: if rng.u8(..4) == 0 { usize::MAX } else { rng.usize(17..3000) },
            clogging: rng.choice([0.0, 0.1, 0.5]).unwrap(),
        };
        let datagrams = (rng.u8(..5) < 3).then(|| Datagrams {
            loss: 0.3 + rng.f32() * 0.4,
            silence: MAX_DELAY * (1 << rng.u32(..9)),
            reach_listeners: false,
        });
        Self {
            datagrams,
            socket,
            lanes,
            max_frame: rng.usize(320..9000),
            depth: rng.usize(1..40),
            busy_for: Duration::from_micros(rng.choice([0, 5, 1000]).unwrap()),
            unread: rng.choice([Unread::Unknown, Unread::Counted, Unread::Lingers]).unwrap(),
            deaths_are_silent: rng.u8(..3) == 0,
        }
    }
}

impl Lanes {
    fn choose(rng: &mut fastrand::Rng) -> Self {
        let (count, delivery, shortcut) = match rng.u8(..11) {
            0 => (1, Delivery::Ordered, Shortcut::None),
            1 | 2 => (1, Delivery::Ordered, Shortcut::Mapped),
            3 => (2, Delivery::Ordered, Shortcut::None),
            4 => (2, Delivery::Ordered, Shortcut::Device),
            5 => (2, Delivery::Reliable, Shortcut::None),
            6 | 7 => (2, Delivery::Reliable, Shortcut::Device),
            8 => (1, Delivery::Ordered, Shortcut::Device),
            _ => (0, Delivery::Ordered, Shortcut::None),
        };
        let is_device = shortcut != Shortcut::Mapped;
        Self {
            count,
            delivery,
            shortcut,
            shortcut_from: rng.usize(32..5000),
            second_from: rng.usize(1..100),
            are_buffered: is_device && rng.bool(),
            are_tried: is_device && rng.u8(..3) != 0,
            failure: rng.choice([0.0, 0.0, 0.0, 0.4, 0.4, 1.0]).unwrap(),
            sure: None,
            inline: rng.choice([0, 200, 1000]).unwrap(),
            trust_witness: is_device && rng.bool(),
        }
    }
}

/// Something that the link has seen happen, so that a test can tell what its seeds have exercised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Seen {
    /// A socket was dialled after an earlier path went down.
    Redial,
    /// What a connection's socket became: a data path by right or for want of another, a witness, or closed.
    DataSocket,
    LastResort,
    Witness,
    Dismissal,
    TrialPassed,
    TrialFailed,
    /// A connection was made with only some of its lanes, or with none after they had been tried.
    SomeLanes,
    FallBack,
    RingLagged,
    /// A posted send stayed in its batch.
    SendHeld,
    /// A lent payload was read after the ring that followed its loan.
    LateRead,
    PartPlaced,
    PartCopied,
    /// A part that was not the last of its frame.
    PartSplit,
    InlineWrite,
    /// A flush was checked against its region while the device took copies of writes.
    InlineFlush,
    DatagramTimedOut,
    Disconnected,
    PeerLost,
    TimedOut,
    Unreachable,
    /// A path went down because this side had shut it.
    Shut,
    /// A path was closed after the link had said that nothing would be lost, with frames on their way.
    Lingered,
}
