//! A link's paths, by number.

/// Values under small numbers, of which the lowest that is free is used next.
#[derive(Debug)]
pub(crate) struct Slots<T>(Vec<Option<Box<T>>>);

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Slots<T> {
    /// One more than the highest number that has been used.
    pub(crate) fn span(&self) -> u32 {
        self.0.len() as u32
    }

    /// The number that [`Self::insert`] will give.
    pub(crate) fn vacant(&self) -> u32 {
        self.0.iter().position(Option::is_none).unwrap_or(self.0.len()) as u32
    }

    pub(crate) fn insert(&mut self, value: impl Into<Box<T>>) -> u32 {
        let number = self.vacant();
        self.0.resize_with(self.0.len().max(number as usize + 1), || None);
        self.0[number as usize] = Some(value.into());
        number
    }

    pub(crate) fn remove(&mut self, number: u32) -> Option<Box<T>> {
        self.0.get_mut(number as usize)?.take()
    }

    #[inline(always)]
    pub(crate) fn get(&self, number: u32) -> Option<&T> {
        self.0.get(number as usize)?.as_deref()
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, number: u32) -> Option<&mut T> {
        self.0.get_mut(number as usize)?.as_deref_mut()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(Option::as_deref)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.0.iter_mut().filter_map(Option::as_deref_mut)
    }
}
