//! Ties between objects that are no reference.
