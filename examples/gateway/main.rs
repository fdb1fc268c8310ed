//! A small AI gateway: `cargo run --features axum,calendar --example gateway`
//!
//! Each API key has limits on requests and tokens, and its organisation has a monthly cap. The provider behind
//! it is a stand-in that this program starts.

mod openai;
mod provider;
#[allow(dead_code)]
#[path = "../shop/mod.rs"]
mod shop;

use std::time::Duration;

use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request, State, rejection::StringRejection};
use axum::http::{StatusCode, request::Parts};
use axum::response::Response;
use axum::routing::post;
use axum::{Router, middleware};
use futures::TryStreamExt;
use hyper::body::Incoming;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt};
use tower_weir::{
    BulkheadLayer, Charge, ClientAddress, Key, Quota, RateLayer, RateLimiter, Reason, Rejection,
};

/// About four bytes make a token.
const LONGEST_PROMPT: usize = 400;
/// What a request is charged until its real cost is known.
const ESTIMATE: u64 = LONGEST_PROMPT as u64 / 4 + provider::LONGEST_ANSWER;

struct Organisation {
    name: &'static str,
    /// `None` is the free plan.
    plan: Option<Quota>,
    /// This stands for your ledger, which is what you bill from.
    used_this_month: u64,
}

static ACME: Organisation = Organisation {
    name: "acme",
    plan: Some(Quota::per_calendar_month(1_000_000)),
    used_this_month: 2730,
};
static HOBBY: Organisation = Organisation {
    name: "hobby",
    plan: None,
    used_this_month: 600,
};

#[derive(Clone)]
struct Account {
    api_key: Key,
    organisation: &'static Organisation,
}

async fn authenticate(mut req: Request) -> Result<Request, StatusCode> {
    let secret = req
        .headers()
        .get("x-api-key")
        .ok_or(StatusCode::UNAUTHORIZED)?;
    let organisation = match secret.as_bytes() {
        b"acme-web" | b"acme-batch" => &ACME,
        b"hobby" => &HOBBY,
        _ => return Err(StatusCode::UNAUTHORIZED),
    };
    let api_key = Key::new(secret);
    req.extensions_mut().insert(Account {
        api_key,
        organisation,
    });
    Ok(req)
}

fn api_key(req: &Parts) -> Option<Key> {
    Some(req.extensions.get::<Account>()?.api_key)
}

fn organisation(req: &Parts) -> Option<&'static Organisation> {
    Some(req.extensions.get::<Account>()?.organisation)
}

fn organisation_key(req: &Parts) -> Option<Key> {
    Some(Key::new(organisation(req)?.name))
}

type Upstream = BoxCloneSyncService<String, Response<Incoming>, BoxError>;

/// Its quotas are only ceilings. The provider's own counts hold it back, whoever else uses the account.
fn upstream(url: String) -> Upstream {
    let cap = Duration::from_secs(20);
    let patient = |quota| RateLayer::new(quota).wait(2 * cap).typed();
    let requests = patient(Quota::per_second(1000)).obey_remaining(
        cap,
        |result: &Result<Response<Incoming>, BoxError>| {
            openai::read(result.as_ref().ok()?.headers(), openai::REQUESTS)
        },
    );
    let tokens = patient(Quota::per_second(1_000_000))
        .cost(|prompt: &String| prompt.len() as u64 / 4 + provider::LONGEST_ANSWER)
        .obey_remaining(cap, |result| {
            openai::read(result.as_ref().ok()?.headers(), openai::TOKENS)
        });
    let client = Client::builder(TokioExecutor::new()).build_http();
    let call = tower::service_fn(move |prompt: String| {
        let (client, req) = (client.clone(), Request::post(&url).body(prompt));
        async move { Ok(client.request(req?).await?) }
    });
    Upstream::new(requests.and(tokens).layer(call))
}

async fn complete(
    State(upstream): State<Upstream>,
    charge: Charge,
    prompt: Result<String, StringRejection>,
) -> axum::response::Result<Body> {
    // A call that fails, or whose client leaves before the answer starts, costs no tokens.
    charge.record(0);
    let prompt = prompt?;
    let mut tokens = prompt.len() as u64 / 4;
    let answer = match upstream.oneshot(prompt).await {
        Ok(answer) if answer.status().is_success() => Body::new(answer.into_body()),
        _ => return Err(Rejection::new(Reason::Full, Some(Duration::from_secs(5))).into()),
    };
    let metered = answer.into_data_stream().inspect_ok(move |text| {
        tokens += text.iter().filter(|&&byte| byte == b' ').count() as u64;
        charge.record(tokens);
    });
    Ok(Body::from_stream(metered))
}

async fn run() -> Result<(), shop::Error> {
    let [listen] = shop::flags([("listen", "127.0.0.1:3000")])?;

    let requests = RateLayer::new(Quota::per_minute(20))
        .key(api_key)
        .usage_headers(openai::write(openai::REQUESTS));
    let tokens = RateLayer::new(Quota::per_minute(2000))
        .key(api_key)
        .cost(|_| ESTIMATE)
        .with_handle()
        .usage_headers(openai::write(openai::TOKENS));

    let monthly = RateLimiter::new(Quota::per_calendar_month(1000));
    for organisation in [&ACME, &HOBBY] {
        let key = monthly.for_key(Key::new(organisation.name));
        let key = organisation.plan.map_or(key, |plan| key.with_plan(plan));
        key.set_used(organisation.used_this_month);
    }
    let monthly = RateLayer::from(monthly)
        .key(organisation_key)
        .plan(|req| organisation(req)?.plan)
        .cost(|_| ESTIMATE)
        .with_handle()
        .usage_headers(|usage, headers| {
            headers.insert("x-monthly-tokens-used", usage[0].used().into());
        });
    let streams = BulkheadLayer::new(8).key(organisation_key);

    // Anyone can make up an API key, so a limit by address guards authentication itself.
    let failed_logins = RateLayer::new(Quota::per_minute(30))
        .key_by_address(ClientAddress::new())
        .count([StatusCode::UNAUTHORIZED]);
    let app = Router::new()
        .route("/complete", post(complete))
        .route_layer((
            failed_logins,
            DefaultBodyLimit::max(LONGEST_PROMPT),
            middleware::map_request(authenticate),
            requests.and(tokens).and(monthly).and(streams),
        ))
        .with_state(upstream(provider::start().await?));

    let hints =
        "\nThe keys are acme-web, acme-batch and hobby. Hang up early, and see what that cost:
  curl -iN -H 'x-api-key: acme-web' -d 'a short prompt' URL/complete\n";
    shop::serve(app, &listen, hints).await
}

#[tokio::main]
async fn main() -> std::process::ExitCode {
    shop::exit(run().await)
}
