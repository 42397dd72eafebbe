//! The flags that say who may call, and which of their combinations are unsafe.

use std::{net::SocketAddr, path::PathBuf};

use clap::builder::{BoolishValueParser, RangedU64ValueParser};

use crate::{
    access::{JwtConfig, TlsFiles},
    files::ConfigErrors,
};

#[derive(clap::Args)]
#[command(next_help_heading = "Callers")]
pub struct Security {
    /// Serve gRPC over TLS, with this certificate chain in PEM
    #[arg(long, env = "TOPICWIRE_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// The private key of --tls-cert, in PEM
    #[arg(long, env = "TOPICWIRE_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,

    /// Authenticate callers by certificates from these CAs, in PEM
    #[arg(long, env = "TOPICWIRE_TLS_CLIENT_CA", value_name = "FILE")]
    tls_client_ca: Option<PathBuf>,

    /// Authenticate callers by the bearer tokens whose hashes are here; `topicwire token` adds one
    #[arg(long, env = "TOPICWIRE_TOKENS", value_name = "FILE")]
    pub tokens: Option<PathBuf>,

    /// Authenticate callers by JWTs that these keys signed
    #[arg(
        long,
        env = "TOPICWIRE_JWKS",
        value_name = "FILE|URL",
        hide_env_values = true
    )]
    pub jwks: Option<String>,

    /// Also trust these CAs, in PEM, for the URL of --jwks
    #[arg(
        long,
        env = "TOPICWIRE_JWKS_CA",
        value_name = "FILE",
        requires = "jwks"
    )]
    pub jwks_ca: Option<PathBuf>,

    /// Fetch the URL of --jwks with the bearer token that is here, as Kubernetes requires
    #[arg(
        long,
        env = "TOPICWIRE_JWKS_TOKEN_FILE",
        value_name = "FILE",
        requires = "jwks"
    )]
    pub jwks_token_file: Option<PathBuf>,

    /// The `iss` that a JWT must have
    #[arg(long, env = "TOPICWIRE_JWT_ISSUER", value_name = "ISSUER")]
    jwt_issuer: Option<String>,

    /// The `aud` that a JWT must have
    #[arg(long, env = "TOPICWIRE_JWT_AUDIENCE", value_name = "AUDIENCE")]
    jwt_audience: Option<String>,

    /// The claim that names the caller
    #[arg(
        long,
        env = "TOPICWIRE_JWT_NAME_CLAIM",
        value_name = "CLAIM",
        default_value = "sub"
    )]
    jwt_name_claim: String,

    /// The claim that lists the caller's roles, such as groups or realm_access.roles
    #[arg(long, env = "TOPICWIRE_JWT_ROLES_CLAIM", value_name = "CLAIM")]
    jwt_roles_claim: Option<String>,

    /// Who may do what, in TOML. Needed if callers are authenticated, unless --allow-all is set
    #[arg(long, env = "TOPICWIRE_ACCESS_POLICY", value_name = "FILE")]
    pub access_policy: Option<PathBuf>,

    /// In place of --access-policy: every caller that is let in may do everything
    #[arg(long, env = "TOPICWIRE_ALLOW_ALL", value_parser = BoolishValueParser::new())]
    allow_all: bool,

    /// Refuse one caller's sessions beyond this many, unless the policy gives it a cap
    #[arg(long, env = "TOPICWIRE_MAX_SESSIONS_PER_CALLER", value_name = "COUNT")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..))]
    pub max_sessions_per_caller: Option<usize>,

    /// Accept callers without credentials, even from beyond loopback
    #[arg(long, env = "TOPICWIRE_ALLOW_ANONYMOUS", value_parser = BoolishValueParser::new())]
    allow_anonymous: bool,

    /// A proxy or a mesh provides TLS, so bearer tokens may arrive without it
    #[arg(long, env = "TOPICWIRE_BEHIND_TLS_PROXY", value_parser = BoolishValueParser::new())]
    behind_tls_proxy: bool,
}

impl Security {
    pub fn tls(&self) -> Option<TlsFiles> {
        Some(TlsFiles {
            cert: self.tls_cert.clone()?,
            key: self.tls_key.clone()?,
            client_ca: self.tls_client_ca.clone(),
        })
    }

    pub fn jwt_config(&self) -> JwtConfig {
        JwtConfig {
            issuer: self.jwt_issuer.clone().unwrap_or_default(),
            audience: self.jwt_audience.clone().unwrap_or_default(),
            name_claim: self.jwt_name_claim.clone(),
            roles_claim: self.jwt_roles_claim.clone(),
        }
    }

    pub fn jwks_url(&self) -> Option<&str> {
        self.jwks
            .as_deref()
            .filter(|source| source.starts_with("https://") || source.starts_with("http://"))
    }

    pub fn allows_anonymous(&self) -> bool {
        self.allow_anonymous || !self.knows_callers()
    }

    pub fn knows_callers(&self) -> bool {
        self.takes_bearers() || self.tls_client_ca.is_some()
    }

    fn takes_bearers(&self) -> bool {
        self.tokens.is_some() || self.jwks.is_some()
    }

    pub fn errors(&self, listen: SocketAddr) -> ConfigErrors {
        let has_tls = self.tls_cert.is_some() || self.tls_key.is_some();
        let claims = [&self.jwt_issuer, &self.jwt_audience]
            .map(|claim| claim.as_ref().is_some_and(|claim| !claim.is_empty()));
        let is_exposed = !listen.ip().to_canonical().is_loopback();
        let rules = [
            (
                has_tls && self.tls().is_none(),
                "--tls-cert and --tls-key go together",
            ),
            (
                self.tls_client_ca.is_some() && !has_tls,
                "--tls-client-ca needs --tls-cert and --tls-key",
            ),
            (
                self.jwks.is_some() && claims.contains(&false),
                "--jwks needs --jwt-issuer and --jwt-audience",
            ),
            (
                self.jwks.is_none() && claims.contains(&true),
                "--jwt-issuer and --jwt-audience need --jwks",
            ),
            (
                is_exposed && self.allows_anonymous() && !self.allow_anonymous,
                "--listen is beyond loopback, and callers are not authenticated: set --tls-client-ca, \
                 --tokens or --jwks, or else --allow-anonymous",
            ),
            (
                self.knows_callers() && self.access_policy.is_none() && !self.allow_all,
                "every caller that is authenticated would be an administrator: set \
                 --access-policy, or else --allow-all",
            ),
            (
                self.access_policy.is_some() && self.allow_all,
                "--access-policy and --allow-all contradict each other: set one",
            ),
            (
                self.takes_bearers() && !has_tls && !self.behind_tls_proxy,
                "bearer tokens would travel without TLS: set --tls-cert and --tls-key, or else \
                 --behind-tls-proxy",
            ),
            (
                self.jwks_url()
                    .is_some_and(|url| url.starts_with("http://"))
                    && !self.behind_tls_proxy,
                "--jwks over plain http could be forged: use https, or else --behind-tls-proxy",
            ),
        ];
        let broken = rules.into_iter().filter(|(is_broken, _)| *is_broken);
        broken.map(|(_, words)| words.to_owned()).collect()
    }
}
