//! Shadow mode: a limit decides and counts as usual, but its request does not wait for the answer.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::charges::Charges;
use super::class::Outcome;
use super::decision::{Demand, Pending};
use super::interface::{Adjustment, Limit};

/// Passes on what follows from a request whose charge is still being decided.
pub(crate) type Adjustments = mpsc::UnboundedSender<Deferred>;

pub(crate) enum Deferred {
    Settle(u64),
    Adjust(Adjustment),
}

/// Lets `pending` end in a task of its own, which holds the grant until the sender is dropped.
pub(crate) fn decide_in_background(
    limit: Arc<dyn Limit>,
    demand: Demand,
    pending: Pending,
) -> Adjustments {
    let (sender, mut adjustments) = mpsc::unbounded_channel();
    let deciding = async move {
        let observer = &limit.common().observer;
        let mut grant = match pending.await {
            Ok(grant) => grant,
            Err(rejection) => return observer.would_refuse(rejection.reason),
        };
        grant.start(observer, demand.cost, Outcome::Failure);
        let mut charged = grant
            .tokens
            .map(|receipt| (receipt.at, Charges::new(receipt.at, demand.cost)));
        while let Some(deferred) = adjustments.recv().await {
            let Some(((at, charges), rate)) = charged.as_mut().zip(limit.as_rate()) else {
                continue;
            };
            match deferred {
                Deferred::Settle(actual) => charges.settle(rate, &demand, actual),
                Deferred::Adjust(adjustment) => rate.adjust(&demand, Some(*at), adjustment),
            }
        }
    };
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(deciding);
    }
    sender
}
