//! Lets namespaces that are checked side by side agree: one refusal keeps all from their first write.

use std::collections::BTreeMap;

use tokio::sync::watch;

pub struct Ballot {
    voters: usize,
    /// By namespace, whether its checks have passed.
    votes: watch::Sender<BTreeMap<String, bool>>,
}

impl Ballot {
    pub fn new(voters: usize) -> Self {
        Self { voters, votes: watch::Sender::default() }
    }

    /// Waits for every other vote, and returns whether all are in favour.
    pub async fn vote(&self, namespace: &str, has_passed: bool) -> bool {
        self.votes.send_if_modified(|votes| {
            votes.insert(namespace.into(), has_passed);
            votes.len() == self.voters
        });
        let mut votes = self.votes.subscribe();
        let all = votes.wait_for(|votes| votes.len() == self.voters).await;
        all.is_ok_and(|votes| votes.values().all(|&has_passed| has_passed))
    }
}
