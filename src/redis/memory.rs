//! A stand-in for Redis, which keeps its state in memory and tokio's time.

use std::collections::HashMap;
use std::fmt;
use std::mem::take;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use redis::StreamingCredentialsProvider;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::backend::{Backend, StoreSettings, StoreStatus};
use super::bulkhead::ops::LeaseOp;
use super::fleet::Fleet;
use super::link::{Delivery, Operation, Store};
use super::rate::ops::RateOp;
use super::scripts::memory::{LeasePool, run_rate_op};
use super::store::RedisStore;
use super::unfinished::Unfinished;
use crate::clock::Clock;
use crate::key::Key;
use crate::limit::labels::Kind;
use crate::rate::state::key::KeyState;
use crate::rate::state::meters::Meters;
use crate::time::{StoreTime, Time};

/// A stand-in for a Redis server, for tests of shared limits in paused time.
///
/// Each [`store`](Self::store) is one replica's connection. The server answers at once, and keeps its
/// data while it is down. Replicas know of each other at once.
///
/// ```
/// use tower_weir::{MemoryRedis, Quota, RedisRateLimiter};
///
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let redis = MemoryRedis::new();
/// let replica = || RedisRateLimiter::new(&redis.store(), "api", Quota::per_hour(10));
/// let (rate, _other) = (replica()?, replica()?);
/// rate.try_acquire(2).await?;
///
/// redis.set_down(true);
/// assert!(rate.try_acquire(5).await.is_err()); // this replica's share of the 8 is 4
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct MemoryRedis(Arc<Server>);

struct Server {
    clock: Clock,
    runtime: Handle,
    status: watch::Sender<StoreStatus>,
    connections: watch::Sender<u64>,
    data: Mutex<Data>,
}

/// A key prefix, a limit's name and a client's key.
type StoredAs = (String, String, Option<Key>);

type Owed = Box<dyn FnOnce(&mut Data, Time) + Send>;

#[derive(Default)]
struct Data {
    rates: HashMap<StoredAs, KeyState>,
    pools: HashMap<StoredAs, LeasePool>,
    /// The replicas of each limit, and the end of its pause for all keys.
    fleets: HashMap<String, (Vec<Weak<Fleet>>, u64)>,
    /// What replicas have sent during an outage, in order.
    held_back: Vec<Owed>,
    operations: u64,
    last_serial: u64,
}

impl MemoryRedis {
    /// Makes a server that is up and empty.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime, because its limits run their background tasks on the current one.
    #[expect(clippy::new_without_default, reason = "it needs a runtime")]
    pub fn new() -> Self {
        Self(Arc::new(Server {
            clock: Clock::tokio(),
            runtime: Handle::current(),
            status: watch::Sender::new(StoreStatus::Up),
            connections: watch::Sender::new(1),
            data: Mutex::default(),
        }))
    }

    /// Connects one more replica.
    pub fn store(&self) -> RedisStore {
        RedisStore::over(Arc::new(Client {
            server: self.0.clone(),
            unfinished: Unfinished::default(),
        }))
    }

    /// Begins or ends an outage for all replicas.
    pub fn set_down(&self, is_down: bool) {
        let server = &self.0;
        server.call_roll();
        let mut data = server.data.lock();
        if is_down {
            let cause = "the in-memory Redis is down".into();
            server.status.send_replace(StoreStatus::Down {
                cause,
                partial: false,
            });
            return;
        }
        for owed in take(&mut data.held_back) {
            owed(&mut data, server.clock.now());
        }
        server.status.send_replace(StoreStatus::Up);
        server.connections.send_modify(|count| *count += 1);
        drop(data);
        server.call_roll();
    }

    /// How many operations the server has run.
    pub fn operations(&self) -> u64 {
        self.0.data.lock().operations
    }
}

impl Server {
    fn is_up(&self) -> bool {
        *self.status.borrow() == StoreStatus::Up
    }

    /// It runs when something has changed. A timer would make a test that skips a month run for long.
    fn call_roll(&self) {
        let mut data = self.data.lock();
        if !self.is_up() {
            return;
        }
        for (members, pause) in data.fleets.values_mut() {
            members.retain(|member| member.strong_count() > 0);
            let fleets = || members.iter().filter_map(Weak::upgrade);
            *pause = fleets()
                .map(|fleet| fleet.paused_until().0)
                .fold(*pause, u64::max);
            for fleet in fleets() {
                fleet.on_roll_call(members.len() as u32, StoreTime(*pause));
            }
        }
    }
}

