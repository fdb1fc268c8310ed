//! The limits that the replicas share, and the callers that use them.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::{sleep, timeout};
use tower_weir::{Quota, RedisBulkhead, RedisRateLimiter, RedisStore, Rejection, Snapshot};

use super::history::{Outcome, Purchase, Recorder, Request, Span, Work};
use crate::proxy::Proxy;
use crate::server::*;
use crate::support::*;

pub const REPLICAS: u64 = 3;
pub const TIMEOUT: Duration = Duration::from_millis(500);
/// A billed quota with settlements, too large to run out.
pub const CREDITS: u64 = 20_000;
/// A billed quota that a customer soon uses up.
pub const TRIAL: u64 = 30;
/// A billed quota that runs out too, but earns a token a second so that it can be prefetched.
pub const PACK: u64 = 40;
pub const PACK_BATCH: u64 = 10;
/// A short quota with waiters, which is always in demand.
pub const RATE: u64 = 100;
pub const BURST: u64 = 36;
pub const SLOTS: u64 = 6;
pub const LEASE: Duration = Duration::from_secs(3);

/// Customers have a bucket or a window, and neither earns a token during a run.
fn plan(customer: u64, count: u64) -> Quota {
    let text = if customer.is_multiple_of(2) {
        "/year"
    } else {
        " in any 1day"
    };
    format!("{count}{text}").parse().unwrap()
}

fn pack() -> Quota {
    Quota::per_second(1).burst(PACK)
}

/// New customers keep arriving, so each fault finds some that are unknown, half spent and spent.
fn pick_customer(rng: &mut Rng, recorder: &Recorder) -> u64 {
    let newest = recorder.history().trials.len() as u64 / (2 * TRIAL);
    if rng.u8(..8) == 0 {
        rng.u64(..=newest)
    } else {
        newest.saturating_sub(rng.u64(..3))
    }
}

pub struct Replica {
    id: u64,
    pub store: RedisStore,
    pub proxy: Proxy,
    credits: RedisRateLimiter,
    trials: RedisRateLimiter,
    packs: RedisRateLimiter,
    fast: RedisRateLimiter,
    db: RedisBulkhead,
}

impl Replica {
    pub async fn start(id: u64, store: RedisStore, proxy: Proxy, prefetches: bool) -> Self {
        let store = store
            .timeout(TIMEOUT)
            .replicas(REPLICAS as u32)
            .lease(LEASE);
        let limiter = |name, quota| RedisRateLimiter::new(&store, name, quota).unwrap();
        let fast = limiter("fast", Quota::per_second(RATE).burst(BURST));
        let fast = fast.prefetch(ms(if prefetches { 100 } else { 0 })).unwrap();
        let packs = limiter("packs", pack());
        let packs = packs
            .prefetch(secs(if prefetches { PACK_BATCH } else { 0 }))
            .unwrap();
        let (credits, trials) = (
            limiter("credits", plan(0, CREDITS)),
            limiter("trials", plan(0, TRIAL)),
        );
        let db = RedisBulkhead::new(&store, "db", SLOTS).unwrap();
        until_up(&store).await;
        Self {
            id,
            store,
            proxy,
            credits,
            trials,
            packs,
            fast,
            db,
        }
    }

    /// Makes requests until the run ends, and then shuts down as a server should.
    pub async fn work(&self, mut rng: Rng, recorder: &Recorder) {
        let callers = (0..10)
            .map(|caller| (caller, rng.fork()))
            .map(async |(caller, mut rng)| {
                while !recorder.has_ended() {
                    match caller {
                        0 => self.use_trial(&mut rng, recorder).await,
                        1..3 => self.use_credits(&mut rng, recorder).await,
                        3..6 => self.use_fast(&mut rng, recorder).await,
                        6 => self.use_pack(&mut rng, recorder).await,
                        _ => self.use_db(&mut rng, recorder).await,
                    }
                    sleep(ms(rng.u64(..20))).await;
                }
            });
        callers.collect::<FuturesUnordered<_>>().count().await;
        eventually("it has sent everything", async || {
            self.store.flush().await.is_ok()
        })
        .await;
    }

    /// A replica sends its leases again when it connects, and this is answered after them.
    pub async fn until_leases_are_sent(&self) {
        eventually("Redis answers", async || self.db.in_flight().await.is_ok()).await;
    }

    /// One patient caller makes all of these, so the checker can tell what its replica last heard.
    async fn use_trial(&self, rng: &mut Rng, recorder: &Recorder) {
        let customer = pick_customer(rng, recorder);
        let scope = self
            .trials
            .for_key(customer.into())
            .with_plan(plan(customer, TRIAL));
        let (request, _) = self
            .ask(
                recorder,
                || self.trials.snapshot(),
                secs(60),
                scope.try_acquire(1),
            )
            .await;
        let actual = request.is_granted().into();
        recorder.history().trials.push(Purchase {
            request,
            customer,
            estimate: 1,
            actual,
        });
    }

    async fn use_pack(&self, rng: &mut Rng, recorder: &Recorder) {
        let customer = pick_customer(rng, recorder);
        let asking = self.packs.for_key(customer.into()).try_acquire(1);
        let (request, _) = self
            .ask(recorder, || self.packs.snapshot(), secs(60), asking)
            .await;
        let actual = request.is_granted().into();
        recorder.history().packs.push(Purchase {
            request,
            customer,
            estimate: 1,
            actual,
        });
    }

