//! Encrypts each cluster's referenced Secrets, and puts them into its work.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use windrose_api::hash;
use windrose_api::work::{BundleRef, SealedKey, SealedSecrets};
use windrose_bundle::{BundleKey, NamingKey, PackedBundle};

use crate::{
    BundleSupport, ClusterFacts, ClustersWithFacts, HubSecrets, RenderInputs, RenderedWork, RenderedWorks,
    Renderer,
};

/// The most JSON that one cluster's referenced Secrets may come to. They must fit into a work, and into a plan shard.
const MAX_SECRETS_BYTES: usize = 256 << 10;

/// The Secrets that a revision may refer to, with what is needed to encrypt them.
#[derive(Clone)]
pub struct SecretSource {
    /// The replica set's hub namespace.
    pub namespace: Arc<str>,
    pub secrets: Arc<HubSecrets>,
    pub naming_key: NamingKey,
}

/// A work's `sealedSecrets` without their data, which many clusters may share.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkSecrets {
    pub name: Arc<str>,
    pub sealed_key: SealedKey,
}

/// The referenced Secrets of a revision's clusters.
pub(crate) struct ClusterSecrets {
    source: Arc<HubSecrets>,
    by_inputs: HashMap<RenderInputs, OrCause<Arc<EncryptedSecrets>>>,
    by_cluster: HashMap<Arc<str>, OrCause<(Arc<EncryptedSecrets>, SealedKey)>>,
}

/// The error says why a cluster cannot have its Secrets.
type OrCause<T> = Result<T, Arc<str>>;

struct EncryptedSecrets {
    name: Arc<str>,
    key: BundleKey,
    /// In base64.
    data: Arc<str>,
}

impl ClusterSecrets {
    /// Encrypts once for each distinct [`RenderInputs`]. `earlier` is a previous result for the same `renderer`.
    pub(crate) fn new(
        renderer: &Renderer,
        source: &SecretSource,
        clusters: &ClustersWithFacts,
        earlier: Option<&Self>,
    ) -> Self {
        let unchanged = earlier.filter(|earlier| Arc::ptr_eq(&earlier.source, &source.secrets));
        let mut by_inputs = HashMap::new();
        let mut seal = |cluster: &str, facts: &ClusterFacts| {
            let recipient = recipient(&facts.bundle_support)?;
            let encrypted = by_inputs.entry(renderer.inputs(cluster, facts)?).or_insert_with_key(|inputs| {
                let known = unchanged.and_then(|earlier| earlier.by_inputs.get(inputs)).cloned();
                known.unwrap_or_else(|| encrypt(renderer, inputs, source).map(Arc::new).map_err(Arc::from))
            });
            let encrypted = encrypted.clone()?;
            let reused = earlier
                .and_then(|earlier| earlier.by_cluster.get(cluster)?.as_ref().ok())
                .filter(|(old, key)| old.name == encrypted.name && key.recipient == recipient);
            let key = reused.map(|(_, key)| key.clone()).or_else(|| encrypted.key.seal_to(recipient));
            Ok((encrypted, key.ok_or(BundleSupport::INVALID_KEY)?))
        };
        let by_cluster = clusters.iter().map(|(name, facts)| (name.clone(), seal(name, facts))).collect();
        Self { source: source.secrets.clone(), by_inputs, by_cluster }
    }

    /// Calls `render` for the clusters that have their Secrets, and adds those to each work. The other clusters fail.
    pub(crate) fn add_to(
        &self,
        clusters: &ClustersWithFacts,
        render: impl FnOnce(&ClustersWithFacts) -> RenderedWorks,
    ) -> RenderedWorks {
        let has_secrets = |name: &str| self.by_cluster.get(name).is_some_and(Result::is_ok);
        let mut works = render(&clusters.iter().filter(|(name, _)| has_secrets(name)).cloned().collect());
        for (cluster, outcome) in &self.by_cluster {
            let outcome = outcome.clone().and_then(|(encrypted, sealed_key)| {
                let secrets = WorkSecrets { name: encrypted.name.clone(), sealed_key };
                let work = RenderedWork::clone(works.of(cluster)?);
                let content = secrets.content_hash(&work.content).into();
                Ok(Arc::new(RenderedWork { content, secrets: Some(secrets), ..work }))
            });
            works.set(cluster, outcome);
        }
        works
    }

    /// The `data` of the cluster's `sealedSecrets`.
    pub(crate) fn data(&self, cluster: &str) -> Option<&Arc<str>> {
        self.by_cluster.get(cluster)?.as_ref().ok().map(|(encrypted, _)| &encrypted.data)
    }
}

/// Leaves out the Secrets.
impl std::fmt::Debug for ClusterSecrets {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the Secrets of {} clusters", self.by_cluster.len())
    }
}

impl WorkSecrets {
    /// The content hash of a work that has these Secrets, from the one that it has without them.
    pub fn content_hash(&self, without_secrets: &str) -> String {
        hash::of_bytes([without_secrets, &self.name].concat())
    }

    /// A placeholder keeps an agent that cannot open the Secrets from pruning them. A bundle has its own.
    pub fn write_into(&self, spec: &mut Value, data: &str) {
        let Self { name, sealed_key } = self.clone();
        spec["sealedSecrets"] =
            json!(SealedSecrets { name: name.to_string(), data: data.to_owned(), sealed_key });
        if BundleRef::of(spec).is_none()
            && let Some(Value::Array(manifests)) = spec.pointer_mut("/workload/manifests")
        {
            manifests.push(BundleRef::placeholder(""));
        }
    }
}

/// No work has a referenced Secret in readable form, since more people may read works than Secrets.
fn recipient(support: &BundleSupport) -> Result<&str, &'static str> {
    match support {
        BundleSupport::Unknown => Err(BundleSupport::NOT_REPORTED),
        BundleSupport::Unsupported => Err(
            "the rollout refers to Secrets, which its agent cannot decrypt; upgrade the agent to Windrose's",
        ),
        BundleSupport::Key(recipient) => Ok(recipient),
    }
}

fn encrypt(
    renderer: &Renderer,
    inputs: &RenderInputs,
    source: &SecretSource,
) -> Result<EncryptedSecrets, String> {
    let contents = renderer.render_secrets(inputs, &source.secrets)?;
    if contents.bytes() > MAX_SECRETS_BYTES {
        return Err(format!(
            "its referenced Secrets come to {} KiB, and the limit is {}",
            contents.bytes() >> 10,
            MAX_SECRETS_BYTES >> 10
        ));
    }
    let packed = PackedBundle::new(&contents, &source.namespace, &source.naming_key)
        .map_err(|error| error.to_string())?;
    Ok(EncryptedSecrets { data: packed.to_base64().into(), name: packed.name.into(), key: packed.key })
}
