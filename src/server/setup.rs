//! Reads every setting, and reports all their mistakes at once. It blocks.

use std::{path::PathBuf, sync::Arc};

use anyhow::bail;
use itertools::Itertools;

use super::{
    Options,
    reload::{KeySource, Watched},
};
use crate::{
    access::{AuthConfig, Authenticator, Issuer, PeerSecrets, Policy, Tls, Tokens},
    files::{ConfigErrors, Files},
    kafka::{KafkaConfig, Settings},
    lag::{self, MonitorConfig},
    model::text::plain,
    telemetry::Otlp,
};

pub struct Setup {
    pub kafka: Settings,
    /// A sentence for each setting of Kafka's that has no effect.
    pub ignored: Vec<String>,
    pub authenticator: Authenticator,
    pub otlp: Otlp,
    pub monitor_config: MonitorConfig,
    pub watched: Vec<Watched>,
    pub keys: Option<KeySource>,
}

pub fn load(options: &Options) -> anyhow::Result<Setup> {
    let security = &options.security;
    let mut access = Access {
        authenticator: Authenticator::new(AuthConfig {
            fetches_keys: security.jwks_url().is_some(),
            allows_anonymous: security.allows_anonymous(),
            sessions_per_caller: security.max_sessions_per_caller,
            read_only: options.read_only,
            ..AuthConfig::default()
        }),
        watched: Vec::new(),
        errors: security.errors(options.listen),
    };
    access.add("tls", security.tls(), Tls::load, |config| &mut config.tls);
    access.add(
        "tokens",
        security.tokens.clone(),
        |files, path| Tokens::load(files, path),
        |config| &mut config.tokens,
    );
    access.add(
        "policy",
        security.access_policy.clone(),
        |files, path| Policy::load(files, path),
        |config| &mut config.policy,
    );
    access.add(
        "peer_secret",
        options.fleet.peer_secret.clone(),
        |files, path| PeerSecrets::load(files, path),
        |config| &mut config.peer_secrets,
    );
    access.errors.extend(options.fleet.errors(security));
    let key_file = security
        .jwks
        .as_ref()
        .filter(|_| security.jwks_url().is_none());
    let key_file = key_file.map(|file| (PathBuf::from(file), security.jwt_config()));
    let load_keys = |files: &mut Files, (path, jwt_config): &(PathBuf, _)| {
        let jwks = files
            .text(path)
            .map_err(|error| vec![format!("--jwks {error}")])?;
        Issuer::new(Clone::clone(jwt_config), &jwks)
            .map_err(|error| vec![format!("--jwks {}: {error}", path.display())])
    };
    access.add("jwks", key_file, load_keys, |config| &mut config.issuer);
    let Access {
        authenticator,
        mut watched,
        mut errors,
    } = access;

    let mut keys = security.jwks_url().map(|url| KeySource::new(url, security));
    match keys.as_mut().map(KeySource::fetch) {
        Some(Ok(issuer)) => {
            authenticator.reconfigure(|config| config.issuer = issuer.map(Arc::new))
        }
        Some(Err(more)) => errors.extend(more),
        None => {}
    }
    let sources = options.kafka();
    let mut files = Files::default();
    let kafka_config =
        KafkaConfig::load(&sources, &mut files).map_err(|error| errors.extend(error));
    let monitor_config = options
        .monitor_config()
        .map_err(|error| errors.push(error.message));
    if let Some(path) = options.lag_policy.clone() {
        let policy =
            (monitor_config.as_ref().map(|config| config.policy.clone())).unwrap_or_default();
        let apply = move |files: &mut Files| {
            let loaded = lag::Policy::load(files, &path)?;
            *policy.lock() = Arc::new(loaded);
            Ok(())
        };
        watched.push(Watched::load("lag_policy", apply, &mut errors));
    }
    if let Err(error) = tracing_subscriber::EnvFilter::try_new(&options.log) {
        errors.push(format!("--log: {error}"));
    }
    let otlp = Otlp::from_variables().map_err(|error| errors.extend(error));
    let (Ok(kafka_config), Ok(monitor_config), Ok(otlp), []) =
        (kafka_config, monitor_config, otlp, &errors[..])
    else {
        bail!(errors.iter().map(|error| plain(error)).join("\n"));
    };

    let ignored = kafka_config.ignored.clone();
    let kafka = Settings::new(
        kafka_config,
        options.read_only,
        options.kafka_connection_rate.try_into().ok(),
    );
    let settings = kafka.clone();
    watched.push(Watched::new("kafka", files, move |files| {
        settings
            .replace(KafkaConfig::load(&sources, files)?)
            .map_err(|error| vec![error])
    }));
    Ok(Setup {
        kafka,
        ignored,
        authenticator,
        otlp,
        monitor_config,
        watched,
        keys,
    })
}

struct Access {
    authenticator: Authenticator,
    watched: Vec<Watched>,
    errors: ConfigErrors,
}

impl Access {
    /// Loads one part of the rules from `source`, now and whenever its files change.
    fn add<S: Send + 'static, T: 'static>(
        &mut self,
        name: &'static str,
        source: Option<S>,
        load: fn(&mut Files, &S) -> Result<T, ConfigErrors>,
        place: fn(&mut AuthConfig) -> &mut Option<Arc<T>>,
    ) {
        let Some(source) = source else { return };
        let authenticator = self.authenticator.clone();
        let apply = move |files: &mut Files| {
            let part = load(files, &source).map(Arc::new);
            authenticator.reconfigure(|config| match &part {
                Ok(part) => {
                    *place(config) = Some(part.clone());
                    config.failed_reloads.remove(name);
                }
                Err(_) => drop(config.failed_reloads.insert(name)),
            });
            part.map(drop)
        };
        self.watched
            .push(Watched::load(name, apply, &mut self.errors));
    }
}
