//! Which topics and partitions a session's source matches, as the cluster changes. Does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    sync::Arc,
};

use super::{
    api::{Event, Notice, Source, Spec},
    state::{LastProgress, ReadScope, TargetAssignment},
};
use crate::{
    groups::own_topics::RetryTopics,
    model::{
        AssignedPartition, Filter, Problem, Reason, Topic, TopicId, TopicName, TopicPartition,
        limits,
    },
    topics::{Catalog, Change, TopicSelection, View},
};

pub struct Subscription {
    source: Source,
    /// No pattern takes the session's own dead-letter topic.
    selection: TopicSelection,
    /// The session's own. It is read whatever the source says, and is not in TopicsMatched.
    named_retry_topic: Option<TopicName>,
    /// The group's other retry topics. They are read too, and are in TopicsMatched only if the source
    /// takes them.
    other_retry_topics: RetryTopics,
    /// The source is new, and has not been matched against the cluster.
    is_new_source: bool,
    announced: bool,
    reported_missing: HashSet<TopicName>,
    gave_advice: bool,
    /// Matched topics that Kafka no longer lists: they were deleted, or an ACL hides them.
    missing: HashMap<TopicName, MissingTopic>,
    /// Partitions of topics that came back, until each is assigned.
    reappeared: BTreeMap<TopicPartition, Reappeared>,
}

struct MissingTopic {
    id: Option<TopicId>,
    positions: Vec<(TopicPartition, LastProgress)>,
}

/// What a topic that was missing has come back as.
#[derive(Clone, Copy, Debug)]
pub enum Reappeared {
    /// Another topic, or one whose id is unknown.
    Recreated,
    /// The same topic, in which the session had got this far.
    Same(LastProgress),
}

/// What one view of the cluster changed.
#[derive(Default)]
pub struct Update {
    pub topics_matched: Option<Event>,
    pub notices: Vec<Notice>,
    /// Whether anything below is set, or a topic is no longer matched.
    pub changed: bool,
    /// Whether the source itself is new.
    pub is_new_source: bool,
    /// Topics that are new or have more partitions.
    pub grown: Vec<TopicName>,
    /// Topics that were deleted, even if their names are in use again.
    pub deleted: HashSet<TopicName>,
}

/// Refuses a manual assignment of a partition that does not exist, and applies `require_topics`.
pub fn check_exists(source: &Source, spec: &Spec, catalog: &Catalog) -> Result<(), Problem> {
    let filter = match source {
        Source::Partitions(listed) => return catalog.require_all(listed),
        // A batch job with a misspelt name would read nothing, and report success.
        Source::Topics(_) if !spec.require_topics && !spec.delivery.stop_at_end => return Ok(()),
        Source::Topics(_) => filter_of(source),
    };
    for name in filter.names() {
        catalog.require(&TopicPartition::new(name.clone(), 0))?;
    }
    let own = [spec.dead_letter_topic.as_ref(), spec.retries.topic.as_ref()];
    let is_match = |topic: &Topic| filter.matches(&topic.name) && !own.contains(&Some(&topic.name));
    match !spec.require_topics || catalog.topics().any(is_match) {
        true => Ok(()),
        false => {
            Err(Reason::TopicNotFound.because("no topic matches, and `require_topics` is set"))
        }
    }
}

impl Subscription {
    pub fn of(spec: &Spec) -> Self {
        let retry_topic = spec.retries.topic.clone();
        Self::new(
            spec.source.clone(),
            spec.dead_letter_topic.clone(),
            retry_topic,
        )
    }

    /// For the checks at Open.
    pub fn matched_once(spec: &Spec, catalog: &Arc<Catalog>) -> Self {
        let mut subscription = Self::of(spec);
        subscription.update(&View::of(catalog.clone()));
        subscription
    }

    pub fn new(
        source: Source,
        dead_letter_topic: Option<TopicName>,
        retry_topic: Option<TopicName>,
    ) -> Self {
        let mut selection = TopicSelection::new(filter_of(&source), dead_letter_topic);
        selection.set_always(retry_topic.iter().cloned().collect());
        Self {
            selection,
            named_retry_topic: retry_topic,
            other_retry_topics: RetryTopics::new(),
            source,
            is_new_source: true,
            announced: false,
            reported_missing: HashSet::new(),
            gave_advice: false,
            missing: HashMap::new(),
            reappeared: BTreeMap::new(),
        }
    }

    /// Takes effect at the next [`Subscription::update`].
    pub fn replace(&mut self, source: Source) {
        self.selection.set_filter(filter_of(&source));
        self.source = source;
        self.is_new_source = true;
        self.reported_missing.clear();
        self.gave_advice = false;
    }

