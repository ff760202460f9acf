//! Gives one installation exclusive ownership of a hub, or of an agent's namespace.
//!
//! One object serves as the lock. An installation labels it by compare-and-swap before it writes anything else there,
//! and releases it last.

use anyhow::Context;
use kube::{Client, Resource};
use serde_json::{Value, json};
use windrose_api::object::{Object, meta};
use windrose_controller::{Objects, simplify_api_error};

use crate::installation::{StageError, StageResult};
use crate::namespaces;
use crate::target::InstallTarget;
use crate::untyped::key;

impl InstallTarget {
    /// Applies `claim`, unless another ClusterManager or Klusterlet `K` holds it. `local` is the operator's cluster,
    /// and `description` names the claim in errors. Returns whether the claim is new.
    pub(crate) async fn claim<K: Resource<DynamicType = ()>>(
        &mut self,
        local: &Client,
        claim: Object,
        description: &str,
    ) -> StageResult<bool> {
        let live = match self.read(&claim.resource, &key(&claim.body)).await? {
            Some(live) => live,
            None => self.create_empty(&claim).await?,
        };
        self.owner.check_claim::<K>(local, &claim.resource.kind, &live, description).await?;
        self.apply_one(claim, Some(&live)).await?;
        Ok(!self.owner.owns(&live))
    }

    /// Server-side apply can require a resource version, but cannot require that the object is absent.
    async fn create_empty(&self, claim: &Object) -> StageResult<Value> {
        if claim.resource.kind == "Namespace" {
            namespaces::create(&self.client, claim.name()).await?;
        } else {
            let objects = Objects::of_resource(&self.client, claim.resource.clone());
            let empty = json!({"metadata": meta(claim.namespace(), claim.name())});
            let created = objects.create(claim.namespace(), &empty).await;
            created.map(drop).map_err(simplify_api_error).with_context(|| format!("creating the {claim}"))?;
        }
        self.read(&claim.resource, &key(&claim.body)).await?.ok_or(StageError::Conflict)
    }
}
