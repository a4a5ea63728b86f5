//! `kvloft replay`, and through it the hit rates of the resident cache.

#[path = "../../tests/policy/drawn.rs"]
mod drawn;
#[path = "../../tests/policy/traffic.rs"]
mod traffic;

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    process::{Command, Output},
};

use drawn::{KINDS, Kind, drawn};
use serde_json::{Value, json};
use traffic::{Requests, Traffic};

fn replay(trace: impl AsRef<[u8]>, arguments: &[&str]) -> Output {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, trace).unwrap();
    Command::new(env!("CARGO_BIN_EXE_kvloft"))
        .arg("replay")
        .arg(file.path())
        .args(arguments)
        .output()
        .unwrap()
}

fn lines(requests: &Requests) -> Vec<String> {
    let line = |(index, ids)| format!("{}\n", json!({ "timestamp": index * 100, "hash_ids": ids }));
    requests.iter().enumerate().map(line).collect()
}

fn hit_percents(requests: &Requests, sizes: &[usize], policy: &str) -> Vec<f64> {
    let blocks = Vec::from_iter(sizes.iter().map(usize::to_string)).join(",");
    let output = replay(lines(requests).concat(), &["--json", "--blocks", &blocks, "--policy", policy]);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let rows: Vec<Value> =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect();
    assert_eq!(rows.len(), sizes.len());
    let percent = |(row, size): (&Value, _)| {
        assert_eq!(*row, json!({ "blocks": size, "policy": policy, "hit_percent": row["hit_percent"] }));
        row["hit_percent"].as_f64().unwrap()
    };
    rows.iter().zip(sizes).map(percent).collect()
}

/// Using a request's blocks from its tail to its head makes a plain LRU take tails first.
fn plain_lru_percent(requests: &Requests, size: usize) -> f64 {
    let (mut used_at, mut by_use, mut now, mut hits) = (HashMap::new(), BTreeMap::new(), 0, 0);
    for ids in requests {
        hits += ids.iter().take_while(|id| used_at.contains_key(id)).count();
        for id in ids.iter().rev() {
            now += 1;
            used_at.insert(id, now).map(|before| by_use.remove(&before));
            by_use.insert(now, id);
        }
        while by_use.len() > size {
            used_at.remove(by_use.pop_first().unwrap().1);
        }
    }
    100.0 * hits as f64 / f64::from(now)
}

/// The longer a chat has gone on, the likelier it is to go on.
fn chats(traffic: &mut Traffic, count: usize) -> Requests {
    traffic.sessions(count, 100.0, |turn| if turn == 1 { 0.3 } else { 0.7 })
}

fn pairs(traffic: &mut Traffic, count: usize) -> Requests {
    traffic.sessions(count, 30.0, |turn| f64::from(turn < 2))
}

#[test]
fn lru_agrees_with_a_plain_model() {
    let (requests, sizes) = (chats(&mut Traffic::new(1), 600), [3000, 1, 20, 1000, 1 << 50]);
    for (size, percent) in sizes.into_iter().zip(hit_percents(&requests, &sizes, "lru")) {
        let expected = plain_lru_percent(&requests, size);
        assert!((percent - expected).abs() < 0.001, "{size} blocks: {percent}% for {expected}%");
    }
}

/// With `--nocapture` it prints the table of docs/policy.md.
#[test]
fn the_default_gains_where_it_can_and_loses_little_elsewhere() {
    let traffic = &mut Traffic::new(1);
    let moving = (0..6).flat_map(|_| traffic.documents(1000, 60)).collect();
    let changing =
        (0..3).flat_map(|_| [traffic.documents(1000, 100), pairs(traffic, 800)].concat()).collect();
    let kinds = [
        ("chats", chats(traffic, 4000), 6.0),
        ("popular documents", traffic.documents(6000, 100), 10.0),
        ("popularity that moves", moving, 5.0),
        ("agents of 20 turns", traffic.sessions(250, 3.0, |turn| f64::from(turn < 20)), 0.0),
        ("each prompt used twice", pairs(traffic, 3000), 0.0),
        ("documents and pairs by turns", changing, 0.5),
        ("only a system prompt shared", traffic.sessions(4000, 0.0, |_| 0.0), 0.0),
    ];
    let sizes = [500, 1000, 2000, 4000, 8000];
    for (name, requests, best_gain) in kinds {
        let lru = sizes.map(|size| plain_lru_percent(&requests, size));
        let gains = hit_percents(&requests, &sizes, "adaptive").into_iter().zip(lru).map(|(a, b)| a - b);
        let gains = Vec::from_iter(gains);
        let cells = lru
            .iter()
            .zip(&gains)
            .map(|(lru, gain)| format!(" {lru:.1} {gain:+.1} |").replace("-0.0", "+0.0"));
        println!("| {name} |{}", String::from_iter(cells));
        assert!(gains.iter().all(|&gain| gain > -0.5), "{name}: {gains:?}");
        assert!(gains.iter().any(|&gain| gain > best_gain - 0.1), "{name}: {gains:?}");
    }
}

