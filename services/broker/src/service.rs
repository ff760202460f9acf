//! The gRPC service. Every call is about one cluster, and is authorized for that cluster alone.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures::stream::{self, BoxStream};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};
use tonic::metadata::MetadataValue;
use tonic::{Request, Response, Status};
use windrose_api::cluster::check_cluster_name;
use windrose_cloudevents::resync::SpecResync;
use windrose_cloudevents::work::StatusReport;
use windrose_cloudevents::{
    Action, CA_BUNDLE_HEADER, DataType, Event, HUB_SOURCE, MARKS_ENDS_HEADER, MalformedEvent,
    SUBSCRIPTION_HEADER, Subresource, object, to_grpc_status,
};
use windrose_controller::ErrorExt;
use windrose_proto::cloudevents::cloud_event_service_server::CloudEventService;
use windrose_proto::cloudevents::{CloudEvent, PublishRequest, SubscriptionRequest};
use windrose_telemetry::metrics;

use crate::access::{AgentAuthorizer, AgentPermission, CallerCredentials, CallerIdentity};
use crate::bundles::BundleServer;
use crate::feed::Feed;
use crate::listener::ConnectionInfo;
use crate::objects::ObjectSource;
use crate::source::{Source, WorkSource};
use crate::subscriptions::{SubscriberId, Subscription, Subscriptions};
use crate::writes::{HubWrite, unsupported};

/// How often an idle stream is authorized again when heartbeats are disabled.
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(10);

static PUBLISHED: LazyLock<Family<[(&str, String); 2], Counter>> =
    LazyLock::new(|| metrics::register("broker_events", "Events that agents have sent, by their outcome"));

/// The state that all calls share.
pub(crate) struct Broker {
    pub client: kube::Client,
    pub authorizer: AgentAuthorizer,
    pub subscriptions: Arc<Subscriptions>,
    pub works: Arc<dyn WorkSource>,
    pub bundles: Arc<BundleServer>,
    pub clusters: Arc<ObjectSource>,
    pub signing_requests: Arc<ObjectSource>,
    pub leases: Arc<ObjectSource>,
    pub addons: Arc<ObjectSource>,
    pub heartbeat: Option<Duration>,
}

/// The handlers of `CloudEventService`.
pub(crate) struct BrokerHandler(pub Arc<Broker>);

/// An open `Subscribe` stream. It keeps the credentials to authorize the agent again.
struct OpenStream {
    broker: Arc<Broker>,
    credentials: CallerCredentials,
    feed: Feed,
    /// A client may judge liveness by heartbeats alone, so events do not delay the next heartbeat.
    last_heartbeat: Instant,
}

#[tonic::async_trait]
impl CloudEventService for BrokerHandler {
    type SubscribeStream = BoxStream<'static, Result<CloudEvent, Status>>;

    async fn publish(&self, request: Request<PublishRequest>) -> Result<Response<()>, Status> {
        let (credentials, connection_id) = caller(&request);
        let identity = self.0.authorizer.authenticate(&credentials).await?;
        let epoch = request.extensions().get::<ConnectionInfo>().map(|connection_info| connection_info.epoch);
        let event = Event::try_from(request.into_inner().event.unwrap_or_default()).map_err(invalid)?;
        let outcome = self.0.receive(&identity, (connection_id, epoch), &event).await;
        let code = format!("{:?}", outcome.as_ref().map_or_else(Status::code, |()| tonic::Code::Ok));
        PUBLISHED.get_or_create(&[("type", event.kind.data.name().to_owned()), ("code", code)]).inc();
        outcome.map(Response::new)
    }

