//! A worker's event batches: their order, and which events count.

use std::collections::BTreeMap;

use super::exact::Writer;
use crate::{
    Error, Result,
    event::{Batch, Event, Group, Rejection, Stored, Tier, Worker},
    key::routing::{Prompt, Tokens},
};

#[derive(Default)]
pub(super) struct Stream {
    pub(super) next_sequence: u64,
    /// Whether each cache group is indexed. Only stores name a group's kind, so removals look it up here.
    pub(super) groups: BTreeMap<u8, bool>,
}

impl Stream {
    fn indexes(&mut self, group: Group) -> bool {
        match (group.number, group.keeps_prefix) {
            (Some(number), Some(keeps_prefix)) => {
                self.groups.insert(number, keeps_prefix);
                keeps_prefix
            }
            (Some(number), None) => self.groups.get(&number).copied().unwrap_or(number == 0),
            (None, keeps_prefix) => keeps_prefix.unwrap_or(true),
        }
    }
}

/// Where a batch lies in its worker's stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    /// The transport loses nothing and has no numbers.
    Unnumbered,
    /// The publisher's number, counted from 0.
    Numbered(u64),
    /// What the worker held is forgotten, and its stream goes on from this number.
    Restart(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    #[default]
    Applied,
    /// Its number was passed already. Nothing changed.
    Repeated,
    /// Batches before it are missing. Nothing changed.
    Gap,
}

#[derive(Clone, Debug, Default)]
pub struct Report {
    pub outcome: Outcome,
    pub worker: Worker,
    pub next_sequence: u64,
    pub applied: usize,
    pub skipped: usize,
    pub rejected: usize,
    /// Names the first rejected event and its fault.
    pub first_rejection: Option<Error>,
}

impl Writer<'_> {
    pub(super) fn apply(&mut self, worker: Worker, position: Position, batch: &Batch) -> Result<Report> {
        if matches!(position, Position::Restart(_)) {
            self.leave(worker);
        }
        let member = self.join(worker)?;
        let expected = self.stream(member).next_sequence;
        let mut report = Report { worker, next_sequence: expected, ..Report::default() };
        match position {
            Position::Numbered(number) if number < expected => {
                self.state.counters.repeated_batches += 1;
                return Ok(Report { outcome: Outcome::Repeated, ..report });
            }
            Position::Numbered(number) if number > expected => {
                self.state.counters.gaps += 1;
                return Ok(Report { outcome: Outcome::Gap, ..report });
            }
            Position::Numbered(number) | Position::Restart(number) => {
                report.next_sequence = number.saturating_add(1)
            }
            Position::Unnumbered => {}
        }
        self.stream(member).next_sequence = report.next_sequence;
        for (number, event) in batch.events.iter().enumerate() {
            match self.apply_event(member, event) {
                Ok(true) => report.applied += 1,
                Ok(false) => report.skipped += 1,
                Err(Rejection { fault, error }) => {
                    self.state.counters.rejected[fault as usize] += 1;
                    report.rejected += 1;
                    report
                        .first_rejection
                        .get_or_insert_with(|| error.within(format_args!("event {number}")));
                }
            }
        }
        self.state.counters.skipped_events += report.skipped as u64;
        Ok(report)
    }

    /// Says whether the event concerned the index.
    fn apply_event(&mut self, member: u32, event: &Event) -> std::result::Result<bool, Rejection> {
        match event {
            Event::Stored(stored) if self.stream(member).indexes(stored.group) => {
                let &Stored { tier, parent, eagle, lora, salt, .. } = stored;
                let tokens = Tokens { tokens: &stored.tokens, lora, salt, media: &stored.media, eagle };
                self.insert(member, tier, parent, &stored.ids, Prompt::Tokens(tokens))?;
            }
            Event::Removed { tier, group, ids } if self.stream(member).indexes(*group) => {
                self.remove(member, *tier, ids);
            }
            Event::Cleared => self.clear(member, &Tier::ALL),
            Event::Bad(rejection) => return Err(rejection.clone()),
            _ => return Ok(false),
        }
        Ok(true)
    }
}
