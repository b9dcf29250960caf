//! A stand-in for Cluster API's controllers and one provider's, on kube's runtime. It builds
//! real control planes and node containers, and punishes a bad move as the real ones would.

mod cluster;
mod controllers;
mod datacenter;
mod infrastructure;
mod kinds;
mod machines;
mod pass;
mod topology;

pub use datacenter::{Datacenter, Docker, Host};
pub use kinds::{crds, install, kind};
