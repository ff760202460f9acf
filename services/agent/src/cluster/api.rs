//! Requests for objects of any kind.

use std::sync::Arc;

use http::header::CONTENT_TYPE;
use http::{Method, Request, request};
use kube::Client;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, PercentEncode, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use windrose_api::work::ServerSideApply;

use super::{Error, LiveObject, Result, TargetObject};
use crate::json;

/// The field manager of every write except a server-side apply. Tools that ignore what Open Cluster Management's agent
/// writes know it by this name.
pub(crate) const FIELD_MANAGER: &str = "work-agent";

const JSON: &str = "application/json";
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

/// A client for the managed cluster's objects of any kind.
#[derive(Clone)]
pub(crate) struct ClusterApi(Client);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WriteMode {
    Write,
    /// The server says what it would store, and stores nothing.
    DryRun,
}

impl ClusterApi {
    pub(crate) fn new(client: Client) -> Self {
        Self(client)
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0
    }

    pub(crate) async fn get(&self, target: &TargetObject) -> Result<Option<Arc<LiveObject>>> {
        match self.send(Request::get(object_path(target)), None, Some(target)).await {
            Err(Error::NotFound) => Ok(None),
            found => found.map(Some),
        }
    }

    pub(crate) async fn create(
        &self,
        target: &TargetObject,
        body: &Value,
        mode: WriteMode,
    ) -> Result<Arc<LiveObject>> {
        let request = write_request(Method::POST, &collection_path(target), JSON, mode);
        self.send(request, Some(body), Some(target)).await
    }

    /// A dry run of creating the object while impersonating `user`. If that is forbidden, returns the server's whole
    /// message, since it alone lists the permissions that the user lacks.
    pub(crate) async fn refusal_to_create_as(
        &self,
        user: &str,
        groups: &[String],
        target: &TargetObject,
        body: &Value,
    ) -> Result<Option<String>> {
        let request = write_request(Method::POST, &collection_path(target), JSON, WriteMode::DryRun)
            .header("impersonate-user", user);
        let request =
            groups.iter().fold(request, |request, group| request.header("impersonate-group", group));
        match self.0.request_text(with_body(request, Some(body))?).await {
            Ok(_) => Ok(None),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(None),
            Err(kube::Error::Api(status)) if status.is_forbidden() => Ok(Some(status.message)),
            Err(error) => Err(Error::new(error, Some(target))),
        }
    }

    /// The uid and resource version in `body` are the write's preconditions.
    pub(crate) async fn replace(
        &self,
        target: &TargetObject,
        body: &Value,
        mode: WriteMode,
    ) -> Result<Arc<LiveObject>> {
        self.send(write_request(Method::PUT, &object_path(target), JSON, mode), Some(body), Some(target))
            .await
    }

    pub(crate) async fn apply(
        &self,
        target: &TargetObject,
        body: &Value,
        settings: &ServerSideApply,
        mode: WriteMode,
    ) -> Result<Arc<LiveObject>> {
        let manager = escape(&settings.field_manager);
        let force = settings.force;
        let url = format!("{}?fieldManager={manager}&force={force}{}", object_path(target), mode.query());
        let request = Request::patch(url).header(CONTENT_TYPE, "application/apply-patch+yaml");
        self.send(request, Some(body), Some(target)).await
    }

    /// Sends a merge patch if the object is still at this uid and version. A patch of `status` goes to
    /// that subresource.
    pub(crate) async fn merge(
        &self,
        target: &TargetObject,
        (uid, version): (&str, &str),
        mut patch: Value,
    ) -> Result<Arc<LiveObject>> {
        json::set(&mut patch, &["metadata", "uid"], uid.into());
        json::set(&mut patch, &["metadata", "resourceVersion"], version.into());
        let path = object_path(target) + if patch.get("status").is_some() { "/status" } else { "" };
        let request = write_request(Method::PATCH, &path, "application/merge-patch+json", WriteMode::Write);
        self.send(request, Some(&patch), Some(target)).await
    }

