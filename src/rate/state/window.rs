//! Sliding and calendar windows.
//!
//! Both are a list of charges, each with the time at which it stops counting. In a sliding window
//! that is one period after the charge. In a calendar window it is the end of the period.
//!
//! The list holds at most 32 entries. After that, one entry is merged into the next, so its tokens
//! count for a little longer than they had to. That can delay a request, but never admits too much.

use crate::limit::grant::ChargedAt;
use crate::limit::interface::Refund;
use crate::limit::usage::Level;
use crate::quota::value::{Part, Span, WindowRule};
use crate::time::{Nanos, Time};

const MAX_ENTRIES: usize = 32;

/// Far beyond any real charge under a quota of this capacity, but small enough for many to share an entry.
pub(crate) fn max_charge(capacity: u64) -> u64 {
    capacity.saturating_mul(16).max(1 << 44)
}

#[derive(Clone)]
pub(crate) struct Window {
    pub(crate) rule: WindowRule,
    /// The sum of all entries. Whatever the others do not account for belongs to the last one.
    used: u64,
    /// In order of expiry.
    entries: Vec<Tranche>,
    since: Since,
}

/// The oldest charge that a window holds. That is given by its serial until an entry expires, and by its
/// time from then on. The top bit, which neither uses, says which.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Since(u64);

impl Since {
    const IS_TIME: u64 = 1 << 63;

    fn time(time: Time) -> Self {
        Self(time.0 | Self::IS_TIME)
    }

    fn covers(self, charge: &ChargedAt) -> bool {
        match self.0 & Self::IS_TIME {
            0 => !charge.is_before(self.0),
            _ => Self::time(charge.local) >= self,
        }
    }
}

/// Fourteen bytes, which keeps a key with a full list under 600.
#[derive(Clone, Copy)]
#[repr(Rust, packed)]
struct Tranche {
    expiry: Time,
    cost: [u8; 6],
}

impl Tranche {
    /// A cost that needs more than 48 bits is cut short. The rest then expires with the last entry.
    fn new(expiry: Time, cost: u64) -> Self {
        let [cost @ .., _, _] = cost.min((1 << 48) - 1).to_le_bytes();
        Self { expiry, cost }
    }

    fn expiry(self) -> Time {
        self.expiry
    }

    fn cost(self) -> u64 {
        let [a, b, c, d, e, f] = self.cost;
        u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
    }

    fn plus(self, cost: u64) -> Self {
        Self::new(self.expiry, self.cost().saturating_add(cost))
    }
}

impl Window {
    pub(crate) fn new(rule: WindowRule) -> Self {
        Self {
            rule,
            used: 0,
            entries: Vec::new(),
            since: Since(0),
        }
    }

    /// When a charge that is made `at` stops counting.
    fn expiry_of(&self, at: Time) -> Time {
        match self.rule.span {
            Span::Sliding(period) => at + period,
            Span::Calendar(calendar) => calendar.period_at(at).end,
        }
    }

    /// Each expiry in order, with the amount that is still in use from then on.
    fn steps(&self) -> impl Iterator<Item = (Time, u64)> {
        let mut used = self.used;
        let len = self.entries.len();
        self.entries.iter().enumerate().map(move |(index, entry)| {
            used = if index + 1 == len {
                0
            } else {
                used.saturating_sub(entry.cost())
            };
            (entry.expiry(), used)
        })
    }

    /// Each expiry in order, with the tokens that it frees.
    #[cfg(feature = "state")]
    pub(super) fn charges(&self) -> impl Iterator<Item = (Time, u64)> {
        self.steps().scan(self.used, |before, (expiry, after)| {
            Some((expiry, std::mem::replace(before, after) - after))
        })
    }

    pub(crate) fn used(&self, now: Time) -> u64 {
        self.steps()
            .take_while(|&(expiry, _)| expiry <= now)
            .last()
            .map_or(self.used, |step| step.1)
    }

