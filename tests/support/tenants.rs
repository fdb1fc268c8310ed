//! Tenants that send requests at random times. Run it in paused time.

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::request::Parts;
use http::{Request, Response};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tower::util::BoxCloneSyncService;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_weir::{Key, Priority};

/// Tenants that behave alike.
#[derive(Clone, Copy)]
pub struct Crowd {
    pub tenants: u64,
    /// Requests a second, from all of them together.
    pub rate: f64,
    /// Each request takes from half to one and a half times this.
    pub time: Duration,
    pub start: Duration,
    pub weight: u32,
    pub priority: Priority,
}

impl Crowd {
    /// Together they would keep `slots` busy.
    pub fn needing(slots: f64, tenants: u64, time: Duration) -> Self {
        Self {
            tenants,
            rate: slots / time.as_secs_f64(),
            time,
            start: Duration::ZERO,
            weight: 1,
            priority: Priority::Normal,
        }
    }

    pub fn from(self, start: Duration) -> Self {
        Self { start, ..self }
    }
}

/// It is in each request's extensions.
#[derive(Clone, Copy)]
pub struct Job {
    pub crowd: usize,
    pub tenant: u64,
    pub weight: u32,
    pub priority: Priority,
    time: Duration,
    sent: Duration,
}

pub fn job(req: &Parts) -> &Job {
    req.extensions.get().unwrap()
}

pub fn tenant(req: &Parts) -> Option<Key> {
    Some(Key::join(
        [job(req).crowd as u64, job(req).tenant].map(Key::from),
    ))
}

/// What became of one crowd's requests in the time that is judged.
#[derive(Clone, Default)]
pub struct Tally {
    pub asked: u64,
    pub asked_by_tenant: HashMap<u64, u64>,
    pub served_by_tenant: HashMap<u64, u64>,
    /// The mean number of slots that it held.
    pub slots: f64,
    waits: Vec<Duration>,
}

impl Tally {
    pub fn served(&self) -> f64 {
        self.waits.len() as f64 / self.asked as f64
    }

    pub fn p99_wait(&self) -> Duration {
        let mut waits = self.waits.clone();
        waits.sort_unstable();
        waits
            .get(waits.len() * 99 / 100)
            .copied()
            .unwrap_or_default()
    }
}

pub fn slots_in_use(tallies: &[Tally]) -> f64 {
    tallies.iter().map(|tally| tally.slots).sum()
}

/// 180 tenants ask for 0.5 a second and 20 for 10 a second, from `limit` slots that can serve 100. The index is
/// that of what each tenant got, divided by its max-min fair share of what was asked.
pub async fn jains_index(layer: impl Limit, limit: u64, seconds: u64) -> f64 {
    let time = Duration::from_millis(10 * limit);
    let slots = limit as f64;
    let crowds = [
        Crowd::needing(0.9 * slots, 180, time),
        Crowd::needing(2.0 * slots, 20, time),
    ];
    let tallies = offer(
        layer,
        &crowds,
        Duration::from_secs(10)..Duration::from_secs(10 + seconds),
        1,
    )
    .await;
    let mut tenants = Vec::new();
    for tally in &tallies {
        let served = |tenant| tally.served_by_tenant.get(tenant).copied().unwrap_or(0);
        let counts = tally.asked_by_tenant.iter();
        tenants.extend(counts.map(|(tenant, &asked)| (asked, served(tenant))));
    }
    tenants.sort_unstable();
    let mut left = 100.0 * seconds as f64;
    let (mut sum, mut sum_of_squares) = (0.0, 0.0);
    for (index, &(asked, served)) in tenants.iter().enumerate() {
        let share = f64::min(asked as f64, left / (tenants.len() - index) as f64);
        left -= share;
        sum += served as f64 / share;
        sum_of_squares += (served as f64 / share).powi(2);
    }
    sum * sum / (tenants.len() as f64 * sum_of_squares)
}

pub const ORDINARY: Duration = Duration::from_millis(100);

/// What noisy tenants ask for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Work {
    /// Enough ordinary requests to fill the slots three times.
    Ordinary,
    /// As many requests, each of which takes 100 times as long.
    Slow,
    /// Only enough of those to fill the slots three times.
    SlowAndRare,
}

/// Noisy tenants that join quiet ones.
#[derive(Clone, Copy)]
pub struct Flood {
    pub limit: u64,
    pub quiet: Crowd,
    pub noisy: u64,
    pub work: Work,
    pub judged_for: Duration,
    pub seed: u64,
}

impl Flood {
    pub fn of_100(noisy: u64, work: Work) -> Self {
        Self {
            limit: 100,
            quiet: Crowd::needing(40.0, 50, ORDINARY),
            noisy,
            work,
            judged_for: Duration::from_secs(10),
            seed: 1,
        }
    }

