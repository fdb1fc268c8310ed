//! The running limits of a file, and the step from one file to the next.
//!
//! A reload builds a whole new registry beside the old one, which can fail without changing anything.
//! Only then does it touch the limiters that the two share.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;

use super::entry::Entry;
use super::file::check;
use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::matching::source::AppValues;
use super::reader::Reader;
use super::selector::{MatchedLimit, Matcher};
use super::shared;
use crate::layer::policy::{OnRefusal, Policy};
use crate::limit::interface::{Limit, drain};
use crate::limit::observe::Kind;

pub(crate) struct Registry {
    pub(crate) config: Arc<LimitsConfig>,
    /// A limit is made when it is first needed.
    pub(crate) entries: BTreeMap<(Kind, String), Entry>,
    pub(super) values: AppValues,
    pub(super) on_refusal: Option<OnRefusal>,
    pub(super) store: shared::Store,
    /// What the layers from `limits.layer()` follow, once there is one.
    pub(super) live_policy: Option<Arc<ArcSwap<Policy>>>,
    matcher: Option<Arc<Matcher>>,
    /// Limits that reloads have removed. Requests that still wait for one keep it alive.
    retired: Vec<Weak<dyn Limit>>,
    is_draining: bool,
}

/// A reload that can no longer fail.
pub(super) struct Reload {
    old: Registry,
    config: Arc<LimitsConfig>,
    /// The limits that keep their state, and the readers for those that code has by name.
    kept: Vec<((Kind, String), Entry, Option<Reader>)>,
    policy: Option<Arc<Policy>>,
}

impl Registry {
    pub(super) fn new(config: LimitsConfig) -> Self {
        Self {
            config: Arc::new(config),
            entries: BTreeMap::new(),
            values: AppValues::default(),
            on_refusal: None,
            store: shared::Store::default(),
            live_policy: None,
            matcher: None,
            retired: Vec::new(),
            is_draining: false,
        }
    }

    pub(crate) fn entry(&mut self, kind: Kind, name: &str) -> Result<&mut Entry, Fault> {
        let (file, id) = (&self.config.file, (kind, name.to_owned()));
        if !self.entries.contains_key(&id) {
            let section = file
                .section(kind, name)
                .ok_or_else(|| self.unknown(kind, name))?;
            let reader = Reader::new(&self.config, kind, name, &self.values)?;
            let entry = Entry::new((file, &mut self.store), name, section, reader)?;
            if self.is_draining {
                // Nothing is in flight in a new limit, so there is nothing to await.
                drop(drain(vec![entry.limit().clone()]));
            }
            self.entries.insert(id.clone(), entry);
        }
        Ok(self.entries.get_mut(&id).expect("it has just been made"))
    }

    /// Makes every later limit start drained, and returns those that the caller must drain.
    pub(super) fn start_draining(&mut self) -> Vec<Arc<dyn Limit>> {
        self.is_draining = true;
        let current = self.entries.values().map(|entry| entry.limit().clone());
        current
            .chain(self.retired.iter().filter_map(Weak::upgrade))
            .collect()
    }

    fn unknown(&self, kind: Kind, name: &str) -> Fault {
        let sections = self.config.file.sections().take(20);
        let known: Vec<_> = sections
            .map(|(kind, name, _)| format!("[{}.{name}]", kind.label()))
            .collect();
        let known = if known.is_empty() {
            "none".into()
        } else {
            known.join(", ")
        };
        let name: String = name.escape_debug().take(80).collect();
        Fault::new(
            &[],
            format!(
                "there is no [{}.{name}]; the known limits are: {known}",
                kind.label()
            ),
        )
    }

    /// Checks that every value which the file names is registered, and makes no limiter.
    fn check_values(&self) -> Result<(), Fault> {
        let (file, mut matched) = (&self.config.file, Vec::new());
        for (kind, name, _) in file.sections() {
            let reader = Arc::new(Reader::new(&self.config, kind, name, &self.values)?);
            matched.push(MatchedLimit {
                kind,
                name: name.into(),
                reader,
            });
        }
        Matcher::new(file, matched, &self.values).map(drop)
    }

