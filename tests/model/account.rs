//! The model of one key of a rate limit, as `docs/quotas.md` describes it.

use crate::history::{Hours, Quota, Rate, Span};

/// The hour of the day, in UTC, at which every history starts.
pub const START: Hours = 20;

#[derive(Clone, Default)]
pub struct Account {
    pub quota: Quota,
    /// The key's last bucket, which goes on refilling under a quota that has none.
    bucket: Option<Bucket>,
    /// The spans of the key's last quota that had windows.
    spans: Vec<Span>,
    /// A window for each of those, and any of other spans that are not yet empty.
    windows: Vec<Window>,
    now: Hours,
    charges: usize,
    /// The charges before this one have been wiped by a reset.
    first_charge: usize,
    /// Until then, the bucket would not have earned the wiped charges back.
    wiped_until: Hours,
}

#[derive(Clone)]
struct Bucket {
    rate: Rate,
    tokens: i64,
    /// Until then, a change of plan keeps its balance even if it is full.
    kept_until: Hours,
}

#[derive(Clone)]
struct Window {
    span: Span,
    entries: Vec<Entry>,
}

#[derive(Clone)]
struct Entry {
    charge: usize,
    tokens: i64,
    expiry: Hours,
}

/// Tokens that were taken at one moment.
#[derive(Clone, Copy)]
pub struct Charge {
    id: usize,
    pub tokens: i64,
    pub at: Hours,
    from_bucket: bool,
    from_windows: bool,
}

impl Span {
    fn is_like(self, other: Self) -> bool {
        self == other || matches!((self, other), (Self::CalendarDay(_), Self::CalendarDay(_)))
    }
}

impl Window {
    fn used(&self) -> i64 {
        self.entries.iter().map(|entry| entry.tokens).sum()
    }

    fn add(&mut self, now: Hours, charge: usize, tokens: i64) {
        let expiry = match (self.span, self.entries.first()) {
            (Span::Sliding(hours), _) => now + hours,
            // A period that has begun runs to its end.
            (_, Some(entry)) => entry.expiry,
            (Span::CalendarHour, None) => now + 1,
            (Span::CalendarDay(start), None) => now + 24 - (START + now - start) % 24,
        };
        self.entries.push(Entry {
            charge,
            tokens,
            expiry,
        });
    }

    /// The same amount used, in a window of another span.
    fn converted(&self, now: Hours, span: Span) -> Self {
        let mut new = Self {
            span,
            entries: vec![],
        };
        for entry in &self.entries {
            match (self.span, span) {
                (Span::Sliding(old), Span::Sliding(_)) => {
                    new.add(entry.expiry - old, entry.charge, entry.tokens)
                }
                _ => new.add(now, entry.charge, entry.tokens),
            }
        }
        new
    }
}

impl Account {
    pub fn new(quota: &Quota, now: Hours) -> Self {
        let mut account = Self {
            now,
            ..Self::default()
        };
        account.change_quota(quota, false);
        account
    }

    /// How much each part of the quota has left, the bucket first.
    pub fn left(&self) -> Vec<i64> {
        let bucket = self.bucket.iter().filter(|_| self.quota.bucket.is_some());
        let windows = self.quota.windows.iter().map(|&(count, span)| {
            count
                - self
                    .windows
                    .iter()
                    .find(|window| window.span == span)
                    .unwrap()
                    .used()
        });
        bucket
            .map(|bucket| bucket.tokens)
            .chain(windows)
            .map(|left| left.max(0))
            .collect()
    }

    pub fn has(&self, cost: i64) -> bool {
        self.left().iter().all(|&left| left >= cost)
    }

    pub fn pass_an_hour(&mut self) {
        self.now += 1;
        if let Some(bucket) = &mut self.bucket {
            bucket.tokens = (bucket.tokens + bucket.rate.per_hour).min(bucket.rate.burst);
        }
        self.tidy();
    }

    fn tidy(&mut self) {
        for window in &mut self.windows {
            window
                .entries
                .retain(|entry| entry.expiry > self.now && entry.tokens > 0);
        }
        self.windows
            .retain(|window| self.spans.contains(&window.span) || window.used() > 0);
    }

    pub fn take(&mut self, tokens: i64) -> Charge {
        let like = Charge {
            id: 0,
            tokens,
            at: self.now,
            from_bucket: self.quota.bucket.is_some(),
            from_windows: !self.quota.windows.is_empty(),
        };
        self.take_more(like, tokens)
    }

