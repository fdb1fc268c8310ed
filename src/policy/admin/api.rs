//! What the admin routes do, as methods.

use http::StatusCode;
use http::request::Parts;

use super::error::{AdminError, no_usage};
use super::scope::AdminScope;
use super::spellings;
use crate::http::address::Unidentified;
use crate::http::head::Head;
use crate::layer::policy::Selection;
use crate::limit::interface::Limit;
use crate::limit::labels::Kind;
use crate::limit::snapshot::Snapshot;
use crate::policy::entry::RunningLimit;
use crate::policy::limits::Limits;
use crate::policy::matching::source::{Facts, Supposition};
use crate::policy::selector::{Judgement, MatchedLimit};
use crate::rejection::Rejection;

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
    fn running(&self, kind: Kind, name: &str) -> Result<RunningLimit, AdminError> {
        let mut registry = self.0.registry();
        let status = match registry.config.file.section(kind, name) {
            Some(_) => StatusCode::INTERNAL_SERVER_ERROR,
            None => StatusCode::NOT_FOUND,
        };
        let running = registry.limit(kind, name).cloned();
        running.map_err(|fault| AdminError::new(status, fault))
    }

    /// Every limit of the file, by a name such as `rate.api`, with this replica's counts.
    pub fn snapshots(&self) -> Vec<(String, Snapshot)> {
        let config = self.0.registry().config.clone();
        let snapshot = |(kind, name, _)| {
            let running = self.running(kind, name).ok()?;
            Some((
                format!("{}.{name}", kind.label()),
                running.base.limit.snapshot(),
            ))
        };
        config.file.sections().filter_map(snapshot).collect()
    }

    pub(super) fn common_limit(&self, limit: &str) -> Option<u64> {
        let (kind, name) = kind_and_name(limit);
        let running = self.running(kind, name).ok()?;
        running.base.limit.common().observer.common_limit()
    }

    /// One key of a rate limit. `parts` has a value for each source of the limit's `key`, in order.
    /// `limit` is a name such as `rate.api`, or just `api`.
    ///
    /// A part can be written as [`most_refused`](Self::most_refused) shows it. For a key that your code makes,
    /// `"42"` stands for both `Key::new("42")` and `Key::from(42)`.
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
        let running = self.running(Kind::Rate, name)?;
        let texts: Vec<String> = parts.into_iter().map(|part| part.as_ref().into()).collect();
        let is_keyed_by_code = spellings::is_keyed_by_code(&running);
        let clients = spellings::clients(&running, &texts)
            .map_err(|cause| AdminError::bad_query(format_args!("`key`: {cause}")))?;
        Ok(AdminScope {
            limiter: running.base.limit,
            reading: running.reading,
            clients,
            is_keyed_by_code,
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
        let Some(top_keys) = self.running(kind, name)?.top_keys else {
            return Err(AdminError::not_found(
                "this limit does not have `show_keys = true`",
            ));
        };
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
        let unidentified = |Unidentified(reason)| Rejection::new(reason, None);
        let mut selection = Selection::new();
        match matcher
            .judge(&facts, &mut selection)
            .map_err(unidentified)?
        {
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
            if !reading.except.holds(&facts).map_err(unidentified)? {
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
