//! One section of the file, as a running limit.

use std::any::Any;
use std::sync::Arc;

use arc_swap::ArcSwap;
use http::request::Parts;
use parking_lot::Mutex;

use super::file::fault::Fault;
use super::file::schema::{File, Section};
use super::file::values::Cost;
use super::matching::source::Facts;
use super::reader::Reader;
use super::shared;
use super::top_keys::{MAX_TEXT, TopKeys};
use crate::bulkhead::limiter::{Bulkhead, Size};
use crate::http::path::Prefixes;
use crate::http::response::{self, Counted};
use crate::layer::builder::conflicts::{Conflict, Setting};
use crate::layer::rule::{self, Origin, Rule, wait_nanos};
use crate::limit::interface::{DEFAULT_MAX_KEYS, Limit};
use crate::limit::observe::Kind;
use crate::rate::limiter::RateLimiter;

/// Clones share the limit. What a reload may change under running layers is behind a pointer.
#[derive(Clone)]
pub(crate) struct Entry {
    /// It has the limiter, its queue and its switches, but none of the file's other settings.
    base: Rule,
    pub(crate) reader: Arc<ArcSwap<Reader>>,
    pub(crate) top_keys: Option<Arc<Mutex<TopKeys>>>,
    /// The settings that code has added, once it has asked for the limit by name.
    pub(crate) in_code: Option<Arc<Mutex<Vec<Setting>>>>,
}

impl Entry {
    pub(super) fn new(
        (file, store): (&File, &mut shared::Store),
        name: &str,
        section: &Section,
        reader: Reader,
    ) -> Result<Self, Fault> {
        let limit: Arc<dyn Limit> = match (&file.redis, section.size(), section.quota()) {
            (Some(redis), ..) if section.shared => store.limit(redis, name, section)?,
            (_, Some(Size::Fixed(limit)), _) => Arc::new(Bulkhead::new(limit).named(name)),
            (_, Some(Size::Adaptive(range)), _) => Arc::new(Bulkhead::adaptive(range).named(name)),
            #[cfg(feature = "quanta")]
            (.., Some(quota)) if section.fast_clock => {
                Arc::new(RateLimiter::with_fast_clock(quota).named(name))
            }
            (.., Some(quota)) => Arc::new(RateLimiter::new(quota).named(name)),
            (.., None) => unreachable!("the file was checked when it was read"),
        };
        let reader = Arc::new(ArcSwap::from_pointee(reader));
        let mut entry = Self {
            base: Rule::new(limit),
            reader,
            top_keys: None,
            in_code: None,
        };
        entry.follow_show_keys(section);
        entry.tune(file, &Section::default(), section);
        Ok(entry)
    }

    pub(crate) fn limit(&self) -> &Arc<dyn Limit> {
        &self.base.limit.inner
    }

    pub(super) fn follow_show_keys(&mut self, section: &Section) {
        let kept = self.top_keys.take();
        self.top_keys = section
            .show_keys
            .then(|| kept.unwrap_or_else(|| Arc::new(TopKeys::new().into())));
    }

    /// Applies the fields that change under running requests. Setting what is already set does nothing.
    pub(super) fn tune(&self, file: &File, old: &Section, new: &Section) {
        let (rule, limit) = (&self.base, &**self.limit());
        // The way out comes first, so that a limit which is being switched off refuses nobody more.
        // Code can set this and `max_keys` too, and keeps its say until the file's value changes.
        if new.shadow && !old.shadow {
            rule.limit.set(true);
        }
        let any = limit as &dyn Any;
        if let (Some(rate), Some(quota)) = (any.downcast_ref::<RateLimiter>(), new.quota()) {
            rate.set_quota(quota);
        } else if let (Some(bulkhead), Some(size)) = (any.downcast_ref::<Bulkhead>(), new.size()) {
            bulkhead.resize(size, Some(new.reserved));
        } else if let Some(redis) = &file.redis {
            shared::tune(limit, redis, new);
        }
        rule.max_wait
            .set(new.wait.map_or(0, |wait| wait_nanos(wait.0)));
        rule.max_queue
            .set(new.max_queue.unwrap_or(Rule::DEFAULT_MAX_QUEUE));
        if old.max_keys != new.max_keys {
            limit.set_max_keys(new.max_keys.unwrap_or(DEFAULT_MAX_KEYS));
        }
        if old.shadow && !new.shadow {
            rule.limit.set(false);
        }
    }

