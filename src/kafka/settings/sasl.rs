//! Turns JAAS entries and OAuth settings into a way to authenticate.

use std::{collections::BTreeMap, path::Path};

use regex::Regex;

use super::properties::{Property, RawProperties};
use crate::{files::Files, kafka::oauth::Client};

const UNSUPPORTED: &str = "topicwire authenticates with mTLS, PLAIN, SCRAM or OAUTHBEARER";

/// One login module's name, without its package, and its options.
#[derive(Default)]
struct Jaas {
    module: String,
    options: BTreeMap<String, String>,
}

/// Returns the OAuth client, if tokens are to be fetched.
pub fn translate(properties: &mut RawProperties, files: &mut Files) -> Option<Client> {
    let protocol = properties.take_set("security.protocol");
    let mechanism = properties.take_set("sasl.mechanism");
    let property = properties.take_set("sasl.jaas.config");
    let mut jaas = Jaas::default();
    if let Some(property) = &property {
        match parse(&property.value) {
            Some(parsed) => jaas = parsed,
            None => properties.refuse(property, r#"expected: MODULE required NAME="VALUE" ...;"#),
        }
    }
    let name = protocol
        .as_ref()
        .map_or("PLAINTEXT".into(), |protocol| protocol.value.to_uppercase());
    let protocol = match (protocol, name.as_str()) {
        (Some(protocol), "SASL_SSL" | "SASL_PLAINTEXT") => protocol,
        (_, "PLAINTEXT" | "SSL") | (None, _) => {
            properties.set("security.protocol", &name);
            for unused in mechanism.iter().chain(&property) {
                properties.ignore(
                    unused,
                    "security.protocol is not SASL_SSL or SASL_PLAINTEXT",
                );
            }
            return None;
        }
        (Some(protocol), _) => {
            properties.refuse(
                &protocol,
                "expected PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL",
            );
            return None;
        }
    };
    properties.set("security.protocol", name);
    let Some(mechanism) = mechanism else {
        let why = "without sasl.mechanism it means Kerberos, which is not supported";
        properties.refuse(&protocol, format!("{why}; {UNSUPPORTED}"));
        return None;
    };
    let name = mechanism.value.to_uppercase();
    properties.set("sasl.mechanism", &name);
    let handler = properties.value("sasl.client.callback.handler.class");
    let is_iam =
        name == "AWS_MSK_IAM" || handler.is_some_and(|handler| handler.contains(".msk.auth.iam."));
    let outcome = match name.as_str() {
        _ if is_iam => Err(format!("MSK IAM is not supported; {UNSUPPORTED}")),
        "GSSAPI" => Err(format!("Kerberos is not supported; {UNSUPPORTED}")),
        "PLAIN" | "SCRAM-SHA-256" | "SCRAM-SHA-512" => password(properties, jaas).map(|()| None),
        "OAUTHBEARER" => oauth(properties, files, jaas),
        _ => Err(format!("it is not supported; {UNSUPPORTED}")),
    };
    outcome
        .map_err(|why| properties.refuse(&mechanism, why))
        .ok()?
}

fn parse(text: &str) -> Option<Jaas> {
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

fn password(properties: &mut RawProperties, mut jaas: Jaas) -> Result<(), String> {
    if !matches!(&*jaas.module, "" | "PlainLoginModule" | "ScramLoginModule") {
        return Err(format!("it cannot use the login module {}", jaas.module));
    } else if jaas.options.contains_key("tokenauth") {
        return Err(format!(
            "delegation tokens are not supported; {UNSUPPORTED}"
        ));
    }
    for option in ["username", "password"] {
        let key = format!("sasl.{option}");
        let given = properties.take_set(&key).map(|property| property.value);
        let missing = || format!("it needs a {option}, in sasl.jaas.config or {key}");
        let value = given.or(jaas.options.remove(option)).ok_or_else(missing)?;
        properties.set(&key, value);
    }
    Ok(())
}

fn oauth(
    properties: &mut RawProperties,
    files: &mut Files,
    mut jaas: Jaas,
) -> Result<Option<Client>, String> {
    if properties.value("enable.sasl.oauthbearer.unsecure.jwt") == Some("true") {
        return Ok(None);
    }
    properties.take("sasl.login.callback.handler.class");
    properties.take("sasl.oauthbearer.method");
    // Each has a setting of its own, and a JAAS option in Kafka's client and in Strimzi's.
    let mut setting = |key: &str, options: &[&str]| {
        let given = properties.take_set(&format!("sasl.oauthbearer.{key}"));
        let option = options.iter().find_map(|name| jaas.options.remove(*name));
        let missing =
            || format!("it needs sasl.oauthbearer.{key}, or the same in sasl.jaas.config");
        given
            .map(|given| given.value)
            .or(option)
            .ok_or_else(missing)
    };
    let grant = setting("grant.type", &[]);
    let url = setting("token.endpoint.url", &["oauth.token.endpoint.uri"]);
    let id = setting("client.id", &["clientId", "oauth.client.id"]);
    let secret = setting("client.secret", &["clientSecret", "oauth.client.secret"]);
    let scope = setting("scope", &["scope", "oauth.scope"]).ok();
    let listed = setting("extensions", &[]).unwrap_or_default();
    let audience = jaas.options.remove("oauth.audience");
    let url = url?;
    let id = id?;
    let secret = secret?;
    if grant.is_ok_and(|grant| grant != "client_credentials") {
        return Err("only the grant type client_credentials is supported".into());
    } else if !url.starts_with("https://") && !url.starts_with("http://") {
        return Err("the token endpoint must be an https or http URL".into());
    }
    let listed = listed.split(',').filter_map(|pair| pair.split_once('='));
    let options = jaas.options.iter();
    let options =
        options.filter_map(|(key, value)| Some((key.strip_prefix("extension_")?, &**value)));
    let extensions = listed.chain(options).flat_map(|(key, value)| [key, value]);
    Ok(Some(Client {
        extensions: extensions
            .map(|extension| extension.trim().to_owned())
            .collect(),
        authorities: authorities(properties, files),
        url,
        id,
        secret,
        scope,
        audience,
    }))
}

/// Beside the system's, the token endpoint may have the brokers' CAs, or its own.
fn authorities(properties: &mut RawProperties, files: &mut Files) -> String {
    let mut all = Vec::from_iter(properties.translated.get("ssl.ca.pem").cloned());
    all.extend(
        properties
            .take("https.ca.pem")
            .map(|property| property.value),
    );
    let is_file = |property: &Property| property.value != "probe";
    if let Some(property) = properties.take_set("https.ca.location").filter(is_file) {
        match files.text(Path::new(&property.value)) {
            Ok(text) => all.push(text),
            Err(why) => properties.refuse(&property, why),
        }
    }
    all.join("\n")
}
