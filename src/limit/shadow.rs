//! Shadow mode: a limit decides and counts as usual, but its request does not wait for the answer.

use std::sync::Arc;

use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::class::Outcome;
use super::decision::{Demand, Pending};
use super::interface::{Adjustment, Limit};

/// Passes on each adjustment of a charge that is still being decided, with the cost at that point.
pub(crate) type Adjustments = mpsc::UnboundedSender<(u64, Adjustment)>;

/// Lets `pending` end in a task of its own, which holds the grant until the sender is dropped.
pub(crate) fn decide_in_background(
    limit: Arc<dyn Limit>,
    demand: Demand,
    pending: Pending,
) -> Adjustments {
    let (sender, mut adjustments) = mpsc::unbounded_channel();
    let deciding = async move {
        let observer = &limit.common().observer;
        let grant = match pending.await {
            Ok(grant) => grant,
            Err(rejection) => return observer.would_refuse(rejection.reason),
        };
        grant.start(observer, Outcome::Failure);
        while let Some((cost, adjustment)) = adjustments.recv().await {
            if let Some(receipt) = grant.tokens
                && let Some(rate) = limit.as_rate()
            {
                rate.adjust(&Demand { cost, ..demand }, Some(receipt.at), adjustment);
            }
        }
    };
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(deciding);
    }
    sender
}
