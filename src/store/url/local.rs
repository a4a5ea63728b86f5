//! A directory's URL.

use std::path::PathBuf;

use super::Options;
use crate::{
    Result,
    error::{ensure, error},
    policy::Policy,
    sys::host,
};

/// A directory, and the options that were given for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalUrl {
    pub path: PathBuf,
    pub size: Option<u64>,
    pub objects: Option<u64>,
    pub mode: Option<u32>,
    pub daily_writes: Option<u64>,
    pub policy: Policy,
    /// No path was given, so this is the user's own store.
    pub is_default: bool,
}

impl LocalUrl {
    pub(super) fn parse(place: &[u8], query: &[u8]) -> Result<Self> {
        for scheme in ["redis", "valkey", "mooncake"] {
            let is_mistyped =
                place.strip_prefix(scheme.as_bytes()).is_some_and(|rest| rest.starts_with(b":"));
            ensure!(
                !is_mistyped,
                Invalid,
                "a server's URL begins with {scheme}://, and a directory's with ./"
            );
        }
        let options = Options::parse(query, &["size", "objects", "mode", "daily_writes", "policy"])?;
        Ok(Self {
            path: parse_path(place)?,
            size: options.size("size")?,
            objects: options
                .get("objects", "a count such as 500k", |text| parse_size::parse_size(text).ok())?,
            mode: options.get("mode", "0600, 0660 or 0666", |text| {
                u32::from_str_radix(text, 8).ok().filter(|mode| [0o600, 0o660, 0o666].contains(mode))
            })?,
            daily_writes: options.size("daily_writes")?,
            policy: options.get("policy", "adaptive or lru", |text| text.parse().ok())?.unwrap_or_default(),
            is_default: place.is_empty(),
        })
    }
}

pub(super) fn parse_path(place: &[u8]) -> Result<PathBuf> {
    let no_home = || error!(Invalid, "the user has no home directory; name a directory in the store URL");
    if place.is_empty() {
        return Ok(host::cache_directory().ok_or_else(no_home)?.join("kvloft"));
    }
    let path = host::path_from_bytes(place);
    // The "?" makes people quote a URL, and then the shell leaves "~" alone.
    match path.strip_prefix("~") {
        Ok(rest) => Ok(std::env::home_dir().ok_or_else(no_home)?.join(rest)),
        Err(_) => Ok(path.to_owned()),
    }
}
