//! Checks GroupService's requests, and fills in the defaults.

use crate::{
    access::{
        Action::{Administer, Consume, Describe},
        Caller,
        Kind::{Group, Topic},
    },
    api::v1,
    groups::{Deletion, ResetScope, Target, broadcast, log::LogWatch},
    grpc::fields,
    model::{OFFSETS_TOPIC, OffsetSpec, Problem, TopicPartition, limits},
};

pub fn group_id<'a>(field: &str, id: &'a str) -> Result<&'a str, Problem> {
    fields::group_id(field, id, limits::ANY_GROUP_ID_BYTES).map(|()| id)
}

pub fn states(states: &[i32]) -> Result<Vec<v1::GroupState>, Problem> {
    fields::list("states", states, limits::LIST_ITEMS)?;
    states
        .iter()
        .map(|&state| fields::enumeration("states", state))
        .collect()
}

pub fn deletion(caller: &Caller, request: &v1::DeleteGroupsRequest) -> Result<Deletion, Problem> {
    let required = || Problem::invalid("groups", "required; give ids or a pattern");
    let filter = request.groups.as_ref().ok_or_else(required)?;
    (filter.ids.iter()).try_for_each(|id| group_id("groups.ids", id).map(drop))?;
    let wait = request.wait.unwrap_or_default();
    Ok(Deletion {
        groups: caller.restrict(Administer, Group, fields::group_filter("groups", filter)?)?,
        allowed: caller.live_acl_filter(Administer, Group),
        dry_run: request.dry_run,
        wait: fields::duration_up_to("wait", wait, limits::DELETE_WAIT)?,
        min_idle: request
            .min_idle
            .map(|min_idle| fields::duration("min_idle", min_idle))
            .transpose()?,
        max_groups: (request.max_groups > 0).then_some(request.max_groups as usize),
        cause: String::new(),
    })
}

pub fn reset<'a>(
    caller: &Caller,
    request: &'a v1::ResetOffsetsRequest,
) -> Result<(&'a str, Target), Problem> {
    let id = group_id("group_id", &request.group_id)?;
    caller.require(Administer, Group, id)?;
    let require = |partition: &TopicPartition| caller.require(Administer, Topic, &partition.topic);
    let fault = "a broadcast keeps its offsets in memory; open it again with `start_offsets`";
    fields::ensure(!broadcast::is_generated(id), "group_id", fault)?;
    let scope = match (&request.topics, &request.partitions[..]) {
        (None, []) => ResetScope::Committed(caller.acl_filter(Administer, Topic)),
        (Some(filter), []) => ResetScope::Topics(caller.restrict(
            Administer,
            Topic,
            fields::topic_filter("topics", filter)?,
        )?),
        (None, listed) => {
            let listed = fields::partitions("partitions", listed)?;
            listed.iter().try_for_each(require)?;
            ResetScope::Partitions(listed)
        }
        _ => {
            return Err(Problem::invalid(
                "partitions",
                "set `topics` or `partitions`, not both",
            ));
        }
    };
    let target = match (
        request.position,
        request.shift_by,
        &request.offsets[..],
        scope,
    ) {
        (Some(position), None, [], scope) => {
            Target::To(fields::position("position", position)?, scope)
        }
        (None, Some(shift), [], scope) => Target::By(shift, scope),
        (None, None, offsets @ [_, ..], ResetScope::Committed(_)) => {
            let offsets = fields::offsets("offsets", offsets)?;
            offsets.keys().try_for_each(require)?;
            Target::Offsets(offsets)
        }
        (None, None, [_, ..], _) => {
            let fault = "they name their own partitions, so leave `topics` and `partitions` unset";
            return Err(Problem::invalid("offsets", fault));
        }
        _ => {
            let fault = "set exactly one of `position`, `shift_by` and `offsets`";
            return Err(Problem::invalid("position", fault));
        }
    };
    Ok((id, target))
}

pub fn watch(caller: &Caller, request: &v1::WatchOffsetsLogRequest) -> Result<LogWatch, Problem> {
    let start = request.start.map(|start| fields::position("start", start));
    Ok(LogWatch {
        groups: fields::visible_groups(caller, request.groups.as_ref())?,
        topics: caller.acl_filter(Describe, Topic),
        readable: caller.acl_filter(Consume, Topic),
        shows_undecoded: caller.may(Consume, Topic, OFFSETS_TOPIC),
        start: start.transpose()?.unwrap_or(OffsetSpec::Latest),
        stop_at_end: request.stop_at_end,
    })
}
