//! A rejection as an HTTP or gRPC response.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};

use super::grpc::{self, GRPC_MESSAGE, GRPC_PUSHBACK, GRPC_STATUS, Protocol, grpc_content_type};
use super::text::{number, quote, whole_millis, whole_seconds};
use crate::limit::usage::Level;
use crate::rejection::{Basis, Reason, Rejection};

/// Not a standard, but the Azure and OpenAI clients read it. `Retry-After` cannot say "2 ms".
pub(crate) const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");

impl Rejection {
    /// The HTTP status. It is 429 if the caller used up its own allowance, and 503 if the service is
    /// full, draining or without its store. [`Reason::AmbiguousCookie`] is 400,
    /// [`Reason::Blocked`] 403, [`Reason::Stalled`] 408,
    /// [`Reason::LengthRequired`] 411 and [`Reason::TooLarge`] 413. [`Reason::NoAddress`] and
    /// [`Reason::UnlistedProxy`] are 500.
    pub fn status(&self) -> StatusCode {
        self.statuses().0
    }

    /// The response that a layer would send to `req`, in HTTP or gRPC.
    ///
    /// ```
    /// use tower_weir::{Reason, Rejection};
    ///
    /// let (req, ()) = http::Request::new(()).into_parts();
    /// let response = Rejection::new(Reason::Full, None).to_response(&req);
    /// assert_eq!(response.status(), 503);
    /// ```
    pub fn to_response(&self, req: &Parts) -> Response<Bytes> {
        let mut response = respond(self, req, &[]);
        fit_to_method(&mut response, &req.method);
        response
    }

    /// The HTTP status and the gRPC code.
    pub(crate) fn statuses(&self) -> (StatusCode, u8) {
        match self.reason {
            Reason::NoAddress | Reason::UnlistedProxy => {
                (StatusCode::INTERNAL_SERVER_ERROR, grpc::INTERNAL)
            }
            Reason::AmbiguousCookie => (StatusCode::BAD_REQUEST, grpc::INVALID_ARGUMENT),
            Reason::Blocked => (StatusCode::FORBIDDEN, grpc::PERMISSION_DENIED),
            Reason::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, grpc::RESOURCE_EXHAUSTED),
            Reason::LengthRequired => (StatusCode::LENGTH_REQUIRED, grpc::INTERNAL),
            Reason::Stalled => (StatusCode::REQUEST_TIMEOUT, grpc::UNAVAILABLE),
            _ if self.own_allowance => (StatusCode::TOO_MANY_REQUESTS, grpc::RESOURCE_EXHAUSTED),
            _ => (StatusCode::SERVICE_UNAVAILABLE, grpc::UNAVAILABLE),
        }
    }

    /// Negative tells a gRPC client not to retry. A pushback replaces the client's own backoff, so a
    /// guess is not sent, and nor is an estimate that would rule out a retry within `timeout`.
    pub(crate) fn pushback_ms(&self, timeout: Option<Duration>) -> Option<i32> {
        let Some(wait) = self.retry_after else {
            return Some(-1);
        };
        let worth_sending = match self.basis {
            Basis::Exact => true,
            Basis::Estimate => timeout.is_none_or(|timeout| wait < timeout / 2),
            Basis::Guess => false,
        };
        worth_sending.then(|| whole_millis(wait).try_into().unwrap_or(i32::MAX))
    }
}

/// `levels` are the quotas that the response's headers will show.
pub(crate) fn respond(rejection: &Rejection, req: &Parts, levels: &[Level]) -> Response<Bytes> {
    match grpc_content_type(&req.headers) {
        Some(content_type) => {
            trailers_only(rejection, content_type, grpc::grpc_timeout(&req.headers))
        }
        None => http(rejection, levels),
    }
}

/// Whether the response with these extensions is a refusal by a layer in this process.
pub(super) fn is_our_refusal(extensions: &Extensions) -> bool {
    extensions.get::<Rejection>().is_some()
}

