use std::io::Seek;
use std::sync::Arc;

use tower_weir::{Key, Quota, RateLimiter};
use tracing::Level;

use crate::support::*;

async fn logged(level: Level, work: impl Future) -> String {
    let file = Arc::new(tempfile::tempfile().unwrap());
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_ansi(false)
        .with_writer(file.clone())
        .finish();
    let _installed = tracing::subscriber::set_default(subscriber);
    work.await;
    (&*file).rewind().unwrap();
    std::io::read_to_string(&*file).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_refusals_is_one_warning_every_ten_seconds() {
    // With a single subscriber, tracing lets whichever thread logs first decide that nobody
    // listens.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let flood = async || {
        let rate = RateLimiter::new(Quota::per_hour(1)).named("api");
        for _ in 0..=2500 {
            _ = rate.for_key(Key::new("secret")).try_acquire(1);
            tokio::time::advance(ms(10)).await;
        }
        rate.set_quota(Quota::per_second(7));
    };
    let log = logged(Level::INFO, flood()).await;
    let lines: Vec<_> = log.lines().collect();
    assert_eq!(lines.len(), 4, "{log}");
    assert!(
        [
            "WARN",
            r#"limit="api""#,
            "rate limit exceeded",
            "total=2001"
        ]
        .iter()
        .all(|part| lines[2].contains(part)),
        "{log}"
    );
    assert!(lines[3].contains("limit changed") && lines[3].contains("to=7/s"));

    let log = logged(Level::DEBUG, flood()).await;
    assert!(log.matches("request refused").count() == 2500 && !log.contains("secret"));

    #[cfg(feature = "redis")]
    {
        tokio::time::resume();
        let address = listen().await.1;
        let store = tower_weir::RedisStore::new(&format!("redis://:secret@{address}")).unwrap();
        let outage = async {
            _ = store.status();
            tokio::time::sleep(ms(500)).await;
        };
        let log = logged(Level::INFO, outage).await;
        assert!(
            log.matches("store is down").count() == 1
                && log.contains(&address.to_string())
                && !log.contains("secret"),
            "{log}"
        );
    }
}
