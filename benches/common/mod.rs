//! What the benchmarks share: the usual stack, and summaries.

#![allow(dead_code)]

use std::time::Duration;

use axum::error_handling::HandleErrorLayer;
use governor::middleware::NoOpMiddleware;
use http::StatusCode;
use tower::BoxError;
use tower::limit::GlobalConcurrencyLimitLayer;
use tower::load_shed::LoadShedLayer;
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::{GlobalKeyExtractor, KeyExtractor, PeerIpKeyExtractor};
use tower_weir::Quota;

/// So much room that nothing is refused.
pub const PLENTY: Quota = Quota::per_second(1_000_000_000);

pub fn plenty_for_governor() -> governor::Quota {
    governor::Quota::per_second(1_000_000_000.try_into().unwrap())
}

type Shed = fn(BoxError) -> std::future::Ready<StatusCode>;

pub type UsualStack<K = GlobalKeyExtractor> = (
    GovernorLayer<K, NoOpMiddleware, axum::body::Body>,
    HandleErrorLayer<Shed, ()>,
    LoadShedLayer,
    GlobalConcurrencyLimitLayer,
);

/// What people put together without this crate: one token every `period`, and `slots` at once.
pub fn usual_stack(period: Duration, burst: u32, slots: usize) -> UsualStack {
    keyed_by(GlobalKeyExtractor, period, burst, slots)
}

/// The usual stack with a rate for each address, and so much room that nothing is refused.
pub fn usual_by_address() -> UsualStack<PeerIpKeyExtractor> {
    keyed_by(
        PeerIpKeyExtractor,
        Duration::from_nanos(1),
        1_000_000_000,
        64,
    )
}

fn keyed_by<K: KeyExtractor>(key: K, period: Duration, burst: u32, slots: usize) -> UsualStack<K> {
    let config = GovernorConfigBuilder::default()
        .period(period)
        .burst_size(burst)
        .key_extractor(key)
        .finish();
    (
        GovernorLayer::new(config.unwrap()),
        HandleErrorLayer::new(|_| std::future::ready(StatusCode::SERVICE_UNAVAILABLE)),
        LoadShedLayer::new(),
        GlobalConcurrencyLimitLayer::new(slots),
    )
}

/// Whether the command line has no word, or one that is part of `name`.
pub fn is_chosen(name: &str) -> bool {
    std::env::args()
        .skip(1)
        .find(|arg| !arg.starts_with('-'))
        .is_none_or(|word| name.contains(&word))
}

/// The lowest, the median and the highest.
pub fn spread(values: impl IntoIterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|rank| values[rank])
}

pub fn ratios(above: &[f64], below: &[f64]) -> String {
    let [low, median, high] = spread(above.iter().zip(below).map(|(above, below)| above / below));
    format!("{median:.2}x ({low:.2} to {high:.2})")
}

pub type Part = fn() -> Result<(), BoxError>;

/// Runs the parts that the command line names, or else all. They may draw into `pictures`.
pub fn run_chosen(pictures: &str, parts: &[(&str, Part)]) -> Result<(), BoxError> {
    let chosen: Vec<_> = std::env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();
    std::fs::create_dir_all(pictures)?;
    for (name, run) in parts {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run()?;
        }
    }
    Ok(())
}
