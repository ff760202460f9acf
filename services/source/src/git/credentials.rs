//! What a source's Secret holds. Its keys are those of Kubernetes' own types of Secrets, and Flux's.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use k8s_openapi::api::core::v1::Secret;
use windrose_api::hash;

/// The credentials for one repository. The default has none.
#[derive(Default)]
pub(crate) struct Credentials {
    /// The hub namespace of the Secret. Teams share no fetch that needs credentials, even if theirs are the same.
    namespace: String,
    /// The value of the header `Authorization`.
    pub(super) authorization: Option<String>,
    /// Each of these is the text of a file.
    pub(super) ca: Option<String>,
    pub(super) identity: Option<String>,
    pub(super) known_hosts: Option<String>,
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
        };
        match credentials.parts().iter().all(Option::is_none) {
            true => Err(format!(
                "the Secret {name} has none of the keys password, ca.crt, identity and known_hosts"
            )),
            false => Ok(credentials),
        }
    }

    /// Equal only for the same credentials in the same namespace.
    pub(super) fn hash(&self) -> String {
        hash::of_json(serde_json::json!([self.namespace, self.parts()]))
    }

    fn parts(&self) -> [Option<&str>; 4] {
        [&self.authorization, &self.ca, &self.identity, &self.known_hosts].map(Option::as_deref)
    }
}
