//! The operator's Kafka settings as written, from a properties file and from `-X`.

use std::{collections::BTreeMap, fmt::Display, path::PathBuf};

use java_properties::{LineContent, PropertiesIter};

use crate::files::{ConfigErrors, Files};

/// Only librdkafka has these, and its files know no escapes.
const VERBATIM: [&str; 3] = [
    "sasl.username",
    "sasl.password",
    "sasl.oauthbearer.client.secret",
];

/// Where the settings come from.
#[derive(Clone, Default)]
pub struct Sources {
    /// It wins over the file's.
    pub bootstrap: Option<String>,
    /// So does this.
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
        // A stray line of a secret parses as a key.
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

/// Entries are taken from it as they are translated.
#[derive(Default)]
pub struct RawProperties {
    entries: BTreeMap<String, Property>,
    /// In librdkafka's words.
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

    pub fn parse(&mut self, file: &str, text: &str) {
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        let lines = Vec::from_iter(text.lines());
        for line in PropertiesIter::new_with_encoding(text.as_bytes(), encoding_rs::UTF_8) {
            let (number, content) = match line {
                Ok(line) => (line.line_number(), line.consume_content()),
                Err(error) => {
                    let number = error.line_number().unwrap_or(1);
                    // The crate looks for escapes in comments too, which Java does not.
                    let written = lines.get(number - 1).map_or("", |line| line.trim_start());
                    if !written.starts_with(['#', '!']) {
                        let fault = r"a \u escape is malformed; write a backslash as \\";
                        self.errors.push(format!("{file}:{number}: {fault}"));
                    }
                    continue;
                }
            };
            let LineContent::KVPair(key, value) = content else {
                continue;
            };
            let location = format!("{file}:{number}");
            let written = lines.get(number - 1).and_then(|line| line.split_once('='));
            let verbatim = written.filter(|pair| VERBATIM.contains(&pair.0.trim()));
            if verbatim.is_some_and(|pair| pair.1.ends_with('\\')) {
                let fault =
                    "it ends with a backslash, which may continue the line; give it with -X";
                self.errors.push(format!("{location}: {key}: {fault}"));
            }
            self.add(&key, verbatim.map_or(&value, |pair| pair.1), Some(location));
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

    /// Under another key than it was written with, unless that key is set itself.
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

/// Java's names, and librdkafka's aliases: settings reach it in no fixed order, so an alias could
/// lose to our default.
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
