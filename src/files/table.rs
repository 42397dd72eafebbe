//! Reads a TOML file of one kind of table, and goes on after a mistake so as to report them all.

use std::{collections::BTreeMap, fmt::Display, path::Path, time::Duration};

use itertools::Itertools;
use jiff::Timestamp;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{ConfigErrors, Files};
use crate::model::{Names, Pattern, glob_as_regex, parse_duration, topic_name};

const VERSION: &str = "1";

struct Source<'a> {
    path: &'a Path,
    /// Where each line break is.
    breaks: Vec<usize>,
}

impl Source<'_> {
    fn line(&self, at: usize) -> usize {
        self.breaks.partition_point(|&line_break| line_break < at) + 1
    }

    /// Never quotes the line, which may hold a secret that was pasted by mistake.
    fn config_error(&self, at: usize, fault: impl Display) -> String {
        format!("{}:{}: {fault}", self.path.display(), self.line(at))
    }
}

/// Keys are taken from it as they are read, and any that is left is a mistake.
pub struct Table<'a> {
    source: &'a Source<'a>,
    at: usize,
    keys: BTreeMap<&'a str, &'a Spanned<DeValue<'a>>>,
    known: Vec<&'static str>,
    errors: ConfigErrors,
}

/// The file has `version = 1`, and any number of `[[name]]` tables.
pub fn read<T>(
    files: &mut Files,
    path: &Path,
    name: &'static str,
    mut convert: impl FnMut(&mut Table) -> T,
) -> Result<Vec<T>, ConfigErrors> {
    let text = files.text(path).map_err(|error| vec![error])?;
    let breaks = text.match_indices('\n').map(|found| found.0).collect();
    let source = Source { path, breaks };
    let root = DeTable::parse(&text).map_err(|error| {
        vec![source.config_error(error.span().map_or(0, |span| span.start), error.message())]
    })?;
    let mut root = Table::new(&source, 0, root.get_ref());
    let version = root
        .take("version")
        .and_then(|value| value.get_ref().as_integer());
    if version.is_none_or(|version| version.as_str() != VERSION) {
        root.refuse(
            "version",
            format!("the file must begin with `version = {VERSION}`"),
        );
    }
    let mut items = Vec::new();
    for value in root.take(name).map_or(&[][..], one_or_many) {
        let Some(keys) = value.get_ref().as_table() else {
            root.refuse(name, format!("expected tables, each under [[{name}]]"));
            continue;
        };
        let mut table = Table::new(&source, value.span().start, keys);
        items.push(convert(&mut table));
        root.errors.extend(table.finish());
    }
    let errors = root.finish();
    if errors.is_empty() {
        Ok(items)
    } else {
        Err(errors)
    }
}

fn one_or_many<'a>(value: &'a Spanned<DeValue<'a>>) -> &'a [Spanned<DeValue<'a>>] {
    value
        .get_ref()
        .as_array()
        .map_or(std::slice::from_ref(value), |array| array)
}

impl<'a> Table<'a> {
    fn new(source: &'a Source<'a>, at: usize, keys: &'a DeTable<'a>) -> Self {
        let keys = keys.iter().map(|(key, value)| (&**key.get_ref(), value));
        Self {
            source,
            at,
            keys: keys.collect(),
            known: Vec::new(),
            errors: Vec::new(),
        }
    }

    fn take(&mut self, key: &'static str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.known.push(key);
        self.keys.get(key).copied()
    }

    pub fn line(&self) -> usize {
        self.source.line(self.at)
    }

    pub fn has_errors(&self) -> bool {
        !self.errors.is_empty()
    }

    pub fn has(&self, key: &str) -> bool {
        self.keys.contains_key(key)
    }

    pub fn refuse(&mut self, key: &str, why: impl Display) {
        let at = self
            .keys
            .get(key)
            .map_or(self.at, |value| value.span().start);
        self.errors
            .push(self.source.config_error(at, format!("{key}: {why}")));
    }

