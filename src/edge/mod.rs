//! Level 6: where the crate meets other crates and files. Each part is behind a feature.

#[cfg(feature = "axum")]
mod axum;
#[cfg(feature = "config")]
pub(crate) mod config;
#[cfg(feature = "tonic")]
mod tonic;