    /// The rule for `limits.layer()`, which reads requests for it.
    pub(super) fn rule(&self, kind: Kind, section: &Section) -> Rule {
        let mut rule = self.base.clone();
        rule.settings = section.settings();
        let hooks = &mut rule.response;
        (hooks.headers.standard, hooks.headers.x) = (section.headers, section.x_headers);
        let has_app_cost = matches!(
            section.cost.as_ref().map(|cost| &cost.0),
            Some(Cost::App(_))
        );
        hooks.handle = section.handle || (has_app_cost && kind == Kind::Rate);
        hooks.pause = section
            .obey_retry_after
            .and_then(|cap| rule::pause_hook(cap.0, response::pushback));
        hooks.counted = section.count.as_ref().map(|list| Counted {
            http: list.0.iter().flat_map(|one| one.0.http.clone()).collect(),
            grpc: list.0.iter().flat_map(|one| one.0.grpc.clone()).collect(),
        });
        if let Some(length) = section.lock {
            rule.set_lock_out(length.0);
        }
        if let Some(top_keys) = self.top_keys.clone() {
            let (reader, max_len) = (
                self.reader.clone(),
                MAX_TEXT / section.key_sources().count(),
            );
            rule.on_refused =
                rule::hook(move |req| count_refusal(&top_keys, &reader.load(), req, max_len));
        }
        rule
    }

    /// The rule for a layer that code has asked for by name.
    pub(super) fn named_rule(&self, kind: Kind, section: &Section, builder: Arc<Builder>) -> Rule {
        let mut rule = self.rule(kind, section);
        rule.origin = Some(builder);
        let only = section
            .only
            .as_ref()
            .map(|list| list.0.iter().map(|path| &*path.0.0));
        rule.request.only = only.map(Prefixes::new);
        let reading = [
            Setting::Key,
            Setting::Cost,
            Setting::Plan,
            Setting::Priority,
            Setting::Tenant,
        ];
        if reading.iter().any(|&setting| rule.settings.has(setting)) {
            let reader = self.reader.clone();
            rule.request.from_file = Some(Arc::new(move |req, demand| {
                let reader = reader.load();
                reader.read(&Facts::new(req, &reader.client), demand);
            }));
        } else if section.is_by_address_alone() {
            rule.request.address = Some(section.client());
        }
        rule
    }
}

/// The application's closures are foreign code, so the key is read outside the lock.
fn count_refusal(top_keys: &Mutex<TopKeys>, reader: &Reader, req: &Parts, max_len: usize) {
    let facts = Facts::new(req, &reader.client);
    let Ok(Some(key)) = reader.key(&facts) else {
        return;
    };
    let is_counted = top_keys.lock().count(key, None);
    if !is_counted {
        let text = reader.key_texts(&facts, max_len);
        top_keys.lock().count(key, Some(text));
    }
}

/// Follows the builder calls on one layer that code has asked for.
pub(super) struct Builder {
    pub(super) in_code: Arc<Mutex<Vec<Setting>>>,
    /// While this is `Some`, a conflict is kept here and does not panic.
    pub(super) conflicts: Mutex<Option<Vec<Conflict>>>,
}

impl Origin for Builder {
    fn on_setting(&self, setting: Setting) {
        let mut in_code = self.in_code.lock();
        if !in_code.contains(&setting) {
            in_code.push(setting);
        }
    }

    fn on_conflict(&self, conflict: Conflict) -> bool {
        self.conflicts
            .lock()
            .as_mut()
            .map(|conflicts| conflicts.push(conflict))
            .is_some()
    }
}
