//! Holds a history to the table under "The bounds" in `docs/redis-reference.md`.

use std::time::Duration;

use super::history::{History, Outcome, Purchase, Request, Span, Work};
use super::workload::{
    BURST, Books, CREDITS, LEASE, PACK, PACK_BATCH, RATE, REPLICAS, SLOTS, TRIAL,
};
use crate::support::*;

/// How long after its time a booking can still pass to another waiter.
const BOOKING_LASTS: Duration = Duration::from_millis(50);
/// What a replica assumes to be left of a trial that it has never heard of.
const ASSUMED_TRIAL: u64 = 5;

type Verdict = Result<(), String>;

macro_rules! ensure {
    ($holds:expr, $($cause:tt)*) => {
        match $holds {
            true => {}
            false => return Err(format!($($cause)*)),
        }
    };
}

/// Returns the first breach of each bound.
pub fn check(history: &History, books: &Books, prefetches: bool) -> Vec<String> {
    let verdicts = [
        ("enough happened", enough_happened(history)),
        ("only an outage is one", only_an_outage_is_one(history)),
        (
            "credits count once",
            count_once(history, &history.credits, &books.credits, CREDITS),
        ),
        (
            "trials count once",
            count_once(history, &history.trials, &books.trials, TRIAL),
        ),
        (
            "packs stay within the total",
            packs_stay_within_the_total(history, books),
        ),
        ("no second allowance", no_second_allowance(history)),
        (
            "Redis keeps the rate",
            redis_keeps_the_rate(history, prefetches),
        ),
        (
            "a replica keeps its share of the rate",
            replicas_keep_their_rate(history),
        ),
        ("slots", slots_stay_within_the_limit(history, books)),
    ];
    let breach = |(bound, verdict): (_, Verdict)| Some(format!("{bound}: {}", verdict.err()?));
    verdicts.into_iter().filter_map(breach).collect()
}

impl History {
    /// Whether Redis may have lost, by the time `by`, what it wrote for a request.
    fn may_have_lost(&self, request: &Request, by: Duration) -> bool {
        self.losses
            .iter()
            .any(|loss| loss.overlaps(request.span) && loss.to <= by)
    }

    fn is_in_outage(&self, span: Span) -> bool {
        self.outages.iter().any(|outage| outage.overlaps(span))
    }
}

fn earned(span: Span) -> u64 {
    ((span.to - span.from + BOOKING_LASTS).as_secs_f64() * RATE as f64).ceil() as u64
}

/// A fleet that granted nothing would keep every other bound.
pub fn enough_happened(history: &History) -> Verdict {
    let requests = |all: &[Purchase]| all.iter().map(|purchase| purchase.request).collect();
    let work = history.work.iter().map(|work| work.request).collect();
    let limits: [(_, Vec<_>); 5] = [
        ("credits", requests(&history.credits)),
        ("trials", requests(&history.trials)),
        ("packs", requests(&history.packs)),
        ("fast", history.fast.clone()),
        ("db", work),
    ];
    for (name, requests) in limits {
        let (alone, by_redis): (Vec<_>, Vec<_>) = requests
            .into_iter()
            .filter(Request::is_granted)
            .partition(|one| one.is_alone);
        let (alone, by_redis) = (alone.len(), by_redis.len());
        ensure!(
            alone > 0 && by_redis >= 50,
            "{name}: {by_redis} from Redis and {alone} without"
        );
    }
    let mut trials = history.trials.iter().map(|trial| trial.request);
    ensure!(
        trials.any(|one| !one.is_granted() && !one.is_alone),
        "no trial ran out"
    );
    Ok(())
}

fn only_an_outage_is_one(history: &History) -> Verdict {
    match history
        .requests()
        .find(|one| one.is_alone && !history.is_in_outage(one.span))
    {
        Some(request) => Err(format!(
            "{request:?}, with the statuses {:?}",
            history.statuses
        )),
        None => Ok(()),
    }
}

