//! The one table of RPCs: who may call each, and how much memory a call may take.

use Rule::*;

use crate::{
    access::{Action, Action::*, Kind, Kind::*},
    model::limits::{GROUP_REQUEST_BYTES, MIB, PRODUCE_REQUEST_BYTES, REQUEST_BYTES},
};

#[derive(Clone, Copy)]
pub enum Rule {
    /// Anybody may call, because health probes have no credentials.
    Public,
    /// Any authenticated caller may call.
    Known,
    /// Another instance calls on behalf of a caller, whose rights the handler checks.
    Instance,
    /// The caller needs this right to at least one topic or group. The handler checks which.
    Needs(Action, Kind),
}

#[derive(Clone, Copy)]
pub enum Cost {
    /// The largest request, and the bytes that the call reserves until it ends.
    Call(usize, Option<usize>),
    /// The request is a stream of commands, and the session reserves its own memory.
    Session,
}

/// These calls reserve nothing, because an operator needs them most when memory is short.
const PLAIN: Cost = Cost::Call(REQUEST_BYTES, None);
const BULK: Cost = Cost::Call(GROUP_REQUEST_BYTES, None);
const PRODUCE: Cost = Cost::Call(PRODUCE_REQUEST_BYTES, Some(32 * 1024));
/// A watch reserves what gRPC buffers for a client that does not read.
const WATCH: Cost = Cost::Call(REQUEST_BYTES, Some(512 * 1024));
/// A call that reads a topic also reserves what its reader prefetches.
const LOG_READ: Cost = Cost::Call(REQUEST_BYTES, Some(8 * MIB));
const LOG_WATCH: Cost = Cost::Call(GROUP_REQUEST_BYTES, Some(8 * MIB));

#[rustfmt::skip]
const METHODS: &[(&str, Rule, Cost)] = &[
    ("grpc.health.v1.Health/Check", Public, PLAIN),
    ("grpc.health.v1.Health/Watch", Public, PLAIN),
    ("grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Known, PLAIN),
    ("grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Known, PLAIN),
    ("externalscaler.ExternalScaler/GetMetricSpec", Needs(Describe, Group), PLAIN),
    ("externalscaler.ExternalScaler/GetMetrics", Needs(Describe, Group), PLAIN),
    ("externalscaler.ExternalScaler/IsActive", Needs(Describe, Group), PLAIN),
    ("externalscaler.ExternalScaler/StreamIsActive", Needs(Describe, Group), PLAIN),
    ("topicwire.peer.PeerService/EndSession", Instance, PLAIN),
    ("topicwire.peer.PeerService/FindRecord", Instance, PLAIN),
    ("topicwire.peer.PeerService/ListSessions", Instance, PLAIN),
    ("topicwire.peer.PeerService/SetPause", Instance, PLAIN),
    ("topicwire.peer.PeerService/SkipRecord", Instance, PLAIN),
    ("topicwire.v1.AccessService/CheckAccess", Known, PLAIN),
    ("topicwire.v1.AccessService/GetCaller", Known, PLAIN),
    ("topicwire.v1.ConsumerService/ListSessions", Needs(Describe, Topic), PLAIN),
    ("topicwire.v1.ConsumerService/Subscribe", Needs(Consume, Topic), Cost::Session),
    ("topicwire.v1.DeadLetterService/ListDeadLetters", Needs(Consume, Topic), LOG_READ),
    ("topicwire.v1.DeadLetterService/ReplayDeadLetters", Needs(Administer, Group), LOG_READ),
    ("topicwire.v1.GroupService/DeleteGroups", Needs(Administer, Group), BULK),
    ("topicwire.v1.GroupService/DeleteOffsets", Needs(Administer, Group), BULK),
    ("topicwire.v1.GroupService/DescribeGroup", Needs(Describe, Group), BULK),
    ("topicwire.v1.GroupService/ListGroups", Needs(Describe, Group), BULK),
    ("topicwire.v1.GroupService/ListTopicGroups", Needs(Describe, Group), BULK),
    ("topicwire.v1.GroupService/LocateGroup", Needs(Describe, Group), BULK),
    ("topicwire.v1.GroupService/ResetOffsets", Needs(Administer, Group), BULK),
    ("topicwire.v1.GroupService/WatchOffsetsLog", Needs(Describe, Group), LOG_WATCH),
    ("topicwire.v1.LagService/GetLag", Needs(Describe, Group), PLAIN),
    ("topicwire.v1.LagService/WatchLag", Needs(Describe, Group), WATCH),
    ("topicwire.v1.OperatorService/EndSession", Needs(Describe, Topic), PLAIN),
    ("topicwire.v1.OperatorService/ExplainLag", Needs(Describe, Group), PLAIN),
    ("topicwire.v1.OperatorService/PauseGroup", Needs(Administer, Group), PLAIN),
    ("topicwire.v1.OperatorService/ResumeGroup", Needs(Administer, Group), PLAIN),
    ("topicwire.v1.OperatorService/SkipRecord", Needs(Administer, Group), PLAIN),
    ("topicwire.v1.OperatorService/UndoOffsets", Needs(Administer, Group), LOG_READ),
    ("topicwire.v1.ProducerService/Produce", Needs(Produce, Topic), PRODUCE),
    ("topicwire.v1.TopicService/CreateTopic", Needs(Create, Topic), PLAIN),
    ("topicwire.v1.TopicService/DescribeTopic", Needs(Describe, Topic), PLAIN),
    ("topicwire.v1.TopicService/ListTopics", Needs(Describe, Topic), PLAIN),
    ("topicwire.v1.TopicService/WatchTopics", Needs(Describe, Topic), WATCH),
];

pub fn find(path: &str) -> Option<(&'static str, Rule, Cost)> {
    let called = path.strip_prefix('/')?;
    METHODS.iter().copied().find(|&(name, ..)| name == called)
}

/// The full name of the method at `path`, if it is served.
pub fn known_method(path: &str) -> Option<&'static str> {
    find(path).map(|(name, ..)| name)
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::FileDescriptorSet;

    use super::*;

    #[test]
    fn every_rpc_has_a_rule_that_asks_for_a_right() {
        let mut count = 0;
        for file in FileDescriptorSet::decode(crate::grpc::DESCRIPTORS)
            .unwrap()
            .file
        {
            for service in &file.service {
                for method in &service.method {
                    let path = format!("/{}.{}/{}", file.package(), service.name(), method.name());
                    let is_guarded = match find(&path).unwrap().1 {
                        Rule::Needs(..) => service.name() != "PeerService",
                        Rule::Instance => service.name() == "PeerService",
                        Rule::Known => service.name() == "AccessService",
                        Rule::Public => false,
                    };
                    assert!(is_guarded, "{path}");
                    count += 1;
                }
            }
        }
        let ours = METHODS
            .iter()
            .filter(|(name, ..)| !name.starts_with("grpc."));
        assert_eq!(count, ours.count());
    }
}
