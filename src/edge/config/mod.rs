//! The limits file: reading it, checking it, and applying it to running layers.

mod check;
mod file;
mod limits;
mod schema;
mod values;

pub use file::LimitsConfig;
pub use limits::Limits;

/// What is wrong, and at which field.
struct Fault {
    path: Vec<String>,
    cause: String,
}

impl Fault {
    fn new(path: &[&str], cause: impl ToString) -> Self {
        Self { path: path.iter().map(|&part| part.to_owned()).collect(), cause: cause.to_string() }
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path.join(".").escape_debug())?;
        }
        f.write_str(&self.cause)
    }
}
