//! Raises one side's fence, shows that it is in force, and takes it down.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use serde_json::json;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{debug, warn};

use super::POLL;
use crate::api::{Api, Error, Fault, UnknownFields, is_refusal};
use crate::check::fence::{self, Cover};
use crate::discover::Survey;
use crate::journal::lock;
use crate::model::content::compare;
use crate::model::managers::OUR_MANAGER;
use crate::model::marks::{self, Group};
use crate::model::{Key, Kind, Object};

/// An API server takes up a new policy within about a second, and a busy one in several.
const IN_FORCE_WITHIN: Duration = Duration::from_secs(15);

/// Each API server of a cluster loads policies on a timer of its own, of one second, and a probe asks only one.
const OTHER_SERVERS: Duration = Duration::from_millis(1200);

/// One for all the units of a namespace.
pub struct Fence<'a> {
    survey: &'a Survey,
    namespace: String,
    /// The policy, and its binding.
    parts: [Object; 2],
    /// Known from its raising to its lowering, with the time from which every API server has it.
    cover: Mutex<Option<(Cover, Instant)>>,
    may_exist: AtomicBool,
}

impl<'a> Fence<'a> {
    pub fn new(
        survey: &'a Survey,
        namespace: &str,
        kinds: &BTreeSet<Arc<Kind>>,
        shared: &BTreeSet<Key>,
    ) -> Self {
        let namespaces = shared.iter().map(|key| key.namespace.as_str()).filter(|name| !name.is_empty());
        let namespaces = namespaces.chain([namespace]).map(|name| survey.api.real_namespace(name)).collect();
        Self {
            survey,
            namespace: namespace.into(),
            parts: fence::objects(&survey.api.real_namespace(namespace), &namespaces, kinds),
            cover: Mutex::default(),
            may_exist: AtomicBool::new(survey.fence.is_some()),
        }
    }

    /// Only the first call does anything. Where no fence can be had, the work goes on without.
    pub async fn raise(&self) -> Result<(Cover, Instant)> {
        let mut cover = self.cover.lock().await;
        match *cover {
            Some(known) => Ok(known),
            None => Ok(*cover.insert(self.put_up().await?)),
        }
    }

    /// Raises it, and waits until every API server has it.
    pub async fn await_everywhere(&self) -> Result<Cover> {
        let (cover, everywhere) = self.raise().await?;
        sleep_until(everywhere).await;
        Ok(cover)
    }

    pub fn may_stand(&self) -> bool {
        self.may_exist.load(Ordering::Relaxed)
    }

    async fn put_up(&self) -> Result<(Cover, Instant)> {
        if self.survey.admission.policies.is_none() {
            return Ok((Cover::Unfenced, Instant::now()));
        }
        let is_new = match self.put_parts().await {
            Err(error) if is_refusal(&error) => {
                debug!("going on with no fence: {error:#}");
                return Ok((Cover::Unfenced, Instant::now()));
            }
            written => written?,
        };
        let cover = self.await_force().await?;
        // One that a killed run has left has stood for the term of that run's lock.
        let margin = if is_new && cover == Cover::Fenced { OTHER_SERVERS } else { Duration::ZERO };
        Ok((cover, Instant::now() + margin))
    }

    /// Returns whether either may have been written. The policy goes first, since that is what a later run looks for.
    async fn put_parts(&self) -> Result<bool> {
        let (api, [policy, binding]) = (&*self.survey.api, &self.parts);
        let existed = self.may_exist.swap(true, Ordering::Relaxed);
        let written = put(api, policy).await;
        if !existed && written.as_ref().is_err_and(is_refusal) {
            self.may_exist.store(false, Ordering::Relaxed);
        }
        Ok(written? | put(api, binding).await? | !existed)
    }

    async fn await_force(&self) -> Result<Cover> {
        let (api, started) = (&self.survey.api, Instant::now());
        let lease = lock::outline(&self.namespace);
        let finalizer = json!({ "metadata": { "finalizers": ["capi-move/probe"] } });
        let patch =
            marks::both(marks::for_deletion(&lease, Group::Shared), Some(finalizer)).unwrap_or_default();
        // One slow reply is no sign that the policy is not in force, so the last probe is sent when the time is up.
        let mut has_time = true;
        while has_time {
            has_time = started.elapsed() < IN_FORCE_WITHIN;
            match api.probe_edit(&lease, &patch).await {
                Err(Error { fault: Fault::Rejected(reason), .. })
                    if reason.contains(&self.parts[0].key.name) =>
                {
                    return Ok(Cover::Fenced);
                }
                // The lock has gone with its namespace.
                Ok(None) => return Ok(Cover::Unfenced),
                Ok(Some(_)) | Err(Error { fault: Fault::Rejected(_) | Fault::Forbidden(_), .. }) => {
                    sleep(POLL).await
                }
                Err(error) => return Err(error.into()),
            }
        }
        warn!(
            "the admission policy that keeps controllers from putting finalizers back is not in force on the {}; going on without it",
            api.side
        );
        Ok(Cover::Unfenced)
    }

    /// The policy goes last, since that is what a later run looks for.
    pub async fn lower(&self) -> Result<()> {
        let (api, [policy, binding]) = (&self.survey.api, &self.parts);
        self.cover.lock().await.take();
        if !self.may_stand() {
            return Ok(());
        }
        let lower = async {
            api.delete_by_name(&binding.kind, &binding.key).await?;
            api.delete_by_name(&policy.kind, &policy.key).await
        };
        match lower.await {
            Err(error) if matches!(error.fault, Fault::Forbidden(_) | Fault::Rejected(_)) => {
                warn!(
                    "{error}; have an administrator delete it, since it holds up garbage collection in namespace {}",
                    api.real_namespace(&self.namespace)
                );
            }
            lowered => lowered?,
        }
        self.may_exist.store(false, Ordering::Relaxed);
        Ok(())
    }
}

/// Creates a part, or brings the one that a killed run left up to date. Returns whether it has had to.
async fn put(api: &Api, wanted: &Object) -> Result<bool> {
    match api.create(wanted, OUR_MANAGER, UnknownFields::Refuse).await {
        Err(error) if error.fault == Fault::AlreadyExists => {}
        created => return Ok(created.map(|_| true)?),
    }
    let outdated = async || {
        let left = api.get(&wanted.kind, &wanted.key).await?;
        anyhow::Ok(left.filter(|left| !compare(wanted, left).lost.is_empty()))
    };
    let Some(left) = outdated().await? else { return Ok(false) };
    let current = wanted.with_metadata("resourceVersion", left.resource_version());
    match api.replace(&current, UnknownFields::Refuse).await {
        // The reply was lost, and the repeat has met our own write.
        Err(error) if error.fault == Fault::Conflict && outdated().await?.is_none() => Ok(true),
        replaced => Ok(replaced.map(|_| true)?),
    }
}
