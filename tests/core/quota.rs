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
fn spellings_of_other_products_and_of_price_lists_are_read() {
    let rows = [
        ("0.2/s", "1/5s"),
        (".5/s", "1/2s"),
        ("0,500/s", "1/2s"),
        ("0.17 per second", "17/100s burst 1"),
        ("0.003/s burst 5", "3/1000s burst 5"),
        ("2.5/s", "5/2s burst 2"),
        ("10.0/s", "10/s"),
        ("1,234.5/h", "2469/2h burst 1234"),
        ("1.000.000/day", "1000000/day"),
        ("10k/h", "10000/h"),
        ("1.5K / min burst 1k", "1500/min burst 1000"),
        ("1M/month", "1000000/month"),
        ("2 M input tokens/min", "2000000/min"),
        ("1 million API calls a month", "1000000/month"),
        ("10k/mo", "10000/month"),
        ("100 rps", "100/s"),
        ("100QPS, burst 10", "100/s burst 10"),
        ("9 msgs/s burst 2k tokens", "9/s burst 2000"),
        ("500 RPM", "500/min"),
        ("30k TPM", "30000/min"),
        ("1,000 RPD", "1000/day"),
        ("500 e-mails daily", "500/day"),
        ("30000 tokens per minute", "30000/min"),
        ("5 times a day", "5/day"),
        ("10r/s;", "10/s"),
        ("300 per 5.minutes", "300/5min"),
        ("25 per 1.hour", "25/h"),
        ("5 in 10 minutes", "5 in any 10min"),
        ("5 attempts within an hour", "5 in any 1h"),
        (
            "100/day;10/hour; 1 per minute",
            "100/day and 10/h and 1/min",
        ),
        ("10/s; burst=20; 1,000/h", "10/s burst 20 and 1000/h"),
        ("200 per day, 50 per hour", "200/day and 50/h"),
    ];
    for (text, clean) in rows {
        assert_eq!(text.parse::<Quota>(), Ok(clean.parse().unwrap()), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fraction_is_exact() {
    let rate = tower_weir::RateLimiter::new("0.3/s".parse().unwrap());
    let booked: Vec<_> = (0..=3000).map(|_| rate.reserve(1).unwrap()).collect();
    assert_eq!(booked[3000].delay(), secs(10_000));
}

#[test]
fn text_with_two_meanings_names_both() {
    let rows = [
        ("1.000/day", ["write 1000 ", "or 1 "]),
        ("2.500 per hour", ["write 2500 ", "or 2.5 "]),
        ("1.125/s", ["write 1125 ", "or 1.1250 "]),
        ("5/1M", ["\"min\"", "\"month\""]),
        ("10 MB/s", ["may be 10,", "multiply"]),
        ("1M per M", ["\"min\"", "\"month\""]),
    ];
    for (text, meanings) in rows {
        let error = text.parse::<Quota>().unwrap_err().to_string();
        assert!(meanings.iter().all(|one| error.contains(one)), "{error}");
    }
}

#[test]
fn a_word_that_may_change_the_number_is_never_taken_for_a_noun() {
    let counts = "10 MB,10kb,1 GiB,5 megabytes,1 MTok,10 kreq,10ktokens,2B,1 trillion,2 millions,3 dozen,\
        5 hundred thousand,1 Mio,1k k,1e3,2 x 5,5 万,\
        10 kilo bytes,10 kilo-bytes,10 k-tokens,10 kchars,10 megs,5 gigs,10 petabytes,5 mill,5 hundred-thousand,\
        20 percent,100 rps sustained,1000 monthly requests";
    for count in counts.split(',') {
        let error = format!("{count}/s").parse::<Quota>().unwrap_err();
        assert!(error.to_string().contains("ambiguous"), "{count}: {error}");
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
        ("1.5 in any 1s", "whole number"),
        ("1/s burst 1.5", "a burst is"),
        ("1./s", "not a number"),
        ("1.2.3/s", "whole number"),
        ("0.0001/year", "too fine"),
        ("0.00000000000000000001/s", "too many digits"),
        ("99999999999999999k/s", "too large"),
        ("10 rps per minute", "rps"),
        ("1000/h burst 10 per second", "a burst is"),
        ("1000/day burst 10 rps", "a burst is"),
        ("100/s burst 2 times", "a burst is"),
        ("10/s burst 5,100 rpm", "a burst is"),
        ("100 per user per minute", "user per minute"),
        ("100;w=60", "no period"),
        ("5-M", "no period"),
        ("1,5/s", "a fraction has a point"),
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
