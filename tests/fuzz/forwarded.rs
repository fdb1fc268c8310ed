//! Nothing that a client writes in a forwarding header changes what its proxy appended.

#![no_main]

use std::net::{IpAddr, SocketAddr};

use http::{HeaderName, HeaderValue, Request};
use tower_weir::ClientAddress;

const PROXY: [u8; 4] = [10, 0, 0, 1];
const CLIENT: [u8; 4] = [203, 0, 113, 7];

fn read(peer: [u8; 4], name: &'static str, lines: &[&[u8]]) -> IpAddr {
    let name = HeaderName::from_static(name);
    let (mut req, ()) = Request::new(()).into_parts();
    req.extensions.insert(SocketAddr::from((peer, 1)));
    for line in lines {
        req.headers
            .append(&name, HeaderValue::from_bytes(line).unwrap());
    }
    ClientAddress::new()
        .trusted_proxies(["10.0.0.0/8"])
        .unwrap()
        .forwarded_header(name)
        .ip(&req)
        .unwrap()
}

libfuzzer_sys::fuzz_target!(|forged: &[u8]| {
    if HeaderValue::from_bytes(forged).is_err() {
        return;
    }
    for (name, entry) in [
        ("x-forwarded-for", &b"203.0.113.7"[..]),
        ("forwarded", b"for=\"203.0.113.7:4711\";proto=https"),
    ] {
        let client = IpAddr::from(CLIENT);
        assert_eq!(
            read(PROXY, name, &[&[forged, b", ", entry].concat()]),
            client
        );
        assert_eq!(read(PROXY, name, &[forged, entry]), client);
        assert_eq!(read(CLIENT, name, &[forged]), client);
        let passed_on = read(PROXY, name, &[forged]);
        assert_eq!(passed_on, passed_on.to_canonical());
    }
});
