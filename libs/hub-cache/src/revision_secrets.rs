//! The Secrets that hold rollouts' revisions. A template may have Secrets in it.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::ObjectMeta;
use kube::{Client, Error, Result};
use serde_json::json;
use windrose_controller::{Key, Objects};

#[derive(Clone)]
pub struct RevisionSecrets {
    secrets: Objects,
    namespaces: Objects,
    namespace: Arc<str>,
}

impl RevisionSecrets {
    /// `home` is the namespace that Windrose runs in.
    pub fn new(client: &Client, home: &str) -> Self {
        Self {
            secrets: Objects::of::<Secret>(client),
            namespaces: Objects::of::<Namespace>(client),
            namespace: windrose_api::revisions_namespace(home).into(),
        }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Leaves one of that name as it is.
    pub async fn create(&self, secret: &Secret) -> Result<()> {
        match self.secrets.create(&self.namespace, secret).await {
            // A hub that runs without the operator has nobody else to create the namespace.
            Err(Error::Api(status)) if status.is_not_found() => {
                let _ = self.namespaces.create("", &json!({"metadata": {"name": self.namespace}})).await?;
                self.secrets.create(&self.namespace, secret).await.map(drop)
            }
            outcome => outcome.map(drop),
        }
    }

    pub async fn get(&self, name: &str) -> Result<Option<Secret>> {
        self.secrets.get(&Key::new(self.namespace.clone(), name)).await
    }

    pub async fn list(&self, labels: &str) -> Result<Vec<ObjectMeta>> {
        self.secrets.list_metadata(&self.namespace, labels).await
    }

    pub async fn delete(&self, name: &str, uid: &str) -> Result<()> {
        self.secrets.delete(&Key::new(self.namespace.clone(), name), uid, None).await.map(drop)
    }
}
