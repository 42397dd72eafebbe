//! A sorted map whose keys arrive in order and mostly leave in order, at a fraction of a tree's
//! cost.

use std::{
    collections::VecDeque,
    ops::{Index, IndexMut},
};

pub struct Ascending<V> {
    /// The first is never a hole, and holes are at most half.
    slots: VecDeque<(i64, Option<V>)>,
    holes: usize,
}

impl<V> Default for Ascending<V> {
    fn default() -> Self {
        Self {
            slots: VecDeque::new(),
            holes: 0,
        }
    }
}

impl<V> Ascending<V> {
    pub fn len(&self) -> usize {
        self.slots.len() - self.holes
    }

    pub fn capacity(&self) -> usize {
        self.slots.capacity()
    }

    /// `key` must be above every other.
    pub fn push(&mut self, key: i64, value: V) -> &mut V {
        debug_assert!(self.slots.back().is_none_or(|last| last.0 < key));
        self.slots.push_back_mut((key, None)).1.insert(value)
    }

    pub fn first(&self) -> Option<(i64, &V)> {
        let (key, value) = self.slots.front()?;
        Some((*key, value.as_ref()?))
    }

    pub fn get(&self, key: i64) -> Option<&V> {
        self.slots[self.find(key).ok()?].1.as_ref()
    }

    pub fn remove(&mut self, key: i64) -> Option<V> {
        let value = match self.slots.pop_front_if(|slot| slot.0 == key) {
            Some((_, first)) => first,
            None => {
                let at = self.find(key).ok()?;
                let value = self.slots[at].1.take()?;
                self.holes += 1;
                Some(value)
            }
        };
        while self.holes > 0 && self.slots.pop_front_if(|slot| slot.1.is_none()).is_some() {
            self.holes -= 1;
        }
        if self.holes > self.slots.len() / 2 {
            self.slots.retain(|(_, value)| value.is_some());
            self.holes = 0;
        }
        value
    }

    /// Gives back room that a burst took.
    pub fn shrink(&mut self) {
        if self.slots.len() < self.slots.capacity() / 4 {
            self.slots.shrink_to(self.slots.len() * 2);
        }
    }

    pub fn iter_from(&self, key: i64) -> impl Iterator<Item = (i64, &V)> {
        let first = self.find(key).unwrap_or_else(|after| after);
        self.slots
            .range(first..)
            .filter_map(|(key, value)| Some((*key, value.as_ref()?)))
    }

    fn find(&self, key: i64) -> Result<usize, usize> {
        let first = self
            .slots
            .front()
            .map(|slot| slot.0)
            .filter(|&first| first <= key)
            .ok_or(0usize)?;
        // Keys seldom have gaps.
        let guess = key.abs_diff(first) as usize;
        match self.slots.get(guess) {
            Some(slot) if slot.0 == key => Ok(guess),
            _ => self.slots.binary_search_by_key(&key, |slot| slot.0),
        }
    }
}

/// Panics for a missing key.
impl<V> Index<i64> for Ascending<V> {
    type Output = V;

    fn index(&self, key: i64) -> &V {
        (self.get(key)).unwrap_or_else(|| panic!("no entry for {key}"))
    }
}

impl<V> IndexMut<i64> for Ascending<V> {
    fn index_mut(&mut self, key: i64) -> &mut V {
        let slot = self.find(key).ok();
        (slot.and_then(|slot| self.slots[slot].1.as_mut()))
            .unwrap_or_else(|| panic!("no entry for {key}"))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_tree_and_stays_as_small() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut last = 0;
            let mut ours = Ascending::default();
            let mut tree = BTreeMap::new();
            for _ in 0..300 {
                let key = rng.i64(last - 40..last + 2);
                match rng.u8(..50) {
                    0..20 => {
                        last += rng.i64(1..=1 + seed as i64 % 3);
                        tree.insert(last, *ours.push(last, last * 7));
                    }
                    _ => assert_eq!(ours.remove(key), tree.remove(&key)),
                }
                assert_eq!(ours.get(key + 1), tree.get(&(key + 1)));
                assert!(
                    ours.iter_from(key)
                        .eq(tree.range(key..).map(|(k, v)| (*k, v)))
                );
                assert_eq!(
                    ours.first().map(|entry| entry.0),
                    tree.keys().next().copied()
                );
                assert!(ours.len() == tree.len() && ours.slots.len() <= 2 * tree.len() + 1);
            }
        }
    }
}