    async fn use_credits(&self, rng: &mut Rng, recorder: &Recorder) {
        let (customer, estimate) = (pick_customer(rng, recorder), rng.u64(1..30));
        let scope = self
            .credits
            .for_key(customer.into())
            .with_plan(plan(customer, CREDITS));
        let asking = scope.try_acquire(estimate);
        let (mut request, _) = self
            .ask(recorder, || self.credits.snapshot(), patience(rng), asking)
            .await;
        let mut actual = 0;
        if request.is_granted() {
            // A fault can come between the charge and its settlement.
            sleep(ms(rng.u64(..40))).await;
            actual = rng.u64(..20);
            scope.settle(estimate, actual);
            request.span.to = recorder.now();
        }
        recorder.history().credits.push(Purchase {
            request,
            customer,
            estimate,
            actual,
        });
    }

    async fn use_fast(&self, rng: &mut Rng, recorder: &Recorder) {
        let asking = self.fast.acquire(1, ms(rng.u64(..2) * 300));
        let (request, _) = self
            .ask(recorder, || self.fast.snapshot(), patience(rng), asking)
            .await;
        recorder.history().fast.push(request);
    }

    async fn use_db(&self, rng: &mut Rng, recorder: &Recorder) {
        let (cost, could_wait) = (rng.u64(1..3), rng.bool());
        let asking = self.db.acquire(cost, ms(if could_wait { 200 } else { 0 }));
        let (request, lease) = self
            .ask(recorder, || self.db.snapshot(), patience(rng), asking)
            .await;
        if let Some(_lease) = lease {
            // Now and then the work outlasts a lease.
            sleep(if rng.u16(..400) == 0 {
                LEASE + secs(1)
            } else {
                ms(rng.u64(5..60))
            })
            .await;
            recorder.history().work.push(Work {
                request,
                could_wait,
                cost,
                ended: recorder.now(),
            });
        }
    }

    /// All callers share a thread, so a failure that is counted during a poll is this request's.
    async fn ask<T>(
        &self,
        recorder: &Recorder,
        snapshot: impl Fn() -> Snapshot,
        patience: Duration,
        asking: impl Future<Output = Result<T, Rejection>>,
    ) -> (Request, Option<T>) {
        let (from, mut asking, mut is_alone) = (recorder.now(), pin!(asking), false);
        let watched = poll_fn(|cx| {
            let before = snapshot().store_failures();
            let poll = asking.as_mut().poll(cx);
            is_alone |= snapshot().store_failures() > before;
            poll
        });
        let (outcome, grant) = match timeout(patience, watched).await {
            Ok(Ok(grant)) => (Outcome::Granted, Some(grant)),
            Ok(Err(_)) => (Outcome::Refused, None),
            Err(_) => (Outcome::Abandoned, None),
        };
        let span = Span {
            from,
            to: recorder.now(),
        };
        if is_alone {
            let (status, mut history) = (self.store.status().borrow().clone(), recorder.history());
            if history
                .statuses
                .iter()
                .all(|(earlier, _)| *earlier != status)
            {
                history.statuses.push((status, span.to));
            }
        }
        (
            Request {
                replica: self.id,
                span,
                outcome,
                is_alone,
            },
            grant,
        )
    }
}

/// Some callers leave during a round trip, some in a queue, and some outlast the timeout.
fn patience(rng: &mut Rng) -> Duration {
    let most = [3, 100, 1000, 1000][rng.usize(..4)];
    ms(rng.u64(..most))
}

/// What Redis holds once the replicas have shut down.
pub struct Books {
    /// What each customer has been charged, up to the whole quota.
    pub credits: Vec<u64>,
    pub trials: Vec<u64>,
    pub packs: Vec<u64>,
    pub slots: u64,
    /// When the packs had been read.
    pub read_by: Duration,
}

pub async fn audit(store: RedisStore, recorder: &Recorder) -> Books {
    let (store, customers) = (store.timeout(secs(20)), recorder.history().customers());
    let packs = RedisRateLimiter::new(&store, "packs", pack()).unwrap();
    let packs = join_all((0..customers).map(|n| packs.for_key(n.into()).available())).await;
    let packs = packs.into_iter().map(|left| PACK - left.unwrap()).collect();
    let read_by = recorder.now();
    let charges = async |name, count| {
        let limiter = RedisRateLimiter::new(&store, name, plan(0, count)).unwrap();
        let left = (0..customers).map(|n| limiter.for_key(n.into()).with_plan(plan(n, count)));
        let left = join_all(left.map(|scope| scope.available())).await;
        left.into_iter().map(|left| count - left.unwrap()).collect()
    };
    let db = RedisBulkhead::new(&store, "db", SLOTS).unwrap();
    // A call that a fault held up can run after its own release, and then holds slots for one lease.
    let freed = async {
        while db.in_flight().await != Ok(0) {
            sleep(ms(50)).await;
        }
    };
    _ = timeout(LEASE, freed).await;
    let (credits, trials) = (
        charges("credits", CREDITS).await,
        charges("trials", TRIAL).await,
    );
    Books {
        credits,
        trials,
        packs,
        slots: db.in_flight().await.unwrap(),
        read_by,
    }
}
