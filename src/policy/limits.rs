//! The layers that follow a limits file.

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, Response};
use parking_lot::{Mutex, MutexGuard};

use super::by_name::Attachment;
use super::file::change;
use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::layer::PolicyLayer;
use super::limiter::Limiter;
use super::matching::source::Read;
use super::registry::Registry;
use super::reload::Reload;
use crate::error::ConfigError;
use crate::layer::builder::blueprint::Blueprint;
use crate::layer::builder::bulkhead::BulkheadLayer;
use crate::layer::builder::common::LimitLayer;
use crate::layer::builder::rate::RateLayer;
use crate::layer::policy::LivePolicy;
use crate::limit::drain::drain;
use crate::limit::labels::Kind;
use crate::limit::usage::Usage;
use crate::rejection::Rejection;

/// The running limits of a [`LimitsConfig`]. Clones share them.
///
/// [`layer`](Self::layer) applies every limit that has a `match`. The others are attached by name:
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
pub struct Limits(Arc<Inner>);

struct Inner {
    /// Requests never take this lock.
    registry: Mutex<Registry>,
    /// Keeps policies from coming into force in the wrong order.
    reloading: Mutex<()>,
}

impl Limits {
    /// Takes up a configuration. It needs no runtime, and does not wait for Redis. With the `tracing` feature, it
    /// logs the file's [warnings](LimitsConfig::warnings).
    pub fn new(config: LimitsConfig) -> Self {
        #[cfg(feature = "tracing")]
        log(|| config.warnings());
        Self(Arc::new(Inner {
            registry: Registry::new(config).into(),
            reloading: Mutex::default(),
        }))
    }

