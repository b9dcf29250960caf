//! `load-images` on the real engine, with real containerd.

crate::tests![];
