//! Picks topics or groups by name and by pattern.

use std::{collections::BTreeSet, sync::Arc};

use regex::{Regex, RegexBuilder};

use super::{Problem, limits};

#[derive(Clone, Debug)]
pub struct Filter {
    names: BTreeSet<Arc<str>>,
    pattern: Option<Pattern>,
    exclude: Option<Pattern>,
    include_internal: bool,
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
        })
    }

    pub fn of_names(names: BTreeSet<Arc<str>>) -> Self {
        Self {
            names,
            pattern: None,
            exclude: None,
            include_internal: false,
        }
    }

    pub fn names(&self) -> &BTreeSet<Arc<str>> {
        &self.names
    }

    pub fn has_pattern(&self) -> bool {
        self.pattern.is_some()
    }

    pub fn matches(&self, name: &str) -> bool {
        let takes = |pattern: &Option<Pattern>| pattern.as_ref().is_some_and(|p| p.matches(name));
        self.names.contains(name)
            || (self.may_take(name) && takes(&self.pattern) && !takes(&self.exclude))
    }

    /// Advice for a pattern that matches none of `names`, though as a shell glob it would.
    pub fn glob_advice<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> Option<String> {
        let pattern = self.pattern.as_ref()?;
        let glob = glob::Pattern::new(&pattern.source).ok()?;
        let mut names = names.filter(|name| self.may_take(name));
        if names.clone().any(|name| pattern.matches(name)) {
            return None;
        }
        let example = names.find(|name| glob.matches(name))?;
        Some(format!(
            "the pattern `{}` is a regular expression and matches nothing; as a shell glob it \
             would match {example}. Did you mean `{}`?",
            pattern.source,
            glob_as_regex(&pattern.source),
        ))
    }

    fn may_take(&self, name: &str) -> bool {
        self.include_internal || !name.starts_with("__")
    }
}

/// A regular expression that must match a whole name.
#[derive(Clone, Debug)]
struct Pattern {
    source: String,
    whole: Regex,
}

impl Pattern {
    fn new(field: &str, source: &str) -> Result<Option<Self>, Problem> {
        if source.is_empty() {
            return Ok(None);
        }
        if source.len() > limits::PATTERN_BYTES {
            let fault = format!("a pattern has at most {} bytes", limits::PATTERN_BYTES);
            return Err(Problem::invalid(field, fault));
        }
        // Alone first: `a)|(b` is an error, but would parse inside the anchoring group.
        compile(source)
            .and_then(|_| compile(&format!("^(?:{source})$")))
            .map(|whole| {
                let source = source.to_owned();
                Some(Self { source, whole })
            })
            .map_err(|error| Problem::invalid(field, explain(source, &error)))
    }

    fn matches(&self, name: &str) -> bool {
        self.whole.is_match(name)
    }
}

fn compile(source: &str) -> Result<Regex, regex::Error> {
    RegexBuilder::new(source)
        .size_limit(limits::COMPILED_PATTERN_BYTES)
        .build()
}

fn explain(source: &str, error: &regex::Error) -> String {
    // The message ends up in a gRPC trailer, where clients allow little room.
    const QUOTED_BYTES: usize = 200;
    let error = error.to_string();
    let cause = error.lines().last().unwrap_or_default();
    let cause = cause.trim_start_matches("error: ");
    if source.len() > QUOTED_BYTES {
        return format!("not a regular expression: {cause}");
    }
    let mut fault = format!("`{source}` is not a regular expression: {cause}");
    let suggestion = glob_as_regex(source);
    if source.starts_with(['*', '?']) && compile(&suggestion).is_ok() {
        fault += &format!(". Did you mean `{suggestion}`?");
    }
    fault
}

fn glob_as_regex(glob: &str) -> String {
    glob.replace('.', r"\.")
        .replace('*', ".*")
        .replace('?', ".")
}

#[cfg(test)]
mod tests {
    use super::*;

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
        let advice = |names: &[&'static str]| filter.glob_advice(names.iter().copied());
        assert!(advice(&["test888"]).unwrap().contains("`test.*`"));
        assert_eq!(advice(&["test888", "test"]), None);
        assert_eq!(advice(&["other"]), None);
    }
}
