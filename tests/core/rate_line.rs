//! A rate limit's line of waiters, while the balance changes under it.

use std::time::Duration;

use tokio::time::{Instant, advance};
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RateLimiter, Reason, Rejection};

use crate::rate::{emptied, waiter};
use crate::support::*;

fn next(rate: &RateLimiter) -> Duration {
    rate.try_acquire(1).unwrap_err().retry_after().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_refund_moves_the_line_up() {
    let rate = emptied(Quota::per_second(10));
    let (first, second) = (
        waiter(&rate, 5, FOREVER).await,
        waiter(&rate, 5, FOREVER).await,
    );
    rate.settle(7, 0);
    assert_eq!(next(&rate), ms(400));
    assert_eq!(
        (first.await.unwrap(), second.await.unwrap()),
        (Ok(0), Ok(300))
    );
}

#[tokio::test(start_paused = true)]
async fn a_waiter_behind_one_that_is_never_polled_learns_of_a_further_charge() {
    let (rate, start) = (emptied(Quota::per_second(10)), Instant::now());
    let (_stuck, mut second) = (
        queued(rate.acquire(1, FOREVER)),
        queued(rate.acquire(1, ms(900))),
    );
    rate.settle(0, 10);
    advance(ms(200)).await;
    assert_eq!(
        at_once(&mut second).unwrap_err().retry_after(),
        Some(secs(1))
    );
    assert_eq!(start.elapsed(), ms(200));
}

#[tokio::test(start_paused = true)]
async fn a_grant_that_is_not_yet_seen_hides_no_later_charge() {
    let rate = emptied(Quota::per_second(10));
    let _unseen = queued(rate.acquire(1, FOREVER));
    advance(ms(600)).await;
    rate.try_acquire(3).unwrap();
    assert_eq!(rate.available(), 2);
}

#[tokio::test(start_paused = true)]
async fn rounding_does_not_add_up_along_the_line() {
    let rate = emptied(Quota::per_second(3).burst(1));
    let _waiters = [(); 5].map(|()| queued(rate.acquire(1, FOREVER)));
    assert_eq!(next(&rate), secs(2));
}

#[tokio::test(start_paused = true)]
async fn a_quota_that_overflows_while_another_holds_the_line_is_not_credited() {
    let fast = Quota::per_second(10).burst(2);
    let rate = RateLimiter::new(fast);
    rate.settle(0, 32);
    rate.set_quota(fast.and(Quota::per_minute(60).burst(2)));
    let _stays = queued(rate.acquire(2, FOREVER));
    drop(queued(rate.acquire(1, FOREVER)));
    assert_eq!(next(&rate), ms(4200));
}

#[tokio::test(start_paused = true)]
async fn cancelling_one_of_several_bookings_that_were_due_at_once_returns_it_whole() {
    let rate = RateLimiter::new(Quota::per_second(10));
    let [first, _second, _third] = [(); 3].map(|()| rate.reserve(1).unwrap());
    first.cancel();
    assert_eq!(rate.available(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_says_when_the_tokens_would_have_come() {
    let layer = RateLayer::from(emptied(Quota::per_second(10)))
        .wait(FOREVER)
        .max_queue(1);
    let service = layer.layer(hello());
    let _first = queued(send(&service, get("/")));
    let refusal = send(&service, get("/")).await;
    let rejection = refusal.extensions().get::<Rejection>().unwrap();
    assert_eq!(
        (rejection.reason(), rejection.retry_after()),
        (Reason::QueueFull, Some(ms(200)))
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_can_be_forgotten_once_its_waiters_have_gone() {
    let rate = RateLimiter::new(Quota::per_second(1));
    let key = rate.for_key(Key::new("k"));
    key.try_acquire(1).unwrap();
    key.acquire(1, FOREVER).await.unwrap();
    rate.set_max_keys(0);
    assert_eq!(rate.snapshot().keys(), 0);
}
