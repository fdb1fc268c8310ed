//! Decisions recorded from Go's `rate.Limiter` (golang.org/x/time 0.3.0).

use std::time::Duration;

use serde_json::Value;
use tokio::time::{Instant, advance};
use tower_weir::{Quota, RateLimiter};

fn quota(json: &Value) -> Quota {
    let field = |name: &str| json[name].as_u64().unwrap();
    Quota::new(field("count"), Duration::from_nanos(field("period_ns"))).burst(field("burst"))
}

#[tokio::test(start_paused = true)]
async fn every_decision_agrees_with_go() {
    let mut decisions = 0;
    for line in include_str!("../data/go-rate-traces.jsonl").lines() {
        let scenario: Value = serde_json::from_str(line).unwrap();
        let (rate, start) = (RateLimiter::new(quota(&scenario["quota"])), Instant::now());
        for step in scenario["steps"].as_array().unwrap() {
            advance(start + Duration::from_nanos(step["at_ns"].as_u64().unwrap()) - Instant::now())
                .await;
            let cost = step["n"].as_u64().unwrap_or(0);
            match step["op"].as_str().unwrap() {
                "allow" => assert_eq!(rate.try_acquire(cost).is_ok(), step["ok"], "{step}"),
                "available" => assert_eq!(rate.available(), step["tokens"], "{step}"),
                "set_quota" => rate.set_quota(quota(&step["quota"])),
                op @ ("reserve" | "reserve_then_cancel") => {
                    match (rate.reserve(cost), step["delay_ns"].as_u64()) {
                        (Ok(booking), Some(go)) => {
                            let ours = booking.delay().as_nanos() as u64;
                            assert!(
                                ours.abs_diff(go) <= 1000 + go / 1_000_000,
                                "{ours} for {step}"
                            );
                            if op == "reserve_then_cancel" {
                                booking.cancel();
                            }
                        }
                        (ours, go) => assert!(ours.is_err() && go.is_none(), "{ours:?} for {step}"),
                    }
                }
                other => panic!("unknown step {other}"),
            }
            decisions += 1;
        }
    }
    assert_eq!(decisions, 4000);
}
