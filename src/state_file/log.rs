//! What the file holds of one limit: a header, and pages of the keys that have changed, oldest first.
//!
//! Appending costs only as much as has changed. Once most records are out of date, a *rewrite* appends every
//! live key again, a few shards with each save, and then deletes the pages from before it.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;

use crate::clock::{Clock, system_time};
use crate::error::BoxError;
use crate::key::{Fingerprinter, Key};
use crate::quota::value::Quota;
use crate::rate::shard::SHARDS;
use crate::rate::shards::RateCore;
use crate::rate::state::record::{Page, Resumption};
use crate::time::Time;

const KEYS_PER_PAGE: usize = 1000;
/// A save tidies at least this many keys, and half as many as the last one wrote, so that a rewrite keeps pace.
const KEYS_PER_SAVE: usize = 16_000;

/// A limit that asks for its log.
pub(crate) struct Applicant {
    pub(crate) identity: Identity,
    /// A limit that code attaches by name keeps its counts under another key, as it does in a reload.
    pub(crate) takes_any_key: bool,
    pub(crate) quota: Quota,
    /// The keys that have a quota of their own.
    pub(crate) overrides: Vec<(Key, Quota)>,
}

/// Which limit a log belongs to.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) name: String,
    /// The sources of its key in the limits file. A limiter that code has made has `None`.
    pub(crate) key: Option<Vec<String>>,
}

/// Users have stored this type, so any change to it makes a new format.
#[derive(Serialize, Deserialize)]
pub(super) struct Header {
    pub(super) identity: Identity,
    secret: [u128; 3],
    /// One moment, on the limiter's clock and on the system's. The other times are on the limiter's.
    pub(super) saved_at: (u64, u64),
    /// When nothing in the pages will count any more.
    expiry: u64,
    paused_until: u64,
    /// How many the pages hold.
    pub(super) records: usize,
}

pub(super) struct Log {
    pub(super) header: Header,
    /// `None` unless this process uses the limit.
    writer: Option<Writer>,
}

struct Writer {
    core: Arc<RateCore>,
    /// The limiter reads the clock of its runtime, which a test may have paused.
    runtime: Option<Handle>,
    next_page: u64,
    next_shard: usize,
    keys_to_tidy: usize,
    rewrite: Option<Rewrite>,
    /// The last page that was written for the callers without a key.
    keyless: Vec<u8>,
}

struct Rewrite {
    first_page: u64,
    records_before: usize,
    reshards: usize,
}

/// What one save changes in a log, besides its header.
#[derive(Default)]
pub(super) struct Update {
    pub(super) pages: Vec<(u64, Vec<u8>)>,
    pub(super) delete_before: u64,
    /// Nobody uses the limiter any more, so this is its last update.
    pub(super) is_last: bool,
}

impl Update {
    pub(super) fn has_changes(&self) -> bool {
        self.is_last || self.delete_before > 0 || !self.pages.is_empty()
    }
}

impl Header {
    pub(super) fn new(identity: Identity) -> Self {
        Self {
            identity,
            secret: Fingerprinter::new().0,
            saved_at: (0, 0),
            expiry: 0,
            paused_until: 0,
            records: 0,
        }
    }

    /// What the clock of the limiter that saved this would read now. If the system's has gone back, no time has passed.
    fn now(&self) -> Time {
        Time(self.saved_at.0) + (system_time() - Time(self.saved_at.1))
    }
}

impl Log {
    pub(super) fn new(header: Header) -> Self {
        Self {
            header,
            writer: None,
        }
    }

    pub(super) fn core(&self) -> Option<&Arc<RateCore>> {
        Some(&self.writer.as_ref()?.core)
    }

    pub(super) fn is_abandoned(&self) -> bool {
        self.core().is_some_and(|core| Arc::strong_count(core) == 1)
    }

    /// A limit that is not in use may come back, so its log stays for as long as anything in it counts.
    pub(super) fn has_expired(&self) -> bool {
        self.writer.is_none() && self.header.now() >= Time(self.header.expiry)
    }

    pub(super) fn detach(&mut self) {
        self.writer = None;
    }

    pub(super) fn belongs_to(&self, applicant: &Applicant) -> bool {
        let (ours, theirs) = (&self.header.identity, &applicant.identity);
        let has_key = ours.key == theirs.key || (applicant.takes_any_key && ours.key.is_some());
        ours.name == theirs.name && has_key && !self.has_expired()
    }

