//! The Mooncake tier.

mod code;
mod keys;
#[allow(unsafe_code)]
mod link;
mod round;

use std::{ops::Range, sync::Arc, time::Duration};

use self::{
    keys::{Keys, Keyspace, Part, Presence, SPLIT_FROM_BYTES},
    link::{Connection, Link, Memory, Slab, addresses},
    round::{Call, Plan, Spot, in_rounds, weight},
};
use super::{
    Item, Outcome,
    header::Header,
    stack::Refs,
    tier::{Items, Tier},
    url::MooncakeUrl,
};
use crate::{
    ErrorKind, Result,
    key::{Name, Selector},
    memory::Copier,
    op::{Control, Lane},
    sys::{
        mooncake::{SETUP_HINT, Transfer},
        sync::RwLock,
    },
};

/// A full segment evicts in the background, so a put that found no room is tried again after these pauses.
const ROOM_PAUSES: [Duration; 3] =
    [Duration::from_millis(10), Duration::from_millis(20), Duration::from_millis(40)];

pub struct Mooncake {
    link: Arc<Link>,
    keyspace: Keyspace,
    copier: Arc<Copier>,
    may_work_in_place: bool,
    /// A purge waits here for puts that their callers have given up on, since it would not see them.
    putting: Arc<RwLock<()>>,
}

/// Where a round of reads lands.
struct Read {
    spots: Vec<Spot>,
    slab: Arc<Slab>,
}

/// For each object, the codes of its values.
type Codes = Vec<Vec<i64>>;

/// Moves each object's values in one call, and gives their codes by object.
fn transfer(
    link: &Link,
    connection: &Arc<Connection>,
    is_put: bool,
    objects: &[Vec<Transfer>],
    memory: &Memory,
) -> Codes {
    let mut codes =
        link.transfer(connection, is_put, &objects.iter().flatten().collect::<Vec<_>>(), memory).into_iter();
    objects.iter().map(|values| codes.by_ref().take(values.len()).collect()).collect()
}

/// The first code that says nothing of the object.
fn check_read(codes: &[i64]) -> Result<()> {
    let is_failure =
        |code: &&i64| **code < 0 && ![code::NOT_FOUND, code::NOT_READY, code::INVALID].contains(code);
    codes.iter().find(is_failure).map_or(Ok(()), |&code| Err(code::failure(code)))
}

/// Stores the objects that are not there. Gives for each 0 or a code.
fn put_missing(
    link: &Link,
    connection: &Arc<Connection>,
    names: &[Keys],
    mut objects: Vec<Vec<Transfer>>,
    memory: &Memory,
) -> Result<Vec<i64>> {
    for ((keys, values), presence) in names.iter().zip(&mut objects).zip(Presence::ask(connection, names)?) {
        match presence.header() {
            Some(_) => values.clear(),
            // Half of an evicted object would keep its old bytes beside our other half.
            None => keys
                .iter()
                .zip(presence.0)
                .filter(|(_, is_there)| *is_there)
                .for_each(|(key, _)| _ = connection.remove(key)),
        }
    }
    let (mut outcomes, mut pauses) = (vec![0; objects.len()], ROOM_PAUSES.into_iter());
    loop {
        let codes = transfer(link, connection, true, &objects, memory);
        for ((values, codes), outcome) in
            objects.iter_mut().zip(codes).zip(&mut outcomes).filter(|((values, _), _)| !values.is_empty())
        {
            let refusals = codes.iter().copied().filter(|&code| code != code::ALREADY_THERE);
            *outcome =
                refusals.filter(|&code| code != 0).min_by_key(|&code| code == code::NO_SPACE).unwrap_or(0);
            let mut codes = codes.into_iter();
            values.retain(|_| codes.next() == Some(code::NO_SPACE) && *outcome == code::NO_SPACE);
        }
        match pauses.next().filter(|_| outcomes.contains(&code::NO_SPACE)) {
            Some(pause) => std::thread::sleep(pause),
            None => return Ok(outcomes),
        }
    }
}

impl Mooncake {
    pub fn new(
        url: &MooncakeUrl,
        copier: Arc<Copier>,
        may_work_in_place: bool,
        control: &Control,
    ) -> Result<Self> {
        Ok(Self {
            link: Link::load(url, control)?,
            keyspace: Keyspace::of(url.tenant.as_deref()),
            copier,
            may_work_in_place,
            putting: Arc::default(),
        })
    }

    fn plan(&self, items: &Items<'_, '_>, control: &Control) -> Plan {
        let mut plan = Plan::default();
        items.iter().for_each(|item| plan.lend_or_stage(&self.link, item, control));
        plan
    }

    /// Sets outcomes to done or missing, and says where the header of each object lies.
    fn locate(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        let ask = |round: &mut Items<'_, '_>| {
            let names: Vec<_> = round.iter().map(|item| self.keyspace.keys(item.name)).collect();
            let call: Call<_> = Box::new(move |_, connection| Presence::ask(connection, &names));
            Ok(((), call))
        };
        let note = |round: &mut Items<'_, '_>, (), answer: Vec<Presence>| {
            for (item, presence) in round.iter_mut().zip(answer) {
                (item.outcome, item.size) =
                    (presence.header().map_or(Outcome::Missing, |_| Outcome::Done), 0);
                parts.extend(presence.header());
            }
            Ok(())
        };
        in_rounds(&self.link, Lane::Read, items, control, |_| 0, ask, note)?;
        Ok(parts)
    }

