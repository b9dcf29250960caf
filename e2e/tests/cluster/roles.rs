//! Runs the program as a user who has only the roles in `templates/`.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::wire::Side;
use capi_move_e2e::{fleet, items, text, until};
use http::Method;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::case::{Case, with};
use crate::repositories::{KEY, recipient};
use crate::run::Run;

pub const LEAST: &str = include_str!("../../../templates/rbac.yaml");
pub const FENCE: &str = include_str!("../../../templates/rbac-fence.yaml");
pub const DEPLOY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../templates/deploy");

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

/// The real kubectl, as that side's administrator.
pub async fn kubectl(case: &Case, side: Side, arguments: &str) -> Result<Run> {
    let config = case.plane(side).file("kubeconfig");
    case.paste(&format!("KUBECONFIG={} kubectl {arguments}", config.display())).await
}

/// The objects of a kustomization in `templates/deploy`.
pub async fn render(case: &Case, name: &str) -> Result<Vec<Value>> {
    let rendered = kubectl(case, Side::Source, &format!("kustomize {DEPLOY}/{name}")).await?.exits(0);
    assert_eq!(rendered.stderr, "");
    fleet::documents(&rendered.stdout, &[])
}

/// The pod of a kustomization in `templates/deploy`, as far as the lab can run it: its arguments and its
/// environment, as its service account.
pub struct Pod {
    name: String,
    pub side: Side,
    pub namespace: String,
    /// Its `metadata` and `spec`.
    pub template: Value,
    /// Without the address of the metrics, for which [`Pod::start`] picks a free one.
    pub arguments: Vec<String>,
    /// With what docs/deployment.md has the user put in the Secret `settings`.
    pub environment: BTreeMap<String, String>,
}

impl Pod {
    /// `name` is the kustomization's folder, and `side` is the cluster that the pod runs in.
    pub async fn of(case: &Case, side: Side, name: &str, repository: &str) -> Result<Self> {
        let objects = render(case, name).await?;
        let runs_it = |object: &&Value| object["kind"] == "Deployment" || object["kind"] == "CronJob";
        let owner = objects.iter().find(runs_it).context("it has no pod")?;
        let template =
            owner["spec"].pointer("/jobTemplate/spec").unwrap_or(&owner["spec"])["template"].clone();
        let container = &template["spec"]["containers"][0];

        let words = items(&container["args"]).iter().map(text);
        let arguments =
            words.filter(|word| !word.starts_with("--metrics-address=")).map(Into::into).collect();
        assert_eq!(container["envFrom"], json!([{"secretRef": {"name": "settings"}}]));
        let mut environment = BTreeMap::from([("CAPI_MOVE_REPO".into(), repository.into())]);
        if container["args"][0] == "backup" {
            environment.insert("CAPI_MOVE_RECIPIENT".into(), recipient()?);
        }
        for variable in items(&container["env"]) {
            environment.insert(text(&variable["name"]).into(), text(&variable["value"]).into());
        }
        let namespace = text(&owner["metadata"]["namespace"]).into();
        Ok(Self { name: name.into(), side, namespace, template, arguments, environment })
    }

    pub fn container(&self) -> &Value {
        &self.template["spec"]["containers"][0]
    }

    pub fn user(&self) -> String {
        format!(
            "system:serviceaccount:{}:{}",
            self.namespace,
            text(&self.template["spec"]["serviceAccountName"])
        )
    }

    /// Where the pod has the private key, if it mounts the Secret `identity`.
    pub fn key_path(&self) -> Option<String> {
        let volumes = items(&self.template["spec"]["volumes"]);
        let volume = volumes.iter().find(|volume| volume["secret"]["secretName"] == "identity")?;
        let mounts = items(&self.container()["volumeMounts"]);
        let mount = mounts.iter().find(|mount| mount["name"] == volume["name"])?;
        Some(format!("{}/key.txt", text(&mount["mountPath"])))
    }

    /// Returns once its role counts. An unknown field fails it, and so does a warning from Pod Security.
    pub async fn apply(&self, case: &Case) -> Result<()> {
        let apply = format!("apply --validate=strict --warnings-as-errors -k {DEPLOY}/{}", self.name);
        kubectl(case, self.side, &apply).await?.exits(0);
        if self.template["spec"]["automountServiceAccountToken"] == false {
            return Ok(());
        }
        until("RBAC has caught up", || async { self.may(case, "list", "secrets").await.unwrap() }).await
    }

    /// What the API server says, for all namespaces. `resource` is as in `clusters.cluster.x-k8s.io`.
    pub async fn may(&self, case: &Case, verb: &str, resource: &str) -> Result<bool> {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        let attributes = json!({"verb": verb, "resource": resource, "group": group});
        let review = json!({"spec": {"user": self.user(), "resourceAttributes": attributes}});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        let answer = case.plane(self.side).call(Method::POST, path, "application/json", &review).await?;
        Ok(answer["status"]["allowed"] == true)
    }

    /// It finds its cluster in `KUBECONFIG`, through the wire, where a real pod has a token.
    pub fn command(&self, case: &Case) -> Result<Command> {
        let own = std::fs::read_to_string(&case.kubeconfigs[self.side as usize])?;
        let mut config = fleet::documents(&own, &[])?.swap_remove(0);
        config["users"][0]["user"]["as"] = self.user().into();
        let config =
            case.plane(self.side).write_kubeconfig(&format!("{}-{}", case.namespace, self.name), &config)?;

        let (mut command, key) = (case.unscoped_command("")?, self.key_path());
        command.args(&self.arguments).env("KUBECONFIG", config);
        for (name, value) in &self.environment {
            command.env(name, if Some(value) == key.as_ref() { KEY } else { value });
        }
        Ok(command)
    }

    /// For a pod that ends by itself.
    pub async fn run(&self, case: &Case) -> Result<Run> {
        case.execute(self.command(case)?).await
    }

    /// For the follower and the standby.
    pub fn start(&self, case: &Case) -> Result<Follower> {
        Follower::start(self.command(case)?, case.path(&format!("{}.log", self.name)))
    }
}
