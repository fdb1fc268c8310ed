//! Plans, several quotas at once, and costs that are known only afterwards.

use http::Response;
use tokio::time::{Instant, advance, sleep};
use tower::Layer;
use tower_weir::{Charge, Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_request_chooses_its_plan() {
    let layer = RateLayer::new(Quota::per_hour(2)).plan(|req| match req.uri.path() {
        "/paid" => Some(Quota::per_hour(5)),
        "/staff" => Some(Quota::UNLIMITED),
        _ => None,
    });
    let service = layer
        .key(|req| req.uri.query().map(Key::new))
        .layer(hello());
    for (uri, passes) in [
        ("/free?a", 2),
        ("/paid?b", 5),
        ("/staff?c", 9),
        ("/staff?a", 9),
        ("/free?a", 0),
        ("/free", 2),
        ("/paid", 5),
    ] {
        assert_eq!(passing(&service, 9, |_| get(uri)).await, passes, "{uri}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_of_plan_keeps_the_balance_capped_at_the_new_burst() {
    let rate = RateLimiter::new(Quota::per_hour(10));
    let free = rate.for_key(Key::new("k"));
    let paid = free.with_plan(Quota::per_hour(100));
    paid.try_acquire(40).unwrap();
    assert_eq!(
        (
            paid.available(),
            free.with_plan(Quota::per_hour(10)).available(),
            paid.available()
        ),
        (60, 10, 60)
    );
    free.try_acquire(3).unwrap();
    paid.try_acquire(1).unwrap();
    assert_eq!(paid.available(), 6);

    rate.set_quota(Quota::per_hour(1));
    assert_eq!(paid.available(), 6);
    free.try_acquire(1).unwrap();
    advance(secs(3600)).await;
    assert_eq!(paid.available(), 100);
    paid.try_acquire(100).unwrap();
}

#[tokio::test(start_paused = true)]
async fn several_quotas_are_charged_together_or_not_at_all() {
    let quota = Quota::per_second(10).and(Quota::per_hour(1000));
    let service = RateLayer::new(quota)
        .key(|_| Some(Key::new("k")))
        .rate_limit_headers()
        .layer(hello());
    assert_eq!(passing(&service, 500, |_| get("/")).await, 10);
    let refusal = send(&service, get("/")).await;
    let items: Vec<_> = refusal.headers().get_all("ratelimit").iter().collect();
    assert_eq!(items, [r#""default";a=0;w=1"#, r#""default-2";a=990;w=36"#]);
}

#[tokio::test(start_paused = true)]
async fn the_longest_wait_of_several_quotas_counts() {
    let (rate, start) = (
        RateLimiter::new(Quota::per_second(2).and(Quota::per_minute(3))),
        Instant::now(),
    );
    rate.try_acquire(2).unwrap();
    assert_eq!(
        rate.try_acquire(1).unwrap_err().retry_after(),
        Some(ms(500))
    );
    assert_eq!(
        rate.try_acquire(2).unwrap_err().retry_after(),
        Some(secs(20))
    );
    rate.acquire(2, FOREVER).await.unwrap();
    assert_eq!(start.elapsed(), secs(20));
}

#[tokio::test(start_paused = true)]
async fn adding_or_reordering_quotas_keeps_each_balance() {
    let rate = RateLimiter::new(Quota::per_hour(10));
    rate.try_acquire(7).unwrap();
    rate.set_quota(Quota::per_second(50).and(Quota::per_hour(20)));
    advance(secs(1)).await;
    assert_eq!(rate.available(), 3);
}

#[tokio::test(start_paused = true)]
async fn only_failed_logins_count_and_fifty_at_once_cannot_slip_through() {
    let meter = Meter::default();
    let layer =
        RateLayer::new(Quota::per_hour(5)).settle(|res| res.status.is_success().then_some(0));
    let service = layer.layer(handler({
        let meter = meter.clone();
        move |req| {
            meter.enter(1);
            async move {
                sleep(ms(10)).await;
                send(&echo_status(), req).await
            }
        }
    }));
    for _ in 0..20 {
        assert_eq!(status(&service, get("/200")).await, 200);
    }
    passing(&service, 50, |_| get("/401")).await;
    assert_eq!(meter.total(), 20 + 5);
}

#[tokio::test(start_paused = true)]
async fn a_handler_settles_its_cost_even_after_the_response() {
    let rate = RateLimiter::new(Quota::new(0, secs(1)).burst(1000));
    let layer = RateLayer::from(rate.clone())
        .cost(|_| 100)
        .key(|_| Some(Key::new("k")))
        .with_handle();
    let service = layer.layer(handler(async |req| {
        let charge = req.extensions().get::<Charge>().cloned().unwrap();
        charge.settle(30);
        tokio::spawn(async move {
            sleep(secs(1)).await;
            charge.settle(950);
        });
        Response::default()
    }));
    assert_eq!(
        (
            status(&service, get("/")).await,
            rate.for_key(Key::new("k")).available()
        ),
        (200, 970)
    );
    sleep(secs(2)).await;
    assert_eq!(
        (
            status(&service, get("/")).await,
            rate.for_key(Key::new("k")).available()
        ),
        (429, 50)
    );
}

#[tokio::test(start_paused = true)]
async fn a_further_charge_is_a_debt_and_a_refund_stops_at_the_burst() {
    let rate = RateLimiter::new(Quota::per_second(10));
    rate.settle(0, 29);
    assert_eq!(
        rate.try_acquire(1).unwrap_err().retry_after(),
        Some(secs(2))
    );
    rate.settle(1000, 0);
    assert_eq!(rate.available(), 10);
}

#[tokio::test(start_paused = true)]
async fn going_back_and_forth_between_two_bursts_mints_nothing() {
    let (rate, mut granted) = (RateLimiter::new(Quota::per_second(100)), 0);
    let large = rate.for_key(Key::new("k"));
    for _ in 0..100 {
        for (plan, cost) in [
            (large, 90),
            (large.with_plan(Quota::per_second(100).burst(10)), 1),
        ] {
            granted += plan.try_acquire(cost).map_or(0, |()| cost);
        }
        advance(ms(20)).await;
    }
    assert!(granted <= 100 + 200, "{granted}");
}

#[tokio::test(start_paused = true)]
async fn a_key_that_has_refilled_starts_full_on_a_larger_plan() {
    let rate = RateLimiter::new(Quota::per_hour(1));
    let on = |count| {
        rate.for_key(Key::new("k"))
            .with_plan(Quota::per_hour(count))
    };
    (0..2).for_each(|_| on(10).try_acquire(1).unwrap());
    advance(secs(720)).await;
    on(100).try_acquire(100).unwrap();
}

#[tokio::test(start_paused = true)]
async fn keys_on_plans_are_forgotten_by_the_share_that_they_have_spent() {
    let rate = RateLimiter::new(Quota::per_hour(1));
    let on = |count: u64| {
        rate.for_key(Key::new(count.to_string()))
            .with_plan(Quota::per_hour(count))
    };
    on(1000).try_acquire(100).unwrap();
    on(10).try_acquire(9).unwrap();
    rate.set_max_keys(1);
    assert_eq!((on(1000).available(), on(10).available()), (1000, 1));
}

#[tokio::test(start_paused = true)]
async fn a_known_key_moves_to_its_plan_at_its_next_request() {
    let rate = RateLimiter::new(Quota::per_hour(10));
    let key = rate.for_key(Key::new("k"));
    key.try_acquire(1).unwrap();
    key.with_plan(Quota::per_hour(2)).try_acquire(1).unwrap();
    assert_eq!(key.available(), 1);
    assert!(
        key.with_plan(Quota::per_hour(2))
            .acquire(3, FOREVER)
            .await
            .is_err()
    );
}
