//! Builds a layer for each pair of features, and holds it to the table in `docs/combinations.md`.

use std::panic::{AssertUnwindSafe, catch_unwind};

use axum::body::Body;
use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use http::{Request, Response, Uri};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt};
use tower_weir::marker::{Concurrency, Rate};
use tower_weir::{
    BulkheadLayer, ConfigError, Key, LimitLayer, Priority, Quota, RateLayer, RateLimiter, Reason,
    Rejection, TypedLayer,
};

use super::*;

pub type Feature = &'static str;

/// Each feature, and how a message names it.
const FEATURES: &[(Feature, &str)] = &[
    ("keys", ".key"),
    ("cost", ".cost"),
    ("plans", ".plan"),
    ("priorities", ".priority"),
    ("tenants", ".tenant"),
    ("adaptive", "adaptive"),
    ("Redis", "Redis"),
    ("shadow", ".shadow"),
    ("wait", ".wait"),
    ("backpressure", ".backpressure"),
    ("errors", ".with_errors"),
    ("windows", " in any "),
    #[cfg(feature = "calendar")]
    ("calendars", "calendar"),
    ("lock-outs", ".lock_out"),
    ("pacing", ".adapt_to_refusals"),
    ("prefetch", "prefetch"),
    ("joined", ".and"),
    ("typed", ".typed"),
    ("drain", ".drain"),
];
const READ_THE_REQUEST: &[Feature] = &["keys", "cost", "plans", "priorities", "tenants"];
const ONLY_FOR_RATES: &[Feature] = &["windows", "calendars", "lock-outs", "pacing", "prefetch"];
const ONLY_FOR_BULKHEADS: &[Feature] = &["priorities", "tenants", "adaptive"];
const NEED_REDIS: &[Feature] = &["Redis", "prefetch"];

/// The count of the limit that "joined" adds, which never refuses.
const AMPLE: u64 = 100;
const BURST: usize = 12;

#[derive(Clone, Copy, Debug)]
pub struct Pair([Feature; 2]);

impl Pair {
    pub fn has(self, feature: Feature) -> bool {
        self.0.contains(&feature)
    }

    fn has_any(self, features: &[Feature]) -> bool {
        features.iter().any(|feature| self.has(feature))
    }

    pub fn needs_redis(self) -> bool {
        self.has_any(NEED_REDIS)
    }

    pub fn name(self) -> String {
        self.0.join("+")
    }

    /// Applies `setting` if the pair has the feature.
    fn with<L>(self, feature: Feature, layer: L, setting: impl FnOnce(L) -> L) -> L {
        if self.has(feature) {
            setting(layer)
        } else {
            layer
        }
    }

    fn quota(self, count: u64) -> Quota {
        let kinds = [("windows", "in any 1h"), ("calendars", "per calendar year")];
        let chosen = kinds.iter().filter(|kind| self.has(kind.0));
        let quotas = chosen.map(|kind| format!("{count} {}", kind.1).parse().unwrap());
        quotas.reduce(Quota::and).unwrap_or(Quota::per_hour(count))
    }

    /// What the page's table says of this pair. It lists only those that are ruled out.
    fn documented(self) -> &'static str {
        let [a, b] = self.0;
        let lists = |cell: &str, feature| cell.split(", ").any(|name| name == feature);
        for row in include_str!("../../docs/combinations.md").lines() {
            if let [_, one, other, result, _, _] = Vec::from_iter(row.split('|').map(str::trim))[..]
                && (lists(one, a) && lists(other, b) || lists(one, b) && lists(other, a))
            {
                return result;
            }
        }
        "works"
    }
}

type Typed<K> = TypedLayer<K, Request<Body>, Response<Body>, BoxError>;

fn query(uri: &Uri) -> Option<Key> {
    uri.query().map(Key::new)
}

/// The hooks that only one kind of limit has.
trait Kind: Sized {
    fn hooks(layer: LimitLayer<Self>, on: Pair) -> LimitLayer<Self>;
    fn typed_hooks(layer: Typed<Self>, on: Pair) -> Typed<Self>;
}

impl Kind for Rate {
    fn hooks(layer: LimitLayer<Self>, on: Pair) -> LimitLayer<Self> {
        on.with("plans", layer, |layer| {
            layer.plan(move |_| Some(on.quota(4)))
        })
    }

