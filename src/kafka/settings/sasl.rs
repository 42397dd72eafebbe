//! Turns the security protocol and the SASL settings into a way to authenticate.

use super::{
    jaas::{self, Jaas},
    msk, oauth,
    properties::{Property, RawProperties},
};
use crate::{files::Files, kafka::oauth::TokenSource};

const UNSUPPORTED: &str =
    "topicwire authenticates with mTLS, PLAIN, SCRAM, OAUTHBEARER or AWS_MSK_IAM";
const SECURE_PROTOCOLS: [&str; 3] = ["SSL", "SASL_SSL", "SASL_PLAINTEXT"];
/// These mean nothing on a plain connection.
const CREDENTIALS: [&str; 9] = [
    "sasl.jaas.",
    "sasl.mechanism",
    "sasl.password",
    "sasl.oauthbearer.",
    "ssl.truststore.location",
    "ssl.truststore.certificates",
    "ssl.keystore.location",
    "ssl.ca.",
    "ssl.certificate.",
];

/// Refuses to connect in plaintext by default where something shows that it was not meant.
pub fn check_protocol_is_set(bootstrap: &str, properties: &mut RawProperties) {
    if properties
        .value("security.protocol")
        .is_some_and(|protocol| !protocol.is_empty())
    {
        return;
    }
    let is_secure =
        |text: &str| SECURE_PROTOCOLS.contains(&&*text.trim_matches(['"', '\'']).to_uppercase());
    let is_sign = |key: &str, property: &Property| {
        is_secure(&property.value)
            || !property.value.is_empty() && CREDENTIALS.iter().any(|start| key.starts_with(start))
    };
    let why = "security.protocol is not set, so topicwire would connect in plaintext; set it, to PLAINTEXT if that is meant";
    if let Some(property) = properties.find(is_sign) {
        properties.refuse(&property, why);
    } else if bootstrap
        .split_once("://")
        .is_some_and(|(scheme, _)| is_secure(scheme))
    {
        properties.errors.push(format!("{bootstrap}: {why}"));
    }
}

/// Returns where tokens come from, if they are to be fetched.
pub fn translate(
    bootstrap: &str,
    properties: &mut RawProperties,
    files: &mut Files,
) -> Option<TokenSource> {
    let protocol = properties.take_set("security.protocol");
    let mechanism = properties.take_set("sasl.mechanism");
    let property = properties.take_set("sasl.jaas.config");
    let mut jaas = Jaas::default();
    if let Some(property) = &property {
        match jaas::parse(&property.value) {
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
    let is_iam = |key| {
        (properties.value(key))
            .is_some_and(|handler| jaas::simple_name(handler) == msk::OAUTH_HANDLER)
    };
    let is_iam =
        name == "AWS_MSK_IAM" || name == "OAUTHBEARER" && msk::HANDLER_KEYS.into_iter().any(is_iam);
    // MSK takes both mechanisms on one port.
    properties.set("sasl.mechanism", if is_iam { "OAUTHBEARER" } else { &name });
    let outcome = match name.as_str() {
        _ if is_iam => msk::translate(bootstrap, properties, &mut jaas).map(Some),
        "GSSAPI" => Err(format!("Kerberos is not supported; {UNSUPPORTED}")),
        "PLAIN" | "SCRAM-SHA-256" | "SCRAM-SHA-512" => {
            password(properties, &mut jaas).map(|()| None)
        }
        "OAUTHBEARER" => oauth::translate(properties, files, &mut jaas),
        _ => Err(format!("it is not supported; {UNSUPPORTED}")),
    };
    let source = outcome
        .map_err(|why| properties.refuse(&mechanism, why))
        .ok()?;
    if let Some(property) = property {
        for option in jaas.options.keys() {
            properties.remark(
                &property,
                format!("has the option {option}, which is ignored"),
            );
        }
    }
    source
}

fn password(properties: &mut RawProperties, jaas: &mut Jaas) -> Result<(), String> {
    if !matches!(&*jaas.module, "" | "PlainLoginModule" | "ScramLoginModule") {
        return Err(format!("it cannot use the login module {}", jaas.module));
    } else if (jaas.take(&["tokenauth"])).is_some_and(|value| value.eq_ignore_ascii_case("true")) {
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
