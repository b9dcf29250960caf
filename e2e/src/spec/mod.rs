//! The self-hosted spec.
