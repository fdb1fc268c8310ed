//! The accounts of many keys, in bounded memory and with no clean-up task.
//!
//! An absent key is a full bucket. So keys that have refilled are dropped before the table grows,
//! and at the cap the keys nearest to full go first, because forgetting them gives away the least.

use std::num::NonZeroU64;

use hashbrown::HashTable;

use super::account::Account;
use super::bucket::{Bucket, Buckets};
use super::{Miss, Time, Wakeups};
use crate::value::{Fingerprint, Quota};

/// One pass over the table frees this part of it, so that a flood pays for few passes.
const BATCH: usize = 16;

pub(crate) struct Table {
    entries: HashTable<Entry>,
    quota: Quota,
    newest: Option<Fingerprint>,
    /// After a pass that could free only one key: how spent that key was, and how many more times
    /// the newest key may go in its place, if it is no more spent, before the next pass.
    lone_victim: (f64, u8),
}

pub(crate) struct Entry {
    pub(crate) id: Fingerprint,
    stored: Stored,
}

/// Most keys have one default rate and no waiters, and need only their bucket's mark.
enum Stored {
    Mark(Mark),
    Whole(Box<Account>),
}

/// Two halves, the high one inverted, so that `Stored` needs no tag and an entry is 24 bytes.
#[derive(Clone, Copy)]
struct Mark(NonZeroU64, u64);

impl Mark {
    #[inline]
    fn new(mark: u128) -> Option<Self> {
        Some(Self(NonZeroU64::new(!((mark >> 64) as u64))?, mark as u64))
    }

    #[inline]
    fn get(self) -> u128 {
        u128::from(!self.0.get()) << 64 | u128::from(self.1)
    }

    #[inline]
    fn buckets(self, quota: &Quota) -> Buckets {
        Buckets::from_mark(quota.rates()[0], self.get())
    }
}

impl Stored {
    #[inline]
    fn pack(account: &Account, now: Time) -> Option<Self> {
        if account.line.is_some()
            || account.on_plan
            || account.booked_until.max(account.keep_until) > now
        {
            return None;
        }
        Mark::new(account.buckets.mark(now)?).map(Self::Mark)
    }

    #[inline]
    fn new(account: Account, now: Time) -> Self {
        Self::pack(&account, now).unwrap_or_else(|| Self::Whole(Box::new(account)))
    }

    #[inline]
    fn update<T>(&mut self, quota: &Quota, now: Time, f: impl FnOnce(&mut Account) -> T) -> T {
        match self {
            Self::Mark(mark) => {
                let mut account = Account::new(mark.buckets(quota), false);
                let result = f(&mut account);
                *self = Self::new(account, now);
                result
            }
            Self::Whole(account) => {
                let result = f(account);
                if let Some(packed) = Self::pack(account, now) {
                    *self = packed;
                }
                result
            }
        }
    }

    /// How far from full the key is. One with waiters must stay, so it is infinitely far.
    #[inline]
    fn spent(&self, quota: &Quota, now: Time) -> f64 {
        match self {
            Self::Mark(mark) => mark.buckets(quota).spent(now),
            Self::Whole(account) if account.line.is_some() => f64::INFINITY,
            Self::Whole(account) => account.buckets.spent(now),
        }
    }
}

