//! Moves a local limiter's keys to the quotas that a new file gives them.
//!
//! A key takes its plan from its requests, so it would otherwise earn at its old rate until the next.

use std::collections::HashMap;

use super::reading::Reading;
use crate::key::Key;
use crate::limit::decision::Plan;
use crate::quota::value::Quota;
use crate::rate::limiter::RateLimiter;

/// An unlimited plan never reaches the limiter, so its keys stay as they are.
pub(super) fn counted(plan: &Plan) -> Option<Quota> {
    match plan {
        Plan::Quota(quota) if !quota.is_unlimited() => Some(*quota),
        _ => None,
    }
}

/// `quota` is the new default.
pub(super) fn apply(rate: &RateLimiter, quota: Quota, old: &Reading, new: &Reading) {
    let old_keys = &old.overrides.by_key;
    let new_keys = &new.overrides.by_key;
    // These move first, so that the new default does not cap their balances on the way.
    for (&key, plan) in new_keys {
        if old_keys.get(&key) != Some(plan)
            && let Some(plan) = counted(plan)
        {
            rate.core.move_key(key, Some(&plan));
        }
    }
    rate.set_quota(quota);

    // Where requests name plans, only the key's next request can say which one it has without its override.
    if new.plans.is_empty() {
        for &key in old_keys.keys().filter(|key| !new_keys.contains_key(key)) {
            rate.core.move_key(key, None);
        }
    }
    let moves = successors(old, new);
    if !moves.is_empty() {
        let overridden: Vec<Key> = old_keys.keys().chain(new_keys.keys()).copied().collect();
        rate.core.move_plans(&moves, &overridden);
    }
}

/// Each old plan's quota that has changed, with its new one or `None` for the default. A key does not
/// know its plan's name, so this leaves out a quota whose plans now differ from each other.
fn successors(old: &Reading, new: &Reading) -> HashMap<Quota, Option<Quota>> {
    let mut heirs = HashMap::new();
    for (name, plan) in &old.plans {
        let Some(quota) = counted(plan) else { continue };
        let heir = new.plans.get(name);
        let agreed = heirs.entry(quota).or_insert(Some(heir));
        agreed.take_if(|agreed| *agreed != heir);
    }
    let moves = heirs.into_iter().filter_map(|(quota, agreed)| {
        let heir = match agreed? {
            Some(plan) => Some(counted(plan)?),
            None => None,
        };
        (heir != Some(quota)).then_some((quota, heir))
    });
    moves.collect()
}
