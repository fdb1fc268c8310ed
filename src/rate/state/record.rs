//! Keys as a state file holds them.
//!
//! Users have stored these types, in postcard's encoding, so any change to them makes a new format. They leave
//! out what ends with a process: waiters, the serial numbers of receipts, and what a provider has taught.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::bucket::Bucket;
use super::key::KeyState;
use super::meter::Meter;
use super::meters::Meters;
use super::window::Window;
use crate::key::Fingerprint;
use crate::quota::value::{Part, Quota, Span};
use crate::time::{Nanos, Time};

/// Some keys of one limit. Its times are those of the limiter that wrote it.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Page {
    /// The texts of the quotas that its meters count under.
    parts: Vec<String>,
    /// The fingerprint 0 stands for the callers without a key. A key without a record has used nothing.
    keys: Vec<([u8; 8], Option<Record>)>,
    #[serde(skip)]
    positions: FxHashMap<Part, usize>,
    /// When nothing on this page will count any more.
    #[serde(skip)]
    pub(crate) expiry: Time,
}

#[derive(Serialize, Deserialize)]
struct Record {
    meters: MetersRecord,
    extras: Option<Box<ExtrasRecord>>,
}

#[derive(Serialize, Deserialize)]
struct ExtrasRecord {
    keep_until: u64,
    locked_until: u64,
    kept: Option<MetersRecord>,
}

#[derive(Serialize, Deserialize)]
struct MetersRecord {
    /// Each with the position of its quota in the page's `parts`.
    all: SmallVec<[(usize, Used); 1]>,
    present: u8,
    parked: u8,
    on_plan: bool,
    paused_until: u64,
}

#[derive(Serialize, Deserialize)]
enum Used {
    Mark(u128),
    /// Each expiry with its tokens.
    Charges(SmallVec<[(u64, u64); 1]>),
}

type SavedKey = (Option<Fingerprint>, Option<KeyState>);

/// One moment, on the clock of the limiter that wrote a page and on that of the one which reads it.
#[derive(Clone, Copy)]
pub(crate) struct Resumption {
    pub(crate) theirs: Time,
    pub(crate) ours: Time,
}

impl Resumption {
    /// A time that has passed becomes the epoch.
    pub(crate) fn translate(self, time: u64) -> Time {
        match Time(time) - self.theirs {
            Nanos::ZERO => Time::EPOCH,
            ahead => (self.ours + ahead).min(Time::END),
        }
    }

    /// A calendar period keeps its end, unless the date has since been set back by whole periods.
    fn expiry_in(self, span: Span, expiry: u64) -> Time {
        let translated = self.translate(expiry);
        match span {
            Span::Calendar(calendar) if translated > Time::EPOCH && self.theirs > self.ours => {
                Time(expiry).min(calendar.period_at(translated - Nanos(1)).end)
            }
            Span::Calendar(_) if translated > Time::EPOCH => Time(expiry),
            _ => translated,
        }
    }
}

impl Page {
    pub(crate) fn add(&mut self, now: Time, key: Option<Fingerprint>, state: Option<&KeyState>) {
        let in_use = state.filter(|state| !state.is_idle(now));
        let record = in_use.map(|state| self.record(now, state));
        self.keys
            .push((key.map_or(0, u64::from).to_le_bytes(), record));
    }

    fn record(&mut self, now: Time, state: &KeyState) -> Record {
        let extras = state.extras.as_ref().map(|extras| {
            self.expiry = self.expiry.max(extras.locked_until).max(extras.keep_until);
            Box::new(ExtrasRecord {
                keep_until: extras.keep_until.0,
                locked_until: extras.locked_until.0,
                kept: extras.kept.as_ref().map(|kept| self.meters(now, kept)),
            })
        });
        Record {
            meters: self.meters(now, &state.meters),
            extras,
        }
    }

    fn meters(&mut self, now: Time, meters: &Meters) -> MetersRecord {
        self.expiry = self
            .expiry
            .max(meters.full_at(now))
            .max(meters.paused_until());
        let record = |meter: &Meter| {
            let used = match meter {
                Meter::Bucket(bucket) => Used::Mark(bucket.mark),
                Meter::Window(window) => {
                    Used::Charges(window.charges().map(|(at, cost)| (at.0, cost)).collect())
                }
                Meter::Provider(_) => return None,
            };
            Some((self.position_of(meter.part()?), used))
        };
        let all: SmallVec<_> = meters.all.iter().filter_map(record).collect();
        let providers = (meters.all.len() - all.len()) as u8;
        MetersRecord {
            all,
            present: meters.present - providers,
            parked: meters.parked,
            on_plan: meters.on_plan,
            paused_until: meters.paused_until().0,
        }
    }

    fn position_of(&mut self, part: Part) -> usize {
        *self.positions.entry(part).or_insert_with(|| {
            self.parts.push(Quota::of(part).to_string());
            self.parts.len() - 1
        })
    }

    /// Its keys, the newest record first.
    pub(crate) fn read(&self, resumption: Resumption) -> Result<Vec<SavedKey>, String> {
        let quotas = self.parts.iter().map(|text| text.parse::<Quota>());
        let quotas: Vec<_> = quotas.collect::<Result<_, _>>().map_err(|error| error.0)?;
        let read = |(key, record): &([u8; 8], Option<Record>)| {
            let state = match record {
                Some(record) => Some(record.read(&quotas, resumption)?),
                None => None,
            };
            Some((Fingerprint::new(u64::from_le_bytes(*key)), state))
        };
        let keys = self.keys.iter().rev().map(read).collect::<Option<_>>();
        keys.ok_or_else(|| "a key's record is damaged".into())
    }
}

impl Record {
    fn read(&self, quotas: &[Quota], resumption: Resumption) -> Option<KeyState> {
        let mut state = KeyState::new(self.meters.read(quotas, resumption)?, self.meters.on_plan);
        if let Some(record) = &self.extras {
            let extras = state.extras.insert(Box::default());
            extras.keep_until = resumption.translate(record.keep_until);
            extras.locked_until = resumption.translate(record.locked_until);
            if let Some(kept) = &record.kept {
                extras.kept = Some(kept.read(quotas, resumption)?);
            }
        }
        Some(state)
    }
}

impl MetersRecord {
    fn read(&self, quotas: &[Quota], resumption: Resumption) -> Option<Meters> {
        let meter = |(position, used): &(usize, Used)| match (quotas.get(*position)?.parts(), used)
        {
            (&[Part::Bucket(rate)], &Used::Mark(mark)) => {
                let owed = Bucket { rate, mark }.owed(resumption.theirs);
                Some(Meter::Bucket(Bucket::owing(rate, resumption.ours, owed)))
            }
            (&[Part::Window(rule)], Used::Charges(charges)) => {
                let mut window = Window::new(rule);
                for &(expiry, cost) in charges {
                    let expiry = resumption.expiry_in(rule.span, expiry);
                    if expiry > resumption.ours && cost > 0 {
                        window.take_until(expiry, cost);
                    }
                }
                Some(Meter::Window(window))
            }
            _ => None,
        };
        let mut meters: Meters = self.all.iter().map(meter).collect::<Option<_>>()?;
        let counted = self.present.checked_add(self.parked)?;
        if usize::from(self.present) > Quota::MAX_PARTS || usize::from(counted) > self.all.len() {
            return None;
        }
        meters.present = self.present;
        meters.parked = self.parked;
        meters.paused_until = resumption.translate(self.paused_until);
        Some(meters)
    }
}