    pub(crate) fn registry(&self) -> MutexGuard<'_, Registry> {
        self.0.registry.lock()
    }

    /// Registers a value that the file can name as `app:NAME`, such as the user that your
    /// authentication layer has found. Register values before you make layers.
    ///
    /// The closure may run several times for one request, so it should only look the value up.
    ///
    /// ```
    /// use tower_weir::Limits;
    ///
    /// #[derive(Clone)]
    /// struct Account { name: String, billing_day: u8 }
    ///
    /// let limits = Limits::new("rate.api = { match = 'all', key = 'app:user', quota = '9/s' }".parse()?)
    ///     .app_text("user", |req| Some(req.extensions.get::<Account>()?.name.as_str().into()))
    ///     .app_number("billing_day", |req| Some(req.extensions.get::<Account>()?.billing_day.into()));
    /// let layer = limits.layer()?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    #[must_use]
    pub fn app_text(
        self,
        name: &str,
        read: impl for<'a> Fn(&'a Parts) -> Option<Cow<'a, str>> + Send + Sync + 'static,
    ) -> Self {
        self.registry().values.add(name, Read::Text(Arc::new(read)));
        self
    }

    /// Like [`app_text`](Self::app_text), for a number. The file can use either kind anywhere, and the
    /// number 42 is the same key as the text `"42"`.
    #[must_use]
    pub fn app_number(
        self,
        name: &str,
        read: impl Fn(&Parts) -> Option<u64> + Send + Sync + 'static,
    ) -> Self {
        self.registry()
            .values
            .add(name, Read::Number(Arc::new(read)));
        self
    }

    /// [`LimitLayer::on_refusal`], for every layer that is made from now on. It words blocked requests
    /// too.
    #[must_use]
    pub fn on_refusal(
        self,
        hook: impl Fn(&Rejection, &Parts) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        // The old hook is foreign code, so it is dropped after the lock.
        let _replaced = self.registry().wording.on_refusal.replace(Arc::new(hook));
        self
    }

    /// [`RateLayer::usage_headers`], for every rate limit of the layers that are made from now on. `hook` is called
    /// once for each limit that covers the request, with the `NAME` of its `[rate.NAME]`.
    ///
    /// ```
    /// let file = "rate.tokens = { match = 'all', quota = '90k/min' }";
    /// let limits = tower_weir::Limits::new(file.parse()?).usage_headers(|name, usage, headers| {
    ///     if name == "tokens" {
    ///         headers.insert("x-tokens-left", usage[0].remaining().into());
    ///     }
    /// });
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    #[must_use]
    pub fn usage_headers(
        self,
        hook: impl Fn(&str, &[Usage], &mut HeaderMap) + Send + Sync + 'static,
    ) -> Self {
        let _replaced = self.registry().usage_headers.replace(Arc::new(hook));
        self
    }

    /// Keeps the shared limits in `store`, and not where the file's `[redis]` table says. Call it before you
    /// make layers, to give the store certificates or [credentials](crate::RedisStore::credentials), or to test a
    /// file against the store of a `MemoryRedis`.
    ///
    /// ```
    /// use tower_weir::{Limits, RedisStore};
    ///
    /// let file = "redis.url = 'redis://cache'\nrate.api = { quota = '9/s', shared = true }";
    /// let store = RedisStore::from(redis::Client::open("redis://127.0.0.1")?);
    /// let limits = Limits::new(file.parse()?).with_store(store);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn with_store(self, store: crate::RedisStore) -> Self {
        let _replaced = self.registry().store.0.replace(store);
        self
    }

    /// Leaves the file of the `[state]` table alone, and counts only in memory. Call it before you make layers, in
    /// a test or in a check that runs beside a live server.
    ///
    /// ```
    /// let file = "state.path = '/var/lib/shop/weir.state'\nrate.api = { match = 'all', quota = '9/s' }";
    /// let limits = tower_weir::Limits::new(file.parse()?).without_state_file();
    /// let layer = limits.layer()?;
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    #[cfg(feature = "state")]
    #[must_use]
    pub fn without_state_file(self) -> Self {
        self.registry().state.is_off = true;
        self
    }

    /// One layer that applies `[requests]` and every limit that has a `match`. Put it after
    /// authentication. See the [guide](crate::guide::policy).
    ///
    /// # Errors
    ///
    /// If the file names an `app:` value that is not registered, or its state file cannot be opened.
    pub fn layer(&self) -> Result<PolicyLayer, ConfigError> {
        let _in_order = self.0.reloading.lock();
        let mut registry = self.registry();
        let policy = registry
            .build_policy()
            .map_err(|fault| registry.config.error(&fault))?;
        let Some(live) = registry.live_policy.clone() else {
            let live = registry.live_policy.insert(Arc::new(LivePolicy {
                current: policy.into(),
                _follower: None,
            }));
            return Ok(PolicyLayer::new(live.clone()));
        };
        drop(registry);
        live.replace(|| policy.clone());
        Ok(PolicyLayer::new(live))
    }

    /// The layer for a `[rate.NAME]` that has no `match`. All layers of one name share one limit.
    ///
    /// To add settings in code, use [`rate_with`](Self::rate_with). A builder call on this layer panics
    /// if it clashes with the file, and an operator's edit could then stop the program from starting.
    ///
    /// # Errors
    ///
    /// If there is no such limit, it has a `match`, it names a value that is not registered, or the state file
    /// cannot be opened.
    pub fn rate(&self, name: &str) -> Result<RateLayer, ConfigError> {
        self.rate_with(name, |layer| layer)
    }

    /// The layer for a `[bulkhead.NAME]`, as [`rate`](Self::rate) gives one for a rate limit.
    ///
    /// # Errors
    ///
    /// As for [`rate`](Self::rate).
    pub fn bulkhead(&self, name: &str) -> Result<BulkheadLayer, ConfigError> {
        self.bulkhead_with(name, |layer| layer)
    }

    /// Lets `build` add settings to the layer for `[rate.NAME]`. A clash with the file is an error and
    /// not a panic.
    ///
    /// What code sets, such as `wait` or `cost`, the file no longer controls. But `key` and `only` may
    /// stand in only one of the two places.
    ///
    /// ```
    /// use tower_weir::{Key, Limits};
    ///
    /// let limits = Limits::new("rate.api = { quota = '9/s', key = 'ip' }".parse()?);
    /// assert!(limits.rate_with("api", |layer| layer.cost(|_| 2)).is_ok());
    /// assert!(limits.rate_with("api", |layer| layer.key(Key::from_host)).is_err());
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`rate`](Self::rate), and if two settings cannot be combined.
    pub fn rate_with<L>(
        &self,
        name: &str,
        build: impl FnOnce(RateLayer) -> L,
    ) -> Result<L, ConfigError> {
        self.named(Kind::Rate, name, build)
    }

    /// [`rate_with`](Self::rate_with), for `[bulkhead.NAME]`.
    ///
    /// # Errors
    ///
    /// As for [`rate_with`](Self::rate_with).
    pub fn bulkhead_with<L>(
        &self,
        name: &str,
        build: impl FnOnce(BulkheadLayer) -> L,
    ) -> Result<L, ConfigError> {
        self.named(Kind::Bulkhead, name, build)
    }

    fn named<K, L>(
        &self,
        kind: Kind,
        name: &str,
        build: impl FnOnce(LimitLayer<K>) -> L,
    ) -> Result<L, ConfigError> {
        let mut registry = self.registry();
        let config = registry.config.clone();
        let path = [kind.label(), name];
        let wording = registry.wording.clone();
        let usage_headers = registry.usage_headers_for(kind);
        let running = registry
            .limit(kind, name)
            .map_err(|fault| config.request_error(&fault))?;
        let section = config.file.section(kind, name).expect("it is running");
        if section.matches.is_some() {
            let cause =
                "`limits.layer()` applies this limit, so code cannot also attach it by name";
            return Err(config.error(&Fault::at(&path, "match", cause)));
        }
        let attachment = Arc::new(Attachment {
            named: running.attach(),
            conflicts: Mutex::new(Some(Vec::new())),
        });
        let mut gate = running.base.clone();
        gate.headers.custom = usage_headers;
        let blueprint = Blueprint::new(gate, Some(attachment.clone()), wording);
        drop(registry);

        let layer = build(LimitLayer::from_blueprint(blueprint));
        let conflicts = attachment.conflicts.lock().take();
        match conflicts.into_iter().flatten().next() {
            Some(conflict) => Err(config.error(&change::clash_with_code(&path, section, conflict))),
            None => Ok(layer),
        }
    }

    /// The limiter behind a name, so that a handler or a worker can share, inspect or reset it.
    ///
    /// `T` is [`RateLimiter`](crate::RateLimiter) or [`Bulkhead`](crate::Bulkhead). For a limit that is `shared`, it is `RedisRateLimiter` or
    /// `RedisBulkhead`.
    ///
    /// ```
    /// use tower_weir::{Bulkhead, Key, Limits, RateLimiter};
    ///
    /// let limits = Limits::new("rate.login.quota = '5/h'\nbulkhead.db.limit = 8".parse()?);
    /// limits.limiter::<RateLimiter>("login")?.for_key(Key::new("ada")).reset();
    /// assert_eq!(limits.limiter::<Bulkhead>("db")?.limit(), 8);
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If there is no such limit, or it is not a `T`.
    pub fn limiter<T: Limiter>(&self, name: &str) -> Result<T, ConfigError> {
        let mut registry = self.registry();
        let config = registry.config.clone();
        let kind = if T::IS_RATE {
            Kind::Rate
        } else {
            Kind::Bulkhead
        };
        let running = registry
            .limit(kind, name)
            .map_err(|fault| config.request_error(&fault))?;
        // A limit with a `match` stays free to be removed by a reload.
        if config
            .file
            .section(kind, name)
            .is_some_and(|section| section.matches.is_none())
        {
            running.attach();
        }
        T::pick(&running.base.limit).ok_or_else(|| {
            let cause = "the code expects the other kind of limiter, local or in Redis";
            config.error(&Fault::at(&[kind.label(), name], "shared", cause))
        })
    }

    /// Applies all of a new configuration to the running layers, or none of it.
    ///
    /// A limit that keeps its name and key keeps its balances, its running work and its waiters. Limits
    /// can be changed, and those with a `match` also added and removed. Afterwards, look at
    /// [`warnings`](Self::warnings).
    ///
    /// # Errors
    ///
    /// If a change needs a restart, or the program would fail on this file at its next start.
    pub fn reload(&self, config: LimitsConfig) -> Result<(), ConfigError> {
        let config = Arc::new(config);
        let in_order = self.0.reloading.lock();
        let reload = Reload::begin(&mut self.registry(), config.clone());
        reload.map_err(|fault| config.error(&fault))?.finish();
        drop(in_order);
        #[cfg(feature = "tracing")]
        log(|| self.warnings());
        Ok(())
    }

    /// What is probably a mistake in the present file: [`LimitsConfig::warnings`], and every limit that
    /// no layer applies. Call it after you have made your layers.
    ///
    /// ```
    /// let limits = tower_weir::Limits::new("rate.emergency.quota = '9/s'".parse()?);
    /// assert!(limits.warnings()[0].contains("rate.emergency"));
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn warnings(&self) -> Vec<String> {
        let registry = self.registry();
        let config = registry.config.clone();
        let has_layer = registry.live_policy.is_some();
        let mut unused = Vec::new();
        for (kind, name, section) in config.file.sections() {
            let running = registry.running.get(&(kind, name.into()));
            let is_in_code = running.is_some_and(|running| running.named.is_some());
            let cause = match section.matches {
                Some(_) if !has_layer => {
                    "this has no effect, because the code does not use `limits.layer()`"
                }
                None if !is_in_code => {
                    "this has no effect, because it has no `match` and no code asks for it"
                }
                _ => continue,
            };
            unused.push(Fault::new(&[kind.label(), name], cause));
        }
        drop(registry);
        [config.warnings(), config.source.describe(&unused)].concat()
    }

    /// The store of the `[redis]` table, once a shared limit is in use.
    #[cfg(feature = "redis")]
    pub fn store(&self) -> Option<crate::RedisStore> {
        self.registry().store.0.clone()
    }

    /// The file of the `[state]` table, to flush it or to keep limiters of your own in it. It is `None` without
    /// that table, or after [`without_state_file`](Self::without_state_file).
    ///
    /// ```
    /// use tower_weir::{Limits, Quota, RateLimiter};
    ///
    /// # let limits = Limits::new("".parse()?);
    /// let emails = match limits.state_file()? {
    ///     Some(state) => state.limiter("emails", Quota::per_day(500))?,
    ///     None => RateLimiter::new(Quota::per_day(500)),
    /// };
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If it is not open yet, and cannot be [opened](crate::StateFile::open).
    #[cfg(feature = "state")]
    pub fn state_file(&self) -> Result<Option<crate::StateFile>, ConfigError> {
        let mut registry = self.registry();
        let config = registry.config.clone();
        let file = registry.state.file(&config);
        Ok(file.map_err(|fault| config.error(&fault))?.cloned())
    }

    /// [`LimitLayer::drain`], for every limit that is in use, and any that a later reload adds.
    pub fn drain(&self) -> impl Future<Output = ()> + Send + Sync + use<> {
        let limits = self.registry().start_draining();
        drain(limits)
    }
}

/// Finding the warnings takes time, so it is done only if somebody listens.
#[cfg(feature = "tracing")]
fn log(warnings: impl FnOnce() -> Vec<String>) {
    if tracing::enabled!(target: "tower_weir", tracing::Level::WARN) {
        for warning in warnings() {
            tracing::warn!(target: "tower_weir", "{warning}");
        }
    }
}

impl fmt::Debug for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let config = self.registry().config.clone();
        f.debug_struct("Limits")
            .field("config", &config)
            .finish_non_exhaustive()
    }
}
