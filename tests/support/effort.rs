//! How much the simulations do. With `WEIR_LONG=1` they run all their cases at full length.

pub fn quick_or_long<T>(quick: T, long: T) -> T {
    match std::env::var_os("WEIR_LONG") {
        None => quick,
        Some(_) => long,
    }
}

/// The first `quick` cases, or all of them in a long run.
pub fn sample<T>(quick: usize, cases: impl IntoIterator<Item = T>) -> impl Iterator<Item = T> {
    cases.into_iter().take(quick_or_long(quick, usize::MAX))
}
