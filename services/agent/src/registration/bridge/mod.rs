//! Emulates the parts of the hub's Kubernetes API that registration needs, on top of the broker's CloudEvents.
//!
//! So joining, renewing and reporting are written once, against a [`Client`]. A read is answered from a `reflector` of
//! the cluster's objects, and a write becomes an event.

mod reflector;

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt};
use http::{Method, Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use kube::Client;
use kube::client::Body;
use kube::core::Status;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::timeout;
use windrose_cloudevents::config::GrpcConfig;
use windrose_cloudevents::{
    Action, DataType, Event, EventType, GrpcClient, PeerRole, object, to_kube_status,
};

use self::reflector::{Reflector, ReflectorReader};

const TOKEN_DEADLINE: Duration = Duration::from_secs(10);

type JsonLines = BoxStream<'static, Result<Frame<Bytes>, Infallible>>;
type Result<T, E = Box<Status>> = std::result::Result<T, E>;

/// A client that sees the objects of this one cluster.
pub(super) fn client(config: Arc<GrpcConfig>, cluster: &str) -> anyhow::Result<Client> {
    let broker = BrokerConnection { grpc: GrpcClient::new(config)?, cluster: cluster.to_owned() };
    let bridge = Arc::new(BrokerBridge { broker, reflectors: Mutex::default() });
    let service = tower::service_fn(move |request| {
        let bridge = bridge.clone();
        async move {
            let (code, lines) = match bridge.handle(request).await {
                Ok(lines) => (200, lines),
                Err(status) => {
                    (if status.code >= 400 { status.code } else { 500 }, single_line(json!(status)))
                }
            };
            Response::builder().status(code).body(StreamBody::new(lines))
        }
    });
    Ok(Client::new(service, cluster))
}

/// The HTTP service behind the [`Client`].
struct BrokerBridge {
    broker: BrokerConnection,
    reflectors: Mutex<HashMap<DataType, Reflector>>,
}

/// The connection to the broker, for one cluster.
#[derive(Clone)]
struct BrokerConnection {
    grpc: GrpcClient,
    cluster: String,
}

impl BrokerBridge {
    async fn handle(self: Arc<Self>, request: Request<Body>) -> Result<JsonLines> {
        let (head, body) = request.into_parts();
        let unsupported =
            || failure(405, "MethodNotAllowed", &format!("the broker does not serve {}", head.uri.path()));
        let (data, name, subresource) = parse_path(head.uri.path()).ok_or_else(unsupported)?;
        let body = body.collect_bytes().await.ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        let parameter = |key: &str| {
            head.uri.query()?.split('&').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
        };
        let broker = &self.broker;
        let body: Value = body.unwrap_or_default();
        Ok(single_line(match (head.method.clone(), name, subresource) {
            (Method::GET, None, _) if parameter("watch") == Some("true") => {
                let changes =
                    self.reader(data).await?.watch_events(parameter("resourceVersion").unwrap_or_default());
                // The stream holds on to the bridge, which keeps the reflector running.
                return Ok(lines(changes.inspect(move |_| _ = &self)));
            }
            (Method::GET, None, _) => self.reader(data).await?.list(),
            (Method::GET, Some(name), None) => self.reader(data).await?.get(name)?,
            (Method::POST, None, _) => broker.send(data.spec(Action::Create), body).await?,
            (Method::POST, Some(account), Some("token")) => broker.token(account, body).await?,
            (Method::PUT, Some(_), None) => broker.send(data.spec(Action::Update), body).await?,
            (Method::PATCH, Some(name), Some("status")) => {
                // The patch has the resource version that it was based on, so a lagging reflector causes a conflict.
                let mut object = self.reader(data).await?.get(name)?;
                json_patch::merge(&mut object, &body);
                broker.send(data.status(Action::Update), object).await?
            }
            _ => return Err(unsupported()),
        }))
    }

    async fn reader(&self, data: DataType) -> Result<ReflectorReader> {
        let reader = {
            let mut reflectors = self.reflectors.lock();
            reflectors.retain(|_, reflector| reflector.is_running());
            reflectors.entry(data).or_insert_with(|| Reflector::start(self.broker.clone(), data)).reader()
        };
        reader.wait_until_listed().await
    }
}

impl BrokerConnection {
    fn role(&self) -> PeerRole {
        PeerRole::Agent { cluster: self.cluster.clone(), id: self.cluster.clone() }
    }

    /// Returns the object as it was sent. The broker does not answer with what it has stored.
    async fn send(&self, kind: EventType, object: Value) -> Result<Value> {
        let event = object::event(kind, &self.cluster, &self.cluster, &object);
        self.grpc.publish(event).await.map_err(|status| to_kube_status(&status))?;
        Ok(object)
    }

    /// Requests a ServiceAccount token. It arrives on a subscription, under the uid of the request.
    async fn token(&self, account: &str, mut request: Value) -> Result<Value> {
        let uid = uuid::Uuid::new_v4().to_string();
        request["metadata"] = json!({"name": account, "namespace": self.cluster, "uid": uid});
        let answers = self
            .grpc
            .subscribe(&self.role(), DataType::Tokens)
            .await
            .map_err(|status| to_kube_status(&status))?;
        self.send(DataType::Tokens.spec(Action::Create), request).await?;
        let events = stream::unfold(answers, async |mut answers| {
            Some((answers.next().await.map_err(|status| to_kube_status(&status).into()), answers))
        });
        await_token(&uid, events.boxed()).await
    }
}

async fn await_token(uid: &str, mut events: BoxStream<'_, Result<Event>>) -> Result<Value> {
    let answer = async {
        while let Some(event) = events.next().await.transpose()? {
            if event.resource_id() == Ok(uid) {
                return event.data().map_err(|error| unavailable(&error.to_string()));
            }
        }
        Err(unavailable("the broker has ended the stream"))
    };
    timeout(TOKEN_DEADLINE, answer).await.map_err(|_| unavailable("the broker has sent no token"))?
}

/// The kind, the name and the subresource in the path of a request.
fn parse_path(path: &str) -> Option<(DataType, Option<&str>, Option<&str>)> {
    let steps: Vec<_> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
    let (["namespaces", _, steps @ ..] | steps) = &steps[..];
    let data = match *steps.first()? {
        "managedclusters" => DataType::Clusters,
        "certificatesigningrequests" => DataType::SigningRequests,
        "leases" => DataType::Leases,
        "managedclusteraddons" => DataType::Addons,
        "serviceaccounts" => DataType::Tokens,
        _ => return None,
    };
    Some((data, steps.get(1).copied(), steps.get(2).copied()))
}

fn single_line(value: Value) -> JsonLines {
    lines(stream::iter([value]))
}

fn lines(values: impl Stream<Item = Value> + Send + 'static) -> JsonLines {
    // A watch event's type must come first, and `Value` sorts its keys.
    let line = |value: Value| match &value["object"] {
        Value::Null => format!("{value}\n"),
        object => format!("{{\"type\":{},\"object\":{object}}}\n", value["type"]),
    };
    values.map(move |value| Ok(Frame::data(line(value).into()))).boxed()
}

fn failure(code: u16, reason: &str, message: &str) -> Box<Status> {
    Status::failure(message, reason).with_code(code).into()
}

fn unavailable(message: &str) -> Box<Status> {
    failure(503, "ServiceUnavailable", message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_token_is_awaited_under_its_uid_for_ten_seconds() {
        let token = |uid| json!({"metadata": {"uid": uid}});
        let events = || {
            let event = |uid| Ok(object::event(DataType::Tokens.spec(Action::Create), "", "", &token(uid)));
            stream::iter(["a", "b"].map(event)).chain(stream::pending()).boxed()
        };
        assert_eq!(await_token("b", events()).await.unwrap(), token("b"));

        let began = tokio::time::Instant::now();
        let refusal = await_token("c", events()).await.unwrap_err();
        assert_eq!((&*refusal.message, began.elapsed().as_secs()), ("the broker has sent no token", 10));
    }

    #[test]
    fn a_path_is_read_by_position_whatever_things_are_called() {
        for (path, expected) in [
            (
                "/apis/g/v1/managedclusters/namespaces/status",
                Some((DataType::Clusters, Some("namespaces"), Some("status"))),
            ),
            ("/apis/g/v1/namespaces/leases/managedclusteraddons", Some((DataType::Addons, None, None))),
            (
                "/api/v1/namespaces/a/serviceaccounts/b/token",
                Some((DataType::Tokens, Some("b"), Some("token"))),
            ),
            ("/api/v1/namespaces/a/secrets", None),
        ] {
            assert_eq!(parse_path(path), expected);
        }
    }
}
