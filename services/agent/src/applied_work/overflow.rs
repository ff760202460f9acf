//! The entries of a large inventory that do not fit in `status.appliedResources`. They are stored as gzipped JSON.

use std::io::{BufReader, BufWriter};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use k8s_openapi::ByteString;
use windrose_api::work::{AppliedManifestWorkStatus, AppliedResource};

/// More than fit in a work with inline manifests, whose inventory other agents must be able to read. Together with the
/// compressed entries of the largest app, they stay within etcd's 1.5 MiB.
pub(super) const MAX_LISTED: usize = 4000;

/// `None` for no entries.
pub(super) fn compress(entries: &[&AppliedResource]) -> Option<ByteString> {
    entries.first()?;
    let mut writer = BufWriter::new(GzEncoder::new(Vec::new(), Compression::fast()));
    serde_json::to_writer(&mut writer, entries).ok()?;
    writer.into_inner().ok()?.finish().ok().map(ByteString)
}

/// An entry that cannot be read is left out, so its object is never deleted.
pub(crate) fn all_entries(status: &AppliedManifestWorkStatus) -> Vec<AppliedResource> {
    let decompress = |ByteString(bytes): &ByteString| {
        serde_json::from_reader(BufReader::new(GzDecoder::new(&bytes[..]))).ok()
    };
    let further: Vec<_> = status.further_resources.as_ref().and_then(decompress).unwrap_or_default();
    status.applied_resources.iter().cloned().chain(further).collect()
}
