//! A Redis server, and a slow link to it.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

pub struct Server {
    pub address: SocketAddr,
    child: Child,
}

impl Server {
    pub fn start() -> Self {
        let address = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap();
        let child = Command::new(std::env::var("REDIS_SERVER").unwrap_or("redis-server".into()))
            .args([
                "--bind",
                "127.0.0.1",
                "--port",
                &address.port().to_string(),
                "--save",
                "",
            ])
            .stdout(Stdio::null())
            .spawn()
            .expect("this benchmark needs Redis 7.2 or later, or Valkey");
        while TcpStream::connect(address).is_err() {
            thread::sleep(Duration::from_millis(10));
        }
        Self { address, child }
    }

    pub fn script_calls(&self) -> u64 {
        let mut client = redis::Client::open(format!("redis://{}", self.address)).unwrap();
        let info: String = redis::cmd("INFO")
            .arg("commandstats")
            .query(&mut client)
            .unwrap();
        let calls = info
            .lines()
            .filter_map(|line| line.strip_prefix("cmdstat_evalsha:calls="));
        calls
            .map(|rest| rest.split(',').next().unwrap().parse::<u64>().unwrap())
            .sum()
    }

    /// An address that leads to this server, and adds `delay` to each round trip.
    pub fn behind(&self, delay: Duration) -> SocketAddr {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.address);
        let address = listener.local_addr().unwrap();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let far = TcpStream::connect(server).unwrap();
                forward(
                    near.try_clone().unwrap(),
                    far.try_clone().unwrap(),
                    Duration::ZERO,
                );
                forward(far, near, delay);
            }
        });
        address
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// It uses threads, because tokio's timer would round the delay up by as much as a millisecond.
fn forward(mut from: TcpStream, mut to: TcpStream, delay: Duration) {
    to.set_nodelay(true).unwrap();
    let (sender, in_transit) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(len @ 1..) = from.read(&mut buffer) {
            _ = sender.send((Instant::now() + delay, buffer[..len].to_vec()));
        }
    });
    thread::spawn(move || {
        for (due, bytes) in in_transit {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            _ = to.write_all(&bytes);
        }
    });
}