    /// Makes every limit that has a `match`, and the policy that applies them.
    pub(super) fn build_policy(&mut self) -> Result<Arc<Policy>, Fault> {
        let (config, mut limits) = (self.config.clone(), Vec::new());
        for (kind, name, section) in config.file.sections() {
            if section.matches.is_none() {
                Reader::new(&config, kind, name, &self.values)?;
                continue;
            }
            let entry = self.entry(kind, name)?;
            let matched = MatchedLimit {
                kind,
                name: name.into(),
                reader: entry.reader.load_full(),
            };
            limits.push((entry.rule(kind, section), matched));
        }
        limits.sort_by_key(|(rule, _)| Policy::order(rule));
        let (rules, limits) = limits.into_iter().unzip();
        let matcher =
            self.matcher
                .insert(Arc::new(Matcher::new(&config.file, limits, &self.values)?));
        let mut policy = Policy::new(rules, Some(matcher.clone()));
        policy.on_refusal = self.on_refusal.clone();
        Ok(Arc::new(policy))
    }

    #[cfg(feature = "admin")]
    pub(crate) fn check_registered(&self, name: &str) -> Result<(), String> {
        self.values.get(name).map(drop)
    }

    #[cfg(feature = "admin")]
    pub(crate) fn matcher(&mut self) -> Result<Arc<Matcher>, Fault> {
        if self.matcher.is_none() {
            self.build_policy()?;
        }
        Ok(self.matcher.clone().expect("it has just been built"))
    }

    /// Moves to `config`. The caller must finish the reload once it has released the lock.
    pub(super) fn reload(&mut self, config: Arc<LimitsConfig>) -> Result<Reload, Fault> {
        let (old_file, file) = (&self.config.file, &config.file);
        if self.store.is_open() && old_file.redis != file.redis {
            return Err(Fault::new(&["redis"], check::NOT_LIVE));
        }
        let (mut kept, mut entries) = (Vec::new(), BTreeMap::new());
        for (id @ (kind, name), entry) in &self.entries {
            let (path, mut entry) = ([kind.label(), name], entry.clone());
            let (Some(old), new) = (old_file.section(*kind, name), file.section(*kind, name))
            else {
                continue;
            };
            if let Some(in_code) = &entry.in_code {
                check::change(&path, (old, new), &in_code.lock())?;
            }
            let Some(new) = new else { continue };
            if old.shared != new.shared && old.matches.is_some() && self.live_policy.is_some() {
                return Err(Fault::at(&path, "shared", check::NOT_LIVE));
            } else if old.shared != new.shared || old.key != new.key {
                continue;
            }
            let mut reader = Some(Reader::new(&config, *kind, name, &self.values)?);
            if let Some(reader) = reader.take_if(|_| entry.in_code.is_none()) {
                entry.reader = Arc::new(ArcSwap::from_pointee(reader));
                entry.follow_show_keys(new);
            }
            entries.insert(id.clone(), entry.clone());
            kept.push((id.clone(), entry, reader));
        }
        let removed = self
            .entries
            .iter()
            .filter(|(id, _)| !entries.contains_key(id));
        let mut retired: Vec<_> = removed
            .map(|(_, entry)| Arc::downgrade(entry.limit()))
            .collect();
        retired.extend(
            self.retired
                .iter()
                .filter(|limit| limit.strong_count() > 0)
                .cloned(),
        );
        let mut next = Self {
            config: config.clone(),
            entries,
            values: self.values.clone(),
            on_refusal: self.on_refusal.clone(),
            store: self.store.clone(),
            live_policy: self.live_policy.clone(),
            matcher: None,
            retired,
            is_draining: self.is_draining,
        };
        let policy = match self.live_policy {
            Some(_) => Some(next.build_policy()?),
            None => next.check_values().map(|()| None)?,
        };
        Ok(Reload {
            old: std::mem::replace(self, next),
            config,
            kept,
            policy,
        })
    }
}

impl Reload {
    /// This logs and wakes waiters, so it must not run under the registry's lock.
    pub(super) fn finish(self) {
        let (old_file, file) = (&self.old.config.file, &self.config.file);
        for ((kind, name), entry, reader) in self.kept {
            if let (Some(old), Some(new)) =
                (old_file.section(kind, &name), file.section(kind, &name))
            {
                entry.tune(file, old, new);
            }
            if let Some(reader) = reader {
                entry.reader.store(Arc::new(reader));
            }
        }
        if let (Some(live), Some(policy)) = (&self.old.live_policy, self.policy) {
            live.store(policy);
        }
    }
}
