//! Store URLs: tiers joined by `;`, fastest first, each with `?name=value&…` options.

mod local;
mod remote;

use std::collections::BTreeMap;

pub use local::LocalUrl;
use percent_encoding::percent_decode;
pub use remote::{MooncakeUrl, ValkeyUrl};

use crate::{
    Result,
    error::{ensure, error},
};

const MAX_URL_BYTES: usize = 1 << 16;
pub const MAX_TIERS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TierUrl {
    Local(LocalUrl),
    Mooncake(MooncakeUrl),
    Valkey(ValkeyUrl),
}

pub fn parse(url: &[u8]) -> Result<Vec<TierUrl>> {
    ensure!(url.len() <= MAX_URL_BYTES, Limit, "the store URL has more than {MAX_URL_BYTES} bytes");
    let mut tiers: Vec<_> =
        url.split(|&byte| byte == b';').map(<[u8]>::trim_ascii).filter(|tier| !tier.is_empty()).collect();
    if tiers.is_empty() {
        tiers.push(b"");
    }
    // The rest of a password that was cut at its ";" must not become a directory, or reach a message.
    let after_server =
        tiers.iter().skip_while(|tier| split_scheme(tier).is_none_or(|(scheme, _)| scheme == "file"));
    ensure!(
        !after_server.skip(1).any(|tier| tier.contains(&b'@') && split_scheme(tier).is_none()),
        Invalid,
        "a tier after a server's holds \"@\"; in a password write \";\" as %3B, and for a directory use file://"
    );
    ensure!(
        tiers.len() <= MAX_TIERS,
        Limit,
        "the store URL has {} tiers; the limit is {MAX_TIERS}",
        tiers.len()
    );
    tiers.into_iter().map(parse_tier).collect()
}

fn split_once<'a>(text: &'a [u8], separator: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let at = text.windows(separator.len()).position(|window| window == separator)?;
    Some((&text[..at], &text[at + separator.len()..]))
}

fn split_scheme(text: &[u8]) -> Option<(String, &[u8])> {
    let (scheme, rest) = split_once(text, b"://")?;
    let is_scheme = scheme.iter().all(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte));
    is_scheme.then(|| (String::from_utf8_lossy(scheme).to_ascii_lowercase(), rest))
}

/// A server's URL that is quoted, joined by "," or short of its scheme would otherwise become a directory
/// or an option's value, and take its password into messages.
fn check_no_stray_server(tier: &[u8]) -> Result<()> {
    let rest = split_scheme(tier).map(|(_, rest)| rest);
    let is_stray = |part: &[u8]| {
        !part.trim_ascii().to_ascii_lowercase().starts_with(b"metadata") && split_once(part, b"://").is_some()
    };
    ensure!(
        !rest.unwrap_or(tier).split(|byte| b"?&".contains(byte)).any(is_stray),
        Invalid,
        "a tier holds \"://\" after its start; join tiers with \";\", and put no quotes in the URL"
    );
    let is_bare = rest.is_none() && !tier.first().is_some_and(|byte| b"/.~".contains(byte));
    ensure!(
        !(is_bare && split_once(tier, b":").is_some_and(|(_, after)| after.contains(&b'@'))),
        Invalid,
        "a server's URL begins with redis://, and a directory's with ./"
    );
    Ok(())
}

fn parse_tier(tier: &[u8]) -> Result<TierUrl> {
    check_no_stray_server(tier)?;
    let (place, query) = split_once(tier, b"?").unwrap_or((tier, b""));
    let place = place.trim_ascii();
    let Some((scheme, rest)) = split_scheme(place) else {
        return LocalUrl::parse(place, query).map(TierUrl::Local);
    };
    match scheme.as_str() {
        "file" => {
            let path = rest.strip_prefix(b"localhost").unwrap_or(rest);
            ensure!(
                path.starts_with(b"/"),
                Invalid,
                "a file URL needs an absolute path, as in file:///var/cache/kv"
            );
            LocalUrl::parse(&percent_decode(path).collect::<Vec<_>>(), query).map(TierUrl::Local)
        }
        "mooncake" => MooncakeUrl::parse(rest, query).map(TierUrl::Mooncake),
        "redis" | "valkey" => ValkeyUrl::parse(rest, query).map(TierUrl::Valkey),
        // Only the scheme is quoted, since the rest may hold a password.
        _ => Err(error!(
            Unsupported,
            "there is no {scheme}:// tier; give a directory, mooncake:// or redis://"
        )),
    }
}

/// A tier's options, by lower-case name.
struct Options(BTreeMap<String, String>);

