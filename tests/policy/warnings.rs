//! What a file may say, but probably does not mean.

use tower_weir::LimitsConfig;

use crate::load;

/// Each row is a file, and the parts of its one warning. With no parts, it has no warning.
#[track_caller]
fn assert_warnings(rows: &[(&str, &[&str])]) {
    for (file, parts) in rows {
        let warnings = file.parse::<LimitsConfig>().unwrap().warnings();
        let expected = usize::from(!parts.is_empty());
        assert_eq!(warnings.len(), expected, "{file}\n{warnings:?}");
        for part in *parts {
            assert!(warnings[0].contains(part), "{part:?} in {warnings:?}");
        }
    }
}

#[test]
fn a_value_that_looks_like_a_pattern() {
    let block = |field: &str, value: &str| format!("requests.block.{field} = '{value}'");
    let warning = &["line 1: requests.block", "whole", "contains = "][..];
    assert_warnings(&[
        (&block("header.user-agent", "*Spider*"), warning),
        (&block("header.user-agent", "~*spider"), warning),
        (&block("header.user-agent", ".*Spider.*"), warning),
        (&block("header.user-agent", "^curl"), warning),
        (&block("header.x-api-key", "*"), warning),
        (&block("header.content-type", "image/*"), warning),
        (&block("header.accept", "*json*"), warning),
        (&block("app.user", "bot-*"), warning),
        (&block("header.host", "*.example.com"), warning),
        (
            &block("contains.'header:user-agent'", "*bot*"),
            &["as it is written"],
        ),
        (&block("contains.'header:user-agent'", "bot"), &[]),
        (&block("host", "*.example.com"), &[]),
        (&block("header.accept", "*/*"), &[]),
        (&block("header.accept", "text/*, */*;q=0.8"), &[]),
        (&block("header.if-none-match", "*"), &[]),
        (&block("header.user-agent", "curl/8.1"), &[]),
        (
            "rate.a = { key = 'app:user', quota = '1/s', overrides.'bot-*' = '9/s' }",
            &["rate.a.overrides", "whole"],
        ),
    ]);
}

#[test]
fn a_path_that_ends_in_a_slash() {
    let limit = |paths: &str| format!("rate.a = {{ match.path = {paths}, quota = '1/s' }}");
    assert_warnings(&[
        (&limit("'/api/'"), &["rate.a.match", "/api/{*rest}"]),
        ("requests.exempt.path = '/static/'", &["/static/{*rest}"]),
        (&limit("['/api/', '/api/{*rest}']"), &[]),
        (&limit("['/api/', '/api']"), &[]),
        (&limit("'/'"), &[]),
    ]);
}

#[test]
fn a_routes_larger_limit_under_a_smaller_one_for_all() {
    let file = |all: &str, route: &str| {
        format!(
            "rate.default = {{ match = 'all', quota = '100/12h', {all} }}
            rate.polling = {{ match.path = '/unseen', key = 'ip', quota = '{route}' }}"
        )
    };
    let warning = &["line 2: rate.polling.quota", "rate.default", "except"][..];
    assert_warnings(&[
        (&file("key = 'ip'", "25000/12h"), warning),
        (&file("max_keys = 9", "25000/12h"), warning),
        (&file("key = 'ip'", "10/12h"), &[]),
        (&file("key = 'ip'", "10/s"), &[]),
        (&file("key = 'app:user'", "25000/12h"), &[]),
        (&file("key = 'ip', shadow = true", "25000/12h"), &[]),
        (&file("key = 'ip', count = 401", "25000/12h"), &[]),
        (&file("except.path = '/unseen'", "25000/12h"), &[]),
        (
            "rate.guests = { match.lacks = 'cookie:id', quota = '1/s' }
            rate.users = { match = { has = 'cookie:id', path = '/x' }, quota = '9/s' }",
            &[],
        ),
        (
            "rate.sites = { match.host = '*.example.com', quota = '1/s' }
            rate.api = { match.host = 'api.example.com', quota = '9/s' }",
            &["rate.api.quota", "rate.sites"],
        ),
        (
            "bulkhead.all = { match = 'all', limit = 8 }
            bulkhead.pay = { match.path = '/pay', limit = 20 }",
            &["bulkhead.pay.limit", "bulkhead.all"],
        ),
    ]);
}