    /// Deletes the object if it is still at this uid and version, so that an object which another work has just adopted
    /// stays. The response is the object only if a finalizer blocks the deletion.
    pub(crate) async fn delete(
        &self,
        target: &TargetObject,
        (uid, version): (&str, &str),
    ) -> Result<Arc<LiveObject>> {
        let preconditions = json!({"uid": uid, "resourceVersion": version});
        let options = json!({"propagationPolicy": "Background", "preconditions": preconditions});
        let request = Request::delete(object_path(target)).header(CONTENT_TYPE, JSON);
        self.send(request, Some(&options), Some(target)).await
    }

    /// The discovery document of a group, or with a version, of its resources. `None` if not served.
    pub(super) async fn discover<T: DeserializeOwned>(
        &self,
        group: &str,
        version: &str,
    ) -> Result<Option<T>> {
        match self.send(Request::get(prefix(group, version).trim_end_matches('/')), None, None).await {
            Err(Error::KindNotServed) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn send<T: DeserializeOwned>(
        &self,
        request: request::Builder,
        body: Option<&Value>,
        target: Option<&TargetObject>,
    ) -> Result<T> {
        let request = with_body(request, body)?;
        let answer = self.0.request_text(request).await.map_err(|error| Error::new(error, target))?;
        serde_json::from_str(&answer).map_err(|error| Error::unreadable(&error))
    }
}

fn with_body(request: request::Builder, body: Option<&Value>) -> Result<http::Request<Vec<u8>>> {
    let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
    request.body(body).map_err(|error| Error::Refused {
        code: 400,
        message: format!("cannot form the request: {error}"),
        immutable: None,
    })
}

impl WriteMode {
    fn query(self) -> &'static str {
        if self == Self::DryRun { "&dryRun=All" } else { "" }
    }
}

/// Without strict validation, the server drops a field that it does not know and answers with success.
fn write_request(
    method: Method,
    path: &str,
    content_type: &'static str,
    mode: WriteMode,
) -> request::Builder {
    let validation = if method == Method::PATCH { "" } else { "&fieldValidation=Strict" };
    let url = format!("{path}?fieldManager={FIELD_MANAGER}{validation}{}", mode.query());
    Request::builder().method(method).uri(url).header(CONTENT_TYPE, content_type)
}

fn prefix(group: &str, version: &str) -> String {
    match group {
        "" => format!("/api/{}", escape(version)),
        group => format!("/apis/{}/{}", escape(group), escape(version)),
    }
}

fn collection_path(TargetObject { kind, key }: &TargetObject) -> String {
    let prefix = prefix(&kind.group, &kind.version);
    let plural = escape(&kind.plural);
    match &*key.namespace {
        "" => format!("{prefix}/{plural}"),
        namespace => format!("{prefix}/namespaces/{}/{plural}", escape(namespace)),
    }
}

fn object_path(target: &TargetObject) -> String {
    format!("{}/{}", collection_path(target), escape(&target.key.name))
}

/// The name of an RBAC object may hold spaces and question marks.
fn escape(segment: &str) -> PercentEncode<'_> {
    utf8_percent_encode(segment, RESERVED)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::Kind;
    use crate::testing::{echo, server};

    #[tokio::test]
    async fn a_deletion_is_of_one_version_of_one_object_and_takes_its_dependents_along() {
        let (client, requests) = server(echo);
        let target = TargetObject::new(Kind::named("batch/v1 Job"), "shop", "a");
        ClusterApi::new(client).delete(&target, ("u", "7")).await.unwrap();
        let preconditions = json!({"uid": "u", "resourceVersion": "7"});
        let expected = json!({"propagationPolicy": "Background", "preconditions": preconditions});
        assert_eq!(*requests.take()[0].body(), expected);
    }
}
