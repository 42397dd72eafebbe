//! What Kafka's own Java clients do and see.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, from_value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Kafka, RecordId, WAIT_TIMEOUT, eventually, unique};

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

/// A record for the witness to write.
pub fn text_record(partition: i32, key: &str, value: impl AsRef<[u8]>) -> Value {
    json!({"partition": partition, "key": base64(key), "value": base64(value)})
}

pub fn unbase64(text: &Value) -> Option<Vec<u8>> {
    Some(STANDARD.decode(text.as_str()?).unwrap())
}

/// One of the headers that a dead letter has gained.
pub fn origin(letter: &Value, name: &str) -> String {
    header(letter, &format!("topicwire.dlq.{name}"))
}

/// The last header of that name, as text.
pub fn header(record: &Value, name: &str) -> String {
    let mut headers = record["headers"].as_array().unwrap().iter();
    let header = headers.rfind(|header| header[0] == name).unwrap();
    String::from_utf8(unbase64(&header[1]).unwrap()).unwrap()
}

impl Kafka {
    pub async fn ask(&self, request: Value) -> Value {
        let mut socket = TcpStream::connect(("127.0.0.1", self.witness_port))
            .await
            .unwrap();
        socket
            .write_all(format!("{request}\n").as_bytes())
            .await
            .unwrap();
        let mut reply = Vec::new();
        let op = &request["op"];
        let read = tokio::time::timeout(WAIT_TIMEOUT, socket.read_to_end(&mut reply)).await;
        read.unwrap_or_else(|_| panic!("the witness did not finish {op}"))
            .unwrap();
        let mut reply: Value = serde_json::from_slice(&reply).unwrap();
        assert!(reply["error"].is_null(), "{op}: {}", reply["error"]);
        reply["ok"].take()
    }

    /// Returns the topic's id.
    pub async fn create(&self, topic: &str, partitions: i32) -> String {
        self.create_with(topic, partitions, json!({})).await
    }

    pub async fn create_with(&self, topic: &str, partitions: i32, settings: Value) -> String {
        let request =
            json!({"op": "create", "topic": topic, "partitions": partitions, "settings": settings});
        from_value(self.ask(request).await).unwrap()
    }

    pub async fn delete(&self, topic: &str) {
        self.ask(json!({"op": "delete", "topic": topic})).await;
    }

    pub async fn grow(&self, topic: &str, partitions: i32) {
        self.ask(json!({"op": "grow", "topic": topic, "partitions": partitions}))
            .await;
    }

    /// Deletes partition 0's records before `offset`, as retention does.
    pub async fn trim(&self, topic: &str, offset: i64) {
        self.ask(json!({"op": "trim", "topic": topic, "offset": offset}))
            .await;
    }

    /// Writes `count` small records to each of these partitions.
    pub async fn fill(&self, topic: &str, partitions: impl IntoIterator<Item = i32>, count: usize) {
        let records = |partition| vec![json!({"partition": partition, "size": 8}); count];
        self.write(topic, partitions.into_iter().flat_map(records), json!({}))
            .await;
    }

    /// Returns each record's partition and offset.
    pub async fn write(
        &self,
        topic: &str,
        records: impl IntoIterator<Item = Value>,
        settings: Value,
    ) -> Vec<(i32, i64)> {
        let records: Value = records.into_iter().collect();
        let request =
            json!({"op": "write", "topic": topic, "records": records, "settings": settings});
        from_value(self.ask(request).await).unwrap()
    }

    /// Writes to partition 0 in a transaction, and leaves it open.
    pub async fn begin(&self, topic: &str, count: usize) -> String {
        let transaction = unique("transaction");
        let records = vec![json!({"partition": 0, "size": 8}); count];
        self.write(topic, records, json!({"transactional.id": transaction}))
            .await;
        transaction
    }

    pub async fn end(&self, transaction: String, commit: bool) {
        self.ask(json!({"op": "end", "transaction": transaction, "commit": commit}))
            .await;
    }

