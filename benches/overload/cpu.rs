//! Handlers that compute, so that the CPU is the bottleneck.

use std::time::Duration;

use axum::Router;
use axum::error_handling::HandleErrorLayer;
use http::StatusCode;
use tower::BoxError;
use tower::limit::GlobalConcurrencyLimitLayer;
use tower::load_shed::LoadShedLayer;
use tower_weir::{Bulkhead, BulkheadLayer, Priority};

use crate::cpu_load::{Answer, PATIENCE, Protocol, Run, Setup, Stage, Work};
use crate::plot;

const PROTOCOLS: [Protocol; 4] = [
    Protocol::Http1,
    Protocol::Http2(1),
    Protocol::Http2(32),
    Protocol::Tonic,
];
/// A run lasts this long, and its first second is left out.
const SECONDS: f64 = 3.0;

#[derive(Clone, Copy)]
enum Limit {
    None,
    Tower,
    Fixed,
    Adaptive,
}

impl Limit {
    const NAMES: [&str; 4] = [
        "no limit",
        "LoadShed + ConcurrencyLimit",
        "fixed",
        "adaptive",
    ];

    fn apply(self, setup: &Setup, app: Router) -> Router {
        match self {
            Self::None => app,
            Self::Tower => app.layer((
                HandleErrorLayer::new(async |_: BoxError| StatusCode::SERVICE_UNAVAILABLE),
                LoadShedLayer::new(),
                GlobalConcurrencyLimitLayer::new(slots(setup) as usize),
            )),
            Self::Fixed => app.layer(BulkheadLayer::new(slots(setup))),
            Self::Adaptive => app.layer(BulkheadLayer::adaptive(2..=1000)),
        }
    }

    fn run(self, setup: &Setup, stages: &[Stage]) -> Run {
        setup.run(|app| self.apply(setup, app), stages)
    }
}

/// The size that the manual advises: what the workers compute in 20 ms, plus three, plus the requests that are awaiting something.
fn slots(setup: &Setup) -> u64 {
    let Work {
        awaits_first,
        computes,
        awaits_last,
    } = setup.work;
    setup.workers as u64 * (20 + awaits_first + awaits_last) / computes + 3
}

/// The cores that it takes only to read and refuse this many requests.
fn cost_of_refusing(setup: &Setup, per_second: f64) -> f64 {
    let closed = |app: Router| app.layer(BulkheadLayer::new(0));
    setup
        .run(closed, &[Stage::new(0.5, per_second)])
        .server_cores
}

/// Goodput as a percentage of what the workers could compute with the CPU that is left, and p99 in
/// ms. What is left is the cores that neither refusing nor the client needs.
fn figures(setup: &Setup, run: &Run, refusing: f64) -> [f64; 2] {
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as f64;
    let left = (cores - run.client_cores).min(setup.workers as f64) - refusing;
    let served = run.latencies(1.0, Answer::Served);
    let computed = served.len() as f64 / (SECONDS - 1.0) * setup.work.computes as f64 / 1000.0;
    let p99 = served
        .get(served.len() * 99 / 100)
        .copied()
        .unwrap_or(PATIENCE.as_secs_f64());
    [computed / left * 100.0, p99 * 1000.0]
}

fn steady<const N: usize>(setup: &Setup, load: f64, limits: [Limit; N]) -> [[f64; 2]; N] {
    let per_second = load * setup.capacity();
    let refusing = cost_of_refusing(setup, per_second);
    limits.map(|limit| {
        figures(
            setup,
            &limit.run(setup, &[Stage::new(SECONDS, per_second)]),
            refusing,
        )
    })
}

fn cells(figures: &[[f64; 2]]) -> String {
    let cells = figures
        .iter()
        .map(|[goodput, p99]| format!("{goodput:.0}%, {p99:.0}"));
    cells.collect::<Vec<_>>().join(" | ")
}

fn describe(setup: &Setup) -> String {
    let Work {
        awaits_first,
        computes,
        awaits_last,
    } = setup.work;
    let work = match (awaits_first, awaits_last) {
        (0, 0) => format!("{computes} ms"),
        (0, wait) => format!("{computes} ms, awaits {wait}"),
        (wait, _) => format!("awaits {wait}, {computes} ms"),
    };
    format!("{:?} | {} | {work}", setup.protocol, setup.workers)
}

