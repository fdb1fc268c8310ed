//! Which settings go together. The builders and the limits file both check against this table.

use std::fmt;

/// A setting that rules some others out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Setting {
    Key,
    KeyByAddress,
    Only,
    Cost,
    Plan,
    Priority,
    Tenant,
    Wait,
    Backpressure,
    WithErrors,
    Typed,
    ReadRefusedBodies,
    OnRefusal,
    Headers,
    XHeaders,
    Settle,
    Outcome,
    ObeyRetryAfter,
    AdaptToRefusals,
    Adaptive,
    Shared,
    #[allow(dead_code, reason = "only the limits file can ask for a clash with it")]
    Reserved,
    #[allow(dead_code, reason = "only the limits file can ask for a clash with it")]
    FastClock,
    LockOut,
    Prefetch,
}

use Setting::*;

const ON_RESPONSE: &[Setting] = &[
    Headers,
    XHeaders,
    Settle,
    Outcome,
    ObeyRetryAfter,
    AdaptToRefusals,
];
const ON_REFUSAL: &[Setting] = &[OnRefusal, ReadRefusedBodies];

/// A setting, those that it rules out, and why.
const CONFLICTS: &[(Setting, &[Setting], &str)] = &[
    (
        Backpressure,
        &[Key, KeyByAddress, Priority, Tenant, Only, Cost, Plan],
        "`poll_ready` cannot see a request; use `.wait`",
    ),
    (Backpressure, &[Wait], "a request waits in one place"),
    (WithErrors, ON_RESPONSE, "the response need not be HTTP"),
    (
        WithErrors,
        ON_REFUSAL,
        "a refusal is either an error or a response",
    ),
    (
        Typed,
        ON_RESPONSE,
        "the response is not HTTP; give the hook after `.typed`",
    ),
    (
        Typed,
        ON_REFUSAL,
        "a refusal is either an error or a response",
    ),
    (
        Key,
        &[KeyByAddress],
        "a limit has one key, from code or from the limits file",
    ),
    (
        Adaptive,
        &[Key, KeyByAddress, Plan],
        "the limit is found for a whole service; use a tenant",
    ),
    (Adaptive, &[Shared], "each replica finds its limit alone"),
    (
        Shared,
        &[Priority, Tenant, Reserved],
        "replicas do not share a queue",
    ),
    (
        Shared,
        &[ObeyRetryAfter, AdaptToRefusals],
        "replicas do not share a pause or a pace",
    ),
    (
        Shared,
        &[FastClock],
        "a shared limit uses the clock of Redis",
    ),
    (
        Prefetch,
        &[LockOut],
        "tokens that are bought ahead would be spent during a lock-out",
    ),
];

impl Setting {
    /// What it is called in code, and the field that sets it in the limits file.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Key => (".key", "key"),
            KeyByAddress => (".key_by_address", "key"),
            Only => (".only", "only"),
            Cost => (".cost", "cost"),
            Plan => (".plan", "plans"),
            Priority => (".priority", "essential"),
            Tenant => (".tenant", "tenant"),
            Wait => (".wait", "wait"),
            Backpressure => (".backpressure", ""),
            WithErrors => (".with_errors", ""),
            Typed => (".typed", ""),
            ReadRefusedBodies => (".read_refused_bodies", ""),
            OnRefusal => (".on_refusal", ""),
            Headers => (".rate_limit_headers", "headers"),
            XHeaders => (".x_rate_limit_headers", "x_headers"),
            Settle => (".settle", "count"),
            Outcome => (".outcome", ""),
            ObeyRetryAfter => (".obey_retry_after", "obey_retry_after"),
            AdaptToRefusals => (".adapt_to_refusals", ""),
            Adaptive => ("adaptive", "limit"),
            Shared => ("a Redis limiter", "shared"),
            Reserved => (".reserved", "reserved"),
            FastClock => ("with_fast_clock", "fast_clock"),
            LockOut => (".lock_out", "lock"),
            Prefetch => (".prefetch", "prefetch"),
        }
    }

    #[cfg(feature = "config")]
    pub(crate) fn field(self) -> &'static str {
        self.names().1
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Settings(u32);

#[derive(Clone, Copy)]
pub(crate) struct Conflict {
    pub(crate) between: [Setting; 2],
    pub(crate) because: &'static str,
}

impl Settings {
    pub(crate) fn has(self, setting: Setting) -> bool {
        self.0 & 1 << setting as u32 != 0
    }

    pub(crate) fn with(self, setting: Setting) -> Self {
        Self(self.0 | 1 << setting as u32)
    }

    /// Both sets together, if nothing in them clashes.
    pub(crate) fn and(self, other: Self) -> Result<Self, Conflict> {
        // Most settings replace an earlier value, but for these it would be unclear what is meant.
        for setting in [Key, KeyByAddress, Only] {
            if self.has(setting) && other.has(setting) {
                let because = "it is already set, in code or in the limits file";
                return Err(Conflict {
                    between: [setting; 2],
                    because,
                });
            }
        }
        let all = Self(self.0 | other.0);
        for &(setting, excluded, because) in CONFLICTS.iter().filter(|row| all.has(row.0)) {
            if let Some(&clash) = excluded.iter().find(|&&other| all.has(other)) {
                return Err(Conflict {
                    between: [setting, clash],
                    because,
                });
            }
        }
        Ok(all)
    }
}

impl FromIterator<(bool, Setting)> for Settings {
    fn from_iter<I: IntoIterator<Item = (bool, Setting)>>(settings: I) -> Self {
        settings
            .into_iter()
            .filter(|&(used, _)| used)
            .fold(Self(0), |all, (_, one)| all.with(one))
    }
}

impl fmt::Display for Conflict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [one, other] = self.between.map(|setting| setting.names().0);
        write!(
            f,
            "`{one}` cannot be combined with `{other}`: {}",
            self.because
        )
    }
}
