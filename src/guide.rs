//! The manual. Its examples are compiled and run as tests.

#[doc = include_str!("../docs/recipes.md")]
pub mod recipes {}

#[doc = include_str!("../docs/keys.md")]
pub mod keys {}

#[doc = include_str!("../docs/overload.md")]
pub mod overload {}

#[cfg_attr(feature = "redis", doc = include_str!("../docs/redis.md"))]
#[cfg_attr(
    not(feature = "redis"),
    doc = "Limits for a whole fleet. This page needs the `redis` feature."
)]
pub mod redis {}

#[cfg_attr(feature = "config", doc = include_str!("../docs/operations.md"))]
#[cfg_attr(
    not(feature = "config"),
    doc = "The limits file, metrics and logs. This page needs the `config` feature."
)]
pub mod operations {}

#[doc = include_str!("../docs/combinations.md")]
pub mod combinations {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
