//! Checks and converts the fields that several requests share. `field` is a path in the request.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::{Debug, Display},
    time::Duration,
};

use jiff::{SignedDuration, Timestamp};

use crate::{
    access::{Action, Caller, Kind},
    api::v1::{self, position::At},
    model::{
        FetchPosition, Filter, OffsetSpec, Problem, ResumeOffset, TopicPartition, limits,
        topic_name,
    },
};

pub fn ensure(is_valid: bool, field: &str, fault: impl Display) -> Result<(), Problem> {
    (is_valid.then_some(())).ok_or_else(|| Problem::invalid(field, fault))
}

pub fn at_most<T: PartialOrd + Debug>(field: &str, value: T, most: T) -> Result<T, Problem> {
    let fault = format_args!("{value:?} is above the limit of {most:?}");
    ensure(value <= most, field, fault)?;
    Ok(value)
}

pub fn list<T>(field: &str, items: &[T], most: usize) -> Result<(), Problem> {
    let fault = format_args!("{} items are above the limit of {most}", items.len());
    ensure(items.len() <= most, field, fault)
}

pub fn text(field: &str, text: &str, most_bytes: usize) -> Result<(), Problem> {
    let fault = format_args!("longer than {most_bytes} bytes");
    ensure(text.len() <= most_bytes, field, fault)
}

pub fn id(field: &str, id: &str) -> Result<(), Problem> {
    text(field, id, limits::ID_BYTES)
}

/// What Kafka's protocol and librdkafka's C strings can carry. Old clients use the empty id.
pub fn any_group_id(field: &str, id: &str) -> Result<(), Problem> {
    ensure(!id.contains('\0'), field, "cannot hold a NUL character")?;
    text(field, id, limits::ANY_GROUP_ID_BYTES)
}

pub fn group_id(field: &str, id: &str, most_bytes: usize) -> Result<(), Problem> {
    ensure(!id.is_empty(), field, "required")?;
    text(field, id, most_bytes)?;
    any_group_id(field, id)
}

