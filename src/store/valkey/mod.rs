//! The Valkey and Redis tier. An object is one string: its header, then its payload.

mod connection;

use std::{collections::VecDeque, sync::Arc};

use self::connection::{Connection, Pipeline, Reply};
use super::{
    Item, Outcome,
    header::{Header, KEY_PREFIX},
    tier::{Items, Tier},
    url::ValkeyUrl,
};
use crate::{
    Error, Result,
    error::{ensure, error},
    key::{Name, NameBuf, Selector},
    memory::Copier,
    op::{Control, Workers},
    sys::{self, map::Buffer, sync::Mutex},
};

/// The server's default `proto-max-bulk-len`. It drops a client that sends more.
const MAX_VALUE_BYTES: u64 = 512 << 20;
const KEPT_STAGING_BYTES: usize = 64 << 20;
const MAX_IDLE_CONNECTIONS: usize = 32;
/// The server keeps a whole pipeline's replies in memory.
const PIPELINE_ITEMS: usize = 512;
const PIPELINE_BYTES: u64 = 4 << 20;
/// Puts are sent this much at a time, so that the server stores one while the next is summed.
const SEND_BYTES: u64 = 256 << 10;

pub struct Valkey {
    url: ValkeyUrl,
    copier: Arc<Copier>,
    idle: Mutex<Vec<Connection>>,
    /// The server may yet run the puts that callers gave up on, oldest first. A purge waits for them.
    abandoned: Mutex<VecDeque<Arc<Mutex<Connection>>>>,
    staging: Mutex<Vec<Buffer>>,
    /// Looking a host up cannot be given a timeout.
    dialers: Workers,
}

fn key(name: Name<'_>) -> Vec<u8> {
    [KEY_PREFIX.as_bytes(), name.as_bytes()].concat()
}

/// Every byte is escaped, so none is taken for a wildcard.
fn glob(pattern: &[Option<u8>]) -> Vec<u8> {
    let bytes = pattern.iter().flat_map(|byte| byte.map_or(vec![b'?'], |byte| vec![b'\\', byte]));
    KEY_PREFIX.bytes().chain(bytes).chain([b'*']).collect()
}

fn chunks<'c, 'b, 'a>(
    items: &'c mut Items<'b, 'a>,
    most_bytes: u64,
) -> impl Iterator<Item = &'c mut Items<'b, 'a>> {
    super::tier::chunks(items, PIPELINE_ITEMS, most_bytes, |item| item.bytes.len())
}

impl Valkey {
    pub fn new(url: &ValkeyUrl, copier: Arc<Copier>) -> Self {
        Self {
            url: url.clone(),
            copier,
            idle: Mutex::default(),
            abandoned: Mutex::default(),
            staging: Mutex::default(),
            dialers: Workers::new("kvloft-dial", 4),
        }
    }

    fn connect(&self, control: &Control) -> Result<Connection> {
        let (server, timeout) = (self.url.server.clone(), control.check()?);
        let dial = self
            .dialers
            .call(move || sys::net::connect(&server.host, server.port, timeout).and_then(Connection::new))?;
        let mut connection = dial.wait(control)?.map_err(|cause| Error::io("connect", cause))?;
        let mut ask = |arguments: &[&[u8]]| {
            connection.send(Pipeline::default().command(arguments), control)?;
            connection.reply(control)
        };
        let credentials = &self.url.credentials.0;
        if !credentials.is_empty() {
            let arguments: Vec<_> =
                [&b"AUTH"[..]].into_iter().chain(credentials.iter().map(Vec::as_slice)).collect();
            // The server's own words may quote the password.
            match ask(&arguments)? {
                Reply::Status => {}
                reply if reply.is_error("ERR max") => {
                    return Err(error!(Io, "the server has too many clients"));
                }
                _ => return Err(error!(Invalid, "the server refused the URL's user or password")),
            }
        }
        let database = self.url.database;
        if database != 0 {
            let reply = ask(&[b"SELECT", database.to_string().as_bytes()])?;
            ensure!(
                !reply.is_error("ERR DB") && !reply.is_error("ERR SELECT"),
                Invalid,
                "the server has no database {database}"
            );
            expect_status(reply)?;
        }
        Ok(connection)
    }

