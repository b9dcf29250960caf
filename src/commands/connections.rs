//! The sides that the command line names.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use tracing::warn;

use super::login::Login;
use super::parts::Part;
use crate::api::{Api, Limits};
use crate::command_line::{CommandLine, flags_of};
use crate::discover::Unreachable;
use crate::execute::Session;
use crate::flags::{Hidden, Options};
use crate::kubeconfig::{self, Endpoint};
use crate::model::Renaming;
use crate::model::Side;
use crate::report::{Event, Outcome};
use crate::sync::Locked;

#[derive(Clone)]
pub struct Connections {
    pub source: Option<Arc<Api>>,
    pub target: Option<Arc<Api>>,
    pub source_named: bool,
    /// Why a source that was not named has refused to be read.
    pub source_refusal: Arc<OnceLock<String>>,
    /// The sides that the command has had to do without.
    pub unread: Arc<Mutex<BTreeSet<Side>>>,
    /// How the target is reached, if that is by a Cluster's own kubeconfig Secret.
    pub login: Option<Arc<Login>>,
    pub part: Part,
}

/// How much a command needs the source.
#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Always,
    /// One that was not named and cannot be found is left out.
    IfFound,
    IfNamed,
}

impl Connections {
    pub async fn open(options: &Options, session: &Session, need: Need) -> Result<Self> {
        let load = |side: Side, path: &Option<OsString>, context: &Option<String>| {
            kubeconfig::load(path.as_deref(), context.as_deref())
                .with_context(|| format!("cannot find the {side}"))
        };
        let (named, optional) = (options.names_source(), need == Need::IfFound);
        let source = (named || need != Need::IfNamed)
            .then(|| load(Side::Source, &options.from, &options.from_context));
        let target = options.has_target().then(|| load(Side::Target, &options.to, &options.to_context));
        let (source, target) = match (source.transpose(), target.transpose()) {
            (Err(_), Ok(Some(target))) if optional && !named => (None, Some(target)),
            (Err(error), Ok(Some(_))) if optional => {
                return Err(anyhow!("{error:#}; if it is gone for good, leave out --from"));
            }
            (Ok(_), Err(error)) if optional => {
                return Err(anyhow!("{error:#}; if it is gone for good, leave out --to"));
            }
            (source, target) => (source?, target?),
        };
        let fallback = source.as_ref().or(target.as_ref()).map(|endpoint| endpoint.namespace.as_str());
        let namespace = options.scope.namespace().or(fallback).unwrap_or_default().to_owned();
        session.recorder.note(Event::Scope { namespace: namespace.clone(), to_namespace: None });
        for (side, endpoint) in [(Side::Source, &source), (Side::Target, &target)] {
            if let Some(endpoint) = endpoint {
                session.edit_command_line(|line| pinned(line, side, endpoint));
            }
        }
        if need != Need::IfNamed && !options.scope.all_namespaces {
            session.edit_command_line(|line| line.in_namespace(&namespace));
        }

        let mut connections = Self {
            source: None,
            target: None,
            source_named: named,
            source_refusal: Arc::default(),
            unread: Arc::default(),
            login: None,
            part: Part::whole(namespace),
        };
        // One after the other, since either plugin may talk to the user.
        if let Some(endpoint) = source {
            match connect(options, session, Side::Source, endpoint).await {
                Err(error) if optional && !named && target.is_some() && !session.stop.is_cancelled() => {
                    connections.go_on_without(session, Side::Source, &error);
                }
                source => connections.source = Some(source?),
            }
        }
        if let Some(endpoint) = target {
            connections.target = Some(connect(options, session, Side::Target, endpoint).await?);
        }
        Ok(connections)
    }

    pub fn go_on_without(&self, session: &Session, side: Side, error: &anyhow::Error) {
        // One that was only found would be named in the commands that the run ends with, and make them fail.
        if side == Side::Source && !self.source_named && !error.is::<Unreachable>() {
            self.source_refusal.get_or_init(|| format!("{error:#}"));
            session.disconnect(side);
        }
        let other = if side == Side::Source { Side::Target } else { Side::Source };
        if self.unread.locked().insert(side) {
            session.recorder.note(Event::Unread(side));
            warn!("going on with the {other} alone: {error:#}");
        }
    }

    /// To have found nothing unfinished on the target means little if the source has refused to be read.
    pub fn unless_source_refused(&self, outcome: Outcome) -> Result<Outcome> {
        match self.source_refusal.get() {
            Some(cause) if outcome == Outcome::NothingToDo => {
                bail!("the target has nothing unfinished, but the source may: {cause}")
            }
            _ => Ok(outcome),
        }
    }

    pub fn source(&self) -> Result<&Arc<Api>> {
        self.source.as_ref().context("there is no source: give --from")
    }

    pub fn target(&self) -> Result<&Arc<Api>> {
        self.target.as_ref().context("there is no target: give --to")
    }

    /// Turns the connections and the report to one namespace.
    pub fn at(&self, part: Part, options: &Options, session: &Session) -> Result<Self> {
        let to = options.scope.to_namespace.clone().filter(|to| to != &part.namespace);
        ensure!(to.is_none() || part.namespace != "kube-system", "kube-system cannot be given another name");
        session.recorder.note(Event::Scope { namespace: part.namespace.clone(), to_namespace: to.clone() });
        if let Some(target) = &self.target {
            target.rename(to.map(|to| Renaming { from: part.namespace.clone(), to, native: [].into() }));
        }
        Ok(Self { part, ..self.clone() })
    }
}

pub async fn connect(
    options: &Options,
    session: &Session,
    side: Side,
    endpoint: Endpoint,
) -> Result<Arc<Api>> {
    let context = endpoint.context.clone();
    let api = session.until_stopped(Api::new(side, endpoint, limits(options))).await?;
    session.recorder.connected(&api, &context);
    Ok(api)
}

/// Spells out a side that was found by kubectl's rules. The next shell may have another `$KUBECONFIG`, or another current context.
fn pinned(line: &CommandLine, side: Side, endpoint: &Endpoint) -> CommandLine {
    let [file_flag, context_flag] = flags_of(side);
    match std::env::join_paths(&endpoint.files) {
        Ok(files) if !files.is_empty() && !line.has(file_flag) => {
            line.with(file_flag, Some(&files.to_string_lossy())).with(context_flag, Some(&endpoint.context))
        }
        _ => line.clone(),
    }
}

pub fn limits(options: &Options) -> Limits {
    Limits {
        concurrency: options.limits.concurrency.get().into(),
        request_timeout: options.limits.request_timeout,
        retry_budget: options.limits.retry_budget,
        hidden_warnings: match options.hide_api_warnings {
            Hidden::Default => Some("prefer a domain-qualified finalizer name"),
            Hidden::All => Some(""),
            Hidden::None => None,
        },
    }
}
