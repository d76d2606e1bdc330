//! Choosing a GID. Tables differ from host to host, so an entry counts by its kind and by how near it is to
//! the peer's address, never by its index.

use std::net::Ipv6Addr;

use doorbell_sys::verbs::{GidEntry, GidKind};

pub(super) type Gid = [u8; 16];

/// A set of kinds, as the peer is told it.
pub(super) type Kinds = u8;

pub(super) const ANY_KIND: Kinds = u8::MAX;

pub(super) fn bit(kind: GidKind) -> Kinds {
    match kind {
        GidKind::Ib => 1,
        GidKind::RoceV1 => 2,
        GidKind::RoceV2 => 4,
    }
}

/// On Ethernet, addresses of different scopes do not reach each other. The greater is preferred.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    LinkLocal,
    Ipv6,
    Ipv4,
}

fn scope(gid: &Gid) -> Scope {
    match Ipv6Addr::from(*gid) {
        ip if ip.to_ipv4_mapped().is_some() => Scope::Ipv4,
        ip if ip.is_unicast_link_local() => Scope::LinkLocal,
        _ => Scope::Ipv6,
    }
}

/// The leading bits that two addresses share. Those of one subnet share the most.
pub(super) fn nearness(ours: &Gid, theirs: &Gid) -> u32 {
    (u128::from_be_bytes(*ours) ^ u128::from_be_bytes(*theirs)).leading_zeros()
}

/// The entry to offer to a peer of which only some `hints` are known: RoCE v2 before v1, IPv4 before IPv6
/// before link-local, and then the nearest.
pub(super) fn to_offer(table: &[GidEntry], hints: &[Gid]) -> Option<GidEntry> {
    let near = |entry: &GidEntry| hints.iter().map(|hint| nearness(&entry.gid, hint)).max();
    let is_roce = |entry: &GidEntry| entry.kind != GidKind::Ib;
    let merit = |entry: &GidEntry| is_roce(entry).then(|| (bit(entry.kind), scope(&entry.gid), near(entry)));
    table.iter().rev().copied().max_by_key(merit)
}

/// The kinds under which a table has an address.
pub(super) fn kinds_of(table: &[GidEntry], gid: &Gid) -> Kinds {
    table.iter().filter(|entry| entry.gid == *gid).fold(0, |kinds, entry| kinds | bit(entry.kind))
}

/// The best entry from which a peer's GID can be reached, if any.
pub(super) fn to_reach(table: &[GidEntry], theirs: &Gid, kinds: Kinds) -> Option<GidEntry> {
    let mut suitable = table.iter().copied().filter(|entry| bit(entry.kind) & kinds != 0);
    if let Some(first) = suitable.clone().find(|entry| entry.kind == GidKind::Ib) {
        return Some(first);
    }
    let same_scope = suitable.by_ref().filter(|entry| scope(&entry.gid) == scope(theirs));
    same_scope.rev().max_by_key(|entry| (bit(entry.kind), nearness(&entry.gid, theirs)))
}

#[cfg(test)]
mod tests {
    use GidKind::{RoceV1, RoceV2};

    use super::*;

    fn gid(text: &str) -> Gid {
        text.parse::<Ipv6Addr>().unwrap().octets()
    }

    /// Every rotation of a table with both versions, link-local entries and two subnets.
    fn tables() -> impl Iterator<Item = Vec<GidEntry>> {
        let addresses = ["fe80::1", "fd00::1", "::ffff:10.1.0.1", "::ffff:10.2.0.1"];
        let entries: Vec<_> =
            addresses.iter().flat_map(|text| [(gid(text), RoceV1), (gid(text), RoceV2)]).collect();
        (0..entries.len()).map(move |first| {
            let rotated = entries.iter().cycle().skip(first).take(entries.len());
            rotated.zip(0..).map(|(&(gid, kind), index)| GidEntry { gid, index, kind, ifindex: 0 }).collect()
        })
    }

    #[test]
    fn the_choice_does_not_depend_on_the_order_of_the_table() {
        for table in tables() {
            let offered = to_offer(&table, &[gid("fe80::2"), gid("::ffff:10.2.0.9")]).unwrap();
            assert_eq!((offered.gid, offered.kind), (gid("::ffff:10.2.0.1"), RoceV2));
            assert_eq!(kinds_of(&table, &offered.gid), bit(RoceV1) | bit(RoceV2));
            for (theirs, kinds, ours, kind) in [
                ("::ffff:10.1.7.7", ANY_KIND, "::ffff:10.1.0.1", RoceV2),
                ("::ffff:10.2.0.9", bit(RoceV1), "::ffff:10.2.0.1", RoceV1),
                ("fd00::2", ANY_KIND, "fd00::1", RoceV2),
                ("fe80::2", bit(RoceV1), "fe80::1", RoceV1),
            ] {
                let chosen = to_reach(&table, &gid(theirs), kinds).unwrap();
                assert_eq!((chosen.gid, chosen.kind), (gid(ours), kind));
            }
            assert_eq!(to_reach(&table, &gid("fe80::2"), bit(GidKind::Ib)), None);
        }
    }
}
