//! What a limit may be called.

use crate::error::{ConfigError, excerpt};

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
