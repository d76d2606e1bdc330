//! What the settings choose for the verbs link.

use std::time::Duration;

use doorbell_sys::verbs::abi;

use crate::Settings;
use crate::settings::Key;

/// How peers set their connections up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Way {
    Socket,
    Datagram,
    Manager,
}

#[derive(Clone, Debug)]
pub(super) struct Tuning {
    pub(super) way: Way,
    pub(super) gid: Option<u8>,
    /// An `IBV_MTU_` value.
    pub(super) mtu: u32,
    pub(super) service_level: u8,
    pub(super) traffic_class: u8,
    pub(super) ack_timer: u8,
    pub(super) ack_retries: u8,
    pub(super) rnr_timer: u8,
    pub(super) rnr_retries: u8,
    pub(super) inline: u32,
    pub(super) receives: u32,
    pub(super) stripe_from: usize,
    pub(super) direct_from: usize,
    pub(super) register_from: usize,
    pub(super) connect_timeout: Duration,
    pub(super) peer_timeout: Duration,
}

impl Tuning {
    pub(super) fn of(settings: &Settings) -> Self {
        let byte = |key| settings.get(key) as u8;
        Self {
            way: [Way::Socket, Way::Datagram, Way::Manager][settings.size(Key::VerbsConnect)],
            gid: settings.chosen(Key::VerbsGid).map(|index| index as u8),
            mtu: match byte(Key::VerbsMtu) {
                0 => abi::IBV_MTU_4096,
                choice => choice.into(),
            },
            service_level: byte(Key::VerbsServiceLevel),
            traffic_class: byte(Key::VerbsTrafficClass),
            ack_timer: byte(Key::VerbsAckTimer),
            ack_retries: byte(Key::VerbsAckRetries),
            rnr_timer: byte(Key::VerbsRnrTimer),
            rnr_retries: byte(Key::VerbsRnrRetries),
            inline: settings.get(Key::VerbsInline) as u32,
            receives: settings.get(Key::VerbsReceives) as u32,
            stripe_from: settings.size(Key::VerbsStripeFrom),
            direct_from: settings.size(Key::VerbsDirectFrom),
            register_from: settings.size(Key::VerbsRegisterFrom),
            connect_timeout: settings.time(Key::VerbsConnectTimeout),
            peer_timeout: settings.time(Key::PeerTimeout),
        }
    }
}
