//! Level 2: state machines. They are told the time, and own no lock, timer or protocol.

pub(crate) mod account;
pub(crate) mod adaptive;
pub(crate) mod bucket;
mod line;
mod list;
pub(crate) mod room;
pub(crate) mod slots;
pub(crate) mod table;
mod turns;

/// Nanoseconds on a limiter's clock.
pub(crate) type Time = u64;

/// The last time there is, 292 years in. Stopping here keeps `time × count` under 2^127.
pub(crate) const END_OF_TIME: Time = u64::MAX / 2;

/// Tasks to wake once the lock is released.
pub(crate) type Wakeups = Vec<std::task::Waker>;
