//! Handlers that compute. The bounds are coarse, so that a busy machine passes them too, and
//! `cargo bench --bench overload` has the real figures.

#[allow(dead_code)]
#[path = "support/cpu_load.rs"]
mod cpu_load;
mod support;

use std::sync::{Mutex, MutexGuard, PoisonError};

use axum::Router;
use cpu_load::{Answer, Protocol, Run, Setup, Stage, Work, compute};
use futures::future::join_all;
use http::Response;
use support::*;
use tokio::runtime::{Builder, Runtime};
use tower::Layer;
use tower_weir::{Bulkhead, BulkheadLayer, Priority};

/// Each test needs the CPU to itself.
fn alone() -> MutexGuard<'static, ()> {
    static CPU: Mutex<()> = Mutex::new(());
    CPU.lock().unwrap_or_else(PoisonError::into_inner)
}

fn setup(protocol: Protocol) -> Setup {
    Setup {
        protocol,
        workers: 1,
        work: Work::computing(8),
    }
}

/// The seconds for which a server is overloaded.
fn length() -> f64 {
    quick_or_long(1.0, 2.0)
}

/// Without shedding, next to nothing is answered in time in the second half of a run.
#[track_caller]
fn assert_sheds(setup: &Setup, run: &Run) {
    let judged = length() / 2.0;
    let (served, refused) = (
        run.latencies(judged, Answer::Served),
        run.latencies(judged, Answer::Refused),
    );
    let counts = format!(
        "{setup:?}: {} served, {} refused",
        served.len(),
        refused.len()
    );
    assert!(
        served.len() as f64 > 0.25 * setup.capacity() * judged,
        "{counts}"
    );
    assert!(refused.len() > served.len(), "{counts}");
}

#[test]
fn a_server_that_computes_refuses_its_excess_and_answers_the_rest() {
    let _alone = alone();
    let fixed = || BulkheadLayer::new(6);
    let adaptive = || BulkheadLayer::adaptive(2..=1000);
    // The next test has a fixed limit on HTTP/2.
    let servers = [
        (Protocol::Http1, adaptive()),
        (Protocol::Tonic, fixed()),
        (Protocol::Http1, fixed()),
        (Protocol::Http2(1), fixed()),
        (Protocol::Http2(1), adaptive()),
        (Protocol::Tonic, adaptive()),
    ];
    for (protocol, layer) in sample(2, servers) {
        let setup = setup(protocol);
        let stage = Stage::new(length(), 4.0 * setup.capacity());
        assert_sheds(&setup, &setup.run(|app| app.layer(layer), &[stage]));
    }
}

#[test]
fn a_routes_bulkhead_sees_the_queue_behind_a_roomy_one_for_the_server() {
    let (_alone, setup) = (alone(), setup(Protocol::Http2(1)));
    let nested = |app: Router| {
        let route = app.layer(BulkheadLayer::new(6));
        Router::new()
            .fallback_service(route)
            .layer(BulkheadLayer::new(1000))
    };
    assert_sheds(
        &setup,
        &setup.run(nested, &[Stage::new(length(), 4.0 * setup.capacity())]),
    );
}

#[test]
fn essential_requests_get_through_a_saturated_server() {
    let (_alone, setup) = (alone(), setup(Protocol::Http2(1)));
    let layer = BulkheadLayer::from(Bulkhead::new(14).reserved(10)).priority(|req| {
        if req.headers.contains_key("x-essential") {
            Priority::Essential
        } else {
            Priority::Optional
        }
    });
    let stage = Stage {
        essential_per_second: 20.0,
        ..Stage::new(0.5 + length(), 4.0 * setup.capacity())
    };
    let calls = setup.run(|app| app.layer(layer), &[stage]).calls;
    let essential = calls.iter().filter(|call| call.essential && call.due > 0.5);
    let served = essential
        .clone()
        .filter(|call| call.answer == Answer::Served)
        .count();
    assert!(served * 10 > essential.count() * 8, "{served} served");
}

