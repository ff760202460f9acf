//! The broker, and delivery by CloudEvents.
