//! The text that goes with each of our commits. It is a stored format: see `docs/offsets.md`.

mod map;
mod outside;
mod pauses;
mod range_lists;
#[cfg(test)]
mod released;
mod waiting;

use std::{str::Split, sync::Arc};

use itertools::Itertools;
pub(super) use outside::{rewritten, set_offsets, stored_offset};
pub use waiting::Progress;

use crate::model::{
    DeadLetterCount, FetchPosition, FilterHash, PauseChange, Pauses, ProgressMap, RetryBacklog,
    SessionNotes, StoredOffset, Tenure, TopicId, TopicPartition,
};

const MARK: &str = "topicwire/1";
const BROADCAST: &str = "broadcast";
const MAP: &str = "map=";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommitMetadata {
    /// The topic that the offset was read from. Kafka accepts a late commit onto a recreated
    /// topic, and without this the next reader would skip records.
    pub topic_id: Option<TopicId>,
    /// Records before the offset that did not match this filter were never sent.
    pub filter: Option<FilterHash>,
    /// Counts the commits of a session that has not joined, to show that it is alive.
    pub liveness_sequence: Option<u64>,
    /// When a session that has not joined last showed that it reads the partition, in milliseconds
    /// since 1970. Its final commit has none.
    pub alive_ms: Option<i64>,
    /// The group is a broadcast's, so the sweeper may delete it once `liveness_sequence` does not
    /// change.
    pub broadcast: bool,
    pub notes: SessionNotes,
    pub pauses: Pauses,
    pub reset: Option<ResetMark>,
    /// Set by a session that can be taken over.
    pub tenure: Option<Tenure>,
}

/// What a reset leaves for its undo, since compaction may remove the commit before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ResetMark {
    /// In milliseconds since 1970. It is the same in all the commits of one reset.
    pub at_ms: i64,
    /// How many those are.
    pub count: usize,
    pub old_offset: Option<i64>,
}

impl CommitMetadata {
    pub fn of_topic(topic_id: Option<TopicId>) -> Self {
        Self {
            topic_id,
            ..Self::default()
        }
    }

    pub fn into_stored_offset(self, position: FetchPosition) -> StoredOffset {
        let map = ProgressMap::default();
        self.with_map(position, &map, usize::MAX).0
    }

    /// Leaves out what does not fit in `max_bytes`: first the map's highest offsets, then the
    /// tenure, and at last everything. Also returns the part of the map left out.
    pub fn with_map(
        self,
        position: FetchPosition,
        map: &ProgressMap,
        max_bytes: usize,
    ) -> (StoredOffset, ProgressMap) {
        let backlog = |backlog: RetryBacklog| {
            let parts = [Some(backlog.due), backlog.next_due_ms];
            format!("retry={}", parts.iter().flatten().join(":"))
        };
        let words = [
            Some(MARK.to_owned()),
            self.topic_id.map(|id| format!("topic={id}")),
            self.filter.map(|hash| format!("filter={hash}")),
            self.liveness_sequence.map(|count| format!("beat={count}")),
            self.alive_ms.map(|millis| format!("alive={millis}")),
            self.broadcast.then(|| BROADCAST.to_owned()),
            self.notes.retry_backlog.map(backlog),
            (self.notes.busy_until_ms).map(|millis| format!("busy={millis}")),
            (self.notes.dead_letters)
                .map(|dead| format!("dead={}:{}:{}", dead.count, dead.first_offset, dead.last_ms)),
            (self.notes.circuit_open_ms).map(|millis| format!("circuit={millis}")),
            self.tenure.map(|tenure| format!("tenure={:x}", tenure.0)),
            self.pauses.group.as_deref().map(pauses::word),
            self.pauses.partition.as_deref().map(pauses::word),
            self.reset.map(|reset| {
                format!(
                    "reset={}:{}:{}",
                    reset.at_ms,
                    reset.count,
                    reset.old_offset.iter().join("")
                )
            }),
        ];
        let mut text = words.iter().flatten().join(" ");
        if text.len() > max_bytes && self.tenure.is_some() {
            let tenure = None;
            return Self { tenure, ..self }.with_map(position, map, max_bytes);
        }
        let base = map::Base {
            offset: position.offset,
            topic_id: self.topic_id,
        };
        let room = max_bytes.saturating_sub(text.len() + 1 + MAP.len());
        let (encoded, end) = map::encode(map, base, room);
        if let Some(encoded) = encoded {
            text = format!("{text} {MAP}{encoded}");
        }
        let metadata = Some(text.into_bytes()).filter(|text| text.len() <= max_bytes);
        let metadata = metadata.unwrap_or_default();
        (
            StoredOffset { position, metadata },
            map.within(end..i64::MAX),
        )
    }

