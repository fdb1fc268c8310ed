//! A setting that cannot be used.

use std::fmt;

/// Says what is wrong with a setting: a quota's text, an address range, a limits file.
///
/// ```
/// let error = "100".parse::<tower_weir::Quota>().unwrap_err();
/// assert!(error.to_string().contains("no period"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError(pub(crate) String);

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for ConfigError {}

/// Quotes the start of a user's text, for an error message.
pub(crate) fn excerpt(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}

/// Names go into headers, labels and Redis keys, where only printable ASCII is safe.
pub(crate) fn check_name(name: &str) -> Result<(), ConfigError> {
    if (1..=64).contains(&name.len()) && name.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Ok(());
    }
    Err(ConfigError(format!(
        r#"the name {} is not 1 to 64 printable ASCII characters, such as "api""#,
        excerpt(name)
    )))
}

pub(crate) type BoxError = Box<dyn std::error::Error + Send + Sync>;

#[track_caller]
pub(crate) fn assert_name(name: &str) {
    if let Err(error) = check_name(name) {
        panic!("{error}");
    }
}
