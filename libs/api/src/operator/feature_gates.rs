//! The hub's feature gates, with their defaults. The operator passes on only what differs from those.

pub const REGISTRATION_FEATURE_GATES: [(&str, bool); 6] = [
    ("DefaultClusterSet", true),
    ("ResourceCleanup", true),
    ("ManagedClusterAutoApproval", false),
    ("ClusterProfile", false),
    ("ClusterImporter", false),
    // For Kubernetes before 1.19, which cannot be a hub.
    ("V1beta1CSRAPICompatibility", false),
];

pub const WORK_FEATURE_GATES: [(&str, bool); 4] = [
    ("ManifestWorkReplicaSet", true),
    ("CleanUpCompletedManifestWork", false),
    ("CloudEventsDrivers", false),
    ("NilExecutorValidating", true),
];