    async fn subscribe(
        &self,
        request: Request<SubscriptionRequest>,
    ) -> Result<Response<Self::SubscribeStream>, Status> {
        let broker = &self.0;
        let (credentials, connection_id) = caller(&request);
        let identity = broker.authorizer.authenticate(&credentials).await?;
        let SubscriptionRequest { cluster_name: cluster, data_type, .. } = request.get_ref();
        let data: DataType = data_type.parse().map_err(invalid)?;
        check_name(cluster)?;
        let source: Option<Arc<dyn Source>> = match data {
            DataType::Works => Some(broker.works.clone()),
            DataType::Clusters => Some(broker.clusters.clone()),
            DataType::SigningRequests => Some(broker.signing_requests.clone()),
            DataType::Leases => Some(broker.leases.clone()),
            DataType::Addons | DataType::BetaAddons => Some(broker.addons.clone()),
            DataType::Tokens => None,
            DataType::Events => return Err(Status::invalid_argument("events have no stream")),
        };
        broker
            .authorizer
            .authorize(&identity, cluster, &AgentPermission::to_subscribe(data, cluster))
            .await?;
        // The subscription is registered before the response headers go out, so no resync request can miss it.
        let guard = broker.subscriptions.open(
            cluster,
            data,
            Some(SubscriberId { user: identity.user.clone(), connection_id }),
        );
        let open_stream = OpenStream {
            broker: broker.clone(),
            credentials,
            feed: Feed::new(source, HUB_SOURCE, guard),
            last_heartbeat: Instant::now(),
        };
        let events = stream::try_unfold(open_stream, |mut open_stream| async {
            Ok(Some((open_stream.next().await?, open_stream)))
        });
        let mut response = Response::new(Box::pin(events) as Self::SubscribeStream);
        response.metadata_mut().insert(SUBSCRIPTION_HEADER, fastrand::u64(..).into());
        response.metadata_mut().insert(MARKS_ENDS_HEADER, 1.into());
        let ca_bundle = request
            .extensions()
            .get::<ConnectionInfo>()
            .and_then(|connection_info| connection_info.ca_bundle.as_deref());
        if let Some(bundle) = ca_bundle.filter(|_| request.metadata().contains_key(CA_BUNDLE_HEADER)) {
            response.metadata_mut().insert_bin(CA_BUNDLE_HEADER, MetadataValue::from_bytes(bundle));
        }
        Ok(response)
    }
}

impl OpenStream {
    /// The next event or heartbeat. A revoked permission ends the stream before either is sent.
    async fn next(&mut self) -> Result<CloudEvent, Status> {
        loop {
            let interval = self.broker.heartbeat.unwrap_or(IDLE_CHECK_INTERVAL);
            let left = interval.saturating_sub(self.last_heartbeat.elapsed());
            if !left.is_zero()
                && let Ok(event) = timeout(left, self.feed.next()).await
            {
                return self.authorize().await.map(|()| event.into());
            }
            let since = std::mem::replace(&mut self.last_heartbeat, Instant::now());
            if self.broker.authorizer.has_revoked_since(since) {
                self.authorize().await?;
            }
            if self.broker.heartbeat.is_some() {
                return Ok(Event::heartbeat());
            }
        }
    }

    async fn authorize(&mut self) -> Result<(), Status> {
        let Subscription { cluster, data, .. } = &**self.feed.subscription();
        let identity = self.broker.authorizer.authenticate(&self.credentials).await?;
        self.broker
            .authorizer
            .authorize(&identity, cluster, &AgentPermission::to_subscribe(*data, cluster))
            .await
    }
}

