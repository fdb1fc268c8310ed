//! The admitted path allocates nothing, and its types stay small.
//!
//! The allocator counts for the whole process, so there is only one test here.

#[cfg(all(unix, feature = "redis"))]
#[path = "redis/server.rs"]
#[allow(dead_code)]
mod server;
mod support;

use std::alloc::System;
use std::convert::Infallible;
use std::future::{Ready, ready};
use std::net::SocketAddr;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::Full;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use support::*;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_weir::{
    Bulkhead, BulkheadLayer, ClientAddress, Key, Priority, Quota, RateLayer, RateLimiter,
    ResponseBody,
};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

type Answer = Ready<Result<Response<Full<Bytes>>, Infallible>>;

fn answer(_: Request<String>) -> Answer {
    ready(Ok(Response::new(Full::from("hello"))))
}

#[track_caller]
fn assert_free<S: Service<Request<String>, Error: std::fmt::Debug> + Clone>(service: S) {
    let peer = SocketAddr::from(([192, 0, 2, 1], 1));
    let mut requests = vec![
        Request::builder()
            .extension(peer)
            .body(String::new())
            .unwrap();
        11
    ]
    .into_iter();
    let call = |req| {
        let mut call = std::pin::pin!(service.clone().oneshot(req));
        assert!(matches!(
            poll_once(&mut call),
            std::task::Poll::Ready(Ok(_))
        ));
    };
    // The first request of a key makes its entry.
    requests.by_ref().take(1).for_each(call);
    let region = Region::new(ALLOCATOR);
    requests.for_each(call);
    assert_eq!(
        (region.change().allocations, region.change().reallocations),
        (0, 0)
    );
}

/// The store allocates on its own thread when it buys a batch, so this looks for 50 decisions
/// between two purchases.
#[cfg(all(unix, feature = "redis"))]
#[tokio::main(flavor = "current_thread")]
async fn assert_prefetched_tokens_are_free() {
    let server = server::Server::start().await;
    let rate =
        tower_weir::RedisRateLimiter::new(&server.store(), "hot", Quota::per_second(100_000));
    let rate = rate.unwrap().prefetch(secs(1)).unwrap();
    eventually("50 decisions allocate nothing", async || {
        let region = Region::new(ALLOCATOR);
        for _ in 0..50 {
            rate.for_key(Key::from(7)).try_acquire(1).await.unwrap();
        }
        region.change().allocations == 0
    })
    .await;
}

