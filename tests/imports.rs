//! The library's modules import one way, as docs/architecture.md draws them.

use std::{collections::BTreeSet, fs, path::Path};

/// Each module, and all the others that it may name.
const LAYERS: [(&str, &[&str]); 11] = [
    ("sys", &[]),
    ("key", &[]),
    ("policy", &[]),
    ("event", &["key"]),
    ("records", &["key", "sys"]),
    ("op", &["records", "sys"]),
    ("memory", &["op", "sys"]),
    ("index", &["event", "key", "records", "sys"]),
    ("store", &["key", "memory", "op", "policy", "records", "sys"]),
    ("cache", &["event", "key", "memory", "op", "policy", "records", "store", "sys"]),
    ("ffi", &["cache", "event", "index", "key", "memory", "op", "policy", "records", "store", "sys"]),
];

fn code_in(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|entry| code_in(&entry.unwrap().path())).collect(),
        Err(_) => fs::read_to_string(path).unwrap(),
    }
}

/// The first word of each path in the `use` tree that the text begins with.
fn roots(tree: &str) -> Vec<&str> {
    fn word(text: &str) -> &str {
        text.trim_start().split(|letter: char| !letter.is_alphanumeric()).next().unwrap_or_default()
    }
    let (mut found, mut depth) = (vec![word(tree)], 0);
    for (at, letter) in tree.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        match (depth, letter) {
            (0, _) => break,
            (1, '{' | ',') => found.push(word(&tree[at + 1..])),
            _ => {}
        }
    }
    found
}

#[test]
fn no_module_imports_one_above_it() {
    let folders =
        fs::read_dir("src").unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let names: BTreeSet<_> =
        folders.map(|path| path.file_name().unwrap().to_str().unwrap().to_owned()).collect();
    assert_eq!(names, LAYERS.iter().map(|(name, _)| name.to_string()).collect());
    assert_eq!(roots("{Result, op::{event, Lane}, sys};"), ["", "Result", "op", "sys"]);
    for (place, (module, allowed)) in LAYERS.into_iter().enumerate() {
        assert!(allowed.iter().all(|name| LAYERS[..place].iter().any(|(lower, _)| lower == name)));
        for root in code_in(&Path::new("src").join(module)).split("crate::").skip(1).flat_map(roots) {
            assert!(
                !names.contains(root) || root == module || allowed.contains(&root),
                "{module} imports {root}"
            );
        }
    }
}
