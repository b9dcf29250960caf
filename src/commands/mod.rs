//! Each command, as the order in which it calls the stages.

mod abort;
mod images;
mod moving;
mod preflight;
mod status;
mod survey;
mod trial;

use std::sync::Arc;

pub use abort::abort;
use anyhow::{Context, Result, anyhow};
pub use images::load_images;
pub use moving::move_namespace;
pub use status::status;

use crate::api::{Api, Limits, Side};
use crate::cli::args::{Hidden, Options};
use crate::execute::Session;
use crate::kubeconfig::{self, Endpoint};

/// The sides that the command line names, and the namespace.
struct Connections {
    source: Option<Arc<Api>>,
    target: Option<Arc<Api>>,
    source_named: bool,
    namespace: String,
}

impl Connections {
    /// With `source_optional`, a source that was not named and cannot be found is left out.
    async fn open(options: &Options, session: &Session, source_optional: bool) -> Result<Self> {
        let load = |side: Side, path: &Option<std::ffi::OsString>, context: &Option<String>| {
            kubeconfig::load(path.as_deref(), context.as_deref())
                .with_context(|| format!("cannot find the {side}"))
        };
        let target =
            options.has_target().then(|| load(Side::Target, &options.to, &options.to_context)).transpose();
        let named = options.from.is_some() || options.from_context.is_some();
        let (source, target) = match (load(Side::Source, &options.from, &options.from_context), target) {
            (Err(_), Ok(Some(target))) if source_optional && !named => (None, Some(target)),
            (Err(error), Ok(Some(_))) if source_optional => {
                return Err(anyhow!("{error:#}; if it is gone for good, leave out --from"));
            }
            (Ok(_), Err(error)) if source_optional => {
                return Err(anyhow!("{error:#}; if it is gone for good, leave out --to"));
            }
            (source, target) => (Some(source?), target?),
        };
        let fallback = source.as_ref().or(target.as_ref()).map(|endpoint| endpoint.namespace.clone());
        let namespace =
            options.namespace.clone().filter(|name| !name.is_empty()).or(fallback).unwrap_or_default();
        session.recorder.edit(|report| report.namespace.clone_from(&namespace));

        let limits = Limits {
            concurrency: options.limits.concurrency.get().into(),
            request_timeout: options.limits.request_timeout,
            retry_budget: options.limits.retry_budget,
            hidden_warnings: match options.hide_api_warnings {
                Hidden::Default => Some("prefer a domain-qualified finalizer name"),
                Hidden::All => Some(""),
                Hidden::None => None,
            },
        };
        let connect = async |side, endpoint: Option<Endpoint>| {
            let Some(endpoint) = endpoint else { return Ok(None) };
            let api = session.until_stopped(Api::new(side, endpoint, limits)).await?;
            session.recorder.connected(&api);
            anyhow::Ok(Some(api))
        };
        // One after the other, since either plugin may talk to the user.
        Ok(Self {
            source: connect(Side::Source, source).await?,
            target: connect(Side::Target, target).await?,
            source_named: named,
            namespace,
        })
    }
}
