//! The fixed words with which a limit and its numbers are labelled.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Rate,
    Bulkhead,
}

impl Kind {
    /// Stored keys contain this too, so it can never change.
    #[allow(dead_code, reason = "only features use it")]
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Rate => "rate",
            Self::Bulkhead => "bulkhead",
        }
    }
}

/// A number that a limiter publishes as it changes.
#[derive(Clone, Copy)]
pub(crate) enum Gauge {
    InFlight,
    Queued,
    Keys,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Enforcement {
    Refused,
    Shadowed,
}