#[test]
fn a_bucket_for_a_month() {
    let limit = |quota: &str| format!("rate.a.quota = '{quota}'");
    assert_warnings(&[
        (
            &limit("1000 per month"),
            &["rate.a.quota", "1000 per calendar month"],
        ),
        (&limit("9/s and 5/year"), &["5 per calendar year"]),
        (
            "rate.a = { quota = '1/s', plan = 'host', plans.pro = '9/month' }",
            &["rate.a.plans.pro", "9 per calendar month"],
        ),
        (&limit("1000 per calendar month"), &["a restart forgets"]),
        (&limit("1000/30d"), &[]),
        (&limit("1000/day"), &[]),
    ]);
}

#[test]
fn plans_without_a_key() {
    let bulkhead = "[bulkhead.a]\nmatch = 'all'\nlimit = 16\nplan = 'app:plan'\nplans.pro = 16";
    let rate = "[rate.a]\nquota = '1/s'\nplan = 'app:plan'\nplans.pro = '9/s'";
    assert_warnings(&[
        (
            &format!("{bulkhead}\ntenant = 'app:user'"),
            &["bulkhead.a.plans", "`key`", "`tenant_weights`"],
        ),
        (&format!("{bulkhead}\nkey = 'app:user'"), &[]),
        (
            &format!("{rate}\nmatch = 'all'"),
            &["rate.a.plans", "`key`"],
        ),
        // Code may add the key.
        (rate, &[]),
    ]);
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
        (monthly.into(), Some("line 1: rate.a: a restart forgets")),
        (
            "rate.a.quota = '9 per calendar day'".into(),
            Some("line 1: rate.a: a restart forgets"),
        ),
        ("rate.a.quota = '9 per calendar 12 hours'".into(), None),
        #[cfg(feature = "state")]
        (format!("state.path = 'x'\n{monthly}"), None),
        #[cfg(all(feature = "state", feature = "redis"))]
        (
            format!("state.path = 'x'\n{monthly}\n{redis}"),
            Some("line 2: rate.a.shared"),
        ),
        #[cfg(feature = "redis")]
        (format!("{monthly}\n{redis}"), Some("line 1: rate.a.shared")),
        #[cfg(feature = "redis")]
        (format!("{monthly}\nshared = true\n{redis}"), None),
        (
            "bulkhead.a = { match = 'all', limit = 8, tenant = 'host' }".into(),
            None,
        ),
        (
            "rate.a = { match = 'all', quota = '5/h', lock = '1h' }".into(),
            Some("line 1: rate.a.lock"),
        ),
        #[cfg(feature = "state")]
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
fn a_warning_is_logged_so_it_never_shows_a_key() {
    let keyed = "[rate.a]\nmatch = 'all'\nquota = '1/s'\nkey = 'header:authorization'";
    let files = [
        format!("{keyed}\n[rate.a.overrides]\n'Bearer s3cret' = '20 per month'"),
        format!("{keyed}\n[rate.a.overrides]\n'Bearer s3cret*' = '2/s'"),
        format!("{keyed}\n\nexcept.header.authorization = 'Bearer s3cret*'"),
    ];
    for file in files {
        let warning = file.parse::<LimitsConfig>().unwrap().warnings().concat();
        assert!(warning.starts_with("line 6: rate.a."), "{warning}");
        assert!(!warning.contains("s3cret"), "{warning}");
    }
}

#[test]
fn an_error_is_logged_so_it_never_shows_a_key() {
    let rows = [
        ("'header:x-api-key'", "s3cret = 5"),
        ("'header:x-api-key'", "s3cret = 'soon'"),
        ("'header:x-api-key'", "s3cret = true"),
        ("'header:x-api-key'", "key.s3cret = '9/s'"),
        ("['ip', 'header:x-api-key']", "s3cret = '9/s'"),
        ("['ip', 'header:x-api-key']", "'s3cret, 10.0.0.1' = '9/s'"),
    ];
    for (key, entry) in rows {
        let file = format!("[rate.a]\nquota = '1/s'\nkey = {key}\n[rate.a.overrides]\n{entry}");
        let error = file.parse::<LimitsConfig>().unwrap_err().to_string();
        assert!(error.starts_with("line 5: rate.a.overrides"), "{error}");
        assert!(!error.contains("s3cret"), "{error}");
    }
}

#[test]
fn a_bucket_can_fill_a_window_that_is_larger_than_its_count() {
    let file = |window: u64| {
        format!(
            "rate.all = {{ match = 'all', quota = '100/min' }}
            rate.b = {{ match.path = '/x', quota = '{window} in any 1min' }}"
        )
    };
    assert_warnings(&[(&file(150), &[]), (&file(250), &["never be reached"])]);
}
