//! Topics, and the records that Kafka's Java producer writes to them.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::journal::{Content, Kind, Log, SharedJournal, Written, now};
use crate::support::{CODECS, Kafka, base64};

const RECORDS_PER_SECOND: u128 = 2000;

pub struct Traffic<'a> {
    kafka: &'a Kafka,
    journal: SharedJournal,
    random: RefCell<fastrand::Rng>,
    serial: Cell<u64>,
    /// Each topic's id and partition count.
    topics: RefCell<BTreeMap<String, (Arc<str>, i32)>>,
}

impl<'a> Traffic<'a> {
    pub fn new(kafka: &'a Kafka, journal: SharedJournal, random: fastrand::Rng) -> Self {
        Self {
            kafka,
            journal,
            random: random.into(),
            serial: 0.into(),
            topics: RefCell::default(),
        }
    }

    pub async fn create(&self, topic: &str, partitions: i32, settings: Value) {
        let id = self.kafka.create_with(topic, partitions, settings).await;
        self.journal.lock().topics.insert(id.clone(), partitions);
        (self.topics.borrow_mut()).insert(topic.into(), (id.into(), partitions));
    }

    pub async fn delete(&self, topic: &str) {
        let (id, _) = self.topics.borrow_mut().remove(topic).unwrap();
        self.journal.lock().topics.remove(&*id);
        self.journal.lock().deleted.insert(id.to_string(), now());
        self.kafka.delete(topic).await;
    }

    /// Notes that the topic's records below `end` may be gone before the group has read them.
    pub fn mark_for_deletion(&self, topic: &str, end: i64, kind: Kind) {
        let journal = &mut *self.journal.lock();
        for log in self.logs().iter().filter(|log| &*log.topic == topic) {
            let assignments = journal
                .group_assignments()
                .filter(|assignment| assignment.log == *log);
            let committed = assignments
                .flat_map(|assignment| &assignment.committed)
                .map(|commit| commit.0)
                .max();
            let records = journal.written.get_mut(log).into_iter().flatten();
            for (&offset, record) in
                records.filter(|record| record.1.kind.stays_readable() && *record.0 < end)
            {
                record.kind = if Some(offset) < committed {
                    Kind::Consumed
                } else {
                    kind
                };
            }
        }
    }

    pub async fn add_partition(&self, topic: &str) {
        let (id, count) = self.topics.borrow()[topic].clone();
        self.kafka.grow(topic, count + 1).await;
        self.journal.lock().topics.insert(id.to_string(), count + 1);
        self.topics
            .borrow_mut()
            .insert(topic.into(), (id, count + 1));
    }

    /// The partitions that exist now.
    pub fn logs(&self) -> Vec<Log> {
        let of_topic = |(topic, (id, count)): (&String, &(Arc<str>, i32))| {
            let log = |partition| Log {
                topic: topic.as_str().into(),
                topic_id: id.clone(),
                partition,
            };
            Vec::from_iter((0..*count).map(log))
        };
        self.topics.borrow().iter().flat_map(of_topic).collect()
    }

    /// Writes at a steady rate until `is_over`, in every codec, and a quarter in transactions.
    pub async fn flow(&self, topic: &str, is_over: &Cell<bool>) {
        let began = Instant::now();
        let mut count = 0;
        while !is_over.get() {
            tokio::time::sleep(Duration::from_millis(150)).await;
            let due = (began.elapsed().as_millis() * RECORDS_PER_SECOND / 1000 - count).min(3000);
            count += due;
            let partitions = self.topics.borrow()[topic].1;
            let record = |_| {
                let mut random = self.random.borrow_mut();
                let kind = match random.u32(..2000) {
                    0 => Kind::Poison,
                    1..=10 => Kind::Flaky,
                    _ => Kind::Healthy,
                };
                let key = (random.u8(..10) > 0).then(|| format!("key{}", random.u32(..300)));
                (random.i32(0..partitions), kind, key)
            };
            let codec = CODECS[self.random.borrow_mut().usize(..CODECS.len())];
            let mut settings = json!({"compression.type": codec});
            let transaction =
                (self.random.borrow_mut().u8(..4) == 0).then(|| format!("{topic}-writer"));
            if let Some(id) = &transaction {
                settings["transactional.id"] = id.as_str().into();
            }
            self.write(topic, (0..due).map(record).collect(), settings)
                .await;
            if let Some(id) = transaction {
                self.kafka.end(id, true).await;
            }
        }
    }

    /// Takes partitions, kinds and keys. Returns the last record's offset.
    pub async fn write(
        &self,
        topic: &str,
        records: Vec<(i32, Kind, Option<String>)>,
        settings: Value,
    ) -> i64 {
        let contents = Vec::from_iter(
            records
                .iter()
                .map(|(_, kind, key)| self.content(*kind, key)),
        );
        let as_json = |((partition, ..), content): (&(i32, _, _), &Content)| {
            let headers = (content.headers.iter())
                .map(|(key, value)| json!([key, value.as_ref().map(base64)]));
            json!({
                "partition": partition, "timestamp": content.timestamp, "headers": Vec::from_iter(headers),
                "key": content.key.as_ref().map(base64), "value": content.value.as_ref().map(base64),
            })
        };
        let at = now();
        let topic_id = self.topics.borrow()[topic].0.clone();
        let record_ids = self
            .kafka
            .write(topic, records.iter().zip(&contents).map(as_json), settings)
            .await;
        let mut journal = self.journal.lock();
        let topic = Arc::<str>::from(topic);
        for ((&(partition, offset), (_, kind, key)), content) in
            record_ids.iter().zip(&records).zip(contents)
        {
            let log = Log {
                topic: topic.clone(),
                topic_id: topic_id.clone(),
                partition,
            };
            let written = Written {
                kind: *kind,
                key: key.clone(),
                digest: content.digest(),
                at,
            };
            let before = journal
                .written
                .entry(log)
                .or_default()
                .insert(offset, written);
            assert!(before.is_none(), "Kafka gave out an offset twice");
        }
        record_ids.last().map_or(0, |id| id.1)
    }

    /// No two are alike.
    fn content(&self, kind: Kind, key: &Option<String>) -> Content {
        let mut random = self.random.borrow_mut();
        let serial = self.serial.replace(self.serial.get() + 1);
        let size = match random.u8(..50) {
            _ if kind == Kind::Oversize => Some(100_000),
            0 => None,
            _ => Some(random.usize(..60)),
        };
        Content {
            key: key.clone().map(String::into_bytes),
            value: size.map(|size| {
                std::iter::repeat_with(|| random.u8(..))
                    .take(size)
                    .collect()
            }),
            headers: vec![(kind.to_string(), Some(serial.to_be_bytes().into()))],
            timestamp: now(),
        }
    }
}
