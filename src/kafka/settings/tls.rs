//! OpenSSL's settings for topicwire's own connections, from the same keys that librdkafka reads.

use std::{collections::BTreeMap, path::Path};

use openssl::{
    error::ErrorStack,
    pkey::PKey,
    provider::Provider,
    ssl::{SslConnector, SslFiletype, SslMethod, SslVerifyMode},
    x509::{
        X509,
        store::{X509Lookup, X509Store, X509StoreBuilder},
        verify::X509VerifyFlags,
    },
};

use crate::kafka::{Error, Fault, ffi::verify_as_java_does};

type Overrides = BTreeMap<String, String>;

pub struct Tls {
    pub connector: SslConnector,
    pub verifies_hostname: bool,
    _providers: Vec<Provider>,
}

impl Tls {
    /// `parsed` gives a value as librdkafka has read it.
    pub(in crate::kafka) fn new(
        given: &Overrides,
        parsed: &dyn Fn(&str) -> String,
    ) -> Result<Self, Error> {
        let build = || {
            verify_as_java_does()?;
            let names = given
                .get("ssl.providers")
                .into_iter()
                .flat_map(|names| names.split(','));
            let providers = names.map(|name| Provider::try_load(None, name.trim(), true));
            Ok(Self {
                _providers: providers.collect::<Result<_, _>>()?,
                connector: connector(
                    given,
                    parsed("enable.ssl.certificate.verification") == "true",
                )?,
                verifies_hostname: parsed("ssl.endpoint.identification.algorithm") == "https",
            })
        };
        build().map_err(|error: ErrorStack| {
            Fault::Refused.because(format!("the TLS settings are not usable: {error}"))
        })
    }
}

fn connector(given: &Overrides, verifies: bool) -> Result<SslConnector, ErrorStack> {
    let mut builder = SslConnector::builder(SslMethod::tls_client())?;
    builder.set_cert_store(authorities(given)?);
    if !verifies {
        builder.set_verify(SslVerifyMode::NONE);
    }
    if let Some(chain) = given.get("ssl.certificate.pem") {
        let mut chain = X509::stack_from_pem(chain.as_bytes())?.into_iter();
        chain
            .next()
            .map_or(Ok(()), |leaf| builder.set_certificate(&leaf))?;
        chain.try_for_each(|issuer| builder.add_extra_chain_cert(issuer))?;
    }
    if let Some(key) = given.get("ssl.key.pem") {
        let password = given.get("ssl.key.password").map_or("", String::as_str);
        let key = PKey::private_key_from_pem_passphrase(key.as_bytes(), password.as_bytes())?;
        builder.set_private_key(&key)?;
    }
    if let Some(list) = given.get("ssl.cipher.suites") {
        builder.set_cipher_list(list)?;
    }
    if let Some(list) = given.get("ssl.curves.list") {
        builder.set_groups_list(list)?;
    }
    if let Some(list) = given.get("ssl.sigalgs.list") {
        builder.set_sigalgs_list(list)?;
    }
    Ok(builder.build())
}

fn authorities(given: &Overrides) -> Result<X509Store, ErrorStack> {
    let mut store = X509StoreBuilder::new()?;
    let location = given.get("ssl.ca.location");
    let pem = given.get("ssl.ca.pem");
    for certificate in X509::stack_from_pem(pem.map_or("", String::as_str).as_bytes())? {
        store.add_cert(certificate)?;
    }
    if let Some(folder) = location.filter(|location| Path::new(location).is_dir()) {
        store
            .add_lookup(X509Lookup::hash_dir())?
            .add_dir(folder, SslFiletype::PEM)?;
    } else if location.is_some() || pem.is_none() {
        // A bundled OpenSSL does not know where this system keeps its certificates.
        for certificate in rustls_native_certs::load_native_certs().certs {
            X509::from_der(&certificate)
                .and_then(|certificate| store.add_cert(certificate))
                .ok();
        }
    }
    if let Some(path) = given.get("ssl.crl.location") {
        store
            .add_lookup(X509Lookup::file())?
            .load_crl_file(path, SslFiletype::PEM)?;
        store.set_flags(X509VerifyFlags::CRL_CHECK)?;
    }
    Ok(store.build())
}
