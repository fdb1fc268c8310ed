//! Shares a bulkhead's slots between tenants, by what each has lately wanted.
//!
//! A tenant is *heavy* if it wants more than its max-min fair share, and *light* otherwise. That share
//! is what the light tenants leave, split by weight between the heavy ones. Each tenant is tested
//! against it when it next asks, which converges on the true share without a look at the others.
//!
//! Light tenants may take any free slot. Heavy ones together stay clear of the light ones' peaks.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::claim::{Claim, TenantId};
use super::traffic::Traffic;
use crate::time::{Nanos, Time};

/// The margin for the light tenants' peaks, in standard deviations of their demand.
const MARGIN: f64 = 2.6;
/// A tenant turns heavy once it is this many standard deviations above its share.
const DOUBT: f64 = 3.0;
/// A wait in which this many slots come free fails about one time in a thousand.
const RELEASES_IN_WAIT: f64 = 7.0;
/// Work that takes up to this many times as long as the light tenants' is not slow.
const ALIKE: f64 = 3.0;
/// The most that is held back only to keep quick work from waiting for slow work.
const PART_FOR_LATENCY: f64 = 1.0 / 16.0;
/// The heavy tenants keep this part of the slots, however many light ones there are.
const LEAST_PART: f64 = 0.1;

const REVIEW_AFTER: Nanos = Nanos::SECOND;
/// This must exceed 1, so that accounts are forgotten faster than they are opened.
const REVIEWS_AT_ONCE: usize = 4;
/// An idle tenant is forgotten after this long, or after twice its holding time if that is longer.
const FORGET_AFTER: Nanos = Nanos::from_millis(5000);

pub(super) struct Shares {
    /// The fingerprints are keyed, so a quick hash is safe.
    accounts: FxHashMap<TenantId, Account>,
    /// Every account, with the time of its last review, in that order.
    reviews: VecDeque<(Time, TenantId)>,
    light: Group,
    heavy: Group,
    /// The shortest wait that a light tenant has lately accepted, and when.
    light_wait: (Nanos, Time),
    now: Time,
}

struct Account {
    traffic: Traffic,
    weight: u32,
    is_heavy: bool,
    waiters: usize,
    last_active: Time,
}

#[derive(Default)]
struct Group {
    traffic: Traffic,
    weight: u64,
}

/// Where a tenant comes among those that wait.
#[derive(Clone, Copy, Default)]
pub(super) struct Standing {
    pub(super) is_heavy: bool,
    /// The least goes first.
    pub(super) load: u64,
}

impl Group {
    fn add(&mut self, account: &Account, now: Time) {
        if self.weight == 0 {
            self.traffic = Traffic::new(now);
        }
        self.weight += u64::from(account.weight);
        self.traffic.add(&account.traffic);
    }

    fn remove(&mut self, account: &Account) {
        self.weight -= u64::from(account.weight);
        self.traffic.remove(&account.traffic);
    }

    fn demand(&self) -> f64 {
        match self.weight {
            0 => 0.0,
            _ => self.traffic.demand(),
        }
    }

    fn holding_time(&self) -> f64 {
        self.traffic.holding_time().unwrap_or(f64::INFINITY)
    }
}

impl Shares {
    pub(super) fn new(now: Time) -> Self {
        Self {
            accounts: FxHashMap::default(),
            reviews: VecDeque::new(),
            light: Group::default(),
            heavy: Group::default(),
            light_wait: (Nanos::FOREVER, now),
            now,
        }
    }

    /// Call this before anything else.
    pub(super) fn advance(&mut self, now: Time) {
        self.now = now;
        self.light.traffic.advance(now);
        self.heavy.traffic.advance(now);
    }

    fn account(&mut self, claim: &Claim) -> &mut Account {
        let now = self.now;
        let account = self.accounts.entry(claim.tenant_id()).or_insert_with(|| {
            let account = Account {
                traffic: Traffic::new(now),
                weight: claim.weight,
                is_heavy: false,
                waiters: 0,
                last_active: now,
            };
            self.reviews.push_back((now, claim.tenant_id()));
            self.light.add(&account, now);
            account
        });
        account.last_active = now;
        account.traffic.advance(now);
        account
    }

