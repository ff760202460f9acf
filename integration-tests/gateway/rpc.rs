//! Every RPC in the descriptors, called with no generated code, so that a new one needs no edit here.

use std::sync::LazyLock;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use prost::encoding::{int32, string};
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FileDescriptorProto, FileDescriptorSet};
use serde_json::{Value, json};
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::Channel;
use tonic::{Request, Status, Streaming};

use crate::support::config_map;

const PACKAGE: &str = "windrose.v1";

/// One method of the gRPC API, as its descriptor gives it.
pub(super) struct Rpc {
    pub service: String,
    pub name: String,
    input: DescriptorProto,
    output: DescriptorProto,
}

/// The namespace and the cluster that a request asks about. Empty means all.
#[derive(Clone, Copy, Debug)]
pub(super) struct RequestTarget<'a> {
    pub namespace: &'a str,
    pub cluster: &'a str,
}

static DESCRIPTORS: LazyLock<FileDescriptorSet> =
    LazyLock::new(|| FileDescriptorSet::decode(windrose_proto::DESCRIPTORS).unwrap());

fn files() -> impl Iterator<Item = &'static FileDescriptorProto> {
    DESCRIPTORS.file.iter().filter(|file| file.package() == PACKAGE)
}

/// Finds a message's descriptor by a name like `.windrose.v1.Outer.Inner`.
fn message(type_name: &str) -> &'static DescriptorProto {
    let mut path = type_name.strip_prefix(&format!(".{PACKAGE}.")).unwrap().split('.');
    let outer = path.next();
    let outer = files()
        .flat_map(|file| &file.message_type)
        .find(|descriptor| Some(descriptor.name()) == outer)
        .unwrap();
    path.fold(outer, |outer, name| outer.nested_type.iter().find(|nested| nested.name() == name).unwrap())
}

impl Rpc {
    pub(super) fn all() -> Vec<Self> {
        let services = files().flat_map(|file| &file.service);
        let rpcs = services.flat_map(|service| {
            service.method.iter().map(|method| Self {
                service: service.name().to_owned(),
                name: method.name().to_owned(),
                input: message(method.input_type()).clone(),
                output: message(method.output_type()).clone(),
            })
        });
        rpcs.collect()
    }

    pub(super) fn takes(&self, field: &str) -> bool {
        self.input.field.iter().any(|descriptor| descriptor.name() == field)
    }

    /// The message that ends the first listing, if this is a watch that sends objects one by one.
    pub(super) fn synced(&self) -> Option<Vec<u8>> {
        let field = self.output.field.iter().find(|descriptor| descriptor.name() == "synced")?;
        let mut bytes = Vec::new();
        prost::encoding::bool::encode(field.number().cast_unsigned(), &true, &mut bytes);
        Some(bytes)
    }

    /// A request that is well formed, so that only the caller's permissions can make it fail.
    pub(super) fn request(&self, aim: RequestTarget<'_>) -> Vec<u8> {
        self.fill(&self.input, aim)
    }

    fn fill(&self, descriptor: &DescriptorProto, aim: RequestTarget<'_>) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut chosen = Vec::new();
        for field in &descriptor.field {
            if field.oneof_index.is_some_and(|oneof| chosen.contains(&oneof)) {
                continue;
            }
            chosen.extend(field.oneof_index);
            let tag = field.number().cast_unsigned();
            match (field.r#type(), field.name()) {
                (Type::Enum, "kind") => int32::encode(tag, &1, &mut bytes),
                (Type::Message, "scope" | "target" | "clusters" | "files") => {
                    let inner = self.fill(message(field.type_name()), aim);
                    prost::encoding::bytes::encode(tag, &inner, &mut bytes);
                }
                (Type::String, name) => {
                    if let Some(text) = self.text(name, aim) {
                        string::encode(tag, &text, &mut bytes);
                    }
                }
                _ => {}
            }
        }
        bytes
    }

    fn text(&self, field: &str, aim: RequestTarget<'_>) -> Option<String> {
        Some(match field {
            "namespace" => aim.namespace.to_owned(),
            "cluster" | "names" => aim.cluster.to_owned(),
            "name" if self.name.ends_with("Feedback") => "Number".to_owned(),
            "id" | "name" | "remove" | "revision" | "gate" => "app".to_owned(),
            "kind" => "ManagedClusterSetBinding".to_owned(),
            "content" => config_map("app", "1").to_string(),
            "document" => self.document().to_string(),
            _ => return None,
        })
    }

    fn document(&self) -> Value {
        let workload = json!({"workload": {"manifests": [config_map("app", "1")]}});
        let rollout = json!({"placementRefs": [{"name": "all"}], "manifestWorkTemplate": workload});
        let documents = [
            ("Placement", "cluster", "v1beta1", "Placement", json!({})),
            ("Rollout", "work", "v1alpha1", "ManifestWorkReplicaSet", rollout),
            ("Work", "work", "v1", "ManifestWork", workload),
            ("AddonResource", "addon", "v1alpha1", "AddOnDeploymentConfig", json!({})),
            (
                "ClusterResource",
                "cluster",
                "v1beta2",
                "ManagedClusterSetBinding",
                json!({"clusterSet": "app"}),
            ),
            ("ClusterChange", "cluster", "v1", "ManagedCluster", json!({})),
            ("Installation", "operator", "v1", "ClusterManager", json!({})),
        ];
        let found = documents.into_iter().find(|(noun, ..)| self.name.ends_with(noun));
        let (_, group, version, kind, spec) =
            found.unwrap_or_else(|| panic!("{} needs a document", self.name));
        json!({"apiVersion": format!("{group}.open-cluster-management.io/{version}"), "kind": kind,
               "metadata": {"name": "app"}, "spec": spec})
    }

    /// On the wire, an answer of one message is a stream too.
    pub(super) async fn call(
        &self,
        channel: &Channel,
        token: Option<&str>,
        message: Vec<u8>,
    ) -> Result<Streaming<Bytes>, Status> {
        let mut request = Request::new(message);
        if let Some(token) = token {
            request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        }
        let path = format!("/{PACKAGE}.{}/{}", self.service, self.name).parse().unwrap();
        let mut grpc = tonic::client::Grpc::new(channel.clone());
        grpc.ready().await.unwrap();
        Ok(grpc.server_streaming(request, path, BytesCodec).await?.into_inner())
    }
}

/// A codec that leaves messages as bytes.
struct BytesCodec;

impl Codec for BytesCodec {
    type Encode = Vec<u8>;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for BytesCodec {
    type Item = Vec<u8>;
    type Error = Status;

    fn encode(&mut self, message: Vec<u8>, buffer: &mut EncodeBuf<'_>) -> Result<(), Status> {
        buffer.put_slice(&message);
        Ok(())
    }
}

impl Decoder for BytesCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