    pub fn text(&mut self, key: &'static str) -> Option<&'a str> {
        let text = self.take(key)?.get_ref().as_str();
        text.or_else(|| {
            self.refuse(key, "expected text in quotes");
            None
        })
    }

    /// One text counts as a list of one.
    pub fn texts(&mut self, key: &'static str) -> Vec<&'a str> {
        let values = self.take(key).map_or(&[][..], one_or_many);
        let texts = Vec::from_iter(values.iter().filter_map(|value| value.get_ref().as_str()));
        if texts.len() < values.len() {
            self.refuse(key, r#"expected a list such as ["a", "b"]"#);
        }
        texts
    }

    pub fn count(&mut self, key: &'static str) -> Option<usize> {
        let integer = self.take(key)?.get_ref().as_integer();
        let count = integer
            .and_then(|integer| usize::from_str_radix(integer.as_str(), integer.radix()).ok());
        count.filter(|&count| count > 0).or_else(|| {
            self.refuse(key, "expected a whole number above zero, without quotes");
            None
        })
    }

    pub fn duration(&mut self, key: &'static str) -> Option<Duration> {
        let text = self.take(key)?.get_ref().as_str();
        let duration = text.ok_or(r#"expected a duration in quotes, such as "10m""#);
        (duration.and_then(parse_duration))
            .map_err(|fault| self.refuse(key, fault))
            .ok()
    }

    /// With or without quotes.
    pub fn time(&mut self, key: &'static str) -> Option<Timestamp> {
        let value = self.take(key)?.get_ref();
        let text =
            (value.as_str().map(str::to_owned)).or(value.as_datetime().map(ToString::to_string));
        text.and_then(|text| text.trim().parse().ok()).or_else(|| {
            self.refuse(
                key,
                "expected a date, a time and its zone, such as 2027-01-31T08:00:00Z",
            );
            None
        })
    }

    pub fn topics(&mut self, list_key: &'static str, pattern_key: &'static str) -> Names {
        let topics = self.names(list_key, pattern_key);
        let plain = topics.listed.iter().filter(|topic| !topic.contains('*'));
        self.check_topics(list_key, plain.map(String::as_str));
        topics
    }

    pub fn check_topics<'n>(&mut self, key: &str, topics: impl Iterator<Item = &'n str>) {
        for problem in topics.filter_map(|topic| topic_name("", topic).err()) {
            self.refuse(key, problem.message.trim_start_matches(": "));
        }
    }

    pub fn names(&mut self, list_key: &'static str, pattern_key: &'static str) -> Names {
        let listed = self.texts(list_key);
        // A certificate's own name may begin with a star.
        for name in listed
            .iter()
            .filter(|name| name.contains('*') && !name.starts_with("cert:*."))
        {
            self.refuse(
                list_key,
                format!("the star in {name:?} is no wildcard; use `{pattern_key}`"),
            );
        }
        let source = self.text(pattern_key).unwrap_or_default();
        let pattern = Pattern::new("", source)
            .map_err(|problem| self.refuse(pattern_key, problem.message.trim_start_matches(": ")));
        let is_glob = |(before, c): (char, char)| {
            c == '*' && (before.is_alphanumeric() || "-_:/".contains(before))
        };
        let without_classes = [r"\d", r"\w", r"\s", r"\S"]
            .iter()
            .fold(source.to_owned(), |text, class| text.replace(class, "."));
        if without_classes.chars().tuple_windows().any(is_glob) {
            let meant = glob_as_regex(source);
            self.refuse(pattern_key, format!("it is a regular expression, where a star repeats one character. Did you mean `{meant}`?"));
        }
        Names {
            listed: listed.into_iter().map(str::to_owned).collect(),
            pattern: pattern.ok().flatten(),
        }
    }

    fn finish(mut self) -> ConfigErrors {
        let unknown = self.keys.keys().filter(|key| !self.known.contains(key));
        for key in Vec::from_iter(unknown.copied()) {
            self.refuse(
                key,
                format!("unknown key; expected {}", self.known.join(", ")),
            );
        }
        self.errors
    }
}
