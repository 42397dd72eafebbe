//! A nack's reason and a filter quote records, so they need the right to consume.

use super::{access::on_topic, runbook::GuardedFleet, says};
use crate::{security::guarded::grant, support::*};

const CARD: &str = "4111-1111";

/// A group on two topics. `billing` may consume all, `orders` and `retries` the topic of that name,
/// and `oncall` none.
struct Stage {
    kafka: &'static Kafka,
    fleet: GuardedFleet,
    group: String,
}

impl Stage {
    async fn new() -> Self {
        let (kafka, group) = (Kafka::shared().await, unique("guarded"));
        let mut grants = grant("token:billing", "consume produce administer", &group)
            + &grant("token:oncall", "administer", &group);
        for name in ["orders", "payments", "retries", "dead"] {
            let (caller, topic) = (format!("token:{name}"), format!("{group}-{name}"));
            kafka.create(&topic, 1).await;
            grants +=
                &(grant(&caller, "administer", &group) + &on_topic(&caller, "consume", &topic));
        }
        grants += &on_topic("token:orders", "consume", &format!("{group}-dead"));
        let callers = ["billing", "oncall", "orders", "retries"];
        let fleet = GuardedFleet::start(kafka, &callers, &grants, &[]).await;
        Self {
            kafka,
            fleet,
            group,
        }
    }

    fn topic(&self, name: &str) -> String {
        format!("{}-{name}", self.group)
    }

    async fn open(&self, open: v1::Open) -> Session {
        let open =
            (open.in_group(&self.group).at_earliest()).with_dead_letters(9, &self.topic("dead"));
        let channel = self.fleet.servers[0].channel();
        Session::with_bearer(channel, &self.fleet.token("billing"), open)
            .ready()
            .await
    }

    async fn run(&self, instance: usize, caller: &str, words: &str) -> String {
        let line = format!("topicwire {words}");
        let address = &self.fleet.servers[instance].address;
        self.fleet.run(address, caller, &line).await.unwrap()
    }

    fn skip(&self, topic: &str, offset: i64) -> String {
        let (group, topic) = (&self.group, self.topic(topic));
        format!("groups skip {group} --topic {topic} --partition 0 --offset {offset}")
    }

    /// Asks the session's instance and its peer.
    async fn shows_only_to(&self, readers: &[&str], secret: &str, words: &str) {
        eventually(&format!("`{words}` shows it"), async || {
            self.run(0, "billing", words).await.contains(secret)
        })
        .await;
        for caller in ["billing", "oncall", "orders", "retries"] {
            for instance in 0..2 {
                let printed = self.run(instance, caller, words).await;
                let may_read = readers.contains(&caller);
                assert_eq!(
                    printed.contains(secret),
                    may_read,
                    "{caller}, {words}: {printed}"
                );
            }
        }
    }

    async fn dead_letters_have_the_card(&self) -> Vec<bool> {
        let letters = self.kafka.read(&self.topic("dead")).await;
        let has_card = |letter| origin(letter, "reason").contains(CARD);
        letters.iter().map(has_card).collect()
    }

    fn logs_no_card(&self) {
        for server in &self.fleet.servers {
            assert!(!server.process.stderr().contains(CARD));
        }
    }
}

fn quoting_the_card(nack: &mut v1::Nack) {
    nack.reason = format!("ValueError: invalid literal for int(): b'{CARD}'");
    nack.delay = millis(3_600_000);
}

fn hopeless(nack: &mut v1::Nack) {
    quoting_the_card(nack);
    (nack.delay, nack.dead_letter) = (None, true);
}

#[tokio::test]
async fn a_reason_needs_the_right_to_consume_every_topic_that_it_may_quote() {
    let stage = Stage::new().await;
    let [orders, payments] = ["orders", "payments"].map(|name| stage.topic(name));
    let both = v1::Open::default().with(|open| open.topics = Some(names(&[&orders, &payments])));
    let session = stage.open(both).await;
    stage.kafka.fill(&orders, [0], 3).await;
    session.receives(3).await;
    stage.kafka.fill(&payments, [0], 1).await;
    session.receives(4).await;
    // The whole batch fails for the payment.
    session.nack(1..=4, quoting_the_card).await;
    session.commit().await;
    for words in [
        "sessions --format json".into(),
        format!(
            "sessions end {} --format json",
            session.history().opened().session_id
        ),
        format!("lag --explain -- {}", stage.group),
        stage.skip("orders", 0),
    ] {
        stage.shows_only_to(&["billing"], CARD, &words).await;
    }

    // A dead letter keeps the reason, unless that would show it to the caller.
    for (offset, (instance, caller)) in (0..).zip([(0, "oncall"), (1, "oncall"), (1, "orders")]) {
        let words = format!("{} --dead-letter --execute", stage.skip("orders", offset));
        assert!(!stage.run(instance, caller, &words).await.contains(CARD));
    }
    assert_eq!(
        stage.dead_letters_have_the_card().await,
        [true, true, false]
    );

    stage.kafka.fill(&orders, [0], 1).await;
    session.receives(5).await;
    session.nack([5], hopeless).await;
    stage.fleet.servers[0].process.prints("dead letter").await;
    stage.logs_no_card();
}

#[tokio::test]
async fn the_reason_of_a_retry_and_the_hash_of_a_filter_need_the_right_to_consume_the_origin() {
    let stage = Stage::new().await;
    let (group, orders) = (&stage.group, stage.topic("orders"));
    let open = of_topic(&orders)
        .for_key(CARD)
        .with_retry_topic(&stage.topic("retries"));
    let session = stage.open(open.clone()).await;
    let record = serde_json::json!({"key": base64(CARD), "size": 8});
    stage
        .kafka
        .write(&orders, vec![record], serde_json::json!({}))
        .await;
    session.receives(1).await;
    let soon = |nack: &mut v1::Nack| {
        quoting_the_card(nack);
        nack.delay = millis(100);
    };
    session.nack([1], soon).await;
    session.receives(2).await;
    session.commit().await;
    let (readers, skip) = (["billing", "orders"], stage.skip("retries", 0));
    for words in [&format!("lag --explain -- {group}"), &skip] {
        stage.shows_only_to(&readers, CARD, words).await;
    }

    let commits = stage.kafka.commits(group).await;
    let (_, rest) = commits[&(orders, 0)].1.split_once("filter=").unwrap();
    let log = format!(
        "groups log {group} --from earliest --stop-at-end --format json | grep -F '\"{group}-orders\"'"
    );
    stage.shows_only_to(&readers, &rest[..16], &log).await;
    says(stage.run(1, "oncall", &log).await, &["filter=hidden"]);

    session.close().await;
    stage.shows_only_to(&readers, CARD, &skip).await;

    // A session holds a retry's reason itself while it cannot write the dead letter.
    let session = stage.open(open).await;
    session.receives(1).await;
    stage.kafka.delete(&stage.topic("dead")).await;
    session.nack([1], hopeless).await;
    for words in ["sessions --format json", &skip] {
        stage.shows_only_to(&readers, CARD, words).await;
    }
    stage.logs_no_card();
}
