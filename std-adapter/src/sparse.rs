//! Regions that are far larger than what is used of them.

use std::ops::Range;
use std::sync::Arc;

use doorbell_sys::{MemoryFile, page_size};

use crate::heap::Segment;
use crate::region::Registration;
use crate::{Access, Domain, Error};

/// The first part has `1 << FIRST_PART_BITS` bytes, and each further one as many as all before it.
const FIRST_PART_BITS: u32 = 21;

/// A region whose pages cost nothing until they are touched. Dropping it leaves them as they are.
///
/// Local peers attach to its key, and map it. A device pins all of a region that it reaches, so it is given
/// [parts](Self::part) instead, each a region with its own key: at most twice as much as is in use.
#[derive(Debug)]
pub struct SparseRegion {
    registrations: Vec<Registration>,
    segment: Arc<Segment>,
    domain: Domain,
}

impl SparseRegion {
    /// It takes up this many keys, from its own.
    pub const KEYS: u64 = 64;

    /// A file for `len` bytes, which start one page in.
    ///
    /// # Errors
    /// If the kernel refuses.
    pub fn file(len: usize) -> std::io::Result<MemoryFile> {
        MemoryFile::new(c"doorbell-sparse", len.saturating_add(page_size()))
    }

    /// Opens the bytes of a [file](Self::file) for reading and writing.
    ///
    /// # Errors
    /// As for [`Domain::region_with_key`].
    pub fn new(domain: &Domain, key: u64, file: MemoryFile) -> Result<Self, Error> {
        let len = file.size() - page_size();
        let segment = domain
            .heap()
            .adopt(file)
            .map_err(|cause| Error::system(format_args!("map {len} shared bytes"), &cause))?;
        let mut region = Self { registrations: Vec::new(), segment, domain: domain.clone() };
        let parts =
            std::iter::successors(Some(Self::part(key, 0)), |(_, last)| Some(Self::part(key, last.end)));
        let parts = parts
            .take_while(|(_, part)| part.start < len)
            .map(|(key, part)| (key, part.start..part.end.min(len), true));
        for (key, range, is_for_devices) in parts.chain([(key, 0..len, false)]) {
            let base = region.start().wrapping_add(range.start);
            let bytes = doorbell_core::Region { key, base, len: range.len(), access: Access::READ_WRITE };
            // SAFETY: the segment is mapped until the registrations have ended.
            region.registrations.push(unsafe { Registration::new(domain, bytes, is_for_devices) }?);
        }
        Ok(region)
    }

    /// The key and the range of the part that holds `offset`, in the region with this `key`. The last part ends
    /// with the region.
    pub fn part(key: u64, offset: usize) -> (u64, Range<usize>) {
        let index = usize::BITS - (offset >> FIRST_PART_BITS).leading_zeros();
        let end = 1 << (FIRST_PART_BITS + index);
        (key + 1 + u64::from(index), if index == 0 { 0 } else { end / 2 }..end)
    }

    /// Its first byte. Messages from these addresses are copied once, and devices keep them registered.
    pub fn start(&self) -> *mut u8 {
        self.segment.mapping.start().as_ptr().wrapping_add(page_size())
    }
}

impl Drop for SparseRegion {
    fn drop(&mut self) {
        self.registrations.iter().for_each(Registration::end);
        self.domain.heap().retire(&self.segment);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_double_and_leave_no_gap() {
        let parts =
            [0, (2 << 20) - 1, 2 << 20, 5 << 20, 1 << 40].map(|offset| SparseRegion::part(100, offset));
        let expected = [
            (101, 0..2 << 20),
            (101, 0..2 << 20),
            (102, 2 << 20..4 << 20),
            (103, 4 << 20..8 << 20),
            (121, 1 << 40..2 << 40),
        ];
        assert_eq!(parts, expected);
    }
}
