//! The operator's Kafka settings as written, from a properties file and from `-X`.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf};

use java_properties::{LineContent, PropertiesIter};

use crate::files::{ConfigErrors, Files};

/// Only librdkafka has these keys, and its files have no escapes, so the values are taken as written.
const VERBATIM: [&str; 3] = [
    "sasl.username",
    "sasl.password",
    "sasl.oauthbearer.client.secret",
];
const AMBIGUOUS: &str = "it ends with a backslash, which may continue the line; give it with -X";
const BAD_ESCAPE: &str = r"a \u escape is malformed; write a backslash as \\";

/// Where the settings come from.
#[derive(Clone, Default)]
pub struct Sources {
    /// Overrides the file's `bootstrap.servers`.
    pub bootstrap: Option<String>,
    /// Overrides the file's URL of the schema registry.
    pub schema_registry: Option<String>,
    pub file: Option<PathBuf>,
    /// Lines of `KEY=VALUE`, which win over the file.
    pub flags: Vec<String>,
}

#[derive(Clone)]
pub struct Property {
    pub key: String,
    pub value: String,
    /// `FILE:LINE`. Unset for `-X`.
    location: Option<String>,
}

impl Property {
    pub fn is_flag(&self) -> bool {
        self.location.is_none()
    }

    fn name(&self) -> String {
        // A stray line of a secret parses as a key, so only a plausible key is quoted.
        let is_plain = |c| matches!(c, 'a'..='z' | '0'..='9' | '.' | '_' | '-');
        let looks_like_key = self.key.contains('.') && self.key.chars().all(is_plain);
        match &self.location {
            None => format!("-X {}", self.key),
            Some(location) if looks_like_key || matches!(&*self.key, "acks" | "retries") => {
                format!("{location}: {}", self.key)
            }
            Some(location) => format!("{location}: this line"),
        }
    }
}

/// The settings that are still to be translated. Each translator removes the entries that it knows.
#[derive(Default)]
pub struct RawProperties {
    entries: BTreeMap<String, Property>,
    /// The translated settings, under librdkafka's keys.
    pub translated: BTreeMap<String, String>,
    pub errors: ConfigErrors,
    pub ignored: Vec<String>,
}

impl RawProperties {
    pub fn read(sources: &Sources, files: &mut Files) -> Self {
        let mut properties = Self::default();
        if let Some(path) = &sources.file {
            match files.text(path) {
                Ok(text) => properties.parse(&path.display().to_string(), &text),
                Err(config_error) => properties.errors.push(config_error),
            }
        }
        let lines = sources.flags.iter().flat_map(|flag| flag.lines());
        for (number, line) in (1..).zip(lines.filter(|line| !line.trim().is_empty())) {
            match line.split_once('=') {
                Some((key, value)) => properties.add(key, value, None),
                None => properties
                    .errors
                    .push(format!("-X number {number}: expected KEY=VALUE")),
            }
        }
        properties
    }

