//! Quiet tenants are served while noisy ones flood the bulkhead.

use std::time::Duration;

use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Key, Priority};

use crate::support::tenants::*;
use crate::support::*;

fn fair(bulkhead: impl Into<BulkheadLayer>) -> BulkheadLayer {
    let layer = bulkhead.into().tenant(tenant);
    layer
        .tenant_weight(|req| job(req).weight)
        .priority(|req| job(req).priority)
}

/// A quick run judges a fifth of the time.
fn shortened(mut flood: Flood) -> Flood {
    flood.judged_for /= quick_or_long(5, 1);
    flood
}

#[track_caller]
fn assert_meets(tallies: &[Tally], served: f64, in_use: f64) {
    let found = (tallies[0].served(), slots_in_use(tallies));
    assert!(found.0 >= served && found.1 >= in_use, "{found:?}");
}

#[tokio::test(start_paused = true)]
async fn the_quiet_are_served_without_waiting() {
    let floods = [
        (16, Work::Ordinary),
        (16, Work::SlowAndRare),
        (1, Work::Ordinary),
        (1, Work::Slow),
    ];
    for (noisy, work) in sample(1, floods) {
        let tallies = flood(
            fair(Bulkhead::new(100)),
            shortened(Flood::of_100(noisy, work)),
        )
        .await;
        assert_meets(&tallies, 0.99, 70.0);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn with_a_wait_a_margin_is_held_only_against_slow_work() {
    let floods = [
        (4, Work::Ordinary, 95.0),
        (16, Work::SlowAndRare, 70.0),
        (1, Work::Slow, 70.0),
    ];
    for (noisy, work, in_use) in sample(2, floods) {
        let layer = fair(Bulkhead::new(100)).wait(ms(250));
        let tallies = flood(layer, shortened(Flood::of_100(noisy, work))).await;
        assert_meets(&tallies, 0.999, in_use);
        assert!(tallies[0].p99_wait() < ORDINARY);
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn a_small_bulkhead_is_shared_too() {
    let floods = [
        (16, 16, Work::Slow),
        (20, 4, Work::SlowAndRare),
        (16, 1, Work::Ordinary),
        (16, 16, Work::Ordinary),
    ];
    for (limit, noisy, work) in sample(2, floods) {
        let tallies = flood(
            fair(Bulkhead::new(limit)),
            shortened(Flood::of_few(limit, noisy, work)),
        )
        .await;
        assert_meets(&tallies, 0.98, 0.6 * limit as f64);
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_that_is_alone_gets_what_it_would_without_tenants() {
    for time in sample(1, [ms(100), secs(10)]) {
        let alone = [Crowd::needing(60.0, 1, time)];
        let plain = offer(BulkheadLayer::new(20), &alone, secs(0)..time * 50, 1).await;
        let shared = offer(fair(Bulkhead::new(20)), &alone, secs(0)..time * 50, 1).await;
        assert_eq!(shared[0].served(), plain[0].served());
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn the_margin_goes_once_the_others_have_gone() {
    let db = Bulkhead::new(20);
    let crowds = [
        Crowd::needing(8.0, 10, ORDINARY),
        Crowd::needing(60.0, 1, ORDINARY),
    ];
    offer(fair(db.clone()), &crowds, secs(0)..secs(3), 1).await;
    let alone = [
        Crowd {
            rate: 0.001,
            ..crowds[0]
        },
        crowds[1],
    ];
    let tallies = offer(fair(db), &alone, secs(7)..secs(10), 1).await;
    assert!(slots_in_use(&tallies) > 19.0);
}

#[tokio::test(start_paused = true)]
async fn a_heavy_waiter_gets_the_margin_back_even_if_nothing_else_happens() {
    let db = Bulkhead::new(4);
    let [noisy, quiet] = ["noisy", "quiet"].map(|name| db.with_tenant(Key::new(name)));
    let mut held = Vec::new();
    for _ in 0..100 {
        held.extend(noisy.try_acquire(1));
        sleep(ms(10)).await;
    }
    held.pop();
    let visit = quiet.try_acquire(1).unwrap();
    sleep(ms(100)).await;
    drop(visit);
    let start = Instant::now();
    let _last_slot = noisy.acquire(1, secs(60)).await.unwrap();
    assert!(
        (1..10).contains(&start.elapsed().as_secs()),
        "{:?}",
        start.elapsed()
    );
}

#[tokio::test(start_paused = true)]
async fn tenants_that_want_too_much_get_slots_in_the_ratio_of_their_weights() {
    let bulkheads = [
        (10, 250, ORDINARY),
        (16, 0, ORDINARY),
        (16, 250, secs(5)),
        (100, 0, ORDINARY),
        (100, 250, ORDINARY),
    ];
    for (limit, wait, time) in sample(2, bulkheads) {
        let one = Crowd::needing(1.5 * limit as f64, 1, time);
        let layer = fair(Bulkhead::new(limit)).wait(ms(wait));
        let tallies = offer(
            layer,
            &[Crowd { weight: 3, ..one }, one],
            time * 10..time * 80,
            1,
        )
        .await;
        let ratio = tallies[0].slots / tallies[1].slots;
        assert!((2.7..3.3).contains(&ratio), "{limit} {wait}: {ratio}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn everyone_gets_about_the_same_when_the_fair_share_is_what_the_quiet_ask_for() {
    for (limit, wait) in sample(1, [(100, 0), (10, 0), (10, 250)]) {
        let index = jains_index(
            fair(Bulkhead::new(limit)).wait(ms(wait)),
            limit,
            quick_or_long(15, 120),
        )
        .await;
        assert!(index >= 0.95, "{limit} {wait}: {index}");
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn the_reserve_stays_free_and_the_margin_is_kept_beside_it() {
    let essential = |crowd| Crowd {
        priority: Priority::Essential,
        ..crowd
    };
    let quiet = Crowd::needing(20.0, 50, ORDINARY);
    let noisy = Crowd::needing(300.0, 1, ORDINARY);
    let checkout = essential(Crowd::needing(8.0, 1, ORDINARY));
    for noisy in sample(1, [essential(noisy), noisy]) {
        let layer = fair(Bulkhead::new(100).reserved(20));
        let tallies = offer(
            layer,
            &[quiet, checkout, noisy],
            secs(2)..secs(quick_or_long(3, 8)),
            1,
        )
        .await;
        assert_meets(&tallies, 0.99, 70.0);
        assert!(tallies[1].served() >= 0.99);
    }
}

#[tokio::test(start_paused = true)]
async fn a_noisy_tenants_own_essential_work_gets_through() {
    let layer = fair(Bulkhead::new(20)).tenant(|_| Some(Key::new("one")));
    let checkout = Crowd {
        priority: Priority::Essential,
        ..Crowd::needing(2.0, 1, ORDINARY)
    };
    let tallies = offer(
        layer,
        &[checkout, Crowd::needing(60.0, 1, ORDINARY)],
        secs(2)..secs(quick_or_long(8, 30)),
        1,
    )
    .await;
    assert_meets(&tallies, 0.98, 14.0);
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn requests_without_a_tenant_can_be_the_quiet_or_the_noisy_ones() {
    for unnamed in [0, 1] {
        let layer = BulkheadLayer::new(100)
            .tenant(move |req| tenant(req).filter(|_| job(req).crowd != unnamed));
        let crowds = [
            Crowd::needing(20.0, 1, ORDINARY).from(secs(1)),
            Crowd::needing(300.0, 1, ORDINARY),
        ];
        assert_meets(
            &offer(layer, &crowds, secs(3)..secs(8), 1).await,
            0.99,
            70.0,
        );
    }
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn each_key_shares_its_own_slots() {
    let layer = fair(Bulkhead::new(100)).key(|_| Some(Key::new("one region")));
    assert_meets(
        &flood(layer, Flood::of_100(4, Work::Ordinary)).await,
        0.99,
        70.0,
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn an_adaptive_limit_is_found_and_shared() {
    let db = Bulkhead::adaptive(4..=1000);
    let workers = std::sync::Arc::new(tokio::sync::Semaphore::new(50));
    let pool = tower::limit::GlobalConcurrencyLimitLayer::with_semaphore(workers);
    let queue_inside = tower::layer::layer_fn(|worker| {
        let pooled = pool.layer(worker);
        tower::service_fn(move |req| tower::ServiceExt::oneshot(pooled.clone(), req))
    });
    let crowds = [
        Crowd::needing(15.0, 50, ORDINARY),
        Crowd::needing(150.0, 4, ORDINARY),
    ];
    let tallies = offer(
        (fair(db.clone()), queue_inside),
        &crowds,
        secs(15)..secs(45),
        1,
    )
    .await;
    assert_meets(&tallies, 0.98, 45.0);
    assert!(
        tallies[0].p99_wait() < 2 * ORDINARY,
        "{:?}",
        tallies[0].p99_wait()
    );
}

#[tokio::test(start_paused = true)]
#[ignore = "it simulates for seconds"]
async fn a_noisy_tenant_is_found_among_tenants_that_each_come_once() {
    let once = Crowd::needing(40.0, u64::MAX, ms(20));
    let noisy = Crowd::needing(300.0, 4, ORDINARY).from(secs(3));
    assert_meets(
        &offer(
            fair(Bulkhead::new(100)),
            &[once, noisy],
            secs(4)..secs(quick_or_long(5, 8)),
            1,
        )
        .await,
        0.99,
        70.0,
    );
}

#[tokio::test(start_paused = true)]
async fn any_costs_weights_and_cancellations_leave_nothing_behind() {
    for seed in sample(12, 0..50) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let unit = [1, u64::MAX / 8][seed as usize % 2];
        let db = Bulkhead::new(8 * unit).reserved(seed % 3);
        let mut permits = Vec::new();
        let mut waiters = Vec::new();
        for _ in 0..1000 {
            let priority =
                [Priority::Optional, Priority::Normal, Priority::Essential][rng.usize(..3)];
            let mut scope = if rng.bool() {
                db.for_key(Key::new("k")).with_priority(priority)
            } else {
                db.with_priority(priority)
            };
            if rng.u8(..4) > 0 {
                scope = scope
                    .with_tenant(Key::from(rng.u64(..3)))
                    .with_tenant_weight([0, 3, u32::MAX][rng.usize(..3)]);
            }
            let cost = rng.u64(..4) * unit;
            match rng.u8(..7) {
                0 => permits.extend(scope.try_acquire(cost)),
                1 => waiters.push(Box::pin(
                    scope.acquire(cost, [ms(50), FOREVER][rng.usize(..2)]),
                )),
                2 if !waiters.is_empty() => drop(waiters.swap_remove(rng.usize(..waiters.len()))),
                3 if !permits.is_empty() => drop(permits.swap_remove(rng.usize(..permits.len()))),
                4 => _ = permits.last_mut().map(|permit| permit.try_resize(cost)),
                _ => sleep(Duration::from_millis(1 << rng.u8(..13))).await,
            }
            waiters.retain_mut(|waiter| {
                poll_once(waiter)
                    .map(|result| permits.extend(result))
                    .is_pending()
            });
            assert!(db.for_key(Key::new("k")).in_flight() <= 8 * unit);
        }
        drop(permits);
        futures::future::join_all(waiters.into_iter().map(async |waiter| drop(waiter.await))).await;
        assert_eq!(
            (db.in_flight(), db.queued(), db.snapshot().keys()),
            (0, 0, 0)
        );
    }
}