fn gains_over_lru(requests: &Requests, sizes: &[usize]) -> Vec<f64> {
    let [adaptive, lru] = ["adaptive", "lru"].map(|policy| hit_percents(requests, sizes, policy));
    adaptive.into_iter().zip(lru).map(|(adaptive, lru)| adaptive - lru).collect()
}

/// On each of these, bonuses that follow the forecast until they are seen to lose cost more than 0.5 points.
#[test]
fn the_default_risks_little_on_traffic_that_turns_against_it() {
    for (kind, seed, size) in [
        (Kind::LockStep, 4, 600),
        (Kind::LockStep, 27, 2000),
        (Kind::LockStep, 42, 2000),
        (Kind::UnevenLockStep, 4, 2000),
        (Kind::Loops, 11, 2000),
        (Kind::Shifts, 3, 900),
        (Kind::ScansAndPairs, 4, 3000),
        (Kind::ScansAndPairs, 13, 4500),
        (Kind::Mixed, 37, 1300),
        (Kind::Waves, 11, 1300),
        (Kind::Waves, 28, 1300),
    ] {
        let gain = gains_over_lru(&drawn(kind, seed), &[size])[0];
        assert!(gain > -0.35, "{kind:?} of seed {seed} in {size} blocks: {gain}");
    }
}

/// With `--nocapture` it prints the last table of docs/policy.md.
#[test]
#[ignore = "takes minutes"]
fn the_default_stays_within_half_a_point_of_lru_on_drawn_traffic() {
    let mut worst = 0.0f64;
    for kind in KINDS {
        let gains = Vec::from_iter((1000..1020).flat_map(|seed| {
            // From 200 to 20,000 blocks, and others for each seed.
            let size =
                |step| (200.0 * 100f64.powf((f64::from(step) + (seed % 20) as f64 / 20.0) / 10.0)) as usize;
            gains_over_lru(&drawn(kind, seed), &Vec::from_iter((0..10).map(size)))
        }));
        let [least, most] = [f64::min, f64::max].map(|pick| gains.iter().copied().fold(0.0, pick));
        let mean = gains.iter().sum::<f64>() / gains.len() as f64;
        println!("| {kind:?} | {least:+.2} | {mean:+.2} | {most:+.2} |");
        worst = worst.min(least);
    }
    assert!(worst > -0.5);
}

#[test]
fn a_trace_gives_one_result_however_it_was_saved() {
    let lines = lines(&chats(&mut Traffic::new(2), 300));
    let (clean, arguments) = (lines.concat(), ["--blocks", "300,2000"]);
    let windows = format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n"));
    let saved: [Vec<u8>; 6] = [
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.into(),
        clean.trim_end().into(),
        lines.iter().rev().map(String::as_str).collect::<String>().into(),
        clean.replace("\"timestamp\":", "\"timestamp\":0,\"other\":").into(),
        clean.replace("\"timestamp\"", "\"other\"").into(),
    ];
    let expected = replay(&clean, &arguments);
    assert!(expected.status.success(), "{expected:?}");
    for (index, trace) in saved.iter().enumerate() {
        assert_eq!(replay(trace, &arguments), expected, "form {index}");
    }
}

#[test]
fn people_get_a_curve_up_to_the_ceiling() {
    let trace =
        ["[1, 2]", "[-3, 4]", "[]", "[1, 2]", "[1, 4]"].map(|ids| format!("{{\"hash_ids\": {ids}}}\n"));
    let text = String::from_utf8(replay(trace.concat(), &[]).stdout).unwrap();
    let rows = Vec::from_iter(text.lines().skip(3).map(|line| {
        let words = Vec::from_iter(line.split_whitespace());
        (words[0], words[1], words[2].matches('█').count())
    }));
    assert!(text.starts_with("5 requests for 8 blocks, 5 distinct; policy adaptive"), "{text}");
    let full = |size| (size, "37.50%", 50);
    assert_eq!(rows, [("1", "12.50%", 17), ("2", "12.50%", 17), full("4"), full("8"), full("ceiling")]);
}

#[test]
fn bad_input_is_named() {
    let says = |output: Output, cause: &str| {
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && output.stdout.is_empty(), "{said}");
        assert!(said.contains(cause) && !said.contains('\x1b'), "{said}");
    };
    let good = "{\"timestamp\": 0, \"hash_ids\": [1]}\n";
    for (bad, cause) in [
        ("{\"hash_ids\": [1]", "line 3: EOF while parsing an object at column 16"),
        ("{\"timestamp\": 0}", "line 3: missing field `hash_ids`"),
        ("{\"hash_ids\": [1.5]}", "line 3: the id 1.5 is not an integer"),
        ("{\"hash_ids\": [\"\\u001b[2J\"]}", "line 3: invalid type: string"),
        ("[{\"hash_ids\": [1]}]", "line 3: it holds a JSON array"),
        ("timestamp,hash_ids", "line 3"),
    ] {
        says(replay(format!("{good}\n{bad}\n{good}"), &["--blocks", "10"]), cause);
    }
    says(replay("\n", &[]), "lists no blocks");
    says(replay(good, &["--blocks", "0"]), "a whole number from 1");
    says(replay(good, &["--blocks", "2,000"]), "without separators");
    says(replay(good, &["--policy", "lfu"]), "adaptive or lru");
}