    /// How many waiters the claim's tenant has. The queue keeps this up.
    pub(super) fn waiters(&mut self, claim: &Claim) -> &mut usize {
        &mut self.account(claim).waiters
    }

    pub(super) fn on_change(&mut self, claim: &Claim, from: u64, to: u64) {
        self.record(claim, |traffic| traffic.on_change(from, to));
    }

    fn record(&mut self, claim: &Claim, change: impl Fn(&mut Traffic)) {
        let account = self.account(claim);
        change(&mut account.traffic);
        change(match account.is_heavy {
            true => &mut self.heavy.traffic,
            false => &mut self.light.traffic,
        });
    }

    pub(super) fn on_request(&mut self, claim: &Claim, capacity: f64) {
        self.review_some(capacity);
        self.record(claim, |traffic| traffic.on_request(claim.cost));
        let is_heavy = self.classify(claim.tenant_id(), Some(claim.weight), capacity);
        let (shortest, since) = self.light_wait;
        if !is_heavy && (claim.max_wait <= shortest || self.now - since > FORGET_AFTER) {
            self.light_wait = (claim.max_wait, self.now);
        }
    }

    /// `claim` has gone without its slots for `time`, of which no more counts than it would have held them.
    pub(super) fn on_shortfall(&mut self, claim: &Claim, time: Nanos) {
        // Only a request opens an account, because only requests close others.
        if !self.accounts.contains_key(&claim.tenant_id()) {
            return;
        }
        let usual_time = self.light.holding_time();
        let time = time
            .as_f64()
            .min(self.account(claim).traffic.time_or(usual_time));
        self.record(claim, |traffic| traffic.on_shortfall(claim.cost, time));
    }

    /// Puts a tenant into the group that it belongs to now, and returns whether it is heavy.
    pub(super) fn classify(&mut self, id: TenantId, weight: Option<u32>, capacity: f64) -> bool {
        let Some(account) = self.accounts.get_mut(&id) else {
            return false;
        };
        account.traffic.advance(self.now);
        let demand = account.traffic.demand();
        let own_weight = f64::from(account.weight);
        let heavy_weight = self.heavy.weight as f64;
        // Nobody's share is less than an even split, whoever else has yet to be found heavy.
        let even = capacity / (heavy_weight + self.light.weight as f64);
        let is_heavy = if account.is_heavy {
            demand > own_weight * even.max((capacity - self.light.demand()) / heavy_weight)
        } else {
            let others = (self.light.demand() - demand).max(0.0);
            let share = own_weight * even.max((capacity - others) / (heavy_weight + own_weight));
            let grain = account.traffic.grain(self.light.holding_time());
            demand > share + grain + DOUBT * (share * grain / 2.0).sqrt()
        };
        let weight = weight.unwrap_or(account.weight);
        let groups = [&mut self.light, &mut self.heavy];
        if is_heavy != account.is_heavy {
            groups[usize::from(account.is_heavy)].remove(account);
            groups[usize::from(is_heavy)].add(account, self.now);
            account.is_heavy = is_heavy;
        }
        groups[usize::from(is_heavy)].weight += u64::from(weight);
        groups[usize::from(is_heavy)].weight -= u64::from(account.weight);
        account.weight = weight;
        is_heavy
    }

