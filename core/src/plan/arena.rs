//! Offsets in an arena, by best fit. It remembers who last used each free range, because reuse is a dependency.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub(super) struct Arena {
    alignment: usize,
    top: usize,
    /// The free ranges, merged: as start and end, and as length and start.
    free: BTreeMap<usize, usize>,
    by_length: BTreeSet<(usize, usize)>,
    /// The same memory, not merged: start, end, and the tasks that must finish before it is written again.
    users: BTreeMap<usize, (usize, Vec<usize>)>,
}

impl Arena {
    pub fn new(alignment: usize) -> Self {
        Self { alignment, ..Self::default() }
    }

    pub fn bytes(&self) -> usize {
        self.top
    }

    /// Takes a range, and calls `wait_for` with each task that used part of it last.
    pub fn allocate(&mut self, bytes: usize, mut wait_for: impl FnMut(usize)) -> usize {
        if bytes == 0 {
            return 0;
        }
        let bytes = bytes.next_multiple_of(self.alignment);
        let fitting = self.by_length.range((bytes, 0)..).next().map(|&(_, start)| start);
        let topmost = self.free.last_key_value().filter(|&(_, &end)| end == self.top).map(|(&start, _)| start);
        let start = fitting.or(topmost).unwrap_or(self.top);
        let end = start + bytes;
        if let Some(free_end) = self.remove_free(start).filter(|&free_end| free_end > end) {
            self.insert_free(end, free_end);
        }
        self.top = self.top.max(end);
        while let Some((&used, _)) = self.users.range(start..end).next() {
            let (used_end, tasks) = self.users.remove(&used).expect("just found");
            tasks.iter().copied().for_each(&mut wait_for);
            if used_end > end {
                self.users.insert(end, (used_end, tasks));
            }
        }
        start
    }

    pub fn release(&mut self, start: usize, bytes: usize, users: Vec<usize>) {
        if bytes == 0 {
            return;
        }
        let end = start + bytes.next_multiple_of(self.alignment);
        self.users.insert(start, (end, users));
        let below = self.free.range(..start).next_back().filter(|&(_, &below_end)| below_end == start);
        let merged_start = below.map_or(start, |(&below, _)| below);
        self.remove_free(merged_start);
        let merged_end = self.remove_free(end).unwrap_or(end);
        self.insert_free(merged_start, merged_end);
    }

    fn insert_free(&mut self, start: usize, end: usize) {
        self.free.insert(start, end);
        self.by_length.insert((end - start, start));
    }

    fn remove_free(&mut self, start: usize) -> Option<usize> {
        let end = self.free.remove(&start)?;
        self.by_length.remove(&(end - start, start));
        Some(end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_their_users_are_waited_for() {
        let mut arena = Arena::new(64);
        let mut waits = Vec::new();
        let offsets = [100, 64, 1].map(|bytes| arena.allocate(bytes, |task| waits.push(task)));
        assert_eq!(offsets, [0, 128, 192]);
        arena.release(128, 64, vec![2]);
        arena.release(0, 100, vec![1]);
        assert_eq!(arena.allocate(64, |task| waits.push(task)), 0);
        assert_eq!(arena.allocate(128, |task| waits.push(task)), 64);
        assert_eq!((waits, arena.bytes()), (vec![1, 1, 2], 256));
    }
}
