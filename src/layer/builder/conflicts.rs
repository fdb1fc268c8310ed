//! Which settings go together. The builders and the limits file both check against this table.

use std::fmt;

/// A setting that rules some others out.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Setting {
    Key,
    KeyByAddress,
    Only,
    Except,
    Cost,
    CostByBody,
    Plan,
    Priority,
    Tenant,
    TenantWeight,
    StallTimeout,
    Handle,
    Backpressure,
    WithErrors,
    Typed,
    OnRefusal,
    Headers,
    XHeaders,
    UsageHeaders,
    Settle,
    Count,
    Outcome,
    ObeyRetryAfter,
    ObeyRemaining,
    AdaptToRefusals,
    Adaptive,
    Shared,
    #[allow(dead_code, reason = "only the limits file can ask for a clash with it")]
    Reserved,
    LockOut,
    Prefetch,
}

use Setting::*;

pub(crate) const READ_REQUESTS: &[Setting] = &[
    Key,
    KeyByAddress,
    Only,
    Except,
    Cost,
    CostByBody,
    Plan,
    Priority,
    Tenant,
    TenantWeight,
];
const NEED_RESPONSES: &[Setting] = &[
    StallTimeout,
    Handle,
    OnRefusal,
    Headers,
    XHeaders,
    UsageHeaders,
    Settle,
    Count,
    Outcome,
    ObeyRetryAfter,
    ObeyRemaining,
    AdaptToRefusals,
];

/// A setting, those that it rules out, and why.
const CONFLICTS: &[(Setting, &[Setting], &str)] = &[
    (
        Backpressure,
        READ_REQUESTS,
        "`poll_ready` cannot see a request; use `.wait`",
    ),
    (
        WithErrors,
        READ_REQUESTS,
        "the request need not be HTTP; use `.typed` and the hooks of the typed layer",
    ),
    (WithErrors, NEED_RESPONSES, "the response need not be HTTP"),
    (
        Typed,
        READ_REQUESTS,
        "the request is not HTTP; use the hooks of the typed layer",
    ),
    (
        Typed,
        NEED_RESPONSES,
        "the response is not HTTP; use the hooks of the typed layer",
    ),
    (
        Adaptive,
        &[Key, KeyByAddress, Plan],
        "the limit is found for a whole service; use a tenant",
    ),
    (Adaptive, &[Shared], "each replica finds its limit alone"),
    (
        Shared,
        &[Reserved],
        "Redis does not know the class of a slot",
    ),
    (Shared, &[AdaptToRefusals], "replicas do not share a pace"),
    (
        Shared,
        &[ObeyRemaining],
        "each replica knows only its own calls in flight; join a local rate limit that obeys the count",
    ),
    (
        Shared,
        &[CostByBody],
        "a body cannot wait for Redis as it grows, and memory is each replica's own",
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
            Except => (".except", "except"),
            Cost => (".cost", "cost"),
            CostByBody => (".cost_by_body", "cost"),
            TenantWeight => (".tenant_weight", "tenant_weights"),
            StallTimeout => (".stall_timeout", "stall_timeout"),
            Plan => (".plan", "plans"),
            Priority => (".priority", "essential"),
            Tenant => (".tenant", "tenant"),
            Handle => (".with_handle", "handle"),
            Backpressure => (".backpressure", ""),
            WithErrors => (".with_errors", ""),
            Typed => (".typed", ""),
            OnRefusal => (".on_refusal", ""),
            Headers => (".rate_limit_headers", "headers"),
            XHeaders => (".x_rate_limit_headers", "x_headers"),
            UsageHeaders => (".usage_headers", ""),
            Settle => (".settle", ""),
            Count => (".count", "count"),
            Outcome => (".outcome", ""),
            ObeyRetryAfter => (".obey_retry_after", "obey_retry_after"),
            ObeyRemaining => (".obey_remaining", "obey_remaining"),
            AdaptToRefusals => (".adapt_to_refusals", ""),
            Adaptive => ("adaptive", "limit"),
            Shared => ("a Redis limiter", "shared"),
            Reserved => (".reserved", "reserved"),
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
    #[inline]
    pub(crate) fn has(self, setting: Setting) -> bool {
        self.0 & 1 << setting as u32 != 0
    }

    #[inline]
    pub(crate) fn with(self, setting: Setting) -> Self {
        Self(self.0 | 1 << setting as u32)
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub(crate) fn has_any(self, settings: &[Setting]) -> bool {
        self.0 & settings.iter().copied().fold(Self(0), Self::with).0 != 0
    }

    pub(crate) fn check(self) -> Result<(), Conflict> {
        for &(setting, excluded, because) in CONFLICTS.iter().filter(|row| self.has(row.0)) {
            if let Some(&clash) = excluded.iter().find(|&&other| self.has(other)) {
                return Err(Conflict {
                    between: [setting, clash],
                    because,
                });
            }
        }
        Ok(())
    }

    /// Whether code can add `setting` to these settings of a limits file.
    #[cfg(feature = "config")]
    pub(crate) fn check_addition(self, setting: Setting) -> Result<(), Conflict> {
        let rivals: &[Setting] = match setting {
            Key | KeyByAddress => &[Key, KeyByAddress],
            Only => &[Only],
            _ => &[],
        };
        match rivals.iter().find(|&&rival| self.has(rival)) {
            Some(&rival) => Err(Conflict {
                between: [rival, setting],
                because: "it is already set in the limits file",
            }),
            None => self.with(setting).check(),
        }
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
