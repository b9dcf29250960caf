//! Gives findings that clear by themselves the time to.

use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;
use tracing::info;

use crate::check::{Check, Finding};
use crate::execute::Session;
use crate::flags::Options;

const RECHECK: Duration = Duration::from_secs(1);
/// An undo deletes the namespace that it made, which takes the target some seconds.
const NAMESPACE_DELETION: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Retry(Option<Instant>);

pub enum Verdict {
    Go,
    LookAgain,
    Refused,
}

impl Retry {
    /// Records the findings, unless it is worth looking again, which it then has waited for.
    pub async fn judge(
        &mut self,
        options: &Options,
        session: &Session,
        findings: Vec<Finding>,
    ) -> Result<Verdict> {
        let providers = session.settings.provider_timeout;
        let limit = |check| match check {
            Check::Provisioning | Check::InFlight | Check::Deleting => options.limits.wait_ready,
            Check::Webhook => options.limits.webhook_timeout.max(providers),
            Check::Provider | Check::KindServed => providers,
            Check::Namespace => NAMESPACE_DELETION,
            _ => Duration::ZERO,
        };
        let waited = self.0.map_or(Duration::ZERO, |since| since.elapsed());
        let blocking: Vec<_> = findings.iter().filter(|finding| finding.blocks()).collect();
        let verdict = match blocking.first() {
            None => Verdict::Go,
            Some(first) if blocking.iter().all(|finding| waited < limit(finding.check)) => {
                self.0.get_or_insert_with(|| {
                    info!("waiting, since {first}");
                    Instant::now()
                });
                session.pause_for(RECHECK).await?;
                return Ok(Verdict::LookAgain);
            }
            Some(_) => Verdict::Refused,
        };
        findings.into_iter().for_each(|finding| session.recorder.finding(finding));
        Ok(verdict)
    }
}
