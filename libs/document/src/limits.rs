//! The limits on one file. They are checked while it is read, before aliases are expanded.

use crate::{Problem, Result};

/// The largest file that is read. A caller need not read further than one byte past it.
pub const MAX_BYTES: usize = 64 << 20;
/// Small values cost far more memory than text, so their number has a limit of its own.
pub(crate) const MAX_NODES: usize = 4_000_000;
/// One document is in memory twice while it is read.
pub(crate) const MAX_DOCUMENT_NODES: usize = 500_000;
pub(crate) const MAX_DOCUMENTS: usize = 100_000;
/// serde_json reads 128 levels. The rest is room for the resources that wrap a manifest.
pub(crate) const MAX_DEPTH: usize = 100;
pub(crate) const MAX_ALIAS_NODES: usize = 100_000;
pub(crate) const MAX_ALIAS_BYTES: usize = 16 << 20;

pub(crate) fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES { Err(Problem::TooLarge.into()) } else { Ok(()) }
}

/// The size of a node once its aliases are expanded.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ExpandedSize {
    pub nodes: usize,
    pub bytes: usize,
    pub depth: usize,
}

/// How much of each limit a file has used so far, over all its documents.
#[derive(Default)]
pub(crate) struct LimitUsage {
    documents: usize,
    nodes: usize,
    /// The nodes of the present document.
    document_nodes: usize,
    alias_nodes: usize,
    alias_bytes: usize,
}

impl LimitUsage {
    /// Counts a key or value that lies within `depth` collections.
    pub(crate) fn node(&mut self, depth: usize) -> Result<(), Problem> {
        if depth == 0 {
            self.documents += 1;
            self.document_nodes = 0;
        }
        self.nodes += 1;
        self.document_nodes += 1;
        if depth > MAX_DEPTH {
            Err(Problem::TooDeep)
        } else if self.documents > MAX_DOCUMENTS {
            Err(Problem::TooManyDocuments)
        } else if self.nodes > MAX_NODES || self.document_nodes > MAX_DOCUMENT_NODES {
            Err(Problem::TooManyValues)
        } else {
            Ok(())
        }
    }

    /// Counts an alias of `target` that lies within `depth` collections.
    pub(crate) fn alias(&mut self, target: ExpandedSize, depth: usize) -> Result<(), Problem> {
        self.copy(target.nodes, target.bytes)?;
        self.node(depth + target.depth)
    }

    /// Counts what an alias or a merge key repeats.
    pub(crate) fn copy(&mut self, nodes: usize, bytes: usize) -> Result<(), Problem> {
        self.alias_nodes += nodes;
        self.alias_bytes += bytes;
        if self.alias_nodes > MAX_ALIAS_NODES || self.alias_bytes > MAX_ALIAS_BYTES {
            return Err(Problem::TooManyAliases);
        }
        Ok(())
    }
}
