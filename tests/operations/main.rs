//! The limits file, reloads, metrics and logs.

mod file;
mod logs;
mod production;
mod reload;
mod scrape;
#[path = "../support/mod.rs"]
mod support;
