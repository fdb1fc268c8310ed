//! A refund or a settlement corrects exactly its own charge. Every store runs these same cases.

use std::time::Duration;

use http::request::Parts;
use tower::Layer;
use tower_weir::{Charge, Quota, RateLayer, Usage};

use super::*;

/// One key of a limit, which is reached by requests through `layer` and by direct calls.
pub trait Account {
    fn layer(&self) -> RateLayer;
    async fn available(&self, plan: Quota) -> u64;
    async fn reset(&self);
    async fn set_used(&self, plan: Option<Quota>, used: u64);
    async fn usage(&self, plan: Quota) -> Vec<Usage>;
    fn settle(&self, charged: u64, actual: u64);
}

fn text_of<T: std::str::FromStr>(req: &Parts, name: &str) -> Option<T> {
    req.headers.get(name)?.to_str().ok()?.parse().ok()
}

/// Sends a request, and returns its charge if it is admitted.
pub async fn charge(account: &impl Account, plan: &str, cost: u64) -> Option<Charge> {
    let echo = handler(async |req| {
        let mut response = Response::default();
        *response.extensions_mut() = req.extensions().clone();
        response
    });
    let layer = account.layer().with_handle();
    let layer = layer.plan(|req| text_of(req, "plan"));
    let layer = layer.cost(|req| text_of(req, "cost").unwrap());
    let req = with_headers("/", &[("plan", plan), ("cost", &cost.to_string())]);
    send(&layer.layer(echo), req)
        .await
        .extensions_mut()
        .remove()
}

pub async fn left(account: &impl Account, plan: &str) -> u64 {
    account.available(plan.parse().unwrap()).await
}

const MONTH: &str = "1000 in any 30d";
const DAY: &str = "1000 in any 1d";
const BUCKET: &str = "1/day burst 1000";

/// `new` makes an account that nothing has been charged to. No case needs time to pass.
pub async fn check_all<A: Account>(new: impl Fn() -> A) {
    for plan in [MONTH, BUCKET] {
        a_refund_from_before_a_reset_gives_nothing(&new(), plan).await;
        a_huge_settlement_can_be_taken_back(&new(), plan).await;
        a_direct_settlement_needs_no_plan(&new(), plan).await;
        a_count_that_is_set_takes_further_charges_but_no_refunds(&new(), plan).await;
    }
    for short in ["1/h burst 100", "100 in any 1h"] {
        a_count_is_set_in_the_longest_quota(&new(), short).await;
    }
    setting_a_count_ends_a_lock_out(&new()).await;
    let calendar = cfg!(feature = "calendar").then_some("1000 per calendar year");
    for plan in [MONTH, BUCKET].into_iter().chain(calendar) {
        a_count_that_is_set_needs_no_plan(&new(), plan).await;
    }
    a_window_counts_what_another_window_granted(&new()).await;
    for (charged, other) in [(MONTH, BUCKET), (BUCKET, MONTH)] {
        a_refund_goes_only_to_the_kind_of_quota_that_was_charged(&new(), charged, other).await;
    }
    #[cfg(feature = "calendar")]
    refunds_outlast_a_change_of_the_billing_day(&new()).await;
}

async fn a_refund_from_before_a_reset_gives_nothing(account: &impl Account, plan: &str) {
    let old = charge(account, plan, 100).await.unwrap();
    old.settle(300);
    account.reset().await;
    let new = charge(account, plan, 1000).await.unwrap();
    old.settle(0);
    assert_eq!(left(account, plan).await, 0, "{plan}");
    new.settle(400);
    assert_eq!(left(account, plan).await, 600, "{plan}");
}

/// What is used of each quota.
async fn used(account: &impl Account, plan: &str) -> Vec<u64> {
    let usage = account.usage(plan.parse().unwrap()).await;
    usage.iter().map(Usage::used).collect()
}

async fn a_count_that_is_set_takes_further_charges_but_no_refunds(
    account: &impl Account,
    plan: &str,
) {
    account.set_used(plan.parse().ok(), 2730).await;
    assert_eq!(used(account, plan).await, [2730], "{plan}");
    assert!(charge(account, plan, 1).await.is_none(), "{plan}");

    account.set_used(plan.parse().ok(), 0).await;
    let cheaper = charge(account, plan, 300).await.unwrap();
    let dearer = charge(account, plan, 300).await.unwrap();
    account.set_used(plan.parse().ok(), 500).await;
    cheaper.settle(0);
    dearer.settle(340);
    charge(account, plan, 100).await.unwrap().settle(2);
    assert_eq!(used(account, plan).await, [542], "{plan}");
}

