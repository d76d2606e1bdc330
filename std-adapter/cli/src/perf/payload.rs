//! Buffers that carry a number, so that every message can be checked.

use anyhow::{Result, ensure};
use doorbell::{Domain, Owned, SharedBuffer, Source, Target};

/// How much of a message carries its number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Coverage {
    /// Every byte, in the round before the clock starts.
    Whole,
    /// Its first and last eight bytes.
    Ends,
}

pub(super) trait Payload: Owned + Source + Target + Sized {
    fn new(domain: &Domain, len: usize) -> Result<Self>;
    fn size(&self) -> usize;
    fn store(&mut self, offset: usize, bytes: &[u8]);
    fn holds(&self, offset: usize, bytes: &[u8]) -> bool;

    #[inline(always)]
    fn stamp(&mut self, number: u64, coverage: Coverage) {
        match self.size().checked_sub(8) {
            Some(last) if coverage == Coverage::Ends => {
                self.store(0, &number.to_le_bytes());
                self.store(last, &number.to_le_bytes());
            }
            None => self.store(0, &number.to_le_bytes()[..self.size()]),
            _ => self.store(0, &whole(number, self.size())),
        }
    }

    #[inline(always)]
    fn check(&self, number: u64, coverage: Coverage) -> Result<()> {
        let is_right = match self.size().checked_sub(8) {
            // In a message of 9 to 15 bytes the second stamp covers the end of the first.
            Some(last) if coverage == Coverage::Ends => {
                self.holds(last, &number.to_le_bytes()) && (last < 8 || self.holds(0, &number.to_le_bytes()))
            }
            None => self.holds(0, &number.to_le_bytes()[..self.size()]),
            _ => self.holds(0, &whole(number, self.size())),
        };
        ensure!(is_right, "message {number} arrived with the wrong bytes");
        Ok(())
    }
}

/// Bytes that differ with `number`.
#[cold]
fn whole(number: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(number).fill(&mut bytes);
    bytes
}

impl Payload for Vec<u8> {
    fn new(_: &Domain, len: usize) -> Result<Self> {
        Ok(vec![1; len])
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn store(&mut self, offset: usize, bytes: &[u8]) {
        self[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    #[inline(always)]
    fn holds(&self, offset: usize, bytes: &[u8]) -> bool {
        self[offset..][..bytes.len()] == *bytes
    }
}

impl Payload for SharedBuffer {
    fn new(domain: &Domain, len: usize) -> Result<Self> {
        Ok(domain.alloc(len)?)
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn store(&mut self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes);
    }

    #[inline(always)]
    fn holds(&self, offset: usize, bytes: &[u8]) -> bool {
        (offset..).zip(bytes).all(|(offset, &byte)| self.load::<u8>(offset) == byte)
    }
}
