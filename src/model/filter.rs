//! Picks topics or groups by name and by pattern.

use std::{collections::BTreeSet, fmt, sync::Arc};

use super::{Pattern, Problem, Reason, glob_as_regex, reserved_topic};

type Admits = dyn Fn(&str) -> bool + Send + Sync;

/// The names that a caller may touch. The default admits all.
#[derive(Clone, Default)]
pub struct AclFilter(Option<Arc<Admits>>);

impl AclFilter {
    pub fn new(admits: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(admits)))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_none()
    }

    pub fn admits(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|admits| admits(name))
    }
}

impl fmt::Debug for AclFilter {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("AclFilter")
    }
}

#[derive(Clone, Debug, Default)]
pub struct Filter {
    names: BTreeSet<Arc<str>>,
    pattern: Option<Pattern>,
    exclude: Option<Pattern>,
    include_internal: bool,
    takes_all: bool,
    /// The pattern leaves out the topics that instances make for groups, even with `include_internal`.
    skips_reserved: bool,
    acl_filter: AclFilter,
}

impl Filter {
    /// An empty pattern is no pattern. `field` is the filter's path in the request.
    pub fn new(
        field: &str,
        names: BTreeSet<Arc<str>>,
        pattern: &str,
        exclude: &str,
        include_internal: bool,
    ) -> Result<Self, Problem> {
        if pattern.is_empty() && !exclude.is_empty() {
            let fault = "it removes what `pattern` took, so set `pattern` too";
            return Err(Problem::invalid(&format!("{field}.exclude_pattern"), fault));
        }
        if names.is_empty() && pattern.is_empty() {
            let fault = "the filter is empty; give it names or a pattern";
            return Err(Problem::invalid(field, fault));
        }
        Ok(Self {
            names,
            pattern: Pattern::new(&format!("{field}.pattern"), pattern)?,
            exclude: Pattern::new(&format!("{field}.exclude_pattern"), exclude)?,
            include_internal,
            ..Self::default()
        })
    }

    pub fn of_names(names: BTreeSet<Arc<str>>) -> Self {
        Self {
            names,
            ..Self::default()
        }
    }

    pub fn all(include_internal: bool) -> Self {
        Self {
            include_internal,
            takes_all: true,
            ..Self::default()
        }
    }

    /// Nothing outside `acl_filter` matches, even by name. It replaces any earlier one.
    pub fn within(self, acl_filter: AclFilter) -> Self {
        Self { acl_filter, ..self }
    }

    pub fn without_reserved(self) -> Self {
        Self {
            skips_reserved: true,
            ..self
        }
    }

    pub fn names(&self) -> &BTreeSet<Arc<str>> {
        &self.names
    }

    pub fn has_pattern(&self) -> bool {
        self.takes_all || self.pattern.is_some()
    }

    pub fn matches(&self, name: &str) -> bool {
        let takes = |pattern: &Option<Pattern>| {
            pattern
                .as_ref()
                .is_some_and(|pattern| pattern.matches(name))
        };
        if self.names.contains(name) {
            return self.acl_filter.admits(name);
        }
        (self.takes_all || takes(&self.pattern) && !takes(&self.exclude)) && self.may_take(name)
    }

    /// Advice for a pattern that would take more of `names` as a shell glob, or in librdkafka.
    pub fn advice<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Option<Problem> {
        let pattern = self.pattern.as_ref()?;
        let source = &pattern.source;
        let mut names = names.filter(|name| self.may_take(name));
        if let Some(example) = names.clone().find(|name| pattern.matches_only_start(name)) {
            return Some(Reason::PatternMatchesInPart.because(format!(
                "the pattern `{source}` must match a whole name, so unlike in librdkafka it does \
                 not take {example}. Did you mean `{source}.*`?"
            )));
        }
        let glob = glob::Pattern::new(source).ok()?;
        if names.clone().any(|name| pattern.matches(name)) {
            return None;
        }
        let example = names.find(|name| glob.matches(name))?;
        Some(Reason::PatternLooksLikeGlob.because(format!(
            "the pattern `{source}` is a regular expression and matches nothing; as a shell glob it \
             would match {example}. Did you mean `{}`?",
            glob_as_regex(source),
        )))
    }

    /// A misspelt pattern would otherwise wait in silence.
    pub fn warn_if_none_matches(&self, names: &[Arc<str>]) -> Option<Problem> {
        let pattern = self.pattern.as_ref()?;
        (!names.iter().any(|name| pattern.matches(name))).then(|| {
            Reason::PatternMatchesNothing.because(format!(
                "the pattern `{}` matches no topic yet; one that is created later is read from its \
                 first record",
                pattern.source
            ))
        })
    }

    fn may_take(&self, name: &str) -> bool {
        (self.include_internal || !name.starts_with("__"))
            && !(self.skips_reserved && reserved_topic::is_reserved(name))
            && self.acl_filter.admits(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::limits;

    fn pattern(source: &str) -> Result<Filter, Problem> {
        Filter::new("topics", BTreeSet::new(), source, "", false)
    }

    #[test]
    fn a_pattern_matches_the_whole_name() {
        let filter = pattern("test.*|orders").unwrap();
        assert!(filter.matches("test888") && filter.matches("orders"));
        assert!(!filter.matches("yu-test") && !filter.matches("orders2"));
    }

    #[test]
    fn names_pass_the_exclusion_and_the_rule_for_internal_topics() {
        let names = ["a-dlq".into(), "__named".into()].into();
        let filter = Filter::new("topics", names, ".*", ".*-dlq", false).unwrap();
        assert!(filter.matches("a-dlq") && filter.matches("__named") && filter.matches("b"));
        assert!(!filter.matches("b-dlq") && !filter.matches("__consumer_offsets"));
    }

    #[test]
    fn an_acl_filter_hides_names_from_matches_and_from_advice() {
        let filter = pattern("test*")
            .unwrap()
            .within(AclFilter::new(|name| name != "test888"));
        assert_eq!(filter.advice(["test888"].into_iter()), None);
        let filter = Filter::all(false).within(AclFilter::new(|name| name == "a"));
        assert!(filter.matches("a") && !filter.matches("b"));
    }

    #[test]
    fn a_glob_is_refused_with_its_translation() {
        let problem = pattern("*test").unwrap_err();
        assert_eq!(problem.field.as_deref(), Some("topics.pattern"));
        assert!(problem.message.ends_with("Did you mean `.*test`?"));
    }

    #[test]
    fn a_pattern_cannot_break_out_of_its_anchors_or_grow_without_bound() {
        assert!(pattern("a)|(b").is_err());
        assert!(pattern("((a{1000}){1000}){1000}").is_err());
        assert!(pattern(&"a".repeat(limits::PATTERN_BYTES + 1)).is_err());
    }

    #[test]
    fn glob_advice_comes_only_when_the_pattern_takes_nothing() {
        let filter = pattern("test*").unwrap();
        let advice = |names: &[&'static str]| filter.advice(names.iter().copied());
        assert!(advice(&["test888"]).unwrap().message.contains("`test.*`"));
        assert_eq!(advice(&["test888", "test"]), None);
        assert_eq!(advice(&["other"]), None);
    }

    #[test]
    fn librdkafkas_pattern_gets_advice_where_it_would_take_more() {
        let names = ["orders", "orders.eu"];
        let advice = |source| pattern(source).unwrap().advice(names.into_iter());
        assert!(advice("^orders").unwrap().message.contains("`^orders.*`"));
        assert_eq!(
            ["^orders$", "^orders.*", "orders"].map(advice),
            [None, None, None]
        );
    }
}
