//! The contenders, each as one replica of a fleet that shares one key.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tower_weir::{Key, Quota, RedisRateLimiter, RedisStore};
use trypema::hybrid::HybridRateLimiterProvider;
use trypema::redis::RedisKey;
use trypema::{BucketSize, RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize};

const HORIZON: Duration = Duration::from_millis(50);

pub trait Replica: Send + Sync + Sized + 'static {
    const NAME: &str;

    async fn connect(server: SocketAddr, name: &str, per_second: u64) -> Self;

    fn admits(&self) -> impl Future<Output = bool> + Send;

    /// The most that a fleet should admit in its first `seconds`.
    fn allowance(per_second: u64, seconds: f64) -> f64;
}

pub struct Ours<const PREFETCH: bool>(RedisRateLimiter, Key);

fn burst(per_second: u64) -> u64 {
    per_second / 5
}

impl<const PREFETCH: bool> Replica for Ours<PREFETCH> {
    const NAME: &str = if PREFETCH {
        "with `prefetch`"
    } else {
        "without `prefetch`"
    };

    async fn connect(server: SocketAddr, name: &str, per_second: u64) -> Self {
        // The long timeout keeps a busy machine from being taken for an outage.
        let store = RedisStore::new(&format!("redis://{server}")).unwrap();
        let store = store.timeout(Duration::from_secs(20));
        let quota = Quota::per_second(per_second).burst(burst(per_second));
        let rate = RedisRateLimiter::new(&store, name, quota).unwrap();
        rate.available().await.unwrap();
        let horizon = if PREFETCH { HORIZON } else { Duration::ZERO };
        Self(rate.prefetch(horizon).unwrap(), Key::new("acme"))
    }

    async fn admits(&self) -> bool {
        self.0.for_key(self.1).try_acquire(1).await.is_ok()
    }

    fn allowance(per_second: u64, seconds: f64) -> f64 {
        burst(per_second) as f64 + per_second as f64 * seconds
    }
}

pub struct Trypema(Arc<HybridRateLimiterProvider>, RedisKey, RateLimit);

impl Replica for Trypema {
    const NAME: &str = "trypema";

    async fn connect(server: SocketAddr, name: &str, per_second: u64) -> Self {
        let client = redis::Client::open(format!("redis://{server}")).unwrap();
        let provider =
            HybridRateLimiterProvider::builder(client.get_connection_manager().await.unwrap())
                .window_size(WindowSize::seconds_or_panic(1))
                .bucket_size(BucketSize::milliseconds_or_panic(10))
                .build();
        let rate = RateLimit::per_second_or_panic(per_second as f64);
        Self(provider.unwrap(), name.try_into().unwrap(), rate)
    }

    /// Its manual recommends trying the call that cannot wait first.
    async fn admits(&self) -> bool {
        let Self(provider, key, rate) = self;
        let decision = match provider.absolute().try_inc(key.as_key_ref(), 1).unwrap() {
            Some(decision) => decision,
            None => provider.absolute().inc(key, rate, 1).await.unwrap(),
        };
        matches!(decision, RateLimitDecision::Allowed)
    }

    /// It counts in a sliding window of one second.
    fn allowance(per_second: u64, seconds: f64) -> f64 {
        per_second as f64 * seconds.ceil()
    }
}
