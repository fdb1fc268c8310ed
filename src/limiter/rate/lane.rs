//! A bucket lent to one atomic word, so that requests without a key rarely take a lock.
//!
//! The lane is opened on a bucket, and records only when that was last found full and how many
//! tokens have been taken since. That is exact for every request that needs none of the refill
//! since then. Any other takes the lock, which closes the lane and charges what was taken.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::engine::bucket::Bucket;
use crate::engine::{Miss, Time};
use crate::sync::AtomicU64;
use crate::value::Rate;

/// The word's low half is the low half of the time when the bucket was last found full, or else of
/// the opening. Above it are 16 bits of tokens taken since, and a 16-bit running count of
/// admissions.
const TIME: u64 = u32::MAX as u64;
const TOKEN: u64 = 1 << 32;
const ADMISSION: u64 = 1 << 48;
const MOST: u64 = u16::MAX as u64;
/// The largest count, so that a count about to overflow goes the way of a closed lane.
const CLOSED: u64 = MOST * ADMISSION;

#[repr(align(64))]
pub(super) struct Lane {
    word: AtomicU64,
    // These change only while the lane is closed. An opening starts from a new time and count, so
    // an unchanged word shows that they were read whole.
    opened: AtomicU64,
    owed: AtomicU64,
    count: AtomicU64,
    period: AtomicU64,
    burst: AtomicU64,
}

/// The lock's side of a lane.
#[derive(Default)]
pub(super) struct Loan {
    open: bool,
    first_count: u64,
}

/// What happened in a lane: `tokens` are to be charged `at` that time.
pub(super) struct Taken {
    pub(super) tokens: u64,
    pub(super) at: Time,
    pub(super) admissions: u64,
}

/// From the opening to the time in `word`.
#[inline]
fn offset(word: u64, opened: Time) -> Time {
    word.wrapping_sub(opened) & TIME
}

#[inline]
fn tokens(word: u64) -> u64 {
    (word / TOKEN) & MOST
}

impl Lane {
    pub(super) fn closed() -> Self {
        let [word, opened, owed, count, period, burst] =
            [CLOSED, 0, 0, 0, 1, 0].map(AtomicU64::new);
        Self { word, opened, owed, count, period, burst }
    }

    #[inline(always)]
    pub(super) fn try_take(
        &self,
        now: Time,
        cost: u64,
        seen: &mut impl FnMut(&Bucket, Time),
    ) -> Result<(), Miss> {
        let mut word = self.word.load(Acquire);
        loop {
            let opened = self.opened.load(Acquire);
            let open_for = now.wrapping_sub(opened);
            if word >= CLOSED || open_for > TIME {
                return Err(Miss::Undecided);
            }
            let [count, period, burst] =
                [&self.count, &self.period, &self.burst].map(|n| n.load(Acquire));
            let (full_at, taken) = (offset(word, opened), tokens(word));
            let owed = if full_at == 0 { self.owed.load(Acquire) } else { 0 };
            // Time starts afresh from the time in the word, so a clock that is behind it earns
            // nothing.
            let mut bucket = Bucket::owing(Rate { count, period, burst }, owed.into());
            bucket.take(0, taken);
            let since = open_for.saturating_sub(full_at);

            let next = if bucket.is_full(since) && cost <= burst.min(MOST) {
                (word & CLOSED) + ADMISSION + cost * TOKEN + (now & TIME)
            } else if bucket.fits(0, cost) && cost <= MOST - taken {
                word + ADMISSION + cost * TOKEN
            } else if taken == 0 && !bucket.fits(since, cost) && self.word.load(Acquire) == word {
                seen(&bucket, since);
                return Err(bucket.shortage(since, cost));
            } else {
                return Err(Miss::Undecided);
            };
            match self.word.compare_exchange_weak(word, next, AcqRel, Acquire) {
                Ok(_) => {
                    bucket.take(since, cost);
                    seen(&bucket, since);
                    return Ok(());
                }
                Err(changed) => word = changed,
            }
        }
    }

    /// Lends out `bucket` as it is `now`, unless its debt is too large for a word.
    pub(super) fn open(&self, loan: &mut Loan, bucket: &Bucket, now: Time) {
        let Ok(owed) = bucket.owed(now).try_into() else { return };
        let Rate { count, period, burst } = bucket.rate;
        self.opened.store(now, Release);
        self.owed.store(owed, Release);
        self.count.store(count, Release);
        self.period.store(period, Release);
        self.burst.store(burst, Release);
        self.word.store(loan.first_count * ADMISSION + (now & TIME), Release);
        loan.open = true;
    }

    #[inline]
    pub(super) fn close(&self, loan: &mut Loan) -> Option<Taken> {
        if !std::mem::take(&mut loan.open) {
            return None;
        }
        let (word, opened) = (self.word.swap(CLOSED, AcqRel), self.opened.load(Acquire));
        let admissions = word / ADMISSION - loan.first_count;
        loan.first_count = (word / ADMISSION + 1) % MOST;
        Some(Taken { tokens: tokens(word), at: opened + offset(word, opened), admissions })
    }
}