#[test]
fn admitting_allocates_nothing_and_moves_little() {
    // The test harness allocates on its own thread just after it has started this one.
    std::thread::sleep(ms(300));
    let (rate, slots, inner) = (
        || RateLayer::new(Quota::per_hour(100)),
        || BulkheadLayer::new(8),
        service_fn(answer),
    );
    assert_free((rate(), slots()).layer(inner));
    assert_free((rate().wait(FOREVER), slots().wait(FOREVER)).layer(inner));
    assert_free((rate().backpressure(FOREVER), slots().backpressure(FOREVER)).layer(inner));
    assert_free((rate().with_errors(), slots().with_errors()).layer(inner));
    assert_free(
        (
            rate().key_by_address(ClientAddress::new()),
            slots().key(|_| Some(Key::new("k"))),
        )
            .layer(inner),
    );
    assert_free(
        slots()
            .priority(|_| Priority::Essential)
            .tenant(|_| Some(Key::new("k")))
            .cost(|_| 2)
            .layer(inner),
    );
    assert_free(BulkheadLayer::adaptive(1..=8).layer(inner));

    let user = |_: &_| Some(Key::join([Key::from(7), Key::new("ada")]));
    assert_free(rate().plan(|_| Some(Quota::per_hour(1000))).layer(inner));
    assert_free(
        RateLayer::new(Quota::sliding(20, secs(60)))
            .key(user)
            .layer(inner),
    );
    assert_free(
        rate()
            .key(user)
            .and(rate().wait(FOREVER))
            .and(slots().key(user))
            .layer(inner),
    );

    let (windows, region) = (
        RateLimiter::new(Quota::sliding(1 << 40, secs(60))),
        Region::new(ALLOCATOR),
    );
    let fill = |keys: std::ops::Range<u64>| {
        keys.flat_map(|key| [key; 40])
            .for_each(|key| windows.for_key(key.into()).try_acquire(1).unwrap());
        region.change().bytes_allocated - region.change().bytes_deallocated
    };
    let [few, many] = [0..1, 1..2501].map(fill);
    assert!(
        (many - few) / 2500 < 600,
        "{} bytes for each key of a window",
        (many - few) / 2500
    );

    let future = slots().layer(inner).call(Request::new(String::new()));
    let added = [
        size_of_val(&future) - size_of::<Answer>(),
        size_of::<ResponseBody<Full<Bytes>>>() - size_of::<Full<Bytes>>(),
    ];
    assert!(
        added[0] <= 40 && added[1] <= 32,
        "the future and the body grew by {added:?} bytes"
    );

    let (keys, region) = (RateLimiter::new(Quota::per_hour(9)), Region::new(ALLOCATOR));
    keys.set_max_keys(10_000);
    let held = [0..20_000u32, 20_000..100_000].map(|flood| {
        flood.for_each(|n| {
            keys.for_key(Key::new(n.to_le_bytes().repeat(50)))
                .try_acquire(1)
                .unwrap()
        });
        region.change().bytes_allocated - region.change().bytes_deallocated
    });
    assert!(
        held[1] <= held[0] + held[0] / 4 && held[1] < 700_000,
        "{held:?}"
    );

    let db = Bulkhead::new(1000);
    assert_tenants_are_forgotten(quick_or_long(50_000, 1_000_000), |tenant| {
        drop(db.with_tenant(tenant).try_acquire(1).unwrap())
    });
    assert_tenants_are_forgotten(50_000, |tenant| {
        let mut nothing = db.with_tenant(tenant).try_acquire(0).unwrap();
        nothing.try_resize(1).unwrap();
    });
    let all_reserved = Bulkhead::new(1).reserved(1);
    let essential = all_reserved.with_priority(tower_weir::Priority::Essential);
    let _running = essential.with_tenant(0.into()).try_acquire(1).unwrap();
    assert_tenants_are_forgotten(50_000, |tenant| {
        drop(all_reserved.with_tenant(tenant).try_acquire(1).unwrap_err())
    });

    #[cfg(all(unix, feature = "redis"))]
    assert_prefetched_tokens_are_free();
    #[cfg(feature = "config")]
    assert_a_path_is_read_once();
}

/// Each reading of a path that is this long allocates.
#[cfg(feature = "config")]
fn assert_a_path_is_read_once() {
    let allocated = |entries: usize| {
        let list = |end| Vec::from_iter((0..entries).map(|n| format!("/ok{n}{end}")));
        let paths = list("");
        let with_param = list("/{id}");
        let mut file = format!(
            "requests.exempt.path = {paths:?}
            [bulkhead.a]
            match.path = {with_param:?}
            key = 'param:id'
            limit = 1
            except.path = {with_param:?}
            essential.path = {with_param:?}"
        );
        for n in 0..entries.min(4) {
            file += &format!("\n[rate.r{n}]\nmatch = 'all'\nquota = '9/s'\nexcept.path = '/x'");
        }
        let layer = tower_weir::Limits::new(file.parse().unwrap()).layer();
        let service = layer.unwrap().layer(service_fn(answer));
        let path = format!("/ok{}/7{}", entries - 1, "/a/..".repeat(12_000));
        let req = Request::get(path).body(String::new()).unwrap();
        let region = Region::new(ALLOCATOR);
        assert_eq!(at_once(service.oneshot(req)).unwrap().status(), 200);
        region.change().bytes_allocated
    };
    let one = allocated(1);
    let forty = allocated(40);
    assert!(forty < one + one / 10, "{one} bytes, and then {forty}");
}

fn assert_tenants_are_forgotten(tenants: u64, visit: impl Fn(Key)) {
    let region = Region::new(ALLOCATOR);
    (0..tenants).map(Key::from).for_each(visit);
    let change = region.change();
    let held = change
        .bytes_allocated
        .saturating_sub(change.bytes_deallocated);
    assert!(held < 3 << 20, "{held} bytes for {tenants} tenants");
}
