//! How much a request matters, and how it ended.

use std::fmt;
use std::str::FromStr;

use crate::error::{ConfigError, excerpt};

/// How much a request matters when a [`Bulkhead`](crate::Bulkhead) is full.
///
/// A higher class is served first. When the queue is full, it takes the place of a lower one.
///
/// ```
/// use tower_weir::{BulkheadLayer, Priority};
///
/// let layer = BulkheadLayer::new(100).priority(|req| match req.uri.path() {
///     "/checkout" => Priority::Essential,
///     "/sitemap.xml" => Priority::Optional,
///     _ => Priority::Normal,
/// });
///
/// // As text, a priority can travel to the next service in a header.
/// assert_eq!(Priority::Essential.to_string().parse(), Ok(Priority::Essential));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Priority {
    /// Work that can be dropped: crawlers, prefetches, reports.
    Optional,
    /// Everything that was given no other class.
    #[default]
    Normal,
    /// Work that must get through. Only this class may use
    /// [reserved](crate::Bulkhead::reserved) slots.
    Essential,
}

impl Priority {
    pub(crate) const LOWEST_FIRST: [Self; 3] = [Self::Optional, Self::Normal, Self::Essential];

    fn name(self) -> &'static str {
        match self {
            Self::Optional => "optional",
            Self::Normal => "normal",
            Self::Essential => "essential",
        }
    }
}

impl fmt::Display for Priority {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Reads `optional`, `normal` or `essential`, in any case.
impl FromStr for Priority {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let is_named = |class: &Self| class.name().eq_ignore_ascii_case(text.trim());
        Self::LOWEST_FIRST
            .into_iter()
            .find(is_named)
            .ok_or_else(|| {
                ConfigError(format!(
                    r#"{} is not "optional", "normal" or "essential""#,
                    excerpt(text)
                ))
            })
    }
}

/// What finished work tells an [adaptive](crate::Bulkhead::adaptive) bulkhead.
///
/// ```
/// use tower_weir::{Bulkhead, Outcome};
///
/// let db = Bulkhead::adaptive(4..=64);
/// let mut permit = db.try_acquire(1)?;
/// permit.report(Outcome::Overload); // the database said "too many connections"
/// # Ok::<(), tower_weir::Rejection>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// The work was done, so its duration says how busy the service is.
    Success,
    /// The work was not done, for a reason other than load. It never raises the limit.
    Failure,
    /// The service said that it has too much to do. This lowers the limit.
    Overload,
}