/// Adds to a hook's response what the hook has left out.
pub(crate) fn complete(
    mut response: Response<Bytes>,
    rejection: Rejection,
    req: &Parts,
) -> Response<Bytes> {
    // It would be that of the usual body, if the hook has replaced that in a reply to HEAD.
    if !response.body().is_empty() {
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    let began_as_ours = is_our_refusal(response.extensions());
    if Protocol::of(&req.headers).is_some() {
        let usual = respond(&rejection, req, &[]);
        make_grpc(&mut response, usual.headers(), began_as_ours);
    } else if !began_as_ours {
        // A response has the status 200 if nobody has given it one.
        if response.status() == StatusCode::OK {
            *response.status_mut() = rejection.status();
        }
        if response.status() >= StatusCode::BAD_REQUEST
            && !response.headers().contains_key(RETRY_AFTER)
        {
            add_wait(response.headers_mut(), &rejection);
        }
    } else if let Some(wait) = rejection.retry_after {
        // If the hook has changed or hidden the wait, the other header must not give the old one.
        let headers = response.headers_mut();
        if headers.get(RETRY_AFTER) != Some(&number(whole_seconds(wait)))
            && headers.get(RETRY_AFTER_MS) == Some(&number(whole_millis(wait)))
        {
            headers.remove(RETRY_AFTER_MS);
        }
    }
    response.extensions_mut().insert(rejection);
    response
}

/// Keeps the response's own headers, and adds those of the `usual` refusal. A gRPC client cannot read any other body
/// than gRPC-Web's own, which has the status in it.
fn make_grpc(response: &mut Response<Bytes>, usual: &HeaderMap, began_as_ours: bool) {
    let has_status_in_body = Protocol::of(response.headers())
        .is_some_and(|protocol| protocol != Protocol::Grpc)
        && !response.body().is_empty()
        && !response.headers().contains_key(GRPC_STATUS);
    *response.status_mut() = StatusCode::OK;
    if has_status_in_body {
        return;
    }
    response.body_mut().clear();
    let headers = response.headers_mut();
    headers.remove(CONTENT_TYPE);
    headers.remove(CONTENT_ENCODING);
    // Our message and pushback do not go with a status that is not one of overload.
    let overload = [grpc::RESOURCE_EXHAUSTED, grpc::UNAVAILABLE].map(u64::from);
    let is_complete =
        grpc::status(headers).is_some_and(|code| began_as_ours || !overload.contains(&code));
    for (name, value) in usual {
        if !is_complete || name == CONTENT_TYPE {
            headers.entry(name).or_insert_with(|| value.clone());
        }
    }
}

/// hyper would send the body of a reply to HEAD over HTTP/2.
pub(crate) fn fit_to_method(response: &mut Response<Bytes>, method: &Method) {
    if method == Method::HEAD {
        let length = std::mem::take(response.body_mut()).len() as u64;
        response
            .headers_mut()
            .entry(CONTENT_LENGTH)
            .or_insert(number(length));
    }
}

pub(crate) fn http(rejection: &Rejection, levels: &[Level]) -> Response<Bytes> {
    let mut response = Response::new(problem(rejection, levels));
    *response.status_mut() = rejection.status();
    let headers = response.headers_mut();
    headers.insert(
        CONTENT_TYPE,
        HeaderValue::from_static("application/problem+json"),
    );
    add_wait(headers, rejection);
    response.extensions_mut().insert(rejection.clone());
    response
}

fn add_wait(headers: &mut HeaderMap, rejection: &Rejection) {
    let Some(wait) = rejection.retry_after else {
        return;
    };
    headers.insert(RETRY_AFTER, number(whole_seconds(wait)));
    if rejection.basis != Basis::Guess {
        headers
            .entry(RETRY_AFTER_MS)
            .or_insert(number(whole_millis(wait)));
    }
}

/// A named limit's problem has a type from the `RateLimit` draft, which lists the policies.
fn problem(rejection: &Rejection, levels: &[Level]) -> Bytes {
    let status = rejection.status();
    let title = status.canonical_reason().unwrap_or_default();
    let mut json = String::with_capacity(256);
    json.extend([r#"{"title":""#, title, r#"","status":"#, status.as_str()]);
    if rejection.reason != Reason::Blocked {
        json.extend([r#","detail":""#, rejection.reason.message(), "\""]);
    }
    let is_about_a_policy = rejection.reason != Reason::Draining
        && !rejection.reason.is_about_who_is_asking()
        && !rejection.reason.is_about_the_body();
    if is_about_a_policy && let Some(name) = rejection.name() {
        json.push_str(r#","type":"https://iana.org/assignments/http-problem-types#"#);
        json.push_str(if rejection.own_allowance {
            "quota-exceeded"
        } else {
            "temporary-reduced-capacity"
        });
        json.push_str(r#"","violated-policies":["#);
        push_spent_policies(&mut json, name, levels);
        json.push(']');
    }
    json.push('}');
    json.into()
}

/// Names each quota that lacks room as the headers do, or else the first.
fn push_spent_policies(json: &mut String, name: &str, levels: &[Level]) {
    let mut spent = (1..)
        .zip(levels)
        .filter(|(_, level)| level.until_fits != Some(Duration::ZERO))
        .map(|(number, _)| number);
    let push = |json: &mut String, number| match number {
        1 => quote(name, |text| json.push_str(text)),
        _ => quote(&format!("{name}-{number}"), |text| json.push_str(text)),
    };
    push(json, spent.next().unwrap_or(1));
    for number in spent {
        json.push(',');
        push(json, number);
    }
}

/// With an empty body, so that it goes out as trailers-only, the only refusal that clients retry.
fn trailers_only(
    rejection: &Rejection,
    content_type: HeaderValue,
    timeout: Option<Duration>,
) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, content_type);
    headers.insert(GRPC_STATUS, number(rejection.statuses().1.into()));
    // Messages and names are printable ASCII, of which only `%` needs encoding.
    if let Ok(message) = rejection.to_string().replace('%', "%25").try_into() {
        headers.insert(GRPC_MESSAGE, message);
    }
    if let Some(pushback) = rejection.pushback_ms(timeout) {
        headers.insert(GRPC_PUSHBACK, pushback.into());
    }
    response.extensions_mut().insert(rejection.clone());
    response
}