impl Table {
    pub(crate) fn new(quota: Quota) -> Self {
        Self { entries: HashTable::new(), quota, newest: None, lone_victim: (0.0, 0) }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Decides for a known key on the default quota, and shows `seen` its bucket afterwards.
    #[inline]
    pub(crate) fn try_take(
        &mut self,
        now: Time,
        id: Fingerprint,
        cost: u64,
        seen: impl FnOnce(&Bucket, Time),
    ) -> Result<(), Miss> {
        let entry = self.entries.find_mut(id.get(), |entry| entry.id == id);
        let Some(Entry { stored: Stored::Mark(mark), .. }) = entry else {
            return Err(Miss::Undecided);
        };
        let mut bucket = Bucket::owing(self.quota.rates()[0], mark.get());
        let result = bucket.try_take(now, cost);
        *mark = Mark::new(bucket.full_at).ok_or(Miss::Undecided)?;
        seen(&bucket, now);
        result
    }

    /// Runs `f` on a key's account and the default quota. A new key starts full on `plan`, and is
    /// stored only if `f` spent something; `excess` then says how many keys must go for it.
    #[inline]
    pub(crate) fn with<T>(
        &mut self,
        now: Time,
        id: Fingerprint,
        plan: Option<&Quota>,
        excess: impl FnOnce() -> usize,
        f: impl FnOnce(&mut Account, &Quota) -> T,
    ) -> T {
        let quota = &self.quota;
        if let Some(entry) = self.entries.find_mut(id.get(), |entry| entry.id == id) {
            return entry.stored.update(quota, now, |account| f(account, quota));
        }
        let mut account = Account::new(Buckets::full(plan.unwrap_or(quota)), plan.is_some());
        let result = f(&mut account, quota);
        if !account.is_idle(now) {
            self.evict(now, excess());
            self.newest = Some(id);
            self.insert(now, Entry { id, stored: Stored::new(account, now) });
        }
        result
    }

    pub(crate) fn insert(&mut self, now: Time, entry: Entry) {
        let hash = |entry: &Entry| entry.id.get();
        let before = self.len();
        if before == self.entries.capacity() {
            self.drop_full(now);
            let spare = self.len() / BATCH + 8;
            if self.len() * 3 < before {
                self.entries.reserve(spare, hash);
            } else {
                // Left to itself, hashbrown doubles a table that is merely clogged by removals.
                let fresh = HashTable::with_capacity(self.len() + spare);
                for entry in std::mem::replace(&mut self.entries, fresh) {
                    self.entries.insert_unique(hash(&entry), entry, hash);
                }
            }
        }
        self.entries.insert_unique(hash(&entry), entry, hash);
    }

    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = Entry> + use<> {
        std::mem::take(&mut self.entries).into_iter()
    }

    fn drop_full(&mut self, now: Time) {
        self.entries.retain(|entry| match &entry.stored {
            Stored::Mark(mark) => !mark.buckets(&self.quota).is_full(now),
            Stored::Whole(account) => !account.is_idle(now),
        });
    }

    /// Drops at least `needed` keys, those nearest to full, unless they have waiters.
    pub(crate) fn evict(&mut self, now: Time, needed: usize) {
        if needed == 0 || needed == 1 && self.evict_newest(now) {
            return;
        }
        let scored =
            self.entries.iter().map(|entry| (entry.stored.spent(&self.quota, now), entry.id));
        let mut victims: Vec<_> = scored.filter(|(spent, _)| spent.is_finite()).collect();
        let batch = needed.max(self.len() / BATCH);
        if batch < victims.len() {
            victims.select_nth_unstable_by(batch, |a, b| a.0.total_cmp(&b.0));
            victims.truncate(batch);
        }
        victims.sort_unstable_by(|a, b| a.0.total_cmp(&b.0));
        let Some(&(least, _)) = victims.first() else { return };
        // The rest of the batch only saves time, so it never includes a much emptier key.
        let like_the_first =
            victims.partition_point(|(spent, _)| *spent <= least.midpoint(least.max(1.0)));
        self.lone_victim = (least, if like_the_first == 1 && batch > 1 { 64 } else { 0 });
        for &(_, id) in victims.iter().take(needed.max(like_the_first)) {
            if let Ok(entry) = self.entries.find_entry(id.get(), |entry| entry.id == id) {
                entry.remove();
            }
        }
    }

    /// In a table of spent keys a flood only replaces itself, and needs no pass for each request.
    fn evict_newest(&mut self, now: Time) -> bool {
        let (Some(id), (most, times @ 1..)) = (self.newest, self.lone_victim) else { return false };
        self.lone_victim.1 = times - 1;
        let entry = self.entries.find_entry(id.get(), |entry| entry.id == id).ok();
        // The margin is for what the last victim had refilled before the pass.
        let victim = entry.filter(|entry| entry.get().stored.spent(&self.quota, now) <= most * 1.1);
        victim.map(|entry| entry.remove()).is_some()
    }

    /// Moves every key that is not on a plan to a new default quota.
    pub(crate) fn set_quota(&mut self, now: Time, quota: Quota, wakeups: &mut Wakeups) {
        // Whether a refilled key happens to be stored must make no difference to its new balance.
        self.drop_full(now);
        for entry in &mut self.entries {
            entry.stored.update(&self.quota, now, |account| {
                account.serve(now, wakeups);
                if !account.on_plan {
                    account.set_quota(now, &quota, wakeups);
                }
            });
        }
        self.quota = quota;
    }
}