/// Kafka's own clients drop white space at the start of `group.id`, so none could share such a group.
pub fn session_group_id(field: &str, id: &str, most_bytes: usize) -> Result<(), Problem> {
    group_id(field, id, most_bytes)?;
    let is_trimmed = !id.starts_with([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
    ensure(is_trimmed, field, "cannot begin with white space")
}

pub fn not_negative<T: PartialOrd + Default>(field: &str, value: Option<T>) -> Result<T, Problem> {
    match value {
        None => Err(Problem::invalid(field, "required")),
        Some(value) if value < T::default() => Err(Problem::invalid(field, "cannot be negative")),
        Some(value) => Ok(value),
    }
}

pub fn enumeration<T: TryFrom<i32>>(field: &str, number: i32) -> Result<T, Problem> {
    T::try_from(number).map_err(|_| Problem::invalid(field, format!("unknown value {number}")))
}

pub fn partition(field: &str, topic: &str, index: Option<i32>) -> Result<TopicPartition, Problem> {
    Ok(TopicPartition::new(
        topic_name(&format!("{field}.topic"), topic)?,
        not_negative(&format!("{field}.partition"), index)?,
    ))
}

pub fn partitions(
    field: &str,
    listed: &[v1::TopicPartition],
) -> Result<BTreeSet<TopicPartition>, Problem> {
    list(field, listed, limits::LIST_ITEMS)?;
    listed
        .iter()
        .map(|listed| partition(field, &listed.topic, listed.partition))
        .collect()
}

pub fn offsets(
    field: &str,
    given: &[v1::PartitionOffset],
) -> Result<BTreeMap<TopicPartition, ResumeOffset>, Problem> {
    list(field, given, limits::OFFSETS)?;
    let mut offsets = BTreeMap::new();
    for listed in given {
        let partition = partition(field, &listed.topic, listed.partition)?;
        let topic_id = (!listed.topic_id.is_empty())
            .then(|| listed.topic_id.parse())
            .transpose();
        let resume = ResumeOffset {
            position: FetchPosition {
                offset: not_negative(&format!("{field}.offset"), listed.offset)?,
                // Kafka's own clients write -1 for none.
                leader_epoch: listed.leader_epoch.filter(|&epoch| epoch >= 0),
            },
            topic_id: topic_id
                .map_err(|()| Problem::invalid(&format!("{field}.topic_id"), "not a topic's id"))?,
        };
        let is_new = offsets.insert(partition.clone(), resume).is_none();
        ensure(is_new, field, format_args!("{partition} is listed twice"))?;
    }
    Ok(offsets)
}

pub fn topic_filter(field: &str, filter: &v1::TopicFilter) -> Result<Filter, Problem> {
    let names_field = format!("{field}.names");
    list(&names_field, &filter.names, limits::LIST_ITEMS)?;
    let names = filter
        .names
        .iter()
        .map(|name| topic_name(&names_field, name));
    let names = names.collect::<Result<_, _>>()?;
    Filter::new(
        field,
        names,
        &filter.pattern,
        &filter.exclude_pattern,
        filter.include_internal,
    )
}

/// What the caller may see of these topics. Unset means every one that is not internal.
pub fn visible_topics(
    caller: &Caller,
    filter: Option<&v1::TopicFilter>,
) -> Result<Filter, Problem> {
    let filter = filter.map_or(Ok(Filter::all(false)), |filter| {
        topic_filter("topics", filter)
    })?;
    caller.restrict(Action::Describe, Kind::Topic, filter)
}

pub fn group_filter(field: &str, filter: &v1::GroupFilter) -> Result<Filter, Problem> {
    let ids_field = format!("{field}.ids");
    list(&ids_field, &filter.ids, limits::LIST_ITEMS)?;
    (filter.ids.iter()).try_for_each(|id| any_group_id(&ids_field, id))?;
    let ids = filter.ids.iter().map(|id| id.as_str().into()).collect();
    Filter::new(field, ids, &filter.pattern, &filter.exclude_pattern, true)
}

/// What the caller may see of these groups. Unset means all.
pub fn visible_groups(
    caller: &Caller,
    filter: Option<&v1::GroupFilter>,
) -> Result<Filter, Problem> {
    let filter = filter.map_or(Ok(Filter::all(true)), |filter| {
        group_filter("groups", filter)
    })?;
    caller.restrict(Action::Describe, Kind::Group, filter)
}

pub fn duration(field: &str, duration: prost_types::Duration) -> Result<Duration, Problem> {
    Duration::try_from(duration).map_err(|_| Problem::invalid(field, "cannot be negative"))
}

pub fn duration_up_to(
    field: &str,
    given: prost_types::Duration,
    most: Duration,
) -> Result<Duration, Problem> {
    at_most(field, duration(field, given)?, most)
}

pub fn position(field: &str, position: v1::Position) -> Result<OffsetSpec, Problem> {
    let time = match position.at {
        Some(At::Earliest(true)) => return Ok(OffsetSpec::Earliest),
        Some(At::Latest(true)) => return Ok(OffsetSpec::Latest),
        None | Some(At::Earliest(false) | At::Latest(false)) => {
            let fault = "set `earliest` or `latest` to true, or give `time` or `ago`";
            return Err(Problem::invalid(field, fault));
        }
        Some(At::Time(time)) => Timestamp::new(time.seconds, time.nanos),
        Some(At::Ago(ago)) => SignedDuration::try_from(duration(&format!("{field}.ago"), ago)?)
            .and_then(|ago| Timestamp::now().checked_sub(ago)),
    };
    let time = time.map_err(|_| Problem::invalid(field, "the time is out of range"))?;
    Ok(OffsetSpec::Time(time.as_millisecond()))
}
