//! Random policies under reloads, cancellations, panicking hooks and admin calls, from a seed.
//!
//! For a longer run: `STORM_SEEDS=500 cargo test --all-features --test policy storm`

mod files;
#[cfg(all(unix, feature = "redis"))]
#[allow(dead_code, reason = "the Redis tests use the rest")]
#[path = "../../redis/proxy.rs"]
mod proxy;
#[cfg(all(unix, feature = "redis"))]
#[allow(dead_code, reason = "the Redis tests use the rest")]
#[path = "../../redis/server.rs"]
mod server;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use axum::body::Body;
use fastrand::Rng;
use http::request::Parts;
use http::{Request, Response};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower::Layer;
use tower_weir::{Charge, Limits, RateLimiter, Slot};

use self::files::{GUARD, LEDGER, pick};
use crate::request;
use crate::support::*;

const COSTS: &[&str] = &[
    "0",
    "1",
    "1",
    "1",
    "1",
    "2",
    "7",
    "281474976710656",
    "18446744073709551615",
];

fn seeds(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("STORM_SEEDS").map_or(default, |count| count.parse().unwrap())
}

fn value<'a>(req: &'a Parts, name: &str) -> &'a str {
    req.headers[name].to_str().unwrap()
}

/// Unwinds without printing, if the request asks for a panic in this place.
fn panic_in(place: &str, req: &Parts) {
    if value(req, "panic") == place {
        std::panic::resume_unwind(Box::new("planned"));
    }
}

fn random_request(rng: &mut Rng) -> Request<Body> {
    let user = if rng.bool() {
        rng.u32(..12)
    } else {
        rng.u32(..)
    }
    .to_string();
    let places = ["user", "plan", "tokens", "day", "refusal", "handler"];
    let headers = [
        ("user", &*user),
        ("plan", pick(rng, &["free", "free", "pro", "max"])),
        ("tokens", pick(rng, COSTS)),
        ("used", pick(rng, COSTS)),
        ("day", pick(rng, &["0", "1", "31", "99"])),
        (
            "status",
            pick(rng, &["200", "200", "200", "401", "429", "500"]),
        ),
        ("ms", pick(rng, &["0", "1", "5", "15"])),
        (
            "panic",
            if rng.u8(..10) == 0 {
                pick(rng, &places)
            } else {
                ""
            },
        ),
        (
            "grpc-timeout",
            pick(rng, &["", "", "", "0n", "10m", "99999999H"]),
        ),
    ];
    request(pick(rng, &["GET /a", "GET /b", "GET /c"]), &headers)
}

/// Settles every limit, and adds what it leaves charged to the ledger to `billed`.
fn application(meter: Meter, billed: Arc<AtomicU64>) -> Handler {
    handler(move |req| {
        let (req, running, billed) = (req.into_parts().0, meter.enter(1), billed.clone());
        billed.fetch_add(3, SeqCst);
        async move {
            let _running = running;
            let time = ms(value(&req, "ms").parse().unwrap());
            sleep(time).await;
            panic_in("handler", &req);
            let charge = req.extensions.get::<Charge>().unwrap();
            for name in ["n0", "n1", "n2", "n3"] {
                charge
                    .for_limit(name)
                    .settle(value(&req, "used").parse().unwrap());
            }
            charge.for_limit("ledger").settle(1);
            billed.fetch_sub(2, SeqCst);
            let outliving = (req.extensions.get::<Slot>().cloned(), charge.clone());
            tokio::spawn(async move {
                sleep(time).await;
                drop(outliving);
            });
            let response = Response::builder().status(value(&req, "status"));
            response
                .header("retry-after", "1")
                .body("hello".into())
                .unwrap()
        }
    })
}

async fn ask_admin(limits: &Limits, rng: &mut Rng) {
    let (name, user) = (rng.u8(..4), rng.u8(..12));
    let key = pick(rng, &["", "key=USER&", "key=198.51.100.1&key=USER&"])
        .replace("USER", &user.to_string());
    let line = match rng.u8(..4) {
        0 => format!("GET /rate/n{name}/usage?{key}plan=pro&billing_day=31"),
        1 => format!("GET /rate/n{name}/top"),
        _ => format!("DELETE /rate/n{name}/usage?{key}"),
    };
    let status = status(&limits.admin(), request(&line, &[])).await;
    assert!(
        [200, 204, 400, 404, 503].contains(&status),
        "{line}: {status}"
    );
}

