//! `AddonService`.

mod documents;
mod reads;
mod switch;

use std::sync::Arc;

use parking_lot::Mutex;
use tonic::{Request, Response};
use windrose_api::addon::{ClusterManagementAddOn, ManagedClusterAddOn};
use windrose_grpc_server::{Access, Answer, Callers, errors};
use windrose_proto::v1;
use windrose_proto::v1::addon_service_server::AddonService;

use crate::cache::Cache;

pub(crate) struct Addons {
    pub callers: Callers,
    pub cache: Arc<Mutex<Cache>>,
}

#[tonic::async_trait]
impl AddonService for Addons {
    async fn apply_addon_resource(
        &self,
        request: Request<v1::ApplyAddonResourceRequest>,
    ) -> Answer<v1::ApplyAddonResourceResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        documents::apply(&caller, &self.cache, &it).await.map(Response::new)
    }

    async fn delete_addon_resource(
        &self,
        request: Request<v1::DeleteAddonResourceRequest>,
    ) -> Answer<v1::DeleteAddonResourceResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        documents::delete(&caller, &it).await?;
        Ok(Response::new(v1::DeleteAddonResourceResponse {}))
    }

    async fn enable_addon(
        &self,
        request: Request<v1::EnableAddonRequest>,
    ) -> Answer<v1::EnableAddonResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        let (changed, trace_id) = switch::enable(&caller, &it.name, it.target, it.validate_only).await?;
        Ok(Response::new(v1::EnableAddonResponse { changed, trace_id }))
    }

    async fn disable_addon(
        &self,
        request: Request<v1::DisableAddonRequest>,
    ) -> Answer<v1::DisableAddonResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        let changed = switch::disable(&caller, &self.cache, &it.name, it.target, it.validate_only).await?;
        Ok(Response::new(v1::DisableAddonResponse { changed }))
    }

    async fn list_addons(&self, request: Request<v1::ListAddonsRequest>) -> Answer<v1::ListAddonsResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        caller.admit(&Access::to::<ClusterManagementAddOn>("list", "")).await?;
        caller.admit(&Access::to::<ManagedClusterAddOn>("list", "")).await?;
        reads::list(&self.cache.lock(), &it).map(Response::new)
    }

    async fn get_addon_status(
        &self,
        request: Request<v1::GetAddonStatusRequest>,
    ) -> Answer<v1::GetAddonStatusResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        errors::require("name", &it.name)?;
        caller.admit(&Access::to::<ClusterManagementAddOn>("get", "").named(&it.name)).await?;
        caller.admit(&Access::to::<ManagedClusterAddOn>("list", "")).await?;
        reads::status(&self.cache.lock(), &it).map(Response::new)
    }

    async fn render_addon(
        &self,
        request: Request<v1::RenderAddonRequest>,
    ) -> Answer<v1::RenderAddonResponse> {
        let (caller, it) = self.callers.authenticate(request).await?;
        reads::render(&caller, &self.cache, &it).await.map(Response::new)
    }
}
