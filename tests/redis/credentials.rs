//! Passwords that rotate, as the tokens of Entra and of ElastiCache's IAM do.

use std::pin::Pin;

use futures::{Stream, stream};
use redis::{BasicAuth, RedisResult, StreamingCredentialsProvider};
use tokio::sync::watch;
use tower_weir::{OnFailure, Quota, RedisRateLimiter, RedisStore};

use crate::server::*;
use crate::support::*;

/// It panics on an empty token.
struct Tokens(watch::Receiver<&'static str>);

impl StreamingCredentialsProvider for Tokens {
    fn subscribe(&self) -> Pin<Box<dyn Stream<Item = RedisResult<BasicAuth>> + Send>> {
        let mut tokens = self.0.clone();
        tokens.mark_changed();
        Box::pin(stream::unfold(tokens, async |mut tokens| {
            tokens.changed().await.ok()?;
            let token = *tokens.borrow_and_update();
            assert!(!token.is_empty(), "the provider has no token");
            Some((Ok(BasicAuth::new("weir".into(), token.into())), tokens))
        }))
    }
}

async fn start(token: &'static str) -> (Server, watch::Sender<&'static str>, RedisStore) {
    let server = Server::with(free_port(), "user weir on >first ~weir:* +@all", &[]).await;
    let (issuer, tokens) = watch::channel(token);
    let store = server.store().credentials(Tokens(tokens));
    (server, issuer, store.on_failure(OnFailure::Refuse))
}

fn is_logged_in(server: &Server) -> bool {
    server.run::<String>("CLIENT LIST").contains("user=weir")
}

#[tokio::test]
async fn open_and_new_connections_use_the_newest_token() {
    let (server, issuer, store) = start("first").await;
    let rate = RedisRateLimiter::new(&store, "api", Quota::per_hour(5)).unwrap();
    rate.try_acquire(1).await.unwrap();

    server.run::<()>("ACL SETUSER weir <first >second");
    let logins = server.calls_of("auth");
    issuer.send_replace("second");
    eventually("it logs in again", async || {
        server.calls_of("auth") > logins
    })
    .await;

    server.run::<()>("CLIENT KILL USER weir");
    assert_eq!(rate.available().await, Ok(4));
    assert!(is_logged_in(&server));
}

#[tokio::test]
async fn an_expired_token_or_a_panic_is_an_outage_that_the_next_token_ends() {
    for (token, cause) in [("expired", "WRONGPASS"), ("", "panicked")] {
        let (server, issuer, store) = start(token).await;
        let down = until_down(&store).await;
        assert!(down.contains(cause), "{down}");
        issuer.send_replace("first");
        until_up(&store).await;
        assert!(is_logged_in(&server));
    }
}
