//! Valkey's replies. A server of our own, on loopback, answers a client with the input whatever it asks.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener},
    sync::{LazyLock, Mutex, mpsc},
    thread,
};

use kvloft::{
    ErrorKind, Result,
    key::{Name, Selector},
    memory::Segments,
    store::{Batch, Item, Outcome, Store, StoreOptions},
};

use crate::Target;

const NAMES: [&str; 3] = ["short", "long", "split"];
const PONG: &[u8] = b"+PONG\r\n";

/// The replies for the next client, and where to send what it said.
type Script = (Vec<u8>, mpsc::Sender<Vec<u8>>);
static SCRIPT: Mutex<Option<Script>> = Mutex::new(None);

static PORT: LazyLock<u16> = LazyLock::new(|| {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let Some((replies, heard)) = SCRIPT.lock().unwrap().take() else { continue };
            let mut commands = Vec::new();
            let _ = client.write_all(&replies).and_then(|()| client.shutdown(Shutdown::Write));
            let _ = client.read_to_end(&mut commands);
            let _ = heard.send(commands);
        }
    });
    port
});

fn bytes_of(index: usize) -> Vec<u8> {
    (0..[5, 300, 40][index]).map(|at: usize| (at * 7 + index) as u8).collect()
}

fn batch(store: &Store, batch: Batch) -> Result<()> {
    let mut buffers = [0, 1, 2].map(bytes_of);
    if batch == Batch::Get {
        buffers.iter_mut().for_each(|buffer| buffer.fill(0));
    }
    let [short, long, split] = &mut buffers;
    let mut pieces = Segments::default();
    // Pieces that lie side by side would be taken as one.
    let (head, tail) = split.split_at_mut(9);
    pieces.push_mut(tail);
    pieces.push_mut(head);
    let mut names = NAMES.iter().map(|name| Name::new(name).unwrap());
    let mut items = [short.as_mut_slice().into(), long.as_mut_slice().into(), pieces]
        .map(|bytes: Segments<'_>| Item::with_bytes(names.next().unwrap(), bytes));
    let result = store.run(batch, &mut items, &store.control(None));
    let hits = items.map(|item| item.outcome == Outcome::Done);
    for (index, buffer) in buffers.iter().enumerate().filter(|_| batch == Batch::Get) {
        let expected = if hits[index] { bytes_of(index) } else { vec![0; buffer.len()] };
        assert_eq!(*buffer, expected, "{}", NAMES[index]);
    }
    result
}

/// Gives what the client said.
fn converse(job: u8, replies: &[u8]) -> (Result<()>, Vec<u8>) {
    let (heard, commands) = mpsc::channel();
    *SCRIPT.lock().unwrap() = Some((replies.to_vec(), heard));
    let url = match job {
        0 => format!("redis://:hunter2@127.0.0.1:{}/2", *PORT),
        _ => format!("redis://127.0.0.1:{}", *PORT),
    };
    let options = StoreOptions { copy_threads: 1, ..StoreOptions::default() };
    let result = Store::connect(url, options).and_then(|store| match job {
        1 => batch(&store, Batch::Exists),
        2 => batch(&store, Batch::Get),
        3 => batch(&store, Batch::Put),
        4 => store.purge(&Selector { prefix: b"s", ..Selector::default() }, &store.control(None)).map(drop),
        5 => store.list(0, &store.control(None)).map(drop),
        6 => store.verify(0, &store.control(None)).map(drop),
        _ => Ok(()),
    });
    (result, commands.recv().unwrap())
}

fn bulk(bytes: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

/// The values that a put of each object sends.
fn values() -> [Vec<u8>; 3] {
    let commands = converse(3, b"+PONG\r\n+OK\r\n+OK\r\n+OK\r\n").1;
    let mut ends = (0..commands.len()).filter(|&at| commands[at..].starts_with(b"\r\n$2\r\nNX"));
    [0, 1, 2].map(|index| {
        let end = ends.next().unwrap();
        commands[end - bytes_of(index).len() - 64..end].to_vec()
    })
}

/// The first byte picks the client's job. No reply may give a wrong byte, or leave the client waiting.
pub const REPLIES: Target = Target {
    name: "valkey",
    run: |input| {
        let Some((job, replies)) = input.split_first() else { return false };
        let kind = converse(job % 7, replies).0.map_err(|error| error.kind());
        assert!(!matches!(kind, Err(ErrorKind::Internal | ErrorKind::Timeout)), "{kind:?}");
        kind.is_ok()
    },
    samples: || {
        let values = values();
        let [whole, heads] =
            [usize::MAX, 64].map(|most| values.each_ref().map(|value| bulk(&value[..most.min(value.len())])));
        let page =
            |cursor: &[u8]| [b"*2\r\n", &bulk(cursor)[..], b"*1\r\n", &bulk(b"kvloft1/short")].concat();
        let samples: [&[&[u8]]; 8] = [
            &[b"\0+OK\r\n+OK\r\n", PONG],
            &[b"\x01", PONG, &heads[0], b"$0\r\n\r\n", &heads[2]],
            &[b"\x02", PONG, &whole.concat()],
            &[b"\x02", PONG, b"$-1\r\n-WRONGTYPE key\r\n", &whole[2], b":1\r\n"],
            &[b"\x03", PONG, b"+OK\r\n-OOM full\r\n$-1\r\n", &heads[1]],
            &[b"\x04", PONG, &page(b"17"), b":1\r\n", &page(b"0"), b":1\r\n"],
            &[b"\x05", PONG, &page(b"17"), &page(b"0"), &heads[0]],
            &[b"\x06", PONG, &page(b"0"), &heads[0], &whole[0]],
        ];
        samples.map(<[_]>::concat).into()
    },
};
