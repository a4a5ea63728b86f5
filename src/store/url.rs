//! Store URLs: tiers joined by `;`, each with `?name=value&…` options.

use std::{borrow::Cow, path::PathBuf};

use percent_encoding::percent_decode;

use crate::{
    Result,
    error::{ensure, error},
    sys::host,
};

const MAX_URL_BYTES: usize = 1 << 16;

/// A directory, and the options that were given for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LocalUrl {
    pub path: PathBuf,
    pub size: Option<u64>,
    pub objects: Option<u64>,
    pub mode: Option<u32>,
    /// No path was given, so this is the user's own store.
    pub is_default: bool,
}

pub fn parse(url: &[u8]) -> Result<LocalUrl> {
    ensure!(url.len() <= MAX_URL_BYTES, Limit, "the store URL has more than {MAX_URL_BYTES} bytes");
    let mut tiers = url.split(|&byte| byte == b';').map(<[u8]>::trim_ascii).filter(|tier| !tier.is_empty());
    let first = parse_tier(tiers.next().unwrap_or_default())?;
    ensure!(
        tiers.next().is_none(),
        Unsupported,
        "the URL joins several tiers with \";\", and this version takes one (in a path, write file://… with %3B)"
    );
    Ok(first)
}

fn split_once<'a>(text: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = text.windows(separator.len()).position(|window| window == separator)?;
    Some((&text[..at], &text[at + separator.len()..]))
}

fn parse_tier(tier: &[u8]) -> Result<LocalUrl> {
    let (place, options) = split_once(tier, b"?").unwrap_or((tier, b""));
    let place = place.trim_ascii();
    let mut url = LocalUrl { path: parse_path(place)?, is_default: place.is_empty(), ..LocalUrl::default() };
    for option in options.split(|&byte| byte == b'&').filter(|option| !option.trim_ascii().is_empty()) {
        let option = percent_decode(option).decode_utf8_lossy();
        let (name, value) = option.split_once('=').unwrap_or((&option, ""));
        let (name, value) = (name.trim().to_ascii_lowercase(), value.trim());
        let bad = |wanted| error!(Invalid, "the store option {name} is {value:?}, which is not {wanted}");
        let repeated = match name.as_str() {
            "size" => {
                url.size.replace(parse_size(value).ok_or_else(|| bad("a size such as 8GiB"))?).is_some()
            }
            "objects" => url
                .objects
                .replace(parse_size::parse_size(value).map_err(|_| bad("a count such as 500k"))?)
                .is_some(),
            "mode" => {
                let mode =
                    u32::from_str_radix(value, 8).ok().filter(|mode| [0o600, 0o660, 0o666].contains(mode));
                url.mode.replace(mode.ok_or_else(|| bad("0600, 0660 or 0666"))?).is_some()
            }
            _ => {
                return Err(error!(
                    Invalid,
                    "{name:?} is no store option; a directory takes size, objects and mode"
                ));
            }
        };
        ensure!(!repeated, Invalid, "the store option {name} is given twice");
    }
    Ok(url)
}

/// K, M, G and T are powers of 1,024 however they are spelt, so that one store has one size.
fn parse_size(text: &str) -> Option<u64> {
    parse_size::Config::new().with_binary().parse_size(text.replace(char::is_whitespace, " ")).ok()
}

fn parse_path(place: &[u8]) -> Result<PathBuf> {
    let no_home = || error!(Invalid, "the user has no home directory; name a directory in the store URL");
    if place.is_empty() {
        return Ok(host::cache_directory().ok_or_else(no_home)?.join("kvloft"));
    }
    let path = match split_once(place, b"://").filter(|(scheme, _)| !scheme.contains(&b'/')) {
        None => Cow::from(place),
        Some((scheme, rest)) => {
            // Only the scheme is quoted, since the rest may hold a password.
            let name = scheme.escape_ascii();
            ensure!(
                scheme.eq_ignore_ascii_case(b"file"),
                Unsupported,
                "this version has no {name}:// tier; name a directory"
            );
            let path = rest.strip_prefix(b"localhost").unwrap_or(rest);
            ensure!(
                path.starts_with(b"/"),
                Invalid,
                "a file URL needs an absolute path, as in file:///var/cache/kv"
            );
            percent_decode(path).into()
        }
    };
    let path = host::path_from_bytes(&path);
    // The "?" makes people quote a URL, and then the shell leaves "~" alone.
    match path.strip_prefix("~") {
        Ok(rest) => Ok(std::env::home_dir().ok_or_else(no_home)?.join(rest)),
        Err(_) => Ok(path.to_owned()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_url_agree() {
        let clean = parse("/tmp/my café 100%?size=8589934592".as_bytes()).unwrap();
        assert_eq!((clean.path.to_str(), clean.size), (Some("/tmp/my café 100%"), Some(8 << 30)));
        for url in [
            "/tmp/my café 100%?size=8G",
            " /tmp/my café 100%/?size=8GiB\r\n",
            "/tmp/my café 100% ? Size = 8 gb &;",
            "/tmp/my café 100%?size=8\u{a0}GB",
            "file:///tmp/my%20caf%C3%A9%20100%25?size=8192%20MiB",
        ] {
            assert_eq!(parse(url.as_bytes()).unwrap(), clean, "{url}");
        }
        assert_eq!(parse(b"~/kv").unwrap().path, std::env::home_dir().unwrap().join("kv"));
    }

    #[test]
    fn bad_urls_name_their_cause() {
        for (url, cause) in [
            ("/a?size=1,5G", "1,5G"),
            ("/a?size=-1", "-1"),
            ("/a?size", "size"),
            ("/a?size=99999999999T", "99999999999T"),
            ("/a?sise=1G", "sise"),
            ("/a?size=1G&size=2G", "twice"),
            ("/a?mode=0777", "0777"),
            ("/a;/b", "several tiers"),
            ("file://a/b", "absolute"),
            ("redis://:secret@host", "redis://"),
        ] {
            let message = parse(url.as_bytes()).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("secret"), "{url}: {message}");
        }
    }
}
