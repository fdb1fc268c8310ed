//! Reads the hops in a forwarding header, from the right.
//!
//! Proxies append, and all to the left of their entries is the client's own text. So everything
//! here works backwards on bytes, and nothing on the left can change how the right is read.

use std::net::{IpAddr, Ipv6Addr};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

use super::text::{items_in, split_backwards, unquote};

/// Whether a proxy seems to have said whose request this is.
pub(super) fn names_a_client(headers: &HeaderMap) -> bool {
    headers.keys().any(|name| {
        matches!(
            name.as_str(),
            "x-forwarded-for"
                | "forwarded"
                | "x-real-ip"
                | "x-client-ip"
                | "true-client-ip"
                | "cf-connecting-ip"
                | "fly-client-ip"
                | "cloudfront-viewer-address"
                | "x-envoy-external-address"
        )
    })
}

/// The hops, nearest first. One that is not an address is `None`.
pub(super) fn hops<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Option<IpAddr>> + 'a {
    let rfc_7239 = name == FORWARDED;
    // CloudFront always adds a port, and puts no brackets around an IPv6 address.
    let ends_in_port = name == "cloudfront-viewer-address";
    items_in(headers, name).map(move |element| {
        if rfc_7239 {
            return node(for_value(element)?);
        }
        match element.iter().rposition(|&byte| byte == b':') {
            Some(colon) if ends_in_port => node(&element[..colon]),
            _ => node(element),
        }
    })
}

/// The value of `for`, if the element has exactly one.
fn for_value(element: &[u8]) -> Option<&[u8]> {
    let mut values = split_backwards(element, b';').filter_map(|pair| {
        let (name, value) = pair.split_at_checked(4)?;
        name.eq_ignore_ascii_case(b"for=").then_some(value)
    });
    values.next().filter(|_| values.next().is_none())
}

/// An address as proxies write one: perhaps quoted, in brackets, with a port or with a zone.
fn node(text: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(unquote(text)).ok()?;
    let is_port = |port: &str| port.starts_with('_') || port.parse::<u16>().is_ok();
    let v6 = |host: &str| host.split('%').next()?.parse::<Ipv6Addr>().ok();
    let address = if let Some(bracketed) = text.strip_prefix('[') {
        let (host, rest) = bracketed.split_once(']')?;
        if !rest.is_empty() && !is_port(rest.strip_prefix(':')?) {
            return None;
        }
        IpAddr::V6(v6(host)?)
    } else {
        match text.split_once(':') {
            None => IpAddr::V4(text.parse().ok()?),
            Some((_, rest)) if rest.contains(':') => IpAddr::V6(v6(text)?),
            Some((host, port)) if is_port(port) => IpAddr::V4(host.parse().ok()?),
            Some(_) => return None,
        }
    };
    Some(address.to_canonical())
}
