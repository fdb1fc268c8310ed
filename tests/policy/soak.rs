//! The `policy` example as a process, under ever new keys and constant reloads.
//!
//! For the long run:
//! `SOAK_SECONDS=600 cargo test --all-features --test policy soak -- --nocapture`

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Instant;

use fastrand::Rng;
use serde_json::Value;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, BufReader, Lines};

use crate::support::*;

const MAX_KEYS: u64 = 200;
const CLIENTS: u64 = 8;
const ALLOWED_GROWTH_KIB: u64 = 4096;

/// Each version changes the numbers, and replaces one limit with another that never refuses.
fn file(version: u64) -> String {
    let step = version % 3 + 1;
    format!(
        r#"
        state.path = "policy.state"
        requests.block = {{ app = {{ user = "blocked" }} }}
        requests.exempt = {{ path = "/healthz" }}

        [rate.login]
        match = {{ path = "/login" }}
        key = ["ip", "app:user"]
        quota = "{step} in any 10min"
        count = 401
        lock = "15min"
        max_keys = {MAX_KEYS}
        show_keys = true

        [rate.tokens]
        match = {{ path = "/v1/{{*rest}}" }}
        key = "app:user"
        cost = "app:tokens"
        plan = "app:plan"
        quota = "{step}000/h"
        plans = {{ pro = "{step}0000/min and 90000 in any 1h" }}
        wait = "20ms"
        headers = true
        max_keys = {MAX_KEYS}
        show_keys = true

        [rate.monthly]
        match = {{ path = "/v1/{{*rest}}" }}
        key = "app:user"
        quota = "{step}00 per calendar month"
        billing_day = "app:billing_day"
        max_keys = {MAX_KEYS}

        [rate.passing-{version}]
        match = "all"
        key = "app:user"
        quota = "1000000/day"
        max_keys = {MAX_KEYS}
        show_keys = true

        [bulkhead.streams]
        match = {{ path = "/v1/{{*rest}}" }}
        key = "app:user"
        plan = "app:plan"
        limit = 1
        plans = {{ pro = {step} }}

        [bulkhead.server]
        match = "all"
        limit = {{ min = 1, max = {step} }}
        wait = "5ms"
        tenant = "app:user"
        "#
    )
}

