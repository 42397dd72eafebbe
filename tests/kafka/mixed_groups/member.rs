//! One member of a group, from any of the clients.

use serde_json::json;
use tokio::sync::OnceCell;

use super::{Group, kafkas_name, librdkafka};
use crate::support::{v1::Assignor, *};

#[derive(Clone, Copy)]
pub enum Client<'a> {
    Topicwire(&'a Server),
    Java,
    Librdkafka,
    FranzGo,
}

pub struct Member<'a> {
    /// Its client id and its member id begin with this.
    pub name: String,
    running: Running<'a>,
}

enum Running<'a> {
    Session(Session),
    Java(NativeMember<'a>),
    Librdkafka(librdkafka::Consumer),
    FranzGo(Process),
}

/// A record's partition and offset.
pub type Position = (i32, i64);

fn positions(records: Vec<RecordId>) -> Vec<Position> {
    let records = records.into_iter();
    records
        .map(|(_, partition, offset)| (partition, offset))
        .collect()
}

fn printed_positions(process: &Process) -> Vec<Position> {
    let parse = |line: &String| {
        let (partition, offset) = line.split_once(' ').unwrap();
        (partition.parse().unwrap(), offset.parse().unwrap())
    };
    process.stdout().iter().map(parse).collect()
}

/// A static member's Open, or with an empty `instance_id` a dynamic one's.
pub fn member_open(open: v1::Open, group: &str, assignor: Assignor, instance_id: &str) -> v1::Open {
    let membership = v1::GroupMembership {
        id: group.into(),
        assignor: assignor.into(),
        instance_id: instance_id.into(),
    };
    open.at_earliest().with(|open| {
        open.client_id = unique("member");
        open.membership = Some(v1::open::Membership::Group(membership));
    })
}

impl<'a> Member<'a> {
    /// Does not wait until it has joined.
    pub async fn start(group: &Group<'a>, client: Client<'_>, assignor: Assignor) -> Self {
        let name = unique("member");
        let running = match client {
            Client::Topicwire(server) => return Self::session(server, group.open(assignor, "")),
            Client::Java => Running::Java(java(group, &name, assignor).await),
            Client::Librdkafka => {
                Running::Librdkafka(librdkafka::Consumer::start(group, &name, assignor))
            }
            Client::FranzGo => Running::FranzGo(franz_go(group, &name, assignor).await),
        };
        Self { name, running }
    }

    pub fn session(server: &Server, open: v1::Open) -> Self {
        Self {
            name: open.client_id.clone(),
            running: Running::Session(Session::start(server.channel(), open, true)),
        }
    }

    /// Fails if it is a session that has ended or has lost partitions.
    pub async fn seen(&self) -> Vec<Position> {
        match &self.running {
            Running::Session(session) => {
                let history = session.history();
                assert!(history.end.is_none(), "{}: {:?}", self.name, history.end);
                assert!(!history.revocations().contains(&true), "{}", self.name);
                positions(history.record_ids())
            }
            Running::Java(member) => positions(member.seen().await),
            Running::Librdkafka(consumer) => consumer.seen(),
            Running::FranzGo(process) => printed_positions(process),
        }
    }

    /// Returns all that it saw.
    pub async fn leave(self) -> Vec<Position> {
        match self.running {
            Running::Session(session) => {
                let history = session.close().await;
                assert!(!history.revocations().contains(&true), "{}", self.name);
                positions(history.record_ids())
            }
            Running::Java(member) => positions(member.leave().await),
            Running::Librdkafka(consumer) => consumer.leave().await,
            Running::FranzGo(mut process) => {
                process.signal("TERM");
                assert!(process.exit().await.success());
                printed_positions(&process)
            }
        }
    }
}

async fn java<'a>(group: &Group<'a>, name: &str, assignor: Assignor) -> NativeMember<'a> {
    let classic = |class| {
        let strategy = format!("org.apache.kafka.clients.consumer.{class}Assignor");
        json!({"partition.assignment.strategy": strategy, "heartbeat.interval.ms": 300})
    };
    let mut settings = match assignor {
        Assignor::Range => classic("Range"),
        Assignor::RoundRobin => classic("RoundRobin"),
        Assignor::CooperativeSticky | Assignor::Unspecified => classic("CooperativeSticky"),
        Assignor::Broker => json!({"group.protocol": "consumer"}),
    };
    settings["client.id"] = name.into();
    let subscription = json!({"topic": group.id, "settings": settings});
    group.kafka.join(&group.id, subscription).await
}

/// A first build is slow, so tests do it before they put load on a group.
pub async fn build_franz_go() {
    static BUILT: OnceCell<String> = OnceCell::const_new();
    let make = || build("make --silent -C tests/go franz".into());
    BUILT.get_or_init(make).await;
}

async fn franz_go(group: &Group<'_>, name: &str, assignor: Assignor) -> Process {
    build_franz_go().await;
    let mut command = std::process::Command::new(repository().join("tests/go/franz/member"));
    command
        .args(["-broker", &group.kafka.address, "-topic", &group.id])
        .args(["-name", name, "-assignor", kafkas_name(assignor)]);
    Process::start(&mut command)
}
