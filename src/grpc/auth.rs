//! The layer that every call passes: it authenticates the caller, and checks the right that the RPC
//! needs.
//!
//! Invariant: an RPC without a rule is refused.

use std::time::Duration;

use axum::{
    extract::{Request, State},
    http::{
        Method, StatusCode,
        header::{AUTHORIZATION, CONTENT_TYPE, ORIGIN},
    },
    middleware::Next,
    response::Response,
};
use tokio::time::timeout;
use tonic::{Status, TimeoutExpired};

use super::deadline::requested_timeout;
use crate::{
    access::{Action, Authenticator, Caller, Credentials, Kind, Peer},
    model::{Problem, Reason},
};

#[derive(Clone, Copy)]
enum Rule {
    /// Probes have no credentials.
    Public,
    /// Any caller that is authenticated.
    Known,
    /// Another instance, for a caller whose rights the handler checks.
    Instance,
    /// The caller needs this right to something. The handler checks which.
    Needs(Action, Kind),
}

/// An RPC that is not here is refused.
const RULES: &[(Rule, &[&str])] = {
    use Action::*;
    use Kind::*;
    use Rule::*;
    &[
        (
            Public,
            &["grpc.health.v1.Health/Check", "grpc.health.v1.Health/Watch"],
        ),
        (
            Known,
            &[
                "grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
                "grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
                "topicwire.v1.AccessService/CheckAccess",
                "topicwire.v1.AccessService/GetCaller",
            ],
        ),
        (
            Instance,
            &[
                "topicwire.peer.PeerService/EndSession",
                "topicwire.peer.PeerService/FindRecord",
                "topicwire.peer.PeerService/ListSessions",
                "topicwire.peer.PeerService/SetPause",
                "topicwire.peer.PeerService/SkipRecord",
            ],
        ),
        (
            Needs(Consume, Topic),
            &[
                "topicwire.v1.ConsumerService/Subscribe",
                "topicwire.v1.DeadLetterService/ListDeadLetters",
            ],
        ),
        (
            Needs(Produce, Topic),
            &["topicwire.v1.ProducerService/Produce"],
        ),
        (
            Needs(Create, Topic),
            &["topicwire.v1.TopicService/CreateTopic"],
        ),
        (
            Needs(Describe, Topic),
            &[
                "topicwire.v1.ConsumerService/ListSessions",
                "topicwire.v1.OperatorService/EndSession",
                "topicwire.v1.TopicService/DescribeTopic",
                "topicwire.v1.TopicService/ListTopics",
                "topicwire.v1.TopicService/WatchTopics",
            ],
        ),
        (
            Needs(Describe, Group),
            &[
                "externalscaler.ExternalScaler/GetMetricSpec",
                "externalscaler.ExternalScaler/GetMetrics",
                "externalscaler.ExternalScaler/IsActive",
                "externalscaler.ExternalScaler/StreamIsActive",
                "topicwire.v1.GroupService/DescribeGroup",
                "topicwire.v1.GroupService/ListGroups",
                "topicwire.v1.GroupService/ListTopicGroups",
                "topicwire.v1.GroupService/LocateGroup",
                "topicwire.v1.GroupService/WatchOffsetsLog",
                "topicwire.v1.LagService/GetLag",
                "topicwire.v1.LagService/WatchLag",
                "topicwire.v1.OperatorService/ExplainLag",
            ],
        ),
        (
            Needs(Administer, Group),
            &[
                "topicwire.v1.GroupService/DeleteGroups",
                "topicwire.v1.GroupService/DeleteOffsets",
                "topicwire.v1.GroupService/ResetOffsets",
                "topicwire.v1.DeadLetterService/ReplayDeadLetters",
                "topicwire.v1.OperatorService/PauseGroup",
                "topicwire.v1.OperatorService/ResumeGroup",
                "topicwire.v1.OperatorService/SkipRecord",
                "topicwire.v1.OperatorService/UndoOffsets",
            ],
        ),
    ]
};

