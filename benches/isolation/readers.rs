//! The slowest reader that keeps its slot under the default stall timeout, while another client keeps asking.

use axum::body::Body;
use futures::future::join_all;
use http::Version;
use tower::BoxError;
use tower_weir::BulkheadLayer;

use crate::support::secs;
use crate::transfers::{Server, Site, read_at};

const KILOBYTES_A_SECOND: [u32; 9] = [5, 10, 20, 30, 40, 50, 70, 100, 200];

async fn keeps_its_slot(version: Version, rate: u32) -> Result<bool, BoxError> {
    let site = Site::start(Server::Axum, version, BulkheadLayer::new(1)).await;
    let response = site.call("/endless", Body::empty()).await?;
    tokio::spawn(read_at(f64::from(rate) * 1000.0, response.into_body()));
    Ok(site.time_to_be_served(secs(150)).await.is_none())
}

#[tokio::main]
pub async fn run() -> Result<(), BoxError> {
    let row = async |version| {
        join_all(KILOBYTES_A_SECOND.map(|rate| keeps_its_slot(version, rate))).await
    };
    let versions = [Version::HTTP_11, Version::HTTP_2];
    for (version, kept) in versions.into_iter().zip(join_all(versions.map(row)).await) {
        print!("{version:?}:");
        for (rate, kept) in KILOBYTES_A_SECOND.into_iter().zip(kept) {
            print!(" {rate} KB/s {};", if kept? { "kept" } else { "cut" });
        }
        println!();
    }
    Ok(())
}
