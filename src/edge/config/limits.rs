//! Named layers that follow a limits file.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::schema::{File, Section};
use super::values::{KeySource, Range, Size, Text};
use super::{Fault, LimitsConfig, check};
use crate::layer::marker::HttpRequest;
use crate::layer::policy::{Policy, wait_nanos};
use crate::layer::{BulkheadLayer, LimitLayer, RateLayer};
#[cfg(feature = "redis")]
use crate::limiter::redis::{RedisBulkhead, RedisRateLimiter, RedisStore};
use crate::limiter::{Bulkhead, DEFAULT_MAX_KEYS, Limiter, RateLimiter};
use crate::value::{ConfigError, Key};

const CHECKED: &str = "the file was checked when it was read";

/// The limits of a [`LimitsConfig`], by name. Clones share them.
///
/// ```
/// use axum::{Router, routing::get};
/// use tower_weir::Limits;
///
/// let limits = Limits::new(r#"
///     rate.api.quota = "100/s burst 10"
///     bulkhead.search.limit = 8
/// "#.parse()?);
///
/// let app: Router = Router::new()
///     .route("/search", get("results").layer(limits.bulkhead("search")?))
///     .layer(limits.rate("api")?);
///
/// limits.reload(r#"
///     rate.api.quota = "50/s"
///     bulkhead.search.limit = 4
/// "#.parse()?)?;
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct Limits(Arc<Mutex<State>>);

struct State {
    file: File,
    /// The limits that code has asked for, by kind and name. A reload is free to change the others.
    in_use: BTreeMap<(&'static str, String), Arc<Policy>>,
    #[cfg(feature = "redis")]
    store: Option<RedisStore>,
}

impl Limits {
    /// Takes up a configuration. It needs no runtime, and does not wait for Redis.
    pub fn new(config: LimitsConfig) -> Self {
        Self(Arc::new(Mutex::new(State {
            file: config.file,
            in_use: BTreeMap::new(),
            #[cfg(feature = "redis")]
            store: None,
        })))
    }

    /// The layer for `[rate.NAME]`. All layers of one name share one limit.
    ///
    /// Builder calls add hooks to it. `wait`, `max_queue` and `shadow` take that setting away from
    /// the file. A key or `only` that is set in both places panics.
    ///
    /// # Errors
    ///
    /// Lists the known names, if this is not one of them.
    pub fn rate(&self, name: &str) -> Result<RateLayer<HttpRequest>, ConfigError> {
        self.0.lock().policy("rate", name).map(LimitLayer::with_policy)
    }

    /// The layer for `[bulkhead.NAME]`, as [`rate`](Self::rate) gives one for a rate limit.
    ///
    /// # Errors
    ///
    /// Lists the known names, if this is not one of them.
    pub fn bulkhead(&self, name: &str) -> Result<BulkheadLayer<HttpRequest>, ConfigError> {
        self.0.lock().policy("bulkhead", name).map(LimitLayer::with_policy)
    }

    /// Applies all of a new configuration to the running layers. Balances, keys, permits and
    /// waiters are kept.
    ///
    /// # Errors
    ///
    /// Changes nothing, if it removes a limit in use or changes a field that needs a restart.
    pub fn reload(&self, config: LimitsConfig) -> Result<(), ConfigError> {
        let state = &mut *self.0.lock();
        state.check_reload(&config.file).map_err(|fault| config.error(&fault))?;
        for ((kind, name), policy) in &state.in_use {
            let [old, new] =
                [&state.file, &config.file].map(|file| section(file, kind, name).expect(CHECKED));
            tune(policy, old, new);
        }
        state.file = config.file;
        Ok(())
    }

    /// The store of the `[redis]` table, once a shared limit has been asked for.
    #[cfg(feature = "redis")]
    pub fn store(&self) -> Option<RedisStore> {
        self.0.lock().store.clone()
    }
}

fn section<'a>(file: &'a File, kind: &str, name: &str) -> Option<&'a Section> {
    file.sections().find(|found| (found.0, found.1) == (kind, name)).map(|found| found.2)
}

impl State {
    fn check_reload(&self, new: &File) -> Result<(), Fault> {
        for (kind, name) in self.in_use.keys() {
            let old = section(&self.file, kind, name).expect(CHECKED);
            check::change(&[kind, name], old, section(new, kind, name))?;
            if old.shared && self.file.redis != new.redis {
                return Err(Fault::new(&["redis"], check::NOT_LIVE));
            }
        }
        Ok(())
    }

