//! Every word of the commits that the release wrote is read.

use super::*;
use crate::model::{Disconnects, RetryState};

const SAMPLES: &str = include_str!("../../../tests/released/stored/b7a6468/commits.txt");

/// Each with its name.
fn samples() -> impl Iterator<Item = (&'static str, StoredOffset)> {
    SAMPLES.lines().map(|line| {
        let (name, offset, metadata) = line.splitn(3, ' ').collect_tuple().unwrap();
        let position = FetchPosition::at(offset.parse().unwrap());
        let metadata = metadata.into();
        (name, StoredOffset { position, metadata })
    })
}

fn open(name: &str) -> (CommitMetadata, ProgressMap) {
    let (_, stored) = samples().find(|sample| sample.0 == name).unwrap();
    let metadata = CommitMetadata::read(&stored.metadata);
    let map = progress_map(&stored, metadata.topic_id);
    (metadata, map)
}

#[test]
fn each_word_before_the_map_is_written_again_as_it_was_read() {
    for (name, stored) in samples() {
        let text = String::from_utf8(stored.metadata).unwrap();
        let words = text.split(" map=").next().unwrap();
        let again = open(name).0.into_stored_offset(stored.position);
        assert_eq!(String::from_utf8(again.metadata).unwrap(), words);
    }
}

#[test]
fn a_map_has_its_settled_offsets_epochs_attempts_breaks_and_due_times() {
    let state = |attempts, disconnects| RetryState {
        attempts,
        due_ms: None,
        disconnects,
    };
    for (name, breaks) in [
        ("ranges", Disconnects::One),
        ("isolated", Disconnects::Several(1)),
    ] {
        let (_, map) = open(name);
        assert_eq!(Vec::from_iter(map.settled.clone()), [4..6, 7..300]);
        assert_eq!(Vec::from_iter(map.leader_epochs.clone()), [(2..300, 0)]);
        assert_eq!(
            [2, 3, 6].map(|offset| map.retry_state(offset)),
            [state(2, breaks), state(0, breaks), state(0, breaks)]
        );
    }
    let (metadata, map) = open("waiting");
    let waiting = map.retry_state(0);
    assert_eq!(
        (waiting.attempts, waiting.due_ms),
        (1, Some(1_798_894_925_000))
    );
    assert_eq!(metadata.notes.busy_until_ms, waiting.due_ms);
}

#[test]
fn a_pause_with_an_end_holds_until_then() {
    let pauses = open("timed-pause").0.pauses;
    assert!(
        pauses
            .in_force(1_798_894_926_848)
            .is_some_and(|pause| !pause.is_for_group)
    );
    assert_eq!(pauses.in_force(1_798_894_926_849), None);
}
