//! Random limits files, with ordinary and extreme values.

use fastrand::Rng;

/// The size of `bulkhead.guard`.
pub const GUARD: u64 = 6;
/// The count of `rate.ledger`, which no run can use up.
pub const LEDGER: u64 = 1_000_000_000;

const QUOTAS: &[&str] = &[
    "'200/s burst 5'",
    "'1000/s'",
    "'50000/s burst 1000'",
    "'8 in any 20ms'",
    "'100 in any 300ms'",
    "'300/s burst 9 and 40 in any 100ms'",
    "'500 per calendar minute'",
    "'900 per calendar month from day 31 in Pacific/Apia'",
    "'unlimited'",
    "'0/s'",
    "'0 in any 1s'",
    "'1 in any 1ns'",
    "'50 in any 999999years'",
    "'50/999999years'",
    "'18446744073709551615/ns'",
    "'18446744073709551615/999999years'",
    "'18446744073709551615 in any 1s'",
    "'18446744073709551615 per calendar year'",
];
const SLOTS: &[&str] = &["0", "1", "3", "8", "8", "9223372036854775807"];
const TIMES: &[&str] = &["'1ns'", "'3ms'", "'40ms'", "'1s'", "'forever'"];
const SIZES: &[&str] = &["1", "2", "50", "9223372036854775807"];

pub fn pick<'a>(rng: &mut Rng, values: &[&'a str]) -> &'a str {
    values[rng.usize(..values.len())]
}

struct Table<'a> {
    rng: &'a mut Rng,
    text: String,
}

impl Table<'_> {
    fn set(&mut self, field: &str, values: &[&str]) {
        self.text += &format!("{field} = {}\n", pick(self.rng, values));
    }

    /// Sets the field one time in `odds`, and returns whether it did.
    fn maybe(&mut self, odds: u8, field: &str, values: &[&str]) -> bool {
        let is_set = self.rng.u8(..odds) == 0;
        if is_set {
            self.set(field, values);
        }
        is_set
    }

    fn any_limit(&mut self) {
        self.set(
            "match",
            &[
                "'all'",
                "{ path = '/a' }",
                "{ path = '/b' }",
                "{ app.plan = 'pro' }",
            ],
        );
        self.maybe(4, "except", &["{ app.user = '1' }"]);
        self.maybe(2, "cost", &["'app:tokens'", "'app:tokens'", "0", "2"]);
        self.maybe(2, "wait", TIMES);
        self.maybe(3, "max_queue", &["0", "1", "5", "9223372036854775807"]);
        self.maybe(8, "shadow", &["true"]);
        self.maybe(3, "handle", &["true"]);
    }

    fn keys_and_plans(&mut self, is_keyed: bool, allowances: &[&str]) {
        if is_keyed {
            self.set(
                "key",
                &[
                    "'app:user'",
                    "'app:user'",
                    "'app:user'",
                    "['ip', 'app:user']",
                ],
            );
            self.maybe(2, "max_keys", SIZES);
            self.maybe(2, "show_keys", &["true"]);
        }
        if self.maybe(2, "plan", &["'app:plan'"]) {
            self.set("plans.pro", allowances);
            self.set("plans.max", &["'unlimited'"]);
        }
    }

    fn rate(&mut self, is_keyed: bool, is_shared: bool) {
        self.set("quota", QUOTAS);
        if self.text.contains("month") {
            self.set("billing_day", &["'app:day'"]);
        }
        self.keys_and_plans(is_keyed, QUOTAS);
        self.maybe(3, "count", &["401", "'2xx'"]);
        self.maybe(2, "headers", &["true"]);
        self.maybe(4, "x_headers", &["true"]);
        let locks = self.maybe(4, "lock", TIMES);
        if !is_shared {
            self.maybe(4, "obey_retry_after", TIMES);
            self.maybe(4, "obey_remaining", TIMES);
        } else if !locks && !self.text.contains(" in any ") && !self.text.contains("calendar") {
            self.set("prefetch", &["'1ns'", "'50ms'", "'10s'"]);
        }
    }

    fn bulkhead(&mut self, is_keyed: bool, is_shared: bool) {
        let ranges = [
            "{ min = 2, max = 9 }",
            "{ min = 2, max = 9223372036854775807 }",
        ];
        if is_keyed || is_shared || !self.maybe(2, "limit", &ranges) {
            self.set("limit", SLOTS);
            self.keys_and_plans(is_keyed, SLOTS);
        }
        if !is_shared {
            self.maybe(4, "reserved", &["1"]);
            self.maybe(2, "essential", &["{ app.user = '2' }"]);
            self.maybe(2, "optional", &["{ app.user = '3' }"]);
            self.maybe(2, "tenant", &["'app:day'"]);
        }
    }
}

/// Every file has the same `rate.ledger` and `bulkhead.guard`, among others that come and go. With a
/// `redis` URL, half of the others are shared. A few files contradict themselves.
pub fn random(rng: &mut Rng, redis: Option<&str>) -> String {
    let mut file = format!(
        "requests.block.app.user = '0'
        [rate.ledger]
        match = 'all'
        quota = '{LEDGER} in any 100years'
        cost = 3
        handle = true
        [bulkhead.guard]
        match = 'all'
        limit = {GUARD}
        wait = '20ms'\n"
    );
    if let Some(url) = redis {
        file += &format!("[redis]\nurl = '{url}'\nlease = '500ms'\n");
    }
    for (kind, n) in ["rate", "bulkhead"]
        .into_iter()
        .flat_map(|kind| (0..4).map(move |n| (kind, n)))
    {
        if rng.bool() {
            continue;
        }
        let (is_keyed, is_shared) = (n % 2 == 0, n >= 2 && redis.is_some());
        let mut table = Table {
            rng,
            text: format!("[{kind}.n{n}]\nshared = {is_shared}\n"),
        };
        table.any_limit();
        if is_shared {
            table.set("on_failure", &["'local'", "'local'", "'allow'", "'refuse'"]);
        }
        match kind {
            "rate" => table.rate(is_keyed, is_shared),
            _ => table.bulkhead(is_keyed, is_shared),
        }
        file += &table.text;
    }
    file
}