    fn policy(&mut self, kind: &'static str, name: &str) -> Result<Arc<Policy>, ConfigError> {
        if let Some(policy) = self.in_use.get(&(kind, name.into())) {
            return Ok(policy.clone());
        }
        let section = section(&self.file, kind, name).cloned().ok_or_else(|| {
            let known: Vec<_> =
                self.file.sections().map(|(kind, name, _)| format!("[{kind}.{name}]")).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            ConfigError(format!("there is no [{kind}.{name}]; the known limits are: {known}"))
        })?;
        let mut policy = Policy::new(self.limiter(name, &section)?);
        if let Some(Text(KeySource::Header(header))) = section.key.clone() {
            policy.key = Some(Arc::new(move |req| req.headers.get(&header).map(Key::new)));
        }
        policy.address = section.address();
        policy.paths =
            section.only.as_ref().map(|list| list.0.iter().map(|path| path.0.0.clone()).collect());
        (policy.headers.standard, policy.headers.x) = (section.headers, section.x_headers);
        policy.obey = section.obey_retry_after.map(|cap| cap.0);
        policy.handle = section.handle;
        policy.seal();
        tune(&policy, &Section::default(), &section);
        Ok(self.in_use.entry((kind, name.into())).or_insert(Arc::new(policy)).clone())
    }

    fn limiter(&mut self, name: &str, section: &Section) -> Result<Limiter, ConfigError> {
        #[cfg(feature = "redis")]
        if let Some(redis) = self.file.redis.as_ref().filter(|_| section.shared) {
            let store = self.store.take().map_or_else(|| redis.store(), Ok)?;
            let store = self.store.insert(store);
            return Ok(match section.limit {
                Some(Size::Fixed(limit)) => {
                    Limiter::RedisBulkhead(RedisBulkhead::new(store, name, limit)?)
                }
                _ => Limiter::RedisRate(RedisRateLimiter::new(
                    store,
                    name,
                    section.quota().expect(CHECKED),
                )?),
            });
        }
        Ok(match (section.limit, section.quota()) {
            (Some(Size::Fixed(limit)), _) => Limiter::Bulkhead(Bulkhead::new(limit).named(name)),
            (Some(Size::Adaptive(Range { min, max })), _) => {
                Limiter::Bulkhead(Bulkhead::adaptive(min..=max).named(name))
            }
            #[cfg(feature = "quanta")]
            (None, Some(quota)) if section.fast_clock => {
                Limiter::Rate(RateLimiter::with_fast_clock(quota).named(name))
            }
            (None, quota) => Limiter::Rate(RateLimiter::new(quota.expect(CHECKED)).named(name)),
        })
    }
}

/// Applies the fields that can change while running. Setting a limit to what it is does nothing.
fn tune(policy: &Policy, old: &Section, new: &Section) {
    match (&policy.limiter, new.limit) {
        (Limiter::Rate(rate), _) => rate.set_quota(new.quota().expect(CHECKED)),
        (Limiter::Bulkhead(bulkhead), Some(Size::Fixed(limit))) => {
            bulkhead.resize(limit..=limit, false, Some(new.reserved))
        }
        (Limiter::Bulkhead(bulkhead), Some(Size::Adaptive(Range { min, max }))) => {
            bulkhead.resize(min..=max, true, Some(new.reserved))
        }
        #[cfg(feature = "redis")]
        (Limiter::RedisRate(rate), _) => {
            rate.set_quota(new.quota().expect(CHECKED)).expect(CHECKED)
        }
        #[cfg(feature = "redis")]
        (Limiter::RedisBulkhead(bulkhead), Some(Size::Fixed(limit))) => {
            bulkhead.set_limit(limit).expect(CHECKED)
        }
        _ => unreachable!("{CHECKED}"),
    }
    policy.max_wait.set(new.wait.map_or(0, |wait| wait_nanos(wait.0)));
    policy.max_queue.set(new.max_queue.unwrap_or(Policy::DEFAULT_MAX_QUEUE));
    // Code can set these two as well, and keeps its say until the file's value changes.
    if old.shadow != new.shadow {
        policy.shadow.set(new.shadow.into());
    }
    if old.max_keys != new.max_keys {
        policy.limiter.set_max_keys(new.max_keys.unwrap_or(DEFAULT_MAX_KEYS));
    }
}

impl fmt::Debug for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limits")
            .field("in_use", &self.0.lock().in_use.keys())
            .finish_non_exhaustive()
    }
}