    fn prepare_read(
        &self,
        mut plan: Plan,
        values: impl Fn(usize, &Spot, &[u8]) -> Vec<Transfer>,
    ) -> Result<(Read, Call<Codes>)> {
        let memory = plan.slab(&self.link).map(|slab| plan.memory(slab))?;
        let slab = memory.slab.clone();
        let objects: Vec<_> =
            plan.spots.iter().enumerate().map(|(index, spot)| values(index, spot, &slab)).collect();
        let call: Call<_> =
            Box::new(move |link, connection| Ok(transfer(link, connection, false, &objects, &memory)));
        Ok((Read { spots: plan.spots, slab }, call))
    }

    /// Fills in the sizes and metadata of objects whose headers lie in this part.
    fn describe(&self, items: &mut Items<'_, '_>, part: Part, control: &Control) -> Result<()> {
        // A whole object's size is unknown, and its value cannot be read in part.
        let room = if part == Part::Whole { SPLIT_FROM_BYTES - 1 } else { 0 };
        let prepare = |round: &mut Items<'_, '_>| {
            let mut plan = Plan::default();
            round.iter().for_each(|_| plan.stage(room));
            self.prepare_read(plan, |index, spot, slab| {
                let value = spot.header().start..spot.header().end + room as usize;
                vec![Transfer {
                    key: self.keyspace.key(part, round[index].name),
                    memory: addresses(&slab[value]),
                }]
            })
        };
        let finish = |round: &mut Items<'_, '_>, read: Read, codes: Codes| {
            for ((item, spot), codes) in round.iter_mut().zip(&read.spots).zip(codes) {
                check_read(&codes)?;
                let payload = |header: &Header| if part == Part::Whole { header.size } else { 0 };
                let is_whole = |header: &Header| {
                    Some(codes[0])
                        == payload(header)
                            .checked_add(Header::BYTES as u64)
                            .and_then(|len| len.try_into().ok())
                };
                item.outcome = match Header::decode(&read.slab[spot.header()], item.name).filter(is_whole) {
                    Some(header) => header.describe(item),
                    None if matches!(codes[0], code::NOT_FOUND | code::NOT_READY) => Outcome::Missing,
                    None => self.drop_damaged(item.name, control),
                };
            }
            Ok(())
        };
        in_rounds(&self.link, Lane::Read, items, control, |_| room + 1, prepare, finish)
    }

    /// Verifies what was read, and delivers it if it was staged. `None` if the values were not as asked for.
    fn deliver(
        &self,
        item: &mut Item<'_>,
        spot: &Spot,
        slab: &[u8],
        codes: &[i64],
        control: &Control,
    ) -> Result<Option<Outcome>> {
        check_read(codes)?;
        let (size, header_bytes) = (item.bytes.len() as i64, Header::BYTES as i64);
        let is_complete =
            if spot.is_split() { codes == [header_bytes, size] } else { codes == [header_bytes + size] };
        if !is_complete {
            let is_cut_short = |header: Header| header.size == size as u64 && codes[1] > code::NOT_READY;
            let header = Header::decode(&slab[spot.header()], item.name)
                .filter(|_| spot.is_split() && codes[0] == header_bytes);
            return Ok(header.is_some_and(is_cut_short).then(|| self.drop_damaged(item.name, control)));
        }
        let checksum = match spot.staged_payload() {
            Some(payload) => self.copier.copy(&slab[payload].into(), &mut item.bytes, control),
            None => self.copier.checksum(&item.bytes, control),
        }?;
        let header = Header::decode(&slab[spot.header()], item.name);
        Ok(Some(match header.filter(|header| (header.size, header.checksum) == (size as u64, checksum)) {
            Some(header) => header.describe(item),
            None => self.drop_damaged(item.name, control),
        }))
    }

    fn finish_get(
        &self,
        round: &mut Items<'_, '_>,
        read: Read,
        codes: Codes,
        control: &Control,
    ) -> Result<()> {
        let (mut result, mut unclear) = (Ok(()), Refs::new());
        for ((item, spot), codes) in round.iter_mut().zip(&read.spots).zip(codes) {
            let outcome = self.deliver(item, spot, &read.slab, &codes, control);
            let was_written = codes.last().is_some_and(|&code| code > 0)
                && (spot.staged_payload().is_none() || !matches!(outcome, Ok(None)));
            if was_written && !matches!(outcome, Ok(Some(Outcome::Done))) {
                item.bytes.zero();
            }
            match outcome {
                Ok(Some(outcome)) => item.outcome = outcome,
                Ok(None) => unclear.push(&mut **item),
                Err(error) => result = result.and(Err(error)),
            }
        }
        // It is missing, or has another size and so perhaps other keys.
        let described = self.exists(&mut unclear, control);
        for item in unclear.iter_mut().filter(|item| item.outcome == Outcome::Done) {
            item.outcome = if item.size == item.bytes.len() { Outcome::Missing } else { Outcome::WrongSize };
        }
        result.and(described)
    }

