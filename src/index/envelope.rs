//! The frame around dumps and filter messages: a magic word, a version, little-endian fields, a checksum.

use xxhash_rust::xxh3::xxh3_64;

use crate::{
    Error, Result,
    error::{ensure, error},
};

pub(super) struct Format {
    pub(super) name: &'static str,
    pub(super) magic: [u8; 4],
    pub(super) version: u32,
}

pub(super) struct Encoder(Vec<u8>);

impl Encoder {
    pub(super) fn new(format: &Format, expected_bytes: usize) -> Result<Self> {
        let mut encoder = Self(Vec::new());
        let room = encoder.0.try_reserve_exact(expected_bytes + 64);
        room.map_err(|cause| Error::io(format_args!("hold the {}", format.name), cause))?;
        encoder.put(format.magic);
        encoder.put(format.version);
        Ok(encoder)
    }

    #[inline]
    pub(super) fn put(&mut self, value: impl bytemuck::Pod) {
        self.put_all(&[value]);
    }

    #[inline]
    pub(super) fn put_all(&mut self, values: &[impl bytemuck::Pod]) {
        self.0.extend_from_slice(bytemuck::cast_slice(values));
    }

    pub(super) fn put_count(&mut self, count: usize) {
        self.put(count as u64);
    }

    pub(super) fn finish(mut self) -> Vec<u8> {
        self.put(xxh3_64(&self.0));
        self.0
    }
}

#[derive(Clone)]
pub(super) struct Decoder<'a> {
    rest: &'a [u8],
    name: &'static str,
}

impl<'a> Decoder<'a> {
    pub(super) fn new(format: &Format, bytes: &'a [u8]) -> Result<Self> {
        let name = format.name;
        ensure!(bytes.starts_with(&format.magic), Damaged, "the bytes are not a kvloft {name}");
        let (body, checksum) = bytes.split_at(bytes.len().saturating_sub(8));
        let mut decoder = Self { rest: body, name };
        let [_, version]: [u32; 2] = decoder.take()?;
        ensure!(
            version == format.version,
            Mismatch,
            "the {name} has format {version}, and this version reads {}",
            format.version
        );
        ensure!(checksum == xxh3_64(body).to_le_bytes(), Damaged, "the {name} fails its checksum");
        Ok(decoder)
    }

    pub(super) fn take_bytes(&mut self, count: usize, size: usize) -> Result<&'a [u8]> {
        let taken = count.checked_mul(size).and_then(|bytes| self.rest.split_off(..bytes));
        taken.ok_or_else(|| error!(Damaged, "the {} ends early", self.name))
    }

    pub(super) fn take<T: bytemuck::Pod>(&mut self) -> Result<T> {
        self.take_bytes(1, size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    pub(super) fn take_count(&mut self) -> Result<usize> {
        self.take::<u64>().map(|count| count as usize)
    }

    pub(super) fn take_words(&mut self, count: usize) -> Result<Vec<u64>> {
        self.take_bytes(count, size_of::<u64>()).map(bytemuck::pod_collect_to_vec)
    }

    pub(super) fn rest(self) -> &'a [u8] {
        self.rest
    }

    /// Refuses contents that pass the checksum and still cannot be right.
    pub(super) fn require(&self, holds: bool, what: &str) -> Result<()> {
        ensure!(holds, Damaged, "the {} has {what}", self.name);
        Ok(())
    }
}