/// One case beside the peers, from half the capacity to ten times it.
pub fn against_load() -> Result<(), BoxError> {
    let setup = Setup {
        protocol: Protocol::Http2(1),
        workers: 1,
        work: Work::computing(3),
    };
    let loads = [0.5, 0.9, 2.0, 5.0, 10.0];
    println!(
        "\n| Load | {} |\n|---|---|---|---|---|",
        Limit::NAMES.join(" | ")
    );
    let rows = loads.map(|load| {
        let row = steady(
            &setup,
            load,
            [Limit::None, Limit::Tower, Limit::Fixed, Limit::Adaptive],
        );
        println!("| {load}x | {} |", cells(&row));
        row
    });
    let lines = |figure: usize| {
        [0, 1, 2, 3].map(|limit| {
            loads
                .into_iter()
                .zip(rows.map(|row| row[limit][figure]))
                .collect()
        })
    };
    plot::against_load(
        "target/overload/cpu.svg",
        &Limit::NAMES,
        &lines(0),
        &lines(1),
    )
}

/// Every protocol and kind of handler, on one worker and on two.
pub fn grid() -> Result<(), BoxError> {
    let works = [
        Work::computing(1),
        Work::computing(10),
        Work {
            awaits_last: 20,
            ..Work::computing(3)
        },
        Work {
            awaits_first: 20,
            ..Work::computing(3)
        },
    ];
    println!(
        "\n| Protocol | Workers | Handler | fixed, 2x | adaptive, 2x | fixed, 10x | adaptive, 10x |"
    );
    println!("|---|---|---|---|---|---|---|");
    for workers in [1, 2] {
        for protocol in PROTOCOLS {
            for work in works {
                let setup = Setup {
                    protocol,
                    workers,
                    work,
                };
                let row =
                    [2.0, 10.0].map(|load| steady(&setup, load, [Limit::Fixed, Limit::Adaptive]));
                println!("| {} | {} |", describe(&setup), cells(row.as_flattened()));
            }
        }
    }
    Ok(())
}

/// 70% load for 6 s, three times the capacity for 2 s, and 70% for 7 s.
pub fn steps() -> Result<(), BoxError> {
    println!(
        "\n| Protocol | Workers | Handler | Limit | Refused at 70% | First refusal | Refused at 70% afterwards |"
    );
    println!("|---|---|---|---|---|---|---|");
    let cases = [
        (Protocol::Http1, 1),
        (Protocol::Http2(1), 10),
        (Protocol::Tonic, 3),
    ];
    for (protocol, computes) in cases {
        let setup = Setup {
            protocol,
            workers: 1,
            work: Work::computing(computes),
        };
        let stages = [(6.0, 0.7), (2.0, 3.0), (7.0, 0.7)];
        let stages = stages.map(|(seconds, load)| Stage::new(seconds, load * setup.capacity()));
        for limit in [Limit::Fixed, Limit::Adaptive] {
            let calls = limit.run(&setup, &stages).calls;
            let refused = |span: std::ops::Range<f64>| {
                let calls = calls.iter().filter(|call| span.contains(&call.due));
                let refused = calls.clone().filter(|call| call.answer != Answer::Served);
                refused.count() as f64 / calls.count() as f64 * 100.0
            };
            let shed = calls
                .iter()
                .filter(|call| call.due > 6.0 && call.answer == Answer::Refused);
            let first = shed
                .map(|call| call.due + call.latency - 6.0)
                .fold(f64::INFINITY, f64::min);
            println!(
                "| {} | {} | {:.2}% | {:.0} ms | {:.2}% |",
                describe(&setup),
                Limit::NAMES[limit as usize],
                refused(0.0..6.0),
                first * 1000.0,
                refused(9.0..15.0)
            );
        }
    }
    Ok(())
}

/// Essential requests at 30% of the capacity, while optional ones rise to twelve times it.
pub fn priorities() -> Result<(), BoxError> {
    println!(
        "\n| Protocol | Workers | Handler | Limit | Essential requests served |\n|---|---|---|---|---|"
    );
    for protocol in PROTOCOLS {
        let setup = Setup {
            protocol,
            workers: 1,
            work: Work::computing(3),
        };
        let stages = [0.3, 1.0, 2.0, 4.0, 8.0, 12.0].map(|load| Stage {
            essential_per_second: 0.3 * setup.capacity(),
            ..Stage::new(2.0, load * setup.capacity())
        });
        let limits = [
            (
                "fixed, 8 reserved",
                BulkheadLayer::from(Bulkhead::new(slots(&setup) + 8).reserved(8)),
            ),
            (
                "adaptive, waits 50 ms",
                BulkheadLayer::adaptive(2..=1000).wait(Duration::from_millis(50)),
            ),
        ];
        for (name, layer) in limits {
            let layer = layer.priority(|req| match req.headers.contains_key("x-essential") {
                true => Priority::Essential,
                false => Priority::Optional,
            });
            let calls = setup.run(|app| app.layer(layer), &stages).calls;
            let essential = calls.iter().filter(|call| call.essential);
            let served = essential
                .clone()
                .filter(|call| call.answer == Answer::Served);
            println!(
                "| {} | {name} | {} of {} |",
                describe(&setup),
                served.count(),
                essential.count()
            );
        }
    }
    Ok(())
}
