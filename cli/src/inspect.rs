//! Commands that look at every object: `ls`, `stats`, `verify` and `purge`.

use std::{ffi::OsString, io::Write};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use kvloft::{
    ErrorKind,
    key::{IdentityDigest, Name, Selector, Tenant},
    op::Control,
    store::{Store, Verification},
};
use serde_json::json;

use crate::{
    Target, Verdict,
    progress::{self, Measure, watch, watch_call},
};

#[derive(Args)]
struct Report {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl Report {
    /// Gives `show` each tier's findings. In a stack, a tier that cannot give any is named and passed over.
    fn each_tier<T, Out: Write>(
        &self,
        out: &mut Out,
        examine: impl Fn(&Store, usize, &Control) -> kvloft::Result<T>,
        mut show: impl FnMut(&mut Out, usize, T) -> Result<()>,
    ) -> Result<()> {
        let (store, control) = (self.target.connect(false)?, self.target.patient());
        for tier in 0..store.tiers() {
            if store.tiers() > 1 && !self.json {
                writeln!(out, "tier {tier}:")?;
            }
            match examine(&store, tier, &control) {
                Err(error) if error.kind() == ErrorKind::Unsupported && store.tiers() > 1 => {
                    eprintln!("kvloft: {error}")
                }
                findings => show(out, tier, findings?)?,
            }
        }
        Ok(())
    }
}

#[derive(Args)]
struct Conditions {
    /// Names that begin with this text
    #[arg(long, allow_hyphen_values = true)]
    prefix: Option<OsString>,
    /// A tenant's state under every identity; "" is the state that has no salt
    #[arg(long, allow_hyphen_values = true)]
    salt: Option<OsString>,
    /// An identity's state, of every tenant: the third part of its objects' names
    #[arg(long, value_name = "HEX")]
    identity: Option<IdentityDigest>,
}

impl Conditions {
    fn selector(&self) -> Result<Selector<'_>> {
        Ok(Selector {
            prefix: self.prefix.as_deref().unwrap_or_default().as_encoded_bytes(),
            tenant: self.salt.as_ref().map(|salt| Tenant::of(salt.as_encoded_bytes())).transpose()?,
            identity: self.identity,
        })
    }
}

#[derive(Args)]
pub struct Ls {
    #[command(flatten)]
    report: Report,
    #[command(flatten)]
    conditions: Conditions,
}

impl Ls {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let matches = self.conditions.selector()?.matcher();
        let list = |store: &Store, tier, control: &Control| {
            watch("listing", Measure::Time, |_| store.list(tier, control))
        };
        self.report.each_tier(out, list, |out, tier, mut objects| {
            objects.retain(|object| matches(&object.name));
            objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
            for object in objects {
                if self.report.json {
                    let line = json!({
                        "name": String::from_utf8_lossy(&object.name),
                        "size": object.size,
                        "tier": tier,
                        "priority": object.priority,
                        "uses": object.uses,
                        "children": object.children,
                        "pinned": object.pinned,
                    });
                    writeln!(out, "{line}")?;
                } else {
                    writeln!(out, "{:>12}  {}", object.size, Name::new(&object.name)?)?;
                }
            }
            Ok(())
        })?;
        Ok(Verdict::Done)
    }
}

#[derive(Args)]
pub struct Stats {
    #[command(flatten)]
    report: Report,
}

impl Stats {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        self.report.each_tier(out, Store::stats, |out, tier, stats| {
            let medium = format!("{:?}", stats.medium).to_lowercase();
            let state = if stats.is_down { "down" } else { "up" };
            let mut line = json!({ "tier": tier, "medium": medium, "state": state });
            for (name, number) in stats.contents.into_iter().flat_map(figures) {
                line[name] = number.into();
            }
            if self.report.json {
                return Ok(writeln!(out, "{line}")?);
            }
            for (name, value) in line.as_object().into_iter().flatten().skip(1) {
                let text = match value.as_u64().filter(|_| name.ends_with("_bytes")) {
                    Some(bytes) => ByteSize(bytes).to_string(),
                    None => value.as_str().map_or(value.to_string(), str::to_owned),
                };
                writeln!(out, "{:<16}{text}", name.replace('_', " "))?;
            }
            Ok(())
        })?;
        Ok(Verdict::Done)
    }
}

fn figures(stats: kvloft::store::Stats) -> [(&'static str, u64); 11] {
    [
        ("budget_bytes", stats.budget_bytes),
        ("table_bytes", stats.table_bytes),
        ("capacity_bytes", stats.capacity_bytes),
        ("object_bytes", stats.object_bytes),
        ("pinned_bytes", stats.pinned_bytes),
        ("free_bytes", stats.free_bytes),
        ("written_bytes", stats.written_bytes),
        ("objects", stats.objects),
        ("max_objects", stats.max_objects),
        ("handles", stats.handles),
        ("format_version", stats.format_version),
    ]
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    report: Report,
}

fn verify(store: &Store, tier: usize, control: &Control) -> kvloft::Result<Verification> {
    let stats = progress::is_shown().then(|| store.stats(tier, control).ok()).flatten();
    let total = stats.and_then(|stats| Some(stats.contents?.object_bytes));
    watch_call("verifying", total, control, || store.verify(tier, control))
}

impl Verify {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let mut is_whole = true;
        self.report.each_tier(out, verify, |out, tier, found| {
            let (damaged, faults) = (found.damaged_names.len(), found.table_faults);
            is_whole &= damaged == 0 && faults == 0;
            if self.report.json {
                let names: Vec<_> =
                    found.damaged_names.iter().map(|name| String::from_utf8_lossy(name)).collect();
                let line = json!({
                    "tier": tier,
                    "good_objects": found.good_objects,
                    "good_bytes": found.good_bytes,
                    "damaged_objects": damaged,
                    "damaged_names": names,
                    "table_faults": faults,
                });
                writeln!(out, "{line}")?;
            } else {
                for name in &found.damaged_names {
                    writeln!(out, "dropped  {}", Name::new(name)?)?;
                }
                let (good, bytes) = (found.good_objects, ByteSize(found.good_bytes));
                writeln!(
                    out,
                    "good objects: {good} ({bytes}); damaged: {damaged}; table faults mended: {faults}"
                )?;
            }
            Ok(())
        })?;
        Ok(if is_whole { Verdict::Done } else { Verdict::MissOrDamage })
    }
}

#[derive(Args)]
pub struct Purge {
    #[command(flatten)]
    report: Report,
    #[command(flatten)]
    conditions: Conditions,
}

impl Purge {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let Report { target, json } = self.report;
        let (store, selector) = (target.connect(false)?, self.conditions.selector()?);
        let count = watch("purging", Measure::Time, |_| store.purge(&selector, &target.patient()))?;
        match json {
            true => writeln!(out, "{}", json!({ "purged": count })),
            false => writeln!(out, "purged objects: {count}"),
        }?;
        Ok(Verdict::Done)
    }
}
