//! What one client can do to the others:
//! `cargo bench --features axum,tonic --bench isolation [-- tenants | queue | readers | uploads]`
//!
//! The whole takes about six minutes, and draws its picture into `target/isolation`.

#[path = "../common/chart.rs"]
mod chart;
#[path = "../common/mod.rs"]
mod common;
mod readers;
mod sharing;
#[path = "../../tests/support/mod.rs"]
mod support;
#[allow(dead_code)]
#[path = "../../tests/support/transfers.rs"]
mod transfers;
mod uploads;

use tower::BoxError;

fn main() -> Result<(), BoxError> {
    let parts: [(&str, common::Part); 4] = [
        ("tenants", sharing::tenants),
        ("queue", sharing::queue),
        ("readers", readers::run),
        ("uploads", uploads::run),
    ];
    common::run_chosen("target/isolation", &parts)
}
