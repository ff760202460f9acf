//! The checks that the API server cannot make by a policy. It keeps no state.
//!
//! `libs/install` says which writes are sent here. Windrose's own services are never among them.

mod clusters;
mod convert;
mod join_tokens;
mod telemetry;
mod placements;
mod review;
mod teams;

use std::convert::Infallible;
use std::sync::Arc;

use futures::future::LocalBoxFuture;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Namespace;
use kube::Client;
use serde_json::Value;
use tonic::body::Body;
use windrose_admission::{
    MUTATE_CLUSTER, MUTATE_REPLICA_SET, VALIDATE_CLUSTER, VALIDATE_JOIN, VALIDATE_PLACEMENT,
    VALIDATE_REPLICA_SET, VALIDATE_WORK,
};
use windrose_api::crds::CONVERSION_PATH;
use windrose_api::work::{Fault, MAX_MANIFEST_BYTES, check_manifests, check_size};
use windrose_controller::{FeatureGates, Key, Objects};
use windrose_grpc_server::Host;

use crate::review::{Review, Verdict};

/// An admission review holds two versions of one object, and a conversion a page of objects.
const MAX_BODY_BYTES: usize = 64 << 20;

#[derive(Clone, Debug, clap::Args)]
#[group(id = "webhook")]
pub struct Options {
    /// The most bytes of JSON that the manifests of one work may come to
    #[arg(long = "manifest-limit", alias = "manifestLimit", value_name = "BYTES")]
    #[arg(default_value_t = MAX_MANIFEST_BYTES)]
    manifest_limit: usize,
    #[command(flatten)]
    gates: FeatureGates,
}

struct Webhook {
    client: Client,
    manifest_limit: usize,
    default_set: bool,
}

pub fn run(host: Host, options: Options) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve(host, options))
}

async fn serve(host: Host, options: Options) -> anyhow::Result<()> {
    let [default_cluster_set] = options.gates.read([("DefaultClusterSet", true)])?;
    let webhook = Arc::new(Webhook {
        client: host.client.clone(),
        manifest_limit: options.manifest_limit,
        default_set: default_cluster_set,
    });
    host.serve_http(tower::service_fn(move |request| {
        let webhook = webhook.clone();
        let result = move |request| async move { respond(webhook.answer(request).await) };
        async move { Ok::<_, Infallible>(telemetry::review(request, result).await) }
    }))
    .await
}

type Refusal = (StatusCode, String);

impl Webhook {
    async fn answer(&self, request: Request<Body>) -> Result<Value, Refusal> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map_err(bad_request)?.to_bytes();
        let review = || Review::parse(&body).map_err(bad_request);
        match head.uri.path() {
            VALIDATE_WORK => review().map(|review| review.answer(self.check_work("spec", &review.object["spec"]))),
            VALIDATE_REPLICA_SET => review().map(|review| {
                review.answer(
                    self.check_work("spec.manifestWorkTemplate", &review.object["spec"]["manifestWorkTemplate"]),
                )
            }),
            MUTATE_CLUSTER => review().map(|review| {
                review.answer(clusters::complete(&review.object, &review.old_object, self.default_set, Timestamp::now()))
            }),
            MUTATE_REPLICA_SET => review()
                .map(|review| review.answer(Ok(teams::run_as_team(&review.object, &review.namespace)))),
            VALIDATE_CLUSTER => self.ask(&review()?, check_namespace).await,
            VALIDATE_JOIN => self.ask(&review()?, join_tokens::check).await,
            VALIDATE_PLACEMENT => self.ask(&review()?, placements::check).await,
            CONVERSION_PATH => convert::answer(&body).map_err(bad_request),
            path => Err((StatusCode::NOT_FOUND, format!("there is no webhook at {path}"))),
        }
    }

    fn check_work(&self, path: &str, spec: &Value) -> Verdict {
        let checked = check_size(spec, self.manifest_limit).and_then(|()| check_manifests(spec));
        checked.map(|()| None).map_err(|fault| Fault { field: format!("{path}.{}", fault.field), ..fault })
    }

    /// For a check that reads from the hub.
    async fn ask<'a, F: Future<Output = kube::Result<Verdict>>>(
        &'a self,
        review: &'a Review,
        check: impl FnOnce(&'a Client, &'a Review) -> F,
    ) -> Result<Value, Refusal> {
        let unavailable = |error| (StatusCode::SERVICE_UNAVAILABLE, format!("reading from the hub: {error}"));
        Ok(review.answer(check(&self.client, review).await.map_err(unavailable)?))
    }
}

/// The cluster's permissions would be deleted with its namespace as soon as they were granted.
async fn check_namespace(client: &Client, review: &Review) -> kube::Result<Verdict> {
    let name = review.object["metadata"]["name"].as_str().unwrap_or_default();
    let namespace = Objects::of::<Namespace>(client).get::<Namespace>(&Key::new("", name)).await?;
    Ok(match namespace.and_then(|namespace| namespace.metadata.deletion_timestamp) {
        Some(_) => Err(Fault {
            field: "spec.hubAcceptsClient".to_owned(),
            problem: format!("the namespace {name} is being deleted; accept the cluster once it is gone"),
        }),
        None => Ok(None),
    })
}

fn bad_request(error: impl std::fmt::Display) -> Refusal {
    (StatusCode::BAD_REQUEST, format!("the request cannot be read: {error}"))
}

fn respond(result: Result<Value, Refusal>) -> Response<Body> {
    let (status, content_type, text) = match result {
        Ok(review) => (StatusCode::OK, "application/json", review.to_string()),
        Err((status, text)) => (status, "text/plain; charset=utf-8", text),
    };
    let mut response = Response::new(Body::new(text));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}
