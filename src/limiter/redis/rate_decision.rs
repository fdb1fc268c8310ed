//! How a rate limit in Redis decides one request.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::{Either, select};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::rate_line::Backlog;
use super::rate_script::{Answer, ExactQuota, Verb, micros};
use super::remote::{Question, Remote};
use crate::limiter::{Decision, Demand, Grant, Intent, RateLimiter, Verdict};
use crate::value::{Key, Quota, Reason, Rejection};

pub(super) struct Shared {
    pub(super) remote: Remote<Refused, Mutex<Backlog>>,
    pub(super) quota: Mutex<Arc<ExactQuota>>,
    pub(super) quota_changed: Notify,
    /// Decides during an outage.
    pub(super) local: RateLimiter,
}

#[derive(Clone)]
pub(super) struct Refused {
    quota: Arc<ExactQuota>,
    cost: u64,
    answer: Answer,
}

/// An answer, and how long ago Redis gave it.
pub(super) type Aged = (Answer, Duration);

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
        let from_redis = loop {
            let asking = pin!(self.ask_redis(&question, report));
            if !question.waits || question.plan.is_some() {
                break asking.await;
            }
            // A waiter starts again under a new quota, and so is timed afresh.
            if let Either::Left((verdict, _)) =
                select(asking, pin!(self.quota_changed.notified())).await
            {
                break verdict;
            }
        };
        let verdict = match from_redis {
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
        } else if cost > quota.quota.smallest_burst() {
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

    /// Takes tokens that are due within `max_wait`, unless a refusal that still holds answers
    /// first.
    pub(super) async fn take(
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
        // Counting from before the question errs towards asking again too early, and loses no
        // token.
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