    /// Another client's metadata, and fields from a later release, say nothing.
    pub fn read(metadata: &[u8]) -> Self {
        let text = String::from_utf8_lossy(metadata);
        let words = Words::of(&text);
        let backlog = |value: &str| {
            let (due, next) = value.split_once(':').unwrap_or((value, ""));
            Some(RetryBacklog {
                due: due.parse::<u32>().ok()?.into(),
                next_due_ms: next.parse().ok(),
            })
        };
        let dead_letters = |value: &str| {
            let (count, first_offset, last_ms) = value.split(':').collect_tuple()?;
            Some(DeadLetterCount {
                count: count.parse().ok()?,
                first_offset: first_offset.parse().ok()?,
                last_ms: last_ms.parse().ok()?,
            })
        };
        let reset = |value: &str| {
            let (at_ms, count, old_offset) = value.split(':').collect_tuple()?;
            Some(ResetMark {
                at_ms: at_ms.parse().ok()?,
                count: count.parse().ok()?,
                old_offset: old_offset.parse().ok(),
            })
        };
        Self {
            reset: words.value("reset=").and_then(reset),
            tenure: (words.value("tenure="))
                .and_then(|hex| u64::from_str_radix(hex, 16).ok().map(Tenure)),
            pauses: Pauses {
                group: words
                    .value(pauses::GROUP)
                    .and_then(|value| pauses::read(value, true)),
                partition: words
                    .value(pauses::PARTITION)
                    .and_then(|value| pauses::read(value, false)),
            },
            topic_id: words.value("topic=").and_then(|id| id.parse().ok()),
            filter: words.value("filter=").and_then(|hash| hash.parse().ok()),
            liveness_sequence: words.value("beat=").and_then(|count| count.parse().ok()),
            alive_ms: words.value("alive=").and_then(|millis| millis.parse().ok()),
            broadcast: words.0.clone().any(|word| word == BROADCAST),
            notes: SessionNotes {
                retry_backlog: words.value("retry=").and_then(backlog),
                busy_until_ms: words.value("busy=").and_then(|millis| millis.parse().ok()),
                dead_letters: words.value("dead=").and_then(dead_letters),
                circuit_open_ms: words
                    .value("circuit=")
                    .and_then(|millis| millis.parse().ok()),
            },
        }
    }
}

/// The words that follow our mark.
struct Words<'a>(Split<'a, char>);

impl<'a> Words<'a> {
    fn of(text: &'a str) -> Self {
        let mut words = text.trim_end_matches('\0').split(' ');
        Self(match words.next() {
            Some(MARK) => words,
            _ => "".split(' '),
        })
    }

    fn value(&self, prefix: &str) -> Option<&'a str> {
        self.0.clone().find_map(|word| word.strip_prefix(prefix))
    }
}

pub fn is_by_topicwire(stored: &StoredOffset) -> bool {
    stored.metadata.starts_with(MARK.as_bytes())
}

pub fn is_of_retry_topic(stored: &StoredOffset) -> bool {
    (CommitMetadata::read(&stored.metadata).notes.retry_backlog).is_some()
}

/// The partitions, other than a retry topic's, whose owners report an open circuit.
pub fn sources_in_outage(
    commits: impl IntoIterator<Item = (TopicPartition, StoredOffset)>,
) -> Vec<TopicPartition> {
    let marked = commits.into_iter().filter(|(_, stored)| {
        let notes = CommitMetadata::read(&stored.metadata).notes;
        notes.circuit_open_ms.is_some() && notes.retry_backlog.is_none()
    });
    marked.map(|(partition, _)| partition).collect()
}

/// The last command for the whole group. It counts for partitions whose own commits lack it too.
pub fn group_pause<'a>(
    commits: impl IntoIterator<Item = &'a StoredOffset>,
) -> Option<Arc<PauseChange>> {
    let of_commit = |stored: &StoredOffset| CommitMetadata::read(&stored.metadata).pauses.group;
    commits.into_iter().filter_map(of_commit).max()
}

/// `group` is from [`group_pause`].
pub fn pauses_of(commit: Option<&StoredOffset>, group: Option<&Arc<PauseChange>>) -> Pauses {
    let own = commit.map(|stored| CommitMetadata::read(&stored.metadata).pauses);
    own.unwrap_or_default().with(group)
}

