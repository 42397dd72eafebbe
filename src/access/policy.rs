//! The policy file. It is a stored format: see `docs/access.md`.

use std::{path::Path, sync::Arc};

use super::{
    ANONYMOUS, Identity,
    rights::{Action, Grant, Kind, Rights},
};
use crate::{
    files::{
        ConfigErrors, Files,
        table::{self, Table},
    },
    model::Names,
};

const PRINCIPAL_KINDS: [&str; 4] = ["cert:", "jwt:", "role:", "token:"];

pub struct Policy(Vec<CallerGrant>);

struct CallerGrant {
    line: usize,
    callers: Names,
    grant: Arc<Grant>,
    max_sessions: Option<usize>,
}

impl Policy {
    pub fn load(files: &mut Files, path: &Path) -> Result<Self, ConfigErrors> {
        table::read(files, path, "grant", entry).map(Self)
    }

    /// Its rights, and the highest cap on sessions that its grants state.
    pub(super) fn rights_of(&self, identity: &Identity) -> (Rights, Option<usize>) {
        let entries = Vec::from_iter(self.entries_of(identity));
        (
            Rights::Granted(entries.iter().map(|entry| entry.grant.clone()).collect()),
            entries.iter().filter_map(|entry| entry.max_sessions).max(),
        )
    }

    pub(super) fn grants_of(&self, identity: &Identity) -> Vec<(usize, Arc<Grant>)> {
        self.entries_of(identity)
            .map(|entry| (entry.line, entry.grant.clone()))
            .collect()
    }

    fn entries_of(&self, identity: &Identity) -> impl Iterator<Item = &CallerGrant> {
        self.0.iter().filter(|entry| {
            (identity.principals.iter())
                .any(|principal| entry.callers.has(principal, principal != ANONYMOUS))
        })
    }

    /// The callers that it lists by name, each with the line of its grant.
    pub fn callers(&self) -> impl Iterator<Item = (usize, &String)> {
        (self.0.iter()).flat_map(|entry| entry.callers.listed.iter().map(|name| (entry.line, name)))
    }

    pub fn has_grant_for(&self, principal: &str) -> bool {
        self.0
            .iter()
            .any(|entry| entry.callers.has(principal, true))
    }

    /// The topics or groups that it lists by name.
    pub fn listed(&self, kind: Kind) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(move |entry| match kind {
            Kind::Topic => &entry.grant.topics.listed,
            Kind::Group => &entry.grant.groups.listed,
        })
    }
}

