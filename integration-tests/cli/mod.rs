//! The command line and the example clients.
