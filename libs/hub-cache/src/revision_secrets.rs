//! The Secrets that store rollouts' revisions. They are Secrets because a template may contain one.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::api::ObjectMeta;
use kube::{Client, Error, Result};
use serde_json::json;
use windrose_controller::{Key, Objects};

/// A client for the revision Secrets, which are all in one namespace.
#[derive(Clone)]
pub struct RevisionSecrets {
    secrets: Objects,
    namespaces: Objects,
    namespace: Arc<str>,
}

impl RevisionSecrets {
    /// `hub_namespace` is the namespace that Windrose runs in.
    pub fn new(client: &Client, hub_namespace: &str) -> Self {
        Self {
            secrets: Objects::of::<Secret>(client),
            namespaces: Objects::of::<Namespace>(client),
            namespace: windrose_api::revisions_namespace(hub_namespace).into(),
        }
    }

    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Does nothing if a Secret of that name exists.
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
