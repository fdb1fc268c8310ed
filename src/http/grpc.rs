//! Whether a request is gRPC, how long its caller will wait, and where its messages end.

use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Version};

use super::text::{digits, number_in};

pub(crate) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub(super) const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub(crate) const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

pub(super) const INVALID_ARGUMENT: u8 = 3;
pub(super) const PERMISSION_DENIED: u8 = 7;
pub(super) const RESOURCE_EXHAUSTED: u8 = 8;
pub(super) const INTERNAL: u8 = 13;
pub(super) const UNAVAILABLE: u8 = 14;

/// The units of `grpc-timeout`, finest first. The amount before one has at most eight digits.
const TIMEOUT_UNITS: [(u8, Duration); 6] = [
    (b'n', Duration::from_nanos(1)),
    (b'u', Duration::from_micros(1)),
    (b'm', Duration::from_millis(1)),
    (b'S', Duration::from_secs(1)),
    (b'M', Duration::from_secs(60)),
    (b'H', Duration::from_secs(3600)),
];

/// The call's status, if it is in these headers or trailers.
pub(super) fn status(headers: &HeaderMap) -> Option<u64> {
    number_in(headers, GRPC_STATUS)
}

pub(crate) fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, amount) = headers.get(GRPC_TIMEOUT)?.as_bytes().split_last()?;
    let amount = digits(amount).filter(|_| amount.len() <= 8)?;
    let &(_, length) = TIMEOUT_UNITS.iter().find(|(letter, _)| letter == unit)?;
    Some(length * amount as u32)
}

/// The caller stops listening at its deadline, so a wait that may end in a refusal ends before it.
pub(crate) fn in_time_to_refuse(timeout: Duration) -> Duration {
    timeout - (timeout / 10).min(Duration::from_millis(50))
}

/// Says that only `left` remains, in the finest unit that fits. It rounds down.
pub(crate) fn set_grpc_timeout(headers: &mut HeaderMap, left: Duration) {
    let in_unit = |(letter, length): (u8, Duration)| {
        let amount = left.as_nanos() / length.as_nanos();
        (amount < 100_000_000).then(|| format!("{amount}{}", char::from(letter)))
    };
    if let Some(text) = TIMEOUT_UNITS.into_iter().find_map(in_unit)
        && let Ok(value) = HeaderValue::try_from(text)
    {
        headers.insert(GRPC_TIMEOUT, value);
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Grpc,
    Web,
    WebText,
}

impl Protocol {
    pub(super) fn of(headers: &HeaderMap) -> Option<Self> {
        let named = media_type(headers)?.split(|&byte| byte == b'+').next()?;
        let protocols = [
            (&b"application/grpc"[..], Self::Grpc),
            (b"application/grpc-web", Self::Web),
            (b"application/grpc-web-text", Self::WebText),
        ];
        let mut protocols = protocols.into_iter();
        protocols.find_map(|(name, protocol)| named.eq_ignore_ascii_case(name).then_some(protocol))
    }
}

fn media_type(headers: &HeaderMap) -> Option<&[u8]> {
    let mut parts = headers
        .get(CONTENT_TYPE)?
        .as_bytes()
        .split(|&byte| byte == b';');
    parts.next().map(<[u8]>::trim_ascii)
}

/// The content type to answer with, if the request is gRPC or gRPC-Web.
pub(crate) fn grpc_content_type(headers: &HeaderMap) -> Option<HeaderValue> {
    Protocol::of(headers)?;
    let media_type = media_type(headers)?;
    let is = |name: &str| media_type.eq_ignore_ascii_case(name.as_bytes());
    if is("application/grpc") || is("application/grpc+proto") {
        return Some(HeaderValue::from_static("application/grpc"));
    }
    // Any other codec must be named again, or the client will not read the answer.
    headers.get(CONTENT_TYPE).cloned()
}

/// Finds the ends of the messages in a body. Each is a flag, a length and that many bytes.
#[derive(Default)]
pub(super) struct Framing {
    /// How many bytes of the next message's flag and length have come.
    prefix: u8,
    flag: u8,
    /// As much of that length as has come, or else what is left of the message.
    length: u32,
    pub(super) has_begun: bool,
}

impl Framing {
    const PREFIX: u8 = 5;

    /// `None` unless the request can be a stream of messages, which gRPC-Web and HTTP/1 cannot.
    pub(super) fn of<B>(req: &Request<B>) -> Option<Self> {
        let is_grpc = Protocol::of(req.headers()) == Some(Protocol::Grpc);
        (req.version() >= Version::HTTP_2 && is_grpc).then(Self::default)
    }

    /// Shows `on_piece` each piece of a message, with that message's flag.
    pub(super) fn advance(&mut self, mut data: &[u8], mut on_piece: impl FnMut(u8, &[u8])) {
        while let Some(&byte) = data.first() {
            self.has_begun = true;
            let mut taken = 1;
            if self.prefix == Self::PREFIX {
                taken = data.len().min(self.length as usize);
                self.length -= taken as u32;
                on_piece(self.flag, &data[..taken]);
            } else if self.prefix == 0 {
                self.flag = byte;
                self.prefix = 1;
            } else {
                self.length = self.length << 8 | u32::from(byte);
                self.prefix += 1;
            }
            if self.prefix == Self::PREFIX && self.length == 0 {
                self.prefix = 0;
            }
            data = &data[taken..];
        }
    }

    pub(super) fn is_between_messages(&self) -> bool {
        self.prefix == 0
    }
}
