//! Ten replicas that share one quota, with and without `prefetch`, and beside trypema:
//! `cargo bench --features redis --bench prefetch [-- WORD]`
//!
//! trypema needs Redis 7.2 or later. `REDIS_SERVER` names another program, such as Valkey.

#[path = "../common/mod.rs"]
mod common;
mod network;
mod replica;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use common::{is_chosen, ratios, spread};
use network::Server;
use replica::{Ours, Replica, Trypema};
use tokio::task::JoinSet;

const QUOTA: u64 = 10_000;
/// A run is judged from here on, when the burst has been spent.
const WARM_UP: f64 = 2.0;
const END: f64 = 7.99;
/// This replica's share of the demand is small in every case.
const QUIET: usize = 9;

/// Chooses the replica for a request, from the time and a random number below 1.
type Balancer = fn(f64, f64) -> usize;

async fn fleet<R: Replica>(server: SocketAddr, replicas: usize, per_second: u64) -> Vec<Arc<R>> {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    let (name, mut fleet) = (format!("run{}", RUNS.fetch_add(1, Relaxed)), Vec::new());
    for _ in 0..replicas {
        fleet.push(Arc::new(R::connect(server, &name, per_second).await));
    }
    fleet
}

struct Decision {
    replica: usize,
    /// Seconds from the start until it was made.
    at: f64,
    took: Duration,
    admitted: bool,
}

/// Offers requests at a fixed rate, whether or not the earlier ones have been decided.
async fn offer<R: Replica>(server: SocketAddr, demand: u64, balancer: Balancer) -> Vec<Decision> {
    let (fleet, mut rng) = (
        fleet::<R>(server, 10, QUOTA).await,
        fastrand::Rng::with_seed(1),
    );
    let (start, mut offered) = (Instant::now(), 0);
    let (mut decisions, mut pending) = (Vec::new(), JoinSet::new());
    while let now @ ..END = start.elapsed().as_secs_f64() {
        while offered < (now * demand as f64) as u64 {
            offered += 1;
            let replica = if rng.u64(..demand) < 100 {
                QUIET
            } else {
                balancer(now, rng.f64())
            };
            let limiter = fleet[replica].clone();
            let mut deciding = Box::pin(async move {
                let asked = Instant::now();
                let admitted = limiter.admits().await;
                let (at, took) = (start.elapsed().as_secs_f64(), asked.elapsed());
                Decision {
                    replica,
                    at,
                    took,
                    admitted,
                }
            });
            match deciding
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
            {
                Poll::Ready(decision) => decisions.push(decision),
                Poll::Pending => _ = pending.spawn(deciding),
            }
        }
        tokio::time::sleep(Duration::from_micros(100)).await;
    }
    decisions.extend(pending.join_all().await);
    decisions
}

async fn print_shares<R: Replica>(server: &Server, case: &str, balancer: Balancer) {
    let calls_before = server.script_calls();
    let all = offer::<R>(server.address, 10 * QUOTA, balancer).await;
    let calls = (server.script_calls() - calls_before) as f64;
    let admitted = |only: &dyn Fn(&Decision) -> bool| {
        all.iter()
            .filter(|decision| decision.admitted && only(decision))
            .count() as f64
    };
    let is_judged = |decision: &Decision| (WARM_UP..END).contains(&decision.at);
    let is_quiet = |decision: &Decision| decision.replica == QUIET && is_judged(decision);
    let last = all.iter().map(|d| d.at).fold(0.0, f64::max);
    let total = admitted(&|_| true);
    println!(
        "| {case} | {} | {:.1}% | {:.1}% | {:.0}% | {:.1} |",
        R::NAME,
        overshoot::<R>(total, last),
        100.0 * admitted(&is_judged) / (QUOTA as f64 * (END - WARM_UP)),
        100.0 * admitted(&is_quiet) / all.iter().filter(|d| is_quiet(d)).count() as f64,
        total / calls,
    );
}

fn overshoot<R: Replica>(admitted: f64, seconds: f64) -> f64 {
    100.0 * (admitted / R::allowance(QUOTA, seconds) - 1.0).max(0.0)
}

