//! Who is served, and after how long. These run the real layers in paused time.

use plotters::prelude::*;
use tower::BoxError;
use tower::limit::GlobalConcurrencyLimitLayer;
use tower::load_shed::LoadShedLayer;
use tower_weir::BulkheadLayer;

use crate::chart::{Line, panel};
use crate::support::tenants::*;
use crate::support::{ms, secs};

const NOISY: [u64; 5] = [1, 2, 4, 8, 16];
const CAPS: [u64; 14] = [1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 24, 40, 46, 52];

#[derive(Clone, Copy)]
enum Contender {
    Tower,
    FixedCap(u64),
    Fair,
    FairWithWait,
}

#[derive(Clone, Copy)]
struct Score {
    served: f64,
    in_use: f64,
    p99_wait_ms: u128,
}

fn fair(limit: u64) -> BulkheadLayer {
    BulkheadLayer::new(limit)
        .tenant(tenant)
        .tenant_weight(|req| job(req).weight)
}

fn tower(limit: u64) -> impl Limit {
    (
        LoadShedLayer::new(),
        GlobalConcurrencyLimitLayer::new(limit as usize),
    )
}

async fn score(contender: Contender, load: Flood) -> Score {
    let limit = load.limit;
    let tallies = match contender {
        Contender::Tower => flood(tower(limit), load).await,
        Contender::FixedCap(cap) => {
            flood(
                BulkheadLayer::new(cap)
                    .key(tenant)
                    .and(BulkheadLayer::new(limit)),
                load,
            )
            .await
        }
        Contender::Fair => flood(fair(limit), load).await,
        Contender::FairWithWait => flood(fair(limit).wait(ms(250)), load).await,
    };
    Score {
        served: 100.0 * tallies[0].served(),
        in_use: 100.0 * slots_in_use(&tallies) / limit as f64,
        p99_wait_ms: tallies[0].p99_wait().as_millis(),
    }
}

/// One score for each number of noisy tenants.
async fn scores(contender: Contender, load: Flood) -> Vec<Score> {
    let mut scores = Vec::new();
    for noisy in NOISY {
        scores.push(score(contender, Flood { noisy, ..load }).await);
    }
    scores
}

fn worst(scores: &[Score]) -> Score {
    let worse = |a: Score, b: Score| Score {
        served: a.served.min(b.served),
        in_use: a.in_use.min(b.in_use),
        p99_wait_ms: a.p99_wait_ms.max(b.p99_wait_ms),
    };
    scores.iter().copied().reduce(worse).unwrap()
}

