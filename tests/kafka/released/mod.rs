//! What the last release offered is still there, and what it stored still opens.
//!
//! `tests/released` has the lists and the samples. `make lint` checks the API against the copy
//! there.

mod commits;
mod files;
mod flags;
mod output;
mod records;
mod samples;

use std::{collections::BTreeSet, fs, path::PathBuf};

use regex::Regex;

use crate::support::{Kafka, repository, unique};

const NOTHING: [&str; 0] = [];

/// Set to a release's name, it has the tests write their lists and samples.
const RECORD: &str = "RECORD_RELEASE";

fn path(name: &str) -> PathBuf {
    repository().join("tests/released").join(name)
}

fn read(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

/// The lines of the released list that are not in `present`.
fn missing(list: &str, present: &BTreeSet<String>) -> Vec<String> {
    if std::env::var_os(RECORD).is_some() {
        let lines = present.iter().map(|line| format!("{line}\n"));
        fs::write(path(list), String::from_iter(lines)).unwrap();
    }
    let released = read(list);
    assert_ne!(released, "");
    let gone = released.lines().filter(|&line| !present.contains(line));
    gone.map(String::from).collect()
}

/// The samples name the topic `orders` and the group `billing`, with the topic's id of that time.
fn localize(sample: &str, topic: &str, topic_id: &str) -> String {
    let id = Regex::new(r#"(topic=|topic_id\\?":\\?"|topic_id", ")[\w-]{22}"#).unwrap();
    let sample = id.replace_all(sample, format!("${{1}}{topic_id}"));
    sample.replace("orders", topic).replace("billing", topic)
}

async fn topic_of(kafka: &Kafka, records: usize) -> (String, String) {
    let topic = unique("topic");
    let topic_id = kafka.create(&topic, 1).await;
    kafka.fill(&topic, [0], records).await;
    (topic, topic_id)
}
