//! Keeps the layers that code has asked for by name in step with the file.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::http::address::ClientAddress;
use crate::layer::builder::blueprint::Origin;
use crate::layer::builder::conflicts::{Conflict, Setting};
use crate::layer::marker::Responses;
use crate::layer::policy::Follower;
use crate::layer::rule::Rule;

/// One section, as those layers see it.
pub(crate) struct NamedRule {
    rule: Mutex<Rule<Responses>>,
    /// What code has added to any of them.
    pub(crate) in_code: Mutex<Vec<Setting>>,
    /// The settings of its key by address, if code has given it one.
    pub(crate) address: Mutex<Option<Arc<ClientAddress>>>,
    followers: Mutex<Vec<Weak<Follower>>>,
}

impl NamedRule {
    pub(super) fn new(rule: Rule<Responses>) -> Arc<Self> {
        Arc::new(Self {
            rule: rule.into(),
            in_code: Mutex::default(),
            address: Mutex::default(),
            followers: Mutex::default(),
        })
    }

    pub(super) fn update(&self, rule: Rule<Responses>) {
        let _replaced = std::mem::replace(&mut *self.rule.lock(), rule);
        let followers = self.followers.lock().clone();
        for follower in followers.iter().filter_map(Weak::upgrade) {
            follower();
        }
    }
}

/// One request of code for a named limit, and the builder calls that follow it.
pub(super) struct Attachment {
    pub(super) named: Arc<NamedRule>,
    /// While this is `Some`, a conflict is kept here and does not panic.
    pub(super) conflicts: Mutex<Option<Vec<Conflict>>>,
}

impl Origin for Attachment {
    fn rule(&self) -> Rule<Responses> {
        self.named.rule.lock().clone()
    }

    fn accept(&self, setting: Setting) -> Result<(), Conflict> {
        self.named
            .rule
            .lock()
            .gate
            .settings
            .check_addition(setting)?;
        let mut in_code = self.named.in_code.lock();
        if !in_code.contains(&setting) {
            in_code.push(setting);
        }
        Ok(())
    }

    fn note_address(&self, settings: &ClientAddress) {
        *self.named.address.lock() = Some(Arc::new(settings.clone()));
    }

    fn defers(&self, conflict: Conflict) -> bool {
        self.conflicts
            .lock()
            .as_mut()
            .map(|conflicts| conflicts.push(conflict))
            .is_some()
    }

    fn after_each_reload(&self, follower: Weak<Follower>) {
        let mut followers = self.named.followers.lock();
        if followers.len() == followers.capacity() {
            followers.retain(|follower| follower.strong_count() > 0);
        }
        followers.push(follower);
    }
}
