//! Takes the layers and the model through one history, side by side.

use std::future::Future;
use std::pin::Pin;
use std::time::Duration;

use tower_weir::{Bulkhead, RedisStore};

use crate::account::START;
use crate::history::{File, History, Quota, Route, Span, Step, User};
use crate::model::{Model, State};
use crate::support::*;
use crate::system::{Event, System, file_text};

struct Run<'a, C> {
    history: &'a History,
    is_shared: bool,
    model: Model<'a>,
    system: System,
    advance_store: C,
    is_over: bool,
    drain: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

/// Panics if the layers do what the model forbids. `advance_store` moves a clock that is not tokio's.
pub async fn check(history: &History, store: Option<RedisStore>, advance_store: impl Fn(Duration)) {
    let is_shared = store.is_some();
    let model = Model::new(history, is_shared);
    let on_a_calendar = File {
        default: Quota {
            bucket: None,
            windows: vec![(1, Span::CalendarDay(0))],
        },
        ..model.file.clone()
    };
    let mut run = Run {
        history,
        is_shared,
        system: System::new(&file_text(history, &on_a_calendar, is_shared), store),
        model,
        advance_store,
        is_over: false,
        drain: None,
    };
    // A replica's guess at its store's clock may be a little behind.
    let margin = if is_shared { secs(30) } else { ms(1) };
    let until_midnight = ms(run.system.until_next_period().await.as_millis() as u64);
    run.advance(until_midnight + secs(START as u64 * 3600) + margin)
        .await;
    run.system
        .limits
        .reload(run.text(&run.model.file).parse().unwrap())
        .unwrap();

    for step in &history.steps {
        run.take(step).await;
        if run.is_over {
            break;
        }
        run.compare().await;
    }
}

impl<C: Fn(Duration)> Run<'_, C> {
    fn text(&self, file: &File) -> String {
        file_text(self.history, file, self.is_shared)
    }

    async fn advance(&self, time: Duration) {
        (self.advance_store)(time);
        tokio::time::advance(time).await;
    }

    fn pick(&self, pick: usize, is_eligible: impl Fn(usize, State) -> bool) -> Option<usize> {
        let all = self.model.requests.iter().enumerate().rev();
        let ids: Vec<_> = all
            .filter(|(id, request)| is_eligible(*id, request.state))
            .map(|(id, _)| id)
            .collect();
        ids.get(pick.checked_rem(ids.len())?).copied()
    }

    fn send(&mut self, route: Route, user: User, cost: i64) {
        self.model.arrive(route, user, cost);
        self.system
            .send(route, user, cost, self.model.is_pro[&user]);
    }

    async fn take(&mut self, step: &Step) {
        match *step {
            Step::Send(route, user, cost) => self.send(route, user, cost),
            Step::Answer(pick, fails) => {
                if let Some(id) = self.pick(pick, |_, state| state == State::Running) {
                    self.system.answer(id, if fails { 401 } else { 200 });
                    self.model.answer(id, fails);
                }
            }
            Step::Leave(pick) => {
                if let Some(id) = self.pick(pick, |_, state| state != State::Gone) {
                    self.system.leave(id);
                    self.model.leave(id);
                }
            }
            Step::Settle(pick, cost) => {
                if let Some(id) = self.pick(pick, |id, _| self.model.can_settle(id, cost)) {
                    self.system.settle(id, cost);
                    self.model.settle(id, cost);
                }
            }
            Step::Pass(hours) => {
                for _ in 0..hours {
                    // Redis takes a microsecond for each call, so its hour must be a little longer.
                    self.advance(secs(3600) + ms(self.is_shared.into())).await;
                    self.model.pass_an_hour();
                    self.judge().await;
                }
            }
            // A drained limit hears of no new plan, and a waiter would bring the old one back.
            Step::ChangePlan(_) | Step::Reload(_) if self.model.is_draining => {}
            Step::ChangePlan(user)
                if self.model.waiters().any(|(_, waiter)| waiter.user == user) => {}
            Step::ChangePlan(user) => {
                self.model.change_plan(user);
                self.send(Route::Tokens, user, 1);
            }
            Step::Reset(user) => {
                self.model.reset(user);
                for name in ["tokens", "login"] {
                    let admin = self.system.limits.admin();
                    admin
                        .for_key(name, [format!("{user:?}")])
                        .unwrap()
                        .reset()
                        .await
                        .unwrap();
                }
            }
            Step::Reload(ref file) => {
                let file = self.history.adapted(file, self.model.file.locks);
                self.system
                    .limits
                    .reload(self.text(&file).parse().unwrap())
                    .unwrap();
                self.model.reload(file);
                self.judge().await;
                // A key in Redis learns of its new quota from its next request.
                for user in [User::Ada, User::Bob] {
                    self.send(Route::Tokens, user, 1);
                }
            }
            Step::FailToReload(ref file) => {
                let mistake = "rate.zz = { match = 'all', quota = '1/s', key = 'app:nothing' }";
                let text = format!("{}\n{mistake}", self.text(file));
                self.system
                    .limits
                    .reload(text.parse().unwrap())
                    .unwrap_err();
            }
            Step::Drain if self.model.is_draining => {}
            Step::Drain => {
                self.drain = Some(Box::pin(self.system.limits.drain()));
                self.model.is_draining = true;
            }
        }
        self.judge().await;
    }

    /// Shows the model what the layers have done since the last time.
    async fn judge(&mut self) {
        if self.is_over {
            return;
        }
        let recent: Vec<_> = self.model.waiters().map(|(id, _)| id).collect();
        for event in self.system.come_to_rest().await {
            match event {
                Event::Started(id) => self.model.start(id),
                Event::Refused(id, name, reason) => self.model.refuse(id, &name, reason, &recent),
            }
        }
        self.is_over = self.model.may_keep_grants(&self.system.polls());
        if !self.is_over {
            self.model.check_waiters();
        }
    }

    /// What the limits report must be what the calls that have started account for.
    async fn compare(&mut self) {
        let (model, limits) = (&self.model, &self.system.limits);
        for (&pool @ (name, _, user), account) in &model.accounts {
            if name == "reports" || (name != "login" && model.may_have_a_queue(pool)) {
                continue;
            }
            let key = user.map_or("one".into(), |user| format!("{user:?}"));
            let admin = limits.admin();
            let mut scope = admin.for_key(name, [key]).unwrap();
            if name == "tokens" && model.is_pro[&user.unwrap()] {
                scope = scope.with_plan("pro");
            }
            let usage = scope.usage().await.unwrap();
            let left: Vec<_> = usage.iter().map(|usage| usage.remaining() as i64).collect();
            let expected = if model.is_locked(pool) {
                vec![0]
            } else {
                account.left()
            };
            assert_eq!(left, expected, "what is left of {pool:?}");
        }
        for name in ["user", "all"] {
            let in_flight = limits
                .limiter::<Bulkhead>(name)
                .unwrap()
                .snapshot()
                .in_flight();
            assert_eq!(
                in_flight as i64,
                model.in_flight(|pool| pool.0 == name),
                "the slots in use of {name}"
            );
        }
        if let Some(drain) = &mut self.drain {
            let is_idle = model.in_flight(|_| true) == 0;
            // With a store, it still has to hear that the store has everything.
            let has_ended = match is_idle && model.is_shared {
                true => tokio::time::timeout(secs(20), drain).await.is_ok(),
                false => poll_once(drain).is_ready(),
            };
            assert_eq!(has_ended, is_idle, "whether the drain has ended");
            self.drain.take_if(|_| has_ended);
        }
    }
}
