//! Tells an operator who is being limited and why, and lets them put it right.

use std::fmt;
use std::sync::Arc;

use http::StatusCode;
use http::request::Parts;

use crate::http::head::Head;
use crate::key::Key;
use crate::layer::builder::conflicts::Setting;
use crate::layer::limiter::AnyLimiter;
use crate::layer::policy::Selection;
use crate::limit::decision::Demand;
use crate::limit::interface::{Limit, RateLimit};
use crate::limit::labels::Kind;
use crate::limit::snapshot::Snapshot;
use crate::limit::usage::Usage;
use crate::policy::entry::RunningLimit;
use crate::policy::limits::Limits;
use crate::policy::matching::source::{Facts, Source, Supposition, key_of_texts};
use crate::policy::rules::Reading;
use crate::policy::selector::{Judgement, MatchedLimit};
use crate::rate::state::key::KeyState;
use crate::rejection::{Reason, Rejection};

/// The admin routes of a [`Limits`]. **They have no authentication, so serve them only on a private
/// port.** Anyone who can reach them can reset any customer's quota.
///
/// This is a tower service, and the [guide](crate::guide::operations#the-admin-routes) lists its routes.
/// Its methods give the same answers to your own code.
///
/// ```
/// use tower_weir::Limits;
///
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let limits = Limits::new("rate.api = { match = 'all', key = 'host', quota = '600/min' }".parse()?);
/// let private: axum::Router = axum::Router::new().fallback_service(limits.admin());
///
/// let usage = limits.admin().for_key("api", ["example.com"])?.usage().await?;
/// assert_eq!(usage[0].remaining(), 600);
/// assert_eq!(limits.admin().snapshots()[0].0, "rate.api");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Admin(pub(super) Limits);

impl Limits {
    /// The admin routes. They have no authentication, so serve them only on a private port.
    pub fn admin(&self) -> Admin {
        Admin(self.clone())
    }
}

/// Why an [`Admin`] call failed.
///
/// ```
/// let limits = tower_weir::Limits::new("rate.api.quota = '9/s'".parse()?);
/// assert_eq!(limits.admin().for_key("apy", ["acme"]).unwrap_err().status(), 404);
/// # Ok::<(), tower_weir::ConfigError>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminError {
    pub(super) status: StatusCode,
    pub(super) message: String,
}

impl AdminError {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        Self {
            status,
            message: message.to_string(),
        }
    }

    pub(super) fn bad_query(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    /// 404 for an unknown limit, 400 for a bad key or query, and 503 if Redis does not answer.
    pub fn status(&self) -> StatusCode {
        self.status
    }
}

impl From<Rejection> for AdminError {
    fn from(rejection: Rejection) -> Self {
        Self::new(rejection.status(), rejection)
    }
}

impl fmt::Display for AdminError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for AdminError {}

/// One key of one rate limit, from [`Admin::for_key`].
///
/// ```
/// use tower_weir::{AdminError, Limits, Usage};
///
/// async fn usage_page(limits: &Limits, user: &str, plan: &str) -> Result<Vec<Usage>, AdminError> {
///     limits.admin().for_key("monthly", [user])?.with_plan(plan).with_billing_day(17).usage().await
/// }
/// ```
#[derive(Clone)]
#[must_use]
pub struct AdminScope {
    limiter: Arc<AnyLimiter>,
    reading: Arc<Reading>,
    pub(super) key: Option<Key>,
    pub(super) plan: Option<String>,
    pub(super) billing_day: Option<u8>,
}

impl AdminScope {
    /// Says which plan the key is on. As in a request, a plan that the file does not list gets the
    /// default quota, and an override wins over both.
    pub fn with_plan(self, name: &str) -> Self {
        Self {
            plan: Some(name.into()),
            ..self
        }
    }

    /// Says on which day the key's calendar months start.
    pub fn with_billing_day(self, day: u8) -> Self {
        Self {
            billing_day: Some(day),
            ..self
        }
    }

    fn demand(&self) -> Demand {
        let named = self
            .plan
            .as_ref()
            .and_then(|name| self.reading.plan_named(name.as_bytes()));
        let plan = self
            .reading
            .plan_of(self.key, named, self.billing_day.map(u64::from));
        Demand {
            cost: 0,
            key: self.key,
            plan,
            ..Demand::one()
        }
    }

    /// What the key has left of each quota. It charges nothing, and is empty for an unlimited plan.
    ///
    /// # Errors
    ///
    /// If the limit is shared and Redis does not answer.
    pub async fn usage(&self) -> Result<Vec<Usage>, AdminError> {
        let levels = match &*self.limiter {
            AnyLimiter::Rate(rate) => rate.core.levels(&self.demand()),
            #[cfg(feature = "redis")]
            AnyLimiter::RedisRate(rate) => rate.0.peek(&self.demand()).await?.1,
            _ => return Err(no_usage()),
        };
        Ok(levels.iter().map(Usage::new).collect())
    }

    /// Gives the key its whole quota again, and ends any lock-out. If the limit is shared, every replica
    /// follows within a second.
    ///
    /// # Errors
    ///
    /// If the limit is shared and Redis does not answer.
    pub async fn reset(&self) -> Result<(), AdminError> {
        match &*self.limiter {
            AnyLimiter::Rate(rate) => rate.core.with_state_of(&self.demand(), KeyState::reset),
            #[cfg(feature = "redis")]
            AnyLimiter::RedisRate(rate) => rate.0.reset_key(&self.demand()).await?,
            _ => return Err(no_usage()),
        }
        Ok(())
    }
}

impl fmt::Debug for AdminScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminScope").finish_non_exhaustive()
    }
}

