//! How long a gRPC caller will wait.

use std::time::Duration;

use http::{HeaderMap, HeaderName};

const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// `None` if the header is absent or malformed.
#[inline]
pub(crate) fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, amount) = headers.get(GRPC_TIMEOUT)?.as_bytes().split_last()?;
    let amount = super::digits(amount).filter(|_| amount.len() <= 8)?;
    Some(match unit {
        b'H' => Duration::from_secs(amount * 3600),
        b'M' => Duration::from_secs(amount * 60),
        b'S' => Duration::from_secs(amount),
        b'm' => Duration::from_millis(amount),
        b'u' => Duration::from_micros(amount),
        b'n' => Duration::from_nanos(amount),
        _ => return None,
    })
}

/// The caller stops listening at its deadline, so a wait that may end in a refusal ends before it.
pub(crate) fn in_time_to_refuse(timeout: Duration) -> Duration {
    timeout - (timeout / 10).min(Duration::from_millis(50))
}
