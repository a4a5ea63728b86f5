//! TCP connections.

use std::{
    io,
    net::{TcpStream, ToSocketAddrs},
    time::Duration,
};

/// Tries each of a host's addresses. Looking the name up has no timeout.
pub fn connect(host: &str, port: u16, timeout: Duration) -> io::Result<TcpStream> {
    let addresses: Vec<_> = (host, port).to_socket_addrs()?.collect();
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for address in &addresses {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(address, timeout / addresses.len() as u32));
    }
    outcome
}

/// Unlike `write_vectored`, this raises no SIGPIPE.
#[cfg(feature = "valkey")]
pub fn send(stream: &TcpStream, pieces: &[io::IoSlice<'_>]) -> io::Result<usize> {
    use rustix::net::{SendAncillaryBuffer, SendFlags, sendmsg};
    const IOV_MAX: usize = 1024;
    let pieces = &pieces[..pieces.len().min(IOV_MAX)];
    Ok(sendmsg(stream, pieces, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL)?)
}

/// Ends our sending. Reads then fail if the peer's host goes away, which would otherwise never show.
#[cfg(feature = "valkey")]
pub fn hang_up(stream: &TcpStream) -> io::Result<()> {
    use rustix::net::sockopt;
    const PROBE_EVERY: Duration = Duration::from_secs(2);
    sockopt::set_tcp_keepidle(stream, PROBE_EVERY)?;
    sockopt::set_tcp_keepintvl(stream, PROBE_EVERY)?;
    sockopt::set_socket_keepalive(stream, true)?;
    stream.shutdown(std::net::Shutdown::Write)
}
