//! A limit that finds itself.

pub(crate) mod controller;
pub(crate) mod probe;
pub(crate) mod samples;
