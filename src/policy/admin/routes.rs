//! The admin routes over HTTP.

use std::convert::Infallible;
use std::pin::Pin;
use std::task::{Context, Poll};

use http::header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, COOKIE, HOST};
use http::{HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use serde_json::{Value, json};
use tower_service::Service;

use super::api::{Admin, Explanation};
use super::error::AdminError;
use super::scope::AdminScope;
use crate::error::excerpt;
use crate::http::path;
use crate::limit::snapshot::Snapshot;
use crate::policy::matching::source::Supposition;

type Query = Vec<(String, String)>;

impl<B> Service<Request<B>> for Admin {
    type Response = Response<String>;
    type Error = Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Response<String>, Infallible>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, req: Request<B>) -> Self::Future {
        let admin = self.clone();
        let method = req.method().clone();
        let uri = req.uri().clone();
        Box::pin(async move {
            let mut response = match admin.route(&method, &uri).await {
                Ok(Some(answer)) => respond(StatusCode::OK, format!("{answer}\n")),
                Ok(None) => respond(StatusCode::NO_CONTENT, String::new()),
                Err(error) => error.to_response(),
            };
            if method == Method::HEAD {
                response.body_mut().clear();
            }
            if response.status() == StatusCode::METHOD_NOT_ALLOWED {
                let allowed = if uri.path().contains("/usage") {
                    "GET, HEAD, PUT, DELETE"
                } else {
                    "GET, HEAD"
                };
                response
                    .headers_mut()
                    .insert(ALLOW, HeaderValue::from_static(allowed));
            }
            Ok(response)
        })
    }
}

/// An operator must learn if the text has missed the customer, which it can where code makes the keys.
async fn reset(scope: AdminScope) -> Result<(), AdminError> {
    let has_missed = scope.is_keyed_by_code && scope.used_levels().await?.is_none();
    scope.reset().await?;
    if has_missed {
        let cause = "nothing was counted under this text; if the code makes its keys with `Key::join` or from \
            bytes, no text names them, so reset them through `Limits::limiter`";
        return Err(AdminError::not_found(cause));
    }
    Ok(())
}

fn parse_query(text: &str) -> Query {
    form_urlencoded::parse(text.as_bytes())
        .into_owned()
        .collect()
}

