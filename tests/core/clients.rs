//! Clients of a provider whose rate is unknown, or who asks for a pause.
//!
//! `cargo test --test core clients -- --nocapture` prints the table of `docs/performance.md`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Response;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Client {
    Adapting,
    /// It keeps to the provider's first rate.
    Fixed,
    /// Each caller doubles its sleep after a refusal.
    Backoff,
}

/// Runs callers that always have work, against a bucket whose rate halves and then triples. For each
/// rate it gives the share that was used and the share of calls that were refused, once 20 s or 200
/// calls have passed.
async fn run(client: Client, first_rate: u64, burst_seconds: f64) -> [[f64; 2]; 3] {
    let quota = |rate: f64| {
        Quota::new((rate * 1000.0) as u64, secs(1000)).burst(((rate * burst_seconds) as u64).max(2))
    };
    let provider = RateLimiter::new(quota(first_rate as f64));
    let counts = Arc::new(Mutex::new([0.0; 2]));
    let (bucket, tally) = (provider.clone(), counts.clone());
    let network = handler(move |_| {
        let is_refused = bucket.try_acquire(1).is_err();
        tally.lock().unwrap()[usize::from(is_refused)] += 1.0;
        async move {
            sleep(ms(30)).await;
            Response::builder().status(if is_refused { 429 } else { 200 }).body("".into()).unwrap()
        }
    });
    let service = match client {
        Client::Adapting => RateLayer::new(Quota::per_second(2000)).adapt_to_refusals(),
        Client::Fixed => RateLayer::new(Quota::per_second(first_rate).burst(1)),
        Client::Backoff => RateLayer::new(Quota::UNLIMITED),
    };
    let service = service.wait(FOREVER).layer(network);
    let mut callers = tokio::task::JoinSet::new();
    for _ in 0..4 + first_rate / 12 {
        let service = service.clone();
        callers.spawn(async move {
            let mut backoff = Duration::ZERO;
            loop {
                let is_refused =
                    status(&service, get("/")).await == 429 && client == Client::Backoff;
                backoff = if is_refused {
                    (2 * backoff).clamp(ms(100), secs(30))
                } else {
                    Duration::ZERO
                };
                sleep(backoff).await;
            }
        });
    }
    let mut results = [[0.0; 2]; 3];
    for (result, factor) in results.iter_mut().zip([1.0, 0.5, 1.5]) {
        let rate = first_rate as f64 * factor;
        provider.set_quota(quota(rate));
        let (start, calls) = (Instant::now(), || counts.lock().unwrap().iter().sum::<f64>());
        *counts.lock().unwrap() = [0.0; 2];
        while start.elapsed() < secs(20) || calls() < 200.0 {
            sleep(ms(200)).await;
        }
        *counts.lock().unwrap() = [0.0; 2];
        let span = (1500.0 / rate).max(25.0);
        sleep(Duration::from_secs_f64(span)).await;
        let [accepted, refused] = *counts.lock().unwrap();
        *result = [accepted / (rate * span), refused / (accepted + refused)];
    }
    results
}

#[tokio::test(start_paused = true)]
async fn a_client_finds_the_rate_and_follows_a_halving_and_a_tripling() {
    let mut misses = Vec::new();
    for (rate, burst_seconds) in
        [(1, 1.0), (1, 10.0), (10, 0.0), (10, 1.0), (100, 0.1), (100, 1.0), (1000, 1.0)]
    {
        let results = run(Client::Adapting, rate, burst_seconds).await;
        println!("{rate}/s, burst of {burst_seconds} s: used and refused {results:.3?}");
        misses.extend(
            results.iter().any(|[used, refused]| *used < 0.9 || *refused >= 0.02).then_some(rate),
        );
    }
    assert_eq!(misses, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn neither_a_fixed_rate_nor_plain_backoff_does() {
    let ([_, halved, tripled], [steady, ..]) =
        (run(Client::Fixed, 10, 1.0).await, run(Client::Backoff, 10, 1.0).await);
    println!("fixed: {halved:.3?} {tripled:.3?}; backoff: {steady:.3?}");
    assert!(halved[1] > 0.4 && tripled[0] < 0.7);
    assert!(steady[1] > 0.2);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_for_every_key_or_for_one() {
    let rate = RateLimiter::new(Quota::per_second(10));
    let wait =
        |key: u64| rate.for_key(Key::from(key)).try_acquire(1).err().and_then(|e| e.retry_after());
    rate.for_key(Key::from(1)).pause(secs(9));
    assert_eq!([wait(1), wait(2)], [Some(secs(9)), None]);
    rate.pause(secs(5));
    assert_eq!([wait(1), wait(2), wait(3)], [9, 5, 5].map(|seconds| Some(secs(seconds))));
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_with_a_fraction_is_obeyed() {
    let provider = handler(async |_| {
        Response::builder().status(429).header("retry-after", "2.5").body("".into()).unwrap()
    });
    let client = RateLayer::new(Quota::per_second(100))
        .wait(secs(9))
        .obey_retry_after(secs(9))
        .layer(provider);
    let start = Instant::now();
    for _ in 0..2 {
        send(&client, get("/")).await;
    }
    assert_eq!(start.elapsed(), ms(2500));
}

#[tokio::test(start_paused = true)]
async fn lowering_the_rate_slows_a_transfer_and_does_not_fail_it() {
    let (bytes, start) = (RateLimiter::new(Quota::per_second(1000)), Instant::now());
    let transfer = tokio::spawn(bytes.acquire_in_chunks(5000, FOREVER));
    sleep(ms(2500)).await;
    bytes.set_quota(Quota::per_second(100));
    assert_eq!(transfer.await.unwrap(), Ok(()));
    assert_eq!(start.elapsed(), ms(21_500));
}
