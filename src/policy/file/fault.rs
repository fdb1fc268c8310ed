//! A mistake in a limits file, in words that are safe to log.

use std::fmt;

pub(crate) struct Fault {
    pub(super) path: Vec<String>,
    pub(super) cause: String,
}

impl Fault {
    pub(crate) fn new(path: &[&str], cause: impl ToString) -> Self {
        Self {
            path: path.iter().map(|&part| part.to_owned()).collect(),
            cause: cause.to_string(),
        }
    }

    pub(crate) fn at(table: &[&str], field: &str, cause: impl ToString) -> Self {
        Self::new(&[table, &[field]].concat(), cause)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.is_empty() {
            // An override is named by a client's key, which finds the line but may be a secret.
            let shown = match &self.path[..] {
                [_, _, field, ..] if field == "overrides" => &self.path[..3],
                whole => whole,
            };
            let parts: Vec<_> = shown
                .iter()
                .map(|part| shorten(&hide_urls(part), 80))
                .collect();
            write!(f, "{}: ", parts.join(".").escape_debug())?;
        }
        f.write_str(&hide_urls(&without_echo(&self.cause)))
    }
}

fn shorten(text: &str, max: usize) -> String {
    text.char_indices()
        .nth(max)
        .map_or_else(|| text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// serde repeats a value of the wrong type in full, and that may be a password.
fn without_echo(cause: &str) -> String {
    let Some((found, expected)) = cause.rsplit_once(", expected ") else {
        return cause.into();
    };
    match found.split_once("string \"") {
        Some((kind, _)) if found.starts_with("invalid ") => {
            format!("{kind}a string, expected {expected}")
        }
        _ => format!(
            "{}, expected {expected}",
            shorten(found, 100).replace(['\n', '\r'], " ")
        ),
    }
}

/// A Redis URL can end up in any field. Everything from its scheme to the end of the quotation goes,
/// unless it is one of our own examples.
fn hide_urls(text: &str) -> String {
    let Some((before, after)) = text.split_once("://") else {
        return text.into();
    };
    if let Some(example) = [":password@host:6379\"", "127.0.0.1:6379\""]
        .iter()
        .find(|e| after.starts_with(**e))
    {
        return format!("{before}://{example}{}", hide_urls(&after[example.len()..]));
    }
    let mut is_escaped = false;
    let is_end = |c| {
        let is_end = !is_escaped && c == '"';
        is_escaped = !is_escaped && c == '\\';
        is_end
    };
    let end = after.find(is_end).or_else(|| after.rfind("`, expected"));
    format!(
        "{before}://...{}",
        end.map_or(String::new(), |end| hide_urls(&after[end..]))
    )
}

/// Whether it is broken, the field to blame, and why.
type Requirement<'a> = (bool, &'a str, &'a str);

pub(crate) fn enforce(path: &[&str], rules: &[Requirement<'_>]) -> Result<(), Fault> {
    let broken = rules.iter().find(|rule| rule.0);
    broken.map_or(Ok(()), |&(_, field, cause)| {
        Err(Fault::at(path, field, cause))
    })
}
