//! Input files with one JSON object a line.

use std::{
    fs::File,
    io::{BufRead, BufReader, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs_io::DecodeReaderBytes;
use serde::de::DeserializeOwned;

const MAX_LINE_MIB: u64 = 128;

fn parse<T: DeserializeOwned>(line: &str) -> Result<T> {
    ensure!(!line.starts_with('['), "it holds a JSON array; put one object on each line");
    serde_json::from_str(line).map_err(|error| {
        // The parser has seen one line only, and would call it the first.
        let column = error.column();
        anyhow!(error.to_string().replace(&format!(" line 1 column {column}"), &format!(" column {column}")))
    })
}

/// Gives each object to `take`. An error names the file and the line.
pub fn read<T: DeserializeOwned>(path: &Path, mut take: impl FnMut(T) -> Result<()>) -> Result<()> {
    let file = File::open(path).with_context(|| format!("cannot read {path:?}"))?;
    let (mut text, mut line) = (BufReader::new(DecodeReaderBytes::new(file)), String::new());
    let mut next = || -> Result<bool> {
        line.clear();
        let bytes = text.by_ref().take((MAX_LINE_MIB << 20) + 1).read_line(&mut line)? as u64;
        ensure!(bytes <= MAX_LINE_MIB << 20, "it is longer than {MAX_LINE_MIB} MiB, which is the limit");
        // Files that were joined keep their byte order marks.
        let objects = line.trim_start_matches('\u{feff}').split('\r').map(str::trim_end);
        objects.filter(|object| !object.is_empty()).try_for_each(|object| take(parse(object)?))?;
        Ok(bytes > 0)
    };
    let mut number = 1;
    while next().with_context(|| format!("cannot read {path:?}: line {number}"))? {
        number += 1;
    }
    Ok(())
}
