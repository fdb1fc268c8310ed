//! Nothing that an operator types panics or shows a password, and each mistake has its line.

use tower_weir::{Key, Limits, LimitsConfig};

use crate::load;

fn error_of(file: &str) -> String {
    file.parse()
        .and_then(|config| Limits::new(config).layer())
        .unwrap_err()
        .to_string()
}

#[test]
fn a_mistake_is_an_error_with_its_line_and_field() {
    let rows = [
        ("match = {}", "rate.a.match", "empty"),
        ("match = []", "rate.a.match", "empty"),
        ("match = { path = [] }", "rate.a.match", "empty list"),
        ("match = '/login'", "rate.a.match", "a table such as"),
        (
            "match = { path = '/users/:id' }",
            "rate.a.match.path",
            "{name}",
        ),
        (
            "match = { path = '/a/{*r}/b' }",
            "rate.a.match.path",
            "must come last",
        ),
        ("match = { paht = '/a' }", "rate.a.match", "unknown field"),
        (
            "match = { app = { usr = 'a' } }",
            "rate.a.match",
            "no value \"usr\"",
        ),
        (
            "key = 'app:user'\nmatch = 'all'",
            "rate.a.key",
            "no value \"user\"",
        ),
        (
            "key = 'param:id'\nmatch = { path = '/u/{name}' }",
            "rate.a.key",
            "parameter \"id\"",
        ),
        (
            "plans = { pro = 5 }\nplan = 'host'",
            "rate.a.plans.pro",
            "must be a quota",
        ),
        ("count = [16]", "rate.a.count", "by name"),
        (
            "billing_day = 'header:day'",
            "rate.a.billing_day",
            "calendar month",
        ),
        (
            "wait = '18446744073709551615s 1000ms'",
            "rate.a.wait",
            "not a time",
        ),
    ];
    for (fields, field, cause) in rows {
        let error = error_of(&format!("[rate.a]\nquota = '1/s'\n{fields}"));
        assert!(
            error.starts_with(&format!("line 3: {field}")) && error.contains(cause),
            "{error}"
        );
    }
}

#[test]
fn no_error_shows_a_password_or_more_than_a_line() {
    let url = "redis://:s3cret@host";
    let long = "x".repeat(5000);
    let files = [
        format!("redis = '{url}'"),
        format!("[redis]\nurl = 'redis://h'\ncluster = '{url}'"),
        format!("[redis]\nurl = 'redis://h'\non_failure = '{url}'"),
        format!("[redis]\n'{url}' = 1"),
        format!("[redis]\nurl = {{ env = '{url}' }}"),
        format!("[rate.a]\nshared = '{url}'"),
        format!("[rate.a]\nkey = '{url}'"),
        format!("[rate.a]\n{long} = 1"),
        format!("[rate.a]\nshadow = \"{long}\\n{long}\""),
    ];
    for file in files {
        let error = error_of(&file);
        assert!(
            !error.contains("s3cret") && !error.contains('\n') && error.len() < 900,
            "{error}"
        );
    }
}

#[test]
fn a_clash_between_the_file_and_the_code_is_an_error_at_start_and_on_reload() {
    let rate = |fields: &str| load(&format!("rate.x = {{ quota = '1/s', {fields} }}"));
    let errors = [
        rate("key = 'ip'").rate_with("x", |layer| drop(layer.key(|_| None))),
        rate("headers = true").rate_with("x", |layer| drop(layer.with_errors())),
        rate("only = '/a'").rate_with("x", |layer| drop(layer.backpressure(Default::default()))),
        rate("match = 'all'").rate_with("x", drop),
    ];
    for (error, field) in errors.into_iter().zip(["key", "headers", "only", "match"]) {
        assert!(
            error
                .unwrap_err()
                .to_string()
                .starts_with(&format!("line 1: rate.x.{field}"))
        );
    }
    let limits = load("bulkhead.x.limit = 4");
    let _layer = limits.bulkhead("x").unwrap().key(Key::from_host);
    assert!(
        limits
            .reload("bulkhead.x.limit = { min = 4, max = 9 }".parse().unwrap())
            .is_err()
    );
    assert_eq!(
        limits.limiter::<tower_weir::Bulkhead>("x").unwrap().limit(),
        4
    );
}

