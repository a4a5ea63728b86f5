//! Event streams from the engines' ZeroMQ publishers, with replay after a gap.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::future::try_join_all;
use kvloft::index::{Outcome, Position};
use tokio::time::{Instant, timeout};
use zeromq::{DealerSocket, Socket, SocketRecv, SocketSend, SubSocket, ZmqMessage};

use super::Intake;

/// A replay ends with the number -1.
const END_OF_REPLAY: u64 = u64::MAX;

/// Listens to all the endpoints at once, until each is idle or the time is up.
pub(super) fn listen(endpoints: Vec<(&mut Intake<'_>, &str)>, idle: Duration, limit: Duration) -> Result<()> {
    let follow = async |(intake, endpoint)| {
        let stream = async { Stream::connect(intake, endpoint, limit).await?.follow(idle).await };
        stream.await.with_context(|| format!("cannot follow {endpoint:?}"))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(try_join_all(endpoints.into_iter().map(follow))).map(drop)
}

struct Stream<'a, 'index> {
    intake: &'a mut Intake<'index>,
    live: SubSocket,
    replay: Option<DealerSocket>,
    next_sequence: u64,
    limit: Duration,
}

/// The replay socket's endpoint, from `replay=PORT` on the same host or from `replay=tcp://HOST:PORT`.
fn replay_endpoint(publisher: &str, option: &str) -> Result<String> {
    match (option.strip_prefix("replay="), publisher.rsplit_once(':')) {
        (Some(endpoint), _) if endpoint.starts_with("tcp://") => Ok(endpoint.to_owned()),
        (Some(port), Some((host, _))) if port.parse::<u16>().is_ok() => Ok(format!("{host}:{port}")),
        _ => bail!("the only option is replay=PORT or replay=tcp://HOST:PORT"),
    }
}

async fn connect(socket: &mut impl Socket, endpoint: &str, limit: Duration) -> Result<()> {
    let connected = timeout(limit, socket.connect(endpoint)).await;
    Ok(connected.ok().with_context(|| format!("nothing answered at {endpoint:?} within {limit:?}"))??)
}

/// Every form of message ends with these two frames. A topic and an empty frame may come before them.
fn number_and_payload(message: &ZmqMessage) -> Result<(u64, &[u8])> {
    let frames: Vec<&[u8]> = message.iter().map(|frame| &frame[..]).collect();
    match frames[..] {
        [.., number, payload] if number.len() == 8 => Ok((u64::from_be_bytes(number.try_into()?), payload)),
        _ => bail!("a message has no 8-byte sequence number before its payload"),
    }
}

impl<'a, 'index> Stream<'a, 'index> {
    async fn connect(intake: &'a mut Intake<'index>, endpoint: &str, limit: Duration) -> Result<Self> {
        let (publisher, option) =
            endpoint.split_once('?').map_or((endpoint, None), |(left, right)| (left, Some(right)));
        let replayer = option.map(|option| replay_endpoint(publisher, option)).transpose()?;
        let (mut live, mut replay) = (SubSocket::new(), None);
        connect(&mut live, publisher, limit).await?;
        live.subscribe("").await?;
        if let Some(replayer) = replayer {
            connect(replay.insert(DealerSocket::new()), &replayer, limit).await?;
        }
        Ok(Self { intake, live, replay, next_sequence: 0, limit })
    }

    async fn follow(mut self, idle: Duration) -> Result<()> {
        self.catch_up().await?;
        let (start, mut last_number) = (Instant::now(), None);
        while let Some(left) = self.limit.checked_sub(start.elapsed())
            && let Ok(message) = timeout(idle.min(left), self.live.recv()).await
        {
            let message = message?;
            let (number, payload) = number_and_payload(&message)?;
            if last_number.replace(number).is_some_and(|last| number <= last) {
                self.intake
                    .warn("its numbers went back, so it has restarted; its earlier blocks are forgotten");
                self.intake.index.remove_worker(self.intake.id, None)?;
                self.next_sequence = 0;
            }
            if number > self.next_sequence {
                self.catch_up().await?;
            }
            self.take(number, payload);
        }
        // No later batch would show that the last one was lost.
        self.catch_up().await?;
        if self.next_sequence == 0 {
            self.intake.warn("it sent no batch");
        }
        Ok(())
    }

    async fn catch_up(&mut self) -> Result<()> {
        let Some(mut socket) = self.replay.take() else { return Ok(()) };
        let mut request = ZmqMessage::from(self.next_sequence.to_be_bytes().to_vec());
        request.push_front(Vec::new().into());
        let limit = self.limit;
        let replay = async {
            socket.send(request).await?;
            loop {
                match number_and_payload(&socket.recv().await?)? {
                    (END_OF_REPLAY, _) => return anyhow::Ok(()),
                    (number, payload) => self.take(number, payload),
                }
            }
        };
        timeout(limit, replay)
            .await
            .ok()
            .with_context(|| format!("the replay did not end within {limit:?}"))??;
        self.replay = Some(socket);
        Ok(())
    }

    /// A gap here is one that no replay can fill, so what the worker held before it cannot be trusted.
    fn take(&mut self, number: u64, payload: &[u8]) {
        let mut report = self.intake.apply(Position::Numbered(number), number, payload);
        if let Some(gap) = report.as_ref().ok().filter(|report| report.outcome == Outcome::Gap) {
            let (first, last) = (gap.next_sequence, number - 1);
            self.intake
                .warn(format_args!("batches {first} to {last} are lost; only later blocks are counted"));
            report = self.intake.apply(Position::Restart(number), number, payload);
        }
        match report {
            Ok(report) => self.next_sequence = report.next_sequence,
            Err(error) => self.intake.warn(format_args!("batch {number}: {error}")),
        }
    }
}
