//! The source that a request gives an app in place of files.

use tonic::Status;
use windrose_api::work::{GitSource, Source};
use windrose_grpc_server::errors;
use windrose_proto::v1::{DeployRequest, DeploySetting};

use crate::request::{is_unset, seconds};
use crate::stored::StoredApp;

/// The `spec.source`. What the request leaves empty stays, except credentials for another URL.
pub(crate) fn merge(
    request: &DeployRequest,
    has_files: bool,
    stored: &StoredApp,
    target_namespace: &str,
) -> Result<Option<Source>, Status> {
    let old = stored
        .spec()
        .and_then(|spec| spec.source.clone())
        .filter(|_| !is_unset(request, DeploySetting::Source));
    let mut source = match (&request.git, old) {
        (None, None) => return Ok(None),
        (Some(_), _) if has_files => return Err(errors::invalid("git", "cannot be given with files")),
        (None, Some(Source { git, .. })) if has_files => {
            return Err(Status::failed_precondition(format!(
                "the app is rolled out from {}; push there, or end that with --unset source",
                git.url
            )));
        }
        (_, old) => old.unwrap_or_default(),
    };
    if stored.earlier_parts().next().is_some() {
        return Err(Status::failed_precondition(
            "the app has several parts; deploy its files once, which makes it one",
        ));
    }
    if let Some(given) = &request.git {
        let git = given.git.clone().unwrap_or_default();
        errors::require("git.git.url", &git.url)?;
        let [r#ref, version, path, secret_name] = [git.r#ref, git.version, git.path, git.secret_name]
            .map(|text| Some(text).filter(|text| !text.is_empty()));
        let old = source.git;
        let (r#ref, version) =
            if r#ref.is_none() && version.is_none() { (old.r#ref, old.version) } else { (r#ref, version) };
        let secret_name = secret_name.or(old.secret_name.filter(|_| old.url == git.url));
        source.git = GitSource { url: git.url, r#ref, version, path: path.or(old.path), secret_name };
        let interval =
            seconds("git.interval", given.interval)?.map(|seconds| seconds.try_into().unwrap_or(u32::MAX));
        source.interval_seconds = interval.or(source.interval_seconds);
    }
    source.target_namespace = Some(target_namespace.to_owned());
    source.allow_unknown_fields |= request.allow_unknown_fields;
    Ok(Some(source))
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windrose_proto::v1::{self, DeployGitSource};

    use super::*;

    #[test]
    fn what_is_not_given_stays_and_credentials_stay_with_their_url() {
        let git = json!({"url": "a", "ref": "main", "path": "prod", "secretName": "token"});
        let replica_set = json!({"metadata": {"name": "shop"}, "spec": {"source": {"git": git}}});
        let stored =
            StoredApp::new("shop", None, vec![serde_json::from_value(replica_set).unwrap()]).unwrap();
        for (url, version, expected) in
            [("a", "", git.clone()), ("b", "~1", json!({"url": "b", "version": "~1", "path": "prod"}))]
        {
            let git = Some(v1::GitSource { url: url.into(), version: version.into(), ..Default::default() });
            let request =
                DeployRequest { git: Some(DeployGitSource { git, interval: None }), ..Default::default() };
            assert_eq!(json!(merge(&request, false, &stored, "shop").unwrap().unwrap().git), expected);
        }
        merge(&DeployRequest::default(), true, &stored, "shop").unwrap_err();
    }
}
