//! The public API is the list in `tests/data/api.txt`.

#![cfg(unix)]

mod support;

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const LIST: &str = "tests/data/api.txt";

#[test]
#[ignore = "reads rustdoc's JSON, whose format changes with the toolchain"]
fn the_public_api_is_the_one_that_was_announced() {
    // The JSON needs this variable, and if cargo saw it, it would build every dependency again.
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let wrapper = scratch.join("rustdoc");
    std::fs::write(&wrapper, "#!/bin/sh\nRUSTC_BOOTSTRAP=1 exec rustdoc \"$@\"").unwrap();
    std::fs::set_permissions(&wrapper, Permissions::from_mode(0o755)).unwrap();
    let rustdoc = support::cargo()
        .args("rustdoc --lib --all-features -- -Zunstable-options --output-format=json".split(' '))
        .env("RUSTDOC", wrapper)
        .status();
    assert!(rustdoc.unwrap().success());
    let api = public_api::Builder::from_rustdoc_json(scratch.join("../doc/tower_weir.json"))
        .omit_blanket_impls(true)
        .build();
    let shorten =
        |item: &public_api::PublicItem| item.to_string().replace("tower_weir::", "") + "\n";
    let unpromised = [
        "pub mod guide",
        "::Freeze for",
        "::StructuralPartialEq for",
        "::UnsafeUnpin for",
    ];
    let is_promised = |line: &String| !unpromised.iter().any(|name| line.contains(name));
    let now: String = api
        .unwrap()
        .items()
        .map(shorten)
        .filter(is_promised)
        .collect();

    if std::env::var_os("ANNOUNCE_API").is_some() {
        std::fs::write(LIST, &now).unwrap();
    }
    let listed = std::fs::read_to_string(LIST).unwrap();
    let only_in = |one: &str, other: &str| {
        one.lines()
            .filter(|line| !other.lines().any(|same| same == *line))
            .collect::<Vec<_>>()
            .join("\n")
    };
    assert!(
        now == listed,
        "Gone, which breaks users:\n{}\n\nNew:\n{}\n\n\
         If that is meant, add it to CHANGELOG.md and run this again with ANNOUNCE_API=1.",
        only_in(&listed, &now),
        only_in(&now, &listed),
    );
}
