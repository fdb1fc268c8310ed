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
fn a_number_or_a_switch_in_quotes_is_read_as_one_without() {
    let file = "
        requests = { ipv6_prefix = <64>, proxy_hops = <1> }
        redis = { url = 'redis://127.0.0.1', replicas = <3>, cluster = <false> }
        rate.a = { quota = '1/s', headers = <true>, max_keys = <1_000>, max_queue = <5> }
        bulkhead.b = { limit = { min = <4>, max = <9> }, reserved = <1>, shadow = <false> }
        [bulkhead.c]
        limit = <8>
        plan = 'host'
        plans.pro = <3>
        tenant_weights.pro = <2>";
    let file = file
        .lines()
        .filter(|line| cfg!(feature = "redis") || !line.contains("redis"));
    let file = file.collect::<Vec<_>>().join("\n");
    for quote in ["", "'"] {
        let limits = load(&file.replace(['<', '>'], quote));
        assert_eq!(
            limits.limiter::<tower_weir::Bulkhead>("c").unwrap().limit(),
            8
        );
    }
    for (field, cause) in [
        ("limit = '8.5'", "whole number"),
        ("limit = '1,5'", "whole number"),
        ("max_queue = 'many'", "whole number"),
        ("ipv6_prefix = '300'", "too large"),
        ("shadow = 'maybe'", "true or false"),
    ] {
        let error = error_of(&format!("bulkhead.a.{field}"));
        assert!(error.contains(cause), "{error}");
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
#[cfg(feature = "state")]
#[test]
fn no_mutation_of_the_sample_panics() {
    let sample: Vec<char> = include_str!("../../examples/policy.toml")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .flat_map(|line| line.chars().chain(['\n']))
        .collect();
    let (running, mut rng, mut loaded) = (load(""), fastrand::Rng::with_seed(1), 0);
    let running = running
        .app_number("billing_day", |_| None)
        .without_state_file();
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
