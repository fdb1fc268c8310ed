//! A request waits for its token unless a well-formed `grpc-timeout` ends first.

#![no_main]

use std::convert::Infallible;
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_weir::{Quota, RateLayer, RateLimiter};

/// The grammar read a second way, in nanoseconds.
fn expected(value: &HeaderValue) -> Option<u128> {
    let units = [
        ('H', 3600e9),
        ('M', 60e9),
        ('S', 1e9),
        ('m', 1e6),
        ('u', 1e3),
        ('n', 1.0),
    ]
    .into_iter();
    let text = value
        .to_str()
        .ok()
        .filter(|text| text.len() <= 9 && !text.starts_with('+'))?;
    units
        .filter_map(|(unit, nanos)| Some((text.strip_suffix(unit)?, nanos as u128)))
        .find_map(|(amount, nanos)| Some(amount.parse::<u128>().ok()? * nanos))
}

libfuzzer_sys::fuzz_target!(|input: (u16, &[u8])| {
    let Ok(value) = HeaderValue::from_bytes(input.1) else {
        return;
    };
    let wait = Duration::from_millis(u64::from(input.0).pow(2) + 1);
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(async {
            let rate = RateLimiter::new(Quota::new(1, wait));
            rate.try_acquire(1).unwrap();
            let inner = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
            let service = RateLayer::from(rate).wait(Duration::MAX).layer(inner);
            let req = Request::builder()
                .header("grpc-timeout", &value)
                .body(String::new())
                .unwrap();
            let admitted = service.oneshot(req).await.unwrap().status() == 200;
            assert_eq!(
                admitted,
                expected(&value).is_none_or(|timeout| timeout >= wait.as_nanos())
            );
        });
});
