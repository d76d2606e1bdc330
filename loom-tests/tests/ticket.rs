//! Each chunk of a shared copy is taken once. A ticket relies on no ordering, so there is none to weaken.

#![cfg(loom)]

use std::sync::Arc;

use doorbell_core::ticket::Ticket;
use doorbell_loom_tests::check;

/// The sender takes what it can, while the receiver does its own part. Returns what each took.
fn share<T>(receiver: impl FnOnce(&Ticket) -> T) -> (T, Vec<u16>) {
    let ticket = Arc::new(Ticket::default());
    ticket.issue(4);
    let sender = loom::thread::spawn({
        let ticket = ticket.clone();
        move || std::iter::from_fn(|| ticket.take_back()).collect()
    });
    (receiver(&ticket), sender.join().unwrap())
}

#[test]
fn the_two_sides_meet() {
    check(None, || {
        let (front, back) = share(|ticket| std::iter::from_fn(|| ticket.take_front()).collect::<Vec<_>>());
        assert!(front.into_iter().chain(back.into_iter().rev()).eq(0..4));
    });
}

#[test]
fn revoking_tells_exactly_what_the_sender_took() {
    check(None, || {
        let (first_taken, back) = share(Ticket::revoke);
        assert!(back.into_iter().rev().eq(first_taken..4));
    });
}