#[test]
fn a_file_that_was_valid_still_loads_but_gets_a_warning() {
    let config: LimitsConfig = "rate.a = { quota = '1/s', only = ['/users/:id', '/café', '/a#b'] }"
        .parse()
        .unwrap();
    assert_eq!(config.warnings().len(), 2);

    let limits = load("rate.a.quota = '1/s'");
    let _layer = limits.rate("a").unwrap();
    assert_eq!(limits.warnings(), [""; 0]);
    limits
        .reload(
            "rate.a.quota = '1/s'\nrate.emergency.quota = '1/s'"
                .parse()
                .unwrap(),
        )
        .unwrap();
    assert!(limits.warnings()[0].starts_with("line 2: rate.emergency"));
}

#[test]
fn a_limit_that_will_not_do_what_it_seems_to_gets_a_warning() {
    let essential = "[bulkhead.a]\nlimit = 8\nessential.path = '/pay'";
    let monthly = "[rate.a]\nplan = 'host'\nplans.pro = '9 per calendar month'\nquota = '1/s'";
    #[cfg(feature = "redis")]
    let redis = "[redis]\nurl = 'redis://127.0.0.1'";
    let rows = [
        (
            format!("{essential}\nmatch = 'all'"),
            Some("line 3: bulkhead.a.essential"),
        ),
        (
            format!("{essential}\nmatch = 'all'\nwait = '0s'"),
            Some("line 3: bulkhead.a.essential"),
        ),
        (format!("{essential}\nmatch = 'all'\nwait = '1s'"), None),
        (format!("{essential}\nmatch = 'all'\nreserved = 1"), None),
        (essential.into(), None),
        (monthly.into(), None),
        #[cfg(feature = "redis")]
        (format!("{monthly}\n{redis}"), Some("line 1: rate.a.shared")),
        #[cfg(feature = "redis")]
        (
            format!("{monthly}\nshared = true\n{redis}\nreplicas = 1"),
            None,
        ),
        #[cfg(feature = "redis")]
        (
            format!("{monthly}\nshared = true\n{redis}"),
            Some("line 6: redis.replicas"),
        ),
        (
            "bulkhead.a = { match = 'all', limit = 8, tenant = 'host' }".into(),
            None,
        ),
        (
            "rate.a = { match = 'all', quota = '5/h', lock = '1h' }".into(),
            Some("line 1: rate.a.lock"),
        ),
        (include_str!("../../examples/policy.toml").into(), None),
        (include_str!("../../examples/limits.toml").into(), None),
    ];
    for (file, start) in rows {
        let warnings = file.parse::<LimitsConfig>().unwrap().warnings();
        assert_eq!(
            warnings.len(),
            usize::from(start.is_some()),
            "{file}\n{warnings:?}"
        );
        assert!(
            warnings
                .iter()
                .zip(start)
                .all(|(w, start)| w.starts_with(start)),
            "{warnings:?}"
        );
    }
}

#[test]
fn the_example_for_a_reserve_that_is_too_large_is_one_that_loads() {
    let error = error_of("[bulkhead.a]\nlimit = { min = 4, max = 256 }\nreserved = 4");
    let example = error
        .split_once("(example: ")
        .unwrap()
        .1
        .trim_end_matches(')');
    let (reserved, limits) = example.split_once(", with ").expect(&error);
    for limit in limits.split(" or ") {
        format!("[bulkhead.a]\n{limit}\n{reserved}")
            .parse::<LimitsConfig>()
            .unwrap();
    }
}

/// The fuzz target `limits_file` does the same for longer.
#[test]
fn no_mutation_of_the_sample_panics() {
    let sample: Vec<char> = include_str!("../../examples/policy.toml")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| line.chars().chain(['\n']))
        .collect();
    let (running, mut rng, mut loaded) = (load(""), fastrand::Rng::with_seed(1), 0);
    let running = running.app_number("billing_day", |_| None);
    let _layer = running.layer().unwrap();
    for _ in 0..600 {
        let mut text = sample.clone();
        let (at, from) = (rng.usize(..text.len()), rng.usize(..text.len()));
        text[at] = [text[from], '0', '9', 'é', '{', '*', '%'][rng.usize(..7)];
        let config = String::from_iter(text).parse::<LimitsConfig>();
        loaded += u32::from(config.and_then(|config| running.reload(config)).is_ok());
    }
    assert!((50..550).contains(&loaded), "{loaded}");
}
