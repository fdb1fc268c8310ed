use std::net::SocketAddr;

use tower::Layer;
use tower_weir::{Limits, LimitsConfig};

use crate::support::*;

fn load(text: impl AsRef<[u8]>) -> Result<Limits, String> {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.toml");
    std::fs::write(&path, text).unwrap();
    LimitsConfig::load(path)
        .map(Limits::new)
        .map_err(|error| error.to_string())
}

#[test]
fn the_sample_loads_as_editors_save_it() {
    let sample = include_str!("../../examples/limits.toml");
    let windows = format!("\u{feff}{}", sample.trim_end().replace('\n', "\r\n"));
    for text in [sample, &windows, &sample.replace(" = ", "\t=\t")] {
        let limits = load(text).unwrap();
        assert_eq!(
            (
                limits.rate("api").unwrap().snapshot().limit(),
                limits.bulkhead("search").unwrap().snapshot().limit()
            ),
            (10, 8)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn values_are_read_as_people_type_them() {
    let keyed = |i: usize| {
        let mut req = with_headers(
            "/a",
            &[
                ("x-api-key", ["a", "b"][i % 2]),
                ("x-real-ip", ["2001:db8::1", "2001:db8::2"][i % 2]),
            ],
        );
        req.extensions_mut()
            .insert(SocketAddr::from(([10, 0, 0, 1], 1)));
        req
    };
    let rows = [
        ("quota = '10/s'", 10),
        ("quota = ['10/s']", 10),
        ("quota = ['10 per second', '4/hour']", 4),
        ("quota = '10/s'\nwait = '200 MS'", 12),
        ("quota = '10/s'\nwait = '0.5s'", 15),
        ("quota = '10/s'\nwait = '0'", 10),
        ("quota = '10/s'\nwait = 'forever'\nmax_queue = 7", 17),
        ("quota = '10/s'\nkey = 'Header: X-API-Key'", 20),
        ("quota = '10/s'\nkey = ' IP '\ntrusted_proxies = []", 10),
        (
            "quota = '10/s'\nkey = 'ip'\ntrusted_proxies = '::1, 10.0.0.1'\nforwarded_header = 'X-Real-IP'\nipv6_prefix = 128",
            20,
        ),
        ("quota = '10/s'\nonly = '/b'", 30),
        ("quota = '10/s'\nshadow = true", 30),
    ];
    for (fields, passes) in rows {
        let service = load(format!("[rate.api]\n{fields}"))
            .unwrap()
            .rate("api")
            .unwrap()
            .layer(hello());
        assert_eq!(passing(&service, 30, keyed).await, passes, "{fields}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_follows_a_count_for_as_long_as_the_file_says() {
    let limits = load("rate.api = { quota = '9/s', obey_remaining = '2s' }").unwrap();
    let client = limits.rate("api").unwrap().layer(mirror());
    send(
        &client,
        with_headers("/200", &[("ratelimit", "api;a=0;w=60")]),
    )
    .await;
    let refusal = send(&client, get("/200")).await;
    assert_eq!(header(&refusal, "retry-after"), Some("2"));
}

#[tokio::test(start_paused = true)]
async fn the_other_fields_reach_their_layers() {
    let limits = load(
        "rate.api = { quota = '9/s', headers = true, x_headers = true, obey_retry_after = '2s', handle = true }
         bulkhead.db = { limit = { min = 3, max = 3 }, reserved = 1 }",
    );
    let limits = limits.unwrap();
    let service = limits.rate("api").unwrap().layer(handler(async |req| {
        assert!(req.extensions().get::<tower_weir::Charge>().is_some());
        http::Response::builder()
            .status(503)
            .header("retry-after", 60)
            .body("".into())
            .unwrap()
    }));
    let response = send(&service, get("/")).await;
    assert_eq!(
        (
            header(&response, "ratelimit-policy"),
            header(&response, "x-ratelimit-limit")
        ),
        (Some(r#""api";q=9;w=1"#), Some("9"))
    );
    assert_eq!(
        header(&send(&service, get("/")).await, "retry-after"),
        Some("2")
    );
    assert_eq!(
        passing(
            &limits.bulkhead("db").unwrap().layer(taking(ms(1))),
            9,
            |_| get("/")
        )
        .await,
        2
    );
}

#[test]
fn an_error_names_the_file_the_line_the_field_and_a_right_value() {
    let rate = |fields: &str| format!("[rate.api]\nquota = '1/s'\n{fields}");
    let bulkhead = |fields: &str| format!("\n[bulkhead.db]\n{fields}");
    let rows = [
        (rate("max_queu = 10"), 3, &["max_queu", "`max_queue`"][..]),
        ("\n[rates.api]".into(), 2, &["rates", "`rate`"]),
        (
            "[rate]\nquota = '1/s'".into(),
            2,
            &["rate.quota", "[rate.api]"],
        ),
        (
            "[rate.api]\nquota = 100".into(),
            2,
            &["rate.api.quota", r#"quota = "100/s"#],
        ),
        (
            "[rate.api]\nquota = '100/x'".into(),
            2,
            &["rate.api.quota", "period", "100/s"],
        ),
        (
            "[rate.api]\nquota = 100/s".into(),
            2,
            &["quota", r#"quota = "100/s"#],
        ),
        ("[rate.api]\nquota = []".into(), 2, &["one to four"]),
        ("[rate.api]".into(), 1, &["rate.api.quota", "100/s"]),
        ("[rate.'é']\nquota = '1/s'".into(), 1, &["ASCII"]),
        (rate("quota = '2/s'"), 3, &["duplicate"]),
        (
            rate("burst = 10"),
            3,
            &["burst", r#"quota = "100/s burst 10""#],
        ),
        (rate("wait = 50"), 3, &["rate.api.wait", r#"wait = "50ms""#]),
        (rate("wait = '50'"), 3, &["unit", r#"wait = "50ms""#]),
        (rate("wait = '5M'"), 3, &["ambiguous"]),
        (rate("max_queue = -1"), 3, &["max_queue = 1000"]),
        (rate("shadow = 'yes'"), 3, &["shadow = false"]),
        (rate("key = 'x-api-key'"), 3, &["header:x-api-key"]),
        (rate("key = 'header:a b'"), 3, &["not a header's name"]),
        (
            rate("key = 'ip'\ntrusted_proxies = ['10.0.0.0/33']"),
            4,
            &["trusted_proxies", "10.0.0.0/8"],
        ),
        (
            rate("trusted_proxies = ['10.0.0.0/8']"),
            3,
            &["trusted_proxies", r#"key = "ip""#],
        ),
        (
            rate("key = 'ip'\nforwarded_header = 'forwarded'"),
            4,
            &["trusted_proxies"],
        ),
        (rate("key = 'ip'\nipv6_prefix = 129"), 4, &["128"]),
        (rate("only = ['search']"), 3, &["/search"]),
        (rate("limit = 5"), 3, &["[bulkhead.*]"]),
        (rate("shared = true"), 3, &["shared", "[redis]"]),
        (bulkhead("limit = -1"), 3, &["negative", "limit = 8"]),
        (
            bulkhead("limit = { min = 9, max = 4 }"),
            3,
            &["`min`", "`max`"],
        ),
        (
            bulkhead("limit = { min = 1, max = 4, start = 2 }"),
            3,
            &["start"],
        ),
        (
            bulkhead("limit = { min = 1, max = 4 }\nkey = 'ip'"),
            4,
            &["bulkhead.db.key", "adaptive"],
        ),
        (
            bulkhead("limit = { min = 1, max = 4 }\nshared = true"),
            4,
            &["bulkhead.db.shared", "adaptive"],
        ),
        (
            bulkhead("limit = 4\nreserved = 5"),
            4,
            &["reserved", "`limit`"],
        ),
        (bulkhead("limit = 4\nheaders = true"), 4, &["[rate.*]"]),
        #[cfg(feature = "redis")]
        (
            "[redis]\nurl = 'redis://:s3cret@host:port'".into(),
            2,
            &["redis.url", "redis://"],
        ),
        #[cfg(feature = "redis")]
        ("[redis]\nurl = redis://:s3cret@host".into(), 2, &["url"]),
        #[cfg(feature = "redis")]
        (
            "[redis]\nurl = 'redis://host'\ntimeout = '0s'".into(),
            3,
            &["redis.timeout"],
        ),
        #[cfg(feature = "redis")]
        (
            "[redis]\nurl = 'redis://host'\non_failure = 'open'".into(),
            3,
            &["allow"],
        ),
        #[cfg(feature = "redis")]
        (
            "redis.url = 'redis://host'\n[rate.a]\nshared = true\nquota = '9000000000000000/day'"
                .into(),
            4,
            &["exactly"],
        ),
    ];
    for (text, line, phrases) in rows {
        let error = load(&text).unwrap_err();
        assert!(
            error.contains(&format!("limits.toml, line {line}: ")),
            "{text}\n{error}"
        );
        assert!(
            phrases.iter().all(|phrase| error.contains(phrase)),
            "{text}\n{error}"
        );
        assert!(
            !error.contains("s3cret") && !error.contains('\n'),
            "{error}"
        );
    }
}

#[test]
fn a_file_that_cannot_be_read_says_why() {
    assert!(load("#".repeat(2 << 20)).unwrap_err().contains("1 MiB"));
    assert!(load("é".repeat(1 << 20)).unwrap_err().contains("1 MiB"));
    assert!(load(b"\xff\xfe[\0").unwrap_err().contains("UTF-8"));
    assert!(
        LimitsConfig::load("missing.toml")
            .unwrap_err()
            .to_string()
            .starts_with("missing.toml: ")
    );
}

#[test]
fn an_unknown_name_lists_the_known_ones() {
    let error = load("rate.api.quota = '1/s'\nbulkhead.db.limit = 1")
        .unwrap()
        .rate("db")
        .unwrap_err()
        .to_string();
    assert_eq!(
        error,
        "there is no [rate.db]; the known limits are: [rate.api], [bulkhead.db]"
    );
}

#[test]
fn it_nests_in_other_formats_and_is_checked_there_too() {
    #[derive(Debug, serde::Deserialize)]
    struct Settings {
        limits: LimitsConfig,
    }
    let settings: Settings =
        serde_json::from_str(r#"{"limits": {"bulkhead": {"db": {"limit": 3}}}}"#).unwrap();
    assert_eq!(
        Limits::new(settings.limits)
            .bulkhead("db")
            .unwrap()
            .snapshot()
            .limit(),
        3
    );
    let error =
        toml::from_str::<Settings>("[limits.rate.api]\nquota = '1/s'\nshared = true").unwrap_err();
    assert!(error.to_string().contains("rate.api.shared"));
}