    /// Looks at the few accounts that have gone longest without it, since a tenant may not ask again.
    pub(super) fn review_some(&mut self, capacity: f64) {
        let most_accounts = (32.0 * capacity).clamp(128.0, 4096.0) as usize;
        for _ in 0..REVIEWS_AT_ONCE {
            let count = self.reviews.len();
            let Some(&(reviewed, id)) = self.reviews.front() else {
                return;
            };
            if count <= most_accounts && self.now - reviewed < REVIEW_AFTER {
                return;
            }
            self.reviews.pop_front();
            let account = &self.accounts[&id];
            let is_crowded_out = count > most_accounts * if account.is_heavy { 2 } else { 1 };
            if account.is_idle() && (is_crowded_out || account.is_stale(self.now)) {
                // Its demand stays in its group's, and fades there.
                let groups = [&mut self.light, &mut self.heavy];
                groups[usize::from(account.is_heavy)].weight -= u64::from(account.weight);
                self.accounts.remove(&id);
                continue;
            }
            // The queue has filed a waiting tenant under its group, so only the queue may move it.
            if account.waiters == 0 {
                self.classify(id, None, capacity);
            }
            self.reviews.push_back((self.now, id));
        }
    }

    /// How many slots the heavy tenants may hold together.
    pub(super) fn heavy_limit(&self, capacity: f64) -> f64 {
        if self.light.weight == 0 {
            return capacity;
        }
        let demand = self.light.demand();
        let cost = self.light.traffic.cost;
        let left = left_of(capacity, demand);
        let mut margin = MARGIN * (demand * cost).sqrt() + cost / 2.0;

        // A light tenant's waiter gets the next slot that comes free, so waiting can stand in for the margin.
        let heavy_time = self.heavy.holding_time();
        let light_time = self.light.holding_time();
        let frees_enough_in = |time: f64| left * time > RELEASES_IN_WAIT * cost * heavy_time;
        if frees_enough_in(self.light_wait.0.as_f64()) {
            if frees_enough_in(light_time) || heavy_time <= ALIKE * light_time {
                return capacity;
            }
            margin = margin.min(capacity * PART_FOR_LATENCY);
        }
        (left - margin).max(left / 2.0).max(capacity * LEAST_PART)
    }

    /// Whether the claim's tenant may take `more` slots, if they are free.
    pub(super) fn allows(&self, claim: &Claim, more: u64, capacity: f64) -> bool {
        let account = self.accounts.get(&claim.tenant_id());
        let Some(account) = account.filter(|account| account.is_heavy) else {
            return true;
        };
        let part = f64::from(account.weight) / self.heavy.weight as f64;
        let is_owed = account.traffic.usage() <= part * left_of(capacity, self.light.demand());
        // One request can always run, however small the share. A waiter would have no release to wait for.
        let must_run = is_owed || claim.max_wait > Nanos::ZERO || self.accounts.len() == 1;
        if self.heavy.traffic.held == 0 && must_run {
            return true;
        }
        let limit = self.heavy_limit(capacity);
        if self.heavy.traffic.held as f64 + more as f64 > limit {
            return false;
        }
        // If a wait spans a few releases, all who want more are in the queue, whose order keeps them even.
        if claim.max_wait.as_f64() * limit / more as f64 > 2.0 * self.heavy.holding_time() {
            return true;
        }
        let held = account.traffic.held as f64;
        // A fraction of a slot is the whole slot for that part of the time.
        held + more as f64 <= part * limit || (held < part * limit && is_owed)
    }

    /// Heavy tenants go by their mean usage, because whole slots cannot split in every ratio.
    pub(super) fn standing(&self, id: TenantId) -> Standing {
        let Some(account) = self.accounts.get(&id) else {
            return Standing::default();
        };
        let held = account.traffic.held as f64;
        let load = match account.is_heavy {
            true => account.traffic.usage() + held / 8.0,
            false => held,
        };
        Standing {
            is_heavy: account.is_heavy,
            // The bits of a float that is not negative sort as it does.
            load: (load / f64::from(account.weight)).to_bits(),
        }
    }
}

impl Account {
    fn is_idle(&self) -> bool {
        self.traffic.held == 0 && self.waiters == 0
    }

    fn is_stale(&self, now: Time) -> bool {
        let idle = now - self.last_active;
        idle > FORGET_AFTER && idle.as_f64() > 2.0 * self.traffic.time_or(0.0)
    }
}

/// What the light tenants leave for the heavy ones.
fn left_of(capacity: f64, light_demand: f64) -> f64 {
    (capacity - light_demand).max(capacity * LEAST_PART)
}
