//! What one caller may do: the sum of the grants that name it.

use std::sync::Arc;

use crate::{
    groups::broadcast,
    model::{Names, reserved_topic},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Consume,
    Produce,
    /// Each of the others implies it.
    Describe,
    Administer,
    Create,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Kind {
    Topic,
    Group,
}

#[derive(Debug, PartialEq)]
pub struct Grant {
    pub actions: Vec<Action>,
    pub topics: Names,
    pub groups: Names,
}

impl Grant {
    pub fn allows(&self, action: Action, kind: Kind, name: &str) -> bool {
        // The records of a group's own topic are from other topics, so reading and writing them
        // does not follow from the group.
        if kind == Kind::Topic
            && matches!(action, Action::Describe | Action::Administer)
            && reserved_topic::group_of(name)
                .is_some_and(|group| self.allows(action, Kind::Group, &group))
        {
            return true;
        }
        // `.*` should not open every group's offsets to a reader of topics.
        let by_pattern = kind == Kind::Group || !name.starts_with("__");
        let prefix = broadcast::prefix_of(name).filter(|_| kind == Kind::Group);
        self.names(action, kind).is_some_and(|names| {
            names.has(name, by_pattern) || prefix.is_some_and(|prefix| names.has(prefix, true))
        })
    }

    fn names(&self, action: Action, kind: Kind) -> Option<&Names> {
        let is_allowed = action == Action::Describe || self.actions.contains(&action);
        is_allowed.then_some(match kind {
            Kind::Topic => &self.topics,
            Kind::Group => &self.groups,
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Rights {
    /// There is no policy.
    All,
    Granted(Arc<[Arc<Grant>]>),
}

impl Rights {
    pub fn allow(&self, action: Action, kind: Kind, name: &str) -> bool {
        self.any(|grant| grant.allows(action, kind, name))
    }

    pub fn allow_some(&self, action: Action, kind: Kind) -> bool {
        self.any(|grant| {
            grant
                .names(action, kind)
                .is_some_and(|names| !names.is_empty())
        })
    }

    fn any(&self, holds: impl Fn(&Arc<Grant>) -> bool) -> bool {
        match self {
            Self::All => true,
            Self::Granted(grants) => grants.iter().any(holds),
        }
    }
}
