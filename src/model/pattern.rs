//! The one syntax of patterns, for topics, groups and callers.

use regex::{Regex, RegexBuilder};

use super::{Problem, limits};

/// A regular expression that must match a whole name.
#[derive(Clone, Debug)]
pub struct Pattern {
    pub source: String,
    whole: Regex,
    /// Set if it begins with `^`, as librdkafka's patterns do. Those need not match to the end.
    start: Option<Regex>,
}

impl Pattern {
    /// An empty source is no pattern.
    pub fn new(field: &str, source: &str) -> Result<Option<Self>, Problem> {
        if source.is_empty() {
            return Ok(None);
        }
        if source.len() > limits::PATTERN_BYTES {
            let fault = format!("a pattern has at most {} bytes", limits::PATTERN_BYTES);
            return Err(Problem::invalid(field, fault));
        }
        // Alone first: `a)|(b` is an error, but would parse inside the anchoring group.
        let both = |alone| {
            Ok(Some(Self {
                source: source.to_owned(),
                whole: compile(&format!("^(?:{source})$"))?,
                start: source.starts_with('^').then_some(alone),
            }))
        };
        compile(source)
            .and_then(both)
            .map_err(|error| Problem::invalid(field, explain(source, &error)))
    }

    pub fn matches(&self, name: &str) -> bool {
        self.whole.is_match(name)
    }

    pub fn matches_only_start(&self, name: &str) -> bool {
        (self.start.as_ref()).is_some_and(|start| start.is_match(name) && !self.matches(name))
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

pub fn glob_as_regex(glob: &str) -> String {
    glob.replace('.', r"\.")
        .replace('*', ".*")
        .replace('?', ".")
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.source == other.source
    }
}
