//! A queue absorbs a burst in order, and under lasting overload serves the newest first.

use futures::future::join_all;
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer};

use crate::support::bodies::received;
use crate::support::tenants::{Crowd, offer};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn at_three_times_the_capacity_those_that_are_served_hardly_wait() {
    // The last of these overflows the queue long before any wait runs out.
    for (limit, time) in sample(1, [(4, ms(100)), (100, ms(100)), (10, ms(5))]) {
        let crowd = Crowd::needing(3.0 * limit as f64, 1, time);
        let layer = BulkheadLayer::new(limit).wait(secs(2));
        let tally = &offer(layer, &[crowd], secs(4)..secs(quick_or_long(5, 8)), 1).await[0];
        assert!(
            tally.p99_wait() <= 2 * time,
            "{limit}: {:?}",
            tally.p99_wait()
        );
        assert!(tally.slots >= 0.95 * limit as f64);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_loses_nothing_and_keeps_its_order_even_after_an_overload() {
    let service = BulkheadLayer::new(10).wait(secs(2)).layer(taking(ms(100)));
    assert!(passing(&service, 1000, |_| received(get("/"))).await < 300);

    let start = Instant::now();
    let ends = join_all(
        (0..100).map(async |_| (status(&service, received(get("/"))).await, start.elapsed())),
    )
    .await;
    let in_order: Vec<_> = (0..100).map(|n| (200, ms(100 + n / 10 * 100))).collect();
    assert_eq!(ends, in_order);
}

/// Whether the second of two waiters goes first, after a third one ahead of them has timed out.
async fn serves_the_newest(
    layer: fn(BulkheadLayer) -> BulkheadLayer,
    headers: &[(&str, &str)],
    is_received: bool,
) -> bool {
    let db = Bulkhead::new(1);
    let held = db.try_acquire(1).unwrap();
    let service = layer(BulkheadLayer::from(db).wait(secs(1))).layer(hello());
    let call = |headers| {
        let req = with_headers("/", headers);
        queued(send(
            &service,
            if is_received { received(req) } else { req },
        ))
    };
    let first = call(headers);
    sleep(ms(400)).await;
    let [mut older, mut newer] = [call(&[]), call(&[])];
    first.await;
    drop(held);
    let polls = [poll_once(&mut older), poll_once(&mut newer)];
    assert_ne!(polls[0].is_ready(), polls[1].is_ready());
    polls[1].is_ready()
}

#[tokio::test(start_paused = true)]
async fn only_a_whole_wait_in_a_server_turns_the_order_round() {
    assert!(serves_the_newest(|layer| layer, &[], true).await);
    assert!(!serves_the_newest(|layer| layer, &[], false).await);
    assert!(!serves_the_newest(BulkheadLayer::client_side, &[], true).await);
    let hurried = [("grpc-timeout", "600m")];
    assert!(!serves_the_newest(|layer| layer, &hurried, true).await);
}

#[tokio::test(start_paused = true)]
async fn an_overflow_turns_the_order_round_unless_the_wait_is_endless() {
    for (wait, expected) in [(secs(60), [0, 5, 3, 2]), (FOREVER, [0, 1, 2, 3])] {
        let service = BulkheadLayer::new(1)
            .wait(wait)
            .max_queue(3)
            .layer(taking(ms(10)));
        let start = Instant::now();
        let calls = (0..6).map(async |n| {
            (
                status(&service, received(get("/"))).await,
                start.elapsed(),
                n,
            )
        });
        let mut ends = join_all(calls).await;
        ends.sort_unstable();
        let served: Vec<_> = ends
            .iter()
            .filter(|end| end.0 == 200)
            .map(|end| end.2)
            .collect();
        assert_eq!(served, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn direct_callers_keep_their_order_in_a_standing_queue_and_are_not_starved() {
    let db = Bulkhead::new(4);
    let layer = BulkheadLayer::from(db.clone()).wait(secs(1));
    let flood = [Crowd::needing(12.0, 1, ms(100))];
    let callers = join_all((0..20).map(async |n| {
        sleep(secs(3) + ms(50) * n).await;
        drop(db.acquire(1, secs(2)).await.unwrap());
        Instant::now()
    }));
    let (_, served) = tokio::join!(offer(layer, &flood, secs(0)..secs(6), 1), callers);
    assert!(served.is_sorted());
}