/// What a commit says of the records above it, if their topic has `topic_id`.
pub fn progress_map(stored: &StoredOffset, topic_id: Option<TopicId>) -> ProgressMap {
    let text = String::from_utf8_lossy(&stored.metadata);
    let words = Words::of(&text);
    let offset = stored.position.offset;
    let Some(encoded) = words.value(MAP) else {
        let list = |prefix| words.value(prefix).unwrap_or_default();
        return range_lists::read(list("suspect="), list("attempts=")).within(offset..i64::MAX);
    };
    let mut map = map::decode(encoded, map::Base { offset, topic_id }).unwrap_or_default();
    // A recreated topic has the old one's offsets and leader epochs.
    if topic_id.is_none() {
        map.settled.clear();
    }
    map
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Disconnects, RetryState};

    const STORED: &[u8] = b"topicwire/1 topic=AAAAAAAAAAAAAAAAAAAABw beat=12 broadcast";

    fn stored() -> CommitMetadata {
        CommitMetadata {
            topic_id: TopicId::new(7),
            liveness_sequence: Some(12),
            alive_ms: None,
            broadcast: true,
            ..CommitMetadata::default()
        }
    }

    fn at_5(metadata: &[u8]) -> StoredOffset {
        StoredOffset {
            position: FetchPosition::at(5),
            metadata: metadata.into(),
        }
    }

    /// Offset 5 waits after two failures, and 6 to 9 are settled.
    fn example() -> ProgressMap {
        let mut map = ProgressMap::default();
        let state = RetryState {
            attempts: 2,
            due_ms: Some(1_800_000_000_000),
            disconnects: Disconnects::None,
        };
        map.retries.insert(5..6, state);
        map.settle(6..10);
        map.leader_epochs.insert(5..10, 3);
        map
    }

    #[test]
    fn a_map_is_read_as_documented_and_only_for_its_own_commit() {
        let text = b"topicwire/1 topic=AAAAAAAAAAAAAAAAAAAABw map=5:otHCl2NkZGBlZpRjZGBkYmhYsvwWGyMA attempts=5:2";
        assert_eq!(progress_map(&at_5(text), TopicId::new(7)), example());
        assert!(progress_map(&at_5(text), TopicId::new(8)).is_empty());
        let mut translated = at_5(text);
        translated.position.offset = 4;
        assert!(progress_map(&translated, TopicId::new(7)).is_empty());
    }

    #[test]
    fn without_a_topic_id_nothing_is_skipped() {
        let metadata = CommitMetadata::default();
        let (stored, _) = metadata.with_map(FetchPosition::at(5), &example(), 4096);
        let read = progress_map(&stored, None);
        assert_eq!((read.settled_count(), read.retries), (0, example().retries));
    }

    #[test]
    fn it_fits_any_limit_and_returns_what_it_left_out() {
        for max_bytes in 0..150 {
            let (written, rest) = stored().with_map(FetchPosition::at(5), &example(), max_bytes);
            assert!(written.metadata.len() <= max_bytes);
            assert_eq!(
                written.metadata.starts_with(STORED),
                max_bytes >= STORED.len()
            );
            let read = progress_map(&written, TopicId::new(7));
            assert_eq!(read.settled_count() + rest.settled_count(), 4);
            assert!(max_bytes < 120 || read == example());
        }
    }

    #[test]
    fn suspects_and_attempts_are_read_as_documented_and_stored_again_as_a_map() {
        let text = b"topicwire/1 suspect=5-9,12 attempts=5:2,9-10:1";
        let map = progress_map(&at_5(text), None);
        let state = |offset| map.retry_state(offset);
        let suspects = (0..20).filter(|&at| state(at).disconnects == Disconnects::One);
        assert_eq!(Vec::from_iter(suspects), [5, 6, 7, 8, 9, 12]);
        assert_eq!(
            [5, 6, 9, 10, 11].map(|at| state(at).attempts),
            [2, 0, 1, 1, 0]
        );
        let (written, _) = CommitMetadata::default().with_map(FetchPosition::at(5), &map, 4096);
        assert_eq!(progress_map(&written, None), map);
        assert_eq!(written.metadata.split(|&byte| byte == b' ').count(), 2);
        let garbled = b"topicwire/1 suspect=-,x,1-2-3,9-8 attempts=5,:,5:-1";
        assert!(progress_map(&at_5(garbled), None).is_empty());
    }

    #[test]
    fn a_retry_backlog_is_written_and_read_as_documented() {
        for (text, next_due_ms) in [("retry=3", None), ("retry=3:1800", Some(1800))] {
            let text = format!("{MARK} {text}").into_bytes();
            let metadata = CommitMetadata::read(&text);
            assert_eq!(
                metadata.notes.retry_backlog,
                Some(RetryBacklog {
                    due: 3,
                    next_due_ms
                })
            );
            assert_eq!(
                metadata.into_stored_offset(FetchPosition::at(5)),
                at_5(&text)
            );
        }
    }

    #[test]
    fn a_busy_session_and_its_dead_letters_are_written_and_read_as_documented() {
        let text = b"topicwire/1 busy=1900 dead=151:40:1800";
        let metadata = CommitMetadata::read(text);
        let dead_letters = DeadLetterCount {
            count: 151,
            first_offset: 40,
            last_ms: 1800,
        };
        assert_eq!(
            (metadata.notes.busy_until_ms, metadata.notes.dead_letters),
            (Some(1900), Some(dead_letters))
        );
        assert_eq!(
            metadata.into_stored_offset(FetchPosition::at(5)),
            at_5(text)
        );
    }

    #[test]
    fn an_open_circuit_is_written_and_read_as_documented() {
        let text = b"topicwire/1 circuit=1800";
        let metadata = CommitMetadata::read(text);
        assert_eq!(metadata.notes.circuit_open_ms, Some(1800));
        assert_eq!(
            metadata.into_stored_offset(FetchPosition::at(5)),
            at_5(text)
        );
    }

    #[test]
    fn a_tenure_gives_way_to_the_words_that_keep_records_from_being_skipped() {
        let metadata = CommitMetadata {
            tenure: Some(Tenure(u64::MAX)),
            ..CommitMetadata::of_topic(TopicId::new(7))
        };
        let (stored, _) = metadata.with_map(FetchPosition::at(1), &ProgressMap::default(), 50);
        assert_eq!(stored.metadata, b"topicwire/1 topic=AAAAAAAAAAAAAAAAAAAABw");
    }

    #[test]
    fn a_tenure_is_written_and_read_as_documented() {
        let text = b"topicwire/1 tenure=1f";
        let metadata = CommitMetadata::read(text);
        assert_eq!(metadata.tenure, Some(Tenure(31)));
        assert_eq!(
            metadata.into_stored_offset(FetchPosition::at(5)),
            at_5(text)
        );
    }

    #[test]
    fn pauses_and_a_reset_are_written_and_read_as_documented() {
        let text =
            b"topicwire/1 pause=1800:1900:dG9rZW46b3Bz:YSBi partition_pause=1700 reset=1600:3:41";
        let metadata = CommitMetadata::read(text);
        let pause = metadata
            .pauses
            .in_force(1899)
            .unwrap()
            .pause
            .clone()
            .unwrap();
        assert_eq!((&*pause.caller, &*pause.reason), ("token:ops", "a b"));
        assert_eq!(metadata.pauses.in_force(1900), None);
        assert_eq!(
            metadata.reset,
            Some(ResetMark {
                at_ms: 1600,
                count: 3,
                old_offset: Some(41)
            })
        );
        assert_eq!(
            metadata.into_stored_offset(FetchPosition::at(5)),
            at_5(text)
        );
    }

    #[test]
    fn version_1_is_written_and_read_as_documented() {
        assert_eq!(
            stored().into_stored_offset(FetchPosition::at(0)).metadata,
            STORED
        );
        assert_eq!(CommitMetadata::read(STORED), stored());
    }

    #[test]
    fn the_time_of_a_live_session_is_written_and_read_as_documented() {
        let text = b"topicwire/1 beat=3 alive=1800000000000";
        let metadata = CommitMetadata::read(text);
        assert_eq!(metadata.alive_ms, Some(1_800_000_000_000));
        assert_eq!(
            metadata.into_stored_offset(FetchPosition::at(0)).metadata,
            text
        );
    }

    #[test]
    fn later_fields_and_a_trailing_nul_are_passed_over() {
        for tail in [&b" more=1"[..], b"\0"] {
            assert_eq!(CommitMetadata::read(&[STORED, tail].concat()), stored());
        }
    }

    #[test]
    fn other_clients_metadata_says_nothing() {
        for foreign in [
            &b""[..],
            b"\xff\0",
            b"topic=AAAAAAAAAAAAAAAAAAAABw",
            b"broadcast",
        ] {
            assert_eq!(CommitMetadata::read(foreign), CommitMetadata::default());
        }
    }
}
