//! Open-loop load, over real sockets, on a server whose handler computes.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::serve::ListenerExt;
use cpu_time::{ProcessTime, ThreadTime};
use http_body_util::BodyExt;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpSocket, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tonic::service::Routes;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

/// An answer after this is of no use to the client.
pub const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    /// With this many connections.
    Http2(usize),
    Tonic,
}

/// What the handler does, in this order, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Work {
    pub awaits_first: u64,
    pub computes: u64,
    pub awaits_last: u64,
}

impl Work {
    pub fn computing(computes: u64) -> Self {
        Self {
            computes,
            ..Self::default()
        }
    }

    async fn run(self) {
        if self.awaits_first > 0 {
            sleep(Duration::from_millis(self.awaits_first)).await;
        }
        compute(Duration::from_millis(self.computes));
        if self.awaits_last > 0 {
            sleep(Duration::from_millis(self.awaits_last)).await;
        }
    }
}

/// In CPU time, so that a thread that is not running does no work.
pub fn compute(time: Duration) {
    let start = ThreadTime::now();
    while start.elapsed() < time {}
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Setup {
    pub protocol: Protocol,
    pub workers: usize,
    pub work: Work,
}

/// Poisson arrivals for a while. Essential requests carry the header `x-essential`.
#[derive(Clone, Copy)]
pub struct Stage {
    pub seconds: f64,
    pub per_second: f64,
    pub essential_per_second: f64,
}

impl Stage {
    pub fn new(seconds: f64, per_second: f64) -> Self {
        Self {
            seconds,
            per_second,
            essential_per_second: 0.0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Served,
    Refused,
    Lost,
}

/// Times are in seconds, and latency counts from when the request was due.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub due: f64,
    pub latency: f64,
    pub essential: bool,
    pub answer: Answer,
}

pub struct Run {
    pub calls: Vec<Call>,
    /// The cores that the client and the server used, on average.
    pub client_cores: f64,
    pub server_cores: f64,
}

impl Run {
    /// The sorted latencies of the calls that were due from `from` on, and got `answer`.
    pub fn latencies(&self, from: f64, answer: Answer) -> Vec<f64> {
        let chosen = self
            .calls
            .iter()
            .filter(|call| call.due >= from && call.answer == answer);
        let mut latencies: Vec<_> = chosen.map(|call| call.latency).collect();
        latencies.sort_by(f64::total_cmp);
        latencies
    }
}

impl Setup {
    /// The requests a second that the workers could compute if they did nothing else.
    pub fn capacity(&self) -> f64 {
        self.workers as f64 * 1000.0 / self.work.computes as f64
    }

    /// `limit` adds the limit to the server. The server and the client each get a fresh runtime.
    pub fn run(&self, limit: impl FnOnce(Router) -> Router, stages: &[Stage]) -> Run {
        let server = Builder::new_multi_thread()
            .worker_threads(self.workers)
            .enable_all()
            .build();
        let server = server.unwrap();
        let address = self.serve(&server, limit);
        let run = Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(async {
                let client = Client::connect(self.protocol, address).await;
                let (start, process, thread) =
                    (Instant::now(), ProcessTime::now(), ThreadTime::now());
                let calls = offer(client, stages).await;
                let cores = |time: Duration| time.as_secs_f64() / start.elapsed().as_secs_f64();
                let client_cores = cores(thread.elapsed());
                Run {
                    calls,
                    client_cores,
                    server_cores: cores(process.elapsed()) - client_cores,
                }
            });
        drop(server);
        run
    }

    fn serve(&self, runtime: &Runtime, limit: impl FnOnce(Router) -> Router) -> SocketAddr {
        let (_entered, work) = (runtime.enter(), self.work);
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        let address = listener.local_addr().unwrap();
        if self.protocol == Protocol::Tonic {
            let health = Routes::new(tonic_health::server::health_reporter().1).into_axum_router();
            let app = limit(
                health.layer(from_fn(move |req: Request, next: Next| async move {
                    work.run().await;
                    next.run(req).await
                })),
            );
            let incoming = TcpIncoming::from(listener).with_nodelay(Some(true));
            tokio::spawn(
                Server::builder()
                    .add_routes(app.into())
                    .serve_with_incoming(incoming),
            );
        } else {
            let app = limit(Router::new().fallback(move || work.run())).with_state(());
            let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
            tokio::spawn(axum::serve(listener, app.into_make_service()).into_future());
        }
        address
    }
}

async fn offer(client: Client, stages: &[Stage]) -> Vec<Call> {
    let (client, start) = (Arc::new(client), Instant::now());
    let (mut rng, mut calls, mut due, mut end) =
        (fastrand::Rng::with_seed(1), Vec::new(), 0.0, 0.0);
    for stage in stages {
        end += stage.seconds;
        let per_second = stage.per_second + stage.essential_per_second;
        while due < end {
            due -= (1.0 - rng.f64()).ln() / per_second;
            let at = start + Duration::from_secs_f64(due);
            if at > Instant::now() {
                sleep_until(at).await;
            }
            let (client, essential) = (
                client.clone(),
                rng.f64() * per_second < stage.essential_per_second,
            );
            calls.push(tokio::spawn(async move {
                let answer = timeout_at(at + PATIENCE, client.call(essential)).await;
                let answer = answer.ok().flatten().unwrap_or(Answer::Lost);
                Call {
                    due,
                    latency: at.elapsed().as_secs_f64(),
                    essential,
                    answer,
                }
            }));
        }
    }
    let mut ended = Vec::new();
    for call in calls {
        ended.push(call.await.unwrap());
    }
    ended
}

enum Client {
    /// The idle connections. A request that finds none opens another, up to a thousand in all.
    Http1(
        SocketAddr,
        Mutex<Vec<http1::SendRequest<String>>>,
        Semaphore,
    ),
    Http2(Vec<http2::SendRequest<String>>),
    Tonic(Channel),
}

async fn socket(address: SocketAddr) -> Option<TokioIo<TcpStream>> {
    let socket = TcpStream::connect(address).await.ok()?;
    socket.set_nodelay(true).ok()?;
    Some(TokioIo::new(socket))
}

impl Client {
    async fn connect(protocol: Protocol, address: SocketAddr) -> Self {
        match protocol {
            Protocol::Http1 => Self::Http1(address, Mutex::default(), Semaphore::new(1000)),
            Protocol::Http2(count) => {
                let mut senders = Vec::new();
                for _ in 0..count {
                    let handshake =
                        http2::handshake(TokioExecutor::new(), socket(address).await.unwrap());
                    let (sender, connection) = handshake.await.unwrap();
                    tokio::spawn(connection);
                    senders.push(sender);
                }
                Self::Http2(senders)
            }
            Protocol::Tonic => {
                let endpoint = Channel::from_shared(format!("http://{address}")).unwrap();
                Self::Tonic(endpoint.connect().await.unwrap())
            }
        }
    }

    async fn call(&self, essential: bool) -> Option<Answer> {
        let mut req = http::Request::get("http://localhost/")
            .body(String::new())
            .unwrap();
        if essential {
            req.headers_mut().insert("x-essential", 1.into());
        }
        let status = match self {
            Self::Http1(address, idle, connections) => {
                let _connection = connections.acquire().await;
                let reused = idle.lock().unwrap().pop();
                let mut sender = match reused {
                    Some(sender) => sender,
                    None => {
                        let handshake = http1::handshake(socket(*address).await?);
                        let (sender, connection) = handshake.await.ok()?;
                        tokio::spawn(connection);
                        sender
                    }
                };
                sender.ready().await.ok()?;
                let status = read(sender.send_request(req).await.ok()?).await?;
                idle.lock().unwrap().push(sender);
                status
            }
            Self::Http2(senders) => {
                let mut sender = senders[fastrand::usize(..senders.len())].clone();
                read(sender.send_request(req).await.ok()?).await?
            }
            Self::Tonic(channel) => {
                let mut call = tonic::Request::new(HealthCheckRequest::default());
                *call.metadata_mut() =
                    tonic::metadata::MetadataMap::from_headers(req.headers().clone());
                return match HealthClient::new(channel.clone()).check(call).await {
                    Ok(_) => Some(Answer::Served),
                    Err(status) => {
                        (status.code() == tonic::Code::Unavailable).then_some(Answer::Refused)
                    }
                };
            }
        };
        Some(if status.is_success() {
            Answer::Served
        } else {
            Answer::Refused
        })
    }
}

async fn read(response: http::Response<hyper::body::Incoming>) -> Option<http::StatusCode> {
    let (head, body) = response.into_parts();
    body.collect().await.ok().map(|_| head.status)
}
