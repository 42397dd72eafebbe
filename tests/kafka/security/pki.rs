//! Certificates and other files, made for one test.

use std::process::Command;

use openssl::{
    asn1::Asn1Time,
    bn::BigNum,
    ec::{EcGroup, EcKey},
    hash::MessageDigest,
    nid::Nid,
    pkcs12::Pkcs12,
    pkey::{PKey, Private},
    x509::{
        X509, X509Name,
        extension::{BasicConstraints, SubjectAlternativeName},
    },
};
use tempfile::TempDir;

pub const STORE_PASSWORD: &str = "store-s3cret";
pub const KEY_PASSWORD: &str = "key-s3cret";

const TWO_DAYS: i64 = 2 * 86_400;

pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(TempDir::with_prefix_in("files-", env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().into()
    }

    /// Returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// A trust store, as Java's own tool makes it.
    pub fn keytool(&self, kind: &str, authority: &Holder) -> String {
        let store = self.path(&format!("trust.{kind}"));
        let pem = self.write("import.pem", authority.pem());
        let mut keytool = Command::new("keytool");
        keytool.args([
            "-importcert",
            "-noprompt",
            "-storetype",
            kind,
            "-storepass",
            STORE_PASSWORD,
        ]);
        assert!(
            keytool
                .args(["-file", &pem, "-keystore", &store])
                .output()
                .unwrap()
                .status
                .success()
        );
        store
    }

    /// A JKS key store, whose key has a password of its own.
    pub fn jks_keystore(&self, holder: &Holder) -> String {
        let (from, store) = (
            self.write("import.p12", holder.pkcs12()),
            self.path("client.jks"),
        );
        let words = format!(
            "-importkeystore -srckeystore {from} -srcstorepass {STORE_PASSWORD} -srcalias client \
             -destkeystore {store} -deststoretype JKS -deststorepass {STORE_PASSWORD} -destkeypass {KEY_PASSWORD}"
        );
        let output = Command::new("keytool")
            .args(words.split(' '))
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        store
    }
}

/// A certificate and its key.
#[derive(Clone)]
pub struct Holder {
    pub certificate: X509,
    pub key: PKey<Private>,
}

impl Holder {
    pub fn authority() -> Self {
        Self::make(&crate::support::unique("authority"), None, TWO_DAYS)
    }

    /// An authority below this one.
    pub fn intermediate(&self) -> Self {
        self.issue(&crate::support::unique("authority"))
    }

    /// It is good for 127.0.0.1 too.
    pub fn issue(&self, name: &str) -> Self {
        self.issue_for(name, TWO_DAYS)
    }

    pub fn issue_for(&self, name: &str, seconds: i64) -> Self {
        Self::make(name, Some(self), seconds)
    }

    fn make(name: &str, issuer: Option<&Self>, seconds: i64) -> Self {
        let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1).unwrap();
        let key = PKey::from_ec_key(EcKey::generate(&curve).unwrap()).unwrap();
        let mut subject = X509Name::builder().unwrap();
        subject.append_entry_by_nid(Nid::COMMONNAME, name).unwrap();
        let subject = subject.build();
        let mut draft = X509::builder().unwrap();
        let serial = BigNum::from_u32(fastrand::u32(1..)).unwrap();
        draft.set_version(2).unwrap();
        draft
            .set_serial_number(&serial.to_asn1_integer().unwrap())
            .unwrap();
        draft.set_subject_name(&subject).unwrap();
        draft
            .set_issuer_name(issuer.map_or(&subject, |issuer| issuer.certificate.subject_name()))
            .unwrap();
        draft.set_pubkey(&key).unwrap();
        draft
            .set_not_before(&Asn1Time::from_unix(1_700_000_000).unwrap())
            .unwrap();
        draft
            .set_not_after(
                &Asn1Time::from_unix(jiff::Timestamp::now().as_second() + seconds).unwrap(),
            )
            .unwrap();
        let extension = match issuer {
            _ if name.starts_with("authority") => BasicConstraints::new().critical().ca().build(),
            Some(_) if name.ends_with(".svc") || name.contains('*') => {
                SubjectAlternativeName::new()
                    .ip("127.0.0.1")
                    .dns(name)
                    .build(&draft.x509v3_context(None, None))
            }
            // Node.js sends the address as the server's name, and takes no IP address there.
            Some(_) if name == "server" => SubjectAlternativeName::new()
                .ip("127.0.0.1")
                .dns("localhost")
                .build(&draft.x509v3_context(None, None)),
            _ => SubjectAlternativeName::new()
                .ip("127.0.0.1")
                .build(&draft.x509v3_context(None, None)),
        };
        draft.append_extension(extension.unwrap()).unwrap();
        draft
            .sign(
                issuer.map_or(&key, |issuer| &issuer.key),
                MessageDigest::sha256(),
            )
            .unwrap();
        Self {
            certificate: draft.build(),
            key,
        }
    }

    pub fn pem(&self) -> String {
        String::from_utf8(self.certificate.to_pem().unwrap()).unwrap()
    }

    pub fn key_pem(&self) -> String {
        String::from_utf8(self.key.private_key_to_pem_pkcs8().unwrap()).unwrap()
    }

    /// The key, and then the certificate.
    pub fn bundle(&self) -> String {
        self.key_pem() + &self.pem()
    }

    pub fn pkcs12(&self) -> Vec<u8> {
        let store = Pkcs12::builder()
            .name("client")
            .pkey(&self.key)
            .cert(&self.certificate)
            .build2(STORE_PASSWORD);
        store.unwrap().to_der().unwrap()
    }
}
