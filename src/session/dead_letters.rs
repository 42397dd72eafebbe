//! Writes dead letters. Their headers are a stored format: see `docs/retries.md`.

use super::{Notice, Spec, machine::DeadLetter, registry::Services};
use crate::{
    kafka::Produced,
    model::{Header, NewRecord, Reason, TopicName},
    telemetry::DEAD_LETTERS,
    topics::Catalog,
};

const PREFIX: &str = "topicwire.dlq.";
const FORMAT: &str = "1";

/// Where one session's dead letters go.
#[derive(Clone)]
pub struct Destination {
    pub topic: TopicName,
    group: Option<String>,
}

impl Destination {
    pub fn of(spec: &Spec) -> Option<Self> {
        Some(Self {
            topic: spec.dead_letter_topic()?.clone(),
            group: spec.group_id().map(str::to_owned),
        })
    }

    /// One outcome for each letter, in order. A letter that is not known to be stored has failed.
    pub async fn write(
        self,
        services: &Services,
        letters: Vec<DeadLetter>,
    ) -> Vec<Result<(), String>> {
        let (name, count) = (&self.topic, letters.len());
        let records = letters.into_iter().map(|it| self.record(it)).collect();
        let produced = match services.watcher.current().get(name).cloned() {
            Some(topic) => {
                (services.producer.produce(topic, records).await).map_err(|it| it.message)
            }
            None => Err("it does not exist".to_owned()),
        };
        let outcome = |produced| match produced {
            Produced::Written { .. } => Ok(()),
            Produced::Failed { error, .. } => Err(error.message),
        };
        let outcomes = match produced {
            Ok(produced) => produced.into_iter().map(outcome).collect(),
            Err(cause) => vec![Err(cause); count],
        };
        let report = |outcome: Result<(), String>| {
            let label = if outcome.is_ok() { "stored" } else { "failed" };
            DEAD_LETTERS.add_to(label, 1);
            outcome.map_err(|cause| format!("topic {name}: {cause}"))
        };
        outcomes.into_iter().map(report).collect()
    }

    fn record(&self, letter: DeadLetter) -> NewRecord {
        let DeadLetter {
            partition, record, ..
        } = letter;
        let origin = [
            ("format", Some(FORMAT.to_owned())),
            ("topic", Some(partition.topic.to_string())),
            ("topic_id", letter.topic_id.map(|it| it.to_string())),
            ("partition", Some(partition.index.to_string())),
            ("offset", Some(record.cursor.offset.to_string())),
            ("timestamp_ms", record.timestamp_ms.map(|it| it.to_string())),
            ("group", self.group.clone()),
            ("attempts", Some(letter.attempts.to_string())),
            ("reason", Some(letter.reason.to_string())),
        ];
        let header = |(name, value): (&str, Option<String>)| {
            let (key, value) = (format!("{PREFIX}{name}"), Some(value?.into()));
            Some(Header { key, value })
        };
        let added = origin.into_iter().filter_map(header);
        NewRecord {
            key: record.key,
            value: record.value,
            headers: record.headers.into_iter().chain(added).collect(),
            partition: None,
            // With the record's own time, retention could delete the letter at once.
            timestamp_ms: None,
        }
    }
}

pub fn warn_of_missing_topic(spec: &Spec, catalog: &Catalog) -> Option<Notice> {
    let topic = spec
        .dead_letter_topic()
        .filter(|it| catalog.get(it).is_none())?;
    let problem = Reason::DeadLetterFailed.because(format!(
        "the dead-letter topic {topic} does not exist; a record that is bound for it holds back \
         its partition's commit until it is created"
    ));
    Some(Notice::on_topic(topic, problem))
}
