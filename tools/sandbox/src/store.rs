//! A client of the shared etcd, for what no API server offers: compaction, restoring, and a history with no gaps.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use http::uri::PathAndQuery;
use tonic::client::Grpc;
use tonic::transport::Channel;
use tonic::{Code, Request, Streaming};
use tonic_prost::ProstCodec;

mod model;

/// How many objects are read at once.
const PAGE_SIZE: i64 = 2000;

/// A gRPC client of the shared etcd. It works only as long as the current runtime.
#[derive(Clone)]
pub struct EtcdClient(Channel);

/// A write to one object of one control plane.
#[derive(Debug)]
pub struct EtcdWrite {
    /// What API servers show as `resourceVersion`. It orders the writes of all the process group's control planes.
    pub revision: i64,
    /// `/<control plane>/registry/[<group>/]<plural>/[<namespace>/]<name>`.
    pub key: String,
    /// JSON for a custom resource, and Protobuf for most others. `None` if the object was removed.
    pub value: Option<Vec<u8>>,
}

/// The key of each object, as in an [`EtcdWrite`], and its size in bytes.
pub type ObjectSizes = Vec<(String, usize)>;

/// A watch on all of etcd, which yields every write since it began.
pub struct EtcdWatch {
    responses: Streaming<model::WatchResponse>,
    revision: i64,
}

impl EtcdClient {
    pub(crate) fn at(socket: &Path) -> Result<Self> {
        let endpoint = tonic::transport::Endpoint::from_shared(format!("unix://{}", socket.display()))?;
        Ok(Self(endpoint.connect_lazy()))
    }

    /// Follows every write that begins after this returns, whatever happens to the API servers.
    pub async fn watch(&self) -> Result<EtcdWatch> {
        // To etcd, the range from a zero byte to a zero byte means every key.
        let everything = model::WatchCreateRequest { key: vec![0], range_end: vec![0] };
        let requests = stream::iter([model::WatchRequest { create_request: Some(everything) }]);
        let request = Request::new(requests.chain(stream::pending()));
        let path = model::WATCH;
        let mut etcd = self.ready().await?;
        let call = etcd.streaming(request, PathAndQuery::from_static(path), ProstCodec::default());
        let mut responses: Streaming<model::WatchResponse> = call.await?.into_inner();
        let header = responses.message().await?.and_then(|response| response.header);
        Ok(EtcdWatch { responses, revision: header.context("etcd did not start the watch")?.revision })
    }

    /// The size of each object that is stored now, without the older revisions.
    pub async fn object_sizes(&self) -> Result<ObjectSizes> {
        let mut contents = ObjectSizes::new();
        let mut from = vec![0];
        loop {
            let page = self.range(from, vec![0]).await?;
            let Some(last) = page.kvs.last() else { return Ok(contents) };
            from = [&last.key[..], &[0]].concat();
            let sizes = page
                .kvs
                .iter()
                .map(|entry| (String::from_utf8_lossy(&entry.key).into_owned(), entry.value.len()));
            contents.extend(sizes);
        }
    }

    /// The revision of the latest write.
    pub async fn revision(&self) -> Result<i64> {
        Ok(self.range(vec![0], Vec::new()).await?.header.context("etcd sent no revision")?.revision)
    }

    /// Stores an object as it is, uid and all, under a key like that of an [`EtcdWrite`]. JSON does for any kind.
    pub async fn put(&self, key: &str, value: Vec<u8>) -> Result<()> {
        let request = Request::new(model::PutRequest { key: key.into(), value });
        let path = PathAndQuery::from_static(model::PUT);
        let outcome = self.ready().await?.unary(request, path, ProstCodec::<_, ()>::default()).await;
        outcome.map(drop).with_context(|| format!("cannot write {key} to etcd"))
    }

    /// Makes etcd forget what came before `revision`, as API servers do every five minutes.
    pub async fn compact(&self, revision: i64) -> Result<()> {
        let request = Request::new(model::CompactionRequest { revision, physical: true });
        let mut etcd = self.ready().await?;
        let path = PathAndQuery::from_static(model::COMPACT);
        match etcd.unary(request, path, ProstCodec::<_, ()>::default()).await {
            Err(status) if status.code() == Code::OutOfRange && status.message().contains("compacted") => {
                Ok(())
            }
            outcome => outcome.map(drop).context("cannot compact etcd"),
        }
    }

    async fn range(&self, key: Vec<u8>, range_end: Vec<u8>) -> Result<model::RangeResponse> {
        let request = Request::new(model::RangeRequest { key, range_end, limit: PAGE_SIZE });
        let mut etcd = self.ready().await?;
        let path = PathAndQuery::from_static(model::RANGE);
        Ok(etcd.unary(request, path, ProstCodec::default()).await?.into_inner())
    }

    async fn ready(&self) -> Result<Grpc<Channel>> {
        let mut etcd = Grpc::new(self.0.clone()).max_decoding_message_size(usize::MAX);
        etcd.ready().await.context("cannot reach etcd")?;
        Ok(etcd)
    }
}

impl EtcdWatch {
    /// The next writes, in order. Each revision has a write, so one that is missed is noticed, and an error.
    pub async fn next(&mut self) -> Result<Vec<EtcdWrite>> {
        let response = self.responses.message().await?.filter(|response| !response.canceled);
        let mut writes = Vec::new();
        for event in response.context("etcd ended the watch")?.events {
            let model::KeyValue { key, mod_revision: revision, value } = event.kv.unwrap_or_default();
            let last = std::mem::replace(&mut self.revision, revision);
            ensure!((last..=last + 1).contains(&revision), "etcd went from revision {last} to {revision}");
            let value = (event.r#type != model::DELETE).then_some(value);
            writes.push(EtcdWrite { revision, key: String::from_utf8_lossy(&key).into_owned(), value });
        }
        Ok(writes)
    }
}