fn respond(status: StatusCode, json: String) -> Response<String> {
    let mut response = Response::new(json);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

impl AdminError {
    pub(crate) fn to_response(&self) -> Response<String> {
        respond(
            self.status,
            format!("{}\n", json!({ "error": self.message })),
        )
    }
}

fn unknown_parameter(name: &str, known: &str) -> AdminError {
    AdminError::bad_query(format_args!(
        "the parameter {} is unknown; this route takes {known}",
        excerpt(name)
    ))
}

fn bad_value(name: &str, value: &str, expected: &str) -> AdminError {
    AdminError::bad_query(format_args!(
        "`{name}`: {} is not {expected}",
        excerpt(value)
    ))
}

impl Admin {
    async fn route(&self, method: &Method, uri: &Uri) -> Result<Option<Value>, AdminError> {
        let raw_query = uri.query().unwrap_or("");
        let query = parse_query(raw_query);
        let segments = path::split(uri.path().as_bytes()).filter(|segment| !segment.is_empty());
        let segments: Vec<_> = segments
            .map(|s| String::from_utf8_lossy(&path::decode(s)).into_owned())
            .collect();
        let segments: Vec<_> = segments.iter().map(String::as_str).collect();
        let reads = method == Method::GET || method == Method::HEAD;
        let no_query = || match query.first() {
            Some((name, _)) => Err(unknown_parameter(name, "none")),
            None => Ok(()),
        };
        Ok(Some(match segments[..] {
            ["limits"] if reads => {
                no_query()?;
                let limits = self.snapshots();
                limits.iter().map(|limit| self.limit_json(limit)).collect()
            }
            ["rate", name, "usage"] if reads => {
                json!(self.key_in(name, raw_query).await?.usage().await?)
            }
            ["rate", name, "usage"] if method == Method::DELETE => {
                reset(self.key_in(name, raw_query).await?).await?;
                return Ok(None);
            }
            ["rate", name, "usage"] if method == Method::PUT => {
                self.set_used(name, raw_query).await?;
                return Ok(None);
            }
            [kind @ ("rate" | "bulkhead"), name, "top"] if reads => {
                let keys = self.most_refused(&format!("{kind}.{name}"))?.into_iter();
                no_query()?;
                keys.map(|(key, refused)| json!({ "key": key, "refused": refused }))
                    .collect()
            }
            ["explain"] if reads => explanation_json(self.explain_query(&query)?),
            ["limits" | "explain"] | ["rate", _, "usage"] | ["rate" | "bulkhead", _, "top"] => {
                return Err(AdminError::new(
                    StatusCode::METHOD_NOT_ALLOWED,
                    "the route does not take this method",
                ));
            }
            _ => {
                let cause = "the routes are /limits, /rate/NAME/usage, /rate/NAME/top, /bulkhead/NAME/top and /explain";
                return Err(AdminError::not_found(cause));
            }
        }))
    }

    fn limit_json(&self, (name, snapshot): &(String, Snapshot)) -> Value {
        json!({
            "name": name,
            "admitted": snapshot.admitted(),
            "refused": snapshot.refused(),
            "would_refuse": snapshot.would_refuse(),
            "store_failures": snapshot.store_failures(),
            "limit": self.common_limit(name),
            "in_flight": snapshot.in_flight(),
            "queued": snapshot.queued(),
            "keys": snapshot.keys(),
        })
    }

    async fn set_used(&self, name: &str, query: &str) -> Result<(), AdminError> {
        let (counts, others): (Vec<_>, Vec<_>) =
            query.split('&').partition(|pair| pair.starts_with("used="));
        let others = others.join("&");
        let scope = self.key_in(name, &others).await?;
        let [(_, used)] = &parse_query(&counts.join("&"))[..] else {
            return Err(AdminError::bad_query(
                "this route needs the parameter `used`, once",
            ));
        };
        let used = used
            .trim()
            .parse()
            .map_err(|_| bad_value("used", used, "a whole number of tokens, such as 2730"))?;
        // A key that has used nothing gives no hint of which one is meant.
        if others.contains('+') && scope.used_levels().await?.is_none() {
            let cause = "`+` can be a space or a plus, so write `%20` or `%2B`";
            return Err(AdminError::bad_query(cause));
        }
        scope.set_used(used).await
    }

    /// To a program `+` is a space, but someone who types `ada+x@a.com` means a plus.
    async fn key_in(&self, name: &str, query: &str) -> Result<AdminScope, AdminError> {
        let scope = self.scope_of(name, &parse_query(query))?;
        if query.contains('+')
            && scope.used_levels().await?.is_none()
            && let Ok(with_plus) = self.scope_of(name, &parse_query(&query.replace('+', "%2B")))
            && with_plus.used_levels().await?.is_some()
        {
            return Ok(with_plus);
        }
        Ok(scope)
    }

    fn scope_of(&self, name: &str, query: &Query) -> Result<AdminScope, AdminError> {
        let parts = query.iter().filter(|(name, _)| name == "key");
        let mut scope = self.for_key(&format!("rate.{name}"), parts.map(|(_, part)| part))?;
        for (name, value) in query {
            scope = match name.as_str() {
                "key" => scope,
                "plan" => scope.with_plan(value.trim()),
                "billing_day" => match value.trim().parse() {
                    Ok(day @ 1..=31) => scope.with_billing_day(day),
                    _ => return Err(bad_value(name, value, "a day from 1 to 31")),
                },
                _ => return Err(unknown_parameter(name, "`key`, `plan` and `billing_day`")),
            };
        }
        Ok(scope)
    }

    fn explain_query(&self, query: &Query) -> Result<Explanation, AdminError> {
        const KNOWN: &str = "`method`, `path`, `address`, `host`, `header:NAME`, `query:NAME`, `cookie:NAME` and `app:NAME`";
        let (mut req, ()) = Request::new(()).into_parts();
        let mut supposed = Supposition::default();
        let mut parameters = form_urlencoded::Serializer::new(String::new());
        let mut path = None;
        for (name, value) in query {
            let bad = |expected| bad_value(name, value, expected);
            let value = value.trim();
            let mut add_header = |header: HeaderName, value: &str| {
                let value = value.parse().map_err(|_| bad("a header's value"))?;
                req.headers
                    .try_append(header, value)
                    .map(drop)
                    .map_err(|_| bad("one of a few headers"))
            };
            match name.split_once(':').unwrap_or((name, "")) {
                ("method", "") => {
                    req.method = value.to_uppercase().parse().map_err(|_| bad("a method"))?
                }
                ("path", "") => path = Some(value),
                ("query", parameter) => _ = parameters.append_pair(parameter, value),
                ("cookie", cookie) => add_header(COOKIE, &format!("{cookie}={value}"))?,
                ("address", "") => {
                    let address: std::net::IpAddr = value
                        .trim_matches(['[', ']'])
                        .parse()
                        .map_err(|_| bad("an address"))?;
                    supposed.address = Some(address.to_canonical());
                }
                ("host", "") => add_header(HOST, value)?,
                ("header", header) => add_header(
                    header.parse().map_err(|_| unknown_parameter(name, KNOWN))?,
                    value,
                )?,
                ("app", app) => {
                    self.0
                        .registry()
                        .values
                        .get(app)
                        .map_err(AdminError::bad_query)?;
                    supposed.app_values.insert(app.into(), value.into());
                }
                _ => return Err(unknown_parameter(name, KNOWN)),
            }
        }
        let path = path.ok_or_else(|| AdminError::bad_query("the parameter `path` is missing"))?;
        let separator = if path.contains('?') { '&' } else { '?' };
        req.uri = encode_path(&format!("{path}{separator}{}", parameters.finish()))
            .ok_or_else(|| bad_value("path", path, "a path that starts with `/`"))?;
        self.explain_with(&req, Some(&supposed))
    }
}

/// The path as a client would send it.
fn encode_path(text: &str) -> Option<Uri> {
    const UNSENDABLE: &percent_encoding::AsciiSet = &percent_encoding::CONTROLS
        .add(b' ')
        .add(b'"')
        .add(b'<')
        .add(b'>')
        .add(b'`');
    let encoded = percent_encoding::utf8_percent_encode(text, UNSENDABLE).to_string();
    Uri::builder()
        .path_and_query(encoded)
        .build()
        .ok()
        .filter(|_| text.starts_with('/'))
}

fn explanation_json(explanation: Explanation) -> Value {
    let exempt = explanation == Explanation::Exempt;
    let blocked = explanation == Explanation::Blocked;
    let limits = match explanation {
        Explanation::Limited(limits) => limits,
        _ => Vec::new(),
    };
    json!({ "exempt": exempt, "blocked": blocked, "limits": limits })
}
