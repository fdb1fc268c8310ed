//! What must hold between a file and the program that is running with the one before it.

use super::fault::Fault;
use super::schema::Section;
use crate::layer::builder::conflicts::{Conflict, Setting};

pub(crate) const NOT_LIVE: &str = "this cannot be changed while running; it needs a restart";

/// Whether layers that code has built, with these settings of its own, can follow `new`.
pub(crate) fn check(
    path: &[&str],
    new: Option<&Section>,
    in_code: &[Setting],
) -> Result<(), Fault> {
    let Some(new) = new else {
        return Err(Fault::new(
            path,
            "a limit in use cannot be removed without a restart; shadow = true stops it refusing",
        ));
    };
    if new.matches.is_some() {
        return Err(Fault::at(
            path,
            "match",
            "code attaches this limit by name, so it cannot have one",
        ));
    }
    let clash = in_code
        .iter()
        .try_for_each(|&setting| new.settings().check_addition(setting));
    clash.map_err(|conflict| clash_with_code(path, new, conflict))
}

pub(crate) fn clash_with_code(path: &[&str], section: &Section, conflict: Conflict) -> Fault {
    let cause = format!("this clashes with what the code sets: {conflict}");
    match conflict
        .between
        .into_iter()
        .find(|&setting| section.settings().has(setting))
    {
        Some(setting) => Fault::at(path, setting.field(), cause),
        None => Fault::new(path, conflict),
    }
}
