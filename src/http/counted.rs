//! The statuses with which a request keeps its charge.

use http::{HeaderMap, Response, StatusCode};

use super::grpc::{self, Protocol};
use crate::error::{ConfigError, excerpt};

/// In the order of their codes, each with the HTTP status that `google.rpc.Code` gives it.
const GRPC_CODES: [(&str, u16); 17] = [
    ("OK", 200),
    ("CANCELLED", 499),
    ("UNKNOWN", 500),
    ("INVALID_ARGUMENT", 400),
    ("DEADLINE_EXCEEDED", 504),
    ("NOT_FOUND", 404),
    ("ALREADY_EXISTS", 409),
    ("PERMISSION_DENIED", 403),
    ("RESOURCE_EXHAUSTED", 429),
    ("FAILED_PRECONDITION", 400),
    ("ABORTED", 409),
    ("OUT_OF_RANGE", 400),
    ("UNIMPLEMENTED", 501),
    ("INTERNAL", 500),
    ("UNAVAILABLE", 503),
    ("DATA_LOSS", 500),
    ("UNAUTHENTICATED", 401),
];
const UNKNOWN: u64 = 2;

/// A set of HTTP statuses and gRPC codes.
#[derive(Clone, Copy, Default, PartialEq)]
#[expect(
    missing_debug_implementations,
    reason = "it is public only for a sealed trait"
)]
pub struct Counted {
    /// For each class from 1xx to 5xx, a bit for each status.
    http: [u128; 5],
    /// A bit for each code.
    grpc: u32,
}

/// What [`count`](crate::RateLayer::count) takes. Users can neither name nor implement this.
pub trait Status {
    fn counted(self) -> Result<Counted, ConfigError>;
}

impl Status for u16 {
    fn counted(self) -> Result<Counted, ConfigError> {
        Counted::of_number(self.into()).map_err(ConfigError)
    }
}

impl Status for StatusCode {
    fn counted(self) -> Result<Counted, ConfigError> {
        self.as_u16().counted()
    }
}

impl Status for &str {
    fn counted(self) -> Result<Counted, ConfigError> {
        Counted::parse(self).map_err(ConfigError)
    }
}

impl Status for String {
    fn counted(self) -> Result<Counted, ConfigError> {
        self.as_str().counted()
    }
}

impl<T: Status + Clone> Status for &T {
    fn counted(self) -> Result<Counted, ConfigError> {
        self.clone().counted()
    }
}

impl Counted {
    pub(crate) const EXPECTED: &str = "an HTTP status or the name of a gRPC code";

    /// Reads a status, a class such as `4xx`, or the name of a gRPC code.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let letters = |name: &str| name.replace(['_', '-', ' '], "").to_uppercase();
        let wanted = letters(text);
        if let &[class @ b'1'..=b'5', b'X', b'X'] = wanted.as_bytes() {
            let first = u16::from(class - b'0') * 100;
            return Ok((first..first + 100).map(Self::of_status).collect());
        }
        if let Ok(number) = text.trim().parse() {
            return Self::of_number(number);
        }
        let code = GRPC_CODES
            .iter()
            .position(|(name, _)| letters(name) == wanted);
        code.map(Self::of_code)
            .ok_or_else(|| format!("{} is not {}", excerpt(text), Self::EXPECTED))
    }

    pub(crate) fn of_number(status: u64) -> Result<Self, String> {
        match status {
            100..=599 => Ok(Self::of_status(status as u16)),
            _ => Err(format!(
                r#"{status} is not an HTTP status; write a gRPC code by name, as "NOT_FOUND""#
            )),
        }
    }

    /// A gRPC call has the HTTP status 200 whatever happens, so a status covers the codes that stand for it.
    fn of_status(status: u16) -> Self {
        let codes = (0..GRPC_CODES.len()).filter(|&code| GRPC_CODES[code].1 == status);
        let mut counted: Self = codes.map(Self::of_code).collect();
        counted.http[usize::from(status / 100 - 1)] = 1 << (status % 100);
        counted
    }

    pub(crate) fn of_code(code: usize) -> Self {
        Self {
            grpc: 1 << code,
            ..Self::default()
        }
    }

    /// `None` if that depends on a gRPC status which will come after the messages.
    pub(crate) fn includes<B>(&self, response: &Response<B>) -> Option<bool> {
        let status = response.status().as_u16();
        let class = self.http.get(usize::from(status / 100 - 1));
        let has_status = class.is_some_and(|class| class >> (status % 100) & 1 == 1);
        let has_code = self.includes_status_in(response.headers());
        if status != 200 {
            return Some(has_status || has_code == Some(true));
        }
        let is_plain_http = || Protocol::of(response.headers()).is_none();
        has_code.or_else(|| is_plain_http().then_some(has_status))
    }

    /// `None` if there is no gRPC status in these headers or trailers.
    pub(crate) fn includes_status_in(&self, headers: &HeaderMap) -> Option<bool> {
        grpc::status(headers).map(|code| self.includes_code(code))
    }

    pub(crate) fn includes_code(&self, code: u64) -> bool {
        let is_known = code < GRPC_CODES.len() as u64;
        let code = if is_known { code } else { UNKNOWN };
        self.grpc >> code & 1 == 1
    }
}

/// The union.
impl FromIterator<Self> for Counted {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        sets.into_iter().fold(Self::default(), |all, one| Self {
            http: std::array::from_fn(|class| all.http[class] | one.http[class]),
            grpc: all.grpc | one.grpc,
        })
    }
}
