use std::time::Duration;

use tower_weir::Quota;

use crate::support::*;

#[test]
fn text_as_people_type_it_means_the_same_as_clean_text() {
    let rows = [
        (
            Quota::per_second(100),
            &[
                "100/s",
                " 100 / S ",
                "100/sec",
                "100 per second",
                "100r/s",
                "100 req/s",
                "100/1s",
                "100\u{a0}a\tsecond",
            ][..],
        ),
        (
            Quota::per_second(100).burst(10),
            &[
                "100/s burst 10",
                "100/s, burst 10",
                "100/s; Burst=10",
                "100/s burst: 10\r\n",
            ],
        ),
        (
            Quota::per_minute(60),
            &[
                "60/min",
                "60/m",
                "60/minute",
                "60 requests per minute",
                "60/60s",
            ],
        ),
        (
            Quota::per_hour(1000),
            &["1000/h", "1,000/hour", "1_000/hr", "1 000 an hour"],
        ),
        (
            Quota::new(5, secs(10)),
            &["5/10s", "5 every 10 seconds", "5 per 10 s"],
        ),
        (Quota::new(2, ms(1500)), &["2/1.5s", "2/1500ms"]),
        (
            Quota::per_second(10).and(Quota::per_hour(1000)),
            &["10/s and 1000/h", "10 a second and 1,000 an hour"],
        ),
        (Quota::UNLIMITED, &["unlimited", "Unlimited "]),
    ];
    for (quota, spellings) in rows {
        for text in spellings {
            assert_eq!(text.parse(), Ok(quota), "{text:?}");
        }
    }
}

#[test]
fn bad_or_ambiguous_text_names_its_cause() {
    let rows = [
        ("", "no period"),
        ("100", "no period"),
        ("100/", "not a length of time"),
        ("100/10", "not a length of time"),
        ("100/fortnight", "fortnight"),
        ("100/0s", "zero"),
        ("100/M", "ambiguous"),
        ("-1/s", "whole number"),
        ("1.5/s", "whole number"),
        ("1,5/s", "whole number"),
        ("/s", "whole number"),
        ("99999999999999999999/s", "too large"),
        ("1/s burst", "burst"),
        ("1/s and 1/s and 1/s and 1/s and 1/s", "four"),
        (&"1".repeat(513), "512"),
    ];
    for (text, cause) in rows {
        let error = text.parse::<Quota>().unwrap_err().to_string();
        assert!(
            error.contains(cause) && error.contains("100/s") && !error.contains('\n'),
            "{text:?}: {error}"
        );
    }
    assert!(format!("{:512}", "1/s").parse::<Quota>().is_ok());
}

#[test]
fn display_round_trips() {
    assert_eq!(
        Quota::per_second(100).burst(10).to_string(),
        "100/s burst 10"
    );
    assert_eq!(Quota::new(5, secs(10)).to_string(), "5/10s");
    assert_eq!(Quota::per_minute(60).to_string(), "60/min");
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..5000 {
        let parts = rng.usize(..=4);
        let mut number = || rng.u64(..) >> rng.u32(..64);
        let quota = (0..parts).fold(Quota::UNLIMITED, |all, _| {
            let period = Duration::from_nanos(number().max(1))
                * [1, 1000, 1_000_000_000][number() as usize % 3];
            all.and(Quota::new(number(), period).burst(number()))
        });
        assert_eq!(quota.to_string().parse(), Ok(quota));
    }
}

#[test]
#[should_panic(expected = "period cannot be zero")]
fn a_period_of_zero_is_a_mistake() {
    let _ = Quota::new(1, Duration::ZERO);
}
