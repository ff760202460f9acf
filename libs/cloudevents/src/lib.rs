//! Works and their status as CloudEvents.
