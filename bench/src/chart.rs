//! The ratios as bars on a logarithmic scale.

use crate::measure::Figures;

type Ratio = fn(&Figures) -> Option<f64>;

const SERIES: [(&str, &str, Ratio); 4] = [
    ("record", "#2a7d4f", |figures| Some(figures.record.cost.ratio)),
    ("record -n", "#8fb8de", |figures| Some(figures.record_slow_path.as_ref()?.cost.ratio)),
    ("strace -f", "#b8bec9", |figures| Some(figures.strace.as_ref()?.ratio)),
    ("other recorder", "#d98b3a", |figures| Some(figures.other_recorder.as_ref()?.ratio)),
];
const LEFT: f64 = 110.0;
const TOP: usize = 50;
const BAR: usize = 12;
const PER_DECADE: f64 = 260.0;

pub fn svg(rows: &[Figures]) -> String {
    let series: Vec<_> =
        SERIES.iter().filter(|(_, _, ratio)| rows.iter().any(|row| ratio(row).is_some())).collect();
    let row_height = BAR * series.len() + 8;
    let height = TOP + row_height * rows.len();
    let x = |ratio: f64| LEFT + PER_DECADE * ratio.log10().clamp(0.005, 2.5);
    let text = |x: f64, y: usize, style: &str, text: &str| {
        format!(r#"<text x="{x:.0}" y="{y}" {style}>{text}</text>"#)
    };

    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="820" height="{height}" font-family="sans-serif" font-size="11">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
        text(8.0, 16, "", "Time over native"),
    ];
    for tick in [1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0] {
        parts.push(format!(r##"<path d="M{:.0} {TOP}V{height}" stroke="#ddd"/>"##, x(tick)));
        parts.push(text(x(tick), TOP - 6, r#"text-anchor="middle""#, &format!("{tick}×")));
    }
    for (index, (name, colour, _)) in series.iter().enumerate() {
        parts.push(text(
            LEFT + 110.0 * index as f64,
            16,
            &format!(r#"fill="{colour}" font-weight="bold""#),
            &format!("■ {name}"),
        ));
    }
    for (line, figures) in rows.iter().enumerate() {
        let top = TOP + line * row_height;
        parts.push(text(LEFT - 8.0, top + BAR - 2, r#"text-anchor="end""#, figures.row));
        for (index, (_, colour, ratio)) in series.iter().enumerate() {
            let Some(ratio) = ratio(figures) else { continue };
            let (y, width) = (top + index * BAR, x(ratio) - LEFT);
            parts.push(format!(
                r#"<rect x="{LEFT}" y="{y}" width="{width:.0}" height="{}" fill="{colour}"/>"#,
                BAR - 1
            ));
            parts.push(text(x(ratio) + 4.0, y + BAR - 3, "", &format!("{ratio:.2}")));
        }
    }
    parts.join("\n") + "\n</svg>\n"
}
