//! Writes dead letters. Their headers are a stored format: see `docs/retries.md`.

use crate::{
    kafka::Fault,
    model::{Header, NewRecord, Reason, TopicName},
    session::{
        api::{Notice, Spec},
        context::Services,
        state::{DeadLetter, DeadLetterOutcome},
    },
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
            topic: spec.dead_letter_topic.clone()?,
            group: spec.kind.group_id().map(str::to_owned),
        })
    }

    /// One outcome for each letter, in order. `None` stands for one that is stored already.
    pub async fn write(
        self,
        services: &Services,
        dead_letters: Vec<Option<DeadLetter>>,
    ) -> Vec<DeadLetterOutcome> {
        let is_new = Vec::from_iter(dead_letters.iter().map(Option::is_some));
        let records = Vec::from_iter(
            dead_letters
                .into_iter()
                .flatten()
                .map(|dead_letter| self.record(dead_letter)),
        );
        let count = records.len();
        let produced = match services.watcher.current().get(&self.topic).cloned() {
            Some(topic) => services.producer.produce_compressing(topic, records).await,
            None => Err(Fault::UnknownTopic.because("it does not exist")),
        };
        let mut errors = match produced {
            Ok(produced) => produced
                .iter()
                .map(|produced| produced.error().cloned())
                .collect(),
            Err(error) => vec![Some(error); count],
        }
        .into_iter();
        let outcome = |is_new: bool| match is_new.then(|| errors.next()).flatten() {
            None => DeadLetterOutcome::AlreadyStored,
            Some(None) => {
                DEAD_LETTERS.add_to("stored", 1);
                DeadLetterOutcome::Stored
            }
            Some(Some(error)) => {
                DEAD_LETTERS.add_to("failed", 1);
                DeadLetterOutcome::Failed(format!("topic {}: {error}", self.topic))
            }
        };
        is_new.into_iter().map(outcome).collect()
    }

    fn record(&self, dead_letter: DeadLetter) -> NewRecord {
        let DeadLetter {
            partition, record, ..
        } = dead_letter;
        let origin = [
            ("format", Some(FORMAT.to_owned())),
            ("topic", Some(partition.name.topic.to_string())),
            (
                "topic_id",
                partition.topic_id.map(|topic_id| topic_id.to_string()),
            ),
            ("partition", Some(partition.name.index.to_string())),
            ("offset", Some(record.position.offset.to_string())),
            (
                "timestamp_ms",
                record.timestamp_ms.map(|millis| millis.to_string()),
            ),
            ("group", self.group.clone()),
            ("attempts", Some(dead_letter.attempts.to_string())),
            ("reason", Some(dead_letter.reason.to_string())),
            ("destination", Some(self.topic.to_string())),
        ];
        let header = |(name, value): (&str, Option<String>)| {
            let key = format!("{PREFIX}{name}").into();
            let value = Some(value?.into());
            Some(Header { key, value })
        };
        // It has no timestamp. With the record's own, retention could delete it at once.
        let mut copy = record.to_new();
        copy.headers.extend(origin.into_iter().filter_map(header));
        copy
    }
}

/// Whether the record is a dead letter that was read from the topic that it was written to. Two
/// groups whose patterns take each other's dead-letter topics would copy it to and fro for ever.
pub fn is_in_own_topic(dead_letter: &DeadLetter) -> bool {
    let destination = dead_letter.record.header(&format!("{PREFIX}destination"));
    destination == Some(dead_letter.partition.name.topic.as_bytes())
}

pub fn warn_of_missing_topic(spec: &Spec, catalog: &Catalog) -> Option<Notice> {
    let topic = spec
        .dead_letter_topic
        .as_ref()
        .filter(|topic| catalog.get(topic).is_none())?;
    let problem = Reason::DeadLetterFailed.because(format!(
        "the dead-letter topic {topic} does not exist; a record that is bound for it holds back \
         its partition's commit until it is created"
    ));
    Some(Notice::on_topic(topic, problem))
}
