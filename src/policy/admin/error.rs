//! Why an admin call failed.

use std::fmt;

use http::StatusCode;

use crate::rejection::Rejection;

/// Why an [`Admin`](crate::Admin) call failed.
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

    pub(super) fn not_found(message: impl ToString) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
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

pub(super) fn no_usage() -> AdminError {
    AdminError::not_found("a bulkhead has no usage to show")
}
