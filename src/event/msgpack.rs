//! A cursor over msgpack that borrows from its input, never recurses and trusts no length.

use rmp::Marker;

use crate::{Result, error::error};

/// A scalar, or the head of a container whose items follow.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Item<'a> {
    Nil,
    Unsigned(u64),
    Negative(i64),
    Text(&'a [u8]),
    Bytes(&'a [u8]),
    Array(usize),
    Map(usize),
    /// A boolean, float or extension.
    Other,
}

#[derive(Clone, Copy)]
pub(super) struct Cursor<'a>(pub(super) &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        self.0.split_off(..count).ok_or_else(|| error!(Invalid, "the msgpack ends early"))
    }

    #[inline]
    fn number(&mut self, width: usize) -> Result<u64> {
        let mut bytes = [0; 8];
        bytes[8 - width..].copy_from_slice(self.bytes(width)?);
        Ok(u64::from_be_bytes(bytes))
    }

    #[inline]
    fn signed(&mut self, width: usize) -> Result<Item<'a>> {
        let unused = 64 - 8 * width;
        let value = (self.number(width)? << unused).cast_signed() >> unused;
        Ok(u64::try_from(value).map_or(Item::Negative(value), Item::Unsigned))
    }

    #[inline]
    fn sized(&mut self, width: usize) -> Result<&'a [u8]> {
        let count = self.number(width)?;
        self.bytes(count as usize)
    }

    /// Every item takes a byte or more, so a larger count is refused before anything is allocated for it.
    #[inline]
    fn count(&mut self, width: usize) -> Result<usize> {
        let count = self.number(width)? as usize;
        { *self }.bytes(count).map(|_| count)
    }

    fn other(&mut self, bytes: usize) -> Result<Item<'a>> {
        self.bytes(bytes).map(|_| Item::Other)
    }

    fn extension(&mut self, width: usize) -> Result<Item<'a>> {
        let bytes = self.number(width)? as usize;
        self.other(bytes + 1)
    }

    #[inline(always)]
    pub(super) fn next(&mut self) -> Result<Item<'a>> {
        match Marker::from_u8(self.bytes(1)?[0]) {
            Marker::Null => Ok(Item::Nil),
            Marker::FixPos(value) => Ok(Item::Unsigned(value.into())),
            Marker::FixNeg(value) => Ok(Item::Negative(value.into())),
            Marker::U8 => self.number(1).map(Item::Unsigned),
            Marker::U16 => self.number(2).map(Item::Unsigned),
            Marker::U32 => self.number(4).map(Item::Unsigned),
            Marker::U64 => self.number(8).map(Item::Unsigned),
            Marker::I8 => self.signed(1),
            Marker::I16 => self.signed(2),
            Marker::I32 => self.signed(4),
            Marker::I64 => self.signed(8),
            Marker::FixStr(count) => self.bytes(count.into()).map(Item::Text),
            Marker::Str8 => self.sized(1).map(Item::Text),
            Marker::Str16 => self.sized(2).map(Item::Text),
            Marker::Str32 => self.sized(4).map(Item::Text),
            Marker::Bin8 => self.sized(1).map(Item::Bytes),
            Marker::Bin16 => self.sized(2).map(Item::Bytes),
            Marker::Bin32 => self.sized(4).map(Item::Bytes),
            Marker::FixArray(count) => Ok(Item::Array(count.into())),
            Marker::Array16 => self.count(2).map(Item::Array),
            Marker::Array32 => self.count(4).map(Item::Array),
            Marker::FixMap(count) => Ok(Item::Map(count.into())),
            Marker::Map16 => self.count(2).map(Item::Map),
            Marker::Map32 => self.count(4).map(Item::Map),
            Marker::True | Marker::False => Ok(Item::Other),
            Marker::F32 => self.other(4),
            Marker::F64 => self.other(8),
            Marker::FixExt1 => self.other(2),
            Marker::FixExt2 => self.other(3),
            Marker::FixExt4 => self.other(5),
            Marker::FixExt8 => self.other(9),
            Marker::FixExt16 => self.other(17),
            Marker::Ext8 => self.extension(1),
            Marker::Ext16 => self.extension(2),
            Marker::Ext32 => self.extension(4),
            Marker::Reserved => Err(error!(Invalid, "the byte 0xc1 is not msgpack")),
        }
    }

    /// Passes over `count` whole values.
    pub(super) fn skip(&mut self, mut count: usize) -> Result<()> {
        while count > 0 {
            count = (count - 1).saturating_add(self.next()?.children());
        }
        Ok(())
    }

    /// Reads a whole value and gives its first item.
    pub(super) fn value(&mut self) -> Result<Item<'a>> {
        let item = self.next()?;
        self.skip(item.children()).map(|()| item)
    }

    /// Reads unsigned 32-bit numbers until `count` are in `into` or something else comes.
    ///
    /// Tokens are most of a batch and their widths are random, so this loop has no branch on the width.
    pub(super) fn small_numbers(&mut self, count: usize, into: &mut Vec<u32>) {
        const FIRST_MARKER: u8 = 0xcc;
        let mut at = 0;
        while into.len() < count
            && let Some(&[marker, ref after @ ..]) = self.0.get(at..).and_then(<[u8]>::first_chunk::<5>)
        {
            let is_inline = marker < 0x80;
            let kind = marker.wrapping_sub(FIRST_MARKER);
            if !is_inline & (kind > 2) {
                break;
            }
            let width = 1_usize << (kind & 3);
            let following = u32::from_be_bytes(*after).wrapping_shr(32_u32.wrapping_sub(8 * width as u32));
            into.push(std::hint::select_unpredictable(is_inline, marker.into(), following));
            at += std::hint::select_unpredictable(is_inline, 1, 1 + width);
        }
        self.0 = &self.0[at..];
    }
}

impl Item<'_> {
    fn children(self) -> usize {
        match self {
            Self::Array(count) => count,
            Self::Map(count) => 2 * count,
            _ => 0,
        }
    }
}