/// What [`Limits::layer`] would do with a request, from [`Admin::explain`].
///
/// ```
/// use tower_weir::{Explanation, Limits};
///
/// let limits = Limits::new("rate.login = { match = { path = '/login' }, quota = '5/h' }".parse()?);
/// let (req, ()) = http::Request::post("//login/").body(())?.into_parts();
/// assert_eq!(limits.admin().explain(&req)?, Explanation::Limited(vec!["rate.login".into()]));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Explanation {
    /// It gets a 403.
    Blocked,
    /// No limit applies, because of `exempt`.
    Exempt,
    /// It is charged to these limits, which may be none.
    Limited(Vec<String>),
}

impl Admin {
    pub(super) fn running(
        &self,
        kind: Kind,
        name: &str,
    ) -> Result<(RunningLimit, Vec<Source>), AdminError> {
        let mut registry = self.0.registry();
        let sources = registry
            .config
            .file
            .section(kind, name)
            .map(|s| s.key_sources().cloned().collect());
        let status = if sources.is_some() {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::NOT_FOUND
        };
        let running = registry
            .limit(kind, name)
            .map_err(|fault| AdminError::new(status, fault))?;
        Ok((running.clone(), sources.unwrap_or_default()))
    }

    /// Every limit of the file, by a name such as `rate.api`, with this replica's counts.
    pub fn snapshots(&self) -> Vec<(String, Snapshot)> {
        let config = self.0.registry().config.clone();
        let snapshot = |(kind, name, _)| {
            let (running, _) = self.running(kind, name).ok()?;
            Some((
                format!("{}.{name}", kind.label()),
                running.base.limit.snapshot(),
            ))
        };
        config.file.sections().filter_map(snapshot).collect()
    }

    /// One key of a rate limit. `parts` has a value for each source of the limit's `key`, in order.
    /// `limit` is a name such as `rate.api`, or just `api`.
    ///
    /// # Errors
    ///
    /// If there is no such limit, or the parts do not fit its key.
    pub fn for_key(
        &self,
        limit: &str,
        parts: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<AdminScope, AdminError> {
        let (Kind::Rate, name) = kind_and_name(limit) else {
            return Err(no_usage());
        };
        let (running, mut sources) = self.running(Kind::Rate, name)?;
        let mut client = running.reading.client.clone();
        let in_code = |setting| {
            running
                .named
                .as_ref()
                .is_some_and(|named| named.in_code.lock().contains(&setting))
        };
        if in_code(Setting::KeyByAddress) {
            sources.push(Source::Address);
            client = Arc::default();
        }
        if in_code(Setting::Key) {
            sources.push(Source::App(String::new()));
        }
        let parts: Vec<_> = parts.into_iter().collect();
        let parts: Vec<_> = parts.iter().map(AsRef::as_ref).collect();
        let key = key_of_texts(sources.iter(), &parts, &client);
        let key = key.map_err(|cause| AdminError::bad_query(format_args!("`key`: {cause}")))?;
        Ok(AdminScope {
            limiter: running.base.limit,
            reading: running.reading,
            key,
            plan: None,
            billing_day: None,
        })
    }

    /// The keys that this replica has refused most, each with its parts and its count of refusals.
    /// `limit` is a name such as `bulkhead.db` or `rate.api`, or just `api` for a rate limit.
    ///
    /// A key's text is cut to 96 bytes, and the counts halve every ten minutes. They are exact until
    /// more than 160 keys have been refused.
    ///
    /// # Errors
    ///
    /// If there is no such limit, or it does not have `show_keys = true`.
    pub fn most_refused(&self, limit: &str) -> Result<Vec<(Vec<String>, u64)>, AdminError> {
        let (kind, name) = kind_and_name(limit);
        let top_keys = self.running(kind, name)?.0.top_keys.ok_or_else(|| {
            AdminError::new(
                StatusCode::NOT_FOUND,
                "this limit does not have `show_keys = true`",
            )
        })?;
        Ok(top_keys.lock().list())
    }

    /// Says which limits a request would meet. It charges nothing.
    ///
    /// # Errors
    ///
    /// If that depends on the client's address and the request has none.
    pub fn explain(&self, req: &Parts) -> Result<Explanation, AdminError> {
        self.explain_with(req, None)
    }

    pub(super) fn explain_with(
        &self,
        req: &Parts,
        supposed: Option<&Supposition>,
    ) -> Result<Explanation, AdminError> {
        let matcher = self.0.registry().matcher();
        let matcher =
            matcher.map_err(|fault| AdminError::new(StatusCode::INTERNAL_SERVER_ERROR, fault))?;
        let facts = Facts {
            head: &Head::new(req.clone(), Default::default()),
            client: &matcher.client,
            supposed,
        };
        let no_address = |_| Rejection::new(Reason::NoAddress, None);
        let mut selection = Selection::new();
        match matcher.judge(&facts, &mut selection).map_err(no_address)? {
            Judgement::Blocked => return Ok(Explanation::Blocked),
            Judgement::Exempt => return Ok(Explanation::Exempt),
            Judgement::Limited => {}
        }
        let mut names = Vec::new();
        for index in selection {
            let MatchedLimit {
                kind,
                name,
                reading,
            } = &matcher.limits[index];
            if !reading.except.holds(&facts).map_err(no_address)? {
                names.push(format!("{}.{name}", kind.label()));
            }
        }
        Ok(Explanation::Limited(names))
    }
}

fn kind_and_name(limit: &str) -> (Kind, &str) {
    match limit.split_once('.') {
        Some(("bulkhead", name)) => (Kind::Bulkhead, name),
        Some(("rate", name)) => (Kind::Rate, name),
        _ => (Kind::Rate, limit),
    }
}

fn no_usage() -> AdminError {
    AdminError::new(StatusCode::NOT_FOUND, "a bulkhead has no usage to show")
}
