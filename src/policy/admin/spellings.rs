//! The keys that an operator's text can stand for.
//!
//! A reset that missed its customer would look like one that worked, so a text names every key that it could mean.

use std::net::IpAddr;

use ipnet::Ipv6Net;

use crate::http::address::ClientAddress;
use crate::key::Key;
use crate::layer::builder::conflicts::Setting;
use crate::policy::entry::RunningLimit;
use crate::policy::matching::key_text::{Client, Part, check_count, is_one_client};
use crate::policy::matching::source::Source;

enum Origin {
    File(Source),
    /// A closure, whose keys may be texts, numbers or addresses.
    Code,
}

pub(super) fn is_keyed_by_code(limit: &RunningLimit) -> bool {
    let named = limit.named.as_ref();
    named.is_some_and(|named| named.in_code.lock().contains(&Setting::Key))
}

/// The likeliest client comes first.
pub(super) fn clients(limit: &RunningLimit, texts: &[String]) -> Result<Vec<Client>, String> {
    let sources = limit.reading.key_sources.iter().cloned();
    let mut origins: Vec<_> = sources.map(Origin::File).collect();
    let mut settings = limit.reading.client.clone();
    if let Some(named) = &limit.named
        && let Some(in_code) = named.address.lock().clone()
    {
        origins.push(Origin::File(Source::Address));
        settings = in_code;
    }
    origins.extend(is_keyed_by_code(limit).then_some(Origin::Code));
    check_count(origins.len(), texts.len())?;
    let mut keys = vec![Vec::new()];
    for (origin, text) in origins.iter().zip(texts) {
        let parts = readings(origin, text, &settings)?;
        let longer = |key: Vec<Part>| parts.iter().map(move |&part| [&key[..], &[part]].concat());
        keys = keys.into_iter().flat_map(longer).collect();
    }
    let mut clients: Vec<_> = keys
        .iter()
        .map(|parts| Client::of(parts, &settings))
        .collect();
    if let Some(top_keys) = &limit.top_keys {
        add_listed(&mut clients, &top_keys.lock().shown_as(texts))?;
    }
    Ok(clients)
}

/// `listed` are the keys that `top` shows with the operator's text, which may be only their start.
fn add_listed(clients: &mut Vec<Client>, listed: &[Key]) -> Result<(), String> {
    let is_named = |&key| clients.iter().any(|client| client.key == Some(key));
    match *listed {
        [] => {}
        _ if listed.iter().any(is_named) => {}
        [key] => clients.push(Client {
            key: Some(key),
            ..clients[0]
        }),
        _ => return Err("several keys begin like this, so give the whole key".into()),
    }
    Ok(())
}

fn readings(origin: &Origin, text: &str, settings: &ClientAddress) -> Result<Vec<Part>, String> {
    let mut parts = match origin {
        Origin::File(source) => vec![Part::parse(source, text)?],
        Origin::Code => {
            let address = text.parse::<IpAddr>().ok();
            let keys = [
                Some(Key::new(text)),
                text.parse::<u128>().ok().map(Key::from),
                text.parse::<i64>().ok().filter(|&n| n < 0).map(Key::from),
                address.map(Key::from),
                address.map(|address| Key::of_address(address, 64)),
                text.parse::<Ipv6Net>()
                    .ok()
                    .map(|net| Key::of_address(net.addr().into(), net.prefix_len())),
            ];
            keys.into_iter().flatten().map(Part::Value).collect()
        }
    };
    if let Some(range) = parts[0].range()
        && !is_one_client(range, settings)
    {
        return Err(format!("{range} is many clients, and a key is one"));
    }
    // `top` shows a part that a request lacks as an empty text.
    parts.extend(text.is_empty().then_some(Part::Missing));
    Ok(parts)
}
