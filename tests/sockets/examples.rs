//! The examples, run as a user runs them.

use crate::support::*;

#[tokio::test]
async fn the_server_answers_200_503_and_429_and_keeps_its_routes_apart() {
    let server = Example::serve("server", &["--quota", "100 per hour", "--slots=2"]).await;
    let client = client();
    let slow = [(); 3].map(|()| tokio::spawn(status(&client, server.get("/search?ms=600000"))));
    assert_eq!(futures::future::select_all(slow).await.0.unwrap(), 503);
    assert_eq!(
        passing(&client, 30, |_| server.get("/checkout?ms=10")).await,
        30
    );
    assert_eq!(status(&client, server.get("/checkout?ms=soon")).await, 400);
    assert_eq!(
        passing(&client, 40, |_| server.get("/checkout?ms=2000")).await,
        32
    );
    passing(&client, 30, |_| server.get("/checkout")).await;
    assert_eq!(status(&client, server.get("/checkout")).await, 429);
    assert_eq!(status(&client, server.get("/healthz")).await, 200);
}

#[cfg(unix)]
#[tokio::test]
async fn the_server_stops_cleanly_on_ctrl_c() {
    let mut server = Example::serve("server", &[]).await;
    assert_eq!(status(&client(), server.get("/search")).await, 200);
    signal("INT", server.child.id().unwrap());
    assert!(server.child.wait().await.unwrap().success());
}

#[tokio::test]
async fn a_bad_flag_gets_one_line_that_names_it() {
    let rows: [(&[&str], &str); 5] = [
        (&["--quota", "100"], "no period"),
        (&["--slots", "-1"], "--slots"),
        (&["--slot", "1"], "'--slot'"),
        (&["--quota"], "missing argument"),
        (&["--listen", "3000"], "--listen"),
    ];
    for (args, cause) in rows {
        let output = Example::command("server", args).output().await.unwrap();
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(
            !output.status.success() && error.lines().count() == 1 && error.contains(cause),
            "{error}"
        );
    }
}

#[tokio::test]
async fn the_hyper_client_backs_off_when_told() {
    let output = Example::run("hyper", &[]).await;
    assert!(output.matches("200 OK").count() >= 4, "{output}");
}

#[tokio::test]
async fn the_importer_is_never_refused_and_stops_at_the_first_error() {
    let numbers = |output: &str| {
        output
            .split(' ')
            .filter_map(|word| word.parse().ok())
            .collect::<Vec<u64>>()
    };
    let output = Example::run("importer", &[]).await;
    assert!(
        matches!(numbers(&output)[..], [10_000, 0, 1..=8]),
        "{output}"
    );

    // A list this long fits in no memory.
    let output = Example::command("importer", &["1000000000000000", "100"])
        .output()
        .await
        .unwrap();
    assert!(
        !output.status.success()
            && String::from_utf8(output.stderr)
                .unwrap()
                .contains("id 100: 422")
    );
    assert!(numbers(&String::from_utf8(output.stdout).unwrap())[0] < 5000);
}

#[cfg(feature = "tonic")]
#[tokio::test]
async fn the_grpc_example_shows_both_refusals() {
    let output = Example::run("grpc", &[]).await;
    assert!(
        [
            "Some(Unavailable)",
            "call 3: ok",
            "call 4: ResourceExhausted"
        ]
        .iter()
        .all(|text| output.contains(text)),
        "{output}"
    );
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn in_the_streams_example_a_handler_returns_a_rejection() {
    let server = Example::serve("streams", &[]).await;
    let both =
        futures::future::join_all([(); 2].map(|()| send(&client(), server.get("/export")))).await;
    let refusal = both
        .into_iter()
        .find(|response| response.status() == 503)
        .unwrap();
    assert_eq!(header(&refusal, "retry-after"), Some("1"));
    assert!(text(refusal).await.contains(r#""status":503"#));
}

#[cfg(all(feature = "axum", feature = "calendar"))]
#[tokio::test]
async fn the_gateway_charges_what_was_streamed_and_keeps_within_its_provider() {
    use http_body_util::BodyExt;

    let server = Example::serve("gateway", &[]).await;
    let ask = |key: &str, prompt: &str| {
        let req = http::Request::post(format!("{}/complete", server.url)).header("x-api-key", key);
        send(&client(), req.body(prompt.to_owned().into()).unwrap())
    };
    let used = |response: &http::Response<_>| -> u64 {
        header(response, "x-monthly-tokens-used")
            .unwrap()
            .parse()
            .unwrap()
    };
    // This prompt is refused, which shows the count and adds nothing to it.
    let too_long = "a".repeat(9000);
    assert_eq!(ask("made-up", "hi").await.status(), 401);

    let first = ask("acme-web", "12345678").await;
    let names = first.headers().keys();
    assert_eq!(
        names
            .filter(|name| name.as_str().starts_with("x-ratelimit-"))
            .count(),
        6
    );
    assert_eq!(header(&first, "x-ratelimit-remaining-tokens"), Some("1700"));
    assert_eq!(text(first).await, "word ".repeat(10));
    eventually("the organisation is charged 12 tokens", async || {
        used(&ask("acme-batch", &too_long).await) == 2742
    })
    .await;

    // The estimate is 300 tokens, and the whole answer would cost 210.
    let mut stream = ask("hobby", &"a ".repeat(20)).await.into_body();
    stream.frame().await.unwrap().unwrap();
    let refusal = ask("hobby", "hi").await;
    assert_eq!((refusal.status().as_u16(), used(&refusal)), (429, 900));
    drop(stream);
    eventually("a client that hangs up pays for what it got", async || {
        (611..810).contains(&used(&ask("hobby", &too_long).await))
    })
    .await;

    // The provider allows five calls in two seconds, and the gateway would turn its 429 into a 503.
    assert_eq!(ask("acme-web", "").await.status(), 200);
    let more = futures::future::join_all([(); 6].map(|()| ask("acme-web", ""))).await;
    assert!(more.iter().all(|response| response.status() == 200));
}

#[tokio::test]
#[ignore = "needs PostgreSQL at DATABASE_URL"]
async fn bulkheads_keep_the_fast_route_up_when_queries_are_slow() {
    let output = Example::run("postgres", &[]).await;
    println!("{output}");
    let row = |name: &str| -> Vec<u32> {
        let figures = output
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .unwrap();
        figures
            .split_whitespace()
            .map(|figure| figure.parse().unwrap())
            .collect()
    };
    assert!(matches!(row("peak connections")[..], [20, 12..=20]));
    assert!(matches!(row("fast route: 200")[..], [0..100, 160]));
    assert!(matches!(row("slow route: 503")[..], [0, 130..=160]));
    assert!(matches!(row("slow route: 200")[..], [_, 12..=160]));
    assert!(matches!(row("slow route: failed")[..], [1..=160, 0]));
}

#[tokio::test]
async fn the_crawler_fetches_every_page_of_a_site_that_pushes_back() {
    let output = Example::run("crawler", &[]).await;
    assert!(output.contains("fetched 20 pages"), "{output}");
}
