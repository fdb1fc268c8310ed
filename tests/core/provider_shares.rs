//! How much of its allowance a client uses that follows the provider's count, with a quota ten times too high.
//!
//! A long run with `--nocapture` prints the figures of `docs/performance.md`.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::Response;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{Quota, RateLayer};

use crate::support::*;

const CALLERS: u64 = 64;
const PERIODS: u64 = 20;
/// The mean cost of a call that counts tokens.
const TOKENS: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Provider {
    FixedWindow,
    Bucket,
    OwnBucket,
    OwnSlidingWindow,
}

#[derive(Clone, Copy, Debug)]
struct Setup {
    provider: Provider,
    /// The provider allows this many calls in so many seconds.
    allowance: (u64, u64),
    /// The mean round trip in milliseconds. Each way varies by over 80%, so calls overtake each other.
    latency: u64,
    counts_tokens: bool,
    /// The share of the allowance that a stranger asks for, at random times.
    stranger: f64,
}

fn cost_of(uri: &http::Uri) -> u64 {
    uri.query().unwrap().parse().unwrap()
}

/// Answers at once, and gives its reset in whole seconds.
fn provider(kind: Provider, limit: u64, period: u64) -> Handler {
    let own = |quota| {
        let layer = RateLayer::new(quota).cost(|req| cost_of(&req.uri));
        let server = layer.rate_limit_headers().layer(hello());
        handler(move |req| {
            futures::FutureExt::map(send(&server, req), |res| res.map(axum::body::Body::new))
        })
    };
    match kind {
        Provider::OwnBucket => return own(Quota::new(limit, secs(period))),
        Provider::OwnSlidingWindow => return own(Quota::sliding(limit, secs(period))),
        Provider::FixedWindow | Provider::Bucket => {}
    }
    let (limit, period, start) = (limit as f64, period as f64, Instant::now());
    let state = Arc::new(Mutex::new((limit, 0.0)));
    handler(move |req| {
        // The client starts in the middle of a window.
        let now = start.elapsed().as_secs_f64() + 0.337 * period;
        let (left, last) = &mut *state.lock().unwrap();
        let earned = match kind {
            Provider::Bucket => (now - *last) / period,
            _ => (now / period).floor() - (*last / period).floor(),
        };
        (*left, *last) = (limit.min(*left + earned * limit), now);
        let cost = cost_of(req.uri()) as f64;
        let fits = cost <= *left;
        *left -= if fits { cost } else { 0.0 };
        let reset = match kind {
            Provider::Bucket => (1.0 - *left / limit) * period,
            _ => period - now % period,
        };
        let response = Response::builder()
            .status(if fits { 200 } else { 429 })
            .header("x-ratelimit-remaining", *left as u64)
            .header("x-ratelimit-reset", reset.ceil() as u64);
        std::future::ready(response.body("".into()).unwrap())
    })
}

#[derive(Default)]
struct Tally {
    calls: f64,
    refused: f64,
    used: f64,
    used_by_stranger: f64,
}

