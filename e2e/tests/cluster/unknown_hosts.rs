//! .

crate::tests![];
