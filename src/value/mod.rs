//! Level 1: plain values that every other level passes around.

#[cfg(feature = "calendar")]
mod calendar;
#[cfg(not(feature = "calendar"))]
#[path = "no_calendar.rs"]
mod calendar;
mod class;
mod duration;
mod error;
mod key;
mod name;
mod quota;
mod quota_text;
mod rejection;

pub(crate) use calendar::Calendar;
pub use class::{Outcome, Priority};
pub(crate) use duration::parse_duration;
pub use error::ConfigError;
pub(crate) use error::excerpt;
pub use key::Key;
#[cfg(feature = "config")]
pub(crate) use key::embedded_ipv4;
pub(crate) use key::{DEFAULT_IPV6_PREFIX, Fingerprint, Fingerprinter};
pub(crate) use name::check_name;
pub use quota::Quota;
pub(crate) use quota::{NANOS_PER_SECOND, Part, Rate, Span, WindowRule};
pub(crate) use rejection::Basis;
pub use rejection::{Reason, Rejection};
