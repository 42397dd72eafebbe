//! The groups, topics or callers that a policy lists, or matches with a pattern.

use std::collections::BTreeSet;

use super::Pattern;

#[derive(Debug, Default, PartialEq)]
pub struct Names {
    pub listed: BTreeSet<String>,
    pub pattern: Option<Pattern>,
}

impl Names {
    pub fn is_empty(&self) -> bool {
        self.listed.is_empty() && self.pattern.is_none()
    }

    pub fn has(&self, name: &str, by_pattern: bool) -> bool {
        self.listed.contains(name)
            || by_pattern
                && self
                    .pattern
                    .as_ref()
                    .is_some_and(|pattern| pattern.matches(name))
    }
}
