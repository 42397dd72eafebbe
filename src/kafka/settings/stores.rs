//! Turns Java's trust and key stores into the PEM that librdkafka takes.

use std::path::Path;

use openssl::{pkcs12::Pkcs12, x509::X509};

use super::properties::{Property, RawProperties};
use crate::files::{Files, decode};

const JAVA_MAGIC: [&[u8]; 2] = [b"\xfe\xed\xfe\xed", b"\xce\xce\xce\xce"];

#[derive(Default)]
struct Store {
    certificates: String,
    key: String,
}

pub fn translate(properties: &mut RawProperties, files: &mut Files) {
    if let Some((property, store)) = open(properties, files, "ssl.truststore") {
        give(properties, &property, "ssl.ca.pem", store.certificates);
    }
    if let Some((property, store)) = open(properties, files, "ssl.keystore") {
        give(
            properties,
            &property,
            "ssl.certificate.pem",
            store.certificates,
        );
        give(properties, &property, "ssl.key.pem", store.key);
    }
    for (inline, in_file, ours) in [
        (
            "ssl.truststore.certificates",
            "ssl.ca.location",
            "ssl.ca.pem",
        ),
        (
            "ssl.keystore.certificate.chain",
            "ssl.certificate.location",
            "ssl.certificate.pem",
        ),
        ("ssl.keystore.key", "ssl.key.location", "ssl.key.pem"),
    ] {
        let part = |store: Store| {
            if ours == "ssl.key.pem" {
                store.key
            } else {
                store.certificates
            }
        };
        // librdkafka also takes a folder of CAs, or looks for the system's.
        let is_elsewhere = |location: &str| location == "probe" || Path::new(location).is_dir();
        if !properties.value(in_file).is_some_and(is_elsewhere)
            && let Some(property) = properties.take_set(in_file)
        {
            match files.text(Path::new(&property.value)) {
                Ok(text) => give(properties, &property, ours, part(from_pem(&text))),
                Err(why) => properties.refuse(&property, why),
            }
        }
        if let Some(property) = properties.take_set(inline) {
            give(properties, &property, ours, part(from_pem(&property.value)));
        }
    }
}

fn give(properties: &mut RawProperties, property: &Property, key: &str, pem: String) {
    match (pem.is_empty(), key) {
        (false, _) => properties.set(key, pem),
        (true, "ssl.key.pem") => properties.refuse(property, "it holds no private key"),
        (true, _) => properties.refuse(property, "it holds no certificate"),
    }
}

/// Goes by what the file holds, as Java does: its `.type` is often left at JKS.
fn open(
    properties: &mut RawProperties,
    files: &mut Files,
    prefix: &str,
) -> Option<(Property, Store)> {
    properties.take(&format!("{prefix}.type"));
    let password = properties.take(&format!("{prefix}.password"));
    let property = properties.take_set(&format!("{prefix}.location"))?;
    let store = files.bytes(Path::new(&property.value)).and_then(|bytes| {
        if JAVA_MAGIC.iter().any(|magic| bytes.starts_with(magic)) {
            return Err(format!(
                "it is a JKS store; convert it with: {}",
                conversion(&property.value)
            ));
        }
        match Pkcs12::from_der(&bytes) {
            Ok(sealed) => from_pkcs12(
                &sealed,
                password.as_ref().map_or("", |password| &password.value),
            )
            .map_err(|error| explain(&error, prefix, &property.value)),
            Err(_) => Ok(from_pem(&decode(&bytes))),
        }
    });
    let store = store
        .map_err(|why| properties.refuse(&property, why))
        .ok()?;
    Some((property, store))
}

fn from_pkcs12(sealed: &Pkcs12, password: &str) -> Result<Store, openssl::error::ErrorStack> {
    let opened = sealed.parse2(password)?;
    let chain = opened
        .cert
        .into_iter()
        .chain(opened.ca.into_iter().flatten());
    let chain = chain
        .map(|certificate: X509| certificate.to_pem())
        .collect::<Result<Vec<_>, _>>()?;
    let key = opened
        .pkey
        .map(|key| key.private_key_to_pem_pkcs8())
        .transpose()?;
    Ok(Store {
        certificates: decode(&chain.concat()),
        key: decode(&key.unwrap_or_default()),
    })
}

fn explain(error: &openssl::error::ErrorStack, prefix: &str, path: &str) -> String {
    if error
        .errors()
        .iter()
        .any(|error| error.reason() == Some("unsupported"))
    {
        format!(
            "its encryption is too old for OpenSSL; convert it with: {}",
            conversion(path)
        )
    } else {
        format!("{prefix}.password does not open it")
    }
}

/// Wraps the blocks again, since a continued line of a properties file loses its line breaks.
fn from_pem(text: &str) -> Store {
    let mut store = Store::default();
    for block in pem::parse_many(text).unwrap_or_default() {
        let wrapped = pem::encode(&block).replace('\r', "");
        match block.tag() {
            tag if tag.ends_with("CERTIFICATE") => store.certificates += &wrapped,
            tag if tag.ends_with("PRIVATE KEY") => store.key += &wrapped,
            _ => {}
        }
    }
    store
}

fn conversion(path: &str) -> String {
    let quoted = |path: &str| format!("'{}'", path.replace('\'', r"'\''"));
    let from = quoted(path);
    let to = quoted(&format!("{path}.p12"));
    format!("keytool -importkeystore -srckeystore {from} -destkeystore {to} -deststoretype PKCS12")
}
