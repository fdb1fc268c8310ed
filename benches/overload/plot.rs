//! The pictures.

use plotters::prelude::*;
use tower::BoxError;

use crate::chart::{Line, panel};

pub fn against_load(
    path: &str,
    names: &[&str],
    goodput: &[Line],
    p99: &[Line],
) -> Result<(), BoxError> {
    let picture = SVGBackend::new(path, (960, 380)).into_drawing_area();
    let (left, right) = picture.split_horizontally(480);
    let load = || ("offered load, times capacity", 0.0..10.0);
    panel(
        &left,
        load(),
        ("goodput, % of capacity", 0.0..105.0),
        goodput,
        Some((names, SeriesLabelPosition::Coordinate(200, 132))),
    )?;
    // Cut off, so that the lines that matter stay apart.
    let p99: Vec<Line> = p99
        .iter()
        .map(|line| {
            line.iter()
                .map(|&(load, ms)| (load, ms.min(250.0)))
                .collect()
        })
        .collect();
    panel(
        &right,
        load(),
        ("p99 in ms, up to 250", 0.0..255.0),
        &p99,
        None,
    )?;
    Ok(picture.present()?)
}

pub fn over_time(
    path: &str,
    names: &[&str],
    limits: &[Line],
    workers: f64,
) -> Result<(), BoxError> {
    let picture = SVGBackend::new(path, (960, 340)).into_drawing_area();
    let capacity = [
        (0.0, 1.0),
        (6.0, 1.0),
        (6.0, 0.2),
        (12.0, 0.2),
        (12.0, 1.0),
        (18.0, 1.0),
    ]
    .map(|(time, share)| (time, share * workers));
    let (lines, names) = (
        [limits, &[capacity.to_vec()]].concat(),
        [names, &["workers"]].concat(),
    );
    let top = lines
        .iter()
        .flatten()
        .map(|point| point.1)
        .fold(0.0, f64::max)
        * 1.6;
    panel(
        &picture,
        ("seconds, at twice the full capacity", 0.0..18.0),
        ("limit", 0.0..top),
        &lines,
        Some((&names, SeriesLabelPosition::UpperRight)),
    )?;
    Ok(picture.present()?)
}
