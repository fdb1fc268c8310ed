//! What the worst requests cost under long lists, against the same under a list of one.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::SocketAddr;
use std::time::Instant;

use http::{Request, Response};
use tokio::runtime::Runtime;
use tower::{Layer, ServiceExt, service_fn};
use tower_weir::Limits;

use crate::{Contender, compare};

const LONG: usize = 10_000;
const PLENTY: &str = "quota = '1000000000/s'";

/// The entries of a list, in which `#` stands for the entry's number and `@` for its network.
fn list(len: usize, entry: &str) -> String {
    let numbered = |n: usize| {
        let network = format!("10.{}.{}", n / 250, n % 250);
        entry.replace('#', &n.to_string()).replace('@', &network)
    };
    (0..len).map(numbered).collect()
}

fn request(path: &str, headers: &[(&str, &str)]) -> Request<String> {
    let mut req = Request::post(path).extension(SocketAddr::from(([10, 0, 0, 1], 4711)));
    for &(name, value) in headers {
        req = req.header(name, value);
    }
    req.body(String::new()).unwrap()
}

/// The time for one request, divided by `size`.
fn sends<'a>(
    runtime: &'a Runtime,
    file: &str,
    req: &Request<String>,
    size: usize,
) -> Contender<'a> {
    let inner =
        service_fn(|_| std::future::ready(Ok::<_, Infallible>(Response::new(String::new()))));
    let service = Limits::new(file.parse().unwrap())
        .layer()
        .unwrap()
        .layer(inner);
    let req = req.clone();
    Box::new(move || {
        runtime.block_on(tokio::task::coop::unconstrained(async {
            // The first request pays for what the other contender has left in the caches and the allocator.
            drop(service.clone().oneshot(req.clone()).await);
            let start = Instant::now();
            let mut sent = 0;
            while start.elapsed().as_micros() < 1000 {
                let response = black_box(service.clone().oneshot(req.clone()).await);
                assert_eq!(response.unwrap().status(), 200);
                sent += 1;
            }
            start.elapsed().as_nanos() as f64 / (sent * size) as f64
        }))
    })
}

pub fn run() {
    let runtime = &tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let case = |name: &str, ours, peer| {
        let name = &format!("matching: {name}");
        compare(name, ours, peer);
    };
    let dots = |len: usize| request(&format!("/ok0/7{}", "/a/..".repeat(len / 5)), &[]);
    let one_segment = request(&format!("/ok0/{}", "a".repeat(60_000)), &[]);
    let lines = request("/", &[("user-agent", "curl"); 99]);
    let hops = request("/", &[("x-forwarded-for", &"10.0.0.1,".repeat(6000))]);
    let login = request("/login", &[]);
    let agent = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/126.0 Safari/537.36";
    let browser = request("/", &[("user-agent", agent), ("host", "a.b.example.com")]);
    let parameters = request(&format!("/?{}", "a=1&".repeat(15_000)), &[]);

    // A file with its list in place of `..`, and an entry of that list.
    let rows = [
        ("60 KB of dot segments, exempt paths", "requests.exempt.path = [..]".into(), "'/ok#/{id}',", &dots(60_000)),
        (
            "the same, `match`, `except` and `essential` with a parameter as the key",
            "[bulkhead.a]\nlimit = 9\nkey = 'param:id'\nmatch.path = [..]\nexcept.path = [..]\nessential.path = [..]".into(),
            "'/ok#/{id}',",
            &dots(60_000),
        ),
        ("one segment of 60 KB, parameters with a prefix", "requests.block.path = [..]".into(), "'/ok0/v#{id}',", &one_segment),
        ("99 header lines, clauses with a value each", "requests.block = [..]".into(), "{ header.user-agent = 'bot#' },", &lines),
        ("the same, clauses that all name that value", "requests.block = [..]".into(), "{ header = { user-agent = 'curl', x-# = 'a' } },", &lines),
        ("the same, clauses with a header each", "requests.block = [..]".into(), "{ header.x-# = 'a' },", &lines),
        (
            "one path, clauses with that path and a range each",
            "requests.block = [..]".to_owned(),
            "{ path = '/login', address = '@.128/25' },",
            &login,
        ),
        (
            "6,000 forwarded entries, trusted proxies",
            format!("requests.trusted_proxies = [..]\nrate.a = {{ match = 'all', key = 'ip', {PLENTY} }}"),
            "'@.0/25',",
            &hops,
        ),
        ("a browser, words in the user agent", "requests.block.contains.'header:user-agent' = [..]".into(), "'#bot',", &browser),
        ("the same, wildcard hosts", "requests.block.host = [..]".into(), "'*.#.example.com',", &browser),
        ("15,000 query parameters, clauses with a `has` each", "requests.block = [..]".into(), "{ has = 'query:p#' },", &parameters),
        ("any request, statuses in `count`", format!("rate.a = {{ match = 'all', count = [..], {PLENTY} }}"), "401,", &login),
    ];
    for (name, file, entry, req) in rows {
        let [long, short] = [LONG, 1].map(|len| file.replace("..", &list(len, entry)));
        case(
            name,
            sends(runtime, &long, req, 1),
            sends(runtime, &short, req, 1),
        );
    }

    let exempt = format!("requests.exempt.path = [{}]", list(LONG, "'/ok#/{id}',"));
    let [long, short] =
        [60, 6].map(|kilobytes| sends(runtime, &exempt, &dots(1000 * kilobytes), kilobytes));
    case("each KB of a path of 60 KB, against 6 KB", long, short);

    let limit = format!("rate.r# = {{ match.header.user-agent = 'curl', {PLENTY} }}\n");
    let one_line = request("/", &[("user-agent", "curl")]);
    let [repeated, once] =
        [&lines, &one_line].map(|req| sends(runtime, &list(1000, &limit), req, 1));
    case(
        "1,000 limits that all match 99 header lines, against one line",
        repeated,
        once,
    );

    let limit = format!("rate.r# = {{ match = 'all', headers = true, {PLENTY} }}\n");
    let [many, few] = [LONG, 100].map(|len| sends(runtime, &list(len, &limit), &login, len));
    case("each of 10,000 limits with headers, against 100", many, few);
}
