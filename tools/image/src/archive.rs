//! The OCI image layout, as a tarball.

use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::Reference;
use crate::layer::Layer;

const INDEX: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
/// Not compressed: the tools that push an image do that.
const LAYER: &str = "application/vnd.oci.image.layer.v1.tar";

/// Describes one content-addressed file under `blobs/`: a layer, the image's config or its manifest.
struct Blob {
    media_type: &'static str,
    sha256: String,
    size: usize,
}

impl Blob {
    fn store(files: &mut Layer, media_type: &'static str, content: Vec<u8>) -> Self {
        let blob = Self { media_type, sha256: hex::encode(digest(&SHA256, &content)), size: content.len() };
        files.add(blob.path(), content, 0o644);
        blob
    }

    fn path(&self) -> String {
        format!("blobs/sha256/{}", self.sha256)
    }

    fn digest(&self) -> String {
        format!("sha256:{}", self.sha256)
    }

    fn descriptor(&self) -> Value {
        json!({"mediaType": self.media_type, "digest": self.digest(), "size": self.size})
    }
}

/// Writes the image to `output`, and returns the digest of its manifest.
pub(crate) fn write(
    output: &Path,
    reference: &Reference,
    architecture: &str,
    config: &Value,
    layers: [Vec<u8>; 2],
) -> io::Result<String> {
    let text = |value: Value| value.to_string().into_bytes();
    let mut files = Layer::default();
    let layers = layers.map(|layer| Blob::store(&mut files, LAYER, layer));
    let config = json!({
        "os": "linux",
        "architecture": architecture,
        "config": config,
        "rootfs": {"type": "layers", "diff_ids": layers.each_ref().map(Blob::digest)},
    });
    let config = Blob::store(&mut files, CONFIG, text(config));
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST,
        "config": config.descriptor(),
        "layers": layers.each_ref().map(Blob::descriptor),
    });
    let manifest = Blob::store(&mut files, MANIFEST, text(manifest));

    let mut named = manifest.descriptor();
    named["annotations"] = json!({
        "io.containerd.image.name": reference.to_string(),
        "org.opencontainers.image.ref.name": reference.tag(),
    });
    // For `docker load`, which does not always read the index.
    let for_docker = json!([{
        "Config": config.path(),
        "RepoTags": [reference.to_string()],
        "Layers": layers.each_ref().map(Blob::path),
    }]);
    for (name, content) in [
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
        ("index.json", json!({"schemaVersion": 2, "mediaType": INDEX, "manifests": [named]})),
        ("manifest.json", for_docker),
    ] {
        files.add(name, text(content), 0o644);
    }

    let folder = output.parent().unwrap_or(Path::new(""));
    let partial = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    files.write(partial)?.persist(output)?;
    Ok(manifest.digest())
}