    /// Forgets what no longer counts at `now`. No later call may ask about an earlier time.
    pub(super) fn expire(&mut self, now: Time) {
        let expired = self
            .entries
            .iter()
            .take_while(|entry| entry.expiry() <= now);
        if let Some(last) = expired.last() {
            let oldest = match self.rule.span {
                Span::Sliding(period) => last.expiry() - period + Nanos(1),
                Span::Calendar(_) => last.expiry(),
            };
            self.since = self.since.max(Since::time(oldest));
            self.used = self.used(now);
            self.entries.retain(|entry| entry.expiry() > now);
        }
    }

    pub(crate) fn due(&self, now: Time, cost: u64) -> Option<Time> {
        let room = self.rule.count.checked_sub(cost)?;
        if self.used <= room {
            return Some(now);
        }
        let (expiry, _) = self.steps().find(|&(_, used)| used <= room)?;
        Some(expiry.max(now)).filter(|&due| due <= Time::END)
    }

    pub(super) fn begin(&mut self, serial: u64) {
        if self.entries.is_empty() {
            self.since = Since(serial);
        }
    }

    /// Whether a charge that was made `at` would still count.
    pub(super) fn reaches_back_to(&self, at: Time, now: Time) -> bool {
        self.expiry_of(at) > now
    }

    pub(crate) fn take(&mut self, at: Time, cost: u64) {
        if cost == 0 {
            return;
        }
        // A period that has begun keeps its end, even if the billing day has changed since.
        if let Span::Calendar(_) = self.rule.span
            && let Some(period) = self.entries.iter_mut().find(|entry| entry.expiry() > at)
        {
            *period = period.plus(cost);
            self.used = self.used.saturating_add(cost);
        } else {
            self.take_until(self.expiry_of(at), cost);
        }
    }

    pub(crate) fn take_until(&mut self, expiry: Time, cost: u64) {
        self.used = self.used.saturating_add(cost);
        let is_full = self.entries.len() == MAX_ENTRIES;
        let slice = self.rule.span.usual_length() / MAX_ENTRIES as u64;
        match &mut self.entries[..] {
            [.., last] if last.expiry() >= expiry => {
                let index = self
                    .entries
                    .partition_point(|entry| entry.expiry() < expiry);
                let later = self.entries[index];
                if is_full || later.expiry() == expiry {
                    self.entries[index] = later.plus(cost);
                } else {
                    self.reserve();
                    self.entries.insert(index, Tranche::new(expiry, cost));
                }
            }
            // In a busy window the newest entry grows until it covers its share of the period.
            [.., before, last] if is_full && expiry - before.expiry() <= slice => {
                *last = Tranche::new(expiry, last.cost()).plus(cost);
            }
            _ if is_full => self.merge_and_push(Tranche::new(expiry, cost)),
            _ => {
                self.reserve();
                self.entries.push(Tranche::new(expiry, cost));
            }
        }
    }

    /// Allocates once for all that the window normally needs.
    fn reserve(&mut self) {
        let len = self.entries.len();
        if len == self.entries.capacity() {
            let usual = match self.rule.span {
                Span::Sliding(_) => self.rule.count.min(MAX_ENTRIES as u64) as usize,
                Span::Calendar(_) => 1,
            };
            self.entries
                .reserve_exact(usual.max(2 * len).clamp(1, MAX_ENTRIES) - len);
        }
    }

    /// Merges the entry whose tokens lose the least by staying until the next one expires.
    fn merge_and_push(&mut self, new: Tranche) {
        let next = |index: usize| self.entries.get(index + 1).copied().unwrap_or(new);
        let loss = |&index: &usize| {
            let entry = self.entries[index];
            u128::from(entry.cost()) * u128::from(next(index).expiry() - entry.expiry())
        };
        let index = (0..self.entries.len()).min_by_key(loss).unwrap_or(0);
        let merged = self.entries.remove(index);
        self.entries.push(new);
        self.entries[index] = self.entries[index].plus(merged.cost());
    }