impl fmt::Debug for MemoryRedis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRedis").finish_non_exhaustive()
    }
}

struct Client {
    server: Arc<Server>,
    unfinished: Unfinished,
}

/// `run` is the limit's script.
struct Link<F> {
    client: Arc<Client>,
    prefix: String,
    name: String,
    run: F,
}

impl Client {
    fn link<F>(self: Arc<Self>, settings: &StoreSettings, name: &str, run: F) -> Box<Link<F>> {
        Box::new(Link {
            client: self,
            prefix: settings.prefix.clone(),
            name: name.into(),
            run,
        })
    }
}

impl Backend for Client {
    fn rates(self: Arc<Self>, settings: &StoreSettings, name: &str) -> Box<dyn Store<RateOp>> {
        self.link(settings, name, |data: &mut Data, key, op: &RateOp, now| {
            let new = || KeyState::new(Meters::full(&op.quota), true);
            let state = data.rates.entry(key).or_insert_with(new);
            run_rate_op(state, op, now, &mut data.last_serial)
        })
    }

    fn leases(self: Arc<Self>, settings: &StoreSettings, name: &str) -> Box<dyn Store<LeaseOp>> {
        let owner = fastrand::u64(..);
        let lease_time = settings.lease;
        let run = move |data: &mut Data, key, op: &LeaseOp, now| {
            let pool = data.pools.entry(key).or_default();
            pool.run(owner, op, now, lease_time)
        };
        self.link(settings, name, run)
    }

    fn enlist(&self, settings: &StoreSettings, kind: Kind, name: &str, fleet: Weak<Fleet>) {
        let limit = format!("{}{{{}:{name}", settings.prefix, kind.label());
        let mut data = self.server.data.lock();
        let (members, _) = data.fleets.entry(limit).or_default();
        members.push(fleet);
        drop(data);
        self.call_roll();
    }

    fn call_roll(&self) {
        self.server.call_roll();
    }

    fn set_credentials(&self, _: Arc<dyn StreamingCredentialsProvider>) {}

    fn start(self: Arc<Self>, _: &StoreSettings) -> Handle {
        self.server.runtime.clone()
    }

    fn status(&self) -> watch::Receiver<StoreStatus> {
        self.server.status.subscribe()
    }

    fn close(&self) {}

    fn unfinished(&self) -> &Unfinished {
        &self.unfinished
    }

    fn hosts(&self) -> &str {
        "memory"
    }
}

impl<Op: Operation, F> Store<Op> for Link<F>
where
    F: Fn(&mut Data, StoredAs, &Op, Time) -> Op::Answer + Copy + Send + Sync + 'static,
{
    fn is_up(&self, _: Option<Key>) -> bool {
        self.client.server.is_up()
    }

    fn send(&self, key: Option<Key>, op: Op, delivery: Delivery<Op>) {
        let server = &self.client.server;
        let stored_as = (self.prefix.clone(), self.name.clone(), key);
        let script = self.run;
        let token = self.client.unfinished.token();
        let run = move |data: &mut Data, op: &Op, now| {
            let _token = token;
            data.operations += 1;
            script(data, stored_as, op, now)
        };
        let mut data = server.data.lock();
        if self.is_up(key) {
            let answer = run(&mut data, &op, server.clock.now());
            drop(data);
            // A caller cannot have left yet, so nothing has to go back.
            delivery.answer(&op, answer);
        } else if let Delivery::Owed = delivery {
            data.held_back
                .push(Box::new(move |data, now| _ = run(data, &op, now)));
        }
    }

    fn connections(&self) -> watch::Receiver<u64> {
        self.client.server.connections.subscribe()
    }

    fn runtime(&self) -> &Handle {
        &self.client.server.runtime
    }

    fn unfinished(&self) -> &Unfinished {
        &self.client.unfinished
    }

    fn now(&self) -> StoreTime {
        StoreTime(self.client.server.clock.now().0)
    }
}
