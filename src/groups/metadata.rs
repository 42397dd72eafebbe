//! The text that goes with each of our commits. It is a stored format: see `docs/offsets.md`.

use crate::model::{Cursor, StoredOffset, TopicId};

const MARK: &str = "topicwire/1";
const BROADCAST: &str = "broadcast";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CommitMetadata {
    /// The topic that the offset was read from. Kafka accepts a late commit onto a re-created
    /// topic, and without this the next reader would skip records.
    pub topic_id: Option<TopicId>,
    /// Counts the commits of a session that has not joined, to show that it is alive.
    pub beat: Option<u64>,
    /// The group is a broadcast's, so the sweeper may delete it once `beat` stands still.
    pub broadcast: bool,
}

impl CommitMetadata {
    pub fn stamp(self, cursor: Cursor) -> StoredOffset {
        let topic = self.topic_id.map(|id| format!(" topic={id}"));
        let beat = self.beat.map(|beat| format!(" beat={beat}"));
        let broadcast = self.broadcast.then(|| format!(" {BROADCAST}"));
        let fields = [MARK.to_owned()]
            .into_iter()
            .chain(topic)
            .chain(beat)
            .chain(broadcast);
        StoredOffset {
            cursor,
            metadata: fields.collect::<String>().into_bytes(),
        }
    }

    /// Another client's metadata, and fields from a later release, say nothing.
    pub fn read(metadata: &[u8]) -> Self {
        let text = String::from_utf8_lossy(metadata);
        let mut words = text.trim_end_matches('\0').split(' ');
        if words.next() != Some(MARK) {
            return Self::default();
        }
        let field = |name| words.clone().find_map(|word| word.strip_prefix(name));
        Self {
            topic_id: field("topic=").and_then(|id| id.parse().ok()),
            beat: field("beat=").and_then(|beat| beat.parse().ok()),
            broadcast: words.any(|word| word == BROADCAST),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &[u8] = b"topicwire/1 topic=AAAAAAAAAAAAAAAAAAAABw beat=12 broadcast";

    fn stored() -> CommitMetadata {
        CommitMetadata {
            topic_id: TopicId::new(7),
            beat: Some(12),
            broadcast: true,
        }
    }

    #[test]
    fn version_1_is_written_and_read_as_documented() {
        assert_eq!(stored().stamp(Cursor::at(0)).metadata, STORED);
        assert_eq!(CommitMetadata::read(STORED), stored());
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
