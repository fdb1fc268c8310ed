//! A client that obeys the far side's requests for a pause.

use std::time::SystemTime;

use futures::future::join_all;
use http::Response;
use tokio::time::Instant;
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

/// Answers with the status in the path, and the request's own headers.
fn mirror() -> Handler {
    handler(async |req| {
        let headers = req.headers().clone();
        let mut response: Response<_> = send(&echo_status(), req).await;
        *response.headers_mut() = headers;
        response
    })
}

#[tokio::test(start_paused = true)]
async fn the_pause_is_what_was_asked_up_to_the_cap() {
    let (past, soon) = (SystemTime::now() - secs(60), SystemTime::now() + secs(3600));
    let (past, soon) = (httpdate::fmt_http_date(past), httpdate::fmt_http_date(soon));
    let rows = &[
        ("/429", &[("retry-after", "2")][..], 2000),
        ("/503", &[("retry-after", "999999")], 30_000),
        ("/503", &[("retry-after", "99999999999999999999999999")], 30_000),
        ("/429", &[("retry-after", &soon)], 30_000),
        ("/429", &[("retry-after", "Fri Dec 31 23:59:59 9999")], 30_000),
        ("/429", &[("retry-after", &past)], 0),
        ("/429", &[("retry-after", "-5")], 0),
        ("/429", &[], 0),
        ("/200", &[("retry-after", "2")], 0),
        ("/200", &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "250")], 250),
        ("/200", &[("grpc-status", "8"), ("grpc-retry-pushback-ms", "-1")], 0),
        ("/200", &[("grpc-status", "0"), ("grpc-retry-pushback-ms", "250")], 0),
    ];
    for quota in [Quota::per_second(100), Quota::UNLIMITED] {
        for &(path, headers, pause) in rows {
            let service = RateLayer::new(quota)
                .backpressure(FOREVER)
                .obey_retry_after(secs(30))
                .layer(mirror());
            send(&service, with_headers(path, headers)).await;
            let start = Instant::now();
            assert_eq!(
                (status(&service, get("/200")).await, start.elapsed()),
                (200, ms(pause)),
                "{headers:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn clones_resume_at_the_steady_rate_and_not_with_a_burst() {
    let quota = Quota::per_hour(1000).and(Quota::per_second(10));
    let (service, start) = (
        RateLayer::new(quota).wait(FOREVER).obey_retry_after(secs(60)).layer(mirror()),
        Instant::now(),
    );
    send(&service, with_headers("/429", &[("retry-after", "5")])).await;
    let times = join_all((0..3).map(|_| async {
        send(&service, get("/200")).await;
        start.elapsed()
    }));
    assert_eq!(times.await, [5000, 5100, 5200].map(ms));
}

#[tokio::test(start_paused = true)]
async fn a_pause_is_for_one_key_and_outlasts_a_change_of_quota() {
    let rate = RateLimiter::new(Quota::per_second(100));
    let layer = RateLayer::from(rate.clone())
        .key(|req| req.uri.query().map(Key::new))
        .obey_retry_after(secs(60));
    send(&layer.layer(mirror()), with_headers("/429?a", &[("retry-after", "5")])).await;
    rate.set_quota(Quota::per_second(1));
    assert_eq!(
        rate.for_key(Key::new("a")).try_acquire(1).unwrap_err().retry_after(),
        Some(secs(5))
    );
    assert_eq!(["a", "b"].map(|key| rate.for_key(Key::new(key)).available()), [0, 1]);
}
