use std::convert::Infallible;

use axum::body::Body;
use bytes::Bytes;
use futures::future::join_all;
use http::{HeaderMap, Method, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tower::{Layer, service_fn};
use tower_weir::{Bulkhead, BulkheadLayer};

use crate::support::*;

/// Reads the upload once `waiters` others have queued, and answers with trailers.
async fn server(db: &Bulkhead, wait: u64, waiters: usize, window: Option<u32>) -> String {
    let (listener, address) = listen().await;
    let watched = db.clone();
    let service = BulkheadLayer::from(db.clone())
        .wait(ms(wait))
        .layer(service_fn(move |req: Request<Incoming>| {
            let db = watched.clone();
            async move {
                while db.snapshot().admitted() == 1
                    && db.snapshot().refused() == 0
                    && db.queued() < waiters
                {
                    tokio::time::sleep(ms(1)).await;
                }
                req.into_body().collect().await.unwrap();
                let trailers = HeaderMap::from_iter([(http::header::ETAG, 7.into())]);
                let body = Full::new(Bytes::from("hello"))
                    .with_trailers(std::future::ready(Some(Ok(trailers))));
                Ok::<_, Infallible>(Response::new(body))
            }
        }));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = TowerToHyperService::new(service.clone());
            stream.set_nodelay(true).unwrap();
            tokio::spawn(async move {
                let mut builder = auto::Builder::new(TokioExecutor::new());
                builder.http2().initial_connection_window_size(window);
                _ = builder
                    .serve_connection(TokioIo::new(stream), service)
                    .await;
            });
        }
    });
    format!("http://{address}")
}

#[tokio::test]
async fn both_versions_of_http_are_admitted_and_refused() {
    let db = Bulkhead::new(1);
    let url = server(&db, 0, 0, None).await;
    let body = send(&http2_client(), get(&url))
        .await
        .into_body()
        .collect()
        .await
        .unwrap();
    assert_eq!(body.trailers().unwrap()["etag"], "7");
    assert_eq!(text(send(&client(), get(&url)).await).await, "hello");

    let _held = db.acquire(1, secs(30)).await.unwrap();
    for client in [client(), http2_client()] {
        for method in [Method::GET, Method::HEAD] {
            let response = send(
                &client,
                Request::builder()
                    .method(&method)
                    .uri(&url)
                    .body(Body::empty())
                    .unwrap(),
            )
            .await;
            assert_eq!(
                (response.status().as_u16(), header(&response, "retry-after")),
                (503, Some("1"))
            );
            assert_eq!(text(response).await.is_empty(), method == Method::HEAD);
        }
    }
}

async fn eight_uploads_on_one_connection(wait: u64, window: Option<u32>) -> usize {
    let url = server(&Bulkhead::new(1), wait, 7, window).await;
    let client = http2_client();
    let upload = |_| {
        status(
            &client,
            Request::post(&url).body(vec![0; 2 << 20].into()).unwrap(),
        )
    };
    let statuses = tokio::time::timeout(secs(60), join_all((0..8).map(upload)))
        .await
        .expect("the stall never ended");
    assert!(statuses.iter().all(|status| [200, 503].contains(status)));
    statuses.into_iter().filter(|&status| status == 200).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_uploads_stall_the_admitted_one_until_their_deadline() {
    assert!((1..8).contains(&eight_uploads_on_one_connection(2000, None).await));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wider_connection_window_avoids_the_stall() {
    assert_eq!(
        eight_uploads_on_one_connection(30_000, Some(16 << 20)).await,
        8
    );
}