async fn a_count_is_set_in_the_longest_quota(account: &impl Account, short: &str) {
    let plan = &format!("{MONTH} and {short}");
    charge(account, plan, 40).await.unwrap();
    for (count, expected) in [(900, [900, 40]), (7, [7, 7]), (0, [0, 0])] {
        account.set_used(plan.parse().ok(), count).await;
        assert_eq!(used(account, plan).await, expected, "{plan}");
    }
}

async fn a_count_that_is_set_needs_no_plan(account: &impl Account, plan: &str) {
    charge(account, plan, 900).await.unwrap();
    for count in [50, 2730] {
        account.set_used(None, count).await;
        assert_eq!(used(account, plan).await, [count], "{plan}");
    }
}

async fn setting_a_count_ends_a_lock_out(account: &impl Account) {
    let layer = account.layer().lock_out(secs(900)).cost(|_| 600);
    let service = layer.plan(|_| MONTH.parse().ok()).layer(hello());
    assert_eq!(status(&service, get("/")).await, 200);
    assert_eq!(
        (used(account, MONTH).await, left(account, MONTH).await),
        (vec![600], 0)
    );
    account.set_used(MONTH.parse().ok(), 400).await;
    assert_eq!(status(&service, get("/")).await, 200);
}

async fn a_huge_settlement_can_be_taken_back(account: &impl Account, plan: &str) {
    charge(account, plan, 100).await.unwrap();
    let own = charge(account, plan, 10).await.unwrap();
    for huge in [u64::MAX, 1 << 53, 1 << 48] {
        own.settle(huge);
        assert_eq!(left(account, plan).await, 0, "{plan}");
        own.settle(20);
        assert_eq!(left(account, plan).await, 880, "{plan}, after {huge}");
    }
}

async fn a_direct_settlement_needs_no_plan(account: &impl Account, plan: &str) {
    charge(account, plan, 900).await.unwrap();
    account.settle(100, 50);
    assert_eq!(left(account, plan).await, 150, "{plan}");
    account.settle(100, 200);
    assert_eq!(left(account, plan).await, 50, "{plan}");
}

async fn a_window_counts_what_another_window_granted(account: &impl Account) {
    let first = charge(account, MONTH, 10).await.unwrap();
    let second = charge(account, DAY, 900).await.unwrap();
    assert_eq!(left(account, MONTH).await, 90);
    first.settle(0);
    assert!(charge(account, MONTH, 101).await.is_none());
    second.settle(800);
    assert_eq!(left(account, MONTH).await, 200);
    assert_eq!(left(account, DAY).await, 200);
}

async fn a_refund_goes_only_to_the_kind_of_quota_that_was_charged(
    account: &impl Account,
    charged: &str,
    other: &str,
) {
    charge(account, other, 1).await.unwrap();
    let own = charge(account, charged, 500).await.unwrap();
    charge(account, other, 699).await.unwrap();
    own.settle(100);
    assert_eq!(left(account, other).await, 300, "charged under {charged}");
    assert_eq!(left(account, charged).await, 900, "charged under {charged}");
}

#[cfg(feature = "calendar")]
async fn refunds_outlast_a_change_of_the_billing_day(account: &impl Account) {
    let from = |day| format!("100 per calendar month from day {day}");
    // Whatever today is, one of the orders moves the end of the period further away.
    for (old, new) in [(from(1), from(17)), (from(17), from(1))] {
        account.reset().await;
        charge(account, &old, 1).await.unwrap();
        charge(account, &new, 50).await.unwrap().settle(0);
        assert_eq!(left(account, &new).await, 99);
    }
}

/// It sleeps for a little over `period`.
pub async fn a_second_settlement_takes_back_the_first(account: &impl Account, period: Duration) {
    let plan = format!("100 in any {}ms", period.as_millis());
    let own = charge(account, &plan, 10).await.unwrap();
    tokio::time::sleep(period * 3 / 4).await;
    charge(account, &plan, 5).await.unwrap();
    own.settle(90);
    tokio::time::sleep(period * 3 / 10).await;
    // The first 10 have expired, and 10 of the further 80 remain.
    own.settle(20);
    assert_eq!(left(account, &plan).await, 85);
    own.settle(0);
    assert_eq!(left(account, &plan).await, 95);
}
