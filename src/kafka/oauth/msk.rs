//! Amazon MSK's IAM tokens: a presigned URL, from AWS's usual chain of credentials.

use std::time::{Duration, SystemTime};

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use bytes::Bytes;
use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, AssumeRoleWithWebIdentityCredentialProvider, Credential,
    DefaultCredentialProvider, ECSCredentialProvider, EnvCredentialProvider,
    IMDSv2CredentialProvider, ProcessCredentialProvider, RequestSigner, StaticCredentialProvider,
};
use reqsign_command_execute_tokio::TokioCommandExecute;
use reqsign_core::{Context, HttpSend, OsEnv, ProvideCredential, ProvideCredentialDyn, Signer};
use reqsign_file_read_tokio::TokioFileRead;
use ureq::http::{Request, Response};

use super::presign::{self, Hashes, TOKEN_LIFE};
use crate::web;

/// Away from EC2, nothing answers at the instance metadata's address.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// `credential_process` could wait for ever.
const CHAIN_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone)]
pub struct MskIam {
    pub region: String,
    pub profile: Option<String>,
    pub role: Option<Role>,
}

/// A role to assume with the chain's credentials, or with `credentials`.
#[derive(Clone)]
pub struct Role {
    pub arn: String,
    /// The name is fixed, because it is part of the principal, and Kafka does not let a
    /// connection's principal change.
    pub session_name: String,
    pub external_id: Option<String>,
    pub sts_region: Option<String>,
    pub credentials: Option<Credential>,
}

type Provider = Box<dyn ProvideCredentialDyn<Credential = Credential>>;

impl MskIam {
    /// Returns a token, and how long it lasts. Its HTTP calls block the thread.
    pub(super) async fn fetch(&self) -> Result<(String, Duration), String> {
        let found = tokio::time::timeout(CHAIN_TIMEOUT, self.credentials()).await;
        let (credentials, origin) =
            found.map_err(|_| "AWS credentials were not found in time")??;
        let now = SystemTime::now();
        let life = match credentials.expires_in {
            None => TOKEN_LIFE,
            Some(expires) => (expires.as_system_time().duration_since(now).ok())
                .filter(|left| left.as_secs() > 0)
                .ok_or_else(|| format!("the AWS credentials of {origin} expired at {expires}"))?,
        };
        let url = presign::url(&self.region, credentials)
            .await
            .map_err(|error| format!("the MSK token cannot be signed: {error}"))?;
        Ok((URL_SAFE_NO_PAD.encode(url), life.min(TOKEN_LIFE)))
    }

    /// Returns the credentials, and the name of their source for error messages.
    async fn credentials(&self) -> Result<(Credential, String), String> {
        let context = Context::new()
            .with_env(OsEnv)
            .with_file_read(TokioFileRead)
            .with_command_execute(TokioCommandExecute)
            .with_crypto(Hashes::Plain)
            .with_http_send(Blocking(web::client("")));
        let Some(role) = &self.role else {
            return self.search(&context).await;
        };
        let own = match &role.credentials {
            Some(given) => given.clone(),
            None => self.search(&context).await?.0,
        };
        let mut source = StaticCredentialProvider::new(&own.access_key_id, &own.secret_access_key);
        if let Some(token) = &own.session_token {
            source = source.with_session_token(token);
        }
        let region = role.sts_region.as_ref().unwrap_or(&self.region);
        let signer = Signer::new(context.clone(), source, RequestSigner::new("sts", region));
        let mut provider = AssumeRoleCredentialProvider::new(role.arn.clone(), signer)
            .with_role_session_name(role.session_name.clone())
            .with_region(region.clone())
            .with_regional_sts_endpoint();
        if let Some(id) = &role.external_id {
            provider = provider.with_external_id(id.clone());
        }
        let origin = format!("the role {}", role.arn);
        match provider.provide_credential(&context).await {
            Ok(Some(credentials)) => Ok((credentials, origin)),
            Ok(None) => Err(format!("{origin} gives no AWS credentials")),
            Err(error) => Err(format!("{origin} cannot be assumed: {error}")),
        }
    }

    /// Tries each source in turn. The search stops at a source that is set up and fails, because a
    /// later source would give another identity.
    async fn search(&self, context: &Context) -> Result<(Credential, String), String> {
        let profile =
            (self.profile.clone().or(context.env_var("AWS_PROFILE"))).unwrap_or("default".into());
        let in_files = DefaultCredentialProvider::builder()
            .with_profile(&profile)
            .no_env();
        let in_files = in_files
            .no_web_identity()
            .no_process()
            .no_ecs()
            .no_imds()
            .build();
        let web_identity = AssumeRoleWithWebIdentityCredentialProvider::new();
        let of_profile = format!("the profile {profile:?} in ~/.aws");
        let mut chain: [(&str, Provider); _] = [
            ("AWS_ACCESS_KEY_ID", Box::new(EnvCredentialProvider::new())),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", Box::new(web_identity)),
            (&of_profile, Box::new(in_files)),
            (
                "its credential_process",
                Box::new(ProcessCredentialProvider::new().with_profile(&profile)),
            ),
            (
                "the container's endpoint",
                Box::new(ECSCredentialProvider::new()),
            ),
            (
                "EC2's instance metadata",
                Box::new(IMDSv2CredentialProvider::new()),
            ),
        ];
        if self.profile.is_some() {
            chain[..4].rotate_left(2);
        }
        let mut empty = Vec::new();
        for (origin, provider) in chain {
            match provider.provide_credential_dyn(context).await {
                Ok(Some(credentials)) => return Ok((credentials, origin.into())),
                Ok(None) => empty.push(origin),
                Err(error) => {
                    return Err(format!(
                        "no AWS credentials are in {}, and {origin} fails: {error}",
                        empty.join(", ")
                    ));
                }
            }
        }
        Err(format!("no AWS credentials are in {}", empty.join(", ")))
    }
}

/// Sends reqsign's requests. Blocking is safe, because tokens are fetched on their own thread.
#[derive(Debug)]
struct Blocking(ureq::Agent);

impl HttpSend for Blocking {
    async fn http_send(&self, request: Request<Bytes>) -> reqsign_core::Result<Response<Bytes>> {
        let request = self.0.configure_request(request.map(Vec::from));
        let request = request.timeout_connect(Some(CONNECT_TIMEOUT)).build();
        web::send(&self.0, request)
            .map_err(|error| reqsign_core::Error::unexpected(web::explain(error)))
    }
}