impl Broker {
    async fn receive(
        &self,
        identity: &CallerIdentity,
        (connection_id, epoch): (u64, Option<i64>),
        event: &Event,
    ) -> Result<(), Status> {
        let kind = event.kind;
        let cluster = event.cluster();
        check_name(cluster)?;
        let is_object = kind.data != DataType::Works && kind.action != Action::Resync;
        let object = if is_object { event.data() } else { Ok(Value::Null) };
        let name =
            object.as_ref().ok().and_then(|object| object["metadata"]["name"].as_str()).unwrap_or_default();
        self.authorizer
            .authorize(identity, cluster, &AgentPermission::to_publish(kind, cluster, name))
            .await?;

        let subscriber = SubscriberId { user: identity.user.clone(), connection_id };
        let subscriptions = || match self.subscriptions.of_subscriber(&subscriber, cluster, kind.data) {
            subscriptions if subscriptions.is_empty() => {
                Err(Status::unavailable("subscribe first, on the same connection"))
            }
            subscriptions => Ok(subscriptions),
        };
        match (kind.data, kind.part, kind.action) {
            (_, Subresource::Spec, Action::Resync) => {
                let request = SpecResync::of(event).map_err(invalid)?;
                subscriptions()?.iter().for_each(|subscription| subscription.resync(request.clone()));
            }
            (DataType::Works, Subresource::Status, Action::Update | Action::ResyncResponse) => {
                let report = StatusReport::of(event).map_err(invalid)?;
                self.works.report(cluster, &report, epoch).await.map_err(status_from_kube_error)?;
            }
            (DataType::Works, Subresource::Spec, Action::BundleRequest) => {
                let subscriptions = subscriptions()?;
                let response = self.bundles.respond(cluster, event.data().map_err(invalid)?).await?;
                subscriptions
                    .iter()
                    .for_each(|subscription| subscription.respond(response.event(HUB_SOURCE, cluster)));
            }
            (DataType::Tokens, Subresource::Spec, Action::Create) => {
                let request = object.map_err(invalid)?;
                let subscriptions = subscriptions()?;
                let metadata = &request["metadata"];
                let metadata =
                    json!({"name": metadata["name"], "namespace": cluster, "uid": metadata["uid"]});
                let issued = self.write(identity, event, request).await?;
                let response =
                    json!({"metadata": metadata, "spec": issued["spec"], "status": issued["status"]});
                subscriptions.iter().for_each(|subscription| {
                    subscription.respond(object::event(kind, HUB_SOURCE, cluster, &response));
                });
            }
            _ if is_object => drop(self.write(identity, event, object.map_err(invalid)?).await?),
            _ => return Err(unsupported(kind)),
        }
        Ok(())
    }

    async fn write(&self, identity: &CallerIdentity, event: &Event, object: Value) -> Result<Value, Status> {
        let write = HubWrite::of(event.kind, event.cluster(), identity, object)?;
        if let Some(cluster_set) = write.joined_cluster_set() {
            self.authorizer
                .authorize(identity, event.cluster(), &[AgentPermission::to_join_cluster_set(cluster_set)])
                .await?;
        }
        write.send(&self.client).await.map_err(status_from_kube_error)
    }
}

fn caller<T>(request: &Request<T>) -> (CallerCredentials, u64) {
    let header = request.metadata().get("authorization").and_then(|value| value.to_str().ok());
    let token = header
        .and_then(|header| header.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let token = token.map(|(_, token)| token.trim().to_owned()).filter(|token| !token.is_empty());
    let connection_info = request.extensions().get::<ConnectionInfo>();
    (
        CallerCredentials {
            token,
            certificate_identity: connection_info.and_then(|info| info.certificate_identity.clone()),
        },
        connection_info.map_or(0, |info| info.id),
    )
}

fn check_name(cluster: &str) -> Result<(), Status> {
    check_cluster_name(cluster).map_err(|why| Status::invalid_argument(format!("the cluster's name {why}")))
}

#[allow(clippy::needless_pass_by_value, reason = "it is passed to map_err")]
fn invalid(error: MalformedEvent) -> Status {
    Status::invalid_argument(error.to_string())
}

fn status_from_kube_error(error: kube::Error) -> Status {
    match error {
        // A 401 is about the broker's own credentials, but would make the agent discard its own.
        kube::Error::Api(status) if status.code != 401 => to_grpc_status(*status),
        error => {
            Status::unavailable(format!("the broker cannot use the hub's API server: {}", error.one_line()))
        }
    }
}

#[cfg(test)]
mod tests {
    use windrose_cloudevents::to_kube_status;

    use super::*;

    #[test]
    fn a_failure_reaches_the_agent_with_its_cause() {
        let api =
            |code| kube::Error::Api(kube::core::Status::failure("the cause", "Why").with_code(code).into());
        for (error, code) in
            [(api(404), 404), (api(401), 503), (kube::Error::Service("the cause".into()), 503)]
        {
            let status = status_from_kube_error(error);
            assert_eq!(status.code() == tonic::Code::FailedPrecondition, code == 404);
            assert!(
                to_kube_status(&status).code == code && status.message().contains("the cause"),
                "{status}"
            );
        }
    }
}
