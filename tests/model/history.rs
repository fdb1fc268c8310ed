//! What a history is made of, and how random ones are drawn.
//!
//! Time moves in hours. Waits and locks end on the half hour, so no event is ever a tie.

use proptest::prelude::*;
use proptest::sample::select;

pub type Hours = i64;

#[derive(Clone, Debug)]
pub struct History {
    /// Whether the limit `tokens` may have a wait. A waiter in Redis keeps the time that it has booked,
    /// whatever is settled or reset meanwhile, so only local limits run such histories.
    pub waits_for_tokens: bool,
    pub pace_is_a_bucket: bool,
    pub file: File,
    pub steps: Vec<Step>,
}

/// A number picks one of the requests that the step can apply to.
#[derive(Clone, Debug)]
pub enum Step {
    Send(Route, User, i64),
    /// The handler answers, with a 401 if this says so. Its body goes on streaming.
    Answer(usize, bool),
    /// The client leaves: while it waits, runs or reads.
    Leave(usize),
    Settle(usize, i64),
    Pass(Hours),
    ChangePlan(User),
    Reset(User),
    Reload(File),
    /// The same file, but with a mistake.
    FailToReload(File),
    Drain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum User {
    Ada,
    Bob,
}

/// Layers that are made in code, and then paths under the policy layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Route {
    Tokens,
    Pace,
    TokensPaceUser,
    PaceUserAll,
    Login,
    Report,
    Export,
    Home,
}

