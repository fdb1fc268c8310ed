//! Finds the entries of the limits file that cover a request.

pub(crate) mod addresses;
mod check;
pub(crate) mod clause;
mod index;
pub(crate) mod key_text;
pub(crate) mod param;
pub(crate) mod route;
pub(crate) mod set;
pub(crate) mod source;
mod texts;
pub(crate) mod vocabulary;
