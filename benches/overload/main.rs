//! Real servers under open-loop load, behind each kind of limit:
//! `cargo bench --bench overload [-- pool | cpu | cpu-grid | cpu-step | cpu-priority]`
//!
//! The whole takes about half an hour, and draws its pictures into `target/overload`.

mod cpu;
#[path = "../../tests/support/cpu_load.rs"]
mod cpu_load;
mod plot;
mod pool;

use tower::BoxError;

type Part = fn() -> Result<(), BoxError>;

fn main() -> Result<(), BoxError> {
    let parts: [(&str, Part); 5] = [
        ("pool", pool::run),
        ("cpu", cpu::against_load),
        ("cpu-grid", cpu::grid),
        ("cpu-step", cpu::steps),
        ("cpu-priority", cpu::priorities),
    ];
    let chosen: Vec<_> = std::env::args()
        .skip(1)
        .filter(|arg| !arg.starts_with('-'))
        .collect();
    std::fs::create_dir_all("target/overload")?;
    for (name, run) in parts {
        if chosen.is_empty() || chosen.iter().any(|word| word == name) {
            run()?;
        }
    }
    Ok(())
}
