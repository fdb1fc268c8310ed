//! The `policy` example, as a process.

use crate::support::*;

#[tokio::test]
async fn it_serves_its_sample_reloads_it_drains_and_restarts() {
    let directory = tempfile::tempdir().unwrap();
    let (path, sample) = (
        directory.path().join("policy.toml"),
        include_str!("../../examples/policy.toml"),
    );
    std::fs::write(&path, sample).unwrap();
    let flags = ["--admin", "127.0.0.1:0", "--config", path.to_str().unwrap()];
    let mut server = Example::serve("policy", &flags).await;
    let checked = Example::run("policy", &[&flags[..], &["--check"]].concat()).await;
    assert!(checked.contains("valid"));
    let url = server.url.clone();
    let call = |path: &str, user| {
        status(
            &client(),
            with_headers(&format!("{url}{path}"), &[("x-user", user)]),
        )
    };
    assert_eq!(call("/v1/chat?used=20000&status=201", "ada").await, 201);
    assert_eq!(call("/v1/chat", "ada").await, 429);
    assert_eq!(call("/", "u-666").await, 403);

    std::fs::write(&path, sample.replace("u-666", "u-667")).unwrap();
    server.logged("reloaded").await;
    assert_eq!(call("/", "u-666").await, 200);

    let running = tokio::spawn(call("/v1/chat?ms=1500", "bob"));
    tokio::time::sleep(ms(700)).await;
    signal("INT", server.child.id().unwrap());
    assert_eq!(running.await.unwrap(), 200);
    assert!(server.child.wait().await.unwrap().success());

    let server = Example::serve("policy", &flags).await;
    let again = with_headers(&format!("{}/v1/chat", server.url), &[("x-user", "ada")]);
    assert_eq!(status(&client(), again).await, 429);
}

#[tokio::test]
async fn check_reports_on_a_file_and_exits() {
    assert!(Example::run("policy", &["--check"]).await.contains("valid"));
    let output = Example::command("policy", &["--check", "--config", "Cargo.toml"])
        .output()
        .await
        .unwrap();
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("Cargo.toml, line")
    );
}
