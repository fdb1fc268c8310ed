//! No `Retry-After`, gRPC pushback or count pauses a client past its cap, and a number is obeyed exactly.

#![no_main]

use std::convert::Infallible;
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_weir::{Quota, RateLayer, RateLimiter};

const CAP: Duration = Duration::from_secs(600);

async fn pause_after(response: Response<String>) -> Duration {
    let rate = RateLimiter::new(Quota::per_second(10));
    let inner = service_fn(|_| std::future::ready(Ok::<_, Infallible>(response.clone())));
    let client = RateLayer::from(rate.clone())
        .obey_retry_after(CAP)
        .obey_remaining(CAP)
        .layer(inner);
    client.oneshot(Request::new(String::new())).await.unwrap();
    rate.reserve(1).unwrap().delay()
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(value) = HeaderValue::from_bytes(bytes) else {
        return;
    };
    let number = value.to_str().ok().filter(|text| !text.starts_with('+'));
    let number = number.and_then(|text| text.parse::<u64>().ok());
    let http = Response::builder()
        .status(429)
        .header("retry-after", &value);
    let count = Response::builder()
        .header("ratelimit", &value)
        .header("x-ratelimit-remaining", 0)
        .header("x-ratelimit-reset", &value);
    let grpc = Response::builder()
        .header("grpc-status", 8)
        .header("grpc-retry-pushback-ms", value);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(async {
            let asked = [
                number.map(Duration::from_secs),
                number.map(Duration::from_millis),
                None,
            ];
            for (response, asked) in [http, grpc, count].into_iter().zip(asked) {
                let pause = pause_after(response.body(String::new()).unwrap()).await;
                assert!(pause <= CAP && asked.is_none_or(|asked| pause == asked.min(CAP)));
            }
        });
});
