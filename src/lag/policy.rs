//! The lag policy file. It is a stored format: see `docs/lag.md`.

use std::{
    collections::BTreeSet,
    path::Path,
    sync::{Arc, LazyLock},
    time::Duration,
};

use jiff::Timestamp;

use crate::{
    files::{
        ConfigErrors, Files,
        table::{self, Table},
    },
    model::{Names, TopicName},
};

/// Each group is matched against the rules at every sample.
const MAX_RULES: usize = 5000;
const MAX_TEXT_BYTES: usize = 1024;

/// From the least to the most urgent. The names are metric labels.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
pub enum Severity {
    Info = 1,
    Warning,
    #[default]
    Critical,
}

/// The default is for a group that no rule matches.
#[derive(Debug, Default)]
pub struct Rule {
    /// Its `name`, or else its line. Empty for the default.
    pub name: String,
    groups: Names,
    pub owner: String,
    pub runbook: String,
    /// Of an outage, and the most that lesser trouble has.
    pub severity: Severity,
    pub time_tolerance: Option<Duration>,
    pub record_tolerance: Option<i64>,
    pub max_gap: Option<Duration>,
    pub required_topics: BTreeSet<TopicName>,
    pub ignored_topics: Names,
    pub mute_until: Option<Timestamp>,
}

impl Rule {
    pub fn is_muted(&self, now_ms: i64) -> bool {
        (self.mute_until).is_some_and(|until| now_ms < until.as_millisecond())
    }
}

#[derive(Debug, Default)]
pub struct Policy(Vec<Arc<Rule>>);

impl Policy {
    pub fn load(files: &mut Files, path: &Path) -> Result<Self, ConfigErrors> {
        let mut count = 0;
        let read = |table: &mut Table| {
            count += 1;
            if count == MAX_RULES + 1 {
                table.refuse("rule", format!("a policy has at most {MAX_RULES} rules"));
            }
            Arc::new(rule(table))
        };
        table::read(files, path, "rule", read).map(Self)
    }

    /// The first that matches.
    pub fn rule_for(&self, group: &str) -> Arc<Rule> {
        static DEFAULT: LazyLock<Arc<Rule>> = LazyLock::new(Arc::default);
        let mut rules = self.0.iter();
        (rules.find(|rule| rule.groups.has(group, true)))
            .unwrap_or(&DEFAULT)
            .clone()
    }

    /// The names of the rules that are not among `applied`.
    pub fn unused<'a>(&self, applied: impl Iterator<Item = &'a Arc<Rule>>) -> Vec<String> {
        let applied = BTreeSet::from_iter(applied.map(Arc::as_ptr));
        let unused = self
            .0
            .iter()
            .filter(|rule| !applied.contains(&Arc::as_ptr(rule)));
        unused.map(|rule| rule.name.clone()).collect()
    }
}

fn rule(table: &mut Table) -> Rule {
    let name = Some(text(table, "name")).filter(|name| !name.is_empty());
    let groups = table.names("groups", "group_pattern");
    if groups.is_empty() && !table.has_errors() {
        table.refuse("groups", "a rule needs `groups` or `group_pattern`");
    }
    let severity = table
        .text("severity")
        .map_or(Ok(Severity::default()), |word| word.trim().parse());
    let severity =
        severity.map_err(|_| table.refuse("severity", "expected critical, warning or info"));
    let required = table.texts("require_topics");
    table.check_topics("require_topics", required.iter().copied());
    let ignored_topics = table.topics("ignore_topics", "ignore_topic_pattern");
    for topic in required
        .iter()
        .filter(|topic| ignored_topics.has(topic, true))
    {
        table.refuse("require_topics", format!("{topic:?} is also ignored"));
    }
    Rule {
        name: name.unwrap_or_else(|| format!("line {}", table.line())),
        groups,
        owner: text(table, "owner"),
        runbook: text(table, "runbook"),
        severity: severity.unwrap_or_default(),
        time_tolerance: table.duration("time_tolerance"),
        record_tolerance: (table.count("record_tolerance"))
            .map(|count| count.try_into().unwrap_or(i64::MAX)),
        max_gap: table.duration("max_gap"),
        required_topics: required.into_iter().map(Into::into).collect(),
        ignored_topics,
        mute_until: table.time("mute_until"),
    }
}

fn text(table: &mut Table, key: &'static str) -> String {
    let text = table.text(key).unwrap_or_default().trim();
    if text.len() > MAX_TEXT_BYTES {
        table.refuse(key, format!("it is longer than {MAX_TEXT_BYTES} bytes"));
    }
    text.to_owned()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub fn load(rules: &str) -> Result<Policy, ConfigErrors> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("version = 1\n{rules}")).unwrap();
        let errors = |errors: ConfigErrors| {
            let after_path = |error: String| error.split_once(':').unwrap().1.to_owned();
            errors.into_iter().map(after_path).collect()
        };
        Policy::load(&mut Files::default(), file.path()).map_err(errors)
    }

    #[test]
    fn the_first_rule_that_matches_applies_and_the_others_are_unused() {
        let rules = "[[rule]]\ngroup_pattern = 'pay-.*'\nowner = 'payments'\nmute_until = 2027-01-31T08:00:00+01:00\n\
            [[rule]]\nname = 'hidden'\ngroups = ['pay-ledger']\nmute_until = '2027-01-31 07:00Z'";
        let policy = load(rules).unwrap();
        let rule = policy.rule_for("pay-ledger");
        assert_eq!((&*rule.name, &*rule.owner), ("line 2", "payments"));
        assert_eq!(rule.mute_until, policy.0[1].mute_until);
        assert_eq!(policy.rule_for("repay-x").name, "");
        assert_eq!(policy.unused([&rule].into_iter()), ["hidden"]);
    }

    #[test]
    fn each_mistake_is_reported_with_its_line() {
        for (line, expected) in [
            ("severity = 'page'", "4: severity: expected critical"),
            ("max_gap = 26", "4: max_gap: expected a duration in quotes"),
            ("time_tolerance = '10'", "4: time_tolerance: "),
            (
                "record_tolerance = -1",
                "4: record_tolerance: expected a whole number",
            ),
            (
                "mute_until = 2027-01-31",
                "4: mute_until: expected a date, a time and its zone",
            ),
            ("mute_until = true", "4: mute_until: "),
            ("ignore_topics = ['audit-*']", "4: ignore_topics: the star"),
            ("require_topics = ['a b']", "4: require_topics: "),
            (
                "require_topics = 'a'\nignore_topic_pattern = 'a|b'",
                "4: require_topics: \"a\" is also ignored",
            ),
            ("onwer = 'x'", "4: onwer: unknown key"),
            ("[[rule]]\ngroups = []", "5: groups: a rule needs"),
            (
                "[[rule]]\ngroup_pattern = 'pay-*'",
                "5: group_pattern: it is a regular expression",
            ),
            ("[[rule]]\ngroup_pattern = '('", "5: group_pattern: "),
        ] {
            let errors = load(&format!("[[rule]]\ngroups = 'a'\n{line}")).unwrap_err();
            assert!(
                matches!(&errors[..], [only] if only.starts_with(expected)),
                "{line}: {errors:?}"
            );
        }
    }
}
