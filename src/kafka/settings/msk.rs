//! Reads the settings of AWS's login module for MSK.

use regex::Regex;
use reqsign_aws_v4::Credential;

use super::{jaas::Jaas, properties::RawProperties};
use crate::kafka::oauth::{MskIam, Role, TokenSource};

pub const OAUTH_HANDLER: &str = "IAMOAuthBearerLoginCallbackHandler";
pub const HANDLER_KEYS: [&str; 2] = [
    "sasl.client.callback.handler.class",
    "sasl.login.callback.handler.class",
];

pub fn translate(
    bootstrap: &str,
    properties: &mut RawProperties,
    jaas: &mut Jaas,
) -> Result<TokenSource, String> {
    HANDLER_KEYS
        .iter()
        .for_each(|key| drop(properties.take(key)));
    let variable = |name| std::env::var(name).ok().filter(|region| !region.is_empty());
    let region = (region_of(bootstrap)
        .or(variable("AWS_REGION"))
        .or(variable("AWS_DEFAULT_REGION")))
    .ok_or("MSK IAM needs a region, and the brokers' names have none; set AWS_REGION")?;
    let role = jaas.take(&["awsRoleArn"]).map(|arn| {
        let keys = jaas
            .take(&["awsRoleAccessKeyId"])
            .zip(jaas.take(&["awsRoleSecretAccessKey"]));
        Role {
            arn,
            session_name: jaas
                .take(&["awsRoleSessionName"])
                .unwrap_or("topicwire".into()),
            external_id: jaas.take(&["awsRoleExternalId"]),
            sts_region: jaas.take(&["awsStsRegion"]),
            credentials: keys.map(|(access_key_id, secret_access_key)| Credential {
                access_key_id,
                secret_access_key,
                session_token: jaas.take(&["awsRoleSessionToken"]),
                expires_in: None,
            }),
        }
    });
    let profile = jaas.take(&["awsProfileName"]);
    Ok(TokenSource::MskIam(MskIam {
        region,
        profile,
        role,
    }))
}

fn region_of(bootstrap: &str) -> Option<String> {
    let host =
        Regex::new(r"\.kafka[\w-]*\.([a-z]{2}(?:-[a-z]+)+-\d+)\.(?:amazonaws|api\.aws)").ok()?;
    Some(host.captures(bootstrap)?[1].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_region_is_in_a_brokers_name() {
        for (host, region) in [
            (
                "b-1.shop.a1b2c3.c2.kafka.eu-west-1.amazonaws.com",
                Some("eu-west-1"),
            ),
            (
                "boot-a1b2.c3.kafka-serverless.us-gov-east-1.amazonaws.com",
                Some("us-gov-east-1"),
            ),
            (
                "b-2.shop.a1.c4.kafka.cn-north-1.amazonaws.com.cn",
                Some("cn-north-1"),
            ),
            ("kafka.internal", None),
        ] {
            assert_eq!(region_of(&format!("{host}:9098")).as_deref(), region);
        }
    }
}
