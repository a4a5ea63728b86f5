//! Store URLs and traces.

use std::io::Write;

use kvloft::store::{MAX_TIERS, url};

use crate::{Target, trace::Trace};

/// It only parses, so no input makes a directory or opens a socket.
pub const URL: Target = Target {
    name: "url",
    run: |input| {
        let parsed = url::parse(input);
        assert!(parsed.iter().all(|tiers| (1..=MAX_TIERS).contains(&tiers.len())));
        let padded = url::parse(&[b" ", input, b"\r\n"].concat());
        assert!(input.len() > 60_000 || padded.ok() == parsed.clone().ok(), "spaces around it change it");

        // Whatever follows a server's name, the password before it stays out of messages.
        let shown = format!("{:?}", url::parse(&[b"redis://me:hunter2@localhost", input].concat()));
        assert!(!shown.contains("hunter2") || input.escape_ascii().to_string().contains("hunt"), "{shown}");
        parsed.is_ok()
    },
    samples: || {
        let urls = [
            "/dev/shm/kv?size=8GiB&objects=500k&policy=lru;~/kv?size=1.5 tb&mode=0660&daily_writes=20G",
            "file://localhost/a%3Bb?size=1e9",
            "/kv;redis://user:pass%3F@[::1]:6379/2?expiry=1h 30m&db=2",
            "mooncake://localhost:50051/?metadata=etcd://localhost:2379&segment=4G&tenant=a&library=~/m.so",
        ];
        urls.map(Vec::from).into()
    },
};

pub const TRACE: Target = Target {
    name: "trace",
    run: |input| {
        let mut file = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
        file.write_all(input).unwrap();
        match Trace::read(file.path()) {
            Ok(Trace { requests, blocks }) => {
                assert!(
                    (1..input.len()).contains(&blocks)
                        && blocks == requests.iter().map(Vec::len).sum::<usize>()
                );
                true
            }
            Err(error) => {
                let message = format!("{error:#}");
                assert!(message.contains("line ") || message.contains("lists no blocks"), "{message}");
                false
            }
        }
    },
    samples: || {
        let trace = "{\"timestamp\": 1.5, \"hash_ids\": [1, -2, 18446744073709551615]}\r\n\n\
                     {\"hash_ids\": [1, 3], \"input_length\": 700, \"other\": {\"a\": [null]}}\n";
        let wide = format!("\u{feff}{trace}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        vec![trace.into(), wide]
    },
};
