//! A TCP proxy in front of Redis that misbehaves when it is told to.

use std::sync::Arc;
use std::time::Duration;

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
    fault: Arc<watch::Sender<Fault>>,
}

impl Proxy {
    pub async fn to(port: u16) -> Self {
        let (listener, address) = listen().await;
        let proxy = Self {
            url: format!("redis://{address}"),
            fault: Arc::new(watch::Sender::new(Fault::None)),
        };
        let handle = proxy.clone();
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let proxy = handle.clone();
                tokio::spawn(async move {
                    let far = TcpStream::connect(("127.0.0.1", port)).await?;
                    near.set_nodelay(true).and(far.set_nodelay(true))?;
                    let ((calls, to_client), (answers, to_server)) =
                        (near.into_split(), far.into_split());
                    tokio::select! {
                        result = proxy.pass(calls, to_server, false) => result,
                        result = proxy.pass(answers, to_client, true) => result,
                    }
                });
            }
        });
        proxy
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    async fn pass(
        &self,
        mut from: OwnedReadHalf,
        mut to: OwnedWriteHalf,
        are_answers: bool,
    ) -> std::io::Result<()> {
        let (mut buffer, mut faults) = (vec![0; 1 << 16], self.fault.subscribe());
        while let len @ 1.. = from.read(&mut buffer).await? {
            let fault = *faults.wait_for(|fault| *fault != Fault::Hang).await.unwrap();
            match fault {
                Fault::Cut => break,
                Fault::LoseOneAnswer if are_answers => {
                    self.set(Fault::None);
                    break;
                }
                Fault::Delay(delay) if are_answers => tokio::time::sleep(delay).await,
                _ => {}
            }
            to.write_all(&buffer[..len]).await?;
        }
        Ok(())
    }
}
