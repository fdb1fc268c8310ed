//! A stand-in for a sharding proxy, after Envoy's documentation: a script goes to the shard of its first
//! key, and only the text in a key's braces counts.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use redis::{Cmd, Parser, RedisResult, Value};

/// If the keys of a script are on both shards, it answers with `complaint`, or else does not look.
pub async fn sharding_proxy(shards: [u16; 2], complaint: Option<&'static str>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || serve(client, shards, complaint));
        }
    });
    url
}

fn shard_of(key: &[u8]) -> usize {
    let key = str::from_utf8(key).unwrap();
    let tag = key.split_once('{').and_then(|rest| rest.1.split_once('}'));
    let mut hasher = DefaultHasher::new();
    tag.map_or(key, |tag| tag.0).hash(&mut hasher);
    hasher.finish() as usize % 2
}

fn serve(mut client: TcpStream, shards: [u16; 2], complaint: Option<&str>) -> RedisResult<()> {
    client.set_nodelay(true)?;
    let open = |port| redis::Client::open(("127.0.0.1", port))?.get_connection();
    let mut shards = [open(shards[0])?, open(shards[1])?];
    let (mut calls, mut parser) = (BufReader::new(client.try_clone()?), Parser::new());
    loop {
        let words: Vec<Vec<u8>> = redis::from_redis_value(parser.parse_value(&mut calls)?)?;
        if !words[0].starts_with(b"EVAL") {
            client.write_all(b"-ERR unsupported command\r\n")?;
            continue;
        }
        let count: usize = String::from_utf8_lossy(&words[2]).parse().unwrap();
        let shard = shard_of(&words[3]);
        let is_mixed = words[3..][..count].iter().any(|key| shard_of(key) != shard);
        if let Some(complaint) = complaint.filter(|_| is_mixed) {
            client.write_all(complaint.as_bytes())?;
            continue;
        }
        shards[shard].send_packed_command(&Cmd::new().arg(&words).get_packed_command())?;
        client.write_all(&encoded(&shards[shard].recv_response()?))?;
    }
}

fn encoded(value: &Value) -> Vec<u8> {
    match value {
        Value::Int(number) => format!(":{number}\r\n").into(),
        Value::BulkString(bytes) => {
            [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
        }
        Value::Array(items) => {
            let head = format!("*{}\r\n", items.len()).into_bytes();
            head.into_iter()
                .chain(items.iter().flat_map(encoded))
                .collect()
        }
        Value::ServerError(error) => {
            format!("-{} {}\r\n", error.code(), error.details().unwrap_or("")).into()
        }
        other => panic!("no script answers {other:?}"),
    }
}
