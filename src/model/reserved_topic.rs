//! The names of the topics that an instance makes for a group. They are a stored format: see
//! `docs/retries.md`.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use super::{TopicName, topic::MAX_NAME_BYTES};

pub const PREFIX: &str = "__topicwire.";
const RETRY_PREFIX: &str = "__topicwire.retry.";
const DEAD_LETTER_PREFIX: &str = "__topicwire.dlq.";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-');

pub fn is_reserved(topic: &str) -> bool {
    topic.starts_with(PREFIX)
}

pub fn retry_topic(group: &str) -> TopicName {
    name(RETRY_PREFIX, group)
}

/// For a queue that names none.
pub fn dead_letter_topic(group: &str) -> TopicName {
    name(DEAD_LETTER_PREFIX, group)
}

/// No two groups have the same name, because the right to use the topic follows from the group.
fn name(prefix: &str, group: &str) -> TopicName {
    let escaped = utf8_percent_encode(group, ESCAPED).to_string();
    let mut name = format!("{prefix}{}", escaped.replace('%', "_"));
    if name.len() > MAX_NAME_BYTES {
        // An escape never has two underscores in a row, so this is no shorter group's name.
        let mut hash = [0; 16];
        hash.copy_from_slice(&openssl::sha::sha256(group.as_bytes())[..16]);
        let suffix = format!("__{:032x}", u128::from_be_bytes(hash));
        name.truncate(MAX_NAME_BYTES - suffix.len());
        name += &suffix;
    }
    name.into()
}

/// Unset for any other topic, and for a name that had to be cut short.
pub fn group_of(topic: &str) -> Option<String> {
    let mut prefixes = [RETRY_PREFIX, DEAD_LETTER_PREFIX].into_iter();
    let prefix = prefixes.find(|prefix| topic.starts_with(prefix))?;
    let escaped = topic[prefix.len()..].replace('_', "%");
    let group = percent_decode_str(&escaped).decode_utf8().ok()?;
    (*name(prefix, &group) == *topic).then(|| group.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::topic_name;

    #[test]
    fn a_name_is_legal_and_leads_back_to_its_group() {
        for (group, name) in [
            ("billing-eu.1", "__topicwire.retry.billing-eu.1"),
            ("a_b", "__topicwire.retry.a_5Fb"),
            ("é %", "__topicwire.retry._C3_A9_20_25"),
        ] {
            assert_eq!(&*retry_topic(group), name);
            assert_eq!(group_of(name).as_deref(), Some(group));
        }
        assert_eq!(group_of("__topicwire.retry._61"), None);
        assert_eq!(group_of("billing"), None);
        assert_eq!(&*dead_letter_topic("a_b"), "__topicwire.dlq.a_5Fb");
        assert_eq!(group_of("__topicwire.dlq.a_5Fb").as_deref(), Some("a_b"));
    }

    #[test]
    fn long_groups_get_different_names() {
        let [one, other] = ["a", "b"].map(|end| retry_topic(&("g".repeat(240) + end)));
        assert_ne!(one, other);
        assert!(topic_name("", &one).is_ok() && is_reserved(&one));
        assert_eq!(group_of(&one), None);
    }
}
