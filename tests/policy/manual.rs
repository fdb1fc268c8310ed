//! The limits files in the manual load, and its links lead somewhere.

use std::path::{Path, PathBuf};

use tower_weir::LimitsConfig;

fn pages() -> Vec<(PathBuf, String)> {
    let files = [".", "docs"].map(|folder| std::fs::read_dir(folder).unwrap());
    let paths = files.into_iter().flatten().map(|file| file.unwrap().path());
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(|path| (path.clone(), std::fs::read_to_string(path).unwrap()))
        .collect()
}

/// Each piece of `text` that is between `start` and `end`.
fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    let pieces = text.split(start).skip(1);
    pieces.map(move |piece| piece.split_once(end).unwrap().0)
}

#[test]
fn every_limits_file_loads_without_a_warning() {
    let mut checked = 0;
    for (path, text) in pages() {
        for file in between(&text, "```toml\n", "```").filter(|file| file.contains("[rate.")) {
            let warnings = file.parse().map(|config: LimitsConfig| config.warnings());
            assert_eq!(warnings, Ok(Vec::new()), "{path:?}");
            checked += 1;
        }
    }
    assert!(checked >= 3);
}

#[test]
fn every_link_leads_to_a_page_and_a_heading() {
    let has_heading = |page: &Path, anchor: &str| {
        let text = std::fs::read_to_string(page).unwrap().to_lowercase();
        let mut headings = between(&text, "## ", "\n");
        headings.any(|heading| heading.replace(['\'', '`', ','], "").replace(' ', "-") == anchor)
    };
    for (path, text) in pages() {
        for link in between(&text, "](", ")").filter(|link| !link.starts_with("https:")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = match file {
                "" => path.clone(),
                _ => path.with_file_name(file),
            };
            let is_good = target.exists() && (anchor.is_empty() || has_heading(&target, anchor));
            assert!(is_good, "{path:?} links to {link}");
        }
    }
}
