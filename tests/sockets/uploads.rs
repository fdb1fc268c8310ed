//! A budget of bytes in front of real uploads.

use std::io::Write;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::DefaultBodyLimit;
use flate2::{Compression, write::GzEncoder};
use futures::future::join_all;
use http::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tower_http::decompression::RequestDecompressionLayer;
use tower_weir::{Bulkhead, BulkheadLayer};

use crate::support::*;

fn app(memory: &Bulkhead) -> Router {
    Router::new()
        .fallback(async |_: Bytes| sleep(ms(100)).await)
        .layer(BulkheadLayer::from(memory.clone()).cost_by_body())
        .layer(DefaultBodyLimit::disable())
}

/// These clients write everything before they read, so they see a 503 only if the rest is read.
#[tokio::test]
async fn chunked_uploads_that_outgrow_the_budget_read_the_layers_answer() {
    let memory = Bulkhead::new(4 << 20);
    let url = serve(app(&memory)).await;
    let chunk = [b"10000\r\n", &[0; 1 << 16][..], b"\r\n"].concat();
    let statuses = join_all((0..20).map(async |_| {
        let mut socket = TcpStream::connect(&url["http://".len()..]).await.unwrap();
        socket
            .write_all(b"POST / HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n")
            .await
            .unwrap();
        for _ in 0..16 {
            sleep(ms(5)).await;
            socket.write_all(&chunk).await.unwrap();
            assert!(memory.in_flight() <= 4 << 20);
        }
        socket.write_all(b"0\r\n\r\n").await.unwrap();
        let mut line = [0; 12];
        socket.read_exact(&mut line).await.unwrap();
        line
    }))
    .await;
    let count = |line| statuses.iter().filter(|&status| status == line).count();
    let [served, refused] = [b"HTTP/1.1 200", b"HTTP/1.1 503"].map(count);
    assert!(
        served >= 4 && refused > 0 && served + refused == 20,
        "{served} {refused}"
    );
}

#[tokio::test]
async fn a_body_counts_at_its_decompressed_size_behind_a_layer_that_decompresses() {
    let url = serve(app(&Bulkhead::new(1 << 20)).layer(RequestDecompressionLayer::new())).await;
    for (size, expected) in [(1 << 20, 200), (4 << 20, 413)] {
        let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
        packed.write_all(&vec![0; size]).unwrap();
        let req = Request::post(&url).header("content-encoding", "gzip");
        let req = req.body(Body::from(packed.finish().unwrap())).unwrap();
        assert_eq!(client().request(req).await.unwrap().status(), expected);
    }
}
