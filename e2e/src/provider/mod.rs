//! A stand-in provider.
