//! Drives the real layers through random histories, and checks each step against a reference model.
//!
//! `history.rs` says what can happen, and `account.rs`, `effects.rs` and `model.rs` what may follow. The same
//! histories run on local limits, on the store in memory and on a real Redis. `MODEL_HISTORIES` sets how
//! many are drawn, and `MODEL_SEED` which.

#![cfg(unix)]

mod account;
mod effects;
mod history;
mod model;
mod paused_redis;
mod run;
#[allow(dead_code)]
#[path = "../redis/server.rs"]
mod server;
#[path = "../support/mod.rs"]
mod support;
mod system;

use history::{History, history};
use paused_redis::PausedRedis;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tokio::runtime::{Builder, Runtime};
use tower_weir::MemoryRedis;

fn setting<T: std::str::FromStr<Err: std::fmt::Debug>>(name: &str, default: T) -> T {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

fn runtime(is_paused: bool) -> Runtime {
    Builder::new_current_thread()
        .enable_all()
        .start_paused(is_paused)
        .build()
        .unwrap()
}

/// Runs each history on a paused runtime of its own. A failure is shrunk, and reported with its seed.
fn for_each(cases: u32, waits_for_tokens: bool, check: impl AsyncFn(&History)) {
    let seed = setting("MODEL_SEED", 1);
    let mut runner = TestRunner::new(Config {
        cases: setting("MODEL_HISTORIES", cases * support::quick_or_long(1, 100)),
        rng_seed: RngSeed::Fixed(seed),
        max_shrink_iters: 4000,
        failure_persistence: None,
        ..Config::default()
    });
    let result = runner.run(&history(Just(waits_for_tokens)), |history| {
        runtime(true).block_on(check(&history));
        Ok(())
    });
    if let Err(failure) = result {
        panic!("with MODEL_SEED={seed}: {failure}");
    }
}

#[test]
fn local_limits_follow_the_model() {
    for_each(80, false, async |history| {
        run::check(history, None, |_| {}).await
    });
}

#[test]
fn local_limits_follow_the_model_while_requests_wait_for_settled_tokens() {
    for_each(80, true, async |history| {
        run::check(history, None, |_| {}).await
    });
}

#[test]
fn the_store_in_memory_follows_the_model() {
    for_each(80, false, async |history| {
        run::check(history, Some(MemoryRedis::new().store()), |_| {}).await;
    });
}

#[test]
fn redis_follows_the_model() {
    let redis = runtime(false).block_on(PausedRedis::start());
    for_each(25, false, async |history| {
        let _held = support::hold_the_clock();
        run::check(history, Some(redis.store()), redis.clock()).await;
    });
}
