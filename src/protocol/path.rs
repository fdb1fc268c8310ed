//! Which requests a layer applies to.

/// Whether `path` is `prefix`, or lies below it.
pub(crate) fn is_under(path: &str, prefix: &str) -> bool {
    let rest = path.strip_prefix(prefix.trim_end_matches('/'));
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A prefix that could never match would silently limit nothing.
pub(crate) fn check(prefix: &str) -> Result<(), String> {
    if prefix.starts_with('/') && !prefix.contains(['*', '{', '?', ' ']) {
        return Ok(());
    }
    Err(format!(
        "{prefix:?} is not a plain path such as \"/search\" or \"/shop.Cart/Add\"; \
         a path covers all below it, with no wildcard"
    ))
}
