//! Counts the keys that a limit refuses most, in about 64 KiB.
//!
//! This is Homem and Carvalho's Filtered Space-Saving. A few keys are counted exactly. All others
//! share a table of counters, and a key moves up once its counter passes that of the least counted key.

use std::time::Duration;

use tokio::time::Instant;

use crate::key::{Fingerprint, Fingerprinter, Key};

/// The parts of a key share this many bytes.
pub(super) const MAX_TEXT: usize = 96;
const COUNTED_KEYS: usize = 160;
const SHARED_COUNTERS: usize = 8192;
const HALF_LIFE: Duration = Duration::from_secs(600);

pub(crate) struct TopKeys {
    fingerprints: Fingerprinter,
    /// In step with `entries`, and apart from them so that a search reads little memory.
    ids: Vec<Fingerprint>,
    entries: Vec<CountedKey>,
    shared: Box<[u32]>,
    /// No entry has a lower estimate.
    least: u32,
    halved: Instant,
}

struct CountedKey {
    /// The refusals since the key moved up.
    count: u32,
    /// At most this many came before.
    earlier: u32,
    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    text: Vec<String>,
    #[cfg_attr(not(feature = "admin"), expect(dead_code))]
    key: Key,
}

impl CountedKey {
    fn estimate(&self) -> u32 {
        self.count.saturating_add(self.earlier)
    }
}

impl TopKeys {
    pub(super) fn new() -> Self {
        Self {
            fingerprints: Fingerprinter::new(),
            ids: Vec::new(),
            entries: Vec::new(),
            shared: vec![0; SHARED_COUNTERS].into(),
            least: 0,
            halved: Instant::now(),
        }
    }

    /// Counts a refusal, unless that needs the key's `text` and it is `None`. Returns whether it did.
    pub(super) fn count(&mut self, key: Key, text: Option<Vec<String>>) -> bool {
        self.fade();
        let id = self.fingerprints.of(key);
        let counter = |id: Fingerprint| id.get() as usize % SHARED_COUNTERS;
        if let Some(index) = self.ids.iter().position(|&known| known == id) {
            self.entries[index].count = self.entries[index].count.saturating_add(1);
            return true;
        }
        let earlier = self.shared[counter(id)];
        let is_full = self.entries.len() == COUNTED_KEYS;
        let mut to_evict = None;
        if is_full && earlier >= self.least {
            to_evict = (0..COUNTED_KEYS).min_by_key(|&index| self.entries[index].estimate());
            self.least = to_evict.map_or(0, |index| self.entries[index].estimate());
        }
        if is_full && earlier < self.least {
            self.shared[counter(id)] += 1;
            return true;
        }
        let Some(text) = text else { return false };
        if let Some(index) = to_evict {
            let slot = counter(self.ids.swap_remove(index));
            let evicted = self.entries.swap_remove(index);
            self.shared[slot] = self.shared[slot].max(evicted.estimate());
        }
        self.ids.push(id);
        self.entries.push(CountedKey {
            count: 1,
            earlier,
            text,
            key,
        });
        true
    }

    fn fade(&mut self) {
        let halvings = self.halved.elapsed().as_secs() / HALF_LIFE.as_secs();
        if halvings == 0 {
            return;
        }
        self.halved += Duration::from_secs(halvings * HALF_LIFE.as_secs());
        let halve = |count: &mut u32| *count = (u64::from(*count) >> halvings.min(32)) as u32;
        self.shared.iter_mut().for_each(halve);
        for index in (0..self.entries.len()).rev() {
            let CountedKey { count, earlier, .. } = &mut self.entries[index];
            halve(count);
            halve(earlier);
            if self.entries[index].count == 0 {
                self.ids.swap_remove(index);
                self.entries.swap_remove(index);
            }
        }
        self.least = 0;
    }

    /// The keys that are listed with this text. There can be several, because a long text is cut.
    #[cfg(feature = "admin")]
    pub(crate) fn shown_as(&self, text: &[String]) -> Vec<Key> {
        let entries = self.entries.iter().filter(|entry| entry.text == text);
        entries.map(|entry| entry.key).collect()
    }

    /// The most refused keys first, each with the refusals that are certainly its own.
    #[cfg(feature = "admin")]
    pub(crate) fn list(&mut self) -> Vec<(Vec<String>, u64)> {
        self.fade();
        let mut list: Vec<_> = self
            .entries
            .iter()
            .map(|e| (e.text.clone(), u64::from(e.count)))
            .collect();
        list.sort_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        list
    }
}
