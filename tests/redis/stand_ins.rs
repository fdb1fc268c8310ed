//! Stand-ins for services that cannot run here. Each follows its documentation, and keeps its data in a real Redis.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::thread;

use redis::{Cmd, Connection, Parser, RedisResult, Value};

type Words = Vec<Vec<u8>>;

/// Returns the URL at which each client is served on a thread of its own.
fn listen(serve: impl Fn(TcpStream) -> RedisResult<()> + Copy + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            thread::spawn(move || serve(client));
        }
    });
    url
}

fn commands(from: impl Read) -> impl Iterator<Item = Words> {
    let (mut from, mut parser) = (BufReader::new(from), Parser::new());
    std::iter::from_fn(move || redis::from_redis_value(parser.parse_value(&mut from).ok()?).ok())
}

fn answer_scripts(
    mut client: TcpStream,
    mut answer: impl FnMut(Words) -> RedisResult<Vec<u8>>,
) -> RedisResult<()> {
    client.set_nodelay(true)?;
    for words in commands(client.try_clone()?) {
        match words[0].starts_with(b"EVAL") {
            true => client.write_all(&answer(words)?)?,
            false => client.write_all(b"-ERR unsupported command\r\n")?,
        }
    }
    Ok(())
}

fn open(port: u16) -> RedisResult<Connection> {
    redis::Client::open(("127.0.0.1", port))?.get_connection()
}

fn packed(words: &Words) -> Vec<u8> {
    Cmd::new().arg(words).get_packed_command()
}

fn forward(words: &Words, server: &mut Connection) -> RedisResult<Vec<u8>> {
    server.send_packed_command(&packed(words))?;
    Ok(encoded(&server.recv_response()?))
}

/// As in Envoy, a script goes to the shard of its first key. If its keys are on both shards, this answers
/// with `complaint`, or else does not look.
pub fn sharding_proxy(shards: [u16; 2], complaint: Option<&'static str>) -> String {
    listen(move |client| {
        let mut shards = [open(shards[0])?, open(shards[1])?];
        answer_scripts(client, |words| {
            let count: usize = String::from_utf8_lossy(&words[2]).parse().unwrap();
            let shard = shard_of(&words[3]);
            let is_mixed = words[3..][..count].iter().any(|key| shard_of(key) != shard);
            match complaint.filter(|_| is_mixed) {
                Some(complaint) => Ok(complaint.into()),
                None => forward(&words, &mut shards[shard]),
            }
        })
    })
}

/// Only the text in a key's braces counts.
fn shard_of(key: &[u8]) -> usize {
    let key = str::from_utf8(key).unwrap();
    let tag = key.split_once('{').and_then(|rest| rest.1.split_once('}'));
    let mut hasher = DefaultHasher::new();
    tag.map_or(key, |tag| tag.0).hash(&mut hasher);
    hasher.finish() as usize % 2
}

/// As in Dragonfly, scripts run in Lua 5.4. Those of two clients are not kept apart.
pub fn lua_5_4(port: u16) -> String {
    listen(move |client| {
        let mut server = open(port)?;
        let mut lua = Command::new("lua5.4")
            .arg("tests/redis/stand_in.lua")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .expect("this test needs `lua5.4` on the PATH");
        let mut input = lua.stdin.take().unwrap();
        let mut output = commands(lua.stdout.take().unwrap());
        let served = answer_scripts(client, move |script| {
            input.write_all(&packed(&script))?;
            loop {
                let mut words = output.next().unwrap();
                if words[0] == b"ANSWER" {
                    return Ok(words.remove(1));
                }
                input.write_all(&forward(&words, &mut server)?)?;
            }
        });
        lua.wait()?;
        served
    })
}

fn encoded(value: &Value) -> Vec<u8> {
    match value {
        Value::Nil => b"$-1\r\n".into(),
        Value::Okay => b"+OK\r\n".into(),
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
