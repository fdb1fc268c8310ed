//! Calendar windows, in virtual time.

use std::time::UNIX_EPOCH;

use tokio::time::advance;
use tower::Layer;
use tower_weir::{Key, Quota, RateLayer, RateLimiter};

use crate::support::*;

/// 2027-01-31 at 23:59 UTC.
const END_OF_JANUARY: u64 = 1_801_439_940;

fn starting_at(quota: &str, unix: u64) -> RateLimiter {
    RateLimiter::with_start_time(quota.parse().unwrap(), UNIX_EPOCH + secs(unix))
}

#[test]
fn a_calendar_made_in_code_is_the_one_that_its_text_gives() {
    const MONTHLY: Quota = Quota::per_calendar_month(5);
    let rows = [
        (Quota::per_calendar_minute(5), "minute"),
        (Quota::per_calendar_hour(5), "hour"),
        (Quota::per_calendar_day(5), "day"),
        (Quota::per_calendar_week(5), "week"),
        (MONTHLY, "month"),
        (Quota::per_calendar_year(5), "year"),
    ];
    for (quota, unit) in rows {
        assert_eq!(Ok(quota), format!("5 per calendar {unit}").parse());
        assert_eq!(quota.in_time_zone("UTC"), Ok(quota));
        for zone in ["Europe/Berlin", " europe/BERLIN\n"] {
            let text = format!("9/s and 5 per calendar {unit} in Europe/Berlin");
            assert_eq!(
                Quota::per_second(9).and(quota).in_time_zone(zone),
                text.parse()
            );
        }
    }
    let error = |quota: Quota, zone| quota.in_time_zone(zone).unwrap_err().to_string();
    assert!(error(MONTHLY, "Berlin").contains("is not a time zone"));
    assert!(error(Quota::per_day(5), "Europe/Berlin").contains("per_calendar_day"));
    assert_eq!(
        Quota::UNLIMITED.in_time_zone("Asia/Tokyo"),
        Ok(Quota::UNLIMITED)
    );
}

#[tokio::test(start_paused = true)]
async fn a_count_that_is_set_ends_with_its_period() {
    let rate = starting_at("1000 per calendar month", END_OF_JANUARY);
    let acme = rate.for_key(Key::new("acme"));
    acme.set_used(2730);
    assert_eq!(
        acme.try_acquire(1).unwrap_err().retry_after(),
        Some(secs(60))
    );
    advance(secs(60)).await;
    assert_eq!(acme.usage()[0].used(), 0);
}

