//! The free parts of a range of offsets.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Hands out parts of a range by best fit. Equal calls give equal results, and each takes logarithmic time.
#[derive(Debug, Default)]
pub struct Extents {
    /// The end of each free part, by its start.
    by_start: BTreeMap<usize, usize>,
    /// The length and the start of each.
    by_len: BTreeSet<(usize, usize)>,
}

impl Extents {
    /// Takes `len` bytes, which is not zero, from a multiple of `align`, and returns their start.
    pub fn take(&mut self, len: usize, align: usize) -> Option<usize> {
        let fit = |&(free, start): &(usize, usize)| {
            start.checked_next_multiple_of(align).filter(|aligned| aligned - start <= free - len)
        };
        // A part that is longer by `align` is sure to fit, so the shorter ones are searched last.
        let mut long_enough = self.by_len.range((len, 0)..);
        let start = long_enough.next().and_then(fit);
        let start =
            start.or_else(|| self.by_len.range((len.saturating_add(align), 0)..).next().and_then(fit));
        start.or_else(|| long_enough.find_map(fit)).filter(|&start| self.take_exactly(start..start + len))
    }

    /// Takes a range, if all of it is free.
    pub fn take_exactly(&mut self, range: Range<usize>) -> bool {
        let Some(free) = self.around(range.start).filter(|free| free.end >= range.end) else { return false };
        self.remove(&free);
        self.insert(free.start..range.start);
        self.insert(range.end..free.end);
        true
    }

    /// Makes a range free that is not, and returns the free part that it has become part of.
    pub fn give(&mut self, mut range: Range<usize>) -> Range<usize> {
        let neighbours = [range.start.checked_sub(1), Some(range.end)].map(|offset| self.around(offset?));
        for neighbour in neighbours.into_iter().flatten() {
            self.remove(&neighbour);
            range = range.start.min(neighbour.start)..range.end.max(neighbour.end);
        }
        self.insert(range.clone());
        range
    }

    /// The length of the longest free part.
    pub fn longest(&self) -> usize {
        self.by_len.last().map_or(0, |&(len, _)| len)
    }

    fn around(&self, offset: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.by_start.range(..=offset).next_back()?;
        (offset < end).then_some(start..end)
    }

    fn insert(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.by_start.insert(range.start, range.end);
            self.by_len.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, range: &Range<usize>) {
        self.by_start.remove(&range.start);
        self.by_len.remove(&(range.len(), range.start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_map_of_every_byte() {
        const SIZE: usize = 200;
        let (mut random, mut extents) = (fastrand::Rng::with_seed(1), Extents::default());
        let (mut is_free, mut taken) = ([true; SIZE], Vec::new());
        extents.give(0..SIZE);
        for _ in 0..20_000 {
            let (len, align) = (random.usize(1..30), 1 << random.u32(0..6));
            let is_possible =
                (0..=SIZE - len).step_by(align).any(|start| !is_free[start..start + len].contains(&false));
            let start = extents.take(len, align);
            assert_eq!(start.is_some(), is_possible);
            if let Some(start) = start {
                assert!(start % align == 0 && !is_free[start..start + len].contains(&false));
                is_free[start..start + len].fill(false);
                taken.push(start..start + len);
            } else {
                let range = taken.swap_remove(random.usize(..taken.len()));
                is_free[range.clone()].fill(true);
                extents.give(range);
            }
            assert_eq!(Some(extents.longest()), is_free.split(|free| !free).map(<[_]>::len).max());
        }
    }
}