    /// A connection goes back to the pool only when all its replies have been read.
    fn talk<T>(&self, control: &Control, mut work: impl FnMut(&mut Connection) -> Result<T>) -> Result<T> {
        let kept = self.idle.lock().pop();
        let was_idle = kept.is_some();
        let mut connection = kept.map_or_else(|| self.connect(control), Ok)?;
        (connection.has_answered, connection.has_put) = (false, false);
        let value = match work(&mut connection) {
            // The server has restarted, or has closed its idle clients. Every command can be repeated.
            Err(error) if was_idle && !connection.has_answered && error.kind() == crate::ErrorKind::Io => {
                self.idle.lock().clear();
                connection = self.connect(control)?;
                work(&mut connection)
            }
            other => other,
        };
        if value.is_err() && connection.has_put {
            connection.hang_up();
            let mut abandoned = self.abandoned.lock();
            if abandoned.len() == MAX_IDLE_CONNECTIONS {
                abandoned.pop_front();
            }
            abandoned.push_back(Arc::new(Mutex::new(connection)));
            return value;
        }
        let value = value?;
        let mut idle = self.idle.lock();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
        Ok(value)
    }

    /// Sends a command for each item, and has `read` take each reply.
    fn read_each(
        &self,
        items: &mut Items<'_, '_>,
        command: impl Fn(&mut Pipeline<'_>, &[u8]),
        read: impl Fn(&mut Connection, &mut Item<'_>, u64) -> Result<Outcome>,
        control: &Control,
    ) -> Result<()> {
        for chunk in chunks(items, PIPELINE_BYTES) {
            let mut pipeline = Pipeline::default();
            chunk.iter().for_each(|item| command(&mut pipeline, &key(item.name)));
            self.talk(control, |connection| {
                connection.send(&pipeline, control)?;
                for item in chunk.iter_mut() {
                    item.size = 0;
                    item.outcome = match connection.reply(control)? {
                        Reply::Nil => Outcome::Missing,
                        Reply::Bulk(len) => read(connection, item, len)?,
                        reply if reply.is_error("WRONGTYPE") => Outcome::Damaged,
                        reply => return Err(reply.unexpected()),
                    };
                }
                Ok(())
            })?;
            for item in chunk.iter().filter(|item| item.outcome == Outcome::Damaged) {
                self.drop_damaged(item.name, control);
            }
        }
        Ok(())
    }

    /// Reads the rest of a value whose header was good.
    fn read_payload(
        &self,
        connection: &mut Connection,
        item: &mut Item<'_>,
        control: &Control,
    ) -> Result<u64> {
        if let Some(bytes) = item.bytes.as_mut_slice() {
            return Copier::read_stream(bytes, control, |stripe| connection.read(stripe, control));
        }
        self.with_staging(item.bytes.len(), |staged| {
            connection.read(staged, control)?;
            self.copier.copy(&(&*staged).into(), &mut item.bytes, control)
        })
    }

    /// For objects that lie in pieces. Fresh pages would cost more than the copy.
    fn with_staging<T>(&self, len: u64, work: impl FnOnce(&mut [u8]) -> Result<T>) -> Result<T> {
        if len == 0 {
            return work(&mut []);
        }
        let kept = self.staging.lock().pop().filter(|buffer| buffer.len() as u64 >= len);
        let mut buffer = kept.map_or_else(|| Buffer::new(len), Ok)?;
        let result = work(&mut buffer[..len as usize]);
        let mut staging = self.staging.lock();
        if staging.iter().chain([&buffer]).map(|buffer| buffer.len()).sum::<usize>() <= KEPT_STAGING_BYTES {
            staging.push(buffer);
        }
        result
    }

    fn send_puts(&self, connection: &mut Connection, items: &Items<'_, '_>, control: &Control) -> Result<()> {
        let scattered = items.iter().filter(|item| item.bytes.as_slice().is_none());
        let expiry = self.url.expiry_ms.map(|ms| ms.to_string());
        let flags: Vec<_> = ["NX"].into_iter().chain(expiry.iter().flat_map(|ms| ["PX", ms])).collect();
        self.with_staging(scattered.map(|item| item.bytes.len()).sum(), |mut staging| {
            let mut pipeline = Pipeline::default();
            for item in items.iter() {
                let (checksum, payload) = match item.bytes.as_slice() {
                    Some(bytes) => (self.copier.checksum(&item.bytes, control)?, bytes),
                    None => {
                        let staged = staging.split_off_mut(..item.bytes.len() as usize).unwrap_or_default();
                        (self.copier.copy(&item.bytes, &mut (&mut *staged).into(), control)?, &*staged)
                    }
                };
                pipeline.begin(3 + flags.len());
                pipeline.argument(b"SET", &[]);
                pipeline.argument(&key(item.name), &[]);
                pipeline.argument(&Header::of_put(item, checksum)?, payload);
                flags.iter().for_each(|flag| pipeline.argument(flag.as_bytes(), &[]));
            }
            connection.has_put = true;
            connection.send(&pipeline, control)
        })
    }

    /// Gives `visit` each page of the keys that match. A key may come twice.
    fn scan(
        &self,
        glob: &[u8],
        control: &Control,
        mut visit: impl FnMut(Vec<Vec<u8>>) -> Result<()>,
    ) -> Result<()> {
        let mut cursor = b"0".to_vec();
        loop {
            let keys;
            (cursor, keys) = self.talk(control, |connection| {
                connection.send(
                    Pipeline::default().command(&[b"SCAN", &cursor, b"MATCH", glob, b"COUNT", b"2000"]),
                    control,
                )?;
                expect_array(connection.reply(control)?)?;
                let next = connection.short_bulk(32, control)?;
                let count = expect_array(connection.reply(control)?)?;
                Ok((next, (0..count).map(|_| connection.short_bulk(1024, control)).collect::<Result<_>>()?))
            })?;
            visit(keys)?;
            if cursor == b"0" {
                return Ok(());
            }
        }
    }

    fn unlink(&self, keys: &[Vec<u8>], control: &Control) -> Result<u64> {
        let arguments: Vec<_> = [&b"UNLINK"[..]].into_iter().chain(keys.iter().map(Vec::as_slice)).collect();
        self.talk(control, |connection| {
            connection.send(Pipeline::default().command(&arguments), control)?;
            match connection.reply(control)? {
                Reply::Integer(count) if (0..=keys.len() as i64).contains(&count) => Ok(count as u64),
                reply => Err(reply.unexpected()),
            }
        })
    }
}

fn expect_status(reply: Reply) -> Result<()> {
    ensure!(!reply.is_error("NOAUTH"), Invalid, "the server needs a password, as in redis://:PASSWORD@HOST");
    if reply == Reply::Status { Ok(()) } else { Err(reply.unexpected()) }
}

fn expect_array(reply: Reply) -> Result<u64> {
    if let Reply::Array(len) = reply { Ok(len) } else { Err(reply.unexpected()) }
}

/// Reads the header of a value of `len` bytes, and says how many bytes are left.
fn read_header(
    connection: &mut Connection,
    name: Name<'_>,
    len: u64,
    control: &Control,
) -> Result<(Option<Header>, u64)> {
    let mut bytes = [0; Header::BYTES];
    let bytes = &mut bytes[..len.min(Header::BYTES as u64) as usize];
    connection.read(bytes, control)?;
    Ok((Header::decode(bytes, name), len - bytes.len() as u64))
}

impl Tier for Valkey {
    fn exists(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let last = (Header::BYTES - 1).to_string();
        let command = |pipeline: &mut Pipeline<'_>, key: &[u8]| {
            pipeline.command(&[b"GETRANGE", key, b"0", last.as_bytes()]);
        };
        let read = |connection: &mut Connection, item: &mut Item<'_>, len| {
            let (header, left) = read_header(connection, item.name, len, control)?;
            connection.end_bulk(left, control)?;
            Ok(header.map_or(if len == 0 { Outcome::Missing } else { Outcome::Damaged }, |header| {
                header.describe(item)
            }))
        };
        self.read_each(items, command, read, control)
    }