#[tokio::test(start_paused = true)]
async fn periods_start_when_pythons_zoneinfo_says() {
    let lines = include_str!("../data/calendar_starts.txt").lines();
    assert_eq!(lines.clone().count(), 54);
    for (period, starts) in lines.map(|line| line.split_once(": ").unwrap()) {
        let starts: Vec<u64> = starts
            .split(' ')
            .map(|start| start.parse().unwrap())
            .collect();
        for pair in starts.windows(2) {
            for now in [
                pair[0],
                pair[0] + 3599,
                pair[0].midpoint(pair[1]),
                pair[1] - 1,
            ] {
                let rate = starting_at(&format!("1 per calendar {period}"), now);
                rate.try_acquire(1).unwrap();
                let wait = rate.try_acquire(1).unwrap_err().retry_after();
                assert_eq!(wait, Some(secs(pair[1] - now)), "{period} at {now}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_hour_follows_a_zone_that_is_off_the_hour() {
    let rate = starting_at("1 per calendar hour in Asia/Kathmandu", END_OF_JANUARY);
    assert_eq!(rate.usage()[0].resets_in(), Some(secs(16 * 60)));
}

#[tokio::test(start_paused = true)]
async fn a_period_can_be_a_part_of_the_next_unit() {
    // Both are at 01:00 in Berlin, on the nights when its clocks go forward and back.
    let (spring, autumn) = (1_806_192_000, 1_824_937_200);
    let rows = [
        ("second", END_OF_JANUARY, 1),
        ("10 seconds", END_OF_JANUARY + 3, 7),
        ("5min", END_OF_JANUARY - 239, 299),
        ("20 minutes in Asia/Kathmandu", END_OF_JANUARY, 16 * 60),
        ("6 hours", END_OF_JANUARY + 60, 6 * 3600),
        ("6 hours in Europe/Berlin", spring, 4 * 3600),
        ("6 hours in Europe/Berlin", autumn, 6 * 3600),
    ];
    for (period, now, left) in rows {
        let rate = starting_at(&format!("3 per calendar {period}"), now);
        rate.try_acquire(3).unwrap();
        advance(secs(left) - ms(1)).await;
        assert_eq!(rate.available(), 0, "{period}");
        advance(ms(1)).await;
        assert_eq!(rate.available(), 3, "{period}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_refund_returns_only_to_the_period_that_was_charged() {
    let rate = starting_at("100 per calendar month", END_OF_JANUARY);
    let service = RateLayer::from(rate.clone())
        .cost(|_| 50)
        .settle(|_| Some(0))
        .layer(taking(secs(120)));
    let in_january = tokio::spawn(status(&service, get("/")));
    tokio::time::sleep(secs(90)).await;
    rate.try_acquire(70).unwrap();
    in_january.await.unwrap();
    assert_eq!(rate.available(), 30);
}

#[tokio::test(start_paused = true)]
async fn a_changed_billing_day_applies_from_the_next_period() {
    let (rate, day) = (starting_at("9 per calendar month", END_OF_JANUARY), 86_400);
    let from = |first| {
        rate.for_key(Key::new("acme"))
            .with_plan(rate.quota().billing_day(first))
    };
    from(10).try_acquire(9).unwrap();
    assert_eq!(
        from(3).try_acquire(1).unwrap_err().retry_after(),
        Some(secs(9 * day + 60))
    );
    advance(secs(9 * day + 60)).await;
    from(3).try_acquire(9).unwrap();
    assert_eq!(from(3).usage()[0].resets_in(), Some(secs(21 * day)));
}

#[test]
fn the_text_round_trips_and_mistakes_are_named() {
    let text = "4999 per calendar month from day 17 in Europe/Berlin and 10/s";
    assert_eq!(
        text.to_uppercase().parse::<Quota>().unwrap().to_string(),
        text
    );
    assert_eq!(
        "9/calendar day in UTC"
            .parse::<Quota>()
            .unwrap()
            .to_string(),
        "9 per calendar day"
    );
    for (period, clean) in [
        ("5m", "5 minutes"),
        ("5.minutes", "5 minutes"),
        ("24 h", "day"),
    ] {
        let quota: Quota = format!("9/calendar {period}").parse().unwrap();
        assert_eq!(quota.to_string(), format!("9 per calendar {clean}"));
    }
    let rows = [
        ("1 per calendar 7 minutes", "divide an hour"),
        ("1 per calendar 0 seconds", "divide a minute"),
        ("1 per calendar 2 days", "one unit"),
        ("0.5 per calendar day", "whole number"),
        ("1 per calendar day in Mars/Olympus", "time zone"),
        ("1 per calendar week from day 3", "only a calendar month"),
        ("1 per calendar month from day 32", "1 to 31"),
        ("1 per calendar fortnight", "minute, hour"),
    ];
    for (text, cause) in rows {
        assert!(
            text.parse::<Quota>()
                .unwrap_err()
                .to_string()
                .contains(cause),
            "{text}"
        );
    }
}

/// The database is chosen once in a process, so the test runs itself on a host that knows only one zone.
#[test]
fn a_zone_that_the_host_lacks_is_taken_from_the_bundled_ones() {
    if std::env::var_os("WEIR_FEW_ZONES").is_some() {
        "9 per calendar day in US/Eastern"
            .parse::<tower_weir::Quota>()
            .unwrap();
        return;
    }
    let zones = tempfile::tempdir().unwrap();
    std::fs::write(zones.path().join("Nowhere"), "TZif").unwrap();
    let child = std::process::Command::new(std::env::current_exe().unwrap())
        .arg("a_zone_that_the_host_lacks")
        .env("WEIR_FEW_ZONES", "1")
        .env("TZDIR", zones.path())
        .output();
    let printed = String::from_utf8(child.unwrap().stdout).unwrap();
    assert!(printed.contains("ok. 1 passed"), "{printed}");
}
