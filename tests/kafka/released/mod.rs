//! What the last release offered is still there, and what it stored still opens.
//!
//! `tests/released` has the lists and the samples. `make lint` checks the API against the copy
//! there.

mod names;
mod stored;

use std::{collections::BTreeSet, fs, path::PathBuf};

use crate::support::repository;

fn path(name: &str) -> PathBuf {
    repository().join("tests/released").join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

/// The lines of the released list that are not in `present`.
fn missing(list: &str, present: &BTreeSet<String>) -> Vec<String> {
    if std::env::var_os("RECORD_RELEASE").is_some() {
        let lines = present.iter().map(|line| format!("{line}\n"));
        fs::write(path(list), String::from_iter(lines)).unwrap();
    }
    let released = read(list);
    assert_ne!(released, "");
    let gone = released.lines().filter(|&line| !present.contains(line));
    gone.map(String::from).collect()
}