    /// A further charge counts from now, in the kinds of quota that the `first` went to.
    pub fn take_more(&mut self, first: Charge, tokens: i64) -> Charge {
        let id = self.charges;
        self.charges += 1;
        if first.from_bucket {
            self.bucket.as_mut().unwrap().tokens -= tokens;
        }
        for window in self.windows.iter_mut().filter(|_| first.from_windows) {
            window.add(self.now, id, tokens);
        }
        Charge {
            id,
            tokens,
            at: self.now,
            ..first
        }
    }

    /// A window gives back only what it still counts of this very charge. A bucket stops at full.
    pub fn refund(&mut self, charge: Charge, tokens: i64) {
        if let Some(bucket) = self
            .bucket
            .as_mut()
            .filter(|_| charge.from_bucket && charge.id >= self.first_charge)
        {
            bucket.tokens = (bucket.tokens + tokens).min(bucket.rate.burst);
        }
        let entries = self
            .windows
            .iter_mut()
            .flat_map(|window| &mut window.entries);
        for entry in entries.filter(|entry| entry.charge == charge.id) {
            entry.tokens -= tokens;
        }
        self.tidy();
    }

    pub fn was_wiped(&self, charge: Charge) -> bool {
        charge.id < self.first_charge
    }

    pub fn reset(&mut self) {
        let refill = self.bucket.as_ref().map_or(0, |bucket| {
            bucket.hours_to_earn(bucket.rate.burst - bucket.tokens)
        });
        *self = Self {
            charges: self.charges,
            first_charge: self.charges,
            wiped_until: self.now + refill,
            ..Self::new(&self.quota, self.now)
        };
    }

    /// A bucket keeps its balance and a window the amount used. `is_remembered` says whether a bucket that
    /// fills up soon afterwards still keeps its balance through the next change.
    pub fn change_quota(&mut self, quota: &Quota, is_remembered: bool) {
        if *quota == self.quota {
            return;
        }
        self.quota = quota.clone();
        let now = self.now;
        if let Some(rate) = quota.bucket
            && self.bucket.as_ref().is_none_or(|old| old.rate != rate)
        {
            let old = self
                .bucket
                .take()
                .filter(|old| old.tokens < old.rate.burst || old.kept_until > now);
            let refill = |old: &Bucket| {
                if is_remembered {
                    old.hours_to_earn(old.rate.burst)
                } else {
                    0
                }
            };
            self.bucket = Some(Bucket {
                rate,
                tokens: old
                    .as_ref()
                    .map_or(rate.burst, |old| old.tokens.min(rate.burst)),
                kept_until: old.map_or(0, |old| old.kept_until.max(now + refill(&old))),
            });
        }
        if quota.windows.is_empty() {
            return;
        }
        let spans: Vec<_> = quota.windows.iter().map(|&(_, span)| span).collect();
        let mut donors = self
            .spans
            .iter()
            .filter(|old| !spans.iter().any(|new| new.is_like(**old)));
        for &span in &spans {
            if let Some(window) = self
                .windows
                .iter_mut()
                .find(|window| window.span.is_like(span))
            {
                window.span = span;
                continue;
            }
            let donor = donors
                .next()
                .and_then(|&old| self.windows.iter().find(|window| window.span == old));
            let empty = Window {
                span,
                entries: vec![],
            };
            self.windows
                .push(donor.map_or(empty, |donor| donor.converted(now, span)));
        }
        self.spans = spans;
        self.tidy();
    }

    /// Whether the docs fix the result of a further charge. If a key has changed its plan and used nothing
    /// of the kind that `first` went to, it depends on whether the key has been forgotten.
    pub fn can_take_more(&self, first: Charge, is_on_its_plan: bool) -> bool {
        let quota = &self.quota;
        let uses_bucket = self
            .bucket
            .as_ref()
            .is_some_and(|bucket| bucket.tokens < bucket.rate.burst);
        let uses_windows =
            self.windows.iter().all(|window| window.used() > 0) && !self.windows.is_empty();
        let has_its_kinds = (quota.bucket.is_some() || !first.from_bucket)
            && (!quota.windows.is_empty() || !first.from_windows);
        (is_on_its_plan && has_its_kinds)
            || ((uses_bucket || !first.from_bucket) && (uses_windows || !first.from_windows))
    }

    /// The same for a refund. A bucket forgets a reset once it would have refilled anyway.
    pub fn can_refund(&self, charge: Charge) -> bool {
        !charge.from_bucket || !self.was_wiped(charge) || self.now < self.wiped_until
    }
}

impl Bucket {
    fn hours_to_earn(&self, tokens: i64) -> Hours {
        (tokens + self.rate.per_hour - 1) / self.rate.per_hour
    }
}
