//! Reads `sasl.jaas.config`.

use std::collections::BTreeMap;

use regex::Regex;

/// One login module's name, without its package, and the options that are yet to be taken.
#[derive(Default)]
pub struct Jaas {
    pub module: String,
    pub options: BTreeMap<String, String>,
}

impl Jaas {
    /// Takes them all, and returns the first that is not empty.
    pub fn take(&mut self, names: &[&str]) -> Option<String> {
        let values = Vec::from_iter(names.iter().filter_map(|name| self.options.remove(*name)));
        values.into_iter().find(|value| !value.is_empty())
    }

    /// Takes the options that have one of `prefixes`, which they lose.
    pub fn take_under(&mut self, prefixes: &[&str]) -> Vec<(String, String)> {
        let bare = |name: &str| {
            prefixes
                .iter()
                .find_map(|prefix| Some(name.strip_prefix(prefix)?.to_owned()))
        };
        let taken = self.options.extract_if(.., |name, _| bare(name).is_some());
        taken
            .filter_map(|(name, value)| Some((bare(&name)?, value)))
            .collect()
    }
}

/// A class's name without its package.
pub fn simple_name(class: &str) -> &str {
    class.rsplit('.').next().unwrap_or(class)
}

pub fn parse(text: &str) -> Option<Jaas> {
    const VALUE: &str = r#""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s;"']+"#;
    let option = format!(r"([\w.-]+)\s*=\s*({VALUE})");
    let flag = "(?i:required|requisite|sufficient|optional)";
    let whole = format!(r"^(?:[\w$]+\.)*([\w$]+)\s+{flag}((?:\s*{option})*)\s*;?$");
    let whole = Regex::new(&whole).ok()?.captures(text)?;
    let option = Regex::new(&option).ok()?;
    let escape = Regex::new(r"\\(.)").ok()?;
    let options = option.captures_iter(&whole[2]).map(|option| {
        let value = match option[2].strip_prefix(['"', '\'']) {
            Some(quoted) => escape
                .replace_all(&quoted[..quoted.len() - 1], "$1")
                .into_owned(),
            None => option[2].to_owned(),
        };
        (option[1].to_owned(), value)
    });
    Some(Jaas {
        module: whole[1].to_owned(),
        options: options.collect(),
    })
}
