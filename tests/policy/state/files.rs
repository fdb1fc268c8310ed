//! The file itself: its format, its size, and when it is refused.

use super::*;

fn size(host: &Host) -> u64 {
    host.path().metadata().unwrap().len()
}

/// The sample was written in the year 2200. To its reader the clock has gone back, so no time has passed.
#[tokio::test]
async fn the_sample_of_format_1_opens_whole() {
    let host = Host::new();
    std::fs::write(host.path(), include_bytes!("../../data/format-1.state")).unwrap();
    let server = host.start(include_str!("../../data/format-1.toml"));
    let rows: &[(&[(&str, &str)], usize)] = &[
        (&[("bucket", "ada")], 6),
        (&[("bucket", "a key that is too long to be kept whole")], 7),
        (&[("bucket", "was reset")], 10),
        (&[("keyless", "1")], 5),
        (&[("keyless", "1"), ("plan", "pro")], 13),
        (&[("month", "1"), ("peer", "192.0.2.7")], 4),
        (
            &[("month", "1"), ("peer", "192.0.2.7"), ("cookie", "id=7")],
            8,
        ),
        (&[("login", "locked")], 0),
        (&[("login", "failed once")], 2),
    ];
    for &(headers, expected) in rows {
        let passed = futures::future::join_all(
            (0..30).map(|_| status(&server.service, request("GET /401", headers))),
        );
        let passed = passed.await.into_iter().filter(|&status| status == 401);
        assert_eq!(passed.count(), expected, "{headers:?}");
    }
    let locked = send(&server.service, request("GET /200", &[("login", "locked")])).await;
    assert_eq!(refused_for(&locked), Some(tower_weir::Reason::LockedOut));
    let state = server.limits.state_file().unwrap().unwrap();
    assert_eq!(
        left(&state.limiter("api", "9/day".parse().unwrap()).unwrap(), 1),
        5
    );
}

#[test]
fn a_file_that_cannot_be_used_is_an_error_and_is_left_as_it_is() {
    let host = Host::new();
    let rate = host.limiter("9 in any 1day");
    (0..3000).for_each(|key| take(&rate, key, 1));
    let error = StateFile::open(host.path()).unwrap_err().to_string();
    assert!(
        error.contains("weir.state") && error.contains("in use"),
        "{error}"
    );
    drop(rate);

    let good = std::fs::read(host.path()).unwrap();
    let with = |at: usize, bytes: &[u8]| {
        let mut file = good.clone();
        file[at..at + bytes.len()].copy_from_slice(bytes);
        file
    };
    let in_a_page = good
        .windows(8)
        .rposition(|text| text == b"9 in any")
        .unwrap();
    let rows = [
        (with(b"tower-weir state file, format ".len(), b"2"), "newer"),
        (with(0, &[0; 4096]), "damaged"),
        (with(4096, &[0; 4096]), "damaged"),
        (good[..4096].to_vec(), "damaged"),
        (good[..good.len() / 2].to_vec(), "damaged"),
        (with(in_a_page + 100, b"bit rot"), "damaged"),
        (b"[rate.api]\nquota = '9/s'".to_vec(), "not a state file"),
    ];
    for (row, (bytes, cause)) in rows.into_iter().enumerate() {
        std::fs::write(host.path(), &bytes).unwrap();
        let limits = Limits::new(host.config("rate.a = { match = 'all', quota = '1/s' }"));
        let error = limits.layer().unwrap_err().to_string();
        assert!(
            error.contains("line 1: state.path") && error.contains(cause),
            "{row}: {error}"
        );
        assert!(std::fs::read(host.path()).unwrap() == bytes, "{row}");
    }
}

