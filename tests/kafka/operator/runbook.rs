//! docs/operations.md, followed through nginx with two instances, tokens and a policy.

use tonic::transport::Channel;

use super::says;
use crate::{
    security::{guarded::grant, pki::Folder},
    support::*,
};

pub struct GuardedFleet {
    pub servers: [Server; 2],
    pub files: Folder,
}

impl GuardedFleet {
    /// Each name gets a token, in a file of that name. The second instance also gets `flags`.
    pub async fn start(kafka: &Kafka, names: &[&str], grants: &str, flags: &[&str]) -> Self {
        let files = Folder::new();
        let tokens = files.path("tokens.toml");
        for name in names {
            let (_, minted) =
                Process::run(topicwire().args(["token", name, "--add-to", &tokens]), b"").await;
            files.write(name, &minted.stdout()[0]);
        }
        let policy = files.write("policy.toml", format!("version = 1\n{grants}"));
        let secret = files.write("secret", "0123456789abcdef".repeat(2));
        let common = [
            "--bootstrap-server",
            &kafka.address,
            "--tokens",
            &tokens,
            "--access-policy",
            &policy,
            "--peer-secret",
            &secret,
            "--behind-tls-proxy",
            "--lag-interval",
            "200ms",
            "--lag-groups",
            "guarded.*",
        ];
        let servers = Server::fleet([&common, &[&common, flags].concat()]).await;
        Self { servers, files }
    }

    pub fn token(&self, name: &str) -> String {
        std::fs::read_to_string(self.files.path(name)).unwrap()
    }

    /// Runs a command line in a shell, as `name`.
    pub async fn run(&self, address: &str, name: &str, line: &str) -> Result<String, String> {
        let mut shell = bash(&format!(
            r#"BINARY=$1; topicwire() {{ "$BINARY" "$@"; }}; {line}"#
        ));
        shell
            .arg(topicwire().get_program())
            .env("TOPICWIRE_SERVER", address)
            .env("TOPICWIRE_TOKEN", self.token(name));
        Process::output(&mut shell).await
    }
}

#[tokio::test]
async fn three_commands_lead_from_the_alert_to_a_flowing_partition() {
    let kafka = Kafka::shared().await;
    let group = unique("guarded");
    let (topic, dead) = (format!("{group}-orders"), format!("{group}-dead"));
    kafka.create(&topic, 1).await;
    kafka.create(&dead, 1).await;
    let grants = grant("token:billing", "consume produce", &group)
        + &grant("token:oncall", "administer", &group);
    let fleet = GuardedFleet::start(kafka, &["billing", "oncall"], &grants, &[]).await;
    let nginx = Nginx::start(fleet.servers.each_ref()).await;
    let oncall = async |line: &str| fleet.run(&nginx.address, "oncall", line).await;

    // One key, so that the bad record holds up all that follow.
    let record = serde_json::json!({"key": base64("k"), "size": 8});
    kafka
        .write(
            &topic,
            vec![record; 40],
            serde_json::json!({"compression.type": "zstd"}),
        )
        .await;
    let open = of_topic(&topic)
        .in_group(&group)
        .at_earliest()
        .with_dead_letters(1_000_000, &dead)
        .with_backoff(&[300]);
    let open = open.with(|open| open.one_per_key = true);
    let channel = Channel::from_shared(format!("http://{}", nginx.address))
        .unwrap()
        .connect_lazy();
    let worker = Session::with_bearer(channel, &fleet.token("billing"), open)
        .ready()
        .await;
    for id in 1..=15 {
        worker.receives(id).await;
        worker.ack([id as u64]).await;
    }
    worker.receives(16).await;
    worker
        .nack([16], |nack| nack.reason = "unknown currency".into())
        .await;
    worker.receives(17).await;

    let mut alert = Vec::new();
    // Each instance has a monitor of its own, and the commands below reach both.
    for server in &fleet.servers {
        eventually("the alert fires", async || {
            alert = server.series(&[&group, "stalled", "--explain"]).await;
            !alert.is_empty()
        })
        .await;
    }
    let first = regex::Regex::new(r#"topicwire lag [^"]+"#)
        .unwrap()
        .find(&alert[0])
        .unwrap()
        .as_str();
    let opened = worker.history().opened().clone();
    let mut story = String::new();
    // nginx takes the instances in turn, and each must tell the same.
    for _ in 0..2 {
        story = oncall(first).await.unwrap();
        says(
            story.clone(),
            &[
                "stalled",
                "Stuck for",
                &format!("{topic}:0@15"),
                &opened.session_id,
                &opened.replica,
            ],
        );
        assert!(!story.contains("unknown currency"), "{story}");
        says(
            oncall("topicwire sessions").await.unwrap(),
            &[&opened.session_id],
        );
    }
    println!("{story}");
    let second = story
        .lines()
        .find_map(|line| line.strip_prefix("Dead-letter it:"))
        .unwrap()
        .trim();
    says(oncall(second).await.unwrap(), &["Plan", &dead]);
    let third = format!("{second} --execute");
    oncall(&third).await.unwrap();

    let manual = std::fs::read_to_string(repository().join("docs/operations.md")).unwrap();
    for line in [first, second, &third] {
        let line = line
            .replace(&topic, "orders")
            .replace(&group, "billing")
            .replace("=0 --offset=15", "=2 --offset=1500");
        assert!(
            manual.contains(&format!("\n{line}\n")),
            "the manual lacks {line}"
        );
    }
    for id in 18..=41 {
        worker.receives(id).await;
        worker.ack([id as u64]).await;
    }
    worker.commit().await;
    let history = worker.history();
    assert_eq!(history.offsets(), Vec::from_iter((0..=15).chain(15..40)));
    assert_eq!(
        (
            history.revocations(),
            history.notices("RECORD_SKIPPED").len()
        ),
        (vec![], 1)
    );
    assert_eq!(
        (kafka.offsets(&group).await, kafka.read(&dead).await.len()),
        (vec![40], 1)
    );
    // On-call could do that without the right to read a record.
    says(
        oncall(&format!("topicwire dead-letters list {group}"))
            .await
            .unwrap_err(),
        &["ACCESS_DENIED"],
    );
}