fn computing(millis: u64) -> Handler {
    handler(move |_| async move {
        compute(ms(millis));
        Response::default()
    })
}

fn runtime(paused: bool) -> Runtime {
    Builder::new_current_thread()
        .enable_time()
        .start_paused(paused)
        .build()
        .unwrap()
}

/// How many of 60 requests are served, when all are queued in the scheduler at once.
async fn served_of_a_burst(layer: BulkheadLayer) -> usize {
    let service = layer.layer(computing(3));
    let calls = join_all((0..60).map(|_| tokio::spawn(status(&service, get("/"))))).await;
    calls
        .into_iter()
        .flatten()
        .filter(|&status| status == 200)
        .count()
}

#[test]
fn one_caller_that_keeps_a_thread_busy_is_never_made_to_yield() {
    let _alone = alone();
    runtime(false).block_on(async {
        let service = BulkheadLayer::new(1).layer(computing(3));
        for _ in 0..quick_or_long(150, 500) {
            assert_eq!(at_once(status(&service, get("/"))), 200);
        }
    });
}

#[test]
fn a_bulkhead_without_cpu_shedding_never_yields() {
    let _alone = alone();
    let layer = BulkheadLayer::new(1).cpu_shedding(false);
    assert_eq!(runtime(false).block_on(served_of_a_burst(layer)), 60);
}

#[test]
fn nothing_yields_in_paused_time_or_in_shadow_mode() {
    let _alone = alone();
    assert_eq!(
        runtime(true).block_on(served_of_a_burst(BulkheadLayer::new(1))),
        60
    );
    let shadowed = BulkheadLayer::new(1).shadow(true);
    assert_eq!(
        runtime(false).block_on(served_of_a_burst(shadowed.clone())),
        60
    );
    assert_eq!(shadowed.snapshot().would_refuse(), 0);
}

#[test]
fn only_handlers_that_compute_yield_and_only_until_the_load_has_passed() {
    let _alone = alone();
    runtime(false).block_on(async {
        let layer = BulkheadLayer::new(2);
        assert!(served_of_a_burst(layer.clone()).await < 30);
        let quick = BulkheadLayer::new(1).layer(hello());
        assert_eq!(at_once(status(&quick, get("/"))), 200);

        for _ in 0..2 {
            tokio::time::sleep(ms(300)).await;
            status(&layer.layer(computing(3)), get("/")).await;
        }
        assert_eq!(at_once(status(&layer.layer(computing(3)), get("/"))), 200);
    });
}

/// Runs `test` in a task, on a thread that 16 other tasks keep saturated. It fails if that hangs.
fn beside_a_flood<F: Future<Output = ()> + Send + 'static>(test: F) {
    let (done, is_done) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        let flood = BulkheadLayer::new(1000).layer(computing(3));
        let result = runtime(false).block_on(async {
            for _ in 0..16 {
                let flood = flood.clone();
                tokio::spawn(async move {
                    loop {
                        status(&flood, get("/")).await;
                        tokio::task::yield_now().await;
                    }
                });
            }
            tokio::time::sleep(ms(300)).await;
            tokio::spawn(test).await
        });
        done.send(result)
    });
    is_done.recv_timeout(secs(60)).expect("it hangs").unwrap();
}

#[test]
fn a_call_on_another_executor_does_not_hang_a_saturated_thread() {
    let _alone = alone();
    beside_a_flood(async {
        let service = BulkheadLayer::new(1).layer(computing(3));
        for _ in 0..20 {
            let call = status(&service, get("/"));
            assert_eq!(futures::executor::block_on(call), 200);
        }
    });
}

