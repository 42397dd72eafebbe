//! Gives the settings of a Spring Boot application the names that its Kafka clients would get.

use super::properties::RawProperties;

const PREFIX: &str = "spring.kafka.";
/// Spring takes a name in any case, with or without dashes.
const NAMES: [(&str, &str); 13] = [
    ("bootstrapservers", "bootstrap.servers"),
    ("clientid", "client.id"),
    ("security.protocol", "security.protocol"),
    ("ssl.keypassword", "ssl.key.password"),
    (
        "ssl.keystorecertificatechain",
        "ssl.keystore.certificate.chain",
    ),
    ("ssl.keystorekey", "ssl.keystore.key"),
    ("ssl.keystorelocation", "ssl.keystore.location"),
    ("ssl.keystorepassword", "ssl.keystore.password"),
    ("ssl.keystoretype", "ssl.keystore.type"),
    ("ssl.truststorecertificates", "ssl.truststore.certificates"),
    ("ssl.truststorelocation", "ssl.truststore.location"),
    ("ssl.truststorepassword", "ssl.truststore.password"),
    ("ssl.truststoretype", "ssl.truststore.type"),
];

pub fn translate(properties: &mut RawProperties) {
    let mut rest = Vec::new();
    for (key, mut property) in properties.split_off(PREFIX, &[]).take_rest() {
        let relaxed = key.replace(['-', '_'], "").to_lowercase();
        let in_brackets = || key.strip_prefix("properties[")?.strip_suffix(']');
        let known = || Some(NAMES.iter().find(|(name, _)| *name == relaxed)?.1);
        let Some(name) = key
            .strip_prefix("properties.")
            .or_else(in_brackets)
            .or_else(known)
        else {
            rest.push((relaxed, property));
            continue;
        };
        if property.value.contains("${") || property.value.starts_with("classpath:") {
            properties.refuse(
                &property,
                "only Spring can resolve its placeholders and its class path; write the value",
            );
        } else if name.ends_with("store.location") {
            let path = property
                .value
                .strip_prefix("file://")
                .or(property.value.strip_prefix("file:"));
            property.value = path.unwrap_or(&property.value).into();
        }
        properties.put(name, property);
    }
    for (key, property) in rest {
        let is_for_one_client =
            |name, key_there| key.ends_with(name) && properties.value(key_there).is_none();
        if key == "ssl.bundle"
            || is_for_one_client("security.protocol", "security.protocol")
            || is_for_one_client("bootstrapservers", "bootstrap.servers")
        {
            let why =
                "of Spring's settings, topicwire reads only those for all clients, and no bundles";
            properties.refuse(
                &property,
                format!("{why}; move it under {PREFIX}properties"),
            );
        } else {
            properties.ignore(&property, "it is for Spring's own clients");
        }
    }
}
