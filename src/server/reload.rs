//! Puts changed files in force. A broken one is reported, and the old one stays.

use std::{path::PathBuf, sync::Arc, time::Duration};

use tokio::{
    task::{JoinError, spawn_blocking},
    time::{sleep, timeout},
};

use super::security::Security;
use crate::{
    access::{Authenticator, Issuer, JwtConfig},
    files::{ConfigErrors, Files, decode},
    telemetry::settings_are_stale,
    web,
};

/// Files are polled, which also sees the swapped links of a Kubernetes secret.
const POLL: Duration = Duration::from_millis(500);
const KEYS_LIFE: Duration = Duration::from_secs(300);
/// However many tokens name unknown keys.
const KEYS_PAUSE: Duration = Duration::from_secs(2);

type Apply = Box<dyn FnMut(&mut Files) -> Result<(), ConfigErrors> + Send>;

/// Settings that come from one set of files.
pub struct Watched {
    name: &'static str,
    apply: Apply,
    /// As at the last attempt.
    tried: Files,
    /// As at the last poll.
    seen: Files,
}

impl Watched {
    /// `files` is what is in force.
    pub fn new(
        name: &'static str,
        files: Files,
        apply: impl FnMut(&mut Files) -> Result<(), ConfigErrors> + Send + 'static,
    ) -> Self {
        Self {
            name,
            apply: Box::new(apply),
            seen: files.clone(),
            tried: files,
        }
    }

    /// Applies the files for the first time, and adds their mistakes to `errors`.
    pub fn load(
        name: &'static str,
        mut apply: impl FnMut(&mut Files) -> Result<(), ConfigErrors> + Send + 'static,
        errors: &mut ConfigErrors,
    ) -> Self {
        let mut files = Files::default();
        errors.extend(apply(&mut files).err().unwrap_or_default());
        Self::new(name, files, apply)
    }

    fn poll(&mut self) {
        let before = std::mem::replace(&mut self.seen, self.tried.again());
        // Half a policy can be a valid one, so two polls must first see the same files.
        if self.seen != self.tried && self.seen == before {
            self.tried = Files::default();
            report(self.name, (self.apply)(&mut self.tried));
        }
    }
}

/// Runs until it is dropped.
pub async fn follow_files(mut all: Vec<Watched>) {
    all.retain(|watched| !watched.tried.is_empty());
    all.iter()
        .for_each(|watched| settings_are_stale(watched.name, false));
    while !all.is_empty() {
        sleep(POLL).await;
        let poll = move || {
            all.iter_mut().for_each(Watched::poll);
            all
        };
        all = blocking(poll).await;
    }
}

/// An issuer's keys, at a URL.
#[derive(Clone)]
pub struct KeySource {
    url: String,
    /// Both are read each time, since Kubernetes replaces them.
    ca_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    jwt_config: JwtConfig,
    in_force: Option<String>,
}

impl KeySource {
    pub fn new(url: &str, security: &Security) -> Self {
        Self {
            url: url.to_owned(),
            ca_file: security.jwks_ca.clone(),
            token_file: security.jwks_token_file.clone(),
            jwt_config: security.jwt_config(),
            in_force: None,
        }
    }

    /// Unset if nothing has changed. Blocks.
    pub fn fetch(&mut self) -> Result<Option<Issuer>, ConfigErrors> {
        let config_error = |cause: String| vec![format!("--jwks: {cause}")];
        let before = self.in_force.take();
        let unreachable = |error| config_error(web::explain(error));
        let read = |path: &Option<PathBuf>| {
            let text = path.as_ref().map(|path| Files::default().text(path));
            text.transpose().map_err(config_error)
        };
        let mut request = web::client(&read(&self.ca_file)?.unwrap_or_default()).get(&self.url);
        if let Some(token) = read(&self.token_file)? {
            request = request.header("authorization", format!("Bearer {}", token.trim()));
        }
        let mut response = request.call().map_err(unreachable)?;
        let status = response.status();
        if !status.is_success() {
            return Err(config_error(format!("the server answered HTTP {status}")));
        }
        let jwks = decode(&response.body_mut().read_to_vec().map_err(unreachable)?);
        let issuer = Issuer::new(self.jwt_config.clone(), &jwks).map_err(config_error)?;
        self.in_force = Some(jwks);
        Ok((before != self.in_force).then_some(issuer))
    }

    /// Runs until it is dropped.
    pub async fn follow(mut self, authenticator: Authenticator) {
        settings_are_stale("jwks", false);
        loop {
            timeout(KEYS_LIFE, authenticator.wants_keys.notified())
                .await
                .ok();
            let (outcome, source) = blocking(move || (self.fetch(), self)).await;
            self = source;
            if let Some(outcome) = outcome.transpose() {
                let apply = |issuer| {
                    authenticator.reconfigure(|config| config.issuer = Some(Arc::new(issuer)))
                };
                report("jwks", outcome.map(apply));
            }
            sleep(KEYS_PAUSE).await;
        }
    }
}

/// Passes a panic on, since reloads must not stop unnoticed.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match spawn_blocking(work)
        .await
        .map_err(JoinError::try_into_panic)
    {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down.
        Err(Err(_)) => std::future::pending().await,
    }
}

fn report(settings: &'static str, outcome: Result<(), ConfigErrors>) {
    settings_are_stale(settings, outcome.is_err());
    match outcome {
        Ok(()) => tracing::info!(settings, "reloaded"),
        Err(errors) => tracing::error!(
                    settings,
        mistakes = ?errors,
                    "not reloaded; the old settings stay in force"
                ),
    }
}
