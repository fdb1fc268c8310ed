//! The pictures.

use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use tower::BoxError;

type Line = Vec<(f64, f64)>;

/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [RGBColor; 7] = [
    RGBColor(213, 94, 0),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(0, 114, 178),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

fn panel<X, Y>(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    (x_title, x): (&str, X),
    (y_title, y): (&str, Y),
    lines: &[Line],
    legend: Option<(&[&str], SeriesLabelPosition)>,
) -> Result<(), BoxError>
where
    X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
    Y: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(area)
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(58)
        .build_cartesian_2d(x, y)?;
    let label = |value: &f64| format!("{}", (value * 10.0).round() / 10.0);
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(x_title)
        .y_desc(y_title)
        .x_label_formatter(&label)
        .y_label_formatter(&label);
    mesh.label_style(("sans-serif", 15))
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.1))
        .draw()?;
    for (index, line) in lines
        .iter()
        .enumerate()
        .filter(|(_, line)| !line.is_empty())
    {
        let style = COLOURS[index].stroke_width(2);
        let series = chart.draw_series(LineSeries::new(line.clone(), style))?;
        if let Some((names, _)) = &legend {
            series
                .label(names[index])
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
    }
    if let Some((_, position)) = legend {
        chart
            .configure_series_labels()
            .position(position)
            .label_font(("sans-serif", 13))
            .margin(4)
            .draw()?;
    }
    Ok(())
}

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
