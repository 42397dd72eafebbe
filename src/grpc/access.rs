//! AccessService.

use std::sync::Arc;

use tonic::{Request, Response};

use super::{auth::caller, events, fields, group::group_id, streams::RpcResult};
use crate::{
    access::{Action, Caller, Grant, Kind},
    api::v1::{self, access_service_server::AccessService, check_access_request::Resource},
    model::{Names, Problem, topic_name},
};

const RIGHTS: [(v1::Right, Action); 5] = [
    (v1::Right::Consume, Action::Consume),
    (v1::Right::Produce, Action::Produce),
    (v1::Right::Describe, Action::Describe),
    (v1::Right::Administer, Action::Administer),
    (v1::Right::Create, Action::Create),
];

pub struct AccessApi {
    pub instance: String,
}

impl AccessApi {
    /// A broken file's mistakes stay in the log, since they may name other callers.
    fn settings(&self, caller: &Caller) -> Option<v1::AccessSettings> {
        let config = caller.config();
        Some(v1::AccessSettings {
            replica: self.instance.clone(),
            has_policy: config.policy.is_some(),
            read_only: config.read_only,
            failed_reloads: config.failed_reloads.into_iter().map(Into::into).collect(),
        })
    }
}

#[tonic::async_trait]
impl AccessService for AccessApi {
    async fn get_caller(
        &self,
        request: Request<v1::GetCallerRequest>,
    ) -> RpcResult<v1::GetCallerResponse> {
        let caller = caller(&request)?;
        Ok(Response::new(v1::GetCallerResponse {
            principals: caller.principals().to_vec(),
            expire_time: (caller.expires())
                .and_then(|seconds| events::time(seconds.saturating_mul(1000))),
            grants: caller.grants().into_iter().map(grant).collect(),
            settings: self.settings(&caller),
        }))
    }

    async fn check_access(
        &self,
        request: Request<v1::CheckAccessRequest>,
    ) -> RpcResult<v1::CheckAccessResponse> {
        let caller = caller(&request)?;
        let request = request.into_inner();
        let right: v1::Right = fields::enumeration("right", request.right)?;
        let found = RIGHTS.into_iter().find(|pair| pair.0 == right);
        let (_, action) = found.ok_or_else(|| Problem::invalid("right", "required"))?;
        let (kind, name) = match &request.resource {
            Some(Resource::Topic(name)) => {
                (Kind::Topic, topic_name("topic", name).map(|_| &**name)?)
            }
            Some(Resource::GroupId(id)) => (Kind::Group, group_id("group_id", id)?),
            None => return Err(Problem::invalid("topic", "set `topic` or `group_id`").into()),
        };
        let allowing = caller
            .grants()
            .into_iter()
            .filter(|(_, grant)| grant.allows(action, kind, name));
        Ok(Response::new(v1::CheckAccessResponse {
            allowed: caller.may(action, kind, name),
            grants: allowing.map(grant).collect(),
            settings: self.settings(&caller),
        }))
    }
}

fn grant((line, grant): (usize, Arc<Grant>)) -> v1::Grant {
    let rights = RIGHTS
        .into_iter()
        .filter(|(_, action)| grant.actions.contains(action));
    let pattern = |names: &Names| {
        names
            .pattern
            .as_ref()
            .map_or(String::new(), |pattern| pattern.source.clone())
    };
    v1::Grant {
        line: line as u32,
        rights: rights.map(|(right, _)| right.into()).collect(),
        topics: grant.topics.listed.iter().cloned().collect(),
        topic_pattern: pattern(&grant.topics),
        groups: grant.groups.listed.iter().cloned().collect(),
        group_pattern: pattern(&grant.groups),
    }
}
