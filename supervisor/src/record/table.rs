//! What an owner keeps about each thread, process or address space.

use std::cell::{RefCell, RefMut};
use std::hash::Hash;

use rustc_hash::FxHashMap;

/// Owners are shared, so a table changes through a shared reference. A row must not stay borrowed
/// across a call that may reach the same table.
pub struct Table<K, V>(RefCell<FxHashMap<K, V>>);

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Hash + Eq + Copy, V> Table<K, V> {
    /// Makes the row if it is missing.
    pub fn row(&self, key: K) -> RefMut<'_, V>
    where
        V: Default,
    {
        RefMut::map(self.0.borrow_mut(), |rows| rows.entry(key).or_default())
    }

    pub fn get(&self, key: K) -> Option<RefMut<'_, V>> {
        RefMut::filter_map(self.0.borrow_mut(), |rows| rows.get_mut(&key)).ok()
    }

    pub fn set(&self, key: K, value: V) -> Option<V> {
        self.0.borrow_mut().insert(key, value)
    }

    pub fn remove(&self, key: K) -> Option<V> {
        self.0.borrow_mut().remove(&key)
    }

    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    /// Gives `to` a copy of the row of `from`, as a fork does.
    pub fn copy(&self, from: K, to: K)
    where
        V: Clone,
    {
        let row = self.0.borrow().get(&from).cloned();
        self.0.borrow_mut().extend(row.map(|row| (to, row)));
    }

    /// What `pick` makes of each row, in no particular order.
    pub fn select<T>(&self, mut pick: impl FnMut(K, &V) -> Option<T>) -> Vec<T> {
        self.0.borrow().iter().filter_map(|(key, value)| pick(*key, value)).collect()
    }
}
