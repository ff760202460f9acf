//! What only one installation can have: a hub, or an agent's namespace.
//!
//! One object stands for it. An installation labels that by compare-and-swap before it writes anything
//! else there, and gives it up after all the rest.

use anyhow::Context;
use kube::{Client, Resource};
use serde_json::{Value, json};
use windrose_api::object::{Object, meta};
use windrose_controller::{Objects, plain};

use crate::namespaces;
use crate::installation::{Halt, Step};
use crate::target::Site;
use crate::untyped::key;

impl Site {
    /// Applies `claim`, unless another `K` of `home` holds it. Returns whether it was not ours before.
    pub(crate) async fn claim<K: Resource<DynamicType = ()>>(
        &mut self,
        local: &Client,
        claim: Object,
        description: &str,
    ) -> Step<bool> {
        let live = match self.read(&claim.resource, &key(&claim.body)).await? {
            Some(live) => live,
            None => self.create_blank(&claim).await?,
        };
        self.owner.check_claim::<K>(local, &claim.resource.kind, &live, description).await?;
        self.put(claim, Some(&live)).await?;
        Ok(!self.owner.owns(&live))
    }

    /// An apply can be made to depend on a version, but not on there being none.
    async fn create_blank(&self, claim: &Object) -> Step<Value> {
        if claim.resource.kind == "Namespace" {
            namespaces::create(&self.client, claim.name()).await?;
        } else {
            let objects = Objects::of_resource(&self.client, claim.resource.clone());
            let empty = json!({"metadata": meta(claim.namespace(), claim.name())});
            let created = objects.create(claim.namespace(), &empty).await;
            created.map(drop).map_err(plain).with_context(|| format!("creating the {claim}"))?;
        }
        self.read(&claim.resource, &key(&claim.body)).await?.ok_or(Halt::Raced)
    }
}