#[test]
fn damage_anywhere_is_found_or_does_no_harm() {
    let host = Host::new();
    let rate = host.limiter("9 in any 1day");
    (0..300).for_each(|key| take(&rate, key, 1));
    drop(rate);
    let good = std::fs::read(host.path()).unwrap();
    let in_use: Vec<_> = (0..good.len()).filter(|&at| good[at] != 0).collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut found = 0;
    // The title and redb's own header come first.
    for &at in in_use
        .iter()
        .take(160)
        .chain(rng.clone().choose_multiple(&in_use, 60))
    {
        let mut bytes = good.clone();
        bytes[at] ^= 1 << rng.u8(..8);
        std::fs::write(host.path(), &bytes).unwrap();
        if let Ok(file) = StateFile::open(host.path()) {
            let rate = file
                .limiter("api", "9 in any 1day".parse().unwrap())
                .unwrap();
            assert!((0..300).all(|key| left(&rate, key) == 8), "at {at}");
        } else {
            assert!(std::fs::read(host.path()).unwrap() == bytes, "at {at}");
            found += 1;
        }
    }
    assert!(found > 50, "{found}");
}

#[test]
fn a_mistake_in_the_table_shows_a_right_one() {
    for field in [
        "path = weir.state",
        "path = ''",
        "path = '/var/lib/'",
        "file = 'x'",
        "",
    ] {
        let error = format!("[state]\n{field}")
            .parse::<LimitsConfig>()
            .unwrap_err();
        assert!(
            error.to_string().contains(r#"{ path = "weir.state" }"#),
            "{error}"
        );
    }
}

#[cfg(unix)]
#[tokio::test]
async fn a_file_that_is_deleted_while_in_use_is_reported() {
    let host = Host::new();
    let file = StateFile::open(host.path()).unwrap();
    file.flush().await.unwrap();
    std::fs::remove_file(host.path()).unwrap();
    let error = file.flush().await.unwrap_err().to_string();
    assert!(error.contains("deleted"), "{error}");
}

#[tokio::test]
async fn a_check_does_not_open_the_file() {
    let (host, file) = (Host::new(), "rate.a = { match = 'all', quota = '1/day' }");
    let check = || {
        let limits = Limits::new(host.config(file)).without_state_file();
        let _layer = limits.layer().unwrap();
        assert!(limits.warnings().is_empty() && limits.state_file().unwrap().is_none());
    };
    check();
    assert!(!host.path().exists());
    let _live = host.start(file);
    check();
}

#[test]
fn keys_are_not_stored_as_text_and_only_the_owner_can_read_the_file() {
    let host = Host::new();
    let keys = ["sk-12345", "sk-live-0123456789-0123456789"];
    let rate = host.limiter("9 in any 1day");
    for key in keys {
        rate.for_key(Key::new(key)).try_acquire(1).unwrap();
    }
    drop(rate);
    let bytes = std::fs::read(host.path()).unwrap();
    let has = |text: &str| {
        bytes
            .windows(text.len())
            .any(|bytes| bytes == text.as_bytes())
    };
    assert!(has("9 in any 1day") && !keys.iter().any(|key| has(&key[..6])));
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&host.path().metadata().unwrap()) & 0o777,
        0o600
    );
}

#[tokio::test(start_paused = true)]
async fn its_size_follows_the_live_keys() {
    let host = Host::new();
    let (file, rate) = open(&host.path(), "1000 in any 1h");
    let mut sizes = Vec::new();
    for _ in 0..12 {
        (0..20_000).for_each(|key| take(&rate, key, 1));
        file.flush().await.unwrap();
        sizes.push(size(&host));
        tokio::time::advance(secs(3000)).await;
    }
    assert!(sizes[11] <= 2 * sizes[5], "{sizes:?}");

    take(&rate, 1, 5);
    tokio::time::advance(secs(1000)).await;
    for _ in 0..4 {
        file.flush().await.unwrap();
    }
    assert!(
        size(&host) < 100_000 && sizes[11] > 1_000_000,
        "{} {sizes:?}",
        size(&host)
    );
    drop((file, rate));
    let rate = host.limiter("1000 in any 1h");
    assert_eq!((rate.snapshot().keys(), left(&rate, 1)), (1, 995));
}

#[tokio::test]
async fn a_limit_that_is_gone_leaves_the_file_when_its_counts_expire() {
    let host = Host::new();
    let rate = host.limiter("9 in any 2s");
    (0..20_000).for_each(|key| take(&rate, key, 1));
    drop(rate);
    assert!(size(&host) > 400_000);
    let _file = StateFile::open(host.path()).unwrap();
    eventually("the file shrinks", async || size(&host) < 100_000).await;
}
