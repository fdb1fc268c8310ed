use tokio::time::{Instant, sleep};
use tower::{Layer, Service};
use tower_weir::{BulkheadLayer, ClientAddress, Key, Quota, RateLayer};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_shadowed_rate_limit_counts_what_an_enforcing_one_refuses() {
    for (wait, max_queue) in [(0, 1024), (300, 1024), (5000, 4)] {
        let layers = [false, true].map(|shadow| {
            let layer = RateLayer::new(Quota::per_second(10).burst(3))
                .wait(ms(wait))
                .max_queue(max_queue)
                .shadow(shadow);
            layer
                .key(|req| req.uri.query().map(Key::new))
                .cost(|req| req.uri.path().len() as u64)
        });
        let [enforcing, shadowed] = layers.each_ref().map(|layer| layer.layer(hello()));
        let mut rng = fastrand::Rng::with_seed(wait);
        for _ in 0..2000 {
            let uri = format!("{}?{}", ["/", "/a"][rng.usize(..2)], rng.u8(..3));
            tokio::spawn(status(&enforcing, get(&uri)));
            assert_eq!(at_once(status(&shadowed, get(&uri))), 200);
            sleep(ms(rng.u64(1..40))).await;
        }
        let [enforcing, shadowed] = layers.map(|layer| layer.snapshot());
        assert!(enforcing.refused() > 500);
        assert_eq!(
            (shadowed.would_refuse(), shadowed.refused()),
            (enforcing.refused(), 0),
            "wait {wait}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_is_switched_under_running_services() {
    let layer = BulkheadLayer::new(2).wait(ms(5)).shadow(true);
    let (service, start) = (layer.layer(taking(ms(10))), Instant::now());
    assert_eq!(
        (passing(&service, 5, |_| get("/")).await, start.elapsed()),
        (5, ms(10))
    );
    layer.set_shadow(false);
    assert_eq!(passing(&service, 5, |_| get("/")).await, 2);
    let counts = layer.snapshot();
    assert_eq!(
        (
            counts.admitted(),
            counts.would_refuse(),
            counts.refused(),
            counts.in_flight()
        ),
        (4, 3, 3, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_is_invisible_to_clients() {
    let layer = RateLayer::new(Quota::per_hour(1))
        .rate_limit_headers()
        .shadow(true);
    let (paced, by_address) = (
        layer.clone().backpressure(secs(1)),
        layer.clone().key_by_address(ClientAddress::new()),
    );
    for _ in 0..3 {
        assert!(
            at_once(send(&paced.layer(hello()), get("/")))
                .headers()
                .is_empty()
        );
    }
    assert_eq!(
        (
            at_once(status(&by_address.layer(hello()), get("/"))),
            layer.snapshot().would_refuse()
        ),
        (200, 3)
    );
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_covers_a_service_that_turned_ready_before_it_began() {
    let layer = BulkheadLayer::new(0).backpressure(secs(1));
    let mut service = layer.layer(hello());
    assert!(is_ready(&mut service));
    layer.set_shadow(true);
    assert_eq!(service.call(get("/")).await.unwrap().status(), 200);
}