    pub async fn read(&self, topic: &str) -> Vec<Value> {
        from_value(self.ask(json!({"op": "read", "topic": topic})).await).unwrap()
    }

    /// Of the orders in the topic, as Java's read-committed consumer finds them.
    pub async fn order_numbers(&self, topic: &str) -> Vec<usize> {
        from_value(
            self.ask(json!({"op": "order-numbers", "topic": topic}))
                .await,
        )
        .unwrap()
    }

    /// The id of a share group that reads committed records from the first, and has `settings`.
    pub async fn create_queue(&self, settings: Value) -> String {
        let group = unique("queue");
        self.configure_queue(&group, settings).await;
        group
    }

    /// The same for an id of the caller's.
    pub async fn configure_queue(&self, group: &str, mut settings: Value) {
        settings["share.auto.offset.reset"] = "earliest".into();
        settings["share.isolation.level"] = "read_committed".into();
        self.ask(json!({"op": "configure", "group": group, "settings": settings}))
            .await;
    }

    pub async fn queue_lag(&self, group: &str) -> Option<u64> {
        self.ask(json!({"op": "queue-lag", "group": group}))
            .await
            .as_u64()
    }

    pub async fn empties_queue(&self, group: &str) {
        eventually("the queue is empty", async || {
            self.queue_lag(group).await == Some(0)
        })
        .await;
    }

    /// The names of all `topics` or all `groups`.
    pub async fn names(&self, of: &str) -> BTreeSet<String> {
        from_value(self.ask(json!({"op": of})).await).unwrap()
    }

    /// Offsets and their metadata, by topic and partition.
    pub async fn commits(&self, group: &str) -> BTreeMap<(String, i32), (i64, String)> {
        let rows = self.ask(json!({"op": "offsets", "group": group})).await;
        let rows: Vec<(String, i32, i64, String)> = from_value(rows).unwrap();
        rows.into_iter()
            .map(|(t, p, offset, metadata)| ((t, p), (offset, metadata)))
            .collect()
    }

    /// In the order of topic and partition.
    pub async fn offsets(&self, group: &str) -> Vec<i64> {
        self.commits(group)
            .await
            .values()
            .map(|(offset, _)| *offset)
            .collect()
    }

    /// For partition 0.
    pub async fn commit(&self, group: &str, topic: &str, offset: i64, metadata: &str) {
        self.ask(json!({"op": "commit", "group": group, "topic": topic, "offset": offset, "metadata": metadata})).await;
    }

    /// Commits for partition 0 in a transaction, and leaves it open.
    pub async fn begin_commit(&self, group: &str, topic: &str, offset: i64) -> String {
        self.begin_commit_of(group, (topic, 0), offset).await
    }

    pub async fn begin_commit_of(
        &self,
        group: &str,
        (topic, partition): (&str, i32),
        offset: i64,
    ) -> String {
        let transaction = unique("transaction");
        self.ask(json!({
            "op": "write", "topic": topic, "partition": partition, "group": group, "offset": offset,
            "settings": {"transactional.id": transaction},
        }))
        .await;
        transaction
    }

    /// Leaves `count` groups behind, numbered from 0, each with an offset for partition 0.
    pub async fn create_idle_groups(&self, prefix: &str, topic: &str, count: usize) {
        self.ask(
            json!({"op": "create-idle-groups", "prefix": prefix, "topic": topic, "count": count}),
        )
        .await;
    }

    /// The ids that start so.
    pub async fn groups(&self, prefix: &str) -> Vec<String> {
        let all = self.names("groups").await.into_iter();
        all.filter(|name| name.starts_with(prefix)).collect()
    }

    pub async fn forgets(&self, prefix: &str) {
        eventually(&format!("{prefix} is gone"), async || {
            self.groups(prefix).await.is_empty()
        })
        .await;
    }

