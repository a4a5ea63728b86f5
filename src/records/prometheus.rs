//! The counters in Prometheus's text format, version 0.0.4.

use std::fmt::{Display, Result, Write};

use super::{
    meter::{Sample, samples},
    metric::Kind,
};

fn line(out: &mut String, sample: &Sample, suffix: &str, bound: Option<&str>, value: impl Display) -> Result {
    write!(out, "{}{suffix}", sample.metric.name)?;
    let labels = sample.labels.iter().map(|(name, text)| (*name, text.as_str()));
    let mut separator = '{';
    for (name, text) in labels.chain(bound.map(|bound| ("le", bound))) {
        let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        write!(out, "{}{name}=\"{text}\"", std::mem::replace(&mut separator, ','))?;
    }
    writeln!(out, "{} {value}", if separator == ',' { "}" } else { "" })
}

fn family(out: &mut String, samples: &[Sample]) -> Result {
    let metric = samples[0].metric;
    let kind = format!("{:?}", metric.kind).to_lowercase();
    writeln!(out, "# HELP {0} {1}\n# TYPE {0} {kind}", metric.name, metric.help)?;
    samples.iter().try_for_each(|sample| {
        if metric.kind != Kind::Histogram {
            return line(out, sample, "", None, sample.value);
        }
        for (bound, count) in &sample.buckets {
            line(out, sample, "_bucket", Some(&bound.to_string()), count)?;
        }
        line(out, sample, "_bucket", Some("+Inf"), sample.value)?;
        line(out, sample, "_sum", None, sample.sum_seconds)?;
        line(out, sample, "_count", None, sample.value)
    })
}

pub fn prometheus_text() -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ =
        samples().chunk_by(|a, b| a.metric.name == b.metric.name).try_for_each(|all| family(&mut text, all));
    text
}
