//! Warns when a handler relies on a handle that no layer gives.
//!
//! One request proves nothing, because it may be exempt or on another route. But if no layer in the whole
//! process has that handle, then its name is misspelt or its setting is missing.

use std::collections::BTreeSet;

use parking_lot::RwLock;

use super::builder::conflicts::Setting;
use super::rule::Gate;
use crate::limit::labels::Kind;

/// Stands for any limit of a kind. No limit has this name.
const ANY: &str = "";
/// A handler could take its names from requests.
const MAX_UNKNOWN: usize = 64;

struct Names {
    given: BTreeSet<Box<str>>,
    reported: BTreeSet<Box<str>>,
}

/// It is indexed by `Kind`.
static NAMES: [RwLock<Names>; 2] = [const {
    RwLock::new(Names {
        given: BTreeSet::new(),
        reported: BTreeSet::new(),
    })
}; 2];

pub(super) fn add(gate: &Gate) {
    if gate
        .settings
        .has_any(&[Setting::Handle, Setting::CostByBody])
    {
        let observer = gate.observer();
        let names = [ANY].into_iter().chain(observer.name()).map(Box::from);
        NAMES[observer.kind as usize].write().given.extend(names);
    }
}

/// A handler has asked for the handle of this limit, or of any, and its request has none.
pub(super) fn on_missing(kind: Kind, name: Option<&str>) {
    let names = &NAMES[kind as usize];
    let wanted = name.unwrap_or(ANY);
    let is_news = |names: &Names| {
        !names.given.contains(wanted)
            && !names.reported.contains(wanted)
            && names.reported.len() < MAX_UNKNOWN
    };
    if !is_news(&names.read()) || !names.write().reported.insert(wanted.into()) {
        return;
    }
    tracing::warn!(
        target: "tower_weir",
        limit = name,
        kind = kind.label(),
        "a handler uses a handle that no layer gives, so it has no effect; check the limit's name, and that \
         it has `.with_handle()` or `handle = true`"
    );
}
