//! One panel of lines in a picture.

use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use tower::BoxError;

pub type Line = Vec<(f64, f64)>;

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

pub fn panel<X, Y>(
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
