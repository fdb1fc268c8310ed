//! How a rate limit in Redis decides one request.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::rate_script::{Answer, ExactQuota, Verb, micros};
use super::remote::{Question, Remote};
use crate::limiter::ledger::smallest_burst;
use crate::limiter::{Decision, Demand, Grant, Intent, RateLimiter, Verdict, clock};
use crate::value::{Key, Quota, Reason, Rejection};

/// How much of the rate one replica books ahead for its waiters. It must cover a round trip, and
/// stay small, because a booking that others rest on cannot be given back.
const BOOK_AHEAD: f64 = 0.05;

pub(super) struct Shared {
    pub(super) remote: Remote<Refused, Mutex<Backlog>>,
    pub(super) quota: Mutex<Arc<ExactQuota>>,
    /// Decides during an outage.
    pub(super) local: RateLimiter,
}

#[derive(Clone)]
pub(super) struct Refused {
    quota: Arc<ExactQuota>,
    cost: u64,
    answer: Answer,
}

/// Enough to tell a newcomer to a line that its tokens would come too late.
#[derive(Default)]
pub(super) struct Backlog {
    /// The cost of the waiters that have not booked yet.
    unbooked: f64,
    /// When a request of this cost was last known to be due.
    due: Option<(Instant, f64)>,
}

/// An answer, and how long ago Redis gave it.
type Aged = (Answer, Duration);

/// One replica's part of a quota.
pub(super) fn share(quota: &Quota, replicas: u32) -> Quota {
    quota.rates().iter().fold(Quota::UNLIMITED, |all, rate| {
        let period = Duration::from_nanos(rate.period) * replicas;
        all.and(Quota::new(rate.count, period).burst(rate.burst.div_ceil(replicas.into())))
    })
}

fn refusal(reason: Reason, wait: Option<Duration>) -> Verdict {
    Verdict { result: Err(Rejection::by_rate(reason, wait)), levels: None }
}

impl Shared {
    /// `None` for a plan that Redis cannot hold.
    pub(super) fn quota_for(&self, plan: Option<&Quota>) -> Option<Arc<ExactQuota>> {
        plan.map_or_else(
            || Some(self.quota.lock().clone()),
            |&plan| ExactQuota::new(plan).ok().map(Arc::new),
        )
    }

    pub(super) async fn decide(&self, question: Question, report: bool) -> Verdict {
        let verdict = match self.ask_redis(&question, report).await {
            Some(verdict) => verdict,
            None => Verdict { result: self.ask_locally(&question).await, levels: None },
        };
        self.remote.admitted.fetch_add(verdict.result.is_ok().into(), Relaxed);
        verdict
    }

    async fn ask_redis(&self, question: &Question, report: bool) -> Option<Verdict> {
        let Demand { cost, key, .. } = question.demand();
        let quota = self.quota_for(question.plan.as_ref())?;
        if quota.quota == Quota::UNLIMITED {
            return Some(Verdict { result: Ok(Grant::Spent), levels: None });
        } else if cost > smallest_burst(&quota.quota) {
            return Some(refusal(Reason::TooCostly, None));
        }
        let verdict = |(answer, age): Aged| {
            let refused =
                || Rejection::by_rate(Reason::RateLimited, Some(answer.wait.saturating_sub(age)));
            Verdict {
                result: if answer.admitted { Ok(Grant::Spent) } else { Err(refused()) },
                levels: report.then(|| Box::new(quota.levels(&answer, age, cost))),
            }
        };
        if !question.waits {
            return self.take(key, &quota, cost, Duration::ZERO).await.map(verdict);
        } else if question.intent == Intent::Shadow {
            return self.take(key, &quota, cost, question.time_left()).await.map(verdict);
        }

        let mut first_due = None;
        if self.remote.line(key).is_none() {
            let (answer, age) = self.take(key, &quota, cost, Duration::ZERO).await?;
            let wait = answer.wait.saturating_sub(age);
            if answer.admitted || wait > question.time_left() {
                return Some(verdict((answer, age)));
            }
            first_due = Some((Instant::now() + wait, cost as f64));
        }
        Some(match self.wait(question, &quota, first_due).await? {
            Ok(aged) => verdict(aged),
            Err((reason, wait)) => refusal(reason, Some(wait)),
        })
    }

