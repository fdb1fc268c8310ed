//! The real layers, set up from a limits file.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use http::Response;
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, yield_now};
use tower::{Layer, ServiceExt};
use tower_weir::{Bulkhead, BulkheadLayer, Charge, Key, Limits, Reason, RedisStore, Rejection};

use crate::history::{File, History, Hours, Quota, Route, Size, Span, User};
use crate::model::{LOCK, LOGIN_COST, WAIT_IN_CODE, login_quota};
use crate::support::*;

pub enum Event {
    Started(usize),
    Refused(usize, String, Reason),
}

/// The handler's side of a request.
#[derive(Default)]
struct Call {
    answer: Option<oneshot::Sender<u16>>,
    charge: Option<Charge>,
}

#[derive(Default)]
struct Log {
    events: Vec<Event>,
    calls: Vec<Call>,
    /// How often each client has been polled.
    polls: Vec<u64>,
}

pub struct System {
    pub limits: Limits,
    store: Option<RedisStore>,
    /// By [`Route`]. The last serves all the routes of the policy layer.
    services: Vec<Handler>,
    log: Arc<Mutex<Log>>,
    clients: Vec<JoinHandle<()>>,
}

fn quota_text(quota: &Quota) -> String {
    let bucket = quota
        .bucket
        .map(|rate| format!("{}/h burst {}", rate.per_hour, rate.burst));
    let windows = quota.windows.iter().map(|(count, span)| match span {
        Span::Sliding(hours) => format!("{count} in any {hours}h"),
        Span::CalendarHour => format!("{count} per calendar hour"),
        Span::CalendarDay(start) => format!("{count} per calendar day in Etc/GMT+{start}"),
    });
    format!(
        "'{}'",
        bucket
            .into_iter()
            .chain(windows)
            .collect::<Vec<_>>()
            .join(" and ")
    )
}

fn and_a_half(hours: Hours) -> Duration {
    secs(hours as u64 * 3600 + 1800)
}

pub fn file_text(history: &History, file: &File, is_shared: bool) -> String {
    let time = |field, hours: Option<Hours>| {
        hours.map_or(String::new(), |hours| {
            format!(", {field} = '{}s'", and_a_half(hours).as_secs())
        })
    };
    let slots = |Size(limit, wait)| format!("limit = {limit}{}", time("wait", wait));

    let (of_user, shared) = ("key = 'header:user'", format!("shared = {is_shared}"));
    let ada = file.ada.as_ref().map_or(String::new(), |quota| {
        format!(", overrides.Ada = {}", quota_text(quota))
    });
    let mut lines = vec![
        format!(
            "rate.tokens = {{ {of_user}, {shared}, cost = 'app:cost', plan = 'header:plan', quota = {}, plans.pro = {}{ada}{} }}",
            quota_text(&file.default),
            quota_text(&file.pro),
            time("wait", file.tokens_wait),
        ),
        format!(
            "rate.pace = {{ key = 'header:site', {shared}, quota = {}{} }}",
            quota_text(&history.pace(file)),
            time("wait", file.pace.1)
        ),
        format!(
            "rate.login = {{ match = {{ path = '/Login' }}, {of_user}, {shared}, cost = {LOGIN_COST}, count = 401, quota = {}{} }}",
            quota_text(&login_quota()),
            time("lock", file.locks.then_some(LOCK)),
        ),
        format!(
            "bulkhead.user = {{ {of_user}, cost = 'app:cost', {} }}",
            slots(file.user)
        ),
        format!(
            "bulkhead.all = {{ match.path = ['/Login', '/Report', '/Home'], {} }}",
            slots(file.all)
        ),
    ];
    lines.extend(file.reports.map(|Size(count, wait)| {
        format!(
            "rate.reports = {{ match.path = '/Report', quota = '{count} in any 2h'{} }}",
            time("wait", wait)
        )
    }));
    lines.extend(file.emergency.map(|size| {
        format!(
            "bulkhead.emergency = {{ match.path = ['/Report', '/Export'], {} }}",
            slots(size)
        )
    }));
    lines.extend(is_shared.then(|| "redis.url = 'redis://unused'".into()));
    lines.join("\n")
}

