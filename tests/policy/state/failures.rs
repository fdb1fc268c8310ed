//! Killed processes and failing disks. Each test runs itself again as the process that suffers them.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use super::*;

const QUOTA: &str = "1000000000 per calendar year and 1000000000 in any 1day";
const PLENTY: u64 = 1_000_000_000;

fn child_of(test: &str, path: &Path) -> Child {
    Command::new(std::env::current_exe().unwrap())
        .args([test, "--nocapture"])
        .env("WEIR_STATE", path)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Counts on one key, and prints the time and the count. Other keys come and go, so that pages are rewritten.
fn count_for_ever(path: &Path) -> ! {
    println!("\nopening");
    let (file, rate) = open(path, QUOTA);
    let brief = file
        .limiter("brief", "9 in any 300ms".parse().unwrap())
        .unwrap();
    let start = Instant::now();
    loop {
        take(&rate, 1, 1);
        println!(
            "{} {}",
            start.elapsed().as_millis(),
            PLENTY - left(&rate, 1)
        );
        if start.elapsed() < ms(400) {
            (0..50).for_each(|_| take(&brief, fastrand::u64(..), 1));
        }
        std::thread::sleep(ms(10));
    }
}

/// Returns the most milliseconds that were lost.
fn kill_again_and_again(seed: u64) -> u64 {
    let mut rng = fastrand::Rng::with_seed(seed);
    let host = Host::new();
    let (mut saved, mut longest) = (0, 0);
    for round in 0..20 {
        let mut child = child_of("a_killed_process", &host.path());
        let mut lines = BufReader::new(child.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap);
        lines.find(|line| line == "opening").unwrap();
        // Half of them die while they create, repair or read the file.
        let micros = if round < 3 || rng.bool() {
            100 << rng.u8(..11)
        } else {
            1_800_000
        };
        std::thread::sleep(std::time::Duration::from_micros(rng.u64(..micros)));
        assert!(child.try_wait().unwrap().is_none(), "seed {seed}");
        child.kill().unwrap();
        child.wait().unwrap();
        let pair = |line: String| -> Option<(u64, u64)> {
            let (time, count) = line.split_once(' ')?;
            Some((time.parse().ok()?, count.parse().ok()?))
        };
        let counts: Vec<_> = lines.filter_map(pair).collect();
        let (end, counted) = counts.last().copied().unwrap_or((0, saved));

        // The next child must find the file as the kill has left it, so this looks at a copy.
        let before = saved;
        if host.path().exists() {
            saved = PLENTY - left(&host.crashed().limiter(QUOTA), 1);
        }
        assert!(
            (before..=counted + 1).contains(&saved),
            "seed {seed}: {before} {saved} {counted}"
        );
        let first_lost = counts.iter().find(|&&(_, count)| count > saved);
        longest = longest.max(first_lost.map_or(0, |(time, _)| end - time));
    }
    assert!(saved > 0);
    longest
}

#[test]
fn a_killed_process_loses_at_most_its_last_second() {
    if let Some(path) = std::env::var_os("WEIR_STATE") {
        count_for_ever(path.as_ref());
    }
    let lanes: Vec<_> = sample(3, 0..12)
        .map(|seed| std::thread::spawn(move || kill_again_and_again(seed)))
        .collect();
    let longest = lanes.into_iter().map(|lane| lane.join().unwrap()).max();
    println!("the kills lost at most {longest:?} ms");
    assert!(longest <= Some(1000), "{longest:?}");
}

/// A limit on the size of files fails writes as a full disk does. It holds for a whole process.
#[tokio::test]
async fn a_failed_write_is_reported_and_retried_and_stops_no_request() {
    let Some(path) = std::env::var_os("WEIR_STATE") else {
        let host = Host::new();
        let child = child_of("a_failed_write_is_reported", &host.path());
        let printed = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
        assert!(printed.contains("3 rounds"), "{printed}");
        #[cfg(feature = "tracing")]
        assert!(printed.contains("cannot save"), "{printed}");
        #[cfg(feature = "metrics")]
        assert!(
            printed.contains("\nweir_state_failures_total ")
                && !printed.contains("weir_state_failures_total 0")
        );
        let rate = host.limiter("9/day");
        assert_eq!(left(&rate, 0), 9);
        assert!((1..20_000).all(|key| left(&rate, key) == 6));
        return;
    };
    tracing_subscriber::fmt().init();
    let metrics = metrics_exporter_prometheus::PrometheusBuilder::new();
    let metrics = metrics.install_recorder().unwrap();
    let too_large = tokio::signal::unix::SignalKind::from_raw(25);
    let _survives = tokio::signal::unix::signal(too_large).unwrap();
    let (file, rate) = open(path.as_ref(), "9/day");
    let (usual, most) = rlimit::Resource::FSIZE.get().unwrap();
    for room in [100_000, 0, 8192] {
        take(&rate, 0, 1);
        file.flush().await.unwrap();
        rlimit::Resource::FSIZE.set(room, most).unwrap();
        (1..20_000).for_each(|key| take(&rate, key, 1));
        rate.for_key(Key::from(0)).reset();
        for _ in 0..2 {
            let error = file.flush().await.unwrap_err().to_string();
            assert!(
                error.contains("weir.state") && error.contains("too large"),
                "{error}"
            );
        }
        assert!(
            StateFile::open(&path)
                .unwrap_err()
                .to_string()
                .contains("in use")
        );
        rlimit::Resource::FSIZE.set(usual, most).unwrap();
    }
    // Nothing asks for this save, and nothing is dropped.
    let host = Host::new();
    eventually("the retry succeeds", async || {
        std::fs::copy(&path, host.path()).unwrap();
        StateFile::open(host.path()).is_ok() && left(&host.limiter("9/day"), 1) == 6
    })
    .await;
    tokio::time::sleep(ms(300)).await;
    println!("3 rounds\n{}", metrics.render());
    std::process::exit(0);
}
