//! A server with TLS, every way to know a caller, and a policy.

use tonic::transport::{Certificate, Channel, ClientTlsConfig, Identity};

use super::{
    issuer::{AUDIENCE, ISSUER, Provider, SigningKey},
    pki::{Folder, Holder},
};
use crate::support::*;

pub struct SecuredServer {
    pub server: Server,
    pub files: Folder,
    pub authority: Holder,
    pub provider: Provider,
    pub key: SigningKey,
    /// Of `token:ops`.
    pub token: String,
}

/// Rights for one caller, on the topics and groups that begin with `prefix`.
pub fn grant(caller: &str, allow: &str, prefix: &str) -> String {
    let allow = Vec::from_iter(allow.split(' '));
    format!(
        "[[grant]]\ncallers = [{caller:?}]\nallow = {allow:?}\ntopic_pattern = '{prefix}.*'\ngroup_pattern = '{prefix}.*'\n"
    )
}

pub const EVERYTHING: &str = "consume produce administer create";

impl SecuredServer {
    pub async fn start(kafka: &Kafka, grants: &str) -> Self {
        let files = Folder::new();
        let authority = Holder::authority();
        let key = SigningKey::new();
        let provider = Provider::start(&authority, key.clone(), "none", 0);
        let ca = files.write("ca.pem", authority.pem());
        let tokens = files.path("tokens.toml");
        let (_, minted) =
            Process::run(topicwire().args(["token", "ops", "--add-to", &tokens]), b"").await;
        let bundle = files.write("server.pem", authority.issue("server").bundle());
        let flags = [
            ["--bootstrap-server", &kafka.address],
            ["--tls-cert", &bundle],
            ["--tls-key", &bundle],
            ["--tls-client-ca", &ca],
            ["--tokens", &tokens],
            ["--jwks", &provider.url("jwks")],
            ["--jwt-issuer", ISSUER],
            ["--jwt-audience", AUDIENCE],
            ["--jwt-roles-claim", "realm.roles"],
            [
                "--access-policy",
                &files.write("policy.toml", format!("version = 1\n{grants}")),
            ],
            ["--lag-interval", "1s"],
        ];
        let server = Server::serving_in(&[("SSL_CERT_FILE", &ca)], flags.as_flattened()).await;
        server.ready().await;
        Self {
            server,
            files,
            authority,
            provider,
            key,
            token: minted.stdout().remove(0),
        }
    }

    /// As `cert:NAME`.
    pub fn named(&self, name: &str) -> Channel {
        self.channel(&self.authority, Some(&self.authority.issue(name)))
    }

    pub fn nameless(&self) -> Channel {
        self.channel(&self.authority, None)
    }

    pub fn channel(&self, trusted: &Holder, shown: Option<&Holder>) -> Channel {
        let mut tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(trusted.pem()));
        if let Some(holder) = shown {
            tls = tls.identity(Identity::from_pem(holder.pem(), holder.key_pem()));
        }
        let endpoint = Channel::from_shared(format!("https://{}", self.server.address)).unwrap();
        endpoint.tls_config(tls).unwrap().connect_lazy()
    }

    /// Waits until the server has taken the new content, or has refused it.
    pub async fn rewrite(&self, name: &str, content: &str) {
        let count = || self.server.process.stderr().matches("reloaded").count();
        let before = count();
        self.files.write(name, content);
        eventually("the server reloads", async || count() > before).await;
    }

    pub async fn regrant(&self, grants: &str) {
        self.rewrite("policy.toml", &format!("version = 1\n{grants}"))
            .await;
    }
}
