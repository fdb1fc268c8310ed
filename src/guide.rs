//! The manual. Its examples are compiled and run as tests.

#[cfg_attr(
    all(feature = "admin", feature = "axum"),
    doc = include_str!("../docs/tutorial.md")
)]
#[cfg_attr(
    not(all(feature = "admin", feature = "axum")),
    doc = "From one layer to a paid API. This page needs the features `admin` and `axum`."
)]
pub mod tutorial {}

#[doc = include_str!("../docs/migrating.md")]
pub mod migrating {}

#[doc = include_str!("../docs/recipes.md")]
pub mod recipes {}

#[cfg_attr(feature = "calendar", doc = include_str!("../docs/quotas.md"))]
#[cfg_attr(
    not(feature = "calendar"),
    doc = "Token buckets, windows and lock-outs. This page needs the `calendar` feature."
)]
pub mod quotas {}

#[doc = include_str!("../docs/keys.md")]
pub mod keys {}

#[doc = include_str!("../docs/overload.md")]
pub mod overload {}

#[doc = include_str!("../docs/isolation.md")]
pub mod isolation {}

#[doc = include_str!("../docs/clients.md")]
pub mod clients {}

#[cfg_attr(feature = "state", doc = include_str!("../docs/state.md"))]
#[cfg_attr(
    not(feature = "state"),
    doc = "Limits that survive a restart. This page needs the `state` feature."
)]
pub mod state {}

#[cfg_attr(feature = "redis", doc = include_str!("../docs/redis.md"))]
#[cfg_attr(
    not(feature = "redis"),
    doc = "Limits for a whole fleet. This page needs the `redis` feature."
)]
pub mod redis {}

#[doc = include_str!("../docs/redis-reference.md")]
pub mod redis_reference {}

#[cfg_attr(feature = "config", doc = include_str!("../docs/policy.md"))]
#[cfg_attr(
    not(feature = "config"),
    doc = "A whole policy in one file. This page needs the `config` feature."
)]
pub mod policy {}

#[doc = include_str!("../docs/limits-file.md")]
pub mod limits_file {}

#[cfg_attr(feature = "admin", doc = include_str!("../docs/operations.md"))]
#[cfg_attr(
    not(feature = "admin"),
    doc = "Admin routes, metrics and logs. This page needs the `admin` feature."
)]
pub mod operations {}

#[doc = include_str!("../docs/combinations.md")]
pub mod combinations {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}
