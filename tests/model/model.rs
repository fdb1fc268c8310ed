//! The model of the documented behaviour.
//!
//! It is told what the layers did, and says whether they were allowed to. It has no queues. It only knows
//! what has started, so anything that a waiter holds shows up as room that somebody was denied.

use std::collections::BTreeMap;

use tower_weir::Reason;

use crate::account::{Account, Charge};
use crate::history::{File, History, Hours, Quota, Route, Size, User};

pub const LOGIN_COST: i64 = 2;
pub const LOCK: Hours = 3;
/// The wait that code gives the bulkhead `all` on [`Route::PaceUserAll`].
pub const WAIT_IN_CODE: Hours = 1;

pub fn login_quota() -> Quota {
    Quota::sliding(5, 3)
}

/// A limit's name, how often a reload has added it, and a key.
pub type Pool = (&'static str, usize, Option<User>);

/// What a request needs of one limit.
#[derive(Clone, PartialEq)]
struct Need {
    pool: Pool,
    cost: i64,
    /// `None` for a rate limit.
    slots: Option<i64>,
    wait: Option<Hours>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Waiting,
    Running,
    Streaming,
    Gone,
}

pub struct Request {
    pub state: State,
    pub route: Route,
    pub user: User,
    cost: i64,
    arrival: Hours,
    has_just_started: bool,
    pub slots: Vec<Pool>,
    /// What `tokens` or `login` has charged it, oldest first.
    pub charges: Vec<Charge>,
    /// With its plan, if it had one.
    pub first_charge: Option<(Charge, Option<Quota>)>,
}

pub struct Model<'a> {
    history: &'a History,
    pub is_shared: bool,
    pub file: File,
    pub now: Hours,
    pub reloaded_at: Hours,
    pub first_since_reload: usize,
    pub is_draining: bool,
    pub is_pro: BTreeMap<User, bool>,
    pub requests: Vec<Request>,
    pub accounts: BTreeMap<Pool, Account>,
    /// How often a reload has added `reports` and `emergency`. Each time, they start afresh.
    pub added: [usize; 2],
    /// When each user's logins that have failed were charged, and the last hour of the user's lock-out.
    pub failures: BTreeMap<User, Vec<Hours>>,
    pub locked_through: BTreeMap<User, Hours>,
}

impl<'a> Model<'a> {
    pub fn new(history: &'a History, is_shared: bool) -> Self {
        let mut model = Self {
            history,
            is_shared,
            file: history.adapted(&history.file, true),
            now: 0,
            reloaded_at: 0,
            first_since_reload: 0,
            is_draining: false,
            is_pro: [(User::Ada, false), (User::Bob, false)].into(),
            requests: vec![],
            accounts: BTreeMap::new(),
            added: [0; 2],
            failures: BTreeMap::new(),
            locked_through: BTreeMap::new(),
        };
        model.follow_quotas(|_| false);
        model
    }

    /// An override wins over a plan, and a plan over the default.
    pub fn plan_of(&self, user: User) -> Option<&Quota> {
        let overridden = self.file.ada.as_ref().filter(|_| user == User::Ada);
        overridden.or(self.is_pro[&user].then_some(&self.file.pro))
    }

    pub fn follow_quotas(&mut self, is_remembered: impl Fn(Option<User>) -> bool) {
        let mut quotas = vec![(("pace", 0, None), self.history.pace(&self.file))];
        quotas.extend(
            self.file
                .reports
                .map(|size| (("reports", self.added[0], None), Quota::sliding(size.0, 2))),
        );
        for user in [User::Ada, User::Bob] {
            let quota = self.plan_of(user).unwrap_or(&self.file.default);
            quotas.push((("tokens", 0, Some(user)), quota.clone()));
            quotas.push((("login", 0, Some(user)), login_quota()));
        }
        for (pool, quota) in quotas {
            let account = self
                .accounts
                .entry(pool)
                .or_insert_with(|| Account::new(&quota, self.now));
            account.change_quota(&quota, is_remembered(pool.2));
        }
    }

