//! Tells an operator who is being limited and why, and lets them put it right.

pub(crate) mod api;
pub(crate) mod routes;
