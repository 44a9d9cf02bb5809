//! The integers by which operators, whose arguments are only those of torch's schemas, refer to Python's objects.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError, Weak,
        atomic::{AtomicI64, Ordering},
    },
};

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The live values of one type, by their handles.
pub struct Registry<T>(Mutex<BTreeMap<i64, Weak<T>>>);

impl<T> Registry<T> {
    pub const fn new() -> Self {
        Self(Mutex::new(BTreeMap::new()))
    }

    pub fn insert(&'static self, value: T) -> Registered<T> {
        static NEXT_HANDLE: AtomicI64 = AtomicI64::new(0);
        let (value, handle) = (Arc::new(value), NEXT_HANDLE.fetch_add(1, Ordering::Relaxed));
        lock(&self.0).insert(handle, Arc::downgrade(&value));
        Registered { value, handle, registry: self }
    }

    pub fn find(&self, handle: i64) -> Option<Arc<T>> {
        lock(&self.0).get(&handle).and_then(Weak::upgrade)
    }
}

/// A value whose handle is valid until this is dropped.
pub struct Registered<T: 'static> {
    pub value: Arc<T>,
    pub handle: i64,
    registry: &'static Registry<T>,
}

impl<T> Drop for Registered<T> {
    fn drop(&mut self) {
        lock(&self.registry.0).remove(&self.handle);
    }
}