    /// A request is always judged by the present file, however long it has waited.
    fn needs(&self, request: &Request) -> Vec<Need> {
        let (file, user) = (&self.file, Some(request.user));
        let rate = |pool, cost, wait| {
            Some(Need {
                pool,
                cost,
                slots: None,
                wait,
            })
        };
        let slots = |pool, Size(limit, wait)| {
            Some(Need {
                pool,
                cost: 1,
                slots: Some(limit),
                wait,
            })
        };
        let tokens = rate(("tokens", 0, user), request.cost, file.tokens_wait);
        let pace = rate(("pace", 0, None), 1, file.pace.1);
        let own = slots(("user", 0, user), file.user).map(|need| Need {
            cost: request.cost,
            ..need
        });
        let emergency = file
            .emergency
            .and_then(|size| slots(("emergency", self.added[1], None), size));
        let all = slots(("all", 0, None), file.all);
        let needs = match request.route {
            Route::Tokens => vec![tokens],
            Route::Pace => vec![pace],
            Route::TokensPaceUser => vec![tokens, pace, own],
            Route::PaceUserAll => vec![
                pace,
                own,
                slots(("all", 0, None), Size(file.all.0, Some(WAIT_IN_CODE))),
            ],
            Route::Login => vec![rate(("login", 0, user), LOGIN_COST, None), all],
            Route::Report => vec![
                file.reports
                    .and_then(|size| rate(("reports", self.added[0], None), 1, size.1)),
                emergency,
                all,
            ],
            Route::Export => vec![emergency],
            Route::Home => vec![all],
        };
        needs.into_iter().flatten().collect()
    }

    pub fn in_flight(&self, is_counted: impl Fn(Pool) -> bool) -> i64 {
        let slots = self.requests.iter().flat_map(|request| &request.slots);
        slots.filter(|&&pool| is_counted(pool)).count() as i64
    }

    pub fn is_locked(&self, (name, _, user): Pool) -> bool {
        let through = user.and_then(|user| self.locked_through.get(&user));
        name == "login" && self.file.locks && through.is_some_and(|&through| self.now <= through)
    }

    fn has_room(&self, need: &Need) -> bool {
        match need.slots {
            Some(limit) => self.in_flight(|pool| pool == need.pool) + need.cost <= limit,
            None => self.accounts[&need.pool].has(need.cost) && !self.is_locked(need.pool),
        }
    }

    fn can_ever_fit(&self, need: &Need) -> bool {
        match need.slots {
            Some(limit) => need.cost <= limit,
            None => Account::new(&self.accounts[&need.pool].quota, 0).has(need.cost),
        }
    }

    pub fn waiters(&self) -> impl Iterator<Item = (usize, &Request)> {
        let requests = self.requests.iter().enumerate();
        requests.filter(|(_, request)| request.state == State::Waiting)
    }

    /// What the waiters other than `id` need of a pool.
    fn rivals(&self, id: Option<usize>, pool: Pool) -> Vec<Need> {
        let others = self.waiters().filter(|&(other, _)| Some(other) != id);
        others
            .flat_map(|(_, other)| self.needs(other))
            .filter(|need| need.pool == pool)
            .collect()
    }

    /// Whether somebody may be in the pool's queue, which then reports less than it has.
    pub fn may_have_a_queue(&self, pool: Pool) -> bool {
        self.rivals(None, pool)
            .iter()
            .any(|need| !self.has_room(need))
    }

    pub fn arrive(&mut self, route: Route, user: User, cost: i64) {
        self.requests.push(Request {
            state: State::Waiting,
            route,
            user,
            cost,
            arrival: self.now,
            has_just_started: false,
            slots: vec![],
            charges: vec![],
            first_charge: None,
        });
    }

    /// A call may start only if all its limits have room at this moment.
    pub fn start(&mut self, id: usize) {
        let needs = self.needs(&self.requests[id]);
        assert!(
            !self.is_draining || needs.is_empty(),
            "request {id} started during a drain"
        );

        let plan = self.plan_of(self.requests[id].user).cloned();
        for need in &needs {
            assert!(
                self.has_room(need),
                "request {id} started without room in {:?}",
                need.pool
            );
            let request = &mut self.requests[id];
            if need.slots.is_some() {
                request.slots.extend((0..need.cost).map(|_| need.pool));
                continue;
            }
            let account = self.accounts.get_mut(&need.pool).unwrap();
            let charge = account.take(need.cost);
            if let "tokens" | "login" = need.pool.0 {
                request.charges.push(charge);
                request.first_charge = Some((charge, plan.clone()));
            }
        }
        self.requests[id].state = State::Running;
        self.requests[id].has_just_started = true;
    }

