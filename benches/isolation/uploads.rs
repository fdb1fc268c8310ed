//! The heap of a server to which 200 clients each send 16 MiB at once.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, Request};
use axum::middleware::map_request;
use futures::StreamExt;
use futures::future::try_join_all;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use peak_alloc::PeakAlloc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tower::BoxError;
use tower_weir::{Bulkhead, BulkheadLayer};

use crate::support::{listen, ms, secs};

#[global_allocator]
static HEAP: PeakAlloc = PeakAlloc;

const BUDGET: u64 = 256 << 20;
static CHUNK: [u8; 1 << 16] = [0; 1 << 16];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Length {
    Declared,
    Chunked,
    Understated,
}

/// It allocates next to nothing, so the heap is the server's. Returns whether it was served.
async fn upload(server: SocketAddr, length: Length) -> Result<bool, BoxError> {
    let [framing, before, after, end] = match length {
        Length::Declared => ["content-length: 16777216", "", "", ""],
        _ => [
            "transfer-encoding: chunked",
            "10000\r\n",
            "\r\n",
            "0\r\n\r\n",
        ],
    };
    let mut socket = TcpStream::connect(server).await?;
    socket
        .write_all(format!("POST / HTTP/1.1\r\nhost: x\r\n{framing}\r\n\r\n").as_bytes())
        .await?;
    for _ in 0..256 {
        for part in [before.as_bytes(), &CHUNK, after.as_bytes()] {
            socket.write_all(part).await?;
        }
    }
    socket.write_all(end.as_bytes()).await?;
    let mut line = [0; 12];
    socket.read_exact(&mut line).await?;
    assert!(matches!(&line[9..], b"200" | b"503"));
    Ok(line.ends_with(b"200"))
}

/// hyper itself cuts a body at its declared length, so only middleware can understate one.
async fn understate(mut req: Request) -> Request {
    req.headers_mut().remove(TRANSFER_ENCODING);
    req.headers_mut().insert(CONTENT_LENGTH, 1000.into());
    req
}

/// Returns how many were served, and by how many MiB the heap grew at most.
async fn wave(mut app: Router, length: Length) -> Result<(usize, f64), BoxError> {
    if length == Length::Understated {
        app = app.layer(map_request(understate));
    }
    let (listener, address) = listen().await;
    let server =
        tokio::spawn(axum::serve(listener, app.layer(DefaultBodyLimit::disable())).into_future());
    sleep(ms(500)).await;
    HEAP.reset_peak_usage();
    let before = HEAP.current_usage();
    let served = try_join_all((0..200).map(|_| upload(address, length))).await?;
    server.abort();
    let grown = (HEAP.peak_usage() - before) as f64 / f64::from(1 << 20);
    Ok((served.into_iter().filter(|&served| served).count(), grown))
}

#[tokio::main]
pub async fn run() -> Result<(), BoxError> {
    println!(
        "| Length | Served | Most counted, MiB | Heap, MiB | hyper alone, MiB | Beyond that, in budgets |\n|---|---|---|---|---|---|"
    );
    for length in [Length::Declared, Length::Chunked, Length::Understated] {
        let discards =
            Router::new().fallback(async |body: Body| _ = body.into_data_stream().count().await);
        let (_, baseline) = wave(discards, length).await?;

        let memory = Bulkhead::new(BUDGET);
        let most = Arc::new(AtomicU64::new(0));
        let layer = BulkheadLayer::from(memory.clone()).cost_by_body();
        let seen = most.clone();
        // It keeps its body until the whole wave has arrived.
        let keeps = async move |_body: Bytes| {
            seen.fetch_max(memory.in_flight(), Relaxed);
            sleep(secs(10)).await;
        };
        let (served, heap) = wave(Router::new().fallback(keeps).layer(layer), length).await?;
        let beyond = (heap - baseline) / (BUDGET >> 20) as f64;
        println!(
            "| {length:?} | {served} | {} | {heap:.0} | {baseline:.0} | {beyond:.2} |",
            most.load(Relaxed) >> 20
        );
    }
    Ok(())
}
