//! Servers' URLs. No error here quotes what could be part of a password.

use std::{ffi::CString, fmt, path::PathBuf, time::Duration};

use percent_encoding::percent_decode;

use super::{Options, local::parse_path, split_once};
use crate::{
    Result,
    error::{ensure, error},
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Server {
    pub host: String,
    pub port: u16,
}

impl Server {
    fn parse(text: &[u8], default_port: u16) -> Result<Self> {
        let text = String::from_utf8_lossy(text);
        let (host, port) = match text.rsplit_once(':').filter(|(_, port)| !port.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok().filter(|&port| port != 0)),
            None => (&*text, Some(default_port)),
        };
        let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
        let is_name =
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        ensure!(
            is_name || bracketed.is_some_and(|address| address.parse::<std::net::Ipv6Addr>().is_ok()),
            Invalid,
            "a server's URL has no valid host; give a name, an IPv4 address, or an IPv6 address in brackets"
        );
        let port = port
            .ok_or_else(|| error!(Invalid, "the port in a server's URL is not a number from 1 to 65535"))?;
        Ok(Self { host: bracketed.unwrap_or(host).to_owned(), port })
    }
}

impl fmt::Display for Server {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(out, "[{host}]:{port}") } else { write!(out, "{host}:{port}") }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MooncakeUrl {
    pub master: Server,
    /// By default, this machine's address on the route to the master.
    pub host: Option<CString>,
    pub metadata: CString,
    pub protocol: CString,
    pub device: CString,
    pub segment: u64,
    pub buffer: u64,
    pub tenant: Option<CString>,
    pub library: PathBuf,
}

impl MooncakeUrl {
    pub(super) fn parse(place: &[u8], query: &[u8]) -> Result<Self> {
        let known = ["host", "metadata", "protocol", "device", "segment", "buffer", "tenant", "library"];
        let options = Options::parse(query, &known)?;
        let text = |name| {
            options.get(name, "a name", |text| CString::new(text).ok().filter(|text| !text.is_empty()))
        };
        let library = text("library")?.unwrap_or_else(|| c"libmooncake_store.so".into());
        Ok(Self {
            master: Server::parse(place.strip_suffix(b"/").unwrap_or(place), 50051)?,
            host: text("host")?,
            metadata: text("metadata")?.unwrap_or_else(|| c"P2PHANDSHAKE".into()),
            protocol: text("protocol")?.unwrap_or_else(|| c"tcp".into()),
            device: text("device")?.unwrap_or_default(),
            segment: options.size("segment")?.unwrap_or(0),
            buffer: options.size("buffer")?.unwrap_or(16 << 20),
            tenant: text("tenant")?,
            library: parse_path(library.as_bytes())?,
        })
    }
}

/// The arguments of `AUTH`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Credentials(pub Vec<Vec<u8>>);

impl fmt::Debug for Credentials {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("…")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ValkeyUrl {
    pub server: Server,
    pub credentials: Credentials,
    pub database: u32,
    pub expiry_ms: Option<u64>,
}

impl ValkeyUrl {
    pub(super) fn parse(place: &[u8], query: &[u8]) -> Result<Self> {
        ensure!(
            !query.contains(&b'@'),
            Invalid,
            "a password goes before the host, as in redis://:PASSWORD@HOST, with any \"?\" written as %3F"
        );
        let (credentials, place) = match place.iter().rposition(|&byte| byte == b'@') {
            None => (Credentials::default(), place),
            Some(at) => {
                let (user, password) = split_once(&place[..at], b":").unwrap_or((b"", &place[..at]));
                let given = [user, password].into_iter().skip_while(|part| part.is_empty());
                (Credentials(given.map(|part| percent_decode(part).collect()).collect()), &place[at + 1..])
            }
        };
        let (server, path) = split_once(place, b"/").unwrap_or((place, b""));
        let (server, options) = (Server::parse(server, 6379)?, Options::parse(query, &["db", "expiry"])?);
        let path = String::from_utf8_lossy(path);
        let in_path =
            Some(path.trim_matches('/')).filter(|number| !number.is_empty()).map(str::parse).transpose();
        let in_path = in_path.map_err(|_| error!(Invalid, "the database in a redis URL is not a number"))?;
        let in_option = options.get("db", "a database's number", |text| text.parse().ok())?;
        ensure!(in_path.zip(in_option).is_none_or(|(a, b)| a == b), Invalid, "the URL names two databases");
        let expiry_ms = options.get("expiry", "a time such as 90s or 12h", |text| {
            let time =
                text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text)).ok()?;
            u64::try_from(time.as_millis()).ok().filter(|ms| (1..1 << 48).contains(ms))
        })?;
        Ok(Self { server, credentials, database: in_path.or(in_option).unwrap_or(0), expiry_ms })
    }
}