    /// A member that has these bytes as its assignment, and is dead from then on.
    pub async fn join_with_raw_assignment(
        &self,
        group: &str,
        protocol: &str,
        assignment: &[u8],
        session_ms: u32,
    ) {
        let request = json!({
            "op": "impostor", "group": group, "protocol": protocol,
            "assignment": base64(assignment), "session_ms": session_ms,
        });
        eventually("it has joined", async || {
            self.ask(request.clone()).await == "NONE"
        })
        .await;
    }

    /// Limits the bytes a second that a client id may produce, or with no `rate` lifts the limit.
    /// With no `client`, it applies to each id that has no quota of its own.
    pub async fn set_produce_quota(&self, client: Option<&str>, rate: Option<u32>) {
        self.set_quota("producer_byte_rate", client, rate).await;
    }

    /// The same for the bytes that it may fetch.
    pub async fn set_fetch_quota(&self, client: Option<&str>, rate: Option<u32>) {
        self.set_quota("consumer_byte_rate", client, rate).await;
    }

    async fn set_quota(&self, key: &str, client: Option<&str>, rate: Option<u32>) {
        self.ask(json!({"op": "quota", "key": key, "client": client, "rate": rate}))
            .await;
    }

    /// `kind` is `topic` or `group`. It needs a broker with an authorizer.
    pub async fn deny(&self, operation: &str, kind: &str, name: &str) {
        self.ask(json!({"op": "deny", "operation": operation, "type": kind, "name": name}))
            .await;
    }

    pub async fn describe(&self, group: &str) -> Value {
        self.ask(json!({"op": "describe", "group": group})).await
    }

    /// How many partitions each member holds, most first. Empty unless the group is stable.
    pub async fn shares(&self, group: &str) -> Vec<usize> {
        let description = self.describe(group).await;
        let members = description["members"].as_array().unwrap().iter();
        let mut shares: Vec<_> = (members.filter(|_| description["state"] == "Stable"))
            .map(|member| member["partitions"].as_array().unwrap().len())
            .collect();
        shares.sort_by(|a, b| b.cmp(a));
        shares
    }

    pub async fn stabilizes_at(&self, group: &str, shares: &[usize]) {
        let what = format!("{group}'s members hold {shares:?} partitions");
        eventually(&what, async || self.shares(group).await == shares).await;
    }

    pub async fn has_no_members(&self, group: &str) -> bool {
        self.describe(group).await["members"] == json!([])
    }

    /// `subscription` has a `topic` or a `pattern`, and may have `settings`. With a `partition`,
    /// the consumer commits without joining.
    pub async fn join(&self, group: &str, mut subscription: Value) -> NativeMember<'_> {
        let name = unique("native");
        subscription["op"] = "join".into();
        subscription["group"] = group.into();
        subscription["name"] = name.as_str().into();
        self.ask(subscription).await;
        NativeMember { kafka: self, name }
    }
}

pub struct NativeMember<'k> {
    kafka: &'k Kafka,
    name: String,
}

impl NativeMember<'_> {
    pub async fn seen(&self) -> Vec<RecordId> {
        from_value(
            self.kafka
                .ask(json!({"op": "seen", "name": self.name}))
                .await,
        )
        .unwrap()
    }

    /// From now on it takes this long for each record.
    pub async fn work_for(&self, millis: u64) {
        (self
            .kafka
            .ask(json!({"op": "pace", "name": self.name, "millis": millis})))
        .await;
    }

    /// It stays in its group and goes on committing, and reads no more.
    pub async fn hang(&self) {
        self.kafka
            .ask(json!({"op": "hang", "name": self.name}))
            .await;
    }

    /// Returns all that it saw.
    pub async fn leave(self) -> Vec<RecordId> {
        from_value(
            self.kafka
                .ask(json!({"op": "leave", "name": self.name}))
                .await,
        )
        .unwrap()
    }
}
