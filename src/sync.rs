//! The lock, the atomic and the clock that the limiters are built from. `tests/internals` replaces them.
//!
//! No foreign code may run under one of these locks: no hook, waker, recorder or log subscriber. It
//! could block every request, or call back into the limiter and deadlock. The few places that run
//! such code call [`assert_unlocked`] first, so a mistake fails in every debug build.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
pub(crate) use std::sync::atomic::AtomicU64;

pub(crate) use tokio::time::Instant;

thread_local! {
    static LOCKS_HELD: Cell<usize> = const { Cell::new(0) };
}

#[track_caller]
#[inline]
pub(crate) fn assert_unlocked() {
    debug_assert_eq!(
        LOCKS_HELD.get(),
        0,
        "foreign code must not run under a limiter's lock"
    );
}

#[derive(Default)]
pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

pub(crate) struct MutexGuard<'a, T>(parking_lot::MutexGuard<'a, T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        if cfg!(debug_assertions) {
            LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        }
        MutexGuard(self.0.lock())
    }
}

impl<T> Drop for MutexGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        if cfg!(debug_assertions) {
            LOCKS_HELD.set(LOCKS_HELD.get() - 1);
        }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}