    fn typed_hooks(layer: Typed<Self>, on: Pair) -> Typed<Self> {
        let layer = on.with("pacing", layer, |layer| layer.adapt_to_refusals(|_| false));
        on.with("plans", layer, |layer| {
            layer.plan(move |_| Some(on.quota(4)))
        })
    }
}

impl Kind for Concurrency {
    fn hooks(layer: LimitLayer<Self>, on: Pair) -> LimitLayer<Self> {
        let layer = on.with("plans", layer, |layer| layer.plan(|_| Some(4)));
        let layer = on.with("priorities", layer, |layer| {
            layer.priority(|_| Priority::Essential)
        });
        on.with("tenants", layer, |layer| {
            layer.tenant(|req| query(&req.uri))
        })
    }

    fn typed_hooks(layer: Typed<Self>, on: Pair) -> Typed<Self> {
        let layer = on.with("plans", layer, |layer| layer.plan(|_| Some(4)));
        let layer = on.with("priorities", layer, |layer| {
            layer.priority(|_| Priority::Essential)
        });
        on.with("tenants", layer, |layer| {
            layer.tenant(|req| query(req.uri()))
        })
    }
}

fn typed<K: Kind>(layer: Typed<K>, on: Pair) -> Typed<K> {
    let layer = on.with("keys", layer, |layer| layer.key(|req| query(req.uri())));
    K::typed_hooks(on.with("cost", layer, |layer| layer.cost(|_| 2)), on)
}

struct Built {
    service: BoxCloneSyncService<Request<Body>, Response<()>, BoxError>,
    drain: Box<dyn Fn() -> BoxFuture<'static, ()>>,
    joined: RateLimiter,
}

/// Most settings change the layer's type, so each branch needs its own copy of the steps after it.
fn build<K: Kind + 'static>(layer: LimitLayer<K>, on: Pair, inner: Handler) -> Built {
    let layer = on.with("wait", layer.shadow(on.has("shadow")), |layer| {
        layer.wait(ms(10))
    });
    let (handle, joined) = (layer.clone(), RateLimiter::new(Quota::per_day(AMPLE)));
    let other = RateLayer::from(joined.clone());

    macro_rules! boxed {
        ($layer:expr, $inner:expr) => {{
            let service = $layer
                .layer($inner)
                .map_response(|response| response.map(drop));
            BoxCloneSyncService::new(service.map_err(BoxError::from))
        }};
    }
    macro_rules! finish {
        ($layer:expr, $other:expr) => {
            match (on.has("joined"), on.has("errors")) {
                (false, false) => boxed!($layer, inner),
                (false, true) => boxed!($layer.with_errors(), inner),
                (true, false) => boxed!($layer.and($other), inner),
                (true, true) => boxed!($layer.and($other).with_errors(), inner),
            }
        };
    }
    let service = if on.has("typed") {
        let inner = Handler::map_err(inner, BoxError::from);
        match (on.has("backpressure"), on.has("joined")) {
            (true, _) => boxed!(typed(layer.typed(), on).backpressure(ms(10)), inner),
            (_, true) => boxed!(typed(layer.typed(), on).and(other.typed()), inner),
            _ => boxed!(typed(layer.typed(), on), inner),
        }
    } else if on.has_any(READ_THE_REQUEST) {
        let layer = K::hooks(layer, on);
        let layer = on.with("keys", layer, |layer| layer.key(|req| query(&req.uri)));
        let layer = on.with("cost", layer, |layer| layer.cost(|_| 2));
        match on.has("backpressure") {
            true => boxed!(layer.backpressure(ms(10)), inner),
            false => finish!(layer, other),
        }
    } else if on.has("backpressure") {
        finish!(layer.backpressure(ms(10)), other.backpressure(ms(10)))
    } else {
        finish!(layer, other)
    };
    Built {
        service,
        drain: Box::new(move || handle.drain().boxed()),
        joined,
    }
}

