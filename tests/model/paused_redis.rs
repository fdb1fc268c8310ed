//! A real Redis whose clock the test moves.
//!
//! A proxy sends each call of the rate script to a copy that differs in one line: it takes the time from a
//! key, and not from `TIME`. Each call moves that clock by a microsecond, so calls keep their order.

use std::io::BufReader;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, SystemTime};
use std::{io::Write, thread};

use redis::{Cmd, Parser, Script};
use tower_weir::RedisStore;

use crate::server::Server;
use crate::support::*;

const SCRIPT: &str = concat!(
    include_str!("../../src/redis/scripts/windows.lua"),
    include_str!("../../src/redis/scripts/rate.lua"),
);
const REAL_TIME: &str = "local now = time[1] * 1e6 + time[2]";

pub struct PausedRedis {
    server: Server,
    url: String,
}

impl PausedRedis {
    pub async fn start() -> Self {
        let server = Server::start().await;
        assert!(SCRIPT.contains(REAL_TIME));
        let copy = SCRIPT.replace(REAL_TIME, "local now = call('INCR', 'now')");
        let hash_of_copy: String = server.query(&[b"SCRIPT", b"LOAD", copy.as_bytes()]);
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("redis://{}", listener.local_addr().unwrap());
        let port = server.port;
        thread::spawn(move || {
            for client in listener.incoming() {
                let hash_of_copy = hash_of_copy.clone();
                thread::spawn(move || forward(client?, port, &hash_of_copy));
            }
        });
        Self { server, url }
    }

    /// Empties the server and connects to it. Its clock is then a little ahead of the store's guess.
    pub fn store(&self) -> RedisStore {
        let store = RedisStore::new(&self.url).unwrap().timeout(secs(20));
        let prefix = fastrand::u64(..).to_string();
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap() + secs(10);
        self.server.run::<()>("FLUSHALL");
        self.server
            .run::<()>(&format!("SET now {}", now.as_micros()));
        store.prefix(&prefix)
    }

    /// The calls since the last step do not add up, or the clock would run ahead of tokio's.
    pub fn clock(&self) -> impl Fn(Duration) {
        let now = std::cell::Cell::new(self.server.run::<u128>("GET now"));
        move |time| {
            now.set(now.get() + time.as_micros());
            self.server.run::<()>(&format!("SET now {}", now.get()));
        }
    }
}

fn forward(mut client: TcpStream, port: u16, hash_of_copy: &str) -> redis::RedisResult<()> {
    let mut server = TcpStream::connect(("127.0.0.1", port))?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut calls, mut answers) = (BufReader::new(client.try_clone()?), server.try_clone()?);
    thread::spawn(move || std::io::copy(&mut answers, &mut client));
    let script = Script::new(SCRIPT);
    let mut parser = Parser::new();
    while let Ok(call) = parser.parse_value(&mut calls) {
        let mut words: Vec<Vec<u8>> = redis::from_redis_value(call)?;
        if words
            .get(1)
            .is_some_and(|word| word == script.get_hash().as_bytes())
        {
            words[1] = hash_of_copy.into();
        }
        server.write_all(&Cmd::new().arg(&words).get_packed_command())?;
    }
    Ok(server.shutdown(std::net::Shutdown::Both)?)
}
