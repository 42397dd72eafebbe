//! The rules in force, and who they say a caller is.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use openssl::sha::sha256;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use tokio_rustls::rustls::pki_types::CertificateDer;

use super::{
    ANONYMOUS, AUDIT, Caller, Identity, Issuer, Peer, Policy, Tls, Tokens, jwt::Refusal,
    rights::Rights, tls::ClientAuthority,
};
use crate::{
    model::{Problem, Reason},
    sync::lock,
    telemetry,
};

/// How long a JWT with an unknown key waits for the issuer's keys to be fetched again.
const NEW_KEY_PATIENCE: Duration = Duration::from_secs(3);
const REMEMBERED: usize = 10_000;

#[derive(Clone, Default)]
pub struct Rules {
    pub tls: Option<Arc<Tls>>,
    pub tokens: Option<Arc<Tokens>>,
    pub issuer: Option<Arc<Issuer>>,
    pub policy: Option<Arc<Policy>>,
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
}

/// Who a caller is, and what that lets it do.
pub(super) struct Standing {
    pub identity: Identity,
    pub rights: Rights,
    pub most_sessions: Option<usize>,
    pub read_only: bool,
}

/// Whether a credential is a token, and its hash.
type Proof = (bool, [u8; 32]);

/// The rules between two reloads.
pub(super) struct Era {
    rules: Rules,
    /// Spares each call a signature check.
    known: Mutex<HashMap<Proof, Arc<Standing>>>,
}

#[derive(Clone)]
pub struct Gate {
    era: watch::Sender<Arc<Era>>,
    /// Rung when a JWT names a key that the issuer did not have.
    pub wants_keys: Arc<Notify>,
}

impl Gate {
    pub fn new(rules: Rules) -> Self {
        Self {
            era: watch::Sender::new(Era::new(rules)),
            wants_keys: Arc::default(),
        }
    }

    pub fn rules(&self) -> Rules {
        self.era.borrow().rules.clone()
    }

    /// Open streams are judged again.
    pub fn amend(&self, change: impl FnOnce(&mut Rules)) {
        self.era.send_modify(|era| {
            let mut rules = era.rules.clone();
            change(&mut rules);
            *era = Era::new(rules);
        });
    }

    pub async fn admit(&self, credentials: Credentials) -> Result<Caller, Problem> {
        let mut eras = self.era.subscribe();
        let era = eras.borrow_and_update().clone();
        let mut standing = era.judge(&credentials);
        if era.rules.fetches_keys && matches!(standing, Err(Refusal::UnknownKey)) {
            self.wants_keys.notify_one();
            timeout(NEW_KEY_PATIENCE, eras.changed()).await.ok();
            let era = eras.borrow_and_update().clone();
            standing = era.judge(&credentials);
        }
        let standing = standing.map_err(|refusal| credentials.refuse(None, refusal.into()))?;
        Ok(Caller::new(credentials, standing, eras))
    }
}

impl Credentials {
    /// Every denial goes through here.
    pub(super) fn refuse(&self, caller: Option<&str>, problem: Problem) -> Problem {
        let (reason, cause) = (problem.reason.name(), &problem.message);
        tracing::warn!(target: AUDIT, caller, peer = self.peer.address.to_string(), method = self.method, reason, cause, "denied");
        telemetry::DENIALS.add_to(reason, 1);
        problem
    }
}

impl Era {
    fn new(rules: Rules) -> Arc<Self> {
        Arc::new(Self {
            rules,
            known: Mutex::default(),
        })
    }

    /// A token wins over a certificate, which may be a proxy's.
    pub(super) fn judge(&self, credentials: &Credentials) -> Result<Arc<Standing>, Refusal> {
        let takes_bearers = self.rules.tokens.is_some() || self.rules.issuer.is_some();
        let bearer = credentials.bearer.as_ref().filter(|_| takes_bearers);
        let authority = self.rules.tls.as_ref().and_then(|it| it.clients.as_ref());
        let chain = credentials.peer.certificate.as_ref().map(|it| &it.chain);
        let standing = self.identify(bearer, authority.zip(chain));
        if standing.is_err() && bearer.is_none() && chain.is_some() {
            // The client may have a good certificate by now, which only a handshake can show.
            credentials.peer.reconnect.cancel();
        }
        standing
    }

    fn identify(
        &self,
        bearer: Option<&String>,
        certified: Option<(&ClientAuthority, &Vec<CertificateDer>)>,
    ) -> Result<Arc<Standing>, Refusal> {
        let proof = match (bearer, certified) {
            (Some(token), _) => token.as_bytes().to_vec(),
            (_, Some((_, chain))) => chain.iter().flat_map(|it| it.iter().copied()).collect(),
            _ if self.rules.allows_anonymous => Vec::new(),
            _ => {
                return Err(Refusal::Invalid(
                    "send a bearer token or a client certificate".into(),
                ));
            }
        };
        let key = (bearer.is_some(), sha256(&proof));
        let known = lock(&self.known).get(&key).cloned();
        let standing = match (known, bearer, certified) {
            (Some(standing), ..) => standing,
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
        match standing.identity.expires {
            Some(expires) if expires <= Timestamp::now().as_second() => Err(Refusal::Expired),
            _ => Ok(standing),
        }
    }

    fn bearer_of(&self, token: &str) -> Result<Identity, Refusal> {
        let known = self.rules.tokens.as_ref().and_then(|it| it.identify(token));
        match (known, &self.rules.issuer) {
            (Some(identity), _) => Ok(identity),
            (None, Some(issuer)) => issuer.identify(token),
            (None, None) => Err(Refusal::Invalid("the token is not known".into())),
        }
    }

    fn remember(&self, key: Proof, identity: Identity) -> Arc<Standing> {
        let policy = self.rules.policy.as_ref();
        let (rights, most) = policy.map_or((Rights::All, None), |it| it.judge(&identity));
        let standing = Arc::new(Standing {
            identity,
            rights,
            most_sessions: most.or(self.rules.sessions_per_caller),
            read_only: self.rules.read_only,
        });
        let mut known = lock(&self.known);
        if known.len() >= REMEMBERED {
            known.clear();
        }
        known.insert(key, standing.clone());
        standing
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
