//! A polite crawler on reqwest: `cargo run --example crawler`
//!
//! Each host gets its own rate and its own cap, and a host that sends `Retry-After` is left alone for
//! that long. The example starts the two sites that it crawls.

use std::time::{Duration, Instant};

use axum::Router;
use axum::response::Redirect;
use axum::routing::get;
use futures::future::try_join_all;
use reqwest::{Client, Request, Response, StatusCode, Url};
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_weir::{BulkheadLayer, Key, Quota, RateLayer};

/// The sites here differ only in their ports, so the port is part of the key.
fn host(req: &Request) -> Option<Key> {
    Some(Key::new(req.url().authority()))
}

fn retry_after(result: &Result<Response, BoxError>) -> Option<Duration> {
    let refusal = result
        .as_ref()
        .ok()
        .filter(|res| matches!(res.status().as_u16(), 429 | 503))?;
    let text = refusal.headers().get("retry-after")?.to_str().ok()?;
    let until_date = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(std::time::SystemTime::now())
            .ok()
    };
    text.parse()
        .ok()
        .map(Duration::from_secs)
        .or_else(until_date)
}

fn polite(
    client: Client,
) -> impl Service<Request, Response = Response, Error = BoxError, Future: Send> + Clone {
    let patience = Duration::from_secs(60);
    let rate = RateLayer::new(Quota::per_second(20).burst(2))
        .wait(patience)
        .typed()
        .key(host)
        .obey_retry_after(patience / 2, retry_after);
    let connections = BulkheadLayer::new(2).wait(patience).typed().key(host);
    rate.and(connections).layer(client.map_err(BoxError::from))
}

/// The layers never retry, so the crawler does. Its next call waits out the pause.
async fn fetch<S>(client: S, url: Url) -> Result<(), BoxError>
where
    S: Service<Request, Response = Response, Error = BoxError> + Clone,
{
    for _ in 0..5 {
        let response = client
            .clone()
            .oneshot(Request::new(reqwest::Method::GET, url.clone()))
            .await?;
        // The layers keep reqwest's own types, so the address after a redirect is still there.
        println!(
            "{} {url} from {}",
            response.status().as_u16(),
            response.url()
        );
        if response.status() != StatusCode::TOO_MANY_REQUESTS {
            return Ok(());
        }
    }
    Err(format!("{url} kept refusing").into())
}

async fn start_site(quota: Quota) -> Result<Url, BoxError> {
    let app = Router::new()
        .route("/page/{number}", get("a page").layer(RateLayer::new(quota)))
        .route("/", get(async || Redirect::permanent("/page/0")));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?).parse()?;
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(url)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // The second site allows less than the crawler's own rate.
    let sites = [
        start_site(Quota::per_second(100)).await?,
        start_site(Quota::per_second(5)).await?,
    ];
    let (client, start) = (
        polite(Client::builder().no_proxy().build()?),
        Instant::now(),
    );

    let paths = || std::iter::once("/".to_owned()).chain((1..10).map(|n| format!("/page/{n}")));
    let urls = sites
        .iter()
        .flat_map(|site| paths().map(|path| site.join(&path)));
    let urls = urls.collect::<Result<Vec<_>, _>>()?;
    let pages = try_join_all(urls.into_iter().map(|url| fetch(client.clone(), url))).await?;
    println!("fetched {} pages in {:.1?}", pages.len(), start.elapsed());
    Ok(())
}
