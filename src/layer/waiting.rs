//! A request that waits in `call`: for its limits, and then for the inner service.

use std::future::pending;
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;
use tower_service::Service;

use super::attempt::{Progress, Refusal};
use super::bid::{Asker, Patience, TimeLeft};
use super::decide::{blocked, read_again};
use super::exchange::Takes;
use super::open_attempt::OpenAttempt;
use super::policy::{Policy, PolicyRef};
use super::protocol::Protocol;
use super::readiness::LetGo;
use crate::http::grpc;
use crate::rejection::{Reason, Rejection};

pub(super) struct Waiting<S, Req, P: Protocol> {
    pub(super) attempt: Box<OpenAttempt<P>>,
    pub(super) inner: S,
    pub(super) req: Req,
    pub(super) is_in_server: bool,
    let_go: fn(&mut S) -> Option<S>,
    since: Instant,
    /// The `grpc-timeout` that the request came with.
    timeout: Option<Duration>,
    /// `None` unless a reload can replace the policy.
    reloads: Option<(PolicyRef<P>, Replaced)>,
    /// The attempt has moved to a new policy, and has yet to begin under it.
    has_moved: bool,
}

/// Ends when a policy is no longer in force.
type Replaced = Pin<Box<dyn Future<Output = Option<()>> + Send + Sync>>;

fn replaced<P: Protocol>(policy: &Policy<P>) -> Replaced {
    let replaced = policy.replaced.clone();
    Box::pin(async move { replaced.unless_on(pending()).await })
}

/// `None` if the request may run. The error is that of the inner service.
type Decided<E> = Result<Option<Refusal>, E>;

impl<S: Service<Req>, Req, P: Takes<Req>> Waiting<S, Req, P> {
    #[cold]
    pub(super) fn new<M: LetGo<S>>(
        attempt: Box<OpenAttempt<P>>,
        source: &PolicyRef<P>,
        inner: &mut S,
        req: Req,
    ) -> Box<Self> {
        let (req, timeout) = P::show(req, P::grpc_timeout);
        Box::new(Self {
            inner: M::let_go(inner).expect("only a service that is `Clone` waits here"),
            is_in_server: P::is_in_server(&req, &attempt.policy),
            let_go: M::let_go,
            since: Instant::now(),
            timeout,
            reloads: source
                .is_live()
                .then(|| (source.clone(), replaced(&attempt.policy))),
            has_moved: false,
            attempt,
            req,
        })
    }

    fn patience(&self) -> Patience<impl TimeLeft + use<S, Req, P>> {
        let Self { timeout, since, .. } = *self;
        let time_left = move || Some(timeout?.saturating_sub(since.elapsed()));
        Patience::new(Asker::in_call(self.is_in_server), time_left)
    }

    /// It takes the box, because reading or changing a request takes that request by value.
    pub(super) fn poll(
        mut self: Box<Self>,
        cx: &mut Context<'_>,
    ) -> (Box<Self>, Poll<Decided<S::Error>>) {
        while let Some((source, on_reload)) = &mut self.reloads
            && on_reload.as_mut().poll(cx).is_ready()
        {
            let policy = source.load().clone();
            *on_reload = replaced(&policy);
            let bids;
            (self.req, bids) = P::show(self.req, |head| read_again(&policy, head));
            let blocked_for = bids.as_ref().err().copied();
            let must_return = self.attempt.move_to(policy, bids.unwrap_or_default());
            self.has_moved = true;
            if let Some(reason) = blocked_for {
                return (self, Poll::Ready(Ok(Some(blocked(reason)))));
            } else if must_return {
                cx.waker().wake_by_ref();
                return (self, Poll::Pending);
            }
        }
        let poll = self.poll_admission(cx);
        if let Poll::Ready(Ok(None)) = poll
            && let Some(left) = (self.patience().time_left)()
        {
            self.req = P::edit(self.req, |parts| {
                grpc::set_grpc_timeout(&mut parts.headers, left)
            });
        }
        (self, poll)
    }

    fn poll_admission(&mut self, cx: &mut Context<'_>) -> Poll<Decided<S::Error>> {
        let patience = self.patience();
        let mut progress = match take(&mut self.has_moved) {
            true => self.attempt.begin(patience),
            false => Progress::Waiting,
        };
        loop {
            if let Progress::Waiting = progress {
                progress = self.attempt.poll(patience, cx);
            }
            match progress {
                Progress::Waiting => return Poll::Pending,
                Progress::Refused(refusal) => return Poll::Ready(Ok(Some(refusal))),
                Progress::Admitted => ready!(self.inner.poll_ready(cx))?,
            }
            progress = self.attempt.renew(patience);
            match progress {
                Progress::Admitted => return Poll::Ready(Ok(self.refusal_if_too_late())),
                _ => _ = (self.let_go)(&mut self.inner),
            }
        }
    }

    fn refusal_if_too_late(&mut self) -> Option<Refusal> {
        self.timeout
            .filter(|&timeout| self.since.elapsed() > timeout)?;
        let rule = self.attempt.awaited_rule()?;
        if self.attempt.policy.rules[rule].gate.shadow.is_on() {
            return None;
        }
        self.attempt.withdraw();
        Some(Refusal {
            rule: Some(rule),
            rejection: Rejection::of(Reason::TimedOut),
        })
    }
}