/// The cap that serves the most quiet requests in the worst of these floods, up to 99%, and then uses the most slots.
async fn best_cap(load: Flood, floods: &[u64]) -> u64 {
    let mut best = ((0.0, 0.0), 0);
    for cap in CAPS {
        let mut scores = Vec::new();
        for &noisy in floods {
            scores.push(score(Contender::FixedCap(cap), Flood { noisy, ..load }).await);
        }
        let Score { served, in_use, .. } = worst(&scores);
        let merit = (served.min(99.0), in_use);
        if merit > best.0 {
            best = (merit, cap);
        }
    }
    best.1
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
pub async fn tenants() -> Result<(), BoxError> {
    println!("| Slots | Limit | Ordinary | Slow | Slow and rare |\n|---|---|---|---|---|");
    let hundred = Flood {
        judged_for: secs(30),
        ..Flood::of_100(1, Work::Ordinary)
    };
    for load in [
        hundred,
        Flood::of_few(16, 1, Work::Ordinary),
        Flood::of_few(20, 1, Work::Ordinary),
    ] {
        let [for_one, for_all] = [best_cap(load, &[1]).await, best_cap(load, &NOISY).await];
        let contenders = [
            (
                "tower's LoadShed and ConcurrencyLimit".into(),
                Contender::Tower,
            ),
            (
                format!("a cap of {for_one} each, the best against one"),
                Contender::FixedCap(for_one),
            ),
            (
                format!("a cap of {for_all} each, the best against all"),
                Contender::FixedCap(for_all),
            ),
            (".tenant".into(), Contender::Fair),
            (
                ".tenant and .wait(250 ms)".to_owned(),
                Contender::FairWithWait,
            ),
        ];
        let mut ordinary = Vec::new();
        for (name, contender) in &contenders {
            print!("| {} | {name} |", load.limit);
            for work in [Work::Ordinary, Work::Slow, Work::SlowAndRare] {
                let scores = scores(*contender, Flood { work, ..load }).await;
                let Score {
                    served,
                    in_use,
                    p99_wait_ms,
                } = worst(&scores);
                print!(" {served:.2}%, {in_use:.0}%, {p99_wait_ms} ms |");
                ordinary.extend((work == Work::Ordinary).then_some(scores));
            }
            println!();
        }
        if load.limit == 100 {
            draw(&contenders.each_ref().map(|(name, _)| &**name), &ordinary)?;
        }
    }

    println!(
        "\n| Slots | Jain: tower | .tenant | with .wait | Weights 3 and 1 | with .wait |\n|---|---|---|---|---|---|"
    );
    for limit in [100, 20, 10, 5] {
        print!(
            "| {limit} | {:.2} |",
            jains_index(tower(limit), limit, 120).await
        );
        for wait in [0, 250] {
            print!(
                " {:.3} |",
                jains_index(fair(limit).wait(ms(wait)), limit, 120).await
            );
        }
        for wait in [0, 250] {
            let one = Crowd::needing(1.5 * limit as f64, 1, ORDINARY);
            let crowds = [Crowd { weight: 3, ..one }, one];
            let tallies = offer(fair(limit).wait(ms(wait)), &crowds, secs(1)..secs(61), 1).await;
            print!(" {:.2} |", tallies[0].slots / tallies[1].slots);
        }
        println!();
    }
    Ok(())
}

fn draw(names: &[&str], scores: &[Vec<Score>]) -> Result<(), BoxError> {
    let lines = |value: fn(&Score) -> f64| -> Vec<Line> {
        let line = |scores: &Vec<Score>| {
            NOISY
                .map(|n| n as f64)
                .into_iter()
                .zip(scores.iter().map(value))
                .collect()
        };
        scores.iter().map(line).collect()
    };
    let picture = SVGBackend::new("target/isolation/tenants.svg", (960, 380)).into_drawing_area();
    let (left, right) = picture.split_horizontally(480);
    let noisy = || ("noisy tenants", 1.0..16.0);
    let legend = Some((names, SeriesLabelPosition::LowerRight));
    panel(
        &left,
        noisy(),
        ("quiet requests served, %", 0.0..105.0),
        &lines(|score| score.served),
        None,
    )?;
    panel(
        &right,
        noisy(),
        ("slots in use, %", 0.0..105.0),
        &lines(|score| score.in_use),
        legend,
    )?;
    Ok(picture.present()?)
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
pub async fn queue() -> Result<(), BoxError> {
    println!(
        "| Slots | Request | p99 wait in order | p99 wait | Slots in use |\n|---|---|---|---|---|"
    );
    for (limit, time) in [
        (100, ms(100)),
        (100, ms(10)),
        (10, ms(100)),
        (4, ms(100)),
        (1, ms(100)),
    ] {
        let load = [Crowd::needing(3.0 * limit as f64, 1, time)];
        let layer = || BulkheadLayer::new(limit).wait(secs(2));
        let in_order = offer(layer().client_side(), &load, secs(4)..secs(34), 1).await;
        let tally = &offer(layer(), &load, secs(4)..secs(34), 1).await[0];
        let in_use = 100.0 * tally.slots / limit as f64;
        println!(
            "| {limit} | {time:?} | {:?} | {:?} | {in_use:.1}% |",
            in_order[0].p99_wait(),
            tally.p99_wait()
        );
    }
    Ok(())
}
