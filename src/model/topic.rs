//! Topics and their partitions.

use std::{fmt, str::FromStr, sync::Arc};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};

use super::{Problem, Reason};

pub type TopicName = Arc<str>;

pub(super) const MAX_NAME_BYTES: usize = 249;

/// Checks a name against Kafka's rules for topics.
pub fn topic_name(field: &str, name: &str) -> Result<TopicName, Problem> {
    let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    let fault = if name.is_empty() {
        "a topic name is required".to_owned()
    } else if name.len() > MAX_NAME_BYTES {
        format!("a topic name has at most {MAX_NAME_BYTES} characters")
    } else if name == "." || name == ".." {
        format!("{name:?} cannot be a topic name")
    } else if !name.chars().all(legal) {
        format!("{name:?} is not a topic name, which has only letters, digits, '.', '_' and '-'")
    } else {
        return Ok(name.into());
    };
    Err(Problem::invalid(field, fault))
}

/// Kafka's id of a topic. One that is recreated under the same name gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicId(u128);

impl TopicId {
    /// A broker without topic ids reports zero.
    pub fn new(bits: u128) -> Option<Self> {
        (bits != 0).then_some(Self(bits))
    }

    pub fn bits(self) -> u128 {
        self.0
    }

    /// Whether two ids prove that a name was reused. An unknown id proves nothing.
    pub fn differ(one: Option<Self>, other: Option<Self>) -> bool {
        one.zip(other).is_some_and(|(one, other)| one != other)
    }
}

impl fmt::Display for TopicId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&URL_SAFE_NO_PAD.encode(self.0.to_be_bytes()))
    }
}

impl FromStr for TopicId {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let bytes = URL_SAFE_NO_PAD.decode(text).map_err(drop)?;
        Self::new(u128::from_be_bytes(bytes.try_into().map_err(drop)?)).ok_or(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    pub name: TopicName,
    pub id: Option<TopicId>,
    pub partition_count: i32,
    pub replication_factor: i32,
}

impl Topic {
    pub fn partitions(&self) -> impl Iterator<Item = TopicPartition> + '_ {
        (0..self.partition_count).map(|index| TopicPartition::new(self.name.clone(), index))
    }

    /// The answer to a caller who names a partition that this topic does not have.
    pub fn lacks(&self, index: i32) -> Problem {
        let name = &self.name;
        let last = self.partition_count - 1;
        Reason::PartitionNotFound.because(format!(
            "topic {name} has no partition {index}; it has 0 to {last}"
        ))
    }

    pub fn is_internal(&self) -> bool {
        self.name.starts_with("__")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    pub topic: TopicName,
    pub index: i32,
}

impl TopicPartition {
    pub fn new(topic: impl Into<TopicName>, index: i32) -> Self {
        Self {
            topic: topic.into(),
            index,
        }
    }

    pub fn with_id(&self, topic_id: Option<TopicId>) -> TopicIdPartition {
        TopicIdPartition {
            name: self.clone(),
            topic_id,
        }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.topic, self.index)
    }
}

/// A partition as a coordinator names it in an assignment: its topic's id, and its index.
pub type PartitionId = (TopicId, i32);

/// A partition of one topic, and not of an earlier or later topic with the same name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicIdPartition {
    pub name: TopicPartition,
    /// Unset if the broker has no topic ids.
    pub topic_id: Option<TopicId>,
}

impl TopicIdPartition {
    /// Unset if the broker has no topic ids.
    pub fn id(&self) -> Option<PartitionId> {
        Some((self.topic_id?, self.name.index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_use_the_url_safe_alphabet_and_read_back() {
        let id = TopicId::new(0xfbff_0000_0000_0000_0000_0000_0000_0001).unwrap();
        assert_eq!(id.to_string(), "-_8AAAAAAAAAAAAAAAAAAQ");
        assert_eq!(id.to_string().parse(), Ok(id));
        assert_eq!("short".parse::<TopicId>(), Err(()));
    }

    #[test]
    fn names_follow_kafkas_rules() {
        assert!(topic_name("f", &"a".repeat(249)).is_ok());
        for name in ["", ".", "..", "a b", "^a", "a\0", "é", &"a".repeat(250)] {
            assert!(topic_name("f", name).is_err(), "{name:?}");
        }
    }
}
