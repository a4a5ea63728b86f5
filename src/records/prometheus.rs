//! The counters in Prometheus's text format, version 0.0.4.

use super::{
    meter::{Sample, samples},
    metric::{Kind, Metric},
};

/// The labels as they stand between the braces.
fn write_labels(out: &mut String, sample: &Sample) {
    out.clear();
    for (name, text) in &sample.labels {
        out.extend([if out.is_empty() { "" } else { "," }, name, "=\""]);
        if text.contains(['\\', '"', '\n']) {
            out.push_str(&text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
        } else {
            out.push_str(text);
        }
        out.push('"');
    }
}

fn line(out: &mut String, name: [&str; 2], labels: [&str; 2], value: &str) {
    out.extend(name);
    match labels {
        ["", ""] => {}
        [only, ""] | ["", only] => out.extend(["{", only, "}"]),
        [own, bound] => out.extend(["{", own, ",", bound, "}"]),
    }
    out.extend([" ", value, "\n"]);
}

fn family(out: &mut String, samples: &[Sample]) {
    let Metric { name, help, kind, .. } = *samples[0].metric;
    let kind_name = format!("{kind:?}").to_lowercase();
    out.extend(["# HELP ", name, " ", help, "\n# TYPE ", name, " ", &kind_name, "\n"]);
    // Every series of a histogram has the same bounds.
    let bounds: Vec<_> = samples[0].buckets.iter().map(|(bound, _)| format!("le=\"{bound}\"")).collect();
    let (mut labels, mut digits) = (String::new(), itoa::Buffer::new());
    for sample in samples {
        write_labels(&mut labels, sample);
        if kind != Kind::Histogram {
            line(out, [name, ""], [&labels, ""], digits.format(sample.value));
            continue;
        }
        for (bound, &(_, count)) in bounds.iter().zip(&sample.buckets) {
            line(out, [name, "_bucket"], [&labels, bound], digits.format(count));
        }
        line(out, [name, "_bucket"], [&labels, "le=\"+Inf\""], digits.format(sample.value));
        line(out, [name, "_sum"], [&labels, ""], &sample.sum_seconds.to_string());
        line(out, [name, "_count"], [&labels, ""], digits.format(sample.value));
    }
}

pub fn prometheus_text() -> String {
    let mut text = String::new();
    samples().chunk_by(|a, b| a.metric.name == b.metric.name).for_each(|all| family(&mut text, all));
    text
}
