//! What one replica owes its store for one rate limit.
//!
//! Everything that is owed goes through here. While a key's server is away it stays, and a task pays it
//! afterwards. That task owns the journal, so an entry outlives its key's eviction and its limiter.
//!
//! A key's entry is sent under the lock, and before any other operation on that key. So nothing overtakes it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use parking_lot::Mutex;

use super::claim::Claim;
use super::debt::{Debt, Debts};
use super::ops::{RateOp, RateVerb};
use crate::clock::{Clock, Deadline};
use crate::key::Key;
use crate::limit::interface::Refund;
use crate::quota::value::Quota;
use crate::rate::state::meters::Meters;
use crate::redis::link::{Delivery, Store};
use crate::redis::unfinished::MAX_OWED;
use crate::rejection::Reason;
use crate::time::Time;

/// No more keys are paid at once, so that a live request waits behind a few milliseconds' work at most.
const KEYS_AT_ONCE: usize = 256;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Journal {
    pub(super) store: Box<dyn Store<RateOp>>,
    pub(super) clock: Clock,
    entries: Mutex<Entries>,
    /// Whether a task is paying. It changes only under the lock, and is true while there is an entry.
    is_paying: AtomicBool,
}

#[derive(Default)]
struct Entries {
    by_key: HashMap<Option<Key>, Entry>,
    /// The debts and corrections of all keys.
    len: usize,
}

#[derive(Default)]
struct Entry {
    debts: Debts,
    /// Each with the time at which it was made.
    corrections: Vec<(Time, RateOp)>,
}

impl Journal {
    pub(crate) fn new(store: Box<dyn Store<RateOp>>) -> Arc<Self> {
        Arc::new(Self {
            store,
            clock: Clock::for_rates(),
            entries: Mutex::default(),
            is_paying: false.into(),
        })
    }

    /// Has the store run `op` exactly once, now or when it is back.
    pub(super) fn owe(self: &Arc<Self>, key: Option<Key>, op: RateOp) {
        if self.store.is_up(key) {
            self.pay(key);
            self.store.send(key, op, Delivery::Owed);
        } else if let Some(entry) = self.make_room(&mut self.entries.lock(), key) {
            entry.corrections.push((self.clock.now(), op));
        }
    }

    /// Changes the key's debt under `quota`.
    pub(super) fn borrow(
        self: &Arc<Self>,
        key: Option<Key>,
        quota: &Quota,
        share: &Meters,
        change: impl FnOnce(&mut Debt),
    ) {
        let entries = &mut *self.entries.lock();
        if let Some(Entry { debts, .. }) = entries.by_key.get_mut(&key)
            && debts.has_one_under(quota)
        {
            change(debts.under(quota, share));
        } else if let Some(entry) = self.make_room(entries, key) {
            change(entry.debts.under(quota, share));
        }
    }

    pub(super) fn put_back(&self, claim: &Claim, refund: &Refund) -> Option<Refund> {
        let mut entries = self.entries.lock();
        let debts = &mut entries.by_key.get_mut(&claim.key)?.debts;
        debts.put_back(self.clock.now(), claim, refund)
    }

    pub(super) fn debts(&self, key: Option<Key>) -> Debts {
        let entries = self.entries.lock();
        let entry = entries.by_key.get(&key);
        entry.map(|entry| entry.debts.clone()).unwrap_or_default()
    }

    pub(crate) fn has_entries(&self) -> bool {
        self.is_paying.load(Acquire)
    }

    /// Counts one more debt or correction, and returns the entry that it goes into.
    fn make_room<'a>(
        self: &Arc<Self>,
        entries: &'a mut Entries,
        key: Option<Key>,
    ) -> Option<&'a mut Entry> {
        if entries.len >= MAX_OWED {
            self.store.unfinished().on_loss(Reason::TooManyKeys);
            return None;
        }
        if !self.has_entries() {
            self.is_paying.store(true, Release);
            let (journal, unfinished) = (self.clone(), self.store.unfinished().token());
            self.store.runtime().spawn(async move {
                journal.pay_everything().await;
                drop(unfinished);
            });
        }
        entries.len += 1;
        Some(entries.by_key.entry(key).or_default())
    }

    /// Sends the key's entry if its server is up, ahead of the operation that follows.
    #[inline]
    pub(super) fn pay(&self, key: Option<Key>) {
        if self.has_entries() && self.store.is_up(key) {
            self.close_entry(key, |_| true);
        }
    }

    fn close_entry(&self, key: Option<Key>, is_due: impl FnOnce(&Entry) -> bool) {
        let entries = &mut *self.entries.lock();
        if entries.by_key.get(&key).is_some_and(is_due)
            && let Some(Entry { debts, corrections }) = entries.by_key.remove(&key)
        {
            let debts = debts.as_slice();
            entries.len -= debts.len() + corrections.len();
            let now = self.clock.now();
            let payments = debts.iter().filter_map(|debt| debt.payment(now));
            let corrections = corrections
                .into_iter()
                .map(|(made, op)| op.delayed(made.until(now)));
            for op in payments.chain(corrections) {
                self.store.send(key, op, Delivery::Owed);
            }
        }
    }

    /// The keys that have an entry. If there are none, the task that pays must end.
    fn debtors(&self) -> Vec<Option<Key>> {
        let mut entries = self.entries.lock();
        if entries.by_key.is_empty() {
            *entries = Entries::default();
            self.is_paying.store(false, Release);
        }
        entries.by_key.keys().copied().collect()
    }

    async fn pay_everything(&self) {
        let mut connections = self.store.connections();
        while let debtors = self.debtors()
            && !debtors.is_empty()
        {
            let mut has_paid = false;
            for keys in debtors.chunks(KEYS_AT_ONCE) {
                has_paid |= self.pay_some(keys).await;
                tokio::task::yield_now().await;
            }
            if !has_paid {
                Deadline::after(RETRY_INTERVAL)
                    .limit(connections.changed())
                    .await;
            }
        }
    }

    /// Returns whether the store has taken anything.
    async fn pay_some(&self, keys: &[Option<Key>]) -> bool {
        // A debt that has run out can still absorb a refund, so it goes only if room is getting short.
        let is_crowded = self.entries.lock().len > MAX_OWED / 2;
        let mut last_paid = None;
        for &key in keys {
            if self.store.is_up(key) {
                self.close_entry(key, |_| true);
                last_paid = Some(key);
            } else if is_crowded {
                self.close_entry(key, |entry| entry.is_void(self.clock.now()));
            }
        }
        let Some(key) = last_paid else { return false };
        // Its answer comes after those of the payments.
        let peek = RateOp::new(&Quota::UNLIMITED, RateVerb::Peek { as_plan: false });
        let is_taken = self.store.ask(key, &peek).await.is_ok();
        if is_taken {
            self.store.unfinished().on_progress();
        }
        is_taken
    }
}

impl Entry {
    fn is_void(&self, now: Time) -> bool {
        let debts = self.debts.as_slice();
        self.corrections.is_empty() && debts.iter().all(|debt| debt.payment(now).is_none())
    }
}
