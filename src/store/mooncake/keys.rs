//! How objects lie in Mooncake.
//!
//! A small object is one value, header and payload. A large one is two, so that its payload can move to
//! and from the caller's memory: the C API takes one buffer a key.

use std::ffi::{CStr, CString};

use super::code;
use crate::{Result, key::Name, store::header::KEY_PREFIX, sys::mooncake::Client};

/// Part of the stored format. Below it, a second transfer costs more than a copy.
pub const SPLIT_FROM_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Whole = b'w' as isize,
    Header = b'h' as isize,
    Payload = b'p' as isize,
}

/// A name's keys, in the order of `Part`.
pub type Keys = [CString; 3];

/// What one tenant's keys begin with. A master keeps tenants apart only if it was started to, so the
/// keys do it too.
pub struct Keyspace(String);

impl Keyspace {
    pub fn of(tenant: Option<&CStr>) -> Self {
        let tenant =
            tenant.filter(|&tenant| tenant != c"default").map(|tenant| blake3::hash(tenant.to_bytes()));
        Self(tenant.map_or(KEY_PREFIX.into(), |digest| format!("{KEY_PREFIX}t{}/", &digest.to_hex()[..32])))
    }

    pub fn key(&self, part: Part, name: Name<'_>) -> CString {
        CString::new([self.0.as_bytes(), &[part as u8, b'/'], name.as_bytes()].concat()).unwrap_or_default()
    }

    pub fn keys(&self, name: Name<'_>) -> Keys {
        [Part::Whole, Part::Header, Part::Payload].map(|part| self.key(part, name))
    }

    /// Matches these parts of the names that begin with a selector's pattern. Every byte is spelt in hex,
    /// so none is taken for syntax.
    pub fn regex(&self, parts: &[Part], pattern: &[Option<u8>]) -> CString {
        let parts: String = parts.iter().map(|&part| char::from(part as u8)).collect();
        let bytes = pattern.iter().map(|byte| byte.map_or(r"[\s\S]".into(), |byte| format!(r"\x{byte:02x}")));
        CString::new(format!("^{}[{parts}]/{}", self.0, bytes.collect::<String>())).unwrap_or_default()
    }
}

/// Which of a name's keys are there.
#[derive(Clone, Copy)]
pub struct Presence(pub [bool; 3]);

impl Presence {
    pub fn ask(client: &Client, names: &[Keys]) -> Result<Vec<Self>> {
        let codes = client.exists(names.iter().flatten());
        match codes.iter().find(|code| !(0..=1).contains(*code)) {
            Some(&code) => Err(code::failure(code)),
            None => {
                Ok(codes.as_chunks::<3>().0.iter().map(|codes| Self(codes.map(|code| code == 1))).collect())
            }
        }
    }

    /// Where the header is, if all of the object is there.
    pub fn header(self) -> Option<Part> {
        match self.0 {
            [true, _, _] => Some(Part::Whole),
            [_, true, true] => Some(Part::Header),
            _ => None,
        }
    }
}
