//! Commands that look at every object: `ls`, `stats`, `verify` and `purge`.

use std::{ffi::OsString, io::Write};

use anyhow::Result;
use bytesize::ByteSize;
use clap::Args;
use kvloft::key::{IdentityDigest, Name, Selector, Tenant};
use serde_json::json;

use crate::{Target, Verdict};

#[derive(Args)]
struct Report {
    #[command(flatten)]
    target: Target,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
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
        let selector = self.conditions.selector()?;
        let (store, matches) = (self.report.target.connect(false)?, selector.matcher());
        let mut objects: Vec<_> = store.list().filter(|object| matches(&object.name)).collect();
        objects.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        for object in objects {
            if self.report.json {
                let line = json!({
                    "name": String::from_utf8_lossy(&object.name),
                    "size": object.size,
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
        let Report { target, json } = self.report;
        let stats = target.connect(false)?.stats(&target.patient())?;
        let medium = if stats.in_memory { "memory" } else { "disk" };
        let numbers = [
            ("budget_bytes", stats.budget_bytes),
            ("table_bytes", stats.table_bytes),
            ("capacity_bytes", stats.capacity_bytes),
            ("object_bytes", stats.object_bytes),
            ("pinned_bytes", stats.pinned_bytes),
            ("free_bytes", stats.free_bytes),
            ("objects", stats.objects),
            ("max_objects", stats.max_objects),
            ("handles", stats.handles),
            ("format_version", stats.format_version),
        ];
        if json {
            let mut line = json!({ "medium": medium });
            numbers.into_iter().for_each(|(name, number)| line[name] = number.into());
            writeln!(out, "{line}")?;
            return Ok(Verdict::Done);
        }
        writeln!(out, "{:<16}{medium}", "medium")?;
        for (name, number) in numbers {
            let value =
                if name.ends_with("_bytes") { ByteSize(number).to_string() } else { number.to_string() };
            writeln!(out, "{:<16}{value}", name.replace('_', " "))?;
        }
        Ok(Verdict::Done)
    }
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    report: Report,
}

impl Verify {
    pub fn run(self, out: &mut impl Write) -> Result<Verdict> {
        let Report { target, json } = self.report;
        let found = target.connect(false)?.verify(&target.patient())?;
        let (damaged, faults) = (found.damaged_names.len(), found.table_faults);
        if json {
            let names: Vec<_> =
                found.damaged_names.iter().map(|name| String::from_utf8_lossy(name)).collect();
            let line = json!({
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
        Ok(if damaged == 0 && faults == 0 { Verdict::Done } else { Verdict::MissOrDamage })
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
        let count = target.connect(false)?.purge(&self.conditions.selector()?, &target.patient())?;
        match json {
            true => writeln!(out, "{}", json!({ "purged": count })),
            false => writeln!(out, "purged objects: {count}"),
        }?;
        Ok(Verdict::Done)
    }
}