fn rule_for(path: &str) -> Option<(&'static str, Rule)> {
    let called = path.strip_prefix('/')?;
    RULES.iter().find_map(|&(rule, methods)| {
        Some((*methods.iter().find(|&&method| method == called)?, rule))
    })
}

/// The whole name of a method that is served.
pub fn known_method(path: &str) -> Option<&'static str> {
    rule_for(path).map(|(method, _)| method)
}

pub async fn authorize(
    State(authenticator): State<Authenticator>,
    mut request: Request,
    next: Next,
) -> Response {
    let (method, rule) = match rule_for(request.uri().path()) {
        None => return Status::unimplemented("there is no such method").into_http(),
        Some((_, Rule::Public)) => return next.run(request).await,
        Some(found) => found,
    };
    let Some(peer) = request.extensions_mut().remove::<Peer>() else {
        return Status::internal("the call has no connection").into_http();
    };
    let credentials = credentials(&request, peer, method, rule);
    if let Err((code, fault)) = check_not_from_a_page(&request) {
        let problem = credentials.refuse(None, Reason::AccessDenied.because(fault));
        let mut response = Status::from(problem).into_http();
        *response.status_mut() = code;
        return response;
    }
    let admitted = authenticator.admit(credentials).await.and_then(|caller| {
        if let Rule::Needs(action, kind) = rule {
            caller.require_some(action, kind)?;
        }
        Ok(caller)
    });
    match admitted {
        Ok(caller) => request.extensions_mut().insert(caller),
        Err(problem) => return Status::from(problem).into_http(),
    };
    let allowed = requested_timeout(request.headers()).unwrap_or(Duration::MAX);
    let response = timeout(allowed, next.run(request)).await;
    response.unwrap_or_else(|_| Status::from_error(TimeoutExpired(()).into()).into_http())
}

/// A web page can make a browser send a request, with the browser's certificate and from its place
/// in the network. This port serves no page, so every Origin is foreign. That covers DNS rebinding
/// too, without a rule on the authority, which proxies choose freely.
fn check_not_from_a_page(request: &Request) -> Result<(), (StatusCode, &'static str)> {
    let content_type = request.headers().get(CONTENT_TYPE);
    let suffix = content_type.and_then(|kind| kind.as_bytes().strip_prefix(b"application/grpc"));
    if request.method() != Method::POST {
        Err((StatusCode::METHOD_NOT_ALLOWED, "a gRPC call is a POST"))
    } else if !matches!(suffix, Some([] | [b'+' | b';', ..])) {
        let fault = "a gRPC call has the content type application/grpc";
        Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, fault))
    } else if request.headers().contains_key(ORIGIN) {
        let fault = "the call has an Origin header, so it comes from a web page";
        Err((StatusCode::FORBIDDEN, fault))
    } else {
        Ok(())
    }
}

fn credentials(request: &Request, peer: Peer, method: &'static str, rule: Rule) -> Credentials {
    // A header of another scheme counts as a wrong token, and not as none.
    let bearer = request.headers().get(AUTHORIZATION).map(|header| {
        let parts = header.to_str().ok().and_then(|text| text.split_once(' '));
        let parts = parts.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        parts.map_or("", |(_, token)| token.trim()).to_owned()
    });
    Credentials {
        bearer,
        peer,
        is_from_instance: matches!(rule, Rule::Instance),
        method: method.rsplit('/').next().unwrap_or(method),
    }
}

pub fn caller<T>(request: &tonic::Request<T>) -> Result<Caller, Problem> {
    let unguarded = || Reason::Internal.because("the call has not been authenticated");
    request.extensions().get().cloned().ok_or_else(unguarded)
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
                    let is_guarded = match rule_for(&path).unwrap().1 {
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
        assert_eq!(
            count,
            RULES
                .iter()
                .flat_map(|(_, methods)| *methods)
                .filter(|method| !method.starts_with("grpc."))
                .count()
        );
    }
}