    fn get(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let read = |connection: &mut Connection, item: &mut Item<'_>, len| {
            let (header, left) = read_header(connection, item.name, len, control)?;
            let Some(header) = header.filter(|header| header.size == left) else {
                return connection.end_bulk(left, control).map(|()| Outcome::Damaged);
            };
            header.describe(item);
            if item.bytes.len() != left {
                return connection.end_bulk(left, control).map(|()| Outcome::WrongSize);
            }
            let checksum = self
                .read_payload(connection, item, control)
                .and_then(|sum| connection.end_bulk(0, control).map(|()| sum));
            if checksum.as_ref().ok() != Some(&header.checksum) {
                item.bytes.zero();
                return checksum.map(|_| Outcome::Damaged);
            }
            Ok(Outcome::Done)
        };
        self.read_each(items, |pipeline, key| _ = pipeline.command(&[b"GET", key]), read, control)
    }

    fn put(&self, items: &mut Items<'_, '_>, control: &Control) -> Result<()> {
        let fitting = items.iter_mut().filter_map(|item| {
            let fits = item.bytes.len() <= MAX_VALUE_BYTES - Header::BYTES as u64;
            item.outcome = if fits { Outcome::Failed } else { Outcome::NoRoom };
            fits.then_some(&mut **item)
        });
        for chunk in chunks(&mut fitting.collect::<super::stack::Refs<'_, '_>>(), 8 * PIPELINE_BYTES) {
            self.talk(control, |connection| {
                chunks(chunk, SEND_BYTES).try_for_each(|part| self.send_puts(connection, part, control))?;
                for item in chunk.iter_mut() {
                    item.outcome = match connection.reply(control)? {
                        Reply::Status | Reply::Nil => Outcome::Done,
                        reply if reply.is_error("OOM") => Outcome::NoRoom,
                        reply => return Err(reply.unexpected()),
                    };
                }
                Ok(())
            })?;
            // A full server refuses a put before it looks for the name.
            for item in chunk.iter_mut().filter(|item| item.outcome == Outcome::NoRoom) {
                let mut asked = Item::new(item.name);
                self.exists(&mut [&mut asked], control)?;
                if asked.outcome == Outcome::Done {
                    item.outcome = Outcome::Done;
                }
            }
        }
        Ok(())
    }

    fn purge(&self, selector: &Selector<'_>, control: &Control) -> Result<u64> {
        let (Some(pattern), mut count) = (selector.pattern(), 0) else { return Ok(0) };
        let abandoned = self.abandoned.lock().clone();
        for connection in abandoned {
            control.retry(|wait| connection.try_lock_for(wait))?.drain(control)?;
            self.abandoned.lock().retain(|other| !Arc::ptr_eq(other, &connection));
        }
        self.scan(&glob(&pattern), control, |keys| {
            count += if keys.is_empty() { 0 } else { self.unlink(&keys, control)? };
            Ok(())
        })?;
        Ok(count)
    }

    fn remove(&self, name: Name<'_>, control: &Control) -> Result<()> {
        self.unlink(&[key(name)], control).map(drop)
    }

    fn names(&self, control: &Control) -> Result<Vec<NameBuf>> {
        let mut keys = std::collections::BTreeSet::new();
        self.scan(&glob(&[]), control, |page| {
            keys.extend(page);
            Ok(())
        })?;
        Ok(keys
            .iter()
            .filter_map(|key| Name::new(key.strip_prefix(KEY_PREFIX.as_bytes())?).ok().map(Into::into))
            .collect())
    }

    fn probe(&self, control: &Control) -> Result<()> {
        self.talk(control, |connection| {
            connection.send(Pipeline::default().command(&[b"PING"]), control)?;
            expect_status(connection.reply(control)?)
        })
    }
}
