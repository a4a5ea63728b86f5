//! The tests that the manual names as its evidence are there.

use std::{fs::read_to_string, path::Path};

#[test]
fn each_named_test_is_in_the_file_that_it_links_to() {
    for page in ["docs/limits.md", "docs/field-faults.md"] {
        let text = read_to_string(page).unwrap();
        let links = text.split("[`").skip(1).filter_map(|link| link.split_once(')')?.0.split_once("`](../"));
        let checked = links.map(|(name, path)| {
            let source = read_to_string(Path::new(path)).unwrap_or_else(|cause| panic!("{path}: {cause}"));
            let is_defined =
                [format!(" {name}("), format!("TEST({name})")].iter().any(|it| source.contains(it));
            assert!(is_defined, "{page} names {name}, which is not in {path}");
        });
        assert!(checked.count() > 0, "{page} names no test");
    }
}
