//! A bucket in one atomic word, so that requests without a key rarely take a lock.
//!
//! The holder of the lock *opens* the word on a copy of the bucket. The word then records when
//! that bucket was last found full, and how many tokens have been taken since. That is exact for
//! every request that needs none of the refill since then. Any other request takes the lock, which
//! closes the word and charges what was taken to the real bucket.
//!
//! # Memory ordering
//!
//! Opening writes the other fields and then the word, with `Release`. A reader loads the word with
//! `Acquire` first, so it sees fields that are at least as new. They might be newer, from a later
//! opening. But each field is stored with `Release` after the word was closed, so a reader that
//! loads a newer field with `Acquire` also sees that the word has changed. Its compare-and-swap or
//! its second load then fails, and it starts again. No opening repeats the word of the one before.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::state::bucket::Bucket;
use crate::limit::decision::Reply;
use crate::limit::grant::{ChargedAt, Kinds, Receipt};
use crate::quota::value::Rate;
use crate::sync::AtomicU64;
use crate::time::{Nanos, Time};

/// The word's low half is the low half of the time when the bucket was last found full, or else of
/// the opening. Above it are 16 bits of tokens taken since, and a 16-bit running count of
/// admissions.
const TIME: u64 = u32::MAX as u64;
const TOKEN: u64 = 1 << 32;
const ADMISSION: u64 = 1 << 48;
const MOST: u64 = u16::MAX as u64;
/// The largest count, so that a count which is about to overflow closes the word.
const CLOSED: u64 = MOST * ADMISSION;

pub(super) struct AtomicBucket {
    word: AtomicU64,
    // These change only while the word is `CLOSED`.
    opened: AtomicU64,
    owed: AtomicU64,
    count: AtomicU64,
    period: AtomicU64,
    burst: AtomicU64,
    /// With the word's count of admissions, it gives a receipt's serial number.
    serial_offset: AtomicU64,
}

/// What the holder of the lock remembers about the word.
#[derive(Default)]
pub(super) struct Opening {
    open: bool,
    first_count: u64,
}

/// What happened while the word was open. `tokens` must be charged `at` that time.
pub(super) struct WordTally {
    pub(super) tokens: u64,
    pub(super) at: Time,
    pub(super) admissions: u64,
}

/// From the opening to the time in `word`.
#[inline]
fn offset(word: u64, opened: u64) -> Nanos {
    Nanos(word.wrapping_sub(opened) & TIME)
}

#[inline]
fn tokens(word: u64) -> u64 {
    (word / TOKEN) & MOST
}

pub(super) enum LockFreeTake {
    Granted,
    /// The tokens come after this long.
    Short(Nanos),
    /// Only the lock can tell. Nothing has changed.
    Undecided,
}

impl AtomicBucket {
    pub(super) fn closed() -> Self {
        let zero = || AtomicU64::new(0);
        Self {
            word: AtomicU64::new(CLOSED),
            opened: zero(),
            owed: zero(),
            count: zero(),
            period: AtomicU64::new(1),
            burst: zero(),
            serial_offset: zero(),
        }
    }

    #[inline]
    pub(super) fn try_take(
        &self,
        now: Time,
        cost: u64,
        wants_levels: bool,
        reply: &mut Reply,
    ) -> LockFreeTake {
        let mut word = self.word.load(Acquire);
        loop {
            let opened = self.opened.load(Acquire);
            let open_for = now.0.wrapping_sub(opened);
            if word >= CLOSED || open_for > TIME {
                return LockFreeTake::Undecided;
            }
            let rate = Rate {
                count: self.count.load(Acquire),
                period: Nanos(self.period.load(Acquire)),
                burst: self.burst.load(Acquire),
            };
            let full_at = offset(word, opened);
            let taken = tokens(word);
            let owed = if full_at == Nanos::ZERO {
                self.owed.load(Acquire)
            } else {
                0
            };
            // Time starts afresh from the time in the word, so a clock that is behind it earns
            // nothing.
            let mut bucket = Bucket::owing(rate, Time::EPOCH, owed.into());
            bucket.take(Time::EPOCH, taken);
            let since = Time(open_for) - full_at;

            let next = if bucket.is_full(since) && cost <= rate.burst.min(MOST) {
                (word & CLOSED) + ADMISSION + cost * TOKEN + (now.0 & TIME)
            } else if bucket.fits(Time::EPOCH, cost) && cost <= MOST - taken {
                word + ADMISSION + cost * TOKEN
            } else if taken == 0 && !bucket.fits(since, cost) && self.word.load(Acquire) == word {
                return match bucket.due(since, cost) {
                    Some(due) => LockFreeTake::Short(due - since),
                    None => LockFreeTake::Undecided,
                };
            } else {
                return LockFreeTake::Undecided;
            };
            let serial = self
                .serial_offset
                .load(Acquire)
                .wrapping_add(next / ADMISSION);
            match self.word.compare_exchange_weak(word, next, AcqRel, Acquire) {
                Ok(_) => {
                    let until_full = bucket.take_alone(since, cost);
                    if wants_levels {
                        reply.levels.push(bucket.level(since, cost));
                    }
                    reply.grant.tokens = Some(Receipt {
                        cost,
                        at: ChargedAt::new(now, serial, Kinds::BUCKETS),
                        until_full,
                        ..Receipt::default()
                    });
                    return LockFreeTake::Granted;
                }
                Err(changed) => word = changed,
            }
        }
    }

    /// Opens on `bucket` as it is `now`, unless its debt is too large for a word. Receipts are
    /// numbered on from `last_serial`.
    pub(super) fn open(&self, opening: &mut Opening, bucket: &Bucket, now: Time, last_serial: u64) {
        let Ok(owed) = bucket.owed(now).try_into() else {
            return;
        };
        let rate = bucket.rate;
        self.opened.store(now.0, Release);
        self.owed.store(owed, Release);
        self.count.store(rate.count, Release);
        self.period.store(rate.period.0, Release);
        self.burst.store(rate.burst, Release);
        self.serial_offset
            .store(last_serial.wrapping_sub(opening.first_count), Release);
        self.word
            .store(opening.first_count * ADMISSION + (now.0 & TIME), Release);
        opening.open = true;
    }

    pub(super) fn close(&self, opening: &mut Opening) -> Option<WordTally> {
        if !std::mem::take(&mut opening.open) {
            return None;
        }
        let word = self.word.swap(CLOSED, AcqRel);
        let opened = self.opened.load(Acquire);
        let admissions = word / ADMISSION - opening.first_count;
        opening.first_count = (word / ADMISSION + 1) % MOST;
        Some(WordTally {
            tokens: tokens(word),
            at: Time(opened) + offset(word, opened),
            admissions,
        })
    }
}
