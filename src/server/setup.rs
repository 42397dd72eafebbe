//! Reads every setting, and reports all their mistakes at once. It blocks.

use std::{path::PathBuf, sync::Arc};

use anyhow::bail;
use itertools::Itertools;

use super::{
    Options,
    reload::{KeySource, Watched},
};
use crate::{
    access::{Gate, Issuer, Policy, Rules, Tls, Tokens},
    files::{Files, Mistakes},
    kafka::{Account, Settings},
    lag::Monitoring,
    model::text::plain,
    telemetry::Otlp,
};

pub struct Setup {
    pub kafka: Settings,
    /// A sentence for each setting of Kafka's that has no effect.
    pub ignored: Vec<String>,
    pub gate: Gate,
    pub otlp: Otlp,
    pub monitoring: Monitoring,
    pub watched: Vec<Watched>,
    pub keys: Option<KeySource>,
}

pub fn load(options: &Options) -> anyhow::Result<Setup> {
    let security = &options.security;
    let mut access = Access {
        gate: Gate::new(Rules {
            fetches_keys: security.jwks_url().is_some(),
            allows_anonymous: security.allows_anonymous(),
            sessions_per_caller: security.max_sessions_per_caller,
            read_only: options.read_only,
            ..Rules::default()
        }),
        watched: Vec::new(),
        mistakes: security.mistakes(options.listen),
    };
    access.add("tls", security.tls(), Tls::load, |it| &mut it.tls);
    access.add(
        "tokens",
        security.tokens.clone(),
        |files, it| Tokens::load(files, it),
        |it| &mut it.tokens,
    );
    access.add(
        "policy",
        security.access_policy.clone(),
        |files, it| Policy::load(files, it),
        |it| &mut it.policy,
    );
    let key_file = security
        .jwks
        .as_ref()
        .filter(|_| security.jwks_url().is_none());
    let key_file = key_file.map(|it| (PathBuf::from(it), security.expected()));
    let load_keys = |files: &mut Files, (path, expected): &(PathBuf, _)| {
        let jwks = files
            .text(path)
            .map_err(|it| vec![format!("--jwks {it}")])?;
        Issuer::new(Clone::clone(expected), &jwks)
            .map_err(|it| vec![format!("--jwks {}: {it}", path.display())])
    };
    access.add("jwks", key_file, load_keys, |it| &mut it.issuer);
    let Access {
        gate,
        mut watched,
        mut mistakes,
    } = access;

    let mut keys = security
        .jwks_url()
        .map(|url| KeySource::new(url, security.expected()));
    match keys.as_mut().map(KeySource::fetch) {
        Some(Ok(issuer)) => gate.amend(|it| it.issuer = issuer.map(Arc::new)),
        Some(Err(more)) => mistakes.extend(more),
        None => {}
    }
    let (sources, mut files) = (options.kafka(), Files::default());
    let account = Account::load(&sources, &mut files).map_err(|it| mistakes.extend(it));
    let monitoring = options.monitoring().map_err(|it| mistakes.push(it.message));
    if let Err(error) = tracing_subscriber::EnvFilter::try_new(&options.log) {
        mistakes.push(format!("--log: {error}"));
    }
    let otlp = Otlp::from_variables().map_err(|it| mistakes.extend(it));
    let (Ok(account), Ok(monitoring), Ok(otlp), []) = (account, monitoring, otlp, &mistakes[..])
    else {
        bail!(mistakes.iter().map(|it| plain(it)).join("\n"));
    };

    let ignored = account.ignored.clone();
    let kafka = Settings::new(account, options.read_only);
    let settings = kafka.clone();
    watched.push(Watched::new("kafka", files, move |files| {
        settings
            .replace(Account::load(&sources, files)?)
            .map_err(|it| vec![it])
    }));
    Ok(Setup {
        kafka,
        ignored,
        gate,
        otlp,
        monitoring,
        watched,
        keys,
    })
}

struct Access {
    gate: Gate,
    watched: Vec<Watched>,
    mistakes: Mistakes,
}

impl Access {
    /// Loads one part of the rules from `source`, now and whenever its files change.
    fn add<S: Send + 'static, T: 'static>(
        &mut self,
        name: &'static str,
        source: Option<S>,
        load: fn(&mut Files, &S) -> Result<T, Mistakes>,
        place: fn(&mut Rules) -> &mut Option<Arc<T>>,
    ) {
        let Some(source) = source else { return };
        let (gate, mut files) = (self.gate.clone(), Files::default());
        let apply = move |files: &mut Files| {
            let part = Arc::new(load(files, &source)?);
            gate.amend(|rules| *place(rules) = Some(part));
            Ok(())
        };
        self.mistakes
            .append(&mut apply(&mut files).err().unwrap_or_default());
        self.watched.push(Watched::new(name, files, apply));
    }
}
