//! How the admission path handles a request, for each kind of service.

use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use http_body::Body;

use super::attempt::{Bid, Refusal};
use super::marker::{Errors, Responses, Typed};
use super::policy::Policy;
use super::protocol::Protocol;
use crate::http::head::Head;
use crate::http::headers::Role;
use crate::http::{grpc, refusal, refused_body};

/// Users can neither name nor implement this.
pub trait Takes<Req>: Protocol {
    /// Shows `f` what the hooks take.
    fn show<T>(req: Req, f: impl FnOnce(&Self::Head) -> T) -> (Req, T);

    fn refuse(req: Req, refusal: Refusal, policy: &Policy<Self>, bids: &[Bid]) -> Self::Answer;

    /// Lets `f` change the head of an HTTP request.
    fn edit(req: Req, f: impl FnOnce(&mut Parts)) -> Req;

    fn grpc_timeout(req: &Self::Head) -> Option<Duration>;
}

impl<B: Body + Send + 'static> Takes<Request<B>> for Responses {
    #[inline(always)]
    fn show<T>(req: Request<B>, f: impl FnOnce(&Head) -> T) -> (Request<B>, T) {
        let (parts, body) = req.into_parts();
        let head = Head::new(parts);
        let seen = f(&head);
        (Request::from_parts(head.parts, body), seen)
    }

    fn refuse(
        req: Request<B>,
        refusal: Refusal,
        policy: &Policy<Self>,
        bids: &[Bid],
    ) -> Self::Answer {
        let (req, body) = req.into_parts();
        if !policy.wording.drops_bodies {
            refused_body::discard(&req, body);
        }
        Box::new(respond(&req, refusal, policy, bids))
    }

    fn edit(req: Request<B>, f: impl FnOnce(&mut Parts)) -> Request<B> {
        let (mut parts, body) = req.into_parts();
        f(&mut parts);
        Request::from_parts(parts, body)
    }

    fn grpc_timeout(req: &Head) -> Option<Duration> {
        grpc::grpc_timeout(&req.parts.headers)
    }
}

fn respond(
    req: &Parts,
    Refusal { rule, rejection }: Refusal,
    policy: &Policy<Responses>,
    bids: &[Bid],
) -> Response<Bytes> {
    let has_refused = |bid: &&Bid| Some(bid.rule) == rule;
    let mut response = match &policy.wording.on_refusal {
        Some(hook) => {
            let mut response = hook(&rejection, req);
            response.extensions_mut().insert(rejection);
            response
        }
        None => {
            let shown = bids
                .iter()
                .find(has_refused)
                .map(|bid| &bid.reply.levels[..]);
            refusal::respond(&rejection, req, shown.unwrap_or_default())
        }
    };
    refusal::fit_to_method(&mut response, &req.method);
    for bid in bids {
        let role = if has_refused(&bid) {
            Role::Refused
        } else {
            Role::Admitted
        };
        let gate = &policy.rules[bid.rule].gate;
        gate.headers.write(
            &mut response,
            gate.observer().name(),
            &bid.reply.levels,
            role,
        );
    }
    response
}

impl<Req> Takes<Req> for Errors {
    fn show<T>(req: Req, f: impl FnOnce(&()) -> T) -> (Req, T) {
        (req, f(&()))
    }

    fn refuse(_: Req, refusal: Refusal, _: &Policy<Self>, _: &[Bid]) -> Self::Answer {
        Box::new(refusal.rejection)
    }

    fn edit(req: Req, _: impl FnOnce(&mut Parts)) -> Req {
        req
    }

    fn grpc_timeout((): &()) -> Option<Duration> {
        None
    }
}

impl<Req, Res, Err> Takes<Req> for Typed<Req, Res, Err> {
    fn show<T>(req: Req, f: impl FnOnce(&Req) -> T) -> (Req, T) {
        let seen = f(&req);
        (req, seen)
    }

    fn refuse(_: Req, refusal: Refusal, policy: &Policy<Self>, _: &[Bid]) -> Self::Answer {
        (refusal.rejection, policy.wording)
    }

    fn edit(req: Req, _: impl FnOnce(&mut Parts)) -> Req {
        req
    }

    fn grpc_timeout(_: &Req) -> Option<Duration> {
        None
    }
}