    /// Returns tokens, unless they have stopped counting anyway.
    ///
    /// A caller that does not know when they were charged most likely means the newest charge that
    /// is large enough.
    pub(crate) fn put_back(&mut self, now: Time, refund: &Refund) {
        self.expire(now);
        let first = match refund.at {
            Some(at) => self.entry_of(at, now),
            None => {
                let newest = self
                    .entries
                    .iter()
                    .rposition(|entry| entry.cost() >= refund.charged);
                newest.or((refund.charged <= self.used).then_some(0))
            }
        };
        let Some(first) = first else { return };
        let earlier: u64 = self.entries[..first].iter().map(|entry| entry.cost()).sum();
        let mut left = refund.tokens.min(self.used.saturating_sub(earlier));
        self.used -= left;
        for entry in &mut self.entries[first..] {
            let returned = left.min(entry.cost());
            *entry = Tranche::new(entry.expiry(), entry.cost() - returned);
            left -= returned;
        }
        if self.used == 0 {
            self.entries.clear();
        } else if self.entries.iter().map(|entry| entry.cost()).sum::<u64>() == self.used {
            self.entries.retain(|entry| entry.cost() > 0);
        }
    }

    /// The first entry that can hold `charge`, if that still counts.
    fn entry_of(&self, charge: ChargedAt, now: Time) -> Option<usize> {
        let at = charge.local;
        // Without a serial, the time is only a replica's guess at when its store made the charge.
        let counts = match charge.serial {
            0 => self.reaches_back_to(at, now),
            _ => self.since.covers(&charge),
        };
        let least_expiry = match self.rule.span {
            Span::Sliding(period) => at + period,
            // The period of the charge may end on an earlier billing day than the rule has now.
            Span::Calendar(_) => at + Nanos(1),
        };
        let holds_it = |entry: &Tranche| counts && entry.expiry() >= least_expiry;
        self.entries.iter().position(holds_it)
    }

    /// Replaces its charges by one, which has this serial. A period that has begun keeps its end.
    pub(super) fn set_used(&mut self, now: Time, used: u64, serial: u64) {
        let expiry = match (self.rule.span, self.entries.first()) {
            (Span::Calendar(_), Some(period)) => period.expiry(),
            _ => self.expiry_of(now),
        };
        self.clear();
        self.begin(serial);
        if used > 0 {
            self.take_until(expiry, used);
        }
    }

    pub(super) fn clear(&mut self) {
        self.used = 0;
        self.entries.clear();
    }

    /// When all that is used now will have expired.
    pub(crate) fn last_expiry(&self, now: Time) -> Option<Time> {
        self.entries
            .last()
            .map(|last| last.expiry())
            .filter(|&expiry| expiry > now)
    }

    pub(super) fn available(&self, now: Time) -> u64 {
        self.rule.count.saturating_sub(self.used(now))
    }

    /// The share of the count that is used. It is above 1 after a further charge.
    pub(super) fn spent(&self, now: Time) -> f64 {
        self.used(now) as f64 / self.rule.count.max(1) as f64
    }

    pub(super) fn level(&self, now: Time, cost: u64) -> Level {
        let (period, unused_until) = match self.rule.span {
            Span::Sliding(period) => (period, now),
            Span::Calendar(calendar) => {
                let period = calendar.period_at(now);
                (period.end - period.start, period.end)
            }
        };
        Level {
            part: Part::Window(self.rule),
            period,
            used: self.used(now),
            available: self.available(now),
            until_full: Some(now.until(self.last_expiry(now).unwrap_or(unused_until))),
            until_fits: self.due(now, cost).map(|due| now.until(due)),
        }
    }

    /// Whether `rule` counts over the same kind and length of span.
    pub(super) fn has_span_of(&self, rule: WindowRule) -> bool {
        let shape = |span: Span| (matches!(span, Span::Sliding(_)), span.usual_length());
        shape(self.rule.span) == shape(rule.span)
    }

    /// The same amount used, under another rule.
    pub(super) fn converted(&self, now: Time, rule: WindowRule) -> Self {
        let mut window = Self {
            rule,
            ..self.clone()
        };
        window.expire(now);

        match (self.rule.span, rule.span) {
            _ if self.has_span_of(rule) => {}
            (Span::Sliding(old), Span::Sliding(new)) => {
                for entry in &mut window.entries {
                    entry.expiry = entry.expiry + new - old;
                }
                window.expire(now);
            }
            _ => {
                window.clear();
                window.take(now, self.used(now));
            }
        }
        window
    }
}
