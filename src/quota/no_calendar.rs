//! Stands in for `calendar.rs` when the `calendar` feature is off.

use std::fmt;

use crate::time::{Nanos, Time};

/// No value of this type exists, so the code that handles one is compiled away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Calendar {}

impl Calendar {
    pub(crate) fn parse(_: &str) -> Result<Self, String> {
        Err("a calendar quota needs tower-weir's `calendar` feature".into())
    }

    pub(crate) fn period_at(self, _: Time) -> std::ops::Range<Time> {
        match self {}
    }

    #[allow(dead_code, reason = "only the limits file needs it")]
    pub(crate) fn is_monthly(self) -> bool {
        match self {}
    }

    pub(crate) fn set_first_day(&mut self, _: u8) {
        match *self {}
    }

    pub(crate) fn usual_length(self) -> Nanos {
        match self {}
    }
}

impl fmt::Display for Calendar {
    fn fmt(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {}
    }
}
