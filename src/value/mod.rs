//! Level 1: plain values that every other level passes around.

mod class;
mod error;
mod key;
mod quota;
mod quota_text;
mod rejection;

pub use class::{Outcome, Priority};
pub use error::ConfigError;
pub use key::Key;
pub(crate) use key::{Fingerprint, Fingerprinter};
pub use quota::Quota;
pub(crate) use quota::{NANOS_PER_SECOND, Rate};
pub(crate) use rejection::Basis;
pub use rejection::{Reason, Rejection};
