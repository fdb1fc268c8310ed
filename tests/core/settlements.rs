//! Refunds and settlements in a local limit.

use tokio::time::advance;
use tower_weir::{Key, Quota, RateLayer, RateLimiter, RateScope, Usage};

use crate::support::settlements::*;
use crate::support::*;

struct Local(RateLimiter);

impl Local {
    fn new() -> Self {
        Self(RateLimiter::new(Quota::per_minute(1)))
    }

    fn key(&self) -> RateScope<'_> {
        self.0.for_key(Key::new("acme"))
    }
}

impl Account for Local {
    fn layer(&self) -> RateLayer {
        RateLayer::from(self.0.clone()).key(|_| Some(Key::new("acme")))
    }

    async fn available(&self, plan: Quota) -> u64 {
        self.key().with_plan(plan).available()
    }

    async fn reset(&self) {
        self.key().reset();
    }

    async fn set_used(&self, plan: Option<Quota>, used: u64) {
        let key = self.key();
        plan.map_or(key, |plan| key.with_plan(plan)).set_used(used);
    }

    async fn usage(&self, plan: Quota) -> Vec<Usage> {
        self.key().with_plan(plan).usage()
    }

    fn settle(&self, charged: u64, actual: u64) {
        self.key().settle(charged, actual);
    }
}

#[tokio::test(start_paused = true)]
async fn a_settlement_corrects_exactly_its_own_charge() {
    check_all(Local::new).await;
}

#[tokio::test(start_paused = true)]
async fn a_settlement_outlasts_the_period_of_its_charge() {
    a_second_settlement_takes_back_the_first(&Local::new(), secs(60)).await;
}

#[tokio::test(start_paused = true)]
async fn a_cost_that_grows_in_many_steps_is_refunded_whole() {
    let account = Local::new();
    let plan = "10000 in any 1h";
    charge(&account, plan, 7).await.unwrap();
    let stream = charge(&account, plan, 1).await.unwrap();
    for cost in 2..3000 {
        advance(secs(1)).await;
        stream.settle(cost);
    }
    stream.settle(0);
    assert_eq!(left(&account, plan).await, 9993);
}

#[tokio::test(start_paused = true)]
async fn a_refund_gives_nothing_to_a_key_that_was_forgotten_since() {
    let account = Local::new();
    let plan = "100 in any 1h";
    let old = charge(&account, plan, 60).await.unwrap();
    account.0.set_max_keys(0);
    account.0.set_max_keys(10);
    charge(&account, plan, 100).await.unwrap();
    old.settle(0);
    assert_eq!(left(&account, plan).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_longer_window_refunds_nothing_that_the_shorter_one_had_let_go() {
    let account = Local::new();
    let (short, long) = ("100 in any 1min", "100 in any 1h");
    let old = charge(&account, short, 30).await.unwrap();
    advance(secs(50)).await;
    charge(&account, short, 40).await.unwrap();
    advance(secs(20)).await;
    charge(&account, long, 10).await.unwrap();
    old.settle(0);
    assert_eq!(left(&account, long).await, 50);
}