fn entry(table: &mut Table) -> CallerGrant {
    let callers = table.names("callers", "caller_pattern");
    let words = table.texts("allow");
    let actions: Vec<Action> = words.iter().filter_map(|word| word.parse().ok()).collect();
    let topics = table.topics("topics", "topic_pattern");
    let groups = table.names("groups", "group_pattern");
    if words.is_empty() || actions.len() < words.len() {
        table.refuse(
            "allow",
            "expected some of consume, produce, describe, administer and create",
        );
    }
    if !table.has("callers") && !table.has("caller_pattern") {
        table.refuse("callers", "a grant needs `callers` or `caller_pattern`");
    }
    if !["topics", "topic_pattern", "groups", "group_pattern"]
        .iter()
        .any(|key| table.has(key))
    {
        table.refuse(
            "topics",
            "a grant needs topics or groups, by name or by pattern",
        );
    }
    let is_known = |caller: &&String| {
        *caller == ANONYMOUS || PRINCIPAL_KINDS.iter().any(|kind| caller.starts_with(kind))
    };
    for caller in callers.listed.iter().filter(|caller| !is_known(caller)) {
        let kinds = PRINCIPAL_KINDS.join(" ");
        table.refuse(
            "callers",
            format!("{caller:?} must be {ANONYMOUS}, or begin with one of {kinds}"),
        );
    }
    CallerGrant {
        line: table.line(),
        callers,
        max_sessions: table.count("max_sessions"),
        grant: Arc::new(Grant {
            actions,
            topics,
            groups,
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use Action::*;
    use Kind::*;

    /// Format version 1, which every later release must read alike.
    const VERSION_1: &str = r#"version = 1

[[grant]]
callers = ["token:orders", "role:shop"]
allow = ["consume"]
topic_pattern = '.*'
groups = ["orders", "cache"]
max_sessions = 5

[[grant]]
caller_pattern = '.*'
allow = "produce"
topics = ["audit", "__log"]
"#;

    fn load(bytes: impl AsRef<[u8]>) -> Result<Policy, ConfigErrors> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Policy::load(&mut Files::default(), file.path())
    }

    fn rights_of(policy: &Policy, principals: &[&str]) -> (Rights, Option<usize>) {
        let principals = principals.iter().map(ToString::to_string).collect();
        policy.rights_of(&Identity {
            principals,
            expires: None,
        })
    }

    #[test]
    fn version_1_grants_what_it_says_and_nothing_else() {
        let policy = load(VERSION_1).unwrap();
        let (rights, most) = rights_of(&policy, &["jwt:x", "role:shop"]);
        assert_eq!(most, Some(5));
        for (action, kind, name, is_allowed) in [
            (Consume, Topic, "any", true),
            (Describe, Topic, "any", true),
            (Produce, Topic, "any", false),
            (Produce, Topic, "__log", true),
            (Consume, Topic, "__consumer_offsets", false),
            (Create, Topic, "any", false),
            (Describe, Topic, "__topicwire.retry.orders", true),
            (Describe, Topic, "__topicwire.retry.orders2", false),
            (Administer, Topic, "__topicwire.retry.orders", false),
            (Consume, Topic, "__topicwire.retry.orders", false),
            (Consume, Group, "orders", true),
            (Consume, Group, "orders2", false),
            (Administer, Group, "orders", false),
            (Describe, Group, &broadcast_of("cache"), true),
            (Describe, Group, &broadcast_of("cache-x"), false),
        ] {
            assert_eq!(
                rights.allow(action, kind, name),
                is_allowed,
                "{action} {name}"
            );
        }
        assert!(
            !rights_of(&policy, &["token:other"])
                .0
                .allow_some(Consume, Topic)
        );
        assert!(
            !rights_of(&policy, &[ANONYMOUS])
                .0
                .allow_some(Describe, Topic)
        );
    }

    fn broadcast_of(prefix: &str) -> String {
        crate::groups::broadcast::new_id(prefix)
    }

    #[test]
    fn a_file_from_windows_means_the_same() {
        let windows = format!("\u{feff}{}", VERSION_1.replace('\n', "\r\n"));
        let utf16 = Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes));
        let [clean, rest @ ..] = [VERSION_1.as_bytes(), windows.as_bytes(), &utf16]
            .map(|bytes| rights_of(&load(bytes).unwrap(), &["token:orders"]));
        assert_eq!(rest, [clean.clone(), clean]);
    }

    #[test]
    fn every_mistake_is_named_with_its_line_and_key() {
        let file = "[[grant]]\ncallers = ['orders']\nallow = ['read']\ntopics = ['a*', 'b c']\n\
                    group_pattern = 'orders-*'\nmax_sessions = '5'\ntopic = 'x'\n[[grant]]\nallow = 'produce'\n";
        let errors = load(file).err().unwrap();
        let jwt_config = [
            ":1: version",
            ":2: callers",
            ":3: allow",
            ":4: topics: the star",
            ":4: topics: \"b c",
            "`orders-.*`",
            ":6: max_sessions",
            ":7: topic: unknown key",
            ":8: callers",
            ":8: topics",
        ];
        for words in jwt_config {
            assert!(
                errors.iter().any(|error| error.contains(words)),
                "{words}: {errors:#?}"
            );
        }
        assert_eq!(errors.len(), jwt_config.len(), "{errors:#?}");
        assert!(load("").is_err() && load("version = 2").is_err());
    }
}
