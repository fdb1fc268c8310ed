//! Real servers under open-loop load, behind each kind of limit:
//! `cargo bench --bench overload [-- pool | cpu | cpu-grid | cpu-step | cpu-priority]`
//!
//! The whole takes about half an hour, and draws its pictures into `target/overload`.

#[path = "../common/chart.rs"]
mod chart;
#[path = "../common/mod.rs"]
mod common;
mod cpu;
#[path = "../../tests/support/cpu_load.rs"]
mod cpu_load;
mod plot;
mod pool;

use tower::BoxError;

fn main() -> Result<(), BoxError> {
    let parts: [(&str, common::Part); 5] = [
        ("pool", pool::run),
        ("cpu", cpu::against_load),
        ("cpu-grid", cpu::grid),
        ("cpu-step", cpu::steps),
        ("cpu-priority", cpu::priorities),
    ];
    common::run_chosen("target/overload", &parts)
}
