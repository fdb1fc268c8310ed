//! What the layer reads from a response, which is mostly the load on the service that sent it.

use std::mem::take;
use std::time::{Duration, SystemTime};

use http::header::{CONTENT_LENGTH, RETRY_AFTER};
use http::response::Parts;
use http::{Response, StatusCode};
use http_body::Body;

use super::grpc::{self, GRPC_PUSHBACK, GRPC_STATUS, RESOURCE_EXHAUSTED};
use super::refusal::{RETRY_AFTER_MS, is_our_refusal};
use super::text::{number_in, seconds};
use crate::limit::class::Outcome;

/// Shows a hook the head of a response, whose body stays where it is.
pub(crate) fn with_parts<B, T>(response: &mut Response<B>, hook: impl FnOnce(&Parts) -> T) -> T {
    let (mut parts, ()) = Response::new(()).into_parts();
    parts.status = response.status();
    parts.version = response.version();
    parts.headers = take(response.headers_mut());
    parts.extensions = take(response.extensions_mut());
    let result = hook(&parts);
    (*response.headers_mut(), *response.extensions_mut()) = (parts.headers, parts.extensions);
    result
}

/// A 429 is only a failure: it is about one client, who must not be able to lower everyone's limit.
pub(crate) fn outcome<B>(response: &Response<B>) -> Outcome {
    let grpc_status = response
        .headers()
        .get(GRPC_STATUS)
        .map(|code| code.as_bytes());
    match (response.status().as_u16(), grpc_status) {
        (..400, None | Some(b"0")) => Outcome::Success,
        // One route's full bulkhead says nothing about the other routes.
        _ if is_our_refusal(response.extensions()) => Outcome::Failure,
        // gRPC's `DEADLINE_EXCEEDED` and `UNAVAILABLE`.
        (503 | 504, _) | (_, Some(b"4" | b"14")) => Outcome::Overload,
        _ => Outcome::Failure,
    }
}

/// How long the far side asks to be left alone. A refusal by a layer in this process asks nothing.
pub(crate) fn pushback(response: &Parts) -> Option<Duration> {
    let headers = &response.headers;
    let wait = match response.status {
        _ if is_our_refusal(&response.extensions) => return None,
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => {
            match number_in(headers, RETRY_AFTER_MS) {
                Some(millis) => Duration::from_millis(millis),
                None => retry_after(headers.get(RETRY_AFTER)?.to_str().ok()?.trim())?,
            }
        }
        _ if headers.get(GRPC_STATUS)? == "0" => return None,
        _ => Duration::from_millis(number_in(headers, GRPC_PUSHBACK)?),
    };
    Some(wait).filter(|wait| !wait.is_zero())
}

/// Whether the far side refused the call for coming too fast. `None` if the call never got there.
pub(crate) fn is_throttled(response: &Parts) -> Option<bool> {
    let is_throttled = response.status == StatusCode::TOO_MANY_REQUESTS
        || grpc::status(&response.headers) == Some(RESOURCE_EXHAUSTED.into());
    (!is_our_refusal(&response.extensions)).then_some(is_throttled)
}

fn retry_after(text: &str) -> Option<Duration> {
    let date = || httpdate::parse_http_date(text).ok();
    seconds(text.as_bytes()).or_else(|| date()?.duration_since(SystemTime::now()).ok())
}

pub(crate) fn has_length(response: &Response<impl Body>) -> bool {
    response.headers().contains_key(CONTENT_LENGTH) || response.body().size_hint().exact().is_some()
}
