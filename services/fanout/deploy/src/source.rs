//! The source that a request gives an app in place of files.

use tonic::Status;
use windrose_api::work::{GitSource, HelmRepositorySource, OciSource, Source};
use windrose_grpc_server::errors;
use windrose_proto::v1::deploy_source::Location;
use windrose_proto::v1::{DeployRequest, DeploySetting, DeploySource};

use crate::request::{is_unset, seconds};
use crate::stored::StoredApp;

/// The `spec.source`, without the request's uploaded chart and its values. What the request leaves empty stays.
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
    let mut source = match (&request.app_source, old) {
        (None, None) if has_files => return Ok(None),
        (Some(_), _) if has_files => {
            return Err(errors::invalid(
                "files",
                "cannot be given with a source, or with values unless they are a chart",
            ));
        }
        (None, Some(old)) if has_files => {
            let from = old.url().unwrap_or("a chart");
            return Err(Status::failed_precondition(format!(
                "the app is rolled out from {from}; change that, or end it with --unset source"
            )));
        }
        (None | Some(DeploySource { location: None, .. }), None) => {
            return Err(errors::invalid(
                "files",
                "must be given with -f, unless there is a --git, a --chart or an --oci",
            ));
        }
        (_, old) => old.unwrap_or_default(),
    };
    if stored.earlier_parts().next().is_some() {
        return Err(Status::failed_precondition(
            "the app has several parts; deploy its files once, which makes it one",
        ));
    }
    if is_unset(request, DeploySetting::Helm) {
        source.helm = None;
    }
    if is_unset(request, DeploySetting::PublicKeys) {
        source.public_keys.clear();
    }
    if let Some(given) = &request.app_source {
        set_location(&mut source, given)?;
        let interval = seconds("app_source.interval", given.interval)?;
        source.interval_seconds =
            interval.map(|seconds| seconds.try_into().unwrap_or(u32::MAX)).or(source.interval_seconds);
        source.webhook_secret_name = non_empty(&given.webhook_secret_name).or(source.webhook_secret_name);
        if !given.public_keys.is_empty() {
            source.public_keys.clone_from(&given.public_keys);
        }
    }
    source.target_namespace = Some(target_namespace.to_owned());
    source.allow_unknown_fields |= request.allow_unknown_fields;
    Ok(Some(source))
}

pub(crate) fn non_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

/// Credentials stay only for the same URL, and a version only for the same chart.
fn set_location(source: &mut Source, given: &DeploySource) -> Result<(), Status> {
    let [chart, r#ref, version, path, secret_name] =
        [&given.chart, &given.r#ref, &given.version, &given.path, &given.secret_name]
            .map(|text| non_empty(text));
    let git = source.git.take();
    let oci = source.oci.take();
    let repository = source.helm_repository.take();
    let kept = git.as_ref().map(|git| Location::GitUrl(git.url.clone()));
    let kept = kept.or(oci.as_ref().map(|oci| Location::OciUrl(oci.url.clone())));
    let kept =
        kept.or(repository.as_ref().map(|repository| Location::HelmRepositoryUrl(repository.url.clone())));
    let location = given.location.as_ref().or(kept.as_ref());
    source.upload = source.upload.take().filter(|_| location.is_none());
    let unused: &[&str] = match location {
        Some(Location::GitUrl(url)) => {
            let old = git.unwrap_or_default();
            let (r#ref, version) = if r#ref.is_none() && version.is_none() {
                (old.r#ref, old.version)
            } else {
                (r#ref, version)
            };
            let secret_name = secret_name.or(old.secret_name.filter(|_| old.url == *url));
            source.git =
                Some(GitSource { url: url.clone(), r#ref, version, path: path.or(old.path), secret_name });
            &["chart", "plain_http"]
        }
        Some(Location::OciUrl(url)) => {
            let old = oci.filter(|old| without_tag(&old.url) == without_tag(url)).unwrap_or_default();
            source.oci = Some(OciSource {
                url: url.clone(),
                version: version.or(old.version.filter(|_| without_tag(url) == url)),
                path: path.or(old.path),
                secret_name: secret_name.or(old.secret_name),
                plain_http: given.plain_http || old.plain_http,
            });
            &["chart", "ref"]
        }
        Some(Location::HelmRepositoryUrl(url)) => {
            let old = repository.filter(|old| old.url == *url).unwrap_or_default();
            let chart = chart.unwrap_or_else(|| old.chart.clone());
            errors::require("app_source.chart", &chart)?;
            let version = version.or(old.version.filter(|_| old.chart == chart));
            let secret_name = secret_name.or(old.secret_name);
            source.helm_repository =
                Some(HelmRepositorySource { url: url.clone(), chart, version, secret_name });
            &["ref", "path", "plain_http"]
        }
        Some(Location::ChartArchive(_)) | None => {
            &["chart", "ref", "version", "path", "secret_name", "plain_http"]
        }
    };
    let texts = [
        ("chart", &given.chart),
        ("ref", &given.r#ref),
        ("version", &given.version),
        ("path", &given.path),
        ("secret_name", &given.secret_name),
    ];
    let mut set = texts
        .into_iter()
        .filter(|(_, text)| !text.is_empty())
        .map(|(field, _)| field)
        .chain(given.plain_http.then_some("plain_http"));
    set.find(|field| unused.contains(field)).map_or(Ok(()), |field| {
        Err(errors::invalid(&format!("app_source.{field}"), "does not apply to this kind of source"))
    })
}

fn without_tag(url: &str) -> &str {
    let name = url.rfind('/').unwrap_or_default();
    url[name..].find([':', '@']).map_or(url, |end| &url[..name + end])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_is_not_given_stays_and_credentials_stay_with_their_url() {
        let git = json!({"git": {"url": "a", "ref": "main", "path": "prod", "secretName": "token"}});
        let oci = json!({"oci": {"url": "oci://a:1/b", "version": "~1", "secretName": "token"}});
        let [git_url, oci_url] =
            [Location::GitUrl, Location::OciUrl].map(|kind| move |url: &str| Some(kind(url.to_owned())));
        for (old, location, version, expected) in [
            (&git, git_url("a"), "", git.clone()),
            (&git, git_url("b"), "~1", json!({"git": {"url": "b", "version": "~1", "path": "prod"}})),
            (&git, oci_url("oci://a/b"), "", json!({"oci": {"url": "oci://a/b"}})),
            (&oci, None, "", oci.clone()),
            (
                &oci,
                oci_url("oci://a:1/b:2.0.0"),
                "",
                json!({"oci": {"url": "oci://a:1/b:2.0.0", "secretName": "token"}}),
            ),
            (&oci, oci_url("oci://a:2/b"), "", json!({"oci": {"url": "oci://a:2/b"}})),
        ] {
            let mut source = serde_json::from_value(old.clone()).unwrap();
            set_location(
                &mut source,
                &DeploySource { location, version: version.into(), ..Default::default() },
            )
            .unwrap();
            assert_eq!(json!(source), expected);
        }
    }
}
