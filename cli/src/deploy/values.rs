//! The syntax of `--value` and `--secret`.

use windrose_proto::v1::{DeploySecret, DeployValue, DeployValueSource};

pub(super) fn parse_value(text: &str) -> Result<DeployValue, &'static str> {
    const USAGE: &str = "write NAME=name, NAME=label:KEY, NAME=claim:NAME or NAME=secret:NAME:KEY, such as \
                         region=label:region";
    let (name, source) = text.split_once('=').ok_or(USAGE)?;
    let mut words = source.splitn(3, ':');
    let (source, secret_name, key, default) = match (words.next(), words.next(), words.next()) {
        (Some("name"), None, _) => (DeployValueSource::Name, "", "", None),
        (Some("label"), Some(key), default) => (DeployValueSource::Label, "", key, default),
        (Some("claim"), Some(key), default) => (DeployValueSource::Claim, "", key, default),
        (Some("secret"), Some(secret_name), Some(key)) => (DeployValueSource::Secret, secret_name, key, None),
        _ => return Err(USAGE),
    };
    Ok(DeployValue {
        name: name.to_owned(),
        source: source.into(),
        secret_name: secret_name.to_owned(),
        key: key.to_owned(),
        default_text: default.map(str::to_owned),
    })
}

pub(super) fn parse_secret(text: &str) -> Result<DeploySecret, &'static str> {
    let (name, target) = text.split_once('=').unwrap_or((text, ""));
    if name.is_empty() || name.contains('/') || text.ends_with(['=', '/']) {
        return Err(
            "write NAME, NAME=TARGET or NAME=NAMESPACE/TARGET, where NAME is in the app's hub namespace",
        );
    }
    let (namespace, target) = target.split_once('/').unwrap_or(("", target));
    Ok(DeploySecret {
        name: name.to_owned(),
        target_namespace: namespace.to_owned(),
        target_name: target.to_owned(),
    })
}

/// The name in `NAME-`, which removes a reference as `kubectl label` removes a label.
pub(super) fn removed(secret: &DeploySecret) -> Option<&str> {
    secret.name.strip_suffix('-').filter(|_| secret.target_name.is_empty())
}
