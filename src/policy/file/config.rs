//! Reads a limits file, and says where it is wrong.

use std::fmt::{self, Write};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use serde_path_to_error::Segment;
use toml::de::DeTable;

use super::fault::Fault;
use super::schema::{File, example};
use super::{check, warnings};
use crate::error::ConfigError;
use crate::http::address::ClientAddress;

const MAX_LEN: u64 = 1 << 20;
const TOO_LONG: &str = "a limits file is at most 1 MiB";

/// The contents of a limits file, checked. [`Limits`](crate::Limits) makes layers from it.
///
/// The [guide](crate::guide::limits_file) lists the fields. It implements
/// `Deserialize`, so it can be part of your own configuration:
///
/// ```
/// #[derive(serde::Deserialize)]
/// struct Settings {
///     port: u16,
///     limits: tower_weir::LimitsConfig,
/// }
///
/// let settings: Settings = toml::from_str(r#"
///     port = 8080
///
///     [limits.rate.api]
///     quota = "100/s burst 10"
/// "#)?;
/// # Ok::<(), toml::de::Error>(())
/// ```
#[derive(Clone)]
pub struct LimitsConfig {
    pub(crate) file: File,
    pub(crate) source: FileText,
    /// What `[requests]` says. Its list of proxies can be long, so all limits share one copy.
    pub(crate) client: Arc<ClientAddress>,
}

/// It is kept so that a fault found at reload can name its line too.
#[derive(Clone, Default)]
pub(crate) struct FileText {
    name: Option<String>,
    /// What its paths are relative to. It is empty for a text that has no file.
    pub(crate) directory: PathBuf,
    pub(crate) text: String,
}

impl LimitsConfig {
    /// `file` must have been checked.
    fn new(file: File, source: FileText) -> Self {
        Self {
            client: Arc::new(file.requests.address_fields().client()),
            file,
            source,
        }
    }

    /// Reads a TOML file, in UTF-8 and of at most 1 MiB.
    ///
    /// # Errors
    ///
    /// Names the file, line and field of the first fault, and shows a right value.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        FileText::read(path.as_ref())?.parse()
    }

    /// What the file says but probably does not mean, such as a limit that can never apply. Each
    /// warning names its line and field.
    ///
    /// ```
    /// let config: tower_weir::LimitsConfig = r#"
    ///     requests.exempt = { path = "/v1/{*rest}" }
    ///     rate.chat = { match = { path = "/v1/chat" }, quota = "9/s" }
    /// "#.parse()?;
    /// assert!(config.warnings()[0].starts_with("line 3: rate.chat.match"));
    /// # Ok::<(), tower_weir::ConfigError>(())
    /// ```
    pub fn warnings(&self) -> Vec<String> {
        self.source.describe(&warnings::of(&self.file))
    }

    pub(crate) fn error(&self, fault: &Fault) -> ConfigError {
        self.source.locate(fault)
    }

    /// For a mistake in what code asks for. It is in the file only if it has a field.
    pub(crate) fn request_error(&self, fault: &Fault) -> ConfigError {
        if fault.path.is_empty() {
            ConfigError(fault.to_string())
        } else {
            self.error(fault)
        }
    }
}

impl FromStr for LimitsConfig {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        FileText {
            text: text.into(),
            ..FileText::default()
        }
        .parse()
    }
}

impl<'de> Deserialize<'de> for LimitsConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let file = File::deserialize(deserializer)?;
        check::file(&file).map_err(|fault| serde::de::Error::custom(with_example(fault)))?;
        Ok(Self::new(file, FileText::default()))
    }
}

