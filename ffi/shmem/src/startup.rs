//! `shmem_init`: PEs find each other, and find out which of them share memory.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;

use doorbell::launch::Launcher;
use doorbell::raw::{Contact, print_notice};
use doorbell::settings::Key;
use doorbell::{Address, Domain};
use doorbell_sys::process;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::call::{Call, Level};
use crate::collectives::{ANNEX_LEN, Collective, Group, Groups, distances};
use crate::constants::{THREAD_MULTIPLE, THREAD_SINGLE};
use crate::fabric::Fabric;
use crate::heap::Heap;
use crate::settings::Controls;
use crate::space::Space;
use crate::teams::Teams;
use crate::world::{Phase, RANK_AND_SIZE, World};
use crate::{ending, lock};

/// What each PE tells all others.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Card {
    address: [u8; Address::SIZE],
    /// Equal for PEs that can probably map each other.
    host: u64,
    /// The bytes of the heap, and of the variables.
    layout: [u64; 2],
    first_cpu: u32,
    cpus: u32,
}

pub(crate) fn init(call: Call) {
    start(call, THREAD_MULTIPLE);
}

pub(crate) unsafe fn init_thread(call: Call, requested: i32, provided: *mut i32) -> i32 {
    if !(THREAD_SINGLE..=THREAD_MULTIPLE).contains(&requested) {
        call.fail(format_args!("{requested} is not a thread level"));
    }
    // SAFETY: the crate's terms.
    unsafe { call.give(provided, "provided", start(call, requested).thread_level) };
    0
}

fn start(call: Call, thread_level: i32) -> &'static World {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = lock(&ONE_AT_A_TIME);
    if Phase::now() != Phase::Fresh {
        return call.world();
    }
    let launcher = call.check(Launcher::connect());
    let (me, size) = *RANK_AND_SIZE.get_or_init(|| (launcher.rank(), launcher.size()));
    ending::adopt(launcher);
    let mut world = Box::new(prepare(call, me, size, thread_level));

    let cards = exchange_cards(call, &world);
    world.hosts = find_hosts(call, &world, &cards);
    let (mine, local) = (cards[me as usize], (0..size).filter(|&pe| world.is_local(pe)));
    let rivals = local.clone().filter(|&pe| cards[pe as usize].first_cpu == mine.first_cpu).count();
    let local = local.count();
    world.fabric.learn_neighbourhood(local < size as usize, rivals > mine.cpus as usize);
    world.teams = Teams::predefined(call, &world);

    let world = world.enter();
    if !world.controls.logs(Level::Accesses) {
        world.space.open_direct_way();
    }
    if world.controls.is_on(Key::PreconnectAll) {
        (0..size).for_each(|step| world.connect(call, (me + step) % size));
    }
    Collective::of_world(call, world).sync();
    let connected = world.fabric.peers_in_use();
    call.enter(
        Level::Resources,
        format_args!("PE {me} of {size}: {local} on this host, connected to {connected}"),
    )
}

/// A world in which each PE is alone on its host, and only this one's address is known.
fn prepare(call: Call, me: u32, size: u32, thread_level: i32) -> World {
    let controls = call.check(Controls::from_env());
    ending::heed(&controls.settings);
    controls.notices.iter().filter(|_| me == 0).for_each(print_notice);
    let mut settings = controls.settings.clone();
    if size == 1 {
        call.check(settings.set("transports", "shm"));
    }
    let domain = call.check(Domain::new(settings));
    let heap_len = controls.settings.get(Key::SymmetricSize) as usize;
    let space = call.check(Space::new(&domain, (me, size), heap_len, ANNEX_LEN));
    World {
        me,
        thread_level,
        controls,
        hosts: (0..size).collect(),
        teams: Teams::default(),
        groups: Groups::new(),
        heap: Mutex::new(Heap::new(space.heap().len())),
        fabric: call.check(Fabric::start(&domain, me, size)),
        space,
    }
}

fn own_card(call: Call, world: &World) -> Card {
    let (address, mut host) = (world.fabric.address(), DefaultHasher::new());
    let boot =
        std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| process::host_name().into());
    let network = std::fs::metadata("/proc/self/ns/net").map(|namespace| namespace.ino()).ok();
    let alone = (address.contact().links & Contact::SHM == 0).then_some(world.me);
    (boot, network, process::user_id(), alone).hash(&mut host);
    let cpus = call.check(process::allowed_cpus());
    Card {
        address: address.to_bytes(),
        host: host.finish(),
        layout: [world.space.heap().len() as u64, world.space.globals_len() as u64],
        first_cpu: cpus.first().map_or(0, |&cpu| cpu as u32),
        cpus: cpus.len() as u32,
    }
}

/// Gives every PE's value to all, by the ways that [`exchange_cards`] has opened.
fn gather<T: FromBytes + IntoBytes + Clone>(call: Call, world: &World, own: T) -> Vec<T> {
    let (group, mut all) = (Group::for_startup(world), vec![T::new_zeroed(); world.size() as usize]);
    all[world.me as usize] = own;
    // SAFETY: the vector has a block of that size for each PE, and any bytes are valid in it.
    unsafe { Collective::new(call, world, &group).gather_in_place(all.as_mut_ptr().cast(), size_of::<T>()) };
    all
}

/// The launcher is asked only for the partners of a gather, so that its work grows as n log n.
fn exchange_cards(call: Call, world: &World) -> Vec<Card> {
    let (me, size, own) = (world.me, world.size(), own_card(call, world));
    let learn = |pe: u32, address: &[u8]| world.fabric.learn(pe, call.check(Address::from_bytes(address)));
    call.check(ending::with_launcher(|launcher| launcher.exchange(&own.address)));
    for distance in distances(size as usize).map(|distance| distance as u32) {
        for pe in [(me + distance) % size, (me + size - distance) % size] {
            learn(pe, &call.check(ending::with_launcher(|launcher| launcher.card(pe))));
        }
    }
    let cards = gather(call, world, own);
    (0..).zip(&cards).for_each(|(pe, card)| learn(pe, &card.address));
    if cards.iter().position(|card| card.layout != cards[0].layout) == Some(me as usize) {
        let ([heap, globals], [first_heap, first_globals]) = (own.layout, cards[0].layout);
        call.fail(format_args!(
            "its heap and variables have {heap} and {globals} bytes, but those of PE 0 have {first_heap} and \
             {first_globals}: all PEs need the same program and the same SHMEM_SYMMETRIC_SIZE"
        ));
    }
    cards
}

/// Each PE tries to map the one before it that seems to be on its host. A host is a chain of those that could.
fn find_hosts(call: Call, world: &World, cards: &[Card]) -> Vec<u32> {
    let (earlier, own) = (&cards[..world.me as usize], &cards[world.me as usize]);
    let candidate = earlier.iter().rposition(|card| card.host == own.host).map(|pe| pe as u32);
    let mapped = candidate.filter(|&pe| world.space.map(pe, |key| world.fabric.map(call, pe, key)));
    let mut hosts = gather(call, world, mapped.unwrap_or(world.me));
    for pe in 0..hosts.len() {
        hosts[pe] = hosts[(hosts[pe] as usize).min(pe)];
    }
    hosts
}

impl World {
    fn connect(&self, call: Call, pe: u32) {
        if self.is_local(pe) { _ = self.annex(call, pe) } else { self.fabric.connect(call, pe) }
    }
}
