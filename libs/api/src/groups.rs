//! The API groups that RBAC rules and admission rules name.

pub const ADDON: &str = "addon.open-cluster-management.io";
pub const CERTIFICATES: &str = "certificates.k8s.io";
pub const CLUSTER: &str = "cluster.open-cluster-management.io";
pub const RBAC: &str = "rbac.authorization.k8s.io";
pub const WORK: &str = "work.open-cluster-management.io";
