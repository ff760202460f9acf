//! `AddonService`.

mod control;
mod documents;
mod edit;
mod enable;
mod reads;

use std::sync::Arc;

use parking_lot::Mutex;
use tonic::{Request, Response};
use windrose_api::addon::{ClusterManagementAddOn, ManagedClusterAddOn};
use windrose_grpc_server::{Callers, Permission, RpcResult, errors};
use windrose_proto::v1;
use windrose_proto::v1::addon_service_server::AddonService;

use crate::cache::Cache;

/// The implementation of `AddonService`.
pub(crate) struct AddonApi {
    pub callers: Callers,
    pub cache: Arc<Mutex<Cache>>,
}

#[tonic::async_trait]
impl AddonService for AddonApi {
    async fn apply_addon_resource(
        &self,
        request: Request<v1::ApplyAddonResourceRequest>,
    ) -> RpcResult<v1::ApplyAddonResourceResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        documents::apply(&caller, &self.cache, &request).await.map(Response::new)
    }

    async fn delete_addon_resource(
        &self,
        request: Request<v1::DeleteAddonResourceRequest>,
    ) -> RpcResult<v1::DeleteAddonResourceResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        documents::delete(&caller, &request).await?;
        Ok(Response::new(v1::DeleteAddonResourceResponse {}))
    }

    async fn enable_addon(
        &self,
        request: Request<v1::EnableAddonRequest>,
    ) -> RpcResult<v1::EnableAddonResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        enable::enable(&caller, &request.name, request.target, request.validate_only).await.map(Response::new)
    }

    async fn disable_addon(
        &self,
        request: Request<v1::DisableAddonRequest>,
    ) -> RpcResult<v1::DisableAddonResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        enable::disable(&caller, &self.cache, &request.name, request.target, request.validate_only)
            .await
            .map(Response::new)
    }

    async fn pause_addon(
        &self,
        request: Request<v1::PauseAddonRequest>,
    ) -> RpcResult<v1::PauseAddonResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::set_paused(&caller, &request.name, true, request.validate_only).await?;
        Ok(Response::new(v1::PauseAddonResponse {}))
    }

    async fn resume_addon(
        &self,
        request: Request<v1::ResumeAddonRequest>,
    ) -> RpcResult<v1::ResumeAddonResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::set_paused(&caller, &request.name, false, request.validate_only).await?;
        Ok(Response::new(v1::ResumeAddonResponse {}))
    }

    async fn approve_addon(
        &self,
        request: Request<v1::ApproveAddonRequest>,
    ) -> RpcResult<v1::ApproveAddonResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        control::approve(&caller, &request).await.map(Response::new)
    }

    async fn list_addons(
        &self,
        request: Request<v1::ListAddonsRequest>,
    ) -> RpcResult<v1::ListAddonsResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        caller.require_and_wait_ready(&Permission::to::<ClusterManagementAddOn>("list", "")).await?;
        caller.require_and_wait_ready(&Permission::to::<ManagedClusterAddOn>("list", "")).await?;
        reads::list(&self.cache.lock(), &request).map(Response::new)
    }

    async fn get_addon_status(
        &self,
        request: Request<v1::GetAddonStatusRequest>,
    ) -> RpcResult<v1::GetAddonStatusResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        errors::require("name", &request.name)?;
        caller
            .require_and_wait_ready(&Permission::to::<ClusterManagementAddOn>("get", "").named(&request.name))
            .await?;
        caller.require_and_wait_ready(&Permission::to::<ManagedClusterAddOn>("list", "")).await?;
        reads::status(&self.cache.lock(), &request).map(Response::new)
    }

    async fn render_addon(
        &self,
        request: Request<v1::RenderAddonRequest>,
    ) -> RpcResult<v1::RenderAddonResponse> {
        let (caller, request) = self.callers.authenticate(request).await?;
        reads::render(&caller, &self.cache, &request).await.map(Response::new)
    }
}
