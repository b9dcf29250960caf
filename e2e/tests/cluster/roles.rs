//! Runs the program as a user who has only the roles in `templates/`.

use anyhow::Result;
use capi_move_e2e::{fleet, until};
use serde_json::{Value, json};

use crate::case::{Case, with};

pub const LEAST: &str = include_str!("../../../templates/rbac.yaml");
pub const FENCE: &str = include_str!("../../../templates/rbac-fence.yaml");

/// Gives the template's objects to a user named after the namespace, who makes every later run.
pub async fn grant(case: &Case, template: &str) -> Result<Vec<Value>> {
    let user = case.namespace.as_str();
    let roles = fleet::documents(template, &[("USER", user), ("NAMESPACE", user)])?;
    for (plane, path) in [case.source(), case.target()].into_iter().zip(&case.kubeconfigs) {
        let config = fleet::documents(&std::fs::read_to_string(path)?, &[])?.swap_remove(0);
        let users = json!([{"name": "lab", "user": {"as": user}}]);
        plane.write_kubeconfig(user, &with(config, &["users"], users))?;
        for role in &roles {
            plane.create(user, role.clone()).await?;
        }
    }
    Ok(roles)
}

/// Every later run is made by a user who may move the namespace, but not raise a fence.
pub async fn forbid_fence(case: &Case) -> Result<()> {
    grant(case, LEAST).await?;
    until("RBAC has caught up", || async { case.run("--dry-run").await.unwrap().code == Some(0) }).await
}
