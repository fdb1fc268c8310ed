//! The step from one file to the next.
//!
//! A reload builds a whole new registry beside the old one, which can fail without changing anything.
//! Only then does it touch the limiters that the two share.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::entry::RunningLimit;
use super::file::change;
use super::file::config::LimitsConfig;
use super::file::fault::Fault;
use super::registry::{LimitId, Registry};
use super::rules::Compiler;
use crate::layer::limiter::AnyLimiter;
use crate::layer::marker::Responses;
use crate::layer::policy::Policy;
use crate::limit::interface::Limit;
use crate::limit::labels::Kind;

/// A reload that can no longer fail.
pub(super) struct Reload {
    old: Registry,
    config: Arc<LimitsConfig>,
    /// The limits that keep their state.
    kept: BTreeMap<LimitId, RunningLimit>,
    policy: Option<Arc<Policy<Responses>>>,
}

impl Reload {
    /// Moves `registry` to `config`. The caller must finish the reload once it has released the lock.
    pub(super) fn begin(registry: &mut Registry, config: Arc<LimitsConfig>) -> Result<Self, Fault> {
        if registry.store.is_open() && registry.config.file.redis != config.file.redis {
            return Err(Fault::new(&["redis"], change::NOT_LIVE));
        }
        let mut limits = registry.running.values();
        let has_local_rate =
            limits.any(|running| matches!(*running.base.limit, AnyLimiter::Rate(_)));
        if (has_local_rate || registry.state.is_open())
            && registry.config.file.state != config.file.state
        {
            return Err(Fault::new(&["state"], change::NOT_LIVE));
        }
        let mut kept = BTreeMap::new();
        let mut retired = registry.retired.clone();
        // The registry and this copy hold two references, and any other is that of a request or of code.
        retired.retain(|limit| Arc::strong_count(limit) > 2 || limit.snapshot().in_flight() > 0);
        for (id, running) in &registry.running {
            match carry_over(registry, &config, id, running)? {
                Some(running) => _ = kept.insert(id.clone(), running),
                None if id.0 == Kind::Bulkhead => retired.push(running.base.limit.clone()),
                None => {}
            }
        }
        let mut next = Registry {
            config: config.clone(),
            running: kept.clone(),
            matcher: None,
            retired,
            ..registry.clone()
        };
        let policy = match registry.live_policy {
            Some(_) => Some(next.build_policy()?),
            None => next.check_values().map(|()| None)?,
        };
        let old = std::mem::replace(registry, next);
        Ok(Self {
            old,
            config,
            kept,
            policy,
        })
    }

    /// This logs and wakes waiters, so it must not run under the registry's lock.
    pub(super) fn finish(self) {
        let file = &self.config.file;
        for (id @ (kind, name), running) in &self.kept {
            if let Some(old) = self.old.config.file.section(*kind, name)
                && let Some(new) = file.section(*kind, name)
            {
                running.tune(file, old, &self.old.running[id].reading, new);
            }
        }
        if let Some(live) = &self.old.live_policy
            && let Some(policy) = self.policy
        {
            live.replace(|| policy.clone());
        }
    }
}

/// The limit under the new file, or `None` if it is gone or starts afresh.
fn carry_over(
    registry: &Registry,
    config: &LimitsConfig,
    (kind, name): &LimitId,
    running: &RunningLimit,
) -> Result<Option<RunningLimit>, Fault> {
    let kind = *kind;
    let path = [kind.label(), name];
    let new = config.file.section(kind, name);
    if let Some(named) = &running.named {
        change::check(&path, new, &named.in_code.lock())?;
    }
    let Some((old, section)) = registry.config.file.section(kind, name).zip(new) else {
        return Ok(None);
    };
    let is_applied =
        running.named.is_some() || (old.matches.is_some() && registry.live_policy.is_some());
    if old.shared != section.shared && is_applied {
        return Err(Fault::at(&path, "shared", change::NOT_LIVE));
    }
    // Code may hold the limiter of a named limit, so that one stays under a new key.
    if old.shared != section.shared || (old.key != section.key && running.named.is_none()) {
        return Ok(None);
    }
    let compiler = Compiler::new(config, &registry.values, kind, name)?;
    running.under(&compiler, old).map(Some)
}
