//! Prints the rows. In each, less is better, so the ratio is the peer's figure over ours.

use std::collections::BTreeMap;

pub struct Report {
    json: bool,
    ratios: BTreeMap<(&'static str, &'static str), Vec<f64>>,
}

impl Report {
    pub fn new(json: bool) -> Self {
        if !json {
            println!("Times are nanoseconds, a query's or a block's, and memory is bytes a resident block.");
            println!(
                "{:34} {:14} {:24} {:>10} {:>10} {:>6}",
                "case", "metric", "against", "ours", "peer", "ratio"
            );
        }
        Self { json, ratios: BTreeMap::new() }
    }

    pub fn row(&mut self, case: &str, metric: &'static str, against: &'static str, [ours, peer]: [f64; 2]) {
        let ratio = peer / ours;
        self.ratios.entry((against, metric)).or_default().push(ratio);
        if self.json {
            let row = serde_json::json!({
                "case": case, "metric": metric, "ours": ours, "peer": peer, "against": against, "ratio": ratio,
            });
            println!("{row}");
        } else {
            println!("{case:34} {metric:14} {against:24} {ours:10.1} {peer:10.1} {ratio:6.2}");
        }
    }

    pub fn finish(self) {
        if self.json {
            return;
        }
        println!("\n{:24} {:14} {:>14} {:>6}", "against", "metric", "geometric mean", "lowest");
        for ((against, metric), ratios) in self.ratios {
            let mean = (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
            println!(
                "{against:24} {metric:14} {mean:14.2} {:6.2}",
                ratios.into_iter().fold(f64::MAX, f64::min)
            );
        }
    }
}
