//! Stands in for a model's provider. It allows five calls in two seconds, and streams one token every 10 ms.

use std::convert::Infallible;
use std::time::Duration;

use axum::{Router, body::Body, routing::post};
use futures::{StreamExt, stream};
use tokio::net::TcpListener;
use tower_weir::{Quota, RateLayer};

use crate::openai;

pub const LONGEST_ANSWER: u64 = 200;

/// It answers with ten words for each word of the prompt.
async fn complete(prompt: String) -> Body {
    let words = LONGEST_ANSWER.min(10 * prompt.split_whitespace().count() as u64);
    Body::from_stream(stream::iter(0..words).then(async |_| {
        tokio::time::sleep(Duration::from_millis(10)).await;
        Ok::<_, Infallible>("word ")
    }))
}

/// Returns its URL.
pub async fn start() -> std::io::Result<String> {
    let requests = RateLayer::new(Quota::sliding(5, Duration::from_secs(2)))
        .usage_headers(openai::write(openai::REQUESTS));
    let tokens = RateLayer::new(Quota::per_minute(30_000))
        .cost(|_| LONGEST_ANSWER)
        .usage_headers(openai::write(openai::TOKENS));
    let app = Router::new()
        .route("/", post(complete))
        .layer(requests.and(tokens));

    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}