/// Redis has charged each customer exactly what they used, apart from what it lost itself.
fn count_once(history: &History, purchases: &[Purchase], charges: &[u64], quota: u64) -> Verdict {
    for (customer, &charged) in (0..).zip(charges) {
        let (mut kept, mut lost_refunds, mut most) = (0, 0, 0);
        for one in purchases.iter().filter(|one| one.customer == customer) {
            if history.may_have_lost(&one.request, Duration::MAX) {
                // A charge can be lost and its refund not, or the other way round.
                let is_near = |loss: &Span| one.request.span.to + secs(1) >= loss.to;
                let is_split = history
                    .losses
                    .iter()
                    .any(|loss| is_near(loss) && loss.overlaps(one.request.span));
                lost_refunds += if is_split { one.estimate } else { 0 };
                most += if is_split {
                    one.estimate.max(one.actual)
                } else {
                    one.actual
                };
            } else {
                kept += one.actual;
                most += one.actual;
            }
        }
        let least = kept.saturating_sub(lost_refunds).min(quota);
        ensure!(
            (least..=most).contains(&charged),
            "customer {customer} was charged {charged} for {least} to {most}"
        );
    }
    Ok(())
}

/// Prefetching adds nothing to what a customer gets in all, and nothing to what they are charged.
fn packs_stay_within_the_total(history: &History, books: &Books) -> Verdict {
    for (customer, &charged) in (0..).zip(&books.packs) {
        let packs = history
            .packs
            .iter()
            .filter(|pack| pack.customer == customer);
        let requests: Vec<_> = packs.map(|pack| pack.request).collect();
        let Some(from) = requests.iter().map(|one| one.span.from).min() else {
            continue;
        };
        let earned_by = |time: Duration| (time - from).as_secs();
        let losses_by = |time: Duration| {
            history
                .losses
                .iter()
                .filter(|loss| (from..=time).contains(&loss.to))
                .count() as u64
        };
        let grants = || requests.iter().filter(|one| one.is_granted());
        for (count, grant) in (1..).zip(grants().filter(|one| !one.is_alone)) {
            let lost = losses_by(grant.span.to) * (PACK + REPLICAS * PACK_BATCH);
            let most = PACK + earned_by(grant.span.to) + lost;
            ensure!(
                count <= most,
                "customer {customer} got {count} of {most}: {grant:?}"
            );
        }
        if losses_by(books.read_by) == 0 {
            let used = grants().count() as u64;
            let least = used.saturating_sub(earned_by(books.read_by) + 1).min(PACK);
            ensure!(
                (least..=used).contains(&charged),
                "customer {customer} was charged {charged} for {least} to {used}"
            );
        }
    }
    Ok(())
}

/// Redis grants no more than the quota, and a replica no more than its share of what it last heard.
fn no_second_allowance(history: &History) -> Verdict {
    for customer in 0..history.customers() {
        let trials = history
            .trials
            .iter()
            .filter(|trial| trial.customer == customer);
        let requests: Vec<_> = trials.map(|trial| trial.request).collect();
        let mut shares = [ASSUMED_TRIAL.div_ceil(REPLICAS); REPLICAS as usize];
        for (index, request) in requests.iter().enumerate() {
            let share = &mut shares[request.replica as usize];
            let grants = || {
                let is_kept = |one: &&Request| !history.may_have_lost(one, request.span.to);
                requests[..=index]
                    .iter()
                    .filter(|one| one.is_granted())
                    .filter(is_kept)
            };
            match (request.is_alone, request.is_granted()) {
                (true, true) => {
                    ensure!(
                        *share > 0,
                        "customer {customer} got more than a share: {request:?}"
                    );
                    *share -= 1;
                }
                (true, false) => {}
                (false, true) => {
                    // A replica pays for an outage before it asks for more.
                    let is_own = |one: &Request| one.replica == request.replica;
                    let is_earlier =
                        |one: &Request| !one.is_alone && one.span.to < request.span.from;
                    let counted = grants()
                        .filter(|one| is_own(one) || is_earlier(one))
                        .count() as u64;
                    let by_redis = grants().filter(|one| !one.is_alone).count() as u64;
                    ensure!(
                        counted.max(by_redis) <= TRIAL,
                        "Redis gave customer {customer} more than the quota: {request:?}"
                    );
                    *share = (TRIAL - counted).div_ceil(REPLICAS);
                }
                (false, false) => *share = 0,
            }
        }
    }
    Ok(())
}

/// Calls `check` with each run of the grants, in the order of asking: its span and its length.
fn for_each_run(mut grants: Vec<Span>, check: impl Fn(Span, u64) -> Verdict) -> Verdict {
    grants.sort_by_key(|grant| grant.from);
    for (first, mut span) in grants.iter().copied().enumerate() {
        for (count, grant) in (1..).zip(&grants[first..]) {
            span.to = span.to.max(grant.to);
            check(span, count)?;
        }
    }
    Ok(())
}

