//! `records why`: ranks the causes of misses. Full sessions give them block by block, and basic ones by
//! their counters.

use std::{cmp::Reverse, collections::BTreeMap, io::Write, time::Duration};

use anyhow::Result;
use clap::Args;
use indicatif::HumanCount;
use kvloft::records::{
    Level, Record,
    record::{Count, Miss},
};
use serde_json::{Value, json};

use super::{
    Report, Timeline,
    causes::{Blocks, Cause, Losses, Ranking},
    identities::{Change, Identities},
    plain,
    returns::Setup,
    timeline::Event,
};

/// Each total's name, and the metrics that add up to it.
const TOTALS: [(&str, &[&str]); 10] = [
    ("requests", &["kvloft_cache_requests_total"]),
    ("reused_tokens", &["kvloft_cache_reused_tokens_total"]),
    ("missed_tokens", &[MISSED_TOKENS]),
    ("missed_gets", &[GETS]),
    ("evicted", &["kvloft_cache_evicted_blocks_total", "kvloft_tier_evicted_objects_total"]),
    ("refused", &["kvloft_cache_refused_blocks_total", "kvloft_tier_refused_objects_total"]),
    ("purged", &["kvloft_cache_purged_blocks_total", "kvloft_tier_purged_objects_total"]),
    ("damaged", &["kvloft_tier_damaged_total"]),
    ("breaker_trips", &["kvloft_tier_breaker_trips_total"]),
    ("expired_leases", &["kvloft_cache_expired_leases_total"]),
];
const MISSED_TOKENS: &str = "kvloft_cache_missed_tokens_total";
const MISSED_REQUESTS: &str = "kvloft_cache_misses_total";
const GETS: &str = "kvloft_store_gets_total";

#[derive(Args)]
pub struct Why {
    #[command(flatten)]
    report: Report,
    /// Only this session's misses. The others still tell what became of each block
    #[arg(long, value_name = "S")]
    session: Option<u64>,
}

#[derive(Default)]
struct Findings {
    blocks: Blocks,
    ranking: Ranking,
    identities: Identities,
    /// Each session's last counters, and whether it is a full one.
    counters: BTreeMap<u64, (bool, Vec<Count>)>,
    setups: BTreeMap<u64, Setup>,
}

fn total<'a>(counts: impl Iterator<Item = &'a Count>, metrics: &[&str]) -> u64 {
    let is_hit =
        |count: &Count| count.name == GETS && count.labels.get("outcome").is_some_and(|it| it == "done");
    let meant = counts.filter(|count| metrics.contains(&&*count.name) && !is_hit(count));
    meant.fold(0, |sum, count| sum.saturating_add(count.value))
}

impl Findings {
    fn take(&mut self, Event { session, time_us, record }: Event<'_>, is_meant: bool) {
        let is_full = session.level == Level::Full.name();
        match &record {
            Record::Request(request) if is_meant => self.blocks.explain(request, time_us, &mut self.ranking),
            &Record::Loss { tokens, .. } if is_meant && is_full => {
                let losses = self.ranking.entry(Cause::Damaged).or_default();
                (losses.tokens, losses.requests) =
                    (losses.tokens.saturating_add(tokens), losses.requests + 1);
            }
            _ => {}
        }
        if !is_full {
            self.setups.entry(session.id).or_default().add(&record);
        }
        match record {
            Record::Cache(cache) => self.identities.add(session.id, *cache),
            Record::Counters { counts } => drop(self.counters.insert(session.id, (is_full, counts))),
            record => self.blocks.follow(&record, time_us),
        }
    }

    fn add_basic_sessions(&mut self, is_meant: impl Fn(u64) -> bool) {
        let basic = self.counters.iter().filter(|(id, (is_full, _))| !is_full && is_meant(**id));
        let evicted =
            basic.clone().filter_map(|(id, (_, counts))| Some(self.setups.get(id)?.evicted_tokens(counts)));
        let evicted = evicted.fold(0, u64::saturating_add);
        let all = self.counters.values().flat_map(|(_, counts)| counts);
        let has_evictions = evicted > 0 || total(all, TOTALS[4].1) > 0;
        for count in basic.flat_map(|(_, (_, counts))| counts) {
            let reason = count.labels.get("reason").and_then(|name| serde_json::from_value(json!(name)).ok());
            let cause = match reason {
                Some(Miss::Missing) if !has_evictions => Cause::NeverSeen,
                Some(miss) => Cause::of(miss),
                None => continue,
            };
            let losses = self.ranking.entry(cause).or_default();
            match &*count.name {
                MISSED_TOKENS => losses.tokens = losses.tokens.saturating_add(count.value),
                MISSED_REQUESTS => losses.requests = losses.requests.saturating_add(count.value),
                _ => {}
            }
        }
        // No counter says in which requests they were, so those are taken in proportion.
        let unknown = self.ranking.entry(Cause::NeverSeenOrEvicted).or_default();
        let (evicted, all) = (evicted.min(unknown.tokens), unknown.tokens.max(1));
        let requests = (u128::from(unknown.requests) * u128::from(evicted)).div_ceil(all.into()) as u64;
        unknown.tokens -= evicted;
        let losses = self.ranking.entry(Cause::Evicted).or_default();
        losses.tokens = losses.tokens.saturating_add(evicted);
        losses.requests = losses.requests.saturating_add(requests);
    }
}

