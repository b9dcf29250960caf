//! Holds one namespace of a move back until those that share its objects are out of the way.
//!
//! Loans give the order: a borrower goes before its lender. Claims keep two apart where no order is right,
//! as in a circle of loans, or where an earlier run has begun both.

use anyhow::{Result, bail};
use futures::FutureExt;
use tokio_util::sync::{CancellationToken, DropGuard};
use tracing::info;

use crate::check::Check;
use crate::execute::{Loan, Session};
use crate::plan::Plan;
use crate::protocol::ending::Standing;

/// Dropping it lets go those that wait for this namespace.
pub struct Precedence<'a> {
    session: &'a Session,
    namespace: &'a str,
    claim: Option<DropGuard>,
    /// For the namespaces that lend this one an object.
    ended: CancellationToken,
}

impl<'a> Precedence<'a> {
    pub fn new(session: &'a Session, namespace: &'a str) -> Self {
        Self { session, namespace, claim: None, ended: CancellationToken::new() }
    }

    /// Tells the other namespaces what this one borrows and deletes.
    pub fn declare(&self, plan: &Plan) {
        self.session.loans.declare(self.namespace, plan, &self.ended);
    }

    /// Returns whether it has waited, and so whether `plan` may be out of date.
    pub async fn await_others(&mut self, plan: &Plan, is_begun: bool) -> Result<bool> {
        let had_borrowers = !is_begun && self.await_borrowers().await?;
        Ok(self.await_claims(plan).await? || had_borrowers)
    }

    async fn await_borrowers(&self) -> Result<bool> {
        let Self { session, namespace, .. } = *self;
        let loans = session.loans.of(namespace);
        // A borrower that has been planned since the claim is waiting for that.
        for loan in loans.iter().filter(|_| self.claim.is_none()) {
            info!("{namespace} waits for {}, which needs {} on the source", loan.borrower, loan.object);
            self.wait_for(&loan.ended).await?;
        }
        if let Some(Loan { borrower, object, .. }) = session.loans.of(namespace).pop() {
            let message = format!(
                "namespace {namespace} was not started: its move would delete {object}, which {borrower} still needs on the source"
            );
            bail!(Check::Reference.error(message, format!("move namespace {borrower} first")).unskippable());
        }
        Ok(!loans.is_empty())
    }

    async fn await_claims(&mut self, plan: &Plan) -> Result<bool> {
        let Self { session, namespace, .. } = *self;
        let Some(neighbours) = session.neighbours.as_ref().filter(|_| self.claim.is_none()) else {
            return Ok(false);
        };
        let (earlier, claim) = neighbours.claim(namespace, plan);
        self.claim = Some(claim);
        for other in &earlier {
            info!("{namespace} waits for {}, as one needs an object that the other moves", other.namespace);
            self.wait_for(&other.ended).await?;
            if session.ledger.standing_of(&other.namespace) == Standing::Unfinished {
                let message = format!(
                    "namespace {namespace} was not started, since it shares objects with {}, whose move is unfinished",
                    other.namespace
                );
                bail!(Check::UnfinishedMove.error(message, "run the same command again"));
            }
        }
        Ok(!earlier.is_empty())
    }

    /// The other namespace may need the places that this one has reserved under `--max-paused`.
    async fn wait_for(&self, ended: &CancellationToken) -> Result<()> {
        self.session.scheduler.reserve(self.namespace, 0);
        self.session.until_stopped(ended.cancelled().map(Ok)).await
    }
}

impl Drop for Precedence<'_> {
    fn drop(&mut self) {
        self.ended.cancel();
    }
}
