//! Authenticates callers by token, JWT or client certificate, and finds their rights.
//!
//! Invariant: a cached result never outlives its configuration, or its credentials' expiry.

use std::{collections::BTreeSet, num::NonZeroUsize, sync::Arc};

use jiff::Timestamp;
use lru::LruCache;
use openssl::sha::sha256;
use parking_lot::Mutex;

use tokio_rustls::rustls::pki_types::CertificateDer;

use super::{
    ANONYMOUS, AUDIT, Identity, Issuer, Peer, PeerSecrets, Policy, Tls, Tokens, jwt::Refusal,
    rights::Rights, tls::ClientAuthority,
};
use crate::{
    model::{Problem, Reason},
    telemetry,
};

const CACHED_CALLERS: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();

#[derive(Clone, Default)]
pub struct AuthConfig {
    pub tls: Option<Arc<Tls>>,
    pub tokens: Option<Arc<Tokens>>,
    pub issuer: Option<Arc<Issuer>>,
    pub policy: Option<Arc<Policy>>,
    pub peer_secrets: Option<Arc<PeerSecrets>>,
    /// The names of the settings whose files are broken now.
    pub failed_reloads: BTreeSet<&'static str>,
    /// Whether the issuer's keys come from a URL.
    pub fetches_keys: bool,
    pub allows_anonymous: bool,
    pub sessions_per_caller: Option<usize>,
    pub read_only: bool,
}

/// What a call came with. It has no `Debug`, so that it cannot reach a log.
pub struct Credentials {
    pub bearer: Option<String>,
    pub peer: Peer,
    pub method: &'static str,
    /// The method is one that only instances call.
    pub is_from_instance: bool,
}

/// Who a caller is, and what that lets it do.
pub(super) struct AuthContext {
    pub identity: Identity,
    /// Set if another instance has passed the call on: the caller's address there.
    pub first_address: Option<String>,
    pub rights: Rights,
    pub max_sessions: Option<usize>,
    pub read_only: bool,
}

/// Whether a credential is a token, and its hash.
type CredentialKey = (bool, [u8; 32]);

/// The configuration between two reloads.
pub(super) struct ActiveConfig {
    pub config: AuthConfig,
    /// Saves each call a signature check.
    known: Mutex<LruCache<CredentialKey, Arc<AuthContext>>>,
}

impl Credentials {
    /// Every denial goes through here.
    pub fn refuse(&self, caller: Option<&str>, problem: Problem) -> Problem {
        let reason = problem.reason.name();
        let cause = &problem.message;
        tracing::warn!(target: AUDIT, caller, peer = self.peer.address.to_string(), method = self.method, reason, cause, "denied");
        telemetry::DENIALS.add_to(reason, 1);
        problem
    }
}

impl ActiveConfig {
    pub fn new(config: AuthConfig) -> Arc<Self> {
        Arc::new(Self {
            config,
            known: Mutex::new(LruCache::sparse(CACHED_CALLERS)),
        })
    }

    /// A token wins over a certificate, which may be a proxy's.
    pub(super) fn authenticate(
        &self,
        credentials: &Credentials,
    ) -> Result<Arc<AuthContext>, Refusal> {
        let takes_bearers = self.config.tokens.is_some() || self.config.issuer.is_some();
        let bearer = credentials.bearer.as_ref().filter(|_| takes_bearers);
        let authority = self
            .config
            .tls
            .as_ref()
            .and_then(|tls| tls.clients.as_ref());
        let chain = credentials
            .peer
            .certificate
            .as_ref()
            .map(|certificate| &certificate.0);
        let knows_callers = takes_bearers || authority.is_some();
        if credentials.is_from_instance && (knows_callers || self.config.peer_secrets.is_some()) {
            return self.forwarded(credentials);
        }
        let context = self.identify(bearer, authority.zip(chain));
        if context.is_err() && bearer.is_none() && chain.is_some() {
            // The client may have a good certificate by now, which only a handshake can show.
            credentials.peer.reconnect.cancel();
        }
        context
    }

    /// Its rights come from this instance's own policy.
    fn forwarded(&self, credentials: &Credentials) -> Result<Arc<AuthContext>, Refusal> {
        let signed = self
            .config
            .peer_secrets
            .as_ref()
            .zip(credentials.bearer.as_ref());
        let verified =
            signed.and_then(|(secrets, token)| secrets.verify(token, credentials.method));
        let (identity, address) = verified.ok_or_else(|| {
            Refusal::Invalid(
                "only instances may call this; they need the same --peer-secret, and clocks \
                 within a minute"
                    .into(),
            )
        })?;
        Ok(self.context(identity, Some(address)))
    }

    fn identify(
        &self,
        bearer: Option<&String>,
        certified: Option<(&ClientAuthority, &Vec<CertificateDer>)>,
    ) -> Result<Arc<AuthContext>, Refusal> {
        let credential = match (bearer, certified) {
            (Some(token), _) => token.as_bytes().to_vec(),
            (_, Some((_, chain))) => chain
                .iter()
                .flat_map(|certificate| certificate.iter().copied())
                .collect(),
            _ if self.config.allows_anonymous => Vec::new(),
            _ => {
                return Err(Refusal::Invalid(
                    "send a bearer token or a client certificate".into(),
                ));
            }
        };
        let key = (bearer.is_some(), sha256(&credential));
        let known = self.known.lock().get(&key).cloned();
        let context = match (known, bearer, certified) {
            (Some(context), ..) => context,
            (_, Some(token), _) => self.remember(key, self.bearer_of(token)?),
            (_, _, Some((authority, chain))) => {
                self.remember(key, authority.identify(chain).map_err(Refusal::Invalid)?)
            }
            _ => self.remember(
                key,
                Identity {
                    principals: vec![ANONYMOUS.into()],
                    expires: None,
                },
            ),
        };
        match context.identity.expires {
            Some(expires) if expires <= Timestamp::now().as_second() => Err(Refusal::Expired),
            _ => Ok(context),
        }
    }

    fn bearer_of(&self, token: &str) -> Result<Identity, Refusal> {
        let known = self
            .config
            .tokens
            .as_ref()
            .and_then(|tokens| tokens.identify(token));
        match (known, &self.config.issuer) {
            (Some(identity), _) => Ok(identity),
            (None, Some(issuer)) => issuer.identify(token),
            (None, None) => Err(Refusal::Invalid("the token is not known".into())),
        }
    }

    fn remember(&self, key: CredentialKey, identity: Identity) -> Arc<AuthContext> {
        let context = self.context(identity, None);
        self.known.lock().put(key, context.clone());
        context
    }

    fn context(&self, identity: Identity, first_address: Option<String>) -> Arc<AuthContext> {
        let policy = self.config.policy.as_ref();
        let (rights, most) =
            policy.map_or((Rights::All, None), |policy| policy.rights_of(&identity));
        Arc::new(AuthContext {
            identity,
            first_address,
            rights,
            max_sessions: most.or(self.config.sessions_per_caller),
            read_only: self.config.read_only,
        })
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Expired => {
                Reason::CredentialsExpired.because("the token or certificate has expired")
            }
            Refusal::UnknownKey => {
                Reason::NotAuthenticated.because("the JWT is not signed by a key of the issuer")
            }
            Refusal::Invalid(cause) => Reason::NotAuthenticated.because(cause),
        }
    }
}
