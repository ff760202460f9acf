//! Get, list, delete and watch for one kind, passed through to Kubernetes with the caller's token.

use std::collections::{HashMap, VecDeque};
use std::fmt::Debug;
use std::marker::PhantomData;
use std::pin::pin;

use futures::{Stream, StreamExt};
use kube::api::{ApiResource, DeleteParams, DynamicObject, ListParams, ObjectMeta};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tonic::Status;
use windrose_controller::{Key, Watch, WatchEvent};
use windrose_proto::v1;

use crate::streams::ResponseSender;
use crate::{Caller, Permission, ResponseStream, convert, errors, paging};

/// How many changes may be queued for one reader. Past that, the reader's Kubernetes watch is not polled either.
const MAX_PENDING_CHANGES: usize = 64;

/// Handles the RPCs for the resources of the kind `K`, and converts each resource to the message `M`.
pub struct Resources<K, M> {
    to_message: fn(StoredResource) -> M,
    kind: PhantomData<fn() -> K>,
}

/// A resource as the API server returned it, to be converted to a message.
pub struct StoredResource {
    pub metadata: Option<v1::Metadata>,
    /// Empty unless the full view was asked for.
    pub document: String,
    pub object_meta: ObjectMeta,
    body: Value,
}

impl StoredResource {
    fn new(mut object: DynamicObject, view: v1::View) -> Self {
        object.metadata.managed_fields = None;
        let document = (view == v1::View::Full).then(|| serde_json::to_string(&object).ok()).flatten();
        Self {
            document: document.unwrap_or_default(),
            metadata: Some(convert::metadata(object.metadata.clone())),
            object_meta: object.metadata,
            body: object.data,
        }
    }

    /// The field at a JSON pointer. One that is absent or malformed reads as the default, so that a bad object can
    /// still be listed and deleted.
    pub fn field<T: DeserializeOwned + Default>(&self, pointer: &str) -> T {
        self.body.pointer(pointer).and_then(|part| T::deserialize(part).ok()).unwrap_or_default()
    }
}

/// One message of a watch.
#[derive(Debug, PartialEq)]
pub enum ResourceChange<M> {
    Exists(M),
    Deleted(v1::ResourceName),
    Synced,
}

impl<K: Resource<DynamicType = ()> + 'static, M: Send + 'static> Resources<K, M> {
    pub const fn new(to_message: fn(StoredResource) -> M) -> Self {
        Self { to_message, kind: PhantomData }
    }

    pub async fn get(&self, caller: &Caller, namespace: &str, name: &str) -> Result<M, Status> {
        require_name(namespace, name)?;
        let object = Self::api(caller, namespace).get(name).await.map_err(errors::from_kubernetes)?;
        Ok(self.message(object, v1::View::Full))
    }

    /// One page, and the token of the next.
    pub async fn list(
        &self,
        caller: &Caller,
        namespace: &str,
        labels: &str,
        view: v1::View,
        page_size: i32,
        page_token: &str,
    ) -> Result<(Vec<M>, String), Status> {
        let mut params =
            ListParams::default().labels(labels).limit(paging::size("page_size", page_size)?.into());
        params.continue_token = (!page_token.is_empty()).then(|| page_token.to_owned());
        let page = Self::api(caller, namespace).list(&params).await.map_err(errors::from_kubernetes)?;
        let messages = page.items.into_iter().map(|object| self.message(object, view)).collect();
        Ok((messages, page.metadata.continue_.unwrap_or_default()))
    }

    pub async fn delete(
        &self,
        caller: &Caller,
        namespace: &str,
        name: &str,
        validate_only: bool,
    ) -> Result<(), Status> {
        require_name(namespace, name)?;
        let params = DeleteParams { dry_run: validate_only, ..DeleteParams::background() };
        Self::api(caller, namespace).delete(name, &params).await.map(drop).map_err(errors::from_kubernetes)
    }

    pub async fn watch<A: Send + 'static>(
        &self,
        caller: Caller,
        namespace: &str,
        labels: &str,
        view: v1::View,
        to_response: fn(ResourceChange<M>) -> A,
    ) -> Result<ResponseStream<A>, Status> {
        let permission = Permission::to::<K>("watch", namespace);
        caller.require(&permission).await?;
        let changes = Watch::of::<K>(caller.client())
            .namespace(namespace)
            .labels(labels)
            .into_stream::<DynamicObject>();
        let to_message = self.to_message;
        let to_message = move |object| to_message(StoredResource::new(object, view));
        Ok(caller.stream(permission, |sender| forward_changes(changes, to_message, to_response, sender)))
    }

    /// Converts an object that the handler has read or written by itself.
    pub fn message(&self, object: DynamicObject, view: v1::View) -> M {
        (self.to_message)(StoredResource::new(object, view))
    }

    /// An `Api` with the caller's permissions. An empty namespace means all, or that the kind is cluster-scoped.
    pub fn api(caller: &Caller, namespace: &str) -> Api<DynamicObject> {
        let client = caller.client().clone();
        let resource = ApiResource::erase::<K>(&());
        match namespace {
            "" => Api::all_with(client, &resource),
            namespace => Api::namespaced_with(client, namespace, &resource),
        }
    }
}

