//! A region's memory is used only while it is registered, and its description is never torn.

#![cfg(loom)]

use doorbell_core::{Access, Edge, Error, Region, RegionSlot, Regions};
use doorbell_loom_tests::check;
use loom::cell::UnsafeCell;

/// A table of one slot, for threads that are joined before it is dropped.
fn with_table(model: impl FnOnce(&'static Regions<'static>)) {
    let slots = [RegionSlot::default()];
    let regions = Regions::new(&slots);
    // SAFETY: every model joins its threads.
    model(unsafe { &*std::ptr::from_ref(&regions).cast() });
}

fn register(regions: &Regions<'_>, key: u64, memory: &UnsafeCell<u64>) -> Result<(), Error> {
    let region = Region {
        key,
        base: std::ptr::from_ref(memory).cast_mut().cast(),
        len: key as usize,
        access: Access::WRITE,
    };
    // SAFETY: the memory outlives the model, and is reached only as the cell that it is.
    unsafe { regions.register(region) }
}

/// An endpoint serves a put, while the owner registers the region, takes it back and reuses the slot.
fn access_while_the_owner_changes_its_mind() {
    let memory = UnsafeCell::new(0);
    with_table(|regions| {
        let endpoint = loom::thread::spawn(move || {
            if let Some(region) = regions.pin(1) {
                assert_eq!(region.len, 1);
                // SAFETY: the base is the cell, and loom checks that the access is exclusive.
                unsafe { (*region.base.cast::<UnsafeCell<u64>>()).with_mut(|word| *word += 1) };
            }
        });
        register(regions, 1, &memory).and_then(|()| regions.deregister(1)).unwrap();
        // SAFETY: loom checks that the access is exclusive.
        memory.with_mut(|word| unsafe { *word = 9 });
        register(regions, 2, &memory).unwrap();
        endpoint.join().unwrap();
    });
}

#[test]
fn deregistering_waits_for_an_access() {
    check(None, access_while_the_owner_changes_its_mind);
}

#[test]
#[should_panic = "Causality violation"]
fn registering_needs_its_state_ordered() {
    check(Some(Edge::RegionLive), access_while_the_owner_changes_its_mind);
}

#[test]
#[should_panic = "Causality violation"]
fn unpinning_needs_its_state_ordered() {
    check(Some(Edge::RegionUnpinned), access_while_the_owner_changes_its_mind);
}

fn two_register_one_key() {
    with_table(|regions| {
        let attempt = move || register(regions, 1, &UnsafeCell::new(0));
        let other = loom::thread::spawn(attempt);
        let results = [attempt(), other.join().unwrap()];
        assert!(
            results.contains(&Ok(())) && results.contains(&Err(Error::InUse)),
            "not exactly one has the key"
        );
    });
}

#[test]
fn a_key_is_given_once() {
    check(None, two_register_one_key);
}

#[test]
#[should_panic = "Causality violation"]
fn registrations_need_their_lock_ordered() {
    check(Some(Edge::Registrar), two_register_one_key);
}