    /// Makes a limiter that carries on from `pages`, which come newest first.
    pub(super) fn attach(
        &mut self,
        applicant: Applicant,
        pages: impl Iterator<Item = Result<(u64, Page), BoxError>>,
    ) -> Result<Arc<RateCore>, BoxError> {
        let mut core = RateCore::new(applicant.quota, Clock::for_rates());
        core.common.fingerprints = Fingerprinter(self.header.secret);
        let by_fingerprint = |&(key, quota)| (Some(core.common.fingerprints.of(key)), quota);
        let overrides: FxHashMap<_, _> = applicant.overrides.iter().map(by_fingerprint).collect();
        let now = core.now();
        let resumption = Resumption {
            theirs: self.header.now(),
            ours: now,
        };
        let mut next_page = 0;
        let mut seen = FxHashSet::default();
        for page in pages {
            let (number, page) = page?;
            next_page = next_page.max(number + 1);
            for (key, state) in page.read(resumption)? {
                if seen.insert(key)
                    && let Some(state) = state
                {
                    core.restore(now, key, state, overrides.get(&key));
                }
            }
        }
        let pause = now.until(resumption.translate(self.header.paused_until));
        if !pause.is_zero() {
            core.pause_all(pause);
        }
        let core = Arc::new(core);
        self.header.identity = applicant.identity;
        self.writer = Some(Writer {
            core: core.clone(),
            runtime: Handle::try_current().ok(),
            next_page,
            next_shard: 0,
            keys_to_tidy: 0,
            rewrite: None,
            keyless: Vec::new(),
        });
        // The old pages are on another limiter's clock.
        self.start_over();
        Ok(core)
    }

    /// Makes the next save replace all pages at once.
    pub(super) fn start_over(&mut self) {
        if let Some(writer) = &mut self.writer {
            writer.start_rewrite(&self.header);
            writer.keys_to_tidy = usize::MAX;
            self.header.expiry = 0;
        }
    }

    /// Takes the limiter's changes. If they do not reach the file, call [`start_over`](Self::start_over).
    pub(super) fn update(&mut self) -> Result<Option<Update>, postcard::Error> {
        let is_last = self.is_abandoned();
        let Some(writer) = &mut self.writer else {
            return Ok(None);
        };
        let runtime = writer.runtime.clone();
        let _entered = runtime.as_ref().map(Handle::enter);
        let update = writer.update(&mut self.header)?;
        Ok(Some(Update { is_last, ..update }))
    }
}

impl Writer {
    fn start_rewrite(&mut self, header: &Header) {
        self.next_shard = 0;
        self.keyless.clear();
        self.rewrite = Some(Rewrite {
            first_page: self.next_page,
            records_before: header.records,
            reshards: self.core.reshards(),
        });
    }

    /// Goes on round the shards, and returns whether it has come to the end.
    fn tidy(&mut self, now: Time) -> bool {
        let mut keys = 0;
        while self.next_shard < SHARDS && keys < self.keys_to_tidy {
            keys += self.core.tidy(self.next_shard, now, self.rewrite.is_some());
            self.next_shard += 1;
        }
        self.next_shard %= SHARDS;
        self.next_shard == 0
    }

    fn update(&mut self, header: &mut Header) -> Result<Update, postcard::Error> {
        let now = self.core.now();
        header.saved_at = (now.0, system_time().0);
        if self.rewrite.is_none() && header.records > 2 * self.core.keys() + 1 {
            self.start_rewrite(header);
        }
        let mut keys = Vec::new();
        let has_come_round = loop {
            let has_come_round = self.tidy(now);
            keys.extend(self.core.take_changes().into_iter().map(Some));
            // Keys that have moved to another shard may have slipped past.
            match &self.rewrite {
                Some(rewrite) if rewrite.reshards != self.core.reshards() => {
                    self.start_rewrite(header)
                }
                _ => break has_come_round,
            }
        };
        self.keys_to_tidy = KEYS_PER_SAVE.max(keys.len() / 2);

        let mut encode = |keys: &[_]| {
            let mut page = Page::default();
            for &key in keys {
                self.core.copy_to(&mut page, now, key);
            }
            header.expiry = header.expiry.max(page.expiry.0);
            postcard::to_allocvec(&page)
        };
        let pages = keys.chunks(KEYS_PER_PAGE).map(&mut encode);
        let mut pages: Vec<_> = pages.collect::<Result<_, _>>()?;
        header.records += keys.len();
        // These callers take no lock, so only a comparison tells whether they have been here.
        let keyless = encode(&[None])?;
        if keyless != self.keyless {
            self.keyless = keyless.clone();
            pages.push(keyless);
            header.records += 1;
        }
        header.paused_until = self.core.paused_until().0;

        let mut update = Update {
            pages: (self.next_page..).zip(pages).collect(),
            ..Update::default()
        };
        self.next_page += update.pages.len() as u64;
        if let Some(rewrite) = self.rewrite.take_if(|_| has_come_round) {
            update.delete_before = rewrite.first_page;
            header.records -= rewrite.records_before;
        }
        Ok(update)
    }
}