/// An outage adds nothing to what Redis grants. Only a loss of data does.
fn redis_keeps_the_rate(history: &History, prefetches: bool) -> Verdict {
    // A waiter that takes over such a booking looks as if Redis had served it.
    let left_behind = history
        .fast
        .iter()
        .filter(|one| one.is_alone && one.outcome == Outcome::Abandoned);
    let left_behind: Vec<_> = left_behind.map(|one| one.span.to).collect();
    let check = |span: Span, count, in_stock| {
        let most = BURST + earned(span) + in_stock;
        if count > most {
            let is_in_span = |at: Duration| at <= span.to && span.from <= at + 2 * BOOKING_LASTS;
            let losses = history
                .losses
                .iter()
                .filter(|loss| is_in_span(loss.to))
                .count() as u64;
            let adopted = left_behind.iter().filter(|&&at| is_in_span(at)).count() as u64;
            // With the balance, Redis forgets the bookings of up to three waiters for each replica.
            let most = most + losses * (BURST + 3 * REPLICAS) + adopted;
            ensure!(
                count <= most,
                "{count} grants for at most {most} in {span:?}"
            );
        }
        Ok(())
    };
    let grants = history
        .fast
        .iter()
        .filter(|one| one.is_granted() && !one.is_alone);
    let grants: Vec<_> = grants.map(|one| one.span).collect();
    // No replica has a stock at the start, so prefetching adds nothing to the total.
    for (count, grant) in (1..).zip(&grants) {
        check(
            Span {
                from: Duration::ZERO,
                to: grant.to,
            },
            count,
            0,
        )?;
    }
    let in_stock = if prefetches {
        REPLICAS * (BURST / 4)
    } else {
        0
    };
    for_each_run(grants, |span, count| check(span, count, in_stock))
}

fn replicas_keep_their_rate(history: &History) -> Verdict {
    for replica in 0..REPLICAS {
        let grants = history
            .fast
            .iter()
            .filter(|one| one.replica == replica && one.is_granted());
        for outage in grants.collect::<Vec<_>>().split(|one| !one.is_alone) {
            for_each_run(
                outage.iter().map(|one| one.span).collect(),
                |span, count| {
                    let most = BURST.div_ceil(REPLICAS) + earned(span).div_ceil(REPLICAS);
                    ensure!(
                        count <= most,
                        "{count} grants for at most {most} in {span:?}"
                    );
                    Ok(())
                },
            )?;
        }
    }
    Ok(())
}

fn slots_stay_within_the_limit(history: &History, books: &Books) -> Verdict {
    for Work {
        request,
        could_wait,
        ..
    } in &history.work
    {
        let now = request.span.to;
        let running: Vec<_> = history
            .work
            .iter()
            .filter(|one| (one.request.span.to..one.ended).contains(&now))
            .collect();
        let cost = |counts: &dyn Fn(&Request) -> bool| -> u64 {
            running
                .iter()
                .filter(|one| counts(&one.request))
                .map(|one| one.cost)
                .sum()
        };
        if request.is_alone {
            // A waiter that has met an outage may still get its slots from Redis.
            let own = cost(&|one| one.replica == request.replica);
            ensure!(
                *could_wait || own <= SLOTS.div_ceil(REPLICAS),
                "{own} on one replica: {request:?}"
            );
            continue;
        }
        // Redis learns of a lease again when it is renewed, or when its replica is back.
        let is_unknown = |one: &Request| {
            let was_lost = |loss: &Span| {
                one.span.from <= loss.to
                    && loss.to <= now
                    && request.span.from < loss.to + LEASE / 2
            };
            let could_not_be_sent = |outage: &Span| {
                let may_have_run_out = now > one.span.from + LEASE && now > outage.from + LEASE / 2;
                outage.overlaps(request.span)
                    && (one.is_alone || may_have_run_out || history.may_have_lost(one, now))
            };
            history.losses.iter().any(was_lost) || history.outages.iter().any(could_not_be_sent)
        };
        let known = cost(&|one| !is_unknown(one));
        ensure!(
            known <= SLOTS,
            "{known} ran at once: {running:?}, with outages in {:?}",
            history.outages
        );
    }
    ensure!(books.slots == 0, "{} leaked", books.slots);
    Ok(())
}
