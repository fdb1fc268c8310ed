//! Time as the limiters count it.

/// Unix time in nanoseconds, as a limiter's clock counts it.
pub(crate) type Time = u64;

/// The last time there is, in the year 2262. Stopping here keeps `time × count` under 2^127.
pub(crate) const END_OF_TIME: Time = u64::MAX / 2;
