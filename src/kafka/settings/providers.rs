//! Resolves `${provider:path:key}`, for the config providers that come with Kafka.

use std::{collections::BTreeMap, path::Path};

use regex::{Captures, Regex};

use super::{jaas::simple_name, properties::RawProperties};
use crate::{files::Files, model::Pattern};

const KEY: &str = "config.providers";
const VARIABLE: &str = r"\$\{([\w.-]+):(?:([^}]*?):)?([^}]*)\}";

struct Provider {
    class: String,
    /// For the variables' names.
    allowed_names: Option<String>,
    allowed_paths: Option<String>,
}

pub fn resolve(properties: &mut RawProperties, files: &mut Files) {
    let Ok(variable) = Regex::new(VARIABLE) else {
        return;
    };
    let names = properties
        .take(KEY)
        .map(|property| property.value)
        .unwrap_or_default();
    let provider = |name: &str| {
        let mut setting = |key| Some(properties.take_set(&format!("{KEY}.{name}.{key}"))?.value);
        let provider = Provider {
            class: setting("class").unwrap_or_default(),
            allowed_names: setting("param.allowlist.pattern"),
            allowed_paths: setting("param.allowed.paths"),
        };
        (name.to_owned(), provider)
    };
    let providers = BTreeMap::from_iter(names.split(',').map(str::trim).map(provider));
    for (key, mut property) in properties.take_rest() {
        let resolved = variable.replace_all(&property.value, |found: &Captures| {
            let (name, path) = (&found[1], found.get(2).map_or("", |path| path.as_str()));
            let Some(provider) = providers.get(name) else {
                if matches!(name, "env" | "file") || !names.is_empty() {
                    properties.remark(
                        &property,
                        format!("is taken as written, since {KEY} does not list {name}"),
                    );
                }
                return found[0].to_owned();
            };
            let value = provider.get(name, path, &found[3], files);
            value
                .map_err(|why| properties.refuse(&property, why))
                .unwrap_or(found[0].into())
        });
        property.value = resolved.trim().into();
        properties.put(&key, property);
    }
}

impl Provider {
    fn get(&self, name: &str, path: &str, key: &str, files: &mut Files) -> Result<String, String> {
        match simple_name(&self.class) {
            "EnvVarConfigProvider" => {
                let allowed = Pattern::new(
                    "param.allowlist.pattern",
                    self.allowed_names.as_deref().unwrap_or(""),
                );
                if allowed
                    .map_err(|problem| problem.message)?
                    .is_some_and(|allowed| !allowed.matches(key))
                {
                    return Err(format!("the allowlist of the provider {name} lacks {key}"));
                }
                std::env::var(key).map_err(|_| format!("the environment has no variable {key}"))
            }
            "FileConfigProvider" => {
                let mut other = RawProperties::default();
                other.parse(path, &self.read(name, Path::new(path), files)?);
                let missing = format!("{path} has no key {key}");
                let value = other.find(|_, property| property.key == key);
                (value.map(|property| property.value)).ok_or(other.errors.pop().unwrap_or(missing))
            }
            "DirectoryConfigProvider" => self.read(name, &Path::new(path).join(key), files),
            "" => Err(format!("the provider {name} needs {KEY}.{name}.class")),
            class => Err(format!(
                "the provider {class} is not supported; topicwire has Kafka's EnvVarConfigProvider, \
                 FileConfigProvider and DirectoryConfigProvider"
            )),
        }
    }

    fn read(&self, name: &str, path: &Path, files: &mut Files) -> Result<String, String> {
        let goes_up = path
            .components()
            .any(|part| part == std::path::Component::ParentDir);
        let is_within = |list: &String| {
            !goes_up
                && list
                    .split(',')
                    .any(|folder| path.starts_with(folder.trim()))
        };
        match self.allowed_paths.as_ref().is_none_or(is_within) {
            true => files.text(path),
            false => Err(format!(
                "{} is outside the allowed paths of the provider {name}",
                path.display()
            )),
        }
    }
}
