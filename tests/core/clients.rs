//! Clients of a provider whose rate is unknown, or who asks for a pause.
//!
//! A long run with `--nocapture` prints the figures of `docs/performance.md`.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering};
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

/// How a provider counts.
#[derive(Clone, Copy, Debug)]
enum Provider {
    /// With a burst of this many seconds.
    Bucket(f64),
    /// In windows of this many seconds.
    Fixed(f64),
    Sliding(f64),
}

/// What a refusal says about when to come back.
#[derive(Clone, Copy, Debug)]
enum Hint {
    Bare,
    Seconds,
    Millis,
}

#[derive(Clone, Copy)]
struct Setup {
    provider: Provider,
    first_rate: u64,
    hint: Hint,
    callers: u64,
    /// In milliseconds, a call takes up to `jitter` to reach the provider, and the answer `latency`.
    jitter: u64,
    latency: u64,
    /// Each rate is judged for at least the time that this many calls may take.
    calls: f64,
}

impl Setup {
    fn bucket(first_rate: u64, burst_seconds: f64) -> Self {
        let (provider, callers) = (Provider::Bucket(burst_seconds), 4 + first_rate / 12);
        Self {
            provider,
            first_rate,
            hint: Hint::Bare,
            callers,
            jitter: 0,
            latency: 30,
            calls: 1500.0,
        }
    }
}

struct Server {
    provider: Provider,
    rate: f64,
    bucket: RateLimiter,
    start: Instant,
    /// The seconds at which the accepted calls stop counting against a window.
    expiries: VecDeque<f64>,
    /// Calls accepted and refused.
    counts: [f64; 2],
}

impl Server {
    fn new(provider: Provider, rate: f64) -> Self {
        let (bucket, start) = (
            RateLimiter::new(Self::quota(provider, rate)),
            Instant::now(),
        );
        Self {
            provider,
            rate,
            bucket,
            start,
            expiries: VecDeque::new(),
            counts: [0.0; 2],
        }
    }

    fn quota(provider: Provider, rate: f64) -> Quota {
        let Provider::Bucket(burst) = provider else {
            return Quota::UNLIMITED;
        };
        Quota::new((rate * 1000.0) as u64, secs(1000)).burst(((rate * burst) as u64).max(2))
    }

    fn set_rate(&mut self, rate: f64) {
        self.rate = rate;
        self.bucket.set_quota(Self::quota(self.provider, rate));
    }

    /// The seconds to wait, if the call is refused.
    fn refusal(&mut self) -> Option<f64> {
        // The client starts in the middle of a window.
        let now = self.start.elapsed().as_secs_f64() + 23.37;
        let (window, expiry) = match self.provider {
            Provider::Bucket(_) => {
                return Some(
                    self.bucket
                        .try_acquire(1)
                        .err()?
                        .retry_after()?
                        .as_secs_f64(),
                );
            }
            Provider::Fixed(window) => (window, ((now / window).floor() + 1.0) * window),
            Provider::Sliding(window) => (window, now + window),
        };
        self.expiries
            .drain(..self.expiries.partition_point(|&expiry| expiry <= now));
        let excess = self
            .expiries
            .len()
            .checked_sub((self.rate * window) as usize);
        if excess.is_none() {
            self.expiries.push_back(expiry);
        }
        excess.map(|excess| self.expiries[excess] - now)
    }

    fn answer(&mut self, hint: Hint) -> http::response::Builder {
        let wait = self.refusal();
        self.counts[usize::from(wait.is_some())] += 1.0;
        let Some(wait) = wait else {
            return Response::builder();
        };
        let refusal = Response::builder().status(429);
        match hint {
            Hint::Bare => refusal,
            Hint::Seconds => refusal.header("retry-after", wait.ceil() as u64),
            Hint::Millis => refusal.header("retry-after-ms", (wait * 1000.0).ceil() as u64),
        }
    }
}

