//! Runs the program as a user who has only the roles in `templates/`.

use anyhow::{Context, Result};
use capi_move_e2e::{fleet, id, items, text, until};
use serde_json::{Value, json};

use crate::case::{Case, with};
use crate::repositories::{offline, recipient};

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

/// The pod of a template that backs up, as far as the lab can run it: its arguments, as its service account.
pub struct Pod {
    objects: Vec<Value>,
    namespace: String,
    pub arguments: String,
}

impl Pod {
    pub fn of(case: &Case, template: &str, repository: &str) -> Result<Self> {
        let recipient = recipient()?;
        let variables = [("IMAGE", "capi-move"), ("RECIPIENT", &recipient), ("REPOSITORY", repository)];
        let objects = fleet::documents(template, &variables)?;
        let owner = objects.last().context("it is empty")?;
        let pod = &owner["spec"].pointer("/jobTemplate/spec").unwrap_or(&owner["spec"])["template"]["spec"];
        let namespace = text(&owner["metadata"]["namespace"]).to_owned();

        let mut config =
            fleet::documents(&std::fs::read_to_string(&case.kubeconfigs[0])?, &[])?.swap_remove(0);
        let account = format!("system:serviceaccount:{namespace}:{}", text(&pod["serviceAccountName"]));
        config["users"][0]["user"]["as"] = account.into();
        let config = case.source().write_kubeconfig("pod", &config)?;
        let arguments: Vec<_> = items(&pod["containers"][0]["args"]).iter().map(text).collect();
        let arguments = format!("--from {} {}", config.display(), arguments.join(" "));
        Ok(Self { objects, namespace, arguments })
    }

    /// Returns once its roles count.
    pub async fn apply(&self, case: &Case) -> Result<()> {
        for object in &self.objects {
            let path = case.source().path(&self.namespace, text(&object["kind"]))?;
            let path = format!("{path}?fieldValidation=Strict");
            let created = case.source().call(http::Method::POST, &path, "application/json", object).await;
            created.with_context(|| id(object))?;
        }
        let graph =
            format!("{} graph -n kube-public", self.arguments.split(" backup ").next().unwrap_or_default());
        let is_refused = async || offline(case, &graph).await.unwrap().mentions("\"namespaces\"");
        until("RBAC has caught up", || async { !is_refused().await }).await
    }
}