    /// Takes tokens that are due within `max_wait`, unless a refusal that still holds answers first.
    async fn take(
        &self,
        key: Option<Key>,
        quota: &Arc<ExactQuota>,
        cost: u64,
        max_wait: Duration,
    ) -> Option<Aged> {
        if let Some((left, refused)) = self.remote.recall(key)
            && left > max_wait
            && cost >= refused.cost
            && *quota == refused.quota
        {
            let age = refused.answer.wait.saturating_sub(left);
            let mut answer = refused.answer;
            if cost > refused.cost {
                let levels = quota.levels(&answer, Duration::ZERO, cost);
                answer.wait =
                    levels.iter().filter_map(|level| level.until_fits).max().unwrap_or(answer.wait);
            }
            return Some((answer, age));
        }
        // Counting from before the question errs towards asking again too early, and loses no token.
        let asked = Instant::now();
        let answer = self
            .remote
            .batcher
            .call(key, quota.op(Verb::Take, cost as f64, micros(max_wait)))
            .await?;
        let answer = Answer::read(&answer)?;
        if !answer.admitted {
            self.remote.remember(
                key,
                asked + answer.wait,
                Refused { quota: quota.clone(), cost, answer: answer.clone() },
            );
        }
        Some((answer, Duration::ZERO))
    }

    /// Stands in this replica's line, books from its front, and sleeps until the tokens are due.
    async fn wait(
        &self,
        question: &Question,
        quota: &Arc<ExactQuota>,
        first_due: Option<(Instant, f64)>,
    ) -> Option<Result<Aged, (Reason, Duration)>> {
        let Demand { cost, key, .. } = question.demand();
        let front = (BOOK_AHEAD / quota.interval() / cost as f64).clamp(1.0, 4096.0) as u32;
        let one_turn = seconds(quota.interval() * cost as f64);
        let Some(place) = self.remote.join(question, front) else {
            return Some(Err((Reason::QueueFull, one_turn)));
        };
        let backlog = &place.line.shared;
        let (unbooked, earliest) = {
            let mut backlog = backlog.lock();
            backlog.unbooked += cost as f64;
            backlog.due = backlog.due.or(first_due);
            let earliest = backlog.due.map_or(Duration::ZERO, |(due, of)| {
                let behind = seconds((backlog.unbooked - of) * quota.interval());
                (due - Instant::now()).saturating_add(behind).saturating_sub(Instant::now() - due)
            });
            (OnDrop(Some(|| place.line.shared.lock().unbooked -= cost as f64)), earliest)
        };
        if earliest > question.time_left() {
            return Some(Err((Reason::RateLimited, earliest)));
        }
        let Some(_front) = clock::until(question.deadline, place.line.front.acquire()).await else {
            return Some(Err((Reason::RateLimited, one_turn)));
        };
        let asked = Instant::now();
        let (answer, age) = self.take(key, quota, cost, question.time_left()).await?;
        drop(unbooked);
        if !answer.admitted || answer.wait.is_zero() {
            return Some(Ok((answer, age)));
        }
        let (due, round_trip) = (Instant::now() + answer.wait, asked.elapsed());
        backlog.lock().due = Some((due, 0.0));
        let mut booking = OnDrop(Some(|| {
            // Redis's view of the time left lies within a round trip of ours.
            let left = micros(due - Instant::now() + round_trip);
            self.remote.batcher.tell(key, quota.op(Verb::Cancel, cost as f64, left));
            self.remote.forget(key);
        }));
        sleep(answer.wait).await;
        booking.0 = None;
        Some(Ok((answer.clone(), answer.wait)))
    }

    async fn ask_locally(&self, question: &Question) -> Result<Grant, Rejection> {
        if !self.remote.fall_back()? {
            return Ok(Grant::Spent);
        }
        let plan = question.plan.map(|plan| share(&plan, self.remote.store.replicas));
        match self
            .local
            .ask(&Demand { plan: plan.as_ref(), ..question.demand() }, &question.terms())
        {
            Decision::Admit(tokens) => Ok(tokens.into()),
            Decision::Wait(waiter) => waiter.wait().await.map(Grant::Tokens),
            // It fits the whole quota, so it may pass once Redis is back.
            Decision::Refuse(rejection) if rejection.reason == Reason::TooCostly => {
                Err(super::remote::store_down())
            }
            Decision::Refuse(rejection) => Err(rejection),
        }
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}

/// Runs its closure when dropped, unless that has been taken out.
struct OnDrop<F: FnOnce()>(Option<F>);

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(|f| f());
    }
}