    /// Says whether any is new. Those are read from the next [`Subscription::update`] on.
    pub fn add_retry_topics(&mut self, mut found: RetryTopics) -> bool {
        found.retain(|name, _| !self.is_retry_topic(name));
        if found.is_empty() {
            return false;
        }
        self.other_retry_topics.extend(found);
        self.select_retry_topics();
        true
    }

    pub fn is_retry_topic(&self, name: &TopicName) -> bool {
        self.named_retry_topic.as_ref() == Some(name) || self.other_retry_topics.contains_key(name)
    }

    pub fn retry_topics(&self) -> BTreeSet<TopicName> {
        let others = self.other_retry_topics.keys();
        others.chain(&self.named_retry_topic).cloned().collect()
    }

    /// A manual assignment reads only what it lists.
    fn select_retry_topics(&mut self) {
        if matches!(self.source, Source::Topics(_)) {
            self.selection.set_always(self.retry_topics());
        }
    }

    /// Whether the topic is read only for the group's retries, if at all.
    fn is_only_for_retries(&self, name: &TopicName) -> bool {
        self.named_retry_topic.as_ref() == Some(name)
            || self.other_retry_topics.contains_key(name) && !self.selection.filter().matches(name)
    }

    /// The matched topics that the client asked for.
    pub fn sources(&self) -> Vec<TopicName> {
        let mut topics = self.topics();
        topics.retain(|name| !self.is_only_for_retries(name));
        topics
    }