/// The share that it used of what the stranger left, and the share of its calls that were refused.
async fn run(setup: Setup) -> (f64, f64) {
    let (calls, period) = setup.allowance;
    let mean_cost = if setup.counts_tokens { TOKENS } else { 1 };
    let limit = calls * mean_cost;
    let provider = provider(setup.provider, limit, period);
    let random = Arc::new(Mutex::new(fastrand::Rng::with_seed(7)));
    let uniform = move || random.lock().unwrap().f64();
    let around = |mean: u64, draw: f64| (mean as f64 * (0.1 + 1.8 * draw)).round() as u64;
    let call = {
        let uniform = uniform.clone();
        move || match setup.counts_tokens {
            true => get(&format!("/?{}", around(TOKENS, uniform()))),
            false => get("/?1"),
        }
    };
    let tally = Arc::new(Mutex::new(Tally::default()));

    let network = {
        let (provider, uniform, tally) = (provider.clone(), uniform.clone(), tally.clone());
        handler(move |req| {
            let [there, back] = [(); 2].map(|()| ms(around(setup.latency / 2, uniform())));
            let (provider, tally) = (provider.clone(), tally.clone());
            async move {
                sleep(there).await;
                let cost = cost_of(req.uri()) as f64;
                let response = send(&provider, req).await;
                {
                    let mut tally = tally.lock().unwrap();
                    tally.calls += 1.0;
                    match response.status().is_success() {
                        true => tally.used += cost,
                        false => tally.refused += 1.0,
                    }
                }
                // A refusal takes no work, so it overtakes the calls that were accepted.
                sleep(if response.status() == 200 {
                    back
                } else {
                    back / 10
                })
                .await;
                response
            }
        })
    };
    let client = RateLayer::new(Quota::new(10 * limit, secs(period)))
        .cost(|req| cost_of(&req.uri))
        .wait(FOREVER)
        .obey_remaining(secs(period + 1))
        .layer(network);

    let mut tasks = JoinSet::new();
    for _ in 0..CALLERS {
        let (client, call) = (client.clone(), call.clone());
        tasks.spawn(async move {
            loop {
                send(&client, call()).await;
            }
        });
    }
    if setup.stranger > 0.0 {
        let (tally, gap) = (tally.clone(), period as f64 / calls as f64 / setup.stranger);
        tasks.spawn(async move {
            loop {
                sleep(Duration::from_secs_f64(-gap * (1.0 - uniform()).ln())).await;
                let req = call();
                let cost = cost_of(req.uri()) as f64;
                if status(&provider, req).await == 200 {
                    tally.lock().unwrap().used_by_stranger += cost;
                }
            }
        });
    }
    // A bucket starts full, which is no part of its rate, so the first periods do not count.
    sleep(secs(period) * 3 / 2).await;
    *tally.lock().unwrap() = Tally::default();
    sleep(secs(PERIODS * period)).await;
    assert!(tasks.try_join_next().is_none());
    let tally = tally.lock().unwrap();
    let rest = (PERIODS * limit) as f64 - tally.used_by_stranger;
    (tally.used / rest, tally.refused / tally.calls)
}

/// The worst of four runs, with requests or tokens and with or without a stranger.
async fn worst(provider: Provider, allowance: (u64, u64), latency: u64) -> (f64, f64) {
    let (mut used, mut refused) = (f64::MAX, 0.0);
    for (counts_tokens, stranger) in
        sample(1, [(true, 0.3), (true, 0.0), (false, 0.3), (false, 0.0)])
    {
        let shares = run(Setup {
            provider,
            allowance,
            latency,
            counts_tokens,
            stranger,
        })
        .await;
        (used, refused) = (used.min(shares.0), shares.1.max(refused));
    }
    println!(
        "{provider:?} {allowance:?} {latency} ms: {:.1}% used, {:.1}% refused",
        100.0 * used,
        100.0 * refused
    );
    (used, refused)
}

#[tokio::test(start_paused = true)]
async fn it_uses_nine_tenths_of_the_rest_with_under_two_percent_refused() {
    for provider in [Provider::FixedWindow, Provider::Bucket, Provider::OwnBucket] {
        for (allowance, latency) in
            sample(1, [((20, 60), 1000), ((100, 10), 200), ((120, 60), 1000)])
        {
            let (used, refused) = worst(provider, allowance, latency).await;
            assert!(used >= 0.9 && refused < 0.02);
        }
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn harder_cases_cost_no_more_than_the_guide_says() {
    let rows = [
        (Provider::FixedWindow, (50, 60), 30_000, (0.75, 0.1)),
        (Provider::OwnSlidingWindow, (100, 10), 200, (0.8, 0.02)),
        (Provider::FixedWindow, (100, 10), 1000, (0.9, 0.03)),
        (Provider::FixedWindow, (100, 1), 50, (0.8, 0.02)),
    ];
    for (provider, allowance, latency, (least_used, most_refused)) in sample(2, rows) {
        let (used, refused) = worst(provider, allowance, latency).await;
        assert!(used >= least_used && refused < most_refused);
    }
}