impl FileText {
    pub(crate) fn read(path: &Path) -> Result<Self, ConfigError> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        let error = |cause: &dyn fmt::Display| ConfigError(format!("{name}: {cause}"));
        let read =
            std::fs::File::open(path).and_then(|f| f.take(MAX_LEN + 1).read_to_end(&mut bytes));
        // The length comes first, because the cut can fall inside a character.
        if read.map_err(|cause| error(&cause))? as u64 > MAX_LEN {
            return Err(error(&TOO_LONG));
        }
        let text =
            String::from_utf8(bytes).map_err(|_| error(&"a limits file must be in UTF-8"))?;
        let mut directory = std::path::absolute(path).map_err(|cause| error(&cause))?;
        directory.pop();
        Ok(Self {
            name: Some(name),
            directory,
            text,
        })
    }

    pub(crate) fn parse(self) -> Result<LimitsConfig, ConfigError> {
        if self.text.len() as u64 > MAX_LEN {
            return Err(self.error(&Fault::new(&[], TOO_LONG), None));
        }
        // Only the message is used: toml's own rendering quotes the line, which may hold a
        // password.
        let toml = toml::Deserializer::parse(&self.text).map_err(|error| {
            let field = self.field_at(error.span());
            let fault = Fault::new(field.as_slice(), error.message());
            self.error(&with_example(fault), error.span().map(|span| span.start))
        })?;
        let file = serde_path_to_error::deserialize(toml).map_err(|error| self.misread(&error))?;
        check::file(&file).map_err(|fault| self.locate(&with_example(fault)))?;
        Ok(LimitsConfig::new(file, self))
    }

    /// A value of the wrong form. Inside a list or a match, toml's error has been turned into text, so the
    /// path is the better guide to its line.
    fn misread(&self, error: &serde_path_to_error::Error<toml::de::Error>) -> ConfigError {
        let keys = error.path().iter().filter_map(|segment| match segment {
            Segment::Map { key } => Some(key.as_str()),
            _ => None,
        });
        let message = error.inner().message();
        let cause = message.split("\nin `").next().unwrap_or(message).trim_end();
        let fault = Fault::new(&keys.collect::<Vec<_>>(), cause);
        let root = DeTable::parse(&self.text).ok();
        let by_path = root.and_then(|root| find(root.get_ref(), error.path().iter().cloned()));
        let by_span = error.inner().span().map(|span| span.start);
        self.error(&with_example(fault), by_path.max(by_span))
    }

    /// Describes the first hundred, with their lines.
    pub(crate) fn describe(&self, faults: &[Fault]) -> Vec<String> {
        let root = faults.first().and_then(|_| DeTable::parse(&self.text).ok());
        let offset = |fault: &Fault| {
            let path = fault
                .path
                .iter()
                .map(|key| Segment::Map { key: key.clone() });
            find(root.as_ref()?.get_ref(), path)
        };
        faults
            .iter()
            .take(100)
            .map(|fault| self.error(fault, offset(fault)).0)
            .collect()
    }

    fn locate(&self, fault: &Fault) -> ConfigError {
        ConfigError(self.describe(std::slice::from_ref(fault)).concat())
    }

    /// The known field that a line with a syntax error sets, as in `wait = 50ms`.
    fn field_at(&self, span: Option<std::ops::Range<usize>>) -> Option<&str> {
        let before = self.text.get(..span?.start)?;
        // Its `path` is not that of a match.
        if before.rsplit('[').next()?.starts_with("state]") {
            return Some("state");
        }
        let line = before.rsplit('\n').next()?;
        Some(line.split_once('=')?.0.trim()).filter(|field| example(field).is_some())
    }

    fn error(&self, fault: &Fault, offset: Option<usize>) -> ConfigError {
        let line = offset.map(|offset| {
            let before = self.text.bytes().take(offset);
            1 + before.filter(|&byte| byte == b'\n').count()
        });
        ConfigError(match (&self.name, line) {
            (Some(name), Some(line)) => format!("{name}, line {line}: {fault}"),
            (Some(name), None) => format!("{name}: {fault}"),
            (None, Some(line)) => format!("line {line}: {fault}"),
            (None, None) => fault.to_string(),
        })
    }
}

/// Where a field is, or else the nearest table around it.
fn find(root: &DeTable<'_>, path: impl Iterator<Item = Segment>) -> Option<usize> {
    let mut table = Some(root);
    let mut list: Option<&toml::de::DeArray<'_>> = None;
    let mut offset = None;
    for segment in path {
        let found = match segment {
            Segment::Map { key } => table.and_then(|table| table.get(key.as_str())),
            Segment::Seq { index } => list.and_then(|list| list.get(index)),
            _ => None,
        };
        let Some(value) = found else { break };
        offset = Some(value.span().start);
        table = value.get_ref().as_table();
        list = value.get_ref().as_array();
    }
    offset
}

fn with_example(mut fault: Fault) -> Fault {
    // A burst is part of the quota's text, but people give it a line of its own.
    let field = match &fault.path[..] {
        [.., field] if field == "burst" => Some("quota"),
        [table, ..] if table == "state" => Some("state"),
        path => path.last().map(String::as_str),
    };
    if let Some((field, value)) = field.and_then(|field| Some((field, example(field)?))) {
        _ = write!(fault.cause, " (example: {field} = {value})");
    }
    fault
}

impl fmt::Debug for LimitsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LimitsConfig")
            .field("rate", &self.file.rate.keys())
            .field("bulkhead", &self.file.bulkhead.keys())
            .finish_non_exhaustive()
    }
}