fn require_name(namespace: &str, name: &str) -> Result<(), Status> {
    errors::require("namespace", namespace)?;
    errors::require("name", name)
}

async fn forward_changes<T, M, A>(
    changes: impl Stream<Item = WatchEvent<T>>,
    to_message: impl Fn(T) -> M,
    to_response: fn(ResourceChange<M>) -> A,
    sender: ResponseSender<A>,
) -> Result<(), Status> {
    let mut changes = pin!(changes);
    let mut pending = PendingChanges::default();
    loop {
        tokio::select! {
            Some(change) = changes.next(), if pending.order.len() < MAX_PENDING_CHANGES => match change {
                WatchEvent::Seen(key, object) => pending.put(key, Some(to_message(object))),
                WatchEvent::Gone(key) => pending.put(key, None),
                WatchEvent::Synced => pending.mark_synced(),
                WatchEvent::Unreadable(..) => {}
                WatchEvent::Interrupted(kube::Error::Api(status)) if status.code == 410 => {
                    return Err(Status::unavailable("the listing expired before it was read; call again"));
                }
                WatchEvent::Interrupted(error) => return Err(errors::from_kubernetes(error)),
            },
            Ok(permit) = sender.reserve(), if !pending.order.is_empty() => {
                if let Some(change) = pending.take() {
                    permit.send(Ok(to_response(change)));
                }
            }
            else => return Ok(()),
        }
    }
}

/// The changes that a reader has not received yet: at most one state for each resource, oldest first.
struct PendingChanges<M> {
    /// `None` is the end of the first listing.
    order: VecDeque<Option<Key>>,
    /// `None` is a deletion.
    latest: HashMap<Key, Option<M>>,
    synced: bool,
}

impl<M> Default for PendingChanges<M> {
    fn default() -> Self {
        Self { order: VecDeque::new(), latest: HashMap::new(), synced: false }
    }
}

impl<M> PendingChanges<M> {
    fn put(&mut self, key: Key, state: Option<M>) {
        if self.latest.insert(key.clone(), state).is_none() {
            self.order.push_back(Some(key));
        }
    }

    fn mark_synced(&mut self) {
        if !std::mem::replace(&mut self.synced, true) {
            self.order.push_back(None);
        }
    }

    fn take(&mut self) -> Option<ResourceChange<M>> {
        let Some(key) = self.order.pop_front()? else { return Some(ResourceChange::Synced) };
        Some(
            self.latest
                .remove(&key)?
                .map_or_else(|| ResourceChange::Deleted(convert::name(&key)), ResourceChange::Exists),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use futures::stream;

    use super::*;

    #[tokio::test]
    async fn a_reader_who_stalls_holds_few_resources_and_misses_none() {
        let taken = Cell::new(0);
        let (sender, mut receiver) = tokio::sync::mpsc::channel(1);
        let changes = stream::iter(0..1000).map(|number: usize| {
            taken.set(number + 1);
            WatchEvent::Seen(Key::new("ns", number.to_string()), number)
        });
        let mut forwarding = Box::pin(forward_changes(changes, |number| number, |change| change, sender));
        assert!(futures::poll!(&mut forwarding).is_pending());
        assert_eq!(taken.get(), MAX_PENDING_CHANGES + 1);

        let reading = async {
            for number in 0..1000 {
                assert_eq!(receiver.recv().await.unwrap().unwrap(), ResourceChange::Exists(number));
            }
        };
        tokio::join!(forwarding, reading).0.unwrap();
    }

    #[test]
    fn a_slow_reader_gets_the_latest_state_of_each_resource_once() {
        let a = Key::new("ns", "a");
        let b = Key::new("ns", "b");
        let mut pending = PendingChanges::default();
        pending.put(a.clone(), Some(1));
        pending.mark_synced();
        pending.put(b.clone(), Some(2));
        pending.put(a, Some(3));
        pending.put(b.clone(), None);
        pending.mark_synced();
        let sent: Vec<_> = std::iter::from_fn(|| pending.take()).collect();
        assert_eq!(
            sent,
            [ResourceChange::Exists(3), ResourceChange::Synced, ResourceChange::Deleted(convert::name(&b))]
        );
    }
}
