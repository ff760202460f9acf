//! gRPC statuses, with `google.rpc` details where a field is at fault.

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};
use windrose_controller::root_cause;

/// How server-side apply's error begins when a field is not in the schema or has the wrong type. The API server reports
/// that as an internal error.
const SCHEMA_MISMATCH: &str = "failed to create typed patch object";
const RESOURCE_NOT_SERVED: &str = "404 page not found";

/// INVALID_ARGUMENT for one field of the request, or of the document in it.
pub fn invalid(field: &str, problem: impl Into<String>) -> Status {
    violations(vec![FieldViolation::new(field, problem)])
}

/// Refuses a request whose `field` is empty.
pub fn require(field: &str, value: &str) -> Result<(), Status> {
    if value.is_empty() { Err(invalid(field, "must not be empty")) } else { Ok(()) }
}

fn violations(violations: Vec<FieldViolation>) -> Status {
    let lines: Vec<_> = violations
        .iter()
        .map(|violation| format!("{}: {}", violation.field, violation.description))
        .collect();
    Status::with_error_details(
        Code::InvalidArgument,
        lines.join("; "),
        ErrorDetails::with_bad_request(violations),
    )
}

/// What to tell a caller on whose behalf a Kubernetes request failed.
pub fn from_kubernetes(error: kube::Error) -> Status {
    match error {
        kube::Error::Api(status) => from_api_status(&status),
        kube::Error::BuildRequest(error) => Status::invalid_argument(error.to_string()),
        kube::Error::SerdeError(_) => {
            Status::internal("the hub's API server sent an answer that cannot be read")
        }
        error => Status::unavailable(format!("cannot reach the hub's API server: {}", root_cause(&error))),
    }
}

/// The trailers frame that ends a response which has already begun.
pub fn trailers_frame(status: &Status) -> Result<Frame<Bytes>, Status> {
    let mut trailers = HeaderMap::new();
    status.add_header(&mut trailers)?;
    Ok(Frame::trailers(trailers))
}

fn from_api_status(status: &kube::core::Status) -> Status {
    let faults = field_violations(status);
    if !faults.is_empty() {
        return violations(faults);
    }
    let code = match status.code {
        401 => {
            return Status::unauthenticated(
                "the hub's API server does not accept the token; it may have expired",
            );
        }
        // Where a resource is served and only an object is missing, the API server names the object.
        404 if status.message.contains(RESOURCE_NOT_SERVED) => {
            return Status::not_found(
                "the hub lacks the CRD of this resource; run `windrose crds hub | kubectl apply --server-side -f -`",
            );
        }
        400 | 410 | 413 | 422 => Code::InvalidArgument,
        500 if status.message.starts_with(SCHEMA_MISMATCH) => Code::InvalidArgument,
        500 if status.message.contains("failed calling webhook") => {
            return Status::unavailable(format!(
                "an admission webhook of the hub is down: {}",
                status.message
            ));
        }
        403 => Code::PermissionDenied,
        404 => Code::NotFound,
        409 => Code::Aborted,
        429 => Code::ResourceExhausted,
        502..=504 => Code::Unavailable,
        _ => Code::Internal,
    };
    Status::new(code, &status.message)
}

fn field_violations(status: &kube::core::Status) -> Vec<FieldViolation> {
    if status.message.starts_with(SCHEMA_MISMATCH) {
        // One fault follows on the same line. Several follow on a line each.
        let faults = status.message.split_once("): ").map_or("", |(_, faults)| faults).lines();
        let faults = faults.filter_map(|line| line.trim().strip_prefix('.')?.split_once(": "));
        // What follows ", got" is a dump of the value, which may be secret.
        return faults
            .map(|(field, problem)| {
                FieldViolation::new(field, problem.split(", got").next().unwrap_or(problem))
            })
            .collect();
    }
    let causes = status.details.iter().flat_map(|details| &details.causes);
    causes
        .filter(|cause| status.is_invalid() && !matches!(cause.field.as_str(), "" | "<nil>"))
        .map(|cause| FieldViolation::new(&cause.field, &cause.message))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schema_mismatches_name_each_field_and_quote_no_value() {
        let message = format!(
            "{SCHEMA_MISMATCH} (default/web; example.com/v1, Kind=Web): errors:\n  \
             .spec.replica: field not declared in schema\n  .spec.port: expected numeric (int or float), got hunter2"
        );
        let status = from_api_status(&kube::core::Status::failure(&message, "").with_code(500));
        assert_eq!(status.code(), Code::InvalidArgument);
        assert_eq!(
            status.message(),
            "spec.replica: field not declared in schema; spec.port: expected numeric (int or float)"
        );
        assert_eq!(status.get_details_bad_request().unwrap().field_violations[1].field, "spec.port");
    }
}