    /// The parser handles all of Java's format. It cannot leave a value unescaped, and it rejects a
    /// comment such as `# C:\users`, so those two cases are decided by the line as it was written.
    pub fn parse(&mut self, file: &str, text: &str) {
        let text = text.replace("\r\n", "\n");
        let lines = Vec::from_iter(text.split(['\n', '\r']));
        for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
            let (number, content) = match line {
                Ok(line) => (line.line_number(), Some(line.consume_content())),
                Err(error) => (error.line_number().unwrap_or(1), None),
            };
            let location = format!("{file}:{number}");
            let written = lines.get(number - 1).map_or("", |line| line.trim_start());
            match (written.split_once('='), content) {
                (Some((key, value)), _) if VERBATIM.contains(&key.trim()) => {
                    if value.ends_with('\\') {
                        self.errors
                            .push(format!("{location}: {}: {AMBIGUOUS}", key.trim()));
                    }
                    self.add(key, value, Some(location));
                }
                (_, Some(LineContent::KVPair(key, value))) => {
                    self.add(&key, &value, Some(location))
                }
                (_, None) if !written.starts_with(['#', '!']) => {
                    self.errors.push(format!("{location}: {BAD_ESCAPE}"));
                }
                _ => {}
            }
        }
    }

    pub fn add(&mut self, key: &str, value: &str, location: Option<String>) {
        let property = Property {
            key: key.trim().to_owned(),
            value: value.trim().to_owned(),
            location,
        };
        if [key, value]
            .iter()
            .any(|text| text.contains(['\u{fffd}', '\0']))
        {
            self.refuse(&property, "it is not UTF-8 text; save the file as UTF-8");
        } else {
            self.entries
                .insert(main_name(&property.key).to_owned(), property);
        }
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.entries.get(key).map(|entry| entry.value.as_str())
    }

    pub fn find(&self, is_wanted: impl Fn(&str, &Property) -> bool) -> Option<Property> {
        let mut entries = self.entries.iter();
        Some(
            entries
                .find(|(key, property)| is_wanted(key, property))?
                .1
                .clone(),
        )
    }

    /// Files a property under another key than it was written with, unless that key is set already.
    pub fn put(&mut self, key: &str, property: Property) {
        self.entries
            .entry(main_name(key).into())
            .or_insert(property);
    }

    pub fn take(&mut self, key: &str) -> Option<Property> {
        self.entries.remove(key)
    }

    /// Java takes an empty value for none.
    pub fn take_set(&mut self, key: &str) -> Option<Property> {
        self.take(key).filter(|property| !property.value.is_empty())
    }

    /// Takes the entries under `prefix`, which they lose, and those under `others`.
    pub fn split_off(&mut self, prefix: &str, others: &[&str]) -> Self {
        let is_taken = |key: &String, _: &mut Property| {
            key.starts_with(prefix) || others.iter().any(|other| key.starts_with(other))
        };
        let bare = |(key, property): (String, _)| (key.replacen(prefix, "", 1), property);
        Self {
            entries: self.entries.extract_if(.., is_taken).map(bare).collect(),
            ..Self::default()
        }
    }

    pub fn take_rest(&mut self) -> BTreeMap<String, Property> {
        std::mem::take(&mut self.entries)
    }

    pub fn set(&mut self, key: &str, value: impl Into<String>) {
        self.translated.insert(key.to_owned(), value.into());
    }

    pub fn refuse(&mut self, property: &Property, why: impl Display) {
        self.errors.push(format!("{}: {why}", property.name()));
    }

    pub fn ignore(&mut self, property: &Property, why: &str) {
        self.remark(property, format!("is ignored: {why}"));
    }

    pub fn remark(&mut self, property: &Property, predicate: impl Display) {
        (self.ignored).push(format!("{} {predicate}", property.name()));
    }
}

/// Maps Java's names and librdkafka's aliases to one key. Settings reach librdkafka in no fixed order,
/// so our default could otherwise overwrite a value that was given under an alias.
fn main_name(key: &str) -> &str {
    match key {
        "max.request.size" => "message.max.bytes",
        "delivery.timeout.ms" => "message.timeout.ms",
        "fetch.max.wait.ms" => "fetch.wait.max.ms",
        "max.in.flight" => "max.in.flight.requests.per.connection",
        "message.send.max.retries" => "retries",
        "metadata.broker.list" => "bootstrap.servers",
        "queue.buffering.max.ms" => "linger.ms",
        "receive.buffer.bytes" => "socket.receive.buffer.bytes",
        "sasl.mechanisms" => "sasl.mechanism",
        "sasl.oauthbearer.client.credentials.client.id" => "sasl.oauthbearer.client.id",
        "sasl.oauthbearer.client.credentials.client.secret" => "sasl.oauthbearer.client.secret",
        "send.buffer.bytes" => "socket.send.buffer.bytes",
        _ => key,
    }
}
