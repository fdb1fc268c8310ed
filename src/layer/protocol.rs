//! What a layer's hooks and refusals are, for each kind of service.

use std::sync::Arc;

use bytes::Bytes;
use http::{Response, request, response};

use super::hooks::Hooks;
use super::marker::{Errors, Responses, Typed};
use crate::http::head::Head;
use crate::rejection::Rejection;

/// Users can neither name nor implement this.
pub trait Protocol: Sized {
    /// What hooks see of a request.
    type Head;
    /// What hooks see of how it ended.
    type Ending;
    /// What the layer has been told about its refusals.
    type Wording: Clone + Send + Sync;
    /// A refusal that is ready to be returned.
    type Answer;

    fn join(first: Self::Wording, _second: Self::Wording) -> Self::Wording {
        first
    }

    /// The hooks of a limits file, which can read only HTTP.
    fn from_file(_hooks: &HttpHooks) -> Hooks<Self::Head, Self::Ending> {
        Hooks::default()
    }
}

pub(crate) type HttpHooks = Hooks<Head, response::Parts>;
pub(crate) type OnRefusal =
    Arc<dyn Fn(&Rejection, &request::Parts) -> Response<Bytes> + Send + Sync>;

#[derive(Clone, Default)]
#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub struct HttpWording {
    pub(crate) on_refusal: Option<OnRefusal>,
    pub(super) drops_bodies: bool,
    /// No request counts as one that a server has received.
    pub(super) is_client_side: bool,
}

impl Protocol for Responses {
    type Head = Head;
    type Ending = response::Parts;
    type Wording = HttpWording;
    type Answer = Box<Response<Bytes>>;

    fn join(first: HttpWording, second: HttpWording) -> HttpWording {
        HttpWording {
            on_refusal: first.on_refusal.or(second.on_refusal),
            drops_bodies: first.drops_bodies || second.drops_bodies,
            is_client_side: first.is_client_side || second.is_client_side,
        }
    }

    fn from_file(hooks: &HttpHooks) -> HttpHooks {
        hooks.clone()
    }
}

impl Protocol for Errors {
    type Head = ();
    type Ending = ();
    type Wording = ();
    type Answer = Box<Rejection>;
}

impl<Req, Res, Err> Protocol for Typed<Req, Res, Err> {
    type Head = Req;
    type Ending = Result<Res, Err>;
    /// It stands in for a bound on the service. With that bound, the compiler cannot prove that a task
    /// is `Send` if it awaits a service whose error is a `Box<dyn Error>`.
    type Wording = Arc<dyn Fn(Rejection) -> Err + Send + Sync>;
    type Answer = (Rejection, Self::Wording);
}
