//! What an outage grants and what it leaves owed, in paused time.

use futures::future::join_all;
use tokio::time::sleep;
use tower::Layer;
use tower_weir::{Key, MemoryRedis, OnFailure, Quota, RateLayer, Reason};

use crate::in_memory::{admitted, rate};
use crate::support::*;

#[tokio::test(start_paused = true)]
async fn more_clients_than_max_keys_lose_no_charge_and_gain_no_tokens() {
    let redis = MemoryRedis::new();
    let store = redis.store();
    let rate = rate(&store, "100 in any 1h");
    let _layer = RateLayer::from(rate.clone()).max_keys(64);
    redis.set_down(true);
    for _ in 0..7 {
        for key in 0..1000 {
            _ = rate.for_key(key.into()).try_acquire(1).await;
        }
    }
    redis.set_down(false);
    store.flush().await.unwrap();
    for key in 0..1000 {
        assert_eq!(rate.for_key(key.into()).available().await, Ok(95));
    }
}

#[tokio::test(start_paused = true)]
async fn flush_says_that_the_journal_has_overflowed() {
    const CAP: u64 = 262_144;
    let redis = MemoryRedis::new();
    let store = redis.store();
    let rate = rate(&store, "100/day");
    redis.set_down(true);
    for key in 0..=CAP {
        rate.for_key(key.into()).try_acquire(1).await.unwrap();
    }
    redis.set_down(false);
    let refusal = store.flush().await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::TooManyKeys);
    for (key, left) in [(CAP - 1, 99), (CAP, 100)] {
        assert_eq!(rate.for_key(key.into()).available().await, Ok(left));
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_of_plan_in_an_outage_gives_no_fresh_month() {
    let pro: Quota = "5000 in any 30d".parse().unwrap();
    for (default, is_heard_first) in [
        ("1000 in any 30d", false),
        ("1000 in any 30d", true),
        ("10/s", false),
        ("10/s", true),
    ] {
        let redis = MemoryRedis::new();
        let elsewhere = rate(&redis.store(), default);
        let ada = Key::new("ada");
        let spender = elsewhere.for_key(ada).with_plan(pro);
        spender.try_acquire(5000).await.unwrap();
        drop(elsewhere);

        let rate = rate(&redis.store(), default);
        if is_heard_first {
            _ = rate.for_key(ada).try_acquire(1).await;
        }
        redis.set_down(true);
        let mut granted = 0;
        for _ in 0..200 {
            _ = rate.for_key(ada).try_acquire(1).await;
            let answer = rate.for_key(ada).with_plan(pro).try_acquire(1).await;
            granted += u64::from(answer.is_ok());
        }
        assert!(granted <= 50, "{default}: {granted}");
    }
}

#[tokio::test(start_paused = true)]
async fn successes_cause_no_lock_out_in_an_outage() {
    for is_down_from_the_start in [true, false] {
        let redis = MemoryRedis::new();
        let layer = RateLayer::from(rate(&redis.store(), "5 in any 10min"));
        let layer = layer.count([401]).lock_out(secs(900));
        let (slow, quick) = (layer.layer(taking(secs(1))), layer.layer(echo_status()));
        redis.set_down(is_down_from_the_start);
        let good = tokio::spawn(join_all((0..4).map(|_| status(&slow, get("/")))));
        sleep(ms(10)).await;
        redis.set_down(true);
        assert_eq!(status(&quick, get("/401")).await, 401);
        assert_eq!(good.await.unwrap(), [200; 4]);
        assert_eq!(status(&quick, get("/200")).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_leaves_a_fast_bucket_no_debt() {
    for on_failure in [OnFailure::Local, OnFailure::Allow] {
        let redis = MemoryRedis::new();
        let store = redis.store().on_failure(on_failure);
        let rate = rate(&store, "10/s");
        redis.set_down(true);
        for _ in 0..100 {
            assert!(admitted(&rate, 20).await >= 10);
            sleep(secs(1)).await;
        }
        redis.set_down(false);
        store.flush().await.unwrap();
        sleep(secs(1)).await;
        assert_eq!(rate.available().await, Ok(10));
    }
}

#[tokio::test(start_paused = true)]
async fn prefetched_keys_stay_under_max_keys_and_give_their_tokens_back() {
    let redis = MemoryRedis::new();
    let store = redis.store();
    let rate = rate(&store, "10/s burst 400").prefetch(secs(10)).unwrap();
    let _layer = RateLayer::from(rate.clone()).max_keys(64);
    for key in 0..1000 {
        for _ in 0..9 {
            rate.for_key(key.into()).try_acquire(1).await.unwrap();
            tokio::task::yield_now().await;
        }
    }
    assert!(rate.snapshot().keys() <= 64, "{:?}", rate.snapshot());
    store.flush().await.unwrap();
    for key in 0..1000 {
        assert_eq!(rate.for_key(key.into()).available().await, Ok(391));
    }
}

#[tokio::test(start_paused = true)]
async fn prefetching_keeps_waiters_in_order() {
    let rate = rate(&MemoryRedis::new().store(), "300/s burst 100");
    let rate = rate.prefetch(ms(100)).unwrap();
    let (served, mut order) = tokio::sync::mpsc::unbounded_channel();
    for arrival in 0..1200_usize {
        let (rate, served) = (rate.clone(), served.clone());
        tokio::spawn(async move { served.send((arrival, rate.acquire(1, secs(60)).await)) });
        if arrival % 6 == 5 {
            sleep(ms(10)).await;
        }
    }
    for place in 0..1200 {
        assert_eq!(order.recv().await, Some((place, Ok(()))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_later_outage_does_not_grant_the_same_balance_again() {
    let redis = MemoryRedis::new();
    let store = redis.store();
    let rate = rate(&store, "300 in any 30d");
    let ada = rate.for_key(Key::new("ada"));
    ada.try_acquire(1).await.unwrap();
    let mut granted = 0;
    for plan in ["300 in any 30d", "300 in any 30d", "10/s", "301 in any 30d"] {
        redis.set_down(true);
        ada.settle(1, 0);
        while ada
            .with_plan(plan.parse().unwrap())
            .try_acquire(1)
            .await
            .is_ok()
        {
            granted += 1;
        }
        redis.set_down(false);
        store.flush().await.unwrap();
    }
    assert!((299..=314).contains(&granted), "{granted}");
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_made_again_in_an_outage_goes_on_with_its_share() {
    let redis = MemoryRedis::new();
    let stores = [(); 6].map(|()| redis.store());
    let make = || stores.each_ref().map(|store| rate(store, "600/min"));
    let fleet = make();
    redis.set_down(true);
    for rate in fleet {
        assert_eq!(admitted(&rate, 70).await, 70);
    }
    for rate in make() {
        assert_eq!(admitted(&rate, 600).await, 30);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_in_an_outage_goes_to_the_plan_that_was_charged() {
    let redis = MemoryRedis::new();
    let store = redis.store();
    let rate = rate(&store, "1000/day");
    let layer = RateLayer::from(rate.clone()).key(|_| Some(Key::new("ada")));
    let service = layer.count([401]).layer(taking(secs(1)));
    let on = |plan: &str| {
        rate.for_key(Key::new("ada"))
            .with_plan(plan.parse().unwrap())
    };
    redis.set_down(true);
    let call = queued(status(&service, get("/")));
    on("1000 in any 1h").try_acquire(5).await.unwrap();
    assert_eq!(call.await, 200);
    redis.set_down(false);
    store.flush().await.unwrap();
    assert_eq!(on("1000 in any 1h").available().await, Ok(995));
    assert_eq!(on("1000/day").available().await, Ok(1000));
}
