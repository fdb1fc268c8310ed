//! Where the crate meets other crates. Each part is behind a feature.

#[cfg(feature = "axum")]
pub(crate) mod axum;
#[cfg(feature = "load")]
pub(crate) mod load;
#[cfg(feature = "tonic-client")]
pub(crate) mod tonic;