/// Sends a burst for two keys, and then one more request to see a lock-out or a drain.
async fn run(built: Built, on: Pair) {
    let refusal = async |key: usize| {
        let result = built
            .service
            .clone()
            .oneshot(get(&format!("/?{key}")))
            .await;
        assert!(result.is_ok() || on.has_any(&["errors", "typed"]), "{on:?}");
        match result {
            Ok(response) if response.status() == 200 => None,
            Ok(response) => {
                assert!(!on.has_any(&["errors", "typed"]), "{on:?}");
                Some(response.extensions().get::<Rejection>().unwrap().reason())
            }
            Err(error) => Some(error.downcast::<Rejection>().unwrap().reason()),
        }
    };
    let refusals = join_all((0..BURST).map(|i| refusal(i % 2))).await;
    let passed = refusals.iter().filter(|refusal| refusal.is_none()).count();
    let [keys, plans, cost] = ["keys", "plans", "cost"].map(|feature| u8::from(on.has(feature)));
    let room = (2 << (keys + plans)) >> cost;
    assert_eq!(
        passed,
        if on.has("shadow") { BURST } else { room },
        "{on:?}"
    );

    if on.has("joined") {
        assert_eq!(built.joined.available(), AMPLE - passed as u64, "{on:?}");
    }
    let unless_in_shadow = |reason| (!on.has("shadow")).then_some(reason);
    if on.has("lock-outs") {
        assert_eq!(
            refusal(0).await,
            unless_in_shadow(Reason::LockedOut),
            "{on:?}"
        );
    }
    if on.has("drain") {
        (built.drain)().await;
        assert_eq!(
            refusal(0).await,
            unless_in_shadow(Reason::Draining),
            "{on:?}"
        );
    }
}

/// Checks the pairs that are chosen, and that there are some. A bulkhead must have two slots.
pub async fn check(
    chosen: impl Fn(Pair) -> bool,
    rate: impl Fn(Pair, Quota) -> Result<RateLayer, ConfigError>,
    bulkhead: impl Fn(Pair) -> BulkheadLayer,
) {
    let pairs = (0..FEATURES.len()).flat_map(|b| (0..b).map(move |a| [FEATURES[a], FEATURES[b]]));
    let pairs = pairs.map(|[a, b]| (Pair([a.0, b.0]), [a.1, b.1]));
    let pairs: Vec<_> = pairs.filter(|pair| chosen(pair.0)).collect();
    assert!(!pairs.is_empty());
    for (on, names) in pairs {
        let rate = || {
            let layer = rate(on, on.quota(2))?;
            let layer = on.with("lock-outs", layer, |layer| layer.lock_out(secs(86_400)));
            let paces = on.has("pacing") && !on.has("typed");
            Ok(build(
                if paces {
                    layer.adapt_to_refusals()
                } else {
                    layer
                },
                on,
                taking(ms(100)),
            ))
        };
        let bulkhead = || Ok(build(bulkhead(on), on, taking(ms(100))));
        let mut builders: Vec<&dyn Fn() -> Result<Built, ConfigError>> = Vec::new();
        if !on.has_any(ONLY_FOR_BULKHEADS) {
            builders.push(&rate);
        }
        // Only the local bulkhead has a constructor for an adaptive limit.
        if !(on.has_any(ONLY_FOR_RATES) || on.has("adaptive") && on.has("Redis")) {
            builders.push(&bulkhead);
        }
        // A typed layer has no `with_errors`, and `with_errors` leaves no `typed`.
        if on.has("typed") && on.has("errors") {
            builders.clear();
        }
        assert_eq!(
            builders.is_empty(),
            on.documented() == "does not compile",
            "{on:?}"
        );
        for builder in builders {
            let (cell, message) = match catch_unwind(AssertUnwindSafe(builder)) {
                Ok(Ok(built)) => {
                    assert_eq!(on.documented(), "works", "{on:?}");
                    run(built, on).await;
                    continue;
                }
                Ok(Err(error)) => ("is an error", error.to_string()),
                Err(panic) => ("panics", *panic.downcast::<String>().unwrap()),
            };
            assert_eq!(on.documented(), cell, "{on:?}: {message}");
            // What rules out Redis rules out prefetching too, and the message says Redis.
            let is_named = |name: &&str| {
                message.contains(name) || (*name == "prefetch" && message.contains("Redis"))
            };
            assert!(message.contains("cannot be combined"), "{message}");
            assert!(names.iter().all(is_named), "{on:?}: {message}");
        }
    }
}