async fn print_latency<R: Replica>(server: SocketAddr, demand: u64) {
    let mut all = offer::<R>(server, demand, evenly).await;
    all.retain(|decision| decision.at >= WARM_UP);
    all.sort_by_key(|decision| decision.took);
    let [p50, p99] = [50, 99].map(|rank| all[all.len() * rank / 100].took.as_secs_f64() * 1e6);
    println!("| {demand} | {} | {p50:.1} | {p99:.1} |", R::NAME);
}

/// One caller asks the replicas in turn. Returns the decisions a second, and the overshoot.
async fn flat_out<R: Replica>(server: SocketAddr, replicas: usize, per_second: u64) -> (f64, f64) {
    let fleet = fleet::<R>(server, replicas, per_second).await;
    let (start, mut decisions, mut admitted) = (Instant::now(), 0, 0);
    while start.elapsed().as_secs_f64() < 1.99 {
        for replica in fleet.iter().cycle().take(1000) {
            admitted += u64::from(replica.admits().await);
        }
        decisions += 1000;
    }
    let seconds = start.elapsed().as_secs_f64();
    let overshoot = if per_second == QUOTA {
        overshoot::<R>(admitted as f64, seconds)
    } else {
        0.0
    };
    assert!(per_second == QUOTA || admitted == decisions);
    (decisions as f64 / seconds, overshoot)
}

async fn print_speed(server: SocketAddr, case: &str, replicas: usize, per_second: u64) {
    let (mut ours, mut theirs) = ((vec![], vec![]), (vec![], vec![]));
    for _ in 0..5 {
        ours.extend([flat_out::<Ours<true>>(server, replicas, per_second).await]);
        theirs.extend([flat_out::<Trypema>(server, replicas, per_second).await]);
    }
    let cell = |(speeds, overshoots): &(Vec<f64>, Vec<f64>)| {
        let (speed, worst) = (spread(speeds.clone())[1], spread(overshoots.clone())[2]);
        format!(
            "{:.1} million, {:.0} ns, {worst:.1}%",
            speed / 1e6,
            1e9 / speed
        )
    };
    println!(
        "| {case} | {} | {} | {} |",
        cell(&ours),
        cell(&theirs),
        ratios(&ours.0, &theirs.0)
    );
}

fn evenly(_: f64, random: f64) -> usize {
    (random * QUIET as f64) as usize
}

fn mostly_to(replica: usize, random: f64) -> usize {
    if random < 0.9 {
        replica
    } else {
        evenly(0.0, (random - 0.9) * 10.0)
    }
}

#[tokio::main]
async fn main() {
    let server = &Server::start();
    if is_chosen("shares") {
        println!(
            "| Traffic | Limiter | Overshoot | Quota used | Quiet replica | Admitted a call |"
        );
        println!("|---|---|---|---|---|---|");
        let cases: [(_, Balancer); 3] = [
            ("even", evenly),
            ("90% on one replica", |_, random| mostly_to(0, random)),
            ("the 90% moves every second", |now, random| {
                mostly_to(now as usize, random)
            }),
        ];
        for (case, balancer) in cases {
            print_shares::<Ours<true>>(server, case, balancer).await;
            print_shares::<Ours<false>>(server, case, balancer).await;
            print_shares::<Trypema>(server, case, balancer).await;
        }
    }
    if is_chosen("latency") {
        println!("\n| Requests a second | Limiter | p50, µs | p99, µs |\n|---|---|---|---|");
        let far_away = server.behind(Duration::from_millis(1));
        for demand in [QUOTA * 8 / 10, 10 * QUOTA] {
            print_latency::<Ours<true>>(far_away, demand).await;
            print_latency::<Ours<false>>(far_away, demand).await;
            print_latency::<Trypema>(far_away, demand).await;
        }
    }
    if is_chosen("speed") {
        println!("\n| Case | Ours | trypema | Ratio (range) |\n|---|---|---|---|");
        print_speed(server.address, "ten replicas over their quota", 10, QUOTA).await;
        print_speed(
            server.address,
            "one replica within its quota",
            1,
            1_000_000_000,
        )
        .await;
    }
}