    pub fn of_few(limit: u64, noisy: u64, work: Work) -> Self {
        Self {
            limit,
            quiet: Crowd::needing(limit as f64 / 5.0, 20, ORDINARY),
            judged_for: Duration::from_secs(60),
            ..Self::of_100(noisy, work)
        }
    }
}

/// It judges from a second after the flood starts, or for slow work from when its first requests have ended.
/// The quiet tenants' tally comes first.
pub async fn flood(layer: impl Limit, flood: Flood) -> Vec<Tally> {
    let start = Duration::from_secs(3);
    let slow = 100 * ORDINARY;
    let needing = |time| Crowd::needing(3.0 * flood.limit as f64, flood.noisy, time).from(start);
    let (noisy, from) = match flood.work {
        Work::Ordinary => (needing(ORDINARY), start + Duration::from_secs(1)),
        Work::Slow => (
            Crowd {
                time: slow,
                ..needing(ORDINARY)
            },
            start + slow * 3 / 2,
        ),
        Work::SlowAndRare => (needing(slow), start + slow * 2),
    };
    offer(
        layer,
        &[flood.quiet, noisy],
        from..from + flood.judged_for,
        flood.seed,
    )
    .await
}

pub trait Limit:
    Layer<Worker, Service: Service<Request<String>, Future: Send> + Clone + Send + 'static>
{
}

impl<L: Layer<Worker, Service: Service<Request<String>, Future: Send> + Clone + Send + 'static>>
    Limit for L
{
}

pub type Worker = BoxCloneSyncService<Request<String>, Response<String>, Infallible>;

/// Sends the crowds' requests through `layer` until after `judged` has ended.
pub async fn offer(
    layer: impl Limit,
    crowds: &[Crowd],
    judged: Range<Duration>,
    seed: u64,
) -> Vec<Tally> {
    let start = Instant::now();
    let tallies = Arc::new(Mutex::new(vec![Tally::default(); crowds.len()]));
    let service = layer.layer(worker(start, judged.clone(), tallies.clone()));
    let mut rng = fastrand::Rng::with_seed(seed);
    let gap = |rng: &mut fastrand::Rng, crowd: &Crowd| {
        Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / crowd.rate)
    };
    let mut next: Vec<_> = crowds
        .iter()
        .map(|crowd| crowd.start + gap(&mut rng, crowd))
        .collect();
    let mut calls = JoinSet::new();
    // Each call that was sent before the end holds a clone.
    let unanswered = Arc::new(());
    loop {
        let index = (0..crowds.len()).min_by_key(|&index| next[index]).unwrap();
        let crowd = &crowds[index];
        // The load goes on for a while, or else the last waiters would have the slots to themselves.
        let tail = if Arc::strong_count(&unanswered) > 1 {
            2
        } else {
            0
        };
        if next[index] >= judged.end + Duration::from_secs(tail) {
            break;
        }
        if start.elapsed() < next[index] {
            sleep_until(start + next[index]).await;
            while calls.try_join_next().transpose().unwrap().is_some() {}
        }
        next[index] += gap(&mut rng, crowd);
        let job = Job {
            crowd: index,
            tenant: rng.u64(..crowd.tenants),
            weight: crowd.weight,
            priority: crowd.priority,
            time: crowd.time.mul_f64(0.5 + rng.f64()),
            sent: start.elapsed(),
        };
        if judged.contains(&job.sent) {
            let tally = &mut tallies.lock().unwrap()[index];
            tally.asked += 1;
            *tally.asked_by_tenant.entry(job.tenant).or_default() += 1;
        }
        // The peer shows the layer that it is in a server.
        let peer = SocketAddr::from(([192, 0, 2, 1], 1));
        let req = Request::builder()
            .extension(job)
            .extension(peer)
            .body(String::new());
        let call = service.clone().oneshot(req.unwrap());
        let held = (job.sent < judged.end).then(|| unanswered.clone());
        calls.spawn(futures::FutureExt::map(call, |_| drop(held)));
    }
    calls.join_all().await;
    tallies.lock().unwrap().clone()
}

fn worker(start: Instant, judged: Range<Duration>, tallies: Arc<Mutex<Vec<Tally>>>) -> Worker {
    Worker::new(service_fn(move |req: Request<String>| {
        let job: Job = *req.extensions().get().unwrap();
        let began = start.elapsed();
        let tally = &mut tallies.lock().unwrap()[job.crowd];
        if judged.contains(&job.sent) {
            tally.waits.push(began - job.sent);
            *tally.served_by_tenant.entry(job.tenant).or_default() += 1;
        }
        // Timers round up to a millisecond.
        let time = Duration::from_millis(job.time.as_secs_f64().mul_add(1e3, 0.5) as u64);
        let overlap = (began + time)
            .min(judged.end)
            .saturating_sub(began.max(judged.start));
        tally.slots += overlap.div_duration_f64(judged.end - judged.start);
        async move {
            sleep(time).await;
            Ok(Response::default())
        }
    }))
}
