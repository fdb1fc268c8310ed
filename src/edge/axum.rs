//! Rejections as axum responses.

use axum::body::Body;
use axum::response::{IntoResponse, Response};

use crate::protocol::refusal;
use crate::value::Rejection;

/// The response that a layer would send, so that a handler can use `?`.
///
/// ```
/// use axum::extract::State;
/// use tower_weir::{Bulkhead, Rejection};
///
/// async fn report(State(db): State<Bulkhead>) -> Result<&'static str, Rejection> {
///     let _permit = db.try_acquire(4)?;
///     Ok("the report")
/// }
/// # let _: axum::Router = axum::Router::new().fallback(report).with_state(Bulkhead::new(20));
/// ```
impl IntoResponse for Rejection {
    fn into_response(self) -> Response {
        refusal::http(&self, &[]).map(Body::from)
    }
}
