//! One connection that speaks RESP 2. Replies are read straight into the caller's memory.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, IoSlice, Read, Write},
    net::TcpStream,
    time::Duration,
};

use crate::{
    Error, Result,
    error::{ensure, error},
    op::Control,
    sys,
};

const MAX_LINE_BYTES: usize = 4096;
const BUFFER_BYTES: usize = 16 << 10;

/// The start of a reply.
#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Status,
    Error(String),
    Integer(i64),
    /// This many bytes follow, and then the end of a line.
    Bulk(u64),
    Array(u64),
    Nil,
}

impl Reply {
    pub fn is_error(&self, code: &str) -> bool {
        matches!(self, Self::Error(text) if text.starts_with(code))
    }

    pub fn unexpected(self) -> Error {
        match self {
            Self::Error(text) => error!(Io, "the server said: {}", text.escape_debug()),
            other => error!(Io, "the server gave an unexpected reply: {other:?}"),
        }
    }
}

/// Commands to send together. Payloads are not copied into it.
#[derive(Default)]
pub struct Pipeline<'a> {
    text: Vec<u8>,
    /// Each goes before this offset of the text.
    payloads: Vec<(usize, &'a [u8])>,
}

impl<'a> Pipeline<'a> {
    pub fn command(&mut self, arguments: &[&[u8]]) -> &mut Self {
        self.begin(arguments.len());
        arguments.iter().for_each(|argument| self.argument(argument, &[]));
        self
    }

    pub fn begin(&mut self, arguments: usize) {
        let _ = write!(self.text, "*{arguments}\r\n");
    }

    /// One argument, in two parts.
    pub fn argument(&mut self, head: &[u8], payload: &'a [u8]) {
        let _ = write!(self.text, "${}\r\n", head.len() + payload.len());
        self.text.extend(head);
        if !payload.is_empty() {
            self.payloads.push((self.text.len(), payload));
        }
        self.text.extend(b"\r\n");
    }
}

pub struct Connection {
    stream: BufReader<TcpStream>,
    /// The socket's timeout, kept so as not to set it at every call.
    wait: Duration,
    /// Some of a reply has come since the connection was last idle.
    pub has_answered: bool,
    /// Puts have been sent since then.
    pub has_put: bool,
}

impl Connection {
    pub fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Ok(Self {
            stream: BufReader::with_capacity(BUFFER_BYTES, stream),
            wait: Duration::ZERO,
            has_answered: false,
            has_put: false,
        })
    }

    /// Repeats a step of IO until it moves some bytes, or the work must stop.
    fn step(
        &mut self,
        control: &Control,
        mut io: impl FnMut(&mut BufReader<TcpStream>) -> io::Result<usize>,
    ) -> Result<usize> {
        let failed = |cause| Error::io("talk to the server", cause);
        let mut waited = Duration::ZERO;
        loop {
            let wait = control.next_wait_after(waited)?;
            if std::mem::replace(&mut self.wait, wait) != wait {
                let stream = self.stream.get_ref();
                stream
                    .set_read_timeout(Some(wait))
                    .and(stream.set_write_timeout(Some(wait)))
                    .map_err(failed)?;
            }
            match io(&mut self.stream) {
                Ok(0) => return Err(error!(Io, "the server closed the connection")),
                Err(cause) if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
                    waited += wait
                }
                other => return other.map_err(failed),
            }
        }
    }

    pub fn send(&mut self, pipeline: &Pipeline<'_>, control: &Control) -> Result<()> {
        let (mut pieces, mut start) = (Vec::with_capacity(2 * pipeline.payloads.len() + 1), 0);
        for &(at, payload) in &pipeline.payloads {
            pieces.extend([&pipeline.text[start..at], payload].map(IoSlice::new));
            start = at;
        }
        pieces.push(IoSlice::new(&pipeline.text[start..]));
        let mut pieces = &mut pieces[..];
        while !pieces.is_empty() {
            let sent = self.step(control, |stream| sys::net::send(stream.get_ref(), pieces))?;
            IoSlice::advance_slices(&mut pieces, sent);
        }
        Ok(())
    }

    fn buffered(&mut self, control: &Control) -> Result<&[u8]> {
        if self.stream.buffer().is_empty() {
            self.step(control, |stream| stream.fill_buf().map(<[u8]>::len))?;
            self.has_answered = true;
        }
        Ok(self.stream.buffer())
    }

    /// The server runs what has been sent, and then closes the connection.
    pub fn hang_up(&self) {
        let _ = sys::net::hang_up(self.stream.get_ref());
    }

    /// After `hang_up`, waits until the server has closed its end.
    pub fn drain(&mut self, control: &Control) -> Result<()> {
        loop {
            match self.buffered(control).map(<[u8]>::len) {
                Ok(count) => self.stream.consume(count),
                Err(error) if error.kind() == crate::ErrorKind::Io => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }

    pub fn reply(&mut self, control: &Control) -> Result<Reply> {
        let mut line = smallvec::SmallVec::<[u8; 32]>::new();
        while line.last() != Some(&b'\n') {
            ensure!(line.len() < MAX_LINE_BYTES, Io, "the server does not speak the Redis protocol");
            let buffered = self.buffered(control)?;
            let count = buffered.iter().position(|&byte| byte == b'\n').map_or(buffered.len(), |end| end + 1);
            line.extend_from_slice(&buffered[..count]);
            self.stream.consume(count);
        }
        let text = line[1..].trim_ascii_end();
        let number = str::from_utf8(text).ok().and_then(|text| text.parse::<i64>().ok());
        Ok(match (line[0], number) {
            (b'+', _) => Reply::Status,
            (b'-', _) => Reply::Error(String::from_utf8_lossy(text).into()),
            (b':', Some(number)) => Reply::Integer(number),
            (b'$' | b'*', Some(-1)) => Reply::Nil,
            (b'$', Some(len @ 0..)) => Reply::Bulk(len as u64),
            (b'*', Some(len @ 0..)) => Reply::Array(len as u64),
            _ => return Err(error!(Io, "the server does not speak the Redis protocol")),
        })
    }

    pub fn read(&mut self, mut bytes: &mut [u8], control: &Control) -> Result<()> {
        while !bytes.is_empty() {
            let count = self.step(control, |stream| stream.read(bytes))?;
            bytes = &mut bytes[count..];
        }
        Ok(())
    }

    /// Passes over what is left of a bulk reply.
    pub fn end_bulk(&mut self, unread: u64, control: &Control) -> Result<()> {
        let mut left = unread + b"\r\n".len() as u64;
        while left > 0 {
            let count = left.min(self.buffered(control)?.len() as u64);
            self.stream.consume(count as usize);
            left -= count;
        }
        Ok(())
    }

    /// A bulk reply, cut at `most` bytes.
    pub fn short_bulk(&mut self, most: usize, control: &Control) -> Result<Vec<u8>> {
        match self.reply(control)? {
            Reply::Bulk(len) => {
                let mut bytes = vec![0; len.min(most as u64) as usize];
                self.read(&mut bytes, control)?;
                self.end_bulk(len - bytes.len() as u64, control).map(|()| bytes)
            }
            other => Err(other.unexpected()),
        }
    }
}
