//! Which clock a rate limit reads. Only a release build with `quanta` has a choice, so CI runs that too.

use std::time::{Duration, Instant};

use tower_weir::{Quota, RateLimiter};

#[tokio::test]
async fn a_wait_in_real_time_lasts_until_the_token_is_due() {
    let start = Instant::now();
    let rate = RateLimiter::new("10/s burst 1".parse().unwrap());
    for _ in 0..3 {
        rate.acquire(1, Duration::from_secs(60)).await.unwrap();
    }
    assert!(start.elapsed() >= Duration::from_millis(190));
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_made_in_paused_time_follows_it() {
    let rate = RateLimiter::new(Quota::per_hour(1));
    rate.try_acquire(1).unwrap();
    assert!(rate.try_acquire(1).is_err());
    tokio::time::advance(Duration::from_secs(3600)).await;
    rate.try_acquire(1).unwrap();
}