/// Returns how many requests ran. `meddle` is called now and then.
async fn storm(seed: u64, redis: Option<&str>, mut meddle: impl AsyncFnMut(&mut Rng)) -> u64 {
    println!("seed {seed}");
    let mut rng = Rng::with_seed(seed);
    let config = |rng: &mut Rng| loop {
        if let Ok(config) = files::random(rng, redis).parse() {
            break config;
        }
    };
    let mut limits = Limits::new(config(&mut rng)).on_refusal(|rejection, req| {
        panic_in("refusal", req);
        rejection.to_response(req)
    });
    for name in ["user", "plan", "tokens", "day"] {
        limits = limits.app_text(name, move |req| {
            panic_in(name, req);
            Some(value(req, name).into())
        });
    }
    let (meter, billed) = (Meter::default(), Arc::new(AtomicU64::new(0)));
    let service = limits
        .layer()
        .unwrap()
        .layer(application(meter.clone(), billed.clone()));

    let mut calls = JoinSet::new();
    for _ in 0..1000 {
        match rng.u8(..100) {
            0..2 => limits.reload(config(&mut rng)).unwrap(),
            2..6 => ask_admin(&limits, &mut rng).await,
            6 => meddle(&mut rng).await,
            7..40 => sleep(ms(rng.u64(..8))).await,
            _ => {}
        }
        let call = send(&service, random_request(&mut rng));
        let patience = [ms(0), ms(2), ms(30), FOREVER, FOREVER][rng.usize(..5)];
        calls.spawn(timeout(patience, async { text(call.await).await }));
    }

    // Some requests may wait for ever, so only the drain ends them.
    let ending = async {
        limits.drain().await;
        while let Some(call) = calls.join_next().await {
            if let Err(error) = call {
                assert_eq!(error.into_panic().downcast_ref(), Some(&"planned"));
            }
        }
    };
    timeout(secs(60), ending)
        .await
        .expect("a request or the drain hangs");
    let admin = limits.admin();
    eventually("nothing is left behind", async || {
        admin
            .snapshots()
            .iter()
            .all(|(_, left)| (left.in_flight(), left.queued()) == (0, 0))
    })
    .await;

    assert!(meter.peak() <= GUARD);
    for (name, snapshot) in admin.snapshots() {
        if ["rate.ledger", "bulkhead.guard"].contains(&&*name) {
            assert_eq!(snapshot.admitted(), meter.total(), "{name}");
        }
    }
    let ledger = limits.limiter::<RateLimiter>("ledger").unwrap();
    assert_eq!(LEDGER - ledger.available(), billed.load(SeqCst));
    meter.total()
}

#[tokio::test(start_paused = true)]
async fn local_limits_charge_exactly_what_ran_and_leave_nothing_behind() {
    let mut ran = 0;
    for seed in seeds(quick_or_long(3, 100)) {
        ran += storm(seed, None, async |_| {}).await;
    }
    println!("{ran} requests ran");
    assert!(ran > 100);
}

#[cfg(all(unix, feature = "redis"))]
#[tokio::test(flavor = "multi_thread", worker_threads = 3)]
async fn the_same_holds_on_threads_beside_shared_limits_whose_redis_fails() {
    use self::proxy::{Fault, Proxy};

    let mut server = server::Server::start().await;
    let (proxy, mut ran) = (Proxy::to(server.port).await, 0);
    for seed in seeds(1) {
        let faults = [
            Fault::Delay(ms(30)),
            Fault::Hang,
            Fault::LoseOneAnswer,
            Fault::Cut,
        ];
        let meddle = async |rng: &mut Rng| {
            proxy.set(*faults.get(rng.usize(..8)).unwrap_or(&Fault::None));
            match rng.u8(..8) {
                0 => server.kill(),
                1..4 => server.restart().await,
                _ => {}
            }
        };
        ran += storm(seed, Some(&proxy.url), meddle).await;
    }
    println!("{ran} requests ran");
    assert!(ran > 0);
}
