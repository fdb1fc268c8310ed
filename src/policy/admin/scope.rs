//! The usage of one key.

use std::fmt;
use std::sync::Arc;

use super::error::{AdminError, no_usage};
use crate::layer::limiter::AnyLimiter;
use crate::limit::decision::Demand;
use crate::limit::interface::RateLimit;
use crate::limit::usage::{Level, Levels, Usage};
use crate::policy::matching::key_text::Client;
use crate::policy::reading::Reading;
use crate::rate::state::key::KeyState;

/// One key of one rate limit, from [`Admin::for_key`](crate::Admin::for_key).
///
/// ```
/// use tower_weir::{AdminError, Limits, Usage};
///
/// async fn usage_page(limits: &Limits, user: &str, plan: &str) -> Result<Vec<Usage>, AdminError> {
///     limits.admin().for_key("monthly", [user])?.with_plan(plan).with_billing_day(17).usage().await
/// }
/// ```
#[derive(Clone)]
#[must_use]
pub struct AdminScope {
    pub(super) limiter: Arc<AnyLimiter>,
    pub(super) reading: Arc<Reading>,
    /// Those whom the operator's text can mean, the likeliest first. There is at least one.
    pub(super) clients: Vec<Client>,
    /// Such a limit can have keys that no text names.
    pub(super) is_keyed_by_code: bool,
    pub(super) plan: Option<String>,
    pub(super) billing_day: Option<u8>,
}

impl AdminScope {
    /// Says which plan the key is on. As in a request, a plan that the file does not list gets the
    /// default quota, and an override wins over both.
    pub fn with_plan(self, name: &str) -> Self {
        Self {
            plan: Some(name.into()),
            ..self
        }
    }

    /// Says on which day the key's calendar months start.
    pub fn with_billing_day(self, day: u8) -> Self {
        Self {
            billing_day: Some(day),
            ..self
        }
    }

    fn demand(&self, client: &Client) -> Demand {
        let named = self
            .plan
            .as_ref()
            .and_then(|name| self.reading.plan_named(name.as_bytes()));
        let plan = self
            .reading
            .plan_of(client, named, self.billing_day.map(u64::from));
        Demand {
            cost: 0,
            key: client.key,
            plan,
            ..Demand::one()
        }
    }

    async fn levels(&self, client: &Client) -> Result<Levels, AdminError> {
        let demand = self.demand(client);
        match &*self.limiter {
            AnyLimiter::Rate(rate) => Ok(rate.core.levels(&demand)),
            #[cfg(feature = "redis")]
            AnyLimiter::RedisRate(rate) => Ok(rate.0.peek(&demand).await?.1),
            _ => Err(no_usage()),
        }
    }

    /// Those of the client that has used the most, unless none has used anything or is locked out.
    pub(super) async fn used_levels(&self) -> Result<Option<Levels>, AdminError> {
        let mut in_use = Vec::new();
        for client in self.clients.iter().rev() {
            let levels = self.levels(client).await?;
            let is_used = |level: &Level| level.used > 0 || level.available < level.part.capacity();
            if levels.iter().any(is_used) {
                in_use.push(levels);
            }
        }
        let most_used = |levels: &Levels| levels.iter().map(|level| level.used).max();
        Ok(in_use.into_iter().max_by_key(most_used))
    }

    /// What the key has used of each quota. It charges nothing, and is empty for an unlimited plan.
    ///
    /// # Errors
    ///
    /// If the limit is shared and Redis does not answer.
    pub async fn usage(&self) -> Result<Vec<Usage>, AdminError> {
        let levels = match self.used_levels().await? {
            Some(levels) => levels,
            None => self.levels(&self.clients[0]).await?,
        };
        Ok(levels.iter().map(Usage::new).collect())
    }

    /// [`RateScope::set_used`](crate::RateScope::set_used). If the limit is shared, every replica follows within a second.
    ///
    /// # Errors
    ///
    /// If the key's quota is unlimited and so counts nothing, or the limit is shared and Redis does not answer.
    pub async fn set_used(&self, used: u64) -> Result<(), AdminError> {
        if self.usage().await?.is_empty() {
            let cause = "this key's quota is unlimited, so it has no count to set; did you leave out its `plan`?";
            return Err(AdminError::bad_query(cause));
        }
        for client in &self.clients {
            let demand = self.demand(client);
            match &*self.limiter {
                AnyLimiter::Rate(rate) => rate.core.set_used(&demand, used),
                #[cfg(feature = "redis")]
                AnyLimiter::RedisRate(rate) => rate.0.set_used(&demand, used).await?,
                _ => return Err(no_usage()),
            }
        }
        Ok(())
    }

    /// Gives the key its whole quota again, and ends any lock-out. If the limit is shared, every replica
    /// follows within a second.
    ///
    /// # Errors
    ///
    /// If the limit is shared and Redis does not answer.
    pub async fn reset(&self) -> Result<(), AdminError> {
        for client in &self.clients {
            let demand = self.demand(client);
            match &*self.limiter {
                AnyLimiter::Rate(rate) => rate.core.with_state_of(&demand, KeyState::reset),
                #[cfg(feature = "redis")]
                AnyLimiter::RedisRate(rate) => rate.0.reset_key(&demand).await?,
                _ => return Err(no_usage()),
            }
        }
        Ok(())
    }
}

impl fmt::Debug for AdminScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdminScope").finish_non_exhaustive()
    }
}
