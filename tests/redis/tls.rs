//! Servers behind TLS.

use futures::future::join_all;
use tempfile::NamedTempFile;
use tower_weir::{OnFailure, Quota, RedisRateLimiter, RedisStore};

use crate::cluster;
use crate::server::*;
use crate::support::*;

/// A self-signed certificate and its key, in one file.
struct Certificate(NamedTempFile);

impl Certificate {
    fn of(name: &str) -> Self {
        let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, made.cert.pem() + &made.signing_key.serialize_pem()).unwrap();
        Self(file)
    }

    fn settings(&self, port: u16) -> String {
        let pem = self.0.path();
        format!("tls-port {port}\ntls-cert-file {pem:?}\ntls-key-file {pem:?}\ntls-auth-clients no")
    }

    /// How many of 60 keys pass through a store that trusts this certificate.
    async fn sweep(&self, url: String) -> usize {
        let certificates = redis::TlsCertificates {
            client_tls: None,
            root_cert: Some(std::fs::read(&self.0).unwrap()),
        };
        let store = RedisStore::from(redis::Client::build_with_tls(url, certificates).unwrap());
        let store = store.timeout(secs(20)).on_failure(OnFailure::Refuse);
        let rate = RedisRateLimiter::new(&store, "api", Quota::per_hour(5)).unwrap();
        let answers = join_all((0..60).map(|n| rate.for_key(n.into()).try_acquire(1))).await;
        answers.iter().flatten().count()
    }
}

#[tokio::test]
async fn tls_works_through_a_client_of_ones_own() {
    let (certificate, port) = (Certificate::of("127.0.0.1"), free_port());
    let server = Server::with(free_port(), &certificate.settings(port), &[]).await;
    assert_eq!(
        certificate
            .sweep(format!("rediss://127.0.0.1:{port}"))
            .await,
        60
    );
    assert_eq!(server.keys().len(), 60);
    assert_eq!(
        certificate
            .sweep(format!("rediss://localhost:{port}"))
            .await,
        0
    );
}

/// As in Azure, the nodes go by their addresses, and the certificate has only the cluster's name.
#[tokio::test]
async fn cluster_nodes_may_show_a_certificate_for_the_name_in_the_url() {
    let (certificate, mut port) = (Certificate::of("localhost"), 0);
    let nodes = cluster::start_with(|| {
        port = free_port();
        format!(
            "{}\ncluster-announce-port {port}",
            certificate.settings(port)
        )
    })
    .await;
    assert_eq!(
        certificate
            .sweep(format!("rediss://localhost:{port}"))
            .await,
        60
    );
    assert!(nodes.iter().all(|node| node.keys().len() >= 10));
}

#[tokio::test]
#[ignore = "it builds another crate"]
async fn a_crate_with_no_other_dependency_connects_if_it_trusts_the_certificate() {
    let (certificate, port) = (Certificate::of("localhost"), free_port());
    let server = Server::with(free_port(), &certificate.settings(port), &[]).await;
    // With the same versions and the same directory, it builds few dependencies again.
    std::fs::copy("Cargo.lock", "tests/tls/Cargo.lock").unwrap();
    for (trusted, outcome) in [
        (&certificate, "Ok(()), Up"),
        (&Certificate::of("localhost"), "invalid peer certificate"),
    ] {
        let output = cargo()
            .args(["run", "--manifest-path", "tests/tls/Cargo.toml"])
            .args(["--target-dir", concat!(env!("CARGO_TARGET_TMPDIR"), "/..")])
            .arg(format!("rediss://localhost:{port}"))
            .env("SSL_CERT_FILE", trusted.0.path())
            .output()
            .unwrap();
        let printed = String::from_utf8_lossy(&output.stdout);
        assert!(printed.contains(outcome), "{output:?}");
    }
    assert_eq!(server.keys().len(), 1);
}
