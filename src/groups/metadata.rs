//! The text that goes with each of our commits. It is a stored format: see `docs/offsets.md`.

use itertools::Itertools;

use crate::{
    model::{FetchPosition, OffsetRange, RetryState, StoredOffset, TopicId, TopicPartition},
    topics::Catalog,
};

const MARK: &str = "topicwire/1";
const BROADCAST: &str = "broadcast";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CommitMetadata {
    /// The topic that the offset was read from. Kafka accepts a late commit onto a recreated
    /// topic, and without this the next reader would skip records.
    pub topic_id: Option<TopicId>,
    /// Counts the commits of a session that has not joined, to show that it is alive.
    pub liveness_sequence: Option<u64>,
    /// When a session that has not joined last showed that it reads the partition, in milliseconds
    /// since 1970. Its final commit has none.
    pub alive_ms: Option<i64>,
    /// The group is a broadcast's, so the sweeper may delete it once `liveness_sequence` does not
    /// change.
    pub broadcast: bool,
    pub retry_state: RetryState,
}

impl CommitMetadata {
    pub fn of_topic(topic_id: Option<TopicId>) -> Self {
        Self {
            topic_id,
            ..Self::default()
        }
    }

    pub fn into_stored_offset(self, position: FetchPosition) -> StoredOffset {
        let RetryState {
            in_flight_at_disconnect,
            attempts,
        } = &self.retry_state;
        let counted = |(range, count): &(_, u32)| format!("{}:{count}", format_range(range));
        let words = [
            Some(MARK.to_owned()),
            self.topic_id.map(|id| format!("topic={id}")),
            self.liveness_sequence.map(|count| format!("beat={count}")),
            self.alive_ms.map(|millis| format!("alive={millis}")),
            self.broadcast.then(|| BROADCAST.to_owned()),
            list("suspect", in_flight_at_disconnect.iter().map(format_range)),
            list("attempts", attempts.iter().map(counted)),
        ];
        let metadata = words.iter().flatten().join(" ").into_bytes();
        StoredOffset { position, metadata }
    }

    /// Another client's metadata, and fields from a later release, say nothing.
    pub fn read(metadata: &[u8]) -> Self {
        let text = String::from_utf8_lossy(metadata);
        let mut words = text.trim_end_matches('\0').split(' ');
        if words.next() != Some(MARK) {
            return Self::default();
        }
        let field = |name| words.clone().find_map(|word| word.strip_prefix(name));
        let items = |name| {
            field(name)
                .into_iter()
                .flat_map(|list: &str| list.split(','))
        };
        let counted = |item: &str| {
            let (range, count) = item.split_once(':')?;
            Some((parse_range(range)?, count.parse().ok()?))
        };
        Self {
            retry_state: RetryState {
                in_flight_at_disconnect: items("suspect=").filter_map(parse_range).collect(),
                attempts: items("attempts=").filter_map(counted).collect(),
            },
            topic_id: field("topic=").and_then(|id| id.parse().ok()),
            liveness_sequence: field("beat=").and_then(|count| count.parse().ok()),
            alive_ms: field("alive=").and_then(|millis| millis.parse().ok()),
            broadcast: words.any(|word| word == BROADCAST),
        }
    }
}

/// For an offset that is set from outside a session.
pub fn stored_offset(
    catalog: &Catalog,
    partition: TopicPartition,
    position: FetchPosition,
) -> (TopicPartition, StoredOffset) {
    let topic_id = catalog.get(&partition.topic).and_then(|topic| topic.id);
    (
        partition,
        CommitMetadata::of_topic(topic_id).into_stored_offset(position),
    )
}

fn list(name: &str, mut items: impl ExactSizeIterator<Item = String>) -> Option<String> {
    (items.len() > 0).then(|| format!("{name}={}", items.join(",")))
}

fn format_range(range: &OffsetRange) -> String {
    [range.start(), range.end()].iter().dedup().join("-")
}

fn parse_range(text: &str) -> Option<OffsetRange> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    Some(first.parse().ok()?..=last.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = b"topicwire/1 topic=AAAAAAAAAAAAAAAAAAAABw beat=12 broadcast";

    fn stored() -> CommitMetadata {
        CommitMetadata {
            topic_id: TopicId::new(7),
            liveness_sequence: Some(12),
            alive_ms: None,
            broadcast: true,
            retry_state: RetryState::default(),
        }
    }

    #[test]
    fn suspects_and_attempts_are_written_and_read_as_documented() {
        let text = b"topicwire/1 suspect=5-9,12 attempts=5:2,7-8:1";
        let retry_state = RetryState {
            in_flight_at_disconnect: vec![5..=9, 12..=12],
            attempts: vec![(5..=5, 2), (7..=8, 1)],
        };
        let metadata = CommitMetadata {
            retry_state,
            ..CommitMetadata::default()
        };
        assert_eq!(CommitMetadata::read(text), metadata);
        assert_eq!(
            metadata.into_stored_offset(FetchPosition::at(5)).metadata,
            text
        );
        let garbled = b"topicwire/1 suspect=-,x,1-2-3 attempts=5,:,5:-1";
        assert!(CommitMetadata::read(garbled).retry_state.is_empty());
    }

    #[test]
    fn the_longest_metadata_fits_a_brokers_default_limit() {
        let spans = || {
            (0..1000)
                .map(|index| i64::MAX - 9000 + index * 9)
                .map(|start| start..=start + 1)
        };
        let retry_state = RetryState {
            in_flight_at_disconnect: spans().collect(),
            attempts: spans().map(|span| (span, u32::MAX)).collect(),
        };
        let metadata = CommitMetadata {
            retry_state: retry_state.bounded(),
            alive_ms: Some(i64::MAX),
            ..stored()
        };
        assert!(
            metadata
                .into_stored_offset(FetchPosition::at(0))
                .metadata
                .len()
                < 4096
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