    pub fn scope(&self, group: Option<&str>) -> ReadScope {
        ReadScope {
            group: group.map(str::to_owned),
            source: self.selection.filter().clone(),
            named_retry_topic: self.named_retry_topic.clone(),
            retry_topics: self.retry_topics(),
        }
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    pub fn topics(&self) -> Vec<TopicName> {
        self.selection
            .matched()
            .topics()
            .map(|topic| topic.name.clone())
            .collect()
    }

    pub fn partitions(&self) -> TargetAssignment {
        match &self.source {
            Source::Partitions(listed) => self.among(listed),
            Source::Topics(_) => (self.selection.matched().topics())
                .flat_map(|topic| {
                    topic
                        .partitions()
                        .map(|partition| partition.with_id(topic.id))
                })
                .collect(),
        }
    }

    /// Those of `partitions` that exist in a matched topic.
    fn among(&self, partitions: &BTreeSet<TopicPartition>) -> TargetAssignment {
        (partitions.iter())
            .filter_map(|partition| {
                Some(partition.with_id(self.selection.matched().topic_of(partition)?.id))
            })
            .collect()
    }

    /// Those of a group's assignment that exist in a matched topic.
    pub fn among_assigned(&self, assigned: &BTreeSet<AssignedPartition>) -> TargetAssignment {
        let matched = self.selection.matched();
        let by_id =
            HashMap::<_, _>::from_iter(matched.topics().filter_map(|it| Some((it.id?, it))));
        let name = |partition: &AssignedPartition| match partition {
            AssignedPartition::Named(name) => Some(name.clone()),
            AssignedPartition::ById((id, index)) => {
                Some(TopicPartition::new(by_id.get(id)?.name.clone(), *index))
            }
        };
        let names = assigned.iter().filter_map(name);
        self.among(&names.filter(|name| name.index >= 0).collect())
    }

    pub fn reappeared(&self, partition: &TopicPartition) -> Option<Reappeared> {
        self.reappeared.get(partition).copied()
    }

    /// Whether the source names the topic, so that it was not just found by a pattern.
    pub fn names(&self, topic: &str) -> bool {
        self.selection.filter().names().contains(topic)
    }

    pub fn on_assigned(&mut self, partition: &TopicPartition) {
        self.reappeared.remove(partition);
    }

    /// Keeps the session's positions in missing topics, in case the same topics come back.
    pub fn remember_progress<'a>(
        &mut self,
        deleted: &HashSet<TopicName>,
        positions: impl Iterator<Item = (&'a TopicPartition, LastProgress)>,
    ) {
        for (partition, progress) in
            positions.filter(|(partition, _)| deleted.contains(&partition.topic))
        {
            if let Some(missing) = self.missing.get_mut(&partition.topic) {
                missing.positions.push((partition.clone(), progress));
            }
        }
    }

    pub fn update(&mut self, view: &View) -> Update {
        let pattern_advice = self.pattern_advice(view);
        let mut update = Update {
            is_new_source: std::mem::take(&mut self.is_new_source),
            ..Update::default()
        };
        let mut added = Vec::new();
        let mut removed = Vec::new();
        // Topic ids still tell a recreated topic apart after this.
        if self.missing.len() >= limits::LIST_ITEMS {
            self.missing
                .retain(|name, _| view.catalog.get(name).is_some());
        }
        // A topic that reuses the name of a retry topic is not one.
        let is_gone = |name: &TopicName, id: &mut _| !view.catalog.has(name, *id);
        let gone = RetryTopics::from_iter(self.other_retry_topics.extract_if(.., is_gone));
        if !gone.is_empty() {
            self.select_retry_topics();
        }
        for change in self.selection.update(view) {
            update.changed = true;
            match change {
                Change::Deleted(topic) => {
                    if !view.catalog.has(&topic.name, topic.id) {
                        self.went_missing(&topic);
                        update.deleted.insert(topic.name.clone());
                        if gone.contains_key(&topic.name) || self.is_retry_topic(&topic.name) {
                            update.notices.push(retry_topic_is_gone(&topic.name));
                        }
                    }
                    removed.push(topic.name);
                }
                Change::Created(topic) => {
                    update.notices.extend(self.appeared(&topic));
                    update.grown.push(topic.name.clone());
                    added.push(topic.name);
                }
                Change::Changed(topic) => update.grown.push(topic.name),
            }
        }
        if update.changed || update.is_new_source {
            let matched = self.selection.matched();
            self.reappeared
                .retain(|partition, _| matched.topic_of(partition).is_some());
            update
                .notices
                .extend(self.report_missing_names(&view.catalog));
        }
        added.retain(|name| !self.is_only_for_retries(name));
        removed.retain(|name| {
            let was_only_for_retries =
                gone.contains_key(name) && !self.selection.filter().matches(name);
            !self.is_only_for_retries(name) && !was_only_for_retries
        });
        let is_first = !std::mem::replace(&mut self.announced, true);
        if is_first || !added.is_empty() || !removed.is_empty() {
            update.topics_matched = Some(Event::TopicsMatched { added, removed });
        }
        let no_match = (update.is_new_source).then(|| {
            self.selection
                .filter()
                .warn_if_none_matches(&self.sources())
        });
        let no_match = no_match.flatten().map(Notice::general);
        update.notices.extend(pattern_advice.or(no_match));
        update
    }

    fn went_missing(&mut self, topic: &Topic) {
        // It may go again before the session has taken it up.
        let unassigned =
            topic
                .partitions()
                .filter_map(|partition| match self.reappeared(&partition)? {
                    Reappeared::Same(progress) => Some((partition, progress)),
                    Reappeared::Recreated => None,
                });
        let missing = MissingTopic {
            id: topic.id,
            positions: unassigned.collect(),
        };
        self.missing.insert(topic.name.clone(), missing);
    }

    fn appeared(&mut self, topic: &Topic) -> Option<Notice> {
        let missing = self.missing.remove(&topic.name)?;
        if missing.id.is_some() && missing.id == topic.id {
            let positions = missing.positions.into_iter();
            self.reappeared
                .extend(positions.map(|(partition, last)| (partition, Reappeared::Same(last))));
            return None;
        }
        self.reappeared.extend(
            topic
                .partitions()
                .map(|partition| (partition, Reappeared::Recreated)),
        );
        Some(Notice::recreated(&topic.name))
    }

    fn report_missing_names(&mut self, catalog: &Catalog) -> Vec<Notice> {
        self.reported_missing
            .retain(|name| catalog.get(name).is_none());
        let missing = (self.selection.filter().names().iter())
            .filter(|&name| catalog.get(name).is_none())
            .filter(|&name| self.reported_missing.insert(name.clone()));
        let not_found = |name: &TopicName| {
            let message = format!("topic {name} does not exist; it is read once it is created");
            Notice::on_topic(name, Reason::TopicNotFound.because(message))
        };
        missing.map(not_found).collect()
    }

    /// Call it before the selection is updated.
    fn pattern_advice(&mut self, view: &View) -> Option<Notice> {
        if self.gave_advice {
            return None;
        }
        let candidates = self.selection.candidates(view);
        let topics = self.selection.matched().topics().chain(candidates);
        let advice = self
            .selection
            .filter()
            .advice(topics.map(|topic| &*topic.name))?;
        self.gave_advice = true;
        Some(Notice::general(advice))
    }
}

fn retry_topic_is_gone(topic: &TopicName) -> Notice {
    let message = format!("the retry topic {topic} is gone, with any records that waited in it");
    Notice::on_topic(topic, Reason::RetryTopicFailed.because(message))
}

fn filter_of(source: &Source) -> Filter {
    match source {
        Source::Topics(filter) => filter.clone().without_reserved(),
        Source::Partitions(listed) => Filter::of_names(
            listed
                .iter()
                .map(|partition| partition.topic.clone())
                .collect(),
        ),
    }
}
