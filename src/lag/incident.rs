//! Turns a group's trouble into one incident, which lasts until the group has been well for a
//! while. No I/O.

use std::sync::Arc;

use super::{
    Totals,
    evidence::SampleContext,
    policy::Severity,
    report::{GroupLag, Incident},
    status::{Cause, Level, Status},
};
use crate::model::{TopicPartition, text::shell_word};

/// An incident ends after this many samples without its trouble. A new instance can tell that no
/// sooner.
pub const RECOVERY_SAMPLES: u32 = 12;

impl Incident {
    /// What is wrong with these partitions now, whether or not it is muted.
    pub fn of(id: &str, totals: &Totals, most: Severity) -> Option<Self> {
        let (row, diagnosis) = totals.worst()?;
        let severity = match diagnosis.level {
            Level::Expected => return None,
            Level::Trouble => most.min(Severity::Warning),
            Level::Outage => most,
        };
        let kind = match (diagnosis.cause, row.last_known.status) {
            (Cause::TooSlow, _) => "falling_behind",
            (Cause::Rewind, _) => "rewound",
            (Cause::DeadLetters, _) => Cause::DeadLetters.into(),
            (_, Some(status @ (Status::Stalled | Status::Stopped | Status::DataLost))) => {
                status.into()
            }
            (cause, _) => cause.into(),
        };
        let partition = row.reading.partition.clone();
        Some(Self {
            kind,
            severity,
            cause: diagnosis.cause,
            command: next_command(id, diagnosis.cause, diagnosis.level, &partition),
            transaction: row.transaction.clone(),
            partition,
        })
    }
}

/// None of them changes anything.
fn next_command(id: &str, cause: Cause, level: Level, partition: &TopicPartition) -> String {
    let group = shell_word(id);
    let TopicPartition { topic, index } = partition;
    match (cause, group) {
        (Cause::HangingTransaction, _) => format!(
            "kafka-transactions.sh --bootstrap-server BROKER describe-producers --topic={topic} --partition={index}"
        ),
        (_, None) => "topicwire lag".into(),
        (Cause::UnreadTopic, Some(group)) if level == Level::Trouble => {
            format!("topicwire groups delete-offsets --topic={topic} -- {group}")
        }
        (Cause::RebalanceLoop | Cause::Rewind, Some(group)) => {
            format!("topicwire groups log -- {group}")
        }
        (Cause::DeadLetters, Some(group)) => format!("topicwire dead-letters list -- {group}"),
        (_, Some(group)) => format!("topicwire lag --explain -- {group}"),
    }
}

#[derive(Clone, Default)]
pub struct Incidents {
    open: Option<Arc<Incident>>,
    /// Samples since there was trouble of its severity.
    better: u32,
    /// For how many samples it has had that trouble.
    samples: u32,
}

impl Incidents {
    pub fn advance(
        &mut self,
        sample: &SampleContext,
        id: &str,
        group: Option<&GroupLag>,
    ) -> Option<Arc<Incident>> {
        let totals = group.map(|group| Totals::of(group, None));
        let now =
            (totals.as_ref()).and_then(|totals| Incident::of(id, totals, sample.rule.severity));
        let is_judged = totals.is_some_and(|totals| totals.is_judged());
        let severity = |incident: Option<&Incident>| incident.map(|incident| incident.severity);
        self.better += u32::from(is_judged || now.is_some());
        // These alerts wait for their trouble to last, so a moment of it is not drawn out.
        let is_brief = self.samples < RECOVERY_SAMPLES
            && (self.open.as_ref())
                .is_some_and(|open| matches!(open.cause, Cause::TooSlow | Cause::TimeLag));
        if severity(now.as_ref()) >= severity(self.open.as_deref())
            || self.better >= RECOVERY_SAMPLES
            || is_brief
        {
            self.samples = now.as_ref().map_or(0, |_| self.samples.saturating_add(1));
            self.open = now.map(Arc::new);
            self.better = 0;
        }
        self.open.take_if(|_| sample.rule.is_muted(sample.wall_ms));
        self.open.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_groups_id_is_one_word_of_its_command() {
        let command = |id| {
            next_command(
                id,
                Cause::NotMoving,
                Level::Outage,
                &TopicPartition::new("t", 0),
            )
        };
        for id in ["billing", "--execute", "it's $(rm -rf ~); `x` \"y\" !z"] {
            assert_eq!(
                shlex::split(&command(id)).unwrap(),
                ["topicwire", "lag", "--explain", "--", id]
            );
        }
        assert_eq!(command("a\n\u{1b}[2J"), "topicwire lag");
    }
}
