//! Builds a layer for each pair of features, and holds it to the table in `docs/combinations.md`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use axum::body::Body;
use http::{Request, Response};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt};
use tower_weir::marker::{HttpRequest, Responses};
use tower_weir::{BulkheadLayer, Key, LimitLayer, Priority, Quota, RateLayer, Rejection};

use super::*;

pub type Feature = &'static str;
type Built = BoxCloneSyncService<Request<Body>, Response<()>, BoxError>;

const FEATURES: [Feature; 11] = [
    "keys",
    "cost",
    "plans",
    "priorities",
    "tenants",
    "adaptive",
    "Redis",
    "shadow",
    "wait",
    "backpressure",
    "errors",
];

fn documented(a: usize, b: usize) -> &'static str {
    let table = include_str!("../../docs/combinations.md");
    let row = table.lines().find(|line| line.starts_with(&format!("| {} |", FEATURES[b]))).unwrap();
    row.split('|').nth(a + 2).unwrap().trim()
}

/// Without a hook to call for it, a layer has another type, so each case is finished by this.
macro_rules! finish {
    ($layer:expr, $on:expr) => {{
        let (layer, inner) = ($layer.shadow($on.contains(&"shadow")), taking(ms(100)));
        let layer = if $on.contains(&"wait") { layer.wait(ms(10)) } else { layer };
        match ($on.contains(&"backpressure"), $on.contains(&"errors")) {
            (false, false) => finish!(@box layer.layer(inner)),
            (false, true) => finish!(@box layer.with_errors().layer(inner)),
            (true, false) => finish!(@box layer.backpressure(ms(10)).layer(inner)),
            (true, true) => finish!(@box layer.backpressure(ms(10)).with_errors().layer(inner)),
        }
    }};
    (@box $service:expr) => {
        Built::new($service.map_response(|response| response.map(drop)).map_err(BoxError::from))
    };
}

type Hooked<K> = LimitLayer<K, HttpRequest>;

fn build<K>(
    plain: LimitLayer<K>,
    on: &[Feature],
    own_hooks: impl FnOnce(Hooked<K>) -> Hooked<K>,
) -> Built {
    if !on.iter().any(|feature| FEATURES[..5].contains(feature)) {
        return finish!(plain, on);
    }
    let mut layer = own_hooks(plain.with_handle());
    if on.contains(&"keys") {
        layer = layer.key(|req| req.uri.query().map(Key::new));
    }
    if on.contains(&"cost") {
        layer = layer.cost(|_| 2);
    }
    finish!(layer, on)
}

/// The layers have a limit of 2. Returns how many pairs were chosen.
pub async fn check(
    chosen: impl Fn(&[Feature]) -> bool,
    rate: impl Fn(&[Feature]) -> RateLayer,
    bulkhead: impl Fn(&[Feature]) -> BulkheadLayer,
) -> usize {
    let pairs = (0..FEATURES.len()).flat_map(|b| (0..b).map(move |a| (a, b)));
    let pairs: Vec<_> = pairs.filter(|&(a, b)| chosen(&[FEATURES[a], FEATURES[b]])).collect();
    for &(a, b) in &pairs {
        let on = &[FEATURES[a], FEATURES[b]];
        let has = |feature| on.contains(&feature);
        let rate = || {
            build(rate(on), on, |layer| {
                if has("plans") { layer.plan(|_| Some(Quota::per_hour(4))) } else { layer }
            })
        };
        let bulkhead = || {
            build(bulkhead(on), on, |mut layer| {
                layer =
                    if has("priorities") { layer.priority(|_| Priority::Essential) } else { layer };
                if has("tenants") {
                    layer.tenant(|req| req.uri.query().map(Key::new))
                } else {
                    layer
                }
            })
        };
        let mut builders: Vec<&dyn Fn() -> Built> = Vec::new();
        if !(has("priorities") || has("tenants") || has("adaptive")) {
            builders.push(&rate);
        }
        // Only the local bulkhead has a constructor for an adaptive limit.
        if !(has("plans") || has("adaptive") && has("Redis")) {
            builders.push(&bulkhead);
        }
        assert_eq!(builders.is_empty(), documented(a, b) == "–", "{on:?}");
        for builder in builders {
            let service = match catch_unwind(AssertUnwindSafe(builder)) {
                Ok(service) => service,
                Err(panic) => {
                    assert_eq!(documented(a, b), "panics", "{on:?}");
                    let message = panic.downcast::<String>().unwrap();
                    let names =
                        |feature: &Feature| message.contains(&feature[..feature.len().min(4) - 1]);
                    assert!(
                        message.contains("cannot be combined") && on.iter().all(names),
                        "{message}"
                    );
                    continue;
                }
            };
            assert_eq!(documented(a, b), "yes", "{on:?}");
            let results = futures::future::join_all(
                (0..12).map(|i| service.clone().oneshot(get(&format!("/?{}", i % 2)))),
            )
            .await;
            let passed = results.iter().filter(|result| match result {
                Ok(response) => response.status() == 200,
                Err(error) => !(has("errors") && error.is::<Rejection>()),
            });
            let room =
                (2 << (u8::from(has("keys")) + u8::from(has("plans")))) >> u8::from(has("cost"));
            assert_eq!(passed.count(), if has("shadow") { 12 } else { room }, "{on:?}");
        }
    }
    pairs.len()
}