impl Options {
    /// `known` are the names that this kind of tier takes.
    fn parse(query: &[u8], known: &[&str]) -> Result<Self> {
        let mut options = BTreeMap::new();
        for option in query.split(|&byte| byte == b'&').filter(|option| !option.trim_ascii().is_empty()) {
            let option = percent_decode(option).decode_utf8_lossy();
            let (name, value) = option.split_once('=').unwrap_or((&option, ""));
            let name = name.trim().to_ascii_lowercase();
            ensure!(
                known.contains(&&*name),
                Invalid,
                "{name:?} is no option of this tier, which takes {}",
                known.join(", ")
            );
            ensure!(!options.contains_key(&name), Invalid, "the store option {name} is given twice");
            options.insert(name, value.trim().to_owned());
        }
        Ok(Self(options))
    }

    /// `wanted` completes "which is not …".
    fn get<T>(&self, name: &str, wanted: &str, parse: impl FnOnce(&str) -> Option<T>) -> Result<Option<T>> {
        let bad = |value| error!(Invalid, "the store option {name} is {value:?}, which is not {wanted}");
        self.0.get(name).map(|value| parse(value).ok_or_else(|| bad(value))).transpose()
    }

    /// K, M, G and T are powers of 1,024 however they are spelt, so that one store has one size.
    fn size(&self, name: &str) -> Result<Option<u64>> {
        self.get(name, "a size such as 8GiB", |text| {
            parse_size::Config::new().with_binary().parse_size(text.replace(char::is_whitespace, " ")).ok()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assert_alike(urls: &[&str]) -> TierUrl {
        let clean = parse(urls[0].as_bytes()).unwrap();
        urls.iter().for_each(|url| assert_eq!(parse(url.as_bytes()).unwrap(), clean, "{url}"));
        clean[0].clone()
    }

    #[test]
    fn spellings_of_one_directory_agree() {
        let TierUrl::Local(clean) = assert_alike(&[
            "/tmp/my café 100%?size=8589934592",
            "/tmp/my café 100%?size=8G",
            " /tmp/my café 100%/?size=8GiB\r\n",
            "/tmp/my café 100% ? Size = 8 gb &;",
            "/tmp/my café 100%?size=8\u{a0}GB",
            "file:///tmp/my%20caf%C3%A9%20100%25?size=8192%20MiB",
        ]) else {
            panic!("not a directory")
        };
        assert_eq!((clean.path.to_str(), clean.size), (Some("/tmp/my café 100%"), Some(8 << 30)));
        assert_alike(&["~/kv", std::env::home_dir().unwrap().join("kv").to_str().unwrap()]);
    }

    #[test]
    fn spellings_of_one_server_agree() {
        let TierUrl::Valkey(clean) = assert_alike(&[
            "redis://:p%40ss%2Fword@[::1]:6379/2?expiry=3600",
            " VALKEY://:p@ss/word@[::1]/2/?expiry=1h ",
            "redis://p%40ss%2fword@[::1]/?db=2&expiry=60 min",
        ]) else {
            panic!("not a server")
        };
        assert_eq!((&*clean.server.host, clean.database, clean.expiry_ms), ("::1", 2, Some(3_600_000)));
        assert!(!format!("{clean:?}").contains("word"));
        assert_alike(&["mooncake://master:50051?segment=1073741824", "mooncake://master/?segment=1 GB"]);
        assert_alike(&["mooncake://m?metadata=etcd://e:2379", "mooncake://m? Metadata=etcd%3A%2F%2Fe:2379"]);
    }

    #[test]
    fn bad_urls_name_their_cause_and_no_password() {
        for (url, cause) in [
            ("/a?size=1,5G", "1,5G"),
            ("/a?size=-1", "-1"),
            ("/a?size", "size"),
            ("/a?size=99999999999T", "99999999999T"),
            ("/a?sise=1G", "sise"),
            ("/a?size=1G&size=2G", "twice"),
            ("/a?mode=0777", "0777"),
            ("a;b;c;d;e;f;g;h;i", "9 tiers"),
            ("file://a/b", "absolute"),
            ("redis:/:secret@host", "redis://"),
            ("rediss://:secret@host", "rediss://"),
            ("\"redis://:secret@host\"", "quotes"),
            ("/a,redis://:secret@host", "join tiers"),
            ("/a?size=1G redis://:secret@host", "join tiers"),
            ("/a?size=1G&redis://:secret@host", "join tiers"),
            ("mooncake://master?segment=1G,redis://:secret@host", "join tiers"),
            ("redis//:secret@host", "redis://"),
            ("user:secret@host:6379", "redis://"),
            ("redis://:secret", "host"),
            ("redis://user:secret", "port"),
            ("redis://user:123;secret@host", "%3B"),
            ("redis://:a?secret@host", "%3F"),
            ("redis://host?password=a&secret", "password"),
            ("redis://:secret@host/x", "database"),
            ("redis://host?expiry=0", "expiry"),
            ("mooncake://", "host"),
            ("mooncake://master:70000", "port"),
            ("mooncake://master?tenant=a%00b", "tenant"),
        ] {
            let message = parse(url.as_bytes()).unwrap_err().to_string();
            assert!(message.contains(cause) && !message.contains("secret"), "{url}: {message}");
        }
    }
}
