//! Finds the status of a gRPC-Web call, which comes at the end of the response's body.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderMap;

use super::grpc::{Framing, GRPC_STATUS, Protocol};
use super::text::{digits, split_once};

/// The flag of the message that holds the trailers, written as HTTP/1 headers.
const TRAILERS: u8 = 0x80;
/// A status that comes later than this in the trailers is not found.
const MAX_TRAILERS: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct StatusFinder {
    /// For a body in base64, the characters that do not yet make a group of four.
    undecoded: Option<Vec<u8>>,
    framing: Framing,
    trailers: Vec<u8>,
}

impl StatusFinder {
    /// `None` unless the response with these headers is gRPC-Web.
    pub(crate) fn of(headers: &HeaderMap) -> Option<Self> {
        let protocol = Protocol::of(headers).filter(|&protocol| protocol != Protocol::Grpc)?;
        Some(Self {
            undecoded: (protocol == Protocol::WebText).then(Vec::new),
            ..Self::default()
        })
    }

    /// Takes the next piece of the body. Returns the status if that piece completes the trailers.
    pub(crate) fn read(&mut self, data: &[u8]) -> Option<u64> {
        let Some(undecoded) = &mut self.undecoded else {
            return self.read_bytes(data);
        };
        undecoded.extend(data.iter().filter(|byte| !byte.is_ascii_whitespace()));
        // A server pads whatever it flushes, so each group is decoded by itself.
        let (groups, rest) = undecoded.as_chunks::<4>();
        let mut bytes = Vec::with_capacity(3 * groups.len());
        for group in groups {
            let mut decoded = [0; 3];
            let len = STANDARD.decode_slice(group, &mut decoded).unwrap_or(0);
            bytes.extend_from_slice(&decoded[..len]);
        }
        *undecoded = rest.into();
        self.read_bytes(&bytes)
    }

    fn read_bytes(&mut self, data: &[u8]) -> Option<u64> {
        self.framing.advance(data, |flag, piece| {
            if flag == TRAILERS {
                let room = MAX_TRAILERS - self.trailers.len();
                self.trailers.extend(piece.iter().take(room));
            }
        });
        if !self.framing.is_between_messages() {
            return None;
        }
        let trailers = std::mem::take(&mut self.trailers);
        trailers.split(|&byte| byte == b'\n').find_map(|line| {
            let (name, value) = split_once(line, b':')?;
            let is_status = name.eq_ignore_ascii_case(GRPC_STATUS.as_ref());
            is_status.then(|| digits(value.trim_ascii()))?
        })
    }
}
