use std::fmt::Write;
use std::string::String;
use std::vec::Vec;
use std::{format, vec};

use super::{Event::*, Message::*, State::*, *};

const STATES: [State; 12] = [
    Idle,
    ReqSent,
    ReqReceived,
    RepSent,
    Established,
    Draining,
    DreqSent,
    DreqReceived,
    DrepReceived,
    DrepSent,
    RejSent,
    Closed,
];

fn events() -> impl Iterator<Item = Event> {
    [Connect, ConnectToSelf, Invited, Asked, Accept, Reject, Disconnect]
        .into_iter()
        .chain([Req, Rep, Rtu, Rej, Dreq, Drep].map(Received))
        .chain([Drained, Settled, Timeout, Interrupted, Lost])
}

/// Pairs that the table leaves out must be refused.
#[test]
fn every_state_and_event_follows_the_table() {
    let mut table = String::new();
    for (state, event) in STATES.into_iter().flat_map(|state| events().map(move |event| (state, event))) {
        match state.on(event) {
            Ok(Step { next, send, queue_pair }) => {
                let [state, event, next] = [format!("{state:?}"), format!("{event:?}"), format!("{next:?}")];
                let send = send.map_or("-".into(), |message| format!("{message:?}"));
                writeln!(table, "{state:14}{event:16}{next:14}{send:6}{queue_pair:?}").unwrap();
            }
            Err(refused) => assert_eq!(refused, Refused { state, event }),
        }
    }
    let expected: Vec<_> = include_str!("transitions.txt").lines().skip(1).collect();
    assert_eq!(table.lines().collect::<Vec<_>>(), expected, "\n{table}");
}

#[test]
fn the_queue_pair_allows_every_step_and_every_connection_can_end() {
    let mut reached = vec![(Idle, queue_pair::State::Reset)];
    let mut visited = 0;
    while let Some(&(state, pair)) = reached.get(visited) {
        visited += 1;
        for step in events().filter_map(|event| state.on(event).ok()) {
            let pair = step.queue_pair.iter().fold(pair, |pair, &event| pair.on(event).unwrap());
            if !reached.contains(&(step.next, pair)) {
                reached.push((step.next, pair));
            }
        }
        assert!(matches!(state, Idle | Closed) || state.on(Lost).unwrap().next == Closed);
        assert_eq!(pair == queue_pair::State::Error, matches!(state, DrepSent | RejSent | Closed));
    }
    assert_eq!(reached.len(), STATES.len(), "each state has one queue-pair state");
}
