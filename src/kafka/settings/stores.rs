//! Turns Java's trust and key stores into the PEM that librdkafka takes.

use std::path::Path;

use openssl::{pkcs12::Pkcs12, x509::X509};

use super::{
    jks,
    properties::{Property, RawProperties},
};
use crate::files::{Files, decode};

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
    let password = properties.take_set(&format!("{prefix}.password"));
    let password = password.as_ref().map(|password| &*password.value);
    let property = properties.take_set(&format!("{prefix}.location"))?;
    let path = &property.value;
    let store = files.bytes(Path::new(path)).and_then(|bytes| {
        if jks::is_jks(&bytes) {
            let key_password = properties
                .value("ssl.key.password")
                .filter(|password| !password.is_empty());
            return from_jks(&bytes, prefix, path, password, key_password);
        }
        match Pkcs12::from_der(&bytes) {
            Ok(sealed) => {
                from_pkcs12(&sealed, password.unwrap_or_default()).map_err(|error| match password {
                    _ if is_too_old(&error) => format!(
                        "its encryption is too old for OpenSSL; convert it with: {}",
                        conversion(path)
                    ),
                    Some(_) => format!("{prefix}.password does not open it"),
                    None => format!("it is encrypted, and {prefix}.password is not set"),
                })
            }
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

fn is_too_old(error: &openssl::error::ErrorStack) -> bool {
    (error.errors().iter()).any(|error| error.reason() == Some("unsupported"))
}

fn from_jks(
    bytes: &[u8],
    prefix: &str,
    path: &str,
    password: Option<&str>,
    key_password: Option<&str>,
) -> Result<Store, String> {
    let convert = || format!("convert it with: {}", conversion(path));
    let contents = jks::read(bytes).ok_or_else(|| {
        format!(
            "it is damaged, or has a secret key; if it is whole, {}",
            convert()
        )
    })?;
    if password.is_some_and(|password| !jks::has_password(bytes, password)) {
        return Err(format!("{prefix}.password does not open it"));
    }
    let block = |tag, der| pem::encode(&pem::Pem::new(tag, der));
    let (sealed, chain) = contents.identity.unwrap_or_default();
    let (certificates, key) = match prefix {
        "ssl.truststore" => (
            Vec::from_iter(
                contents
                    .trusted
                    .into_iter()
                    .chain(chain.into_iter().take(1)),
            ),
            None,
        ),
        _ if sealed.is_empty() => (chain, None),
        _ => {
            let key = jks::decrypt(&sealed, key_password.or(password).unwrap_or_default());
            let why = || {
                format!(
                    "ssl.key.password does not open its key; if it is a JCEKS store, {}",
                    convert()
                )
            };
            (chain, Some(block("PRIVATE KEY", key.ok_or_else(why)?)))
        }
    };
    let certificates = certificates
        .into_iter()
        .map(|der| block("CERTIFICATE", der));
    Ok(from_pem(&certificates.chain(key).collect::<String>()))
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
