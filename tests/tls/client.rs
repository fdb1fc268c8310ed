//! Takes one token from the Redis at the URL in its argument, and prints the outcome.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tower_weir::{ConfigError, OnFailure, Quota, RedisRateLimiter, RedisStore};

fn main() -> Result<(), ConfigError> {
    let url = std::env::args().nth(1).expect("a URL");
    let store = RedisStore::new(&url)?.timeout(Duration::from_secs(20));
    let rate = RedisRateLimiter::new(&store, "api", Quota::per_hour(5))?;
    let rate = rate.on_failure(OnFailure::Refuse);
    let mut taking = pin!(rate.try_acquire(1));
    loop {
        if let Poll::Ready(taken) = taking
            .as_mut()
            .poll(&mut Context::from_waker(Waker::noop()))
        {
            println!("{taken:?}, {:?}", *store.status().borrow());
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(1));
    }
}
