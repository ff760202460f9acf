//! What a source's Secret holds. Its keys are those of Kubernetes' own types of Secrets, and Flux's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use k8s_openapi::api::core::v1::Secret;
use serde_json::Value;
use windrose_api::hash;

use super::http::server_of;

/// The credentials for one repository. The default has none.
#[derive(Clone, Default)]
pub(crate) struct Credentials {
    /// The hub namespace of the Secret. Teams share no fetch that needs credentials, even if theirs are the same.
    namespace: String,
    /// The value of the header `Authorization`.
    pub(super) authorization: Option<String>,
    /// Each of these is the text of a file.
    pub(super) ca: Option<String>,
    pub(super) identity: Option<String>,
    pub(super) known_hosts: Option<String>,
    docker_config: Option<String>,
}

impl Credentials {
    pub(crate) fn from_secret(secret: Secret) -> Result<Self, String> {
        let name = secret.metadata.name.unwrap_or_default();
        let data = secret.data.unwrap_or_default();
        // `kubectl create secret --from-file` keeps a file's line endings, and `--from-literal` may drop the last.
        let text =
            |key: &str| data.get(key).map(|bytes| String::from_utf8_lossy(&bytes.0).trim().replace('\r', ""));
        let file = |key: &str| text(key).map(|text| text + "\n");
        let authorization = match (text("username"), text("password")) {
            (Some(_), None) => return Err(format!("the Secret {name} has a username, and no password")),
            // Hosts that issue tokens take any name with them.
            (user, Some(password)) => Some(format!(
                "Basic {}",
                BASE64.encode(format!("{}:{password}", user.as_deref().unwrap_or("git")))
            )),
            (None, None) => None,
        };
        let credentials = Self {
            namespace: secret.metadata.namespace.unwrap_or_default(),
            authorization,
            ca: file("ca.crt"),
            identity: file("identity").or_else(|| file("ssh-privatekey")),
            known_hosts: file("known_hosts"),
            docker_config: text(".dockerconfigjson"),
        };
        match credentials.parts().iter().all(Option::is_none) {
            true => Err(format!(
                "the Secret {name} has none of the keys password, .dockerconfigjson, ca.crt, identity and known_hosts"
            )),
            false => Ok(credentials),
        }
    }

    /// What may be used at the URL `other`, of credentials that are for the URL `own`.
    pub(crate) fn passed_on(&self, own: &str, other: &str) -> Self {
        let server = |url: &str| url.parse().ok().and_then(|url| server_of(&url));
        let is_same_server = server(own).is_some() && server(own) == server(other);
        let authorization = self.authorization.clone().filter(|_| is_same_server);
        Self { authorization, identity: None, known_hosts: None, ..self.clone() }
    }

    /// The header `Authorization` for a registry, like `example.com:5000`.
    pub(super) fn for_registry(&self, registry: &str) -> Option<String> {
        let from_docker_config = || {
            let config: Value = self.docker_config.as_ref()?.parse().ok()?;
            let is_for_registry = |key: &str| {
                let host = key.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or(key);
                host.trim_start_matches("index.") == registry.trim_start_matches("registry-1.")
            };
            let (_, entry) = config["auths"].as_object()?.iter().find(|(key, _)| is_for_registry(key))?;
            let pair = entry["username"].as_str().zip(entry["password"].as_str());
            let encoded = pair.map(|(user, password)| BASE64.encode(format!("{user}:{password}")));
            Some(format!("Basic {}", encoded.as_deref().or(entry["auth"].as_str())?))
        };
        self.authorization.clone().or_else(from_docker_config)
    }

    /// Equal only for the same credentials in the same namespace.
    pub(super) fn hash(&self) -> String {
        hash::of_json(serde_json::json!([self.namespace, self.parts()]))
    }

    fn parts(&self) -> [Option<&str>; 5] {
        [&self.authorization, &self.ca, &self.identity, &self.known_hosts, &self.docker_config]
            .map(Option::as_deref)
    }
}
