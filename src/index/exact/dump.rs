//! An index as bytes. `docs/routing.md` gives the layout.

use super::{
    id_table::IdTable,
    ledger::Ledger,
    tree::{Place, RUN_BLOCKS},
    writer::Writer,
};
use crate::{
    Result,
    error::ensure,
    event::{Tier, Worker},
    index::envelope::{Decoder, Encoder, Format},
    key::routing::SeedTerm,
};

const FORMAT: Format = Format { name: "index dump", magic: *b"KVLX", version: 1 };

pub(in crate::index) fn dump(writer: &Writer<'_>) -> Result<Vec<u8>> {
    let state = &*writer.state;
    let mut out = Encoder::new(&FORMAT, 17 * writer.stats(None).blocks.iter().sum::<usize>())?;
    out.put([state.block_tokens as u32, state.count_copies.into()]);

    // Runs are numbered afresh, parents first. The root keeps 0.
    let mut numbers = vec![0_u32; state.shapes.runs.places()];
    let (mut written, mut unwritten) = (0, Vec::new());
    out.put_count(state.shapes.runs.len() - 1);
    for (mut run, _) in state.shapes.runs.iter() {
        while numbers[run as usize] == 0 && !writer.tree.hashes(run).is_empty() {
            unwritten.push(run);
            run = state.shapes.runs[run].parent.run;
        }
        for run in unwritten.drain(..).rev() {
            let (shape, hashes) = (&state.shapes.runs[run], writer.tree.hashes(run));
            out.put([numbers[shape.parent.run as usize], shape.parent.offset, hashes.len() as u32]);
            out.put(shape.salt.0);
            out.put_all(hashes);
            written += 1;
            numbers[run as usize] = written;
        }
    }

    out.put_count(state.numbers.len());
    // In order, so that a load adds each worker at the end of its runs' holders.
    for worker in &state.workers {
        let member = &state.members[state.numbers[worker]];
        out.put(member.worker.id);
        out.put(member.worker.rank);
        out.put(member.stream.next_sequence);
        out.put_count(member.stream.groups.len());
        member.stream.groups.iter().for_each(|(&group, &indexed)| out.put([group, indexed.into()]));
        member.ledgers.iter().for_each(|ledger| dump_ledger(ledger, &numbers, &mut out));
    }
    Ok(out.finish())
}

fn dump_ledger(ledger: &Ledger, run_numbers: &[u32], out: &mut Encoder) {
    out.put_count(ledger.holdings().iter().map(|(_, holding)| holding.stretches().count()).sum());
    for (_, holding) in ledger.holdings().iter() {
        for blocks in holding.stretches() {
            out.put([run_numbers[holding.run as usize], blocks.start as u32, blocks.len() as u32]);
            out.put_all(&holding.ids[blocks]);
        }
    }
    out.put_count(ledger.spare_copies.len());
    for (&id, &spare) in &ledger.spare_copies {
        out.put(id);
        out.put(spare);
    }
}

/// Fills a new index, which is of no use if this fails.
pub(in crate::index) fn load(writer: &mut Writer<'_>, bytes: &[u8]) -> Result<()> {
    let mut from = Decoder::new(&FORMAT, bytes)?;
    let [block_tokens, count_copies]: [u32; 2] = from.take()?;
    ensure!(
        (block_tokens as usize, count_copies != 0) == (writer.state.block_tokens, writer.state.count_copies),
        Mismatch,
        "the dump was made with block_tokens {block_tokens} and count_copies {}",
        count_copies != 0
    );
    let runs = from.take_count()?;
    for run in 1..=runs {
        load_run(writer, run, &mut from)?;
    }
    for _ in 0..from.take_count()? {
        let member = writer.join(Worker { id: from.take()?, rank: from.take()? })?;
        writer.stream(member).next_sequence = from.take()?;
        for _ in 0..from.take_count()? {
            let [group, indexed]: [u8; 2] = from.take()?;
            writer.stream(member).groups.insert(group, indexed != 0);
        }
        for tier in Tier::ALL {
            let loaded = load_ledger(writer, member, tier, runs, &mut from);
            // Nothing is pruned yet: a later worker may hold it.
            writer.record(member, tier);
            writer.publish();
            loaded?;
        }
    }
    writer.state.touched.extend(1..=runs as u32);
    writer.prune();
    writer.publish();
    ensure!(from.rest().is_empty(), Damaged, "the index dump goes on past its end");
    writer.check_room(0)
}

fn load_run(writer: &mut Writer<'_>, run: usize, from: &mut Decoder<'_>) -> Result<()> {
    let [parent, offset, len]: [u32; 3] = from.take()?;
    let (place, salt) = (Place { run: parent, offset }, SeedTerm(from.take()?));
    from.require((parent as usize) < run && (1..=RUN_BLOCKS).contains(&(len as usize)), "a bad run")?;
    let (hashes, before) = (from.take_words(len as usize)?, writer.tree.hashes(parent));
    let is_inside = place == Place::ROOT || (1..=before.len()).contains(&(offset as usize));
    let is_new =
        before.get(offset as usize) != hashes.first() && writer.tree.child(place, hashes[0]).is_none();
    from.require(is_inside && is_new, "a bad branch")?;
    writer.check_room(size_of_val(hashes.as_slice()))?;
    let run = writer.state.shapes.branch(&writer.tree, (place, salt), &hashes, &mut writer.state.edits);
    writer.state.touched.push(run);
    writer.publish();
    Ok(())
}

fn count_ids(mut from: Decoder<'_>, stretches: usize) -> Result<usize> {
    (0..stretches).try_fold(0, |ids, _| {
        let [_, _, len]: [u32; 3] = from.take()?;
        from.take_bytes(len as usize, size_of::<u64>()).map(|_| ids + len as usize)
    })
}

fn load_ledger(
    writer: &mut Writer<'_>,
    member: u32,
    tier: Tier,
    runs: usize,
    from: &mut Decoder<'_>,
) -> Result<()> {
    // The table is as small as it can be, and the cap is held against what is in use and not against what
    // an insert might need. Otherwise the dump of a nearly full index would not fit under its own cap.
    let stretches = from.take_count()?;
    let blocks = count_ids(from.clone(), stretches)?;
    writer.check_room(IdTable::bytes_for(IdTable::tight(blocks)))?;
    writer.with_ledger(member, tier, |ledger, _| ledger.reserve_tightly(blocks, stretches));
    for _ in 0..stretches {
        let [run, offset, len]: [u32; 3] = from.take()?;
        let is_inside =
            run as usize <= runs && offset as usize + len as usize <= writer.tree.hashes(run).len();
        from.require(is_inside, "ids outside their run")?;
        let ids = from.take_words(len as usize)?;
        writer.with_ledger(member, tier, |ledger, _| ledger.reserve(ids.len()));
        writer.claim(member, tier, Place { run, offset }, (&ids, ids.len()))?;
        writer.check_room(0)?;
    }
    for _ in 0..from.take_count()? {
        let (id, spare): (u64, u32) = (from.take()?, from.take()?);
        let is_held = writer.with_ledger(member, tier, |ledger, _| {
            ledger.spare_copies.insert(id, spare);
            ledger.place_after(id).is_some()
        });
        from.require(is_held && spare > 0, "copies of an unknown block")?;
    }
    Ok(())
}
