//! How the admission path handles a request, for each kind of service.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::request::Parts;
use http::{Request, Response, Version};
use http_body::Body;

use super::attempt::Refusal;
use super::bid::Bid;
use super::follow_up::FollowUp;
use super::held::Held;
use super::marker::{Errors, Responses, Typed};
use super::policy::Policy;
use super::protocol::Protocol;
use super::upload::Upload;
use crate::http::head::{BodyFacts, Head};
use crate::http::headers::{Role, TakenNames};
use crate::http::request_body::can_wrap;
use crate::http::server::was_received;
use crate::http::{grpc, refusal, refused_body};
use crate::limit::guard::{Event, Guard};

/// The defaults are for requests that are not HTTP.
pub trait Takes<Req>: Protocol {
    /// Shows `f` what the hooks take.
    fn show<T>(req: Req, f: impl FnOnce(&Self::Head) -> T) -> (Req, T);

    fn refuse(req: Req, refusal: Refusal, policy: &Policy<Self>, bids: &[Bid]) -> Self::Answer;

    fn edit(req: Req, _change: impl FnOnce(&mut Parts)) -> Req {
        req
    }

    fn grpc_timeout(_req: &Self::Head) -> Option<Duration> {
        None
    }

    /// Whether a server has received the request, so that the layer may act on its client's behaviour.
    #[inline]
    fn is_in_server(_req: &Req, _policy: &Policy<Self>) -> bool {
        false
    }

    /// Whether the request has a body still to come, and one that can be watched.
    #[inline]
    fn has_upload(_req: &Req) -> bool {
        false
    }

    #[inline]
    fn is_http_10(_req: &Req) -> bool {
        false
    }

    fn watch_upload(req: Req, _held: &mut Held<Self>, _policy: &Arc<Policy<Self>>) -> Req {
        req
    }

    /// The answer to give in the handler's place, if the request's upload has been cut or refused.
    #[inline]
    fn poll_interruption(_held: &Held<Self>, _cx: &mut Context<'_>) -> Poll<Self::Answer> {
        Poll::Pending
    }
}

impl<B: Body + Send + 'static> Takes<Request<B>> for Responses {
    #[inline(always)]
    fn show<T>(req: Request<B>, f: impl FnOnce(&Head) -> T) -> (Request<B>, T) {
        let (parts, body) = req.into_parts();
        let head = Head::new(parts, BodyFacts::of(&body));
        let seen = f(&head);
        (Request::from_parts(head.parts, body), seen)
    }

    fn refuse(
        req: Request<B>,
        refusal: Refusal,
        policy: &Policy<Self>,
        bids: &[Bid],
    ) -> Self::Answer {
        // Reading would tell a client that waits for `100 Continue` to send its body after all.
        let reads_body = reads_refused_body(&req, policy) && !req.headers().contains_key(EXPECT);
        let (req, body) = req.into_parts();
        if reads_body {
            refused_body::discard(req.version, body);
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

    #[inline]
    fn is_in_server(req: &Request<B>, policy: &Policy<Self>) -> bool {
        !policy.wording.is_client_side && was_received(req)
    }

    #[inline]
    fn has_upload(req: &Request<B>) -> bool {
        can_wrap::<B>() && !req.body().is_end_stream()
    }

    #[inline]
    fn is_http_10(req: &Request<B>) -> bool {
        req.version() == Version::HTTP_10
    }

    fn watch_upload(
        req: Request<B>,
        held: &mut Held<Self>,
        policy: &Arc<Policy<Self>>,
    ) -> Request<B> {
        let follow_up = held.follow_up.get_or_insert_with(|| FollowUp::new(policy));
        let guards = || follow_up.guards().chain([&held.guard]);
        let has_budget = follow_up.budgets().next().is_some();
        if !has_budget && !guards().any(|guard| guard.can_stall()) {
            return req;
        }
        let reads_body = has_budget && reads_refused_body(&req, policy);
        let (req, upload) = Upload::start(
            req,
            guards(),
            follow_up.budgets(),
            &policy.wording,
            reads_body,
        );
        follow_up.upload = Some(upload);
        req
    }

    #[inline]
    fn poll_interruption(held: &Held<Self>, cx: &mut Context<'_>) -> Poll<Self::Answer> {
        match &held.follow_up {
            Some(follow_up) => poll_upload(follow_up, &held.guard, cx),
            None => Poll::Pending,
        }
    }
}

fn poll_upload(
    follow_up: &FollowUp<Responses>,
    guard: &Guard,
    cx: &mut Context<'_>,
) -> Poll<Box<Response<Bytes>>> {
    let Some(upload) = &follow_up.upload else {
        return Poll::Pending;
    };
    upload.watching.answerer.register(cx.waker());
    let Some(rejection) = upload.watching.interruption() else {
        return Poll::Pending;
    };
    for guard in follow_up.guards().chain([guard]) {
        guard.notify(Event::Interrupted);
    }
    let refusal = Refusal {
        rule: None,
        rejection,
    };
    let response = respond(&upload.head(), refusal, &follow_up.policy, &[]);
    Poll::Ready(Box::new(response))
}

fn reads_refused_body<B: Body + Send + 'static>(
    req: &Request<B>,
    policy: &Policy<Responses>,
) -> bool {
    !policy.wording.drops_bodies
        && !req.body().is_end_stream()
        && Responses::is_in_server(req, policy)
}

fn respond(
    req: &Parts,
    Refusal { rule, rejection }: Refusal,
    policy: &Policy<Responses>,
    bids: &[Bid],
) -> Response<Bytes> {
    let has_refused = |bid: &&Bid| Some(bid.rule) == rule;
    let mut response = match &policy.wording.on_refusal {
        Some(hook) => refusal::complete(hook(&rejection, req), rejection, req),
        None => {
            let refused = bids.iter().find(has_refused);
            let shown = refused.map(|bid| &bid.reply.levels[..]);
            refusal::respond(&rejection, req, shown.unwrap_or_default())
        }
    };
    refusal::fit_to_method(&mut response, &req.method);
    let mut taken = TakenNames::default();
    for bid in bids {
        let role = if has_refused(&bid) {
            Role::Refused
        } else {
            Role::Admitted
        };
        let gate = policy.gate(bid);
        gate.headers.write(
            &mut response,
            gate.observer().name(),
            &bid.reply.levels,
            role,
            &mut taken,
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
}

impl<Req, Res, Err> Takes<Req> for Typed<Req, Res, Err> {
    fn show<T>(req: Req, f: impl FnOnce(&Req) -> T) -> (Req, T) {
        let seen = f(&req);
        (req, seen)
    }

    fn refuse(_: Req, refusal: Refusal, policy: &Policy<Self>, _: &[Bid]) -> Self::Answer {
        (refusal.rejection, policy.wording.clone())
    }
}