#[test]
fn a_batch_of_one_task_is_not_refused_for_its_own_yielding() {
    use futures::StreamExt;

    async fn batches() {
        for slots in [1, 4] {
            let service = BulkheadLayer::new(slots).layer(computing(2));
            let jobs: Vec<_> = (0..40).map(|_| status(&service, get("/"))).collect();
            let statuses = futures::stream::iter(jobs).buffer_unordered(32);
            assert_eq!(statuses.collect::<Vec<_>>().await, [200; 40]);
            // A short `join_all` gives each job the task's own waker.
            let jobs = (0..20).map(|_| status(&service, get("/")));
            assert_eq!(join_all(jobs).await, [200; 20]);
            // A router makes them look like a server's requests.
            let routed = Router::new().fallback_service(service.clone());
            let jobs = (0..20).map(|_| status(&routed, get("/")));
            assert_eq!(join_all(jobs).await, [200; 20]);
        }
    }
    let _alone = alone();
    runtime(false).block_on(batches());
    beside_a_flood(batches());
}

/// What `src/layer/cpu/scheduler.rs` needs of tokio. If one of these fails after an update, shedding has
/// silently stopped working.
mod what_yielding_needs_of_tokio {
    use std::io::Write;
    use std::pin::pin;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::task::{Context, Poll, Wake, Waker};

    use tokio::task::yield_now;

    use super::*;

    fn in_a_task<F: Future<Output = ()> + Send + 'static>(test: impl Fn() -> F) {
        let mut workers = Builder::new_multi_thread();
        workers.worker_threads(1);
        for mut builder in [Builder::new_current_thread(), workers] {
            let runtime = builder.enable_all().build().unwrap();
            runtime.block_on(runtime.spawn(test())).unwrap();
        }
    }

    #[derive(Default)]
    struct Flag(AtomicBool);

    impl Wake for Flag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, SeqCst);
        }
    }

    #[test]
    fn the_sockets_are_looked_at_before_a_task_that_has_yielded_goes_on() {
        in_a_task(async || {
            let (listener, address) = listen().await;
            let mut client = std::net::TcpStream::connect(address).unwrap();
            client.set_nodelay(true).unwrap();
            let (server, _) = listener.accept().await.unwrap();
            for _ in 0..20 {
                // A read that finds nothing makes tokio wait for the socket again.
                assert!(server.try_read(&mut [0]).is_err());
                client.write_all(b"x").unwrap();
                std::thread::sleep(ms(10));
                // It reads nothing until tokio has seen that the socket is ready.
                assert!(server.try_read(&mut [0]).is_err());
                yield_now().await;
                assert_eq!(server.try_read(&mut [0]).unwrap(), 1);
            }
        });
    }

    #[test]
    fn the_tasks_that_are_ready_run_before_one_that_has_yielded() {
        in_a_task(async || {
            let others: Vec<_> = (0..10).map(|_| tokio::spawn(async {})).collect();
            yield_now().await;
            assert!(others.iter().all(|task| task.is_finished()));
        });
    }

    #[test]
    fn a_waker_is_kept_until_the_turn_ends_even_if_its_future_is_dropped() {
        in_a_task(async || {
            let flag = Arc::new(Flag::default());
            let poll = pin!(yield_now()).poll(&mut Context::from_waker(&Waker::from(flag.clone())));
            assert!(poll.is_pending());
            assert_eq!((Arc::strong_count(&flag), flag.0.load(SeqCst)), (2, false));
            yield_now().await;
            assert_eq!((Arc::strong_count(&flag), flag.0.load(SeqCst)), (1, true));
        });
    }

    #[test]
    fn the_wakers_of_tasks_have_one_table_that_no_other_waker_has() {
        let table = || {
            std::future::poll_fn(|cx| Poll::Ready(std::ptr::from_ref(cx.waker().vtable()).addr()))
        };
        let runtime = runtime(false);
        let of_a_task = runtime.block_on(runtime.spawn(table())).unwrap();
        assert_ne!(runtime.block_on(table()), of_a_task);
        in_a_task(move || async move {
            assert_eq!(table().await, of_a_task);
            assert_ne!(futures::executor::block_on(table()), of_a_task);
        });
    }
}
