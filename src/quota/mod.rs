//! A quota, its text and its calendars.

#[cfg_attr(not(feature = "calendar"), path = "no_calendar.rs")]
pub(crate) mod calendar;
pub(crate) mod count;
pub(crate) mod duration;
pub(crate) mod text;
pub(crate) mod value;
