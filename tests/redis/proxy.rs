//! A TCP proxy in front of Redis that misbehaves when it is told to.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::watch;

use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    None,
    /// Answers are held back for this long.
    Delay(Duration),
    /// Nothing is passed on until the fault ends.
    Hang,
    /// The next call runs, and then its connection is cut in place of the answer.
    LoseOneAnswer,
    /// Every connection is cut when it carries anything.
    Cut,
}

#[derive(Clone)]
pub struct Proxy {
    pub url: String,
    /// The port of each server, and the one that stands in for it.
    ports: Arc<[(u16, u16)]>,
    fault: Arc<watch::Sender<Fault>>,
}

impl Proxy {
    pub async fn to(port: u16) -> Self {
        Self::to_all(&[port]).await
    }

    /// One proxy for several servers. `url` is that of the first.
    pub async fn to_all(ports: &[u16]) -> Self {
        let listeners = join_all(ports.iter().map(|_| listen())).await;
        let proxy = Self {
            url: format!("redis://{}", listeners[0].1),
            ports: ports
                .iter()
                .zip(&listeners)
                .map(|(&far, near)| (far, near.1.port()))
                .collect(),
            fault: Arc::new(watch::Sender::new(Fault::None)),
        };
        for (&port, (listener, _)) in ports.iter().zip(listeners) {
            let proxy = proxy.clone();
            tokio::spawn(async move {
                while let Ok((near, _)) = listener.accept().await {
                    tokio::spawn(proxy.clone().connect(near, port));
                }
            });
        }
        proxy
    }

    pub fn url_of(&self, port: u16) -> String {
        format!(
            "redis://127.0.0.1:{}",
            self.ports.iter().find(|pair| pair.0 == port).unwrap().1
        )
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    async fn connect(self, near: TcpStream, port: u16) -> std::io::Result<()> {
        let far = TcpStream::connect(("127.0.0.1", port)).await?;
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let ((calls, to_client), (answers, to_server)) = (near.into_split(), far.into_split());
        tokio::select! {
            result = self.pass(calls, to_server, false) => result,
            result = self.pass(answers, to_client, true) => result,
        }
    }

    /// Cluster nodes and sentinels name each other, and the client must not go round the proxy.
    /// Every port here has five digits, so the answer keeps its length.
    fn replace_ports(&self, answer: &mut [u8]) {
        for end in 5..answer.len() {
            if answer[end] == b'\r'
                && let Ok(Ok(port)) = str::from_utf8(&answer[end - 5..end]).map(str::parse::<u16>)
                && let Some((_, near)) = self.ports.iter().find(|pair| pair.0 == port)
            {
                answer[end - 5..end].copy_from_slice(near.to_string().as_bytes());
            }
        }
    }

    async fn pass(
        &self,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
        are_answers: bool,
    ) -> std::io::Result<()> {
        let (mut buffer, mut faults) = (vec![0; 1 << 16], self.fault.subscribe());
        while let len @ 1.. = from.read(&mut buffer).await? {
            let fault = *faults
                .wait_for(|fault| *fault != Fault::Hang)
                .await
                .unwrap();
            match fault {
                Fault::Cut => break,
                Fault::LoseOneAnswer if are_answers => {
                    self.set(Fault::None);
                    break;
                }
                Fault::Delay(delay) if are_answers => tokio::time::sleep(delay).await,
                _ => {}
            }
            if are_answers && self.ports.len() > 1 {
                self.replace_ports(&mut buffer[..len]);
            }
            to.write_all(&buffer[..len]).await?;
        }
        Ok(())
    }
}