/// Runs callers that always have work, against a provider whose rate halves and then triples. For
/// each rate it gives the share that was used and the share of calls that were refused, once 20 s,
/// 200 calls and 20 windows have passed.
async fn run(client: Client, setup: Setup) -> [[f64; 2]; 3] {
    let Setup {
        provider,
        first_rate,
        hint,
        jitter,
        latency,
        ..
    } = setup;
    let server = Arc::new(Mutex::new(Server::new(provider, first_rate as f64)));
    let (far_side, sent) = (server.clone(), Arc::new(AtomicU64::new(0)));
    let network = handler(move |_| {
        let (server, nth) = (far_side.clone(), sent.fetch_add(1, Ordering::Relaxed));
        async move {
            if jitter > 0 {
                sleep(ms(nth * nth * 37 % 1009 % jitter)).await;
            }
            let response = server.lock().unwrap().answer(hint);
            sleep(ms(latency)).await;
            response.body("".into()).unwrap()
        }
    });
    let service = match client {
        Client::Adapting => RateLayer::new(Quota::per_second(2000)).adapt_to_refusals(),
        Client::Fixed => RateLayer::new(Quota::per_second(first_rate).burst(1)),
        Client::Backoff => RateLayer::new(Quota::UNLIMITED),
    };
    let service = service
        .wait(FOREVER)
        .obey_retry_after(secs(60))
        .layer(network);
    let mut callers = tokio::task::JoinSet::new();
    for _ in 0..setup.callers {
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
    let twenty_windows = match provider {
        Provider::Bucket(_) => 0.0,
        Provider::Fixed(window) | Provider::Sliding(window) => 20.0 * window,
    };
    let counts = || server.lock().unwrap().counts;
    let mut results = [[0.0; 2]; 3];
    for (result, factor) in results.iter_mut().zip([1.0, 0.5, 1.5]) {
        let (rate, start) = (first_rate as f64 * factor, Instant::now());
        server.lock().unwrap().set_rate(rate);
        server.lock().unwrap().counts = [0.0; 2];
        while start.elapsed().as_secs_f64() < twenty_windows.max(20.0)
            || counts().iter().sum::<f64>() < 200.0
        {
            sleep(ms(200)).await;
        }
        server.lock().unwrap().counts = [0.0; 2];
        let span = (setup.calls / rate).max(25.0).max(twenty_windows);
        sleep(Duration::from_secs_f64(span)).await;
        let [accepted, refused] = counts();
        *result = [accepted / (rate * span), refused / (accepted + refused)];
    }
    results
}

/// The least share used and the greatest share refused, with one caller and with many.
async fn worst(provider: Provider, first_rate: u64, hint: Hint) -> [f64; 2] {
    let [mut least, mut most] = [f64::MAX, 0.0];
    for (callers, jitter, latency) in sample(1, [(8, 0, 30), (1, 0, 0), (32, 50, 150)]) {
        let setup = Setup {
            provider,
            hint,
            callers,
            jitter,
            latency,
            ..Setup::bucket(first_rate, 0.0)
        };
        for [used, refused] in run(Client::Adapting, setup).await {
            [least, most] = [least.min(used), most.max(refused)];
        }
    }
    println!("{first_rate}/s, {provider:?}, {hint:?}: used {least:.3}, refused {most:.3}");
    [least, most]
}

async fn meets_the_targets(window: fn(f64) -> Provider) {
    let mut misses = Vec::new();
    let providers = [
        (50, 1.0, Hint::Bare),
        (50, 1.0, Hint::Millis),
        (10, 10.0, Hint::Bare),
        (10, 10.0, Hint::Seconds),
        (1, 60.0, Hint::Bare),
        (1, 60.0, Hint::Seconds),
    ];
    for (rate, seconds, hint) in sample(1, providers) {
        let [used, refused] = worst(window(seconds), rate, hint).await;
        misses.extend((used < 0.9 || refused >= 0.02).then_some((seconds, hint)));
    }
    assert!(misses.is_empty(), "{misses:?}");
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn a_client_finds_the_rate_of_fixed_windows() {
    meets_the_targets(Provider::Fixed).await;
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn a_client_finds_the_rate_of_sliding_windows() {
    meets_the_targets(Provider::Sliding).await;
}

/// These two cases miss the targets, as `docs/clients.md` says.
#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn small_windows_and_pauses_as_long_as_the_window_cost_a_part_of_the_rate() {
    for provider in sample(1, [Provider::Sliding(1.0), Provider::Fixed(1.0)]) {
        let small = worst(provider, 10, Hint::Bare).await;
        let paused = worst(provider, 50, Hint::Seconds).await;
        assert!(small[0] >= 0.85 && small[1] < 0.03);
        assert!(paused[0] >= 0.65 && paused[1] < 0.03);
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_gets_few_calls_and_does_not_lower_the_rate() {
    let server = Arc::new(Mutex::new(Server::new(Provider::Bucket(1.0), 20.0)));
    let (far_side, start) = (server.clone(), Instant::now());
    let network = handler(move |_| {
        let mut server = far_side.lock().unwrap();
        let response = if (secs(30)..secs(90)).contains(&start.elapsed()) {
            server.counts[1] += 1.0;
            Response::builder().status(429)
        } else {
            server.answer(Hint::Bare)
        };
        async move { response.body("".into()).unwrap() }
    });
    let client = RateLayer::new(Quota::per_second(2000))
        .adapt_to_refusals()
        .wait(FOREVER)
        .layer(network);
    let counts_until = async |second| {
        while start.elapsed() < secs(second) {
            status(&client, get("/")).await;
        }
        std::mem::take(&mut server.lock().unwrap().counts)
    };
    counts_until(30).await;
    let [_, refused] = counts_until(110).await;
    let [accepted, _] = counts_until(140).await;
    println!(
        "outage: {refused} refused, then used {:.3}",
        accepted / 600.0
    );
    assert!(refused < 50.0 && accepted >= 0.9 * 600.0);
}

#[tokio::test(start_paused = true)]
async fn a_client_finds_the_rate_and_follows_a_halving_and_a_tripling() {
    let mut misses = Vec::new();
    let providers = [
        (10, 1.0),
        (1, 1.0),
        (1, 10.0),
        (10, 0.0),
        (100, 0.1),
        (100, 1.0),
        (1000, 1.0),
    ];
    for (rate, burst_seconds) in sample(1, providers) {
        let results = run(Client::Adapting, Setup::bucket(rate, burst_seconds)).await;
        println!("{rate}/s, burst of {burst_seconds} s: used and refused {results:.3?}");
        misses.extend(
            results
                .iter()
                .any(|[used, refused]| *used < 0.9 || *refused >= 0.02)
                .then_some(rate),
        );
    }
    assert_eq!(misses, [0; 0]);
}

#[tokio::test(start_paused = true)]
async fn neither_a_fixed_rate_nor_plain_backoff_does() {
    let setup = Setup {
        calls: quick_or_long(0.0, 1500.0),
        ..Setup::bucket(10, 1.0)
    };
    let [_, halved, tripled] = run(Client::Fixed, setup).await;
    let [steady, ..] = run(Client::Backoff, setup).await;
    println!("fixed: {halved:.3?} {tripled:.3?}; backoff: {steady:.3?}");
    assert!(halved[1] > 0.4 && tripled[0] < 0.7);
    assert!(steady[1] > 0.2);
}

#[tokio::test(start_paused = true)]
async fn a_pause_holds_for_every_key_or_for_one() {
    let rate = RateLimiter::new(Quota::per_second(10));
    let wait = |key: u64| {
        rate.for_key(Key::from(key))
            .try_acquire(1)
            .err()
            .and_then(|e| e.retry_after())
    };
    rate.for_key(Key::from(1)).pause(secs(9));
    assert_eq!([wait(1), wait(2)], [Some(secs(9)), None]);
    rate.pause(secs(5));
    assert_eq!(
        [wait(1), wait(2), wait(3)],
        [9, 5, 5].map(|seconds| Some(secs(seconds)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_with_a_fraction_is_obeyed() {
    let provider = handler(async |_| {
        Response::builder()
            .status(429)
            .header("retry-after", "2.5")
            .body("".into())
            .unwrap()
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