/// For a limit's name and `admitted` or `refused`, how often the clients saw that.
type Counts = BTreeMap<(String, &'static str), u64>;

/// Sends 200 requests, a quarter of them from a few regular users and the rest from new ones.
async fn visit(url: &str, seed: u64) -> Counts {
    let (client, mut rng, mut counts) = (client(), Rng::with_seed(seed), Counts::new());
    for _ in 0..200 {
        let user = match rng.u8(..40) {
            0 => "blocked".into(),
            1..10 => format!("regular-{}", rng.u8(..3)),
            _ => format!("new-{}", rng.u64(..)),
        };
        let (path, limits): (_, &[_]) = match rng.u8(..10) {
            0 => ("/healthz".into(), &[]),
            1..5 => (
                format!("/login?status={}", [200, 401, 401][rng.usize(..3)]),
                &["login", "server"],
            ),
            _ => (
                format!("/v1/chat?ms={}&used={}", rng.u8(..4), rng.u8(1..)),
                &["tokens", "monthly", "streams", "server"],
            ),
        };
        let day = rng.u8(1..32).to_string();
        let headers = [
            ("x-user", &*user),
            ("x-plan", ["free", "pro"][rng.usize(..2)]),
            ("x-tokens", "100"),
            ("x-billing-day", &day),
        ];
        let response = send(&client, with_headers(&format!("{url}{path}"), &headers)).await;
        let (status, body) = (response.status().as_u16(), text(response).await);
        assert_eq!(status == 403, user == "blocked");
        let mut count = |limit: &str, what| *counts.entry((limit.into(), what)).or_default() += 1;
        match status {
            200 | 401 => limits.iter().for_each(|limit| count(limit, "admitted")),
            429 | 503 => {
                let problem: Value = serde_json::from_str(&body).unwrap();
                let policy = problem["violated-policies"][0].as_str().unwrap();
                // A limit's second quota is called `NAME-2`.
                count(policy.trim_end_matches("-2"), "refused");
            }
            _ => assert_eq!(status, 403, "{body}"),
        }
        tokio::time::sleep(ms(10)).await;
    }
    counts
}

async fn next_line(lines: &mut Lines<impl AsyncBufRead + Unpin>) -> String {
    let line = tokio::time::timeout(secs(60), lines.next_line()).await;
    line.expect("the example is silent")
        .unwrap()
        .expect("the example has ended")
}

/// Leaves out the pages of the program itself, which the kernel loads and drops as it likes.
fn heap_kib(pid: u32) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status
        .lines()
        .find(|line| line.starts_with("RssAnon:"))
        .unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

fn replace(path: &Path, text: &str) {
    let draft = path.with_extension("new");
    std::fs::write(&draft, text).unwrap();
    std::fs::rename(draft, path).unwrap();
}

#[tokio::test]
async fn memory_stays_flat_and_the_counts_match_the_clients() {
    let span = secs(std::env::var("SOAK_SECONDS").map_or(5, |seconds| seconds.parse().unwrap()));
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("policy.toml");
    replace(&path, &file(0));
    let mut command = Example::command(
        "policy",
        &["--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0"],
    );
    command
        .arg("--config")
        .arg(&path)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut server = command.spawn().unwrap();
    let mut output = BufReader::new(server.stdout.take().unwrap()).lines();
    let mut log = BufReader::new(server.stderr.take().unwrap()).lines();
    let admin = next_line(&mut output).await.replace("admin on ", "");
    let url = next_line(&mut output).await.replace("listening on ", "");
    let limits = async || -> Vec<Value> {
        let response = send(&client(), get(&format!("{admin}/limits"))).await;
        serde_json::from_str(&text(response).await).unwrap()
    };

    let (start, mut seen, mut baseline) = (Instant::now(), Counts::new(), None);
    for round in 1.. {
        replace(&path, &file(round));
        let visits = (0..CLIENTS).map(|client| visit(&url, round * CLIENTS + client));
        for (what, count) in futures::future::join_all(visits)
            .await
            .into_iter()
            .flatten()
        {
            *seen.entry(what).or_default() += count;
        }
        assert_eq!(next_line(&mut log).await, "reloaded the limits");

        // A client can have its answer just before the server lets go of the slot.
        eventually("all is quiet", async || {
            limits()
                .await
                .iter()
                .all(|limit| limit["in_flight"] == 0 && limit["queued"] == 0)
        })
        .await;
        for limit in limits().await {
            let (_, name) = limit["name"].as_str().unwrap().split_once('.').unwrap();
            assert!(limit["keys"].as_u64().unwrap() <= MAX_KEYS, "{limit}");
            for what in ["admitted", "refused"]
                .into_iter()
                .filter(|_| !name.contains("passing"))
            {
                let by_clients = seen.get(&(name.into(), what)).copied().unwrap_or(0);
                assert_eq!(limit[what], by_clients, "{what} in round {round}: {limit}");
            }
        }

        // The first round brings more keys than each limit may hold.
        let heap = heap_kib(server.id().unwrap());
        let baseline = *baseline.get_or_insert(heap);
        println!("{:>4.0?}: round {round}, {heap} KiB", start.elapsed());
        assert!(
            heap <= baseline + ALLOWED_GROWTH_KIB,
            "from {baseline} KiB to {heap} KiB"
        );
        if round > 1 && start.elapsed() >= span {
            break;
        }
    }
    println!("{seen:?}");
    assert!(
        seen[&("login".into(), "refused")] > 0 && seen[&("tokens".into(), "admitted")] > MAX_KEYS
    );
}
