//! Holds the current configuration, and turns each call's credentials into a caller.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::timeout,
};

use super::{
    Caller,
    credentials::{ActiveConfig, AuthConfig, Credentials},
    jwt::Refusal,
};
use crate::model::Problem;

/// How long a JWT with an unknown key waits for the issuer's keys to be fetched again.
const JWKS_REFRESH_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Authenticator {
    active: watch::Sender<Arc<ActiveConfig>>,
    /// Notified when a JWT names a key that the issuer did not have.
    pub wants_keys: Arc<Notify>,
}

impl Authenticator {
    pub fn new(config: AuthConfig) -> Self {
        Self {
            active: watch::Sender::new(ActiveConfig::new(config)),
            wants_keys: Arc::default(),
        }
    }

    pub fn config(&self) -> AuthConfig {
        self.active.borrow().config.clone()
    }

    /// Open streams are authenticated again.
    pub fn reconfigure(&self, change: impl FnOnce(&mut AuthConfig)) {
        self.active.send_modify(|active| {
            let mut config = active.config.clone();
            change(&mut config);
            *active = ActiveConfig::new(config);
        });
    }

    pub async fn admit(&self, credentials: Credentials) -> Result<Caller, Problem> {
        let mut configs = self.active.subscribe();
        let active = configs.borrow_and_update().clone();
        let mut context = active.authenticate(&credentials);
        if active.config.fetches_keys && matches!(context, Err(Refusal::UnknownKey)) {
            self.wants_keys.notify_one();
            timeout(JWKS_REFRESH_TIMEOUT, configs.changed()).await.ok();
            let active = configs.borrow_and_update().clone();
            context = active.authenticate(&credentials);
        }
        let context = context.map_err(|refusal| credentials.refuse(None, refusal.into()))?;
        Ok(Caller {
            credentials: credentials.into(),
            context,
            configs,
        })
    }
}
