//! What a key has used: reading it, setting it, and showing it in headers.

use axum::body::Body;
use futures::StreamExt;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::Layer;
use tower_weir::{BulkheadLayer, Charge, Key, Quota, RateLayer, RateLimiter, Usage};

use crate::support::*;

fn limiter(quota: &str) -> RateLimiter {
    RateLimiter::new(quota.parse().unwrap())
}

fn counts(usage: &[Usage]) -> Vec<(u64, u64)> {
    usage
        .iter()
        .map(|one| (one.used(), one.remaining()))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn used_goes_above_the_limit_after_a_settlement() {
    let rate = limiter("1000/h and 1000 in any 1h");
    rate.try_acquire(100).unwrap();
    assert_eq!(counts(&rate.usage()), [(100, 900); 2]);
    rate.settle(100, 2730);
    assert_eq!(counts(&rate.usage()), [(2730, 0); 2]);
    sleep(secs(1800)).await;
    assert_eq!(counts(&rate.usage()), [(2230, 0), (2730, 0)]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_has_used_nothing_and_leaves_a_newcomer_nothing() {
    for quota in ["10/h", "10 in any 1h"] {
        let rate = limiter(quota);
        rate.try_acquire(10).unwrap();
        let _waiter = queued(rate.acquire(1, FOREVER));
        assert_eq!(counts(&rate.usage()), [(10, 0)], "{quota}");
    }
}

#[tokio::test(start_paused = true)]
async fn setting_used_serves_waiters_and_reaches_one_key_on_its_plan() {
    let rate = limiter("5/min");
    let plan = "1000 in any 30d".parse().unwrap();
    let acme = rate.for_key(Key::new("acme")).with_plan(plan);
    for used in [u64::MAX, 1000] {
        acme.set_used(used);
        assert_eq!(counts(&acme.usage()), [(used, 0)]);
    }
    let waiter = queued(acme.acquire(10, FOREVER));
    // Without a plan, it stays on the one that it has.
    rate.for_key(Key::new("acme")).set_used(990);
    at_once(waiter).unwrap();
    assert_eq!(counts(&acme.usage()), [(1000, 0)]);
    assert_eq!(rate.for_key(Key::new("other")).available(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_count_that_is_set_on_a_full_bucket_takes_no_old_refund() {
    let rate = limiter("1000/s");
    let layer = RateLayer::from(rate.clone())
        .key(|_| Some(Key::new("acme")))
        .cost(|_| 100);
    let slow = queued(send(&layer.count([500]).layer(taking(secs(1))), get("/")));
    sleep(secs(1)).await;
    let acme = rate.for_key(Key::new("acme"));
    acme.set_used(900);
    slow.await;
    assert_eq!(acme.usage()[0].used(), 900);
}

#[tokio::test(start_paused = true)]
async fn headers_show_a_recorded_cost_once_the_charge_is_dropped() {
    let layer = RateLayer::from(limiter("1000/h"))
        .cost(|_| 500)
        .with_handle();
    let service = layer.usage_headers(show).layer(handler(async |req| {
        req.extensions().get::<Charge>().unwrap().record(7);
        Response::default()
    }));
    assert_eq!(
        header(&send(&service, get("/")).await, "x-usage"),
        Some("[(7, 993)]")
    );
}

#[tokio::test(start_paused = true)]
async fn setting_used_leaves_a_pause_in_force() {
    let rate = limiter("10/s and 100 in any 1h");
    let acme = rate.for_key(Key::new("acme"));
    acme.pause(secs(60));
    acme.set_used(0);
    assert_eq!(counts(&acme.usage())[1], (0, 0));
    assert_eq!(
        acme.try_acquire(1).unwrap_err().retry_after(),
        Some(secs(60))
    );
}

fn show(usage: &[Usage], headers: &mut HeaderMap) {
    let text = format!("{:?}", counts(usage));
    headers.append("x-usage", text.try_into().unwrap());
}

#[tokio::test(start_paused = true)]
async fn own_headers_go_on_the_responses_that_get_the_built_in_ones() {
    let layer = RateLayer::new("4 in any 1h and 100/h".parse().unwrap())
        .except(["/204"])
        .settle(|res| (res.status == 201).then_some(2));
    let own = layer.clone().usage_headers(show).layer(mirror());
    let both = layer
        .usage_headers(show)
        .rate_limit_headers()
        .layer(mirror());
    let shown = async |req| {
        let response = send(&both, req).await;
        let usage = header(&response, "x-usage").map(str::to_owned);
        assert_eq!(
            usage.is_some(),
            response.headers().contains_key("ratelimit")
        );
        (response.status().as_u16(), usage.unwrap_or_default())
    };
    assert_eq!(shown(get("/204")).await, (204, "".into()));
    assert_eq!(shown(get("/302")).await, (302, "".into()));
    assert_eq!(
        shown(with_headers("/200", &[("cache-control", "public")])).await,
        (200, "".into())
    );
    assert_eq!(shown(get("/201")).await, (201, "[(4, 0), (4, 96)]".into()));
    assert_eq!(shown(get("/200")).await, (429, "[(4, 0), (4, 96)]".into()));

    let response = send(&own, get("/200")).await;
    assert!(
        response.headers().contains_key("x-usage") && !response.headers().contains_key("ratelimit")
    );
}

#[tokio::test(start_paused = true)]
async fn each_joined_limit_shows_its_own_usage_and_none_in_shadow() {
    let layer = |quota: &str| RateLayer::from(limiter(quota)).usage_headers(show);
    let joined = layer("9/h")
        .and(layer("1/h"))
        .and(layer("7/h").shadow(true));
    let service = joined.layer(hello());
    for expected in [200, 429] {
        let response = send(&service, get("/")).await;
        let lines: Vec<_> = response.headers().get_all("x-usage").iter().collect();
        assert_eq!(response.status(), expected);
        assert_eq!(lines, ["[(1, 8)]", "[(1, 0)]"]);
    }
}

#[tokio::test(start_paused = true)]
async fn an_exact_wait_is_given_in_milliseconds_too() {
    let waits = |response: &Response<_>| {
        ["retry-after", "retry-after-ms"]
            .map(|name| header(response, name).unwrap_or("").to_owned())
    };
    let quota = Quota::per_minute(225).burst(1);
    let service = RateLayer::new(quota).layer(hello());
    send(&service, get("/")).await;
    assert_eq!(waits(&send(&service, get("/")).await), ["1", "267"]);

    // A hook that hides the wait hides both.
    let hidden = RateLayer::new(quota).on_refusal(|rejection, req| {
        let mut response = rejection.to_response(req);
        response.headers_mut().remove("retry-after");
        response
    });
    let service = hidden.layer(hello());
    send(&service, get("/")).await;
    assert_eq!(waits(&send(&service, get("/")).await), ["", ""]);

    // The refusal further in has spent the last token of the outer limit.
    let outer = RateLayer::new(Quota::new(2, ms(4500))).rate_limit_headers();
    let service = (outer, RateLayer::new(quota)).layer(hello());
    send(&service, get("/")).await;
    let response = send(&service, get("/")).await.map(Body::new);
    assert_eq!(header(&response, "retry-after-ms"), Some("2250"));

    let service = BulkheadLayer::new(1).layer(hello());
    let _running = send(&service, get("/")).await;
    assert_eq!(waits(&send(&service, get("/")).await), ["1", ""]);
}

/// Streams chunks of 40 tokens, and settles at 1 after the sixth.
fn model() -> Handler {
    handler(async |req| {
        let charge = req.extensions().get::<Charge>().unwrap().clone();
        let chunks = futures::stream::iter(1..=6).map(move |sent| {
            match sent {
                6 => charge.settle(1),
                _ => charge.record(40 * sent),
            }
            Ok::<_, std::io::Error>("word")
        });
        Response::new(Body::from_stream(chunks))
    })
}

#[tokio::test(start_paused = true)]
async fn a_client_that_hangs_up_pays_for_what_it_got() {
    // The chunks that are read, then what is used meanwhile and afterwards.
    for (read, expected) in [
        (0, [100, 100]),
        (1, [100, 40]),
        (4, [160, 160]),
        (6, [1, 1]),
    ] {
        let rate = limiter("1000 in any 1h");
        let layer = RateLayer::from(rate.clone()).cost(|_| 100).with_handle();
        let mut body = send(&layer.layer(model()), get("/")).await.into_body();
        for _ in 0..read {
            body.frame().await.unwrap().unwrap();
        }
        let meanwhile = rate.usage()[0].used();
        drop(body);
        assert_eq!([meanwhile, rate.usage()[0].used()], expected, "{read}");
    }
}
