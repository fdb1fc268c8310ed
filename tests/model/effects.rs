//! What the steps of a history do to the model, besides sending requests.

use std::collections::BTreeMap;

use crate::account::Account;
use crate::history::{File, Route, User};
use crate::model::{LOCK, LOGIN_COST, Model, Request, State};

impl Model<'_> {
    pub fn pass_an_hour(&mut self) {
        self.now += 1;
        self.accounts.values_mut().for_each(Account::pass_an_hour);
    }

    pub fn answer(&mut self, id: usize, fails: bool) {
        self.requests[id].state = State::Streaming;
        let Request {
            route: Route::Login,
            user,
            ref charges,
            ..
        } = self.requests[id]
        else {
            return;
        };
        let account = self.accounts.get_mut(&("login", 0, Some(user))).unwrap();
        if !fails {
            return account.refund(charges[0], LOGIN_COST);
        }
        if account.was_wiped(charges[0]) {
            return;
        }
        let failures = self.failures.entry(user).or_default();
        failures.push(charges[0].at);
        failures.retain(|at| at + 3 > self.now);
        let fits_another = (failures.len() as i64 + 1) * LOGIN_COST <= 5;
        if !fits_another && !self.is_locked(("login", 0, Some(user))) {
            self.locked_through.insert(user, self.now + LOCK);
        }
    }

    /// A request that is dropped before its answer keeps its charge.
    pub fn leave(&mut self, id: usize) {
        if self.requests[id].state == State::Running {
            self.answer(id, true);
        }
        self.requests[id].state = State::Gone;
        self.requests[id].slots.clear();
    }

    /// Whether the request has a `Charge`, and the docs fix the result of settling it.
    pub fn can_settle(&self, id: usize, cost: i64) -> bool {
        let request = &self.requests[id];
        let Some((first, plan)) = request
            .first_charge
            .as_ref()
            .filter(|_| request.route != Route::Login)
        else {
            return false;
        };
        let account = &self.accounts[&("tokens", 0, Some(request.user))];
        match cost > request.charges.iter().map(|charge| charge.tokens).sum() {
            true => account.can_take_more(*first, plan.as_ref() == self.plan_of(request.user)),
            false => request
                .charges
                .iter()
                .all(|&charge| account.can_refund(charge)),
        }
    }

    /// A refund undoes the request's newest charges first.
    pub fn settle(&mut self, id: usize, cost: i64) {
        let request = &mut self.requests[id];
        let account = self
            .accounts
            .get_mut(&("tokens", 0, Some(request.user)))
            .unwrap();
        let mut excess = request
            .charges
            .iter()
            .map(|charge| charge.tokens)
            .sum::<i64>()
            - cost;
        if excess < 0 {
            let (first, _) = request.first_charge.as_ref().unwrap();
            return request.charges.push(account.take_more(*first, -excess));
        }
        for charge in request.charges.iter_mut().rev() {
            let refund = excess.min(charge.tokens);
            account.refund(*charge, refund);
            charge.tokens -= refund;
            excess -= refund;
        }
    }

    pub fn change_plan(&mut self, user: User) {
        self.is_pro.insert(user, !self.is_pro[&user]);
        self.follow_quotas(|_| true);
    }

    pub fn reset(&mut self, user: User) {
        for name in ["tokens", "login"] {
            self.accounts
                .get_mut(&(name, 0, Some(user)))
                .unwrap()
                .reset();
        }
        self.failures.remove(&user);
        self.locked_through.remove(&user);
    }

    pub fn reload(&mut self, file: File) {
        let had_plan = self
            .is_pro
            .keys()
            .map(|&user| (user, self.plan_of(user).is_some()));
        let mut involves_a_plan: BTreeMap<_, _> = had_plan.collect();
        self.added[0] += usize::from(self.file.reports.is_none());
        self.added[1] += usize::from(self.file.emergency.is_none());
        self.file = file;
        self.reloaded_at = self.now;
        self.first_since_reload = self.requests.len();
        for (&user, involves_a_plan) in &mut involves_a_plan {
            *involves_a_plan |= self.plan_of(user).is_some();
        }
        // A local limit moves all its keys to a new default at once, and keeps no memory of that.
        let is_shared = self.is_shared;
        self.follow_quotas(|user| is_shared || user.is_some_and(|user| involves_a_plan[&user]));
    }
}