/// The least, the median and the most.
fn spread(ages_us: &mut [u64]) -> Option<[Duration; 3]> {
    ages_us.sort_unstable();
    let last = ages_us.len().checked_sub(1)?;
    Some([0, last / 2, last].map(|at| Duration::from_micros(ages_us[at])))
}

impl Why {
    pub fn run(self, out: &mut impl Write) -> Result<()> {
        let (mut timeline, mut findings) = (Timeline::of(&self.report.file)?, Findings::default());
        let is_meant = |id| self.session.is_none_or(|session| session == id);
        timeline.check_has(self.session)?;
        timeline.read(|event| {
            let is_meant = is_meant(event.session.id);
            findings.take(event, is_meant);
            Ok(())
        })?;
        findings.add_basic_sessions(is_meant);

        let counts =
            || findings.counters.iter().filter(|(id, _)| is_meant(**id)).flat_map(|(_, (_, counts))| counts);
        let totals = TOTALS.map(|(name, metrics)| (name, total(counts(), metrics)));
        let mut causes: Vec<_> =
            findings.ranking.into_iter().filter(|(_, losses)| losses.tokens > 0).collect();
        causes.sort_by_key(|(_, losses)| Reverse(losses.tokens));
        findings.identities.changes.retain(|change| is_meant(change.session));
        let show = if self.report.json { show_json } else { show_text };
        show(out, causes, &findings.identities.changes, &totals)
    }
}

fn show_json(
    out: &mut dyn Write,
    causes: Vec<(Cause, Losses)>,
    changes: &[Change],
    totals: &[(&str, u64)],
) -> Result<()> {
    for (cause, Losses { tokens, requests, mut ages_us }) in causes {
        let mut line = json!({ "cause": cause, "tokens": tokens, "requests": requests });
        if let Some([least, median, most]) =
            spread(&mut ages_us).map(|ages| ages.map(|age| age.as_secs_f64()))
        {
            line["seconds_before"] = json!({ "least": least, "median": median, "most": most });
        }
        writeln!(out, "{line}")?;
    }
    for change in changes {
        writeln!(out, "{}", json!({ "identity": change }))?;
    }
    let totals: Value = totals.iter().copied().filter(|&(_, value)| value > 0).collect();
    Ok(writeln!(out, "{}", json!({ "totals": totals }))?)
}

fn show_text(
    out: &mut dyn Write,
    causes: Vec<(Cause, Losses)>,
    changes: &[Change],
    totals: &[(&str, u64)],
) -> Result<()> {
    let lost: f64 = causes.iter().map(|(_, losses)| losses.tokens as f64).sum();
    match causes.is_empty() {
        true => writeln!(out, "No request to a cache lost a token.")?,
        false => writeln!(out, "{:>15}  {:>6}  {:>9}  cause", "tokens lost", "share", "requests")?,
    }
    for (cause, Losses { tokens, requests, mut ages_us }) in causes {
        let (name, share) =
            (json!(cause).as_str().unwrap_or_default().replace('_', " "), 100.0 * tokens as f64 / lost);
        let detail = spread(&mut ages_us).map_or(cause.meaning().into(), |[least, median, most]| {
            format!("a median of {median:.1?} before they were wanted ({least:.1?} to {most:.1?})")
        });
        let [tokens, requests] = [tokens, requests].map(|count| HumanCount(count).to_string());
        writeln!(out, "{tokens:>15}  {share:5.1}%  {requests:>9}  {name}: {detail}")?;
    }
    for Change { session, earlier_session, fields } in changes {
        writeln!(
            out,
            "\nSession {session} shares nothing with session {earlier_session}. Their identities differ in:"
        )?;
        for difference in fields {
            let [before, after] =
                [&difference.before, &difference.after].map(|value| value.as_deref().unwrap_or("unset"));
            writeln!(out, "  {}", plain(&format!("{}: {before}, then {after}", difference.field)))?;
        }
    }
    let totals = totals.iter().filter(|(_, value)| *value > 0);
    let totals: Vec<_> =
        totals.map(|(name, value)| format!("{} {}", name.replace('_', " "), HumanCount(*value))).collect();
    if !totals.is_empty() {
        writeln!(out, "\nIn all: {}.", totals.join("; "))?;
    }
    Ok(())
}
