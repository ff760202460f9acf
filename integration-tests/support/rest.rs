//! An API server as plain JSON, so that tests do not see it through the types under test.

use anyhow::Result;
use http::{Method, Request};
use serde_json::Value;
use windrose_sandbox::ControlPlane;

#[derive(Clone)]
pub(crate) struct Rest(kube::Client);

impl Rest {
    /// A client with the administrator's credentials.
    pub(crate) fn of(plane: &ControlPlane) -> Self {
        Self(plane.client().unwrap())
    }

    pub(crate) async fn get(&self, path: &str) -> Result<Value> {
        self.send(Method::GET, path, None).await
    }

    pub(crate) async fn list(&self, path: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.get(path).await?["items"].take())?)
    }

    /// Succeeds only if the API server answers "not found".
    pub(crate) async fn ensure_absent(&self, path: &str) -> Result<()> {
        match self.get(path).await {
            Ok(object) => anyhow::bail!("{path} is still there: {}", object["metadata"]),
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404) => {
                Ok(())
            }
            Err(error) => Err(error),
        }
    }

    pub(crate) async fn create(&self, collection: &str, object: Value) -> Value {
        self.send(Method::POST, collection, Some(object)).await.unwrap()
    }

    pub(crate) async fn merge(&self, path: &str, patch: Value) -> Value {
        self.send(Method::PATCH, path, Some(patch)).await.unwrap()
    }

    pub(crate) async fn delete(&self, path: &str) {
        self.send(Method::DELETE, path, None).await.unwrap();
    }

    pub(crate) async fn send(&self, method: Method, path: &str, body: Option<Value>) -> Result<Value> {
        let content_type =
            if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = Request::builder().method(method).uri(path).header("content-type", content_type);
        Ok(self
            .0
            .request(request.body(body.map(|json| json.to_string().into_bytes()).unwrap_or_default())?)
            .await?)
    }
}

/// Like `False Blocked: the message`, or empty if the current generation has no such condition.
pub(crate) fn condition(object: &Value, r#type: &str) -> String {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    let found = all.find(|condition| {
        condition["type"] == r#type && condition["observedGeneration"] == object["metadata"]["generation"]
    });
    let text = |condition: &Value, field| condition[field].as_str().unwrap().to_owned();
    found
        .map(|condition| {
            format!(
                "{} {}: {}",
                text(condition, "status"),
                text(condition, "reason"),
                text(condition, "message")
            )
        })
        .unwrap_or_default()
}