impl System {
    pub fn new(file: &str, store: Option<RedisStore>) -> Self {
        let cost =
            |req: &http::request::Parts| req.headers.get("cost")?.to_str().ok()?.parse().ok();
        let mut limits = Limits::new(file.parse().unwrap()).app_number("cost", cost);
        if let Some(store) = &store {
            limits = limits.with_store(store.clone());
        }
        let log = Arc::<Mutex<Log>>::default();
        let calls = log.clone();
        let inner = handler(move |req| {
            let id: usize = req.uri().query().unwrap().parse().unwrap();
            let (answer, status) = oneshot::channel();
            let mut log = calls.lock().unwrap();
            log.events.push(Event::Started(id));
            log.calls[id] = Call {
                answer: Some(answer),
                charge: req.extensions().get().cloned(),
            };
            async move {
                let response = Response::builder().status(status.await.unwrap_or(200));
                response.body(Body::from("a stream")).unwrap()
            }
        });
        let tokens = || {
            limits
                .rate_with("tokens", |layer| layer.with_handle())
                .unwrap()
        };
        let (pace, user) = (
            || limits.rate("pace").unwrap(),
            || limits.bulkhead("user").unwrap(),
        );
        let all = BulkheadLayer::from(limits.limiter::<Bulkhead>("all").unwrap())
            .wait(and_a_half(WAIT_IN_CODE));
        let layers = [
            tokens().into(),
            pace().into(),
            user().and(pace()).and(tokens()),
            all.and(pace()).and(user()),
        ];
        let mut services = layers.map(|layer| layer.layer(inner.clone())).to_vec();
        services.push(limits.layer().unwrap().layer(inner));
        let boxed = |service| {
            Handler::new(ServiceExt::map_response(service, |res: Response<_>| {
                res.map(Body::new)
            }))
        };
        Self {
            services: services.into_iter().map(boxed).collect(),
            limits,
            store,
            log,
            clients: vec![],
        }
    }

    /// Its client holds the response, unread, until it leaves.
    pub fn send(&mut self, route: Route, user: User, cost: i64, is_pro: bool) {
        let id = self.clients.len();
        let (user, cost) = (format!("{user:?}"), cost.to_string());
        let headers = [
            ("user", &*user),
            ("cost", &cost),
            ("site", "one"),
            ("plan", if is_pro { "pro" } else { "" }),
        ];
        let service = &self.services[(route as usize).min(self.services.len() - 1)];
        let response = send(service, with_headers(&format!("/{route:?}?{id}"), &headers));
        let (log, counts) = (self.log.clone(), self.log.clone());
        log.lock().unwrap().polls.push(0);
        log.lock().unwrap().calls.push(Call::default());
        let mut client = Box::pin(async move {
            let response = response.await;
            match response.extensions().get::<Rejection>() {
                Some(refusal) => {
                    let name = refusal.name().unwrap().into();
                    log.lock()
                        .unwrap()
                        .events
                        .push(Event::Refused(id, name, refusal.reason()));
                }
                None => std::future::pending().await,
            }
        });
        self.clients
            .push(tokio::spawn(std::future::poll_fn(move |cx| {
                counts.lock().unwrap().polls[id] += 1;
                assert!(
                    counts.lock().unwrap().polls[id] < 1000,
                    "it never comes to rest"
                );
                client.as_mut().poll(cx)
            })));
    }

    pub fn answer(&self, id: usize, status: u16) {
        let answer = self.log.lock().unwrap().calls[id].answer.take();
        answer.unwrap().send(status).unwrap();
    }

    pub fn leave(&self, id: usize) {
        self.clients[id].abort();
    }

    pub fn settle(&self, id: usize, cost: i64) {
        let charge = self.log.lock().unwrap().calls[id].charge.clone();
        charge.unwrap().settle(cost as u64);
    }

    pub fn polls(&self) -> Vec<u64> {
        self.log.lock().unwrap().polls.clone()
    }

    /// Lets every task and the store do all that they can without time passing.
    pub async fn come_to_rest(&self) -> Vec<Event> {
        loop {
            let polls = self.polls();
            yield_now().await;
            if let Some(store) = &self.store {
                store.flush().await.unwrap();
            }
            yield_now().await;
            if self.polls() == polls {
                return std::mem::take(&mut self.log.lock().unwrap().events);
            }
        }
    }

    /// How long it is until the limit `tokens` starts a new period, while it has one calendar quota.
    pub async fn until_next_period(&self) -> Duration {
        let key = Key::new("nobody");
        let usage = if self.store.is_some() {
            let rate: tower_weir::RedisRateLimiter = self.limits.limiter("tokens").unwrap();
            rate.for_key(key).try_acquire(1).await.unwrap();
            rate.for_key(key).usage().await.unwrap()
        } else {
            let rate: tower_weir::RateLimiter = self.limits.limiter("tokens").unwrap();
            rate.for_key(key).usage()
        };
        usage[0].resets_in().unwrap()
    }
}