/// What a reload can change. A wait of `Some(n)` lasts for `n` and a half hours.
#[derive(Clone, Debug)]
pub struct File {
    pub default: Quota,
    pub pro: Quota,
    /// The override for [`User::Ada`].
    pub ada: Option<Quota>,
    pub tokens_wait: Option<Hours>,
    pub pace: Size,
    pub user: Size,
    pub all: Size,
    pub reports: Option<Size>,
    pub emergency: Option<Size>,
    /// Once a file has taken the lock away, no later one brings it back.
    pub locks: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Size(pub i64, pub Option<Hours>);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Quota {
    pub bucket: Option<Rate>,
    pub windows: Vec<(i64, Span)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    pub per_hour: i64,
    pub burst: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Span {
    Sliding(Hours),
    CalendarHour,
    /// It starts this many hours after midnight UTC, as a billing period starts on a day of its own.
    CalendarDay(Hours),
}

fn quota() -> impl Strategy<Value = Quota> {
    use Span::*;
    let rate = (1..=2i64, 1..=6i64).prop_map(|(per_hour, burst)| Rate { per_hour, burst });
    let spans = select(vec![
        vec![],
        vec![Sliding(2)],
        vec![Sliding(5)],
        vec![CalendarHour],
        vec![CalendarDay(0)],
        vec![CalendarDay(3)],
        vec![Sliding(2), CalendarDay(0)],
    ]);
    (spans, any::<bool>(), rate, 1..=7i64).prop_map(|(spans, has_bucket, rate, count)| Quota {
        bucket: (has_bucket || spans.is_empty()).then_some(rate),
        windows: (count..).step_by(2).zip(spans).collect(),
    })
}

fn wait() -> impl Strategy<Value = Option<Hours>> {
    select(vec![None, Some(0), Some(2), Some(5)])
}

fn size() -> impl Strategy<Value = Size> {
    (1..=3i64, wait()).prop_map(|(size, wait)| Size(size, wait))
}

prop_compose! {
    fn file()(
        (default, pro, ada) in (quota(), quota(), prop::option::weighted(0.3, quota())),
        tokens_wait in wait(),
        (pace, user, all) in (size(), size(), size()),
        (reports, emergency) in (prop::option::of(size()), prop::option::of(size())),
        locks in prop::bool::weighted(0.8),
    ) -> File {
        File { default, pro, ada, tokens_wait, pace, user, all, reports, emergency, locks }
    }
}

/// Each history keeps to some of the routes, so that its requests meet.
fn step(routes: Vec<Route>) -> impl Strategy<Value = Step> {
    let user = || select(vec![User::Ada, User::Ada, User::Bob]);
    let cost = select(vec![1, 1, 1, 2, 3]);
    prop_oneof![
        80 => (select(routes), user(), cost).prop_map(|(route, user, cost)| Step::Send(route, user, cost)),
        20 => (0..8usize, any::<bool>()).prop_map(|(pick, fails)| Step::Answer(pick, fails)),
        36 => (0..8usize).prop_map(Step::Leave),
        24 => (0..8usize, 0..=5i64).prop_map(|(pick, cost)| Step::Settle(pick, cost)),
        24 => (1..=2i64).prop_map(Step::Pass),
        10 => user().prop_map(Step::ChangePlan),
        6 => user().prop_map(Step::Reset),
        10 => file().prop_map(Step::Reload),
        2 => file().prop_map(Step::FailToReload),
        2 => Just(Step::Drain),
    ]
}

pub fn history(waits_for_tokens: impl Strategy<Value = bool>) -> impl Strategy<Value = History> {
    use Route::*;
    let steps = |routes| prop::collection::vec(step(routes), 0..60);
    let steps = prop_oneof![
        steps(vec![Tokens]),
        steps(vec![Tokens, Pace, TokensPaceUser, TokensPaceUser]),
        steps(vec![Pace, PaceUserAll, PaceUserAll, Home]),
        steps(vec![Login, Login, Report, Report, Home]),
        steps(vec![Report, Export]),
        steps(vec![
            Tokens,
            Pace,
            TokensPaceUser,
            PaceUserAll,
            Login,
            Report,
            Home
        ]),
    ];
    (waits_for_tokens, any::<bool>(), file(), steps).prop_map(
        |(waits_for_tokens, pace_is_a_bucket, file, steps)| History {
            waits_for_tokens,
            pace_is_a_bucket,
            file,
            steps,
        },
    )
}

impl History {
    /// `file`, as this history can use it.
    pub fn adapted(&self, file: &File, has_had_locks: bool) -> File {
        let mut file = file.clone();
        file.locks &= has_had_locks;
        file.tokens_wait = file.tokens_wait.filter(|_| self.waits_for_tokens);
        let quotas = [&mut file.default, &mut file.pro]
            .into_iter()
            .chain(&mut file.ada);
        quotas
            .filter(|_| self.waits_for_tokens)
            .for_each(|quota| self.adapt_to_waiters(quota));
        // A bucket in Redis moves to a new quota only with its next request.
        if self.pace_is_a_bucket {
            file.pace.0 = self.file.pace.0;
        }
        file
    }

    /// A waiter must start on the model's hour. So a bucket earns one token an hour. A calendar's periods
    /// end a millisecond sooner, so a history has either one calendar, or buckets and sliding windows.
    fn adapt_to_waiters(&self, quota: &mut Quota) {
        let is_calendar = |&(_, span): &(i64, Span)| !matches!(span, Span::Sliding(_));
        let size = quota.windows.first().map_or(2, |&(count, _)| count);
        if let Some((_, span)) = self.file.default.windows.iter().copied().find(is_calendar) {
            quota.bucket = None;
            quota.windows = vec![(size, span)];
            return;
        }
        quota.windows.retain(|window| !is_calendar(window));
        let burst = quota
            .bucket
            .map(|rate| rate.burst)
            .or(quota.windows.is_empty().then_some(size));
        quota.bucket = burst.map(|burst| Rate { per_hour: 1, burst });
    }

    pub fn pace(&self, file: &File) -> Quota {
        match self.pace_is_a_bucket {
            true => Quota {
                bucket: Some(Rate {
                    per_hour: 1,
                    burst: file.pace.0,
                }),
                windows: vec![],
            },
            false => Quota::sliding(file.pace.0, 2),
        }
    }
}

impl Quota {
    pub fn sliding(count: i64, hours: Hours) -> Self {
        Self {
            bucket: None,
            windows: vec![(count, Span::Sliding(hours))],
        }
    }
}
