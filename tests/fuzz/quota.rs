//! Any text is a quota that round-trips and can be used, or gets a one-line error.

#![no_main]

use tower_weir::{Quota, RateLimiter};

libfuzzer_sys::fuzz_target!(|text: &str| {
    match text.parse::<Quota>() {
        Ok(quota) => {
            assert_eq!(quota.to_string().parse(), Ok(quota));
            let rate = RateLimiter::new(quota);
            let burst = rate.available();
            assert!(rate.try_acquire(burst).is_ok());
            assert!(
                burst
                    .checked_add(1)
                    .is_none_or(|more| rate.try_acquire(more).is_err())
            );
        }
        Err(error) => assert_eq!(error.to_string().lines().count(), 1),
    }
});
