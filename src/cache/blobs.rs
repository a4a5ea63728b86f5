//! Publishing state that an engine serialises itself.

use super::{Address, Cache, Sequence};
use crate::{
    Result,
    error::ensure,
    key::{Digest, SpaceKind, Variant},
    memory::Segments,
    op::Control,
    store::{Batch, Label, Outcome, Reservation, Store},
};

#[derive(Clone, Copy, Debug)]
pub enum Subject {
    /// Blocks count from 0. A checkpoint lies at the end of its block.
    Block(usize),
    /// The encoder output of the medium with this digest.
    Media(Digest),
}

pub struct Publish<'a> {
    pub subject: Subject,
    pub address: Address,
    pub priority: i8,
    pub contents: Contents<'a>,
}

pub enum Contents<'a> {
    Bytes(Segments<'a>),
    /// This many bytes, which the caller writes into a reservation.
    Reserve(u64),
}

impl Contents<'_> {
    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Reserve(size) => *size,
        }
    }
}

pub enum Published {
    Stored,
    /// The store has this block already, and the first writer's bytes stay.
    Duplicate,
    NoRoom,
    Reserved(Box<Reservation>),
}

impl Cache {
    pub(super) fn media_label(&self, sequence: &Sequence, address: Address, media: &Digest) -> Result<Label> {
        self.check_sequence(sequence)?;
        self.check_address(address)?;
        ensure!(
            self.kind(address) == SpaceKind::Encoder,
            Invalid,
            "space {} is no encoder space",
            address.space
        );
        let key = sequence.content.chain.media_key(media);
        Ok(Label::named(self.name(sequence.tenant(), key, address, Variant::Clean)))
    }

    /// Names the object by the sequence's state as it is now, whenever its bytes are put.
    pub(crate) fn prepare_publish(&self, sequence: &Sequence, request: &Publish<'_>) -> Result<Label> {
        let &Publish { subject, address, priority, ref contents } = request;
        self.check_address(address)?;
        ensure!(contents.size() > 0, Invalid, "there are no bytes to publish");
        self.store()?;
        let block = match subject {
            Subject::Block(block) => block,
            Subject::Media(media) => {
                return Ok(Label { priority, ..self.media_label(sequence, address, &media)? });
            }
        };
        let (blocks, space) = (self.check_blocks(sequence, address.space, block, 1)?, address.space as usize);
        let mut progress = sequence.progress.lock();
        progress.check_publish(&self.model, space, &blocks)?;
        progress.note_publish(&self.model, space, blocks.clone());
        self.model.observer.saving(&sequence.content, (address.space, blocks.clone()), priority);
        Ok(self.labels((&sequence.content, &progress.provenance), blocks, address, priority).remove(0))
    }

    /// Stores one block, checkpoint or encoder output. Publish a chain head first.
    pub fn publish(&self, sequence: &Sequence, request: Publish<'_>, control: &Control) -> Result<Published> {
        put(self.store()?, &self.prepare_publish(sequence, &request)?, request.contents, control)
    }
}

pub(crate) fn put(
    store: &Store,
    label: &Label,
    contents: Contents<'_>,
    control: &Control,
) -> Result<Published> {
    let mut items = [label.item()];
    let stored = match contents {
        Contents::Bytes(bytes) => {
            store.skip_stored(&mut items, control);
            if items[0].outcome == Outcome::Done {
                return Ok(Published::Duplicate);
            }
            items[0].bytes = bytes;
            store.run(Batch::Put, &mut items, control).map(|()| Published::Stored)?
        }
        Contents::Reserve(size) => {
            items[0].size = size;
            let room = store.reserve(&mut items[0], control)?;
            room.map_or(Published::Duplicate, |room| Published::Reserved(Box::new(room)))
        }
    };
    Ok(if items[0].outcome == Outcome::Done { stored } else { Published::NoRoom })
}