    /// `recent` are the requests that have waited at any time during this step.
    pub fn refuse(&mut self, id: usize, name: &str, reason: Reason, recent: &[usize]) {
        let needs = self.needs(&self.requests[id]);
        let need = needs
            .iter()
            .find(|need| need.pool.0 == name)
            .expect("a limit that does not apply has refused");
        let wants_it = |&other: &usize| {
            other != id
                && self
                    .needs(&self.requests[other])
                    .iter()
                    .any(|n| n.pool == need.pool)
        };
        let has_rivals = recent.iter().any(wants_it);
        let has_just_moved = id < self.first_since_reload && self.reloaded_at == self.now;
        let waited = self.now - self.requests[id].arrival;
        let is_right = match reason {
            Reason::Draining => self.is_draining,
            Reason::TooCostly => !self.can_ever_fit(need),
            Reason::LockedOut => self.is_locked(need.pool),
            Reason::QueueFull => has_rivals,
            // A rival may be ahead in the queue, if this layer, another or the last file has a wait.
            _ if has_rivals && (need.wait.is_some() || name == "all" || has_just_moved) => true,
            // A request holds one shared limit's tokens for the round trip in which another turns it away.
            _ if has_rivals && self.is_shared => true,
            _ => self.lacks_room_for(need, need.wait.map_or(0, |wait| wait + 1 - waited)),
        };
        assert!(is_right, "request {id} was refused by {name} as {reason:?}");
        self.requests[id].state = State::Gone;
    }

    /// Whether it is certain that there is no room now, nor in less than `hours`.
    fn lacks_room_for(&self, need: &Need, hours: Hours) -> bool {
        let Some(mut account) = self.accounts.get(&need.pool).cloned() else {
            return !self.has_room(need) && hours <= 0;
        };
        (1..hours).for_each(|_| account.pass_an_hour());
        !account.has(need.cost)
    }

    /// Whether a waiter may have met rivals in so many queues that it now keeps some grants. The model does
    /// not know which, so it cannot go on.
    pub fn may_keep_grants(&self, polls: &[u64]) -> bool {
        self.waiters().any(|(id, request)| {
            let needs = self.needs(request);
            let is_rival = |(other, rival): (usize, &Request)| {
                let theirs = self.needs(rival);
                let pools = |needs: &[Need]| needs.iter().map(|need| need.pool).collect::<Vec<_>>();
                other != id
                    && pools(&theirs) != pools(&needs)
                    && pools(&theirs)
                        .iter()
                        .any(|pool| pools(&needs).contains(pool))
            };
            let has_two_waits = needs.iter().filter(|need| need.wait.is_some()).count() > 1;
            has_two_waits && polls[id] >= 3 && self.waiters().any(is_rival)
        })
    }

    /// Once nothing moves any more, every waiter must have a reason to wait.
    pub fn check_waiters(&mut self) {
        for (id, request) in self.waiters() {
            let needs = self.needs(request);
            assert!(!self.is_draining, "request {id} waits during a drain");
            assert!(
                needs.iter().all(|need| self.can_ever_fit(need)),
                "request {id} waits, but can never fit"
            );
            let half_hours: Hours = needs
                .iter()
                .filter_map(|need| Some(2 * need.wait? + 1))
                .sum();
            // A waiter for several limits may finish the wait that it was in when a reload took another away.
            let has_one_limit = matches!(request.route, Route::Tokens | Route::Pace | Route::Home);
            let since = request
                .arrival
                .max(if has_one_limit { 0 } else { self.reloaded_at });
            assert!(
                2 * (self.now - since) <= half_hours,
                "request {id} has waited for too long"
            );
            let has_passed = |later: &Request| later.has_just_started && self.needs(later) == needs;
            // Those who waited through a reload may have come from different queues.
            assert!(
                !self.requests[id.max(self.first_since_reload)..]
                    .iter()
                    .any(has_passed),
                "request {id} was passed by an equal one"
            );
            let is_held_up = |need: &Need| need.wait.is_some() && self.may_have_a_queue(need.pool);
            assert!(
                needs.iter().any(is_held_up),
                "request {id} waits, though there is room"
            );
        }
        for request in &mut self.requests {
            request.has_just_started = false;
        }
    }
}