    fn prepare_put(&self, round: &mut Items<'_, '_>, control: &Control) -> Result<((), Call<Vec<i64>>)> {
        let mut plan = self.plan(round, control);
        let (mut slab, mut objects) = (plan.slab(&self.link)?, Vec::new());
        for (item, spot) in round.iter().zip(&plan.spots) {
            let checksum = match spot.staged_payload() {
                Some(payload) => self.copier.copy(&item.bytes, &mut (&mut slab[payload]).into(), control),
                None => self.copier.checksum(&item.bytes, control),
            }?;
            slab[spot.header()].copy_from_slice(&Header::of_put(item, checksum)?);
            objects.push(round::transfers(&self.keyspace, item.name, spot, &slab));
        }
        let names: Vec<_> = round.iter().map(|item| self.keyspace.keys(item.name)).collect();
        let memory = plan.memory(slab);
        let putting = control.retry(|wait| self.putting.try_read_arc_for(wait))?;
        let call: Call<_> = Box::new(move |link, connection| {
            let _putting = putting;
            put_missing(link, connection, &names, objects, &memory)
        });
        Ok(((), call))
    }
}

impl Tier for Mooncake {
    fn contains(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        self.locate(items, control).map(drop)
    }

    fn exists(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let located = self.locate(items, control);
        let there = items.iter_mut().map(|item| &mut **item).filter(|item| item.outcome == Outcome::Done);
        let mut there: Refs<'_, '_> = there.collect();
        there.iter_mut().for_each(|item| item.outcome = Outcome::Failed);
        let parts = located?;
        [Part::Header, Part::Whole].into_iter().try_for_each(|part| {
            let alike = there.iter_mut().zip(&parts).filter(|(_, other)| **other == part);
            self.describe(&mut alike.map(|(item, _)| &mut **item).collect::<Refs<'_, '_>>(), part, control)
        })
    }

    fn get(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let prepare = |round: &mut Items<'_, '_>| {
            self.prepare_read(self.plan(round, control), |index, spot, slab| {
                round::transfers(&self.keyspace, round[index].name, spot, slab)
            })
        };
        let finish = |round: &mut Items<'_, '_>, read, codes| self.finish_get(round, read, codes, control);
        in_rounds(
            &self.link,
            Lane::Read,
            items,
            control,
            |item| weight(&self.link, item, control),
            prepare,
            finish,
        )
    }

    fn put(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let prepare = |round: &mut Items<'_, '_>| self.prepare_put(round, control);
        let finish = |round: &mut Items<'_, '_>, (), codes: Vec<i64>| {
            let mut result = Ok(());
            for (item, code) in round.iter_mut().zip(codes) {
                match code {
                    0 => item.outcome = Outcome::Done,
                    code::NO_SPACE => item.outcome = Outcome::NoRoom,
                    _ => result = Err(code::failure(code)),
                }
            }
            result
        };
        in_rounds(
            &self.link,
            Lane::Write,
            items,
            control,
            |item| weight(&self.link, item, control),
            prepare,
            finish,
        )
    }

    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        let Some(pattern) = selector.pattern() else { return Ok(0) };
        let _no_puts = control.retry(|wait| self.putting.try_write_for(wait))?;
        let regexes = [&[Part::Whole, Part::Header][..], &[Part::Payload]]
            .map(|parts| self.keyspace.regex(parts, &pattern));
        let call = self
            .link
            .call(Lane::Read, move |_, connection| regexes.map(|regex| connection.remove_matching(&regex)))?;
        match call.wait(control)?? {
            [code @ ..0, _] | [_, code @ ..0] => Err(code::failure(code)),
            [objects, _] => Ok(objects as u64),
        }
    }

    fn remove(&self, name: Name<'_>, control: &Control) -> Result<()> {
        let keys = self.keyspace.keys(name);
        check_read(
            &self
                .link
                .call(Lane::Read, move |_, connection| keys.map(|key| connection.remove(&key)))?
                .wait(control)??,
        )
    }

    fn probe(&self, control: &Control) -> Result<()> {
        // Mooncake's setup tries again and again, whatever is wrong.
        self.contains(&mut [&mut Item::new(Name::new("probe")?)], control).map_err(|error| {
            match error.kind() {
                ErrorKind::Timeout if !self.link.is_connected() => {
                    error.within(format_args!("setup has not ended ({SETUP_HINT})"))
                }
                _ => error,
            }
        })
    }

    fn register(&self, memory: Range<usize>) {
        if self.may_work_in_place {
            self.link.register(memory);
        }
    }

    fn unregister(&self, memory: &Range<usize>, control: &Control) -> Result<()> {
        self.link.unregister(memory, control)
    }

    fn close(&self, control: &Control) {
        self.link.close(control);
    }
}
