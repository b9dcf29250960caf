//! `templates/deploy` on a real API server, and the images of `templates/Dockerfile` on the real engine.
//! The lab has no kubelet, so the tests start each pod's command themselves.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use capi_move_e2e::follower::Follower;
use capi_move_e2e::wire::Side;
use capi_move_e2e::{fleet, items, program, text, until};
use http::Method;
use regex::Regex;
use serde_json::{Value, json};

use crate::case::{Case, with};
use crate::lab::Lab;
use crate::repositories::{KEY, offline};
use crate::roles::{Pod, kubectl, render};
use crate::run::Run;

crate::tests![each_applies_as_it_is_and_its_role_suffices, the_images_back_up_and_drill_under_docker];

const DOCKERFILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../templates/Dockerfile");
/// The one in the middle is built by name too, or its layers would be left on the engine.
const STAGES: [&str; 3] = ["capi-move", "kubernetes", "capi-move-drill"];

fn version() -> Result<&'static str> {
    let mut lines = include_str!("../../../Cargo.toml").lines();
    lines.find_map(|line| line.strip_prefix("version = \"")?.strip_suffix('"')).context("no version")
}

/// The pods read every namespace, so this needs a lab to itself.
async fn each_applies_as_it_is_and_its_role_suffices() -> Result<()> {
    let objects = [fleet::shared()?, fleet::cluster("alpha")?].concat();
    let case = Case::without_target_namespace(Lab::private(Vec::new()).await?, objects).await?;
    let repository = case.path("repository");
    let deploy = async |side, name, image| {
        let pod = Pod::of(&case, side, name, &repository).await?;
        pod.apply(&case).await?;
        assert_eq!(
            pod.container()["image"],
            format!("{image}:{}", version()?),
            "see templates/deploy/common"
        );
        anyhow::Ok(pod)
    };
    let backup = deploy(Side::Source, "backup", "capi-move").await?;
    let follower = deploy(Side::Source, "follower", "capi-move").await?;
    let standby = deploy(Side::Target, "standby", "capi-move").await?;
    let drill = deploy(Side::Target, "drill", "capi-move-drill").await?;

    // Whoever breaks into the management cluster must not find the key to its earlier backups there.
    assert_eq!((backup.key_path(), follower.key_path()), (None, None));
    assert!(!drill.may(&case, "list", "secrets").await?);
    only_the_follower_may_pause(&case, &backup, &follower).await?;

    backup.run(&case).await?.exits(0).says("1 Cluster");
    let (following, standing_by) = (follower.start(&case)?, standby.start(&case)?);
    a_change_reaches_the_standby(&case, &standing_by).await?;
    a_namespace_comes_and_goes(&case, &standing_by).await?;
    for (pod, process) in [(&follower, &following), (&standby, &standing_by)] {
        ensure_probes_pass(pod, process).await?;
    }

    // Not just after the apply, when admission may not have seen the PriorityClass yet.
    for pod in [&backup, &follower, &standby, &drill] {
        ensure_restricted(&case, pod).await?;
    }

    // Only a gap has the metric that names it.
    case.source().delete(&case.namespace, "Secret/alpha-ca").await?;
    following.until_metric("gaps", |gaps| gaps == 1).await?;
    ensure_alerts_fit(&case, "follower", &follower, &following).await?;
    ensure_alerts_fit(&case, "standby", &standby, &standing_by).await?;
    for (name, pod) in [("backup", &backup), ("drill", &drill)] {
        let rules = Value::from(render(&case, &format!("{name}/alerts")).await?);
        let selector = format!("{{namespace=\"{}\", cronjob=\"{name}\"}}", pod.namespace);
        assert!(expressions(&rules[0]).contains(&selector), "{rules}");
    }
    a_failover_is_not_taken_back(&case, &standing_by, &repository).await?;
    standing_by.stop().await?;
    following.stop().await?;
    case.ensure_harmless().await
}

/// No controller makes the pod here, so this asks the API server whether it would take it.
async fn ensure_restricted(case: &Case, pod: &Pod) -> Result<()> {
    let path = format!("/api/v1/namespaces/{}/pods?dryRun=All", pod.namespace);
    let create =
        async |body: &Value| case.plane(pod.side).call(Method::POST, &path, "application/json", body).await;
    let own = with(pod.template.clone(), &["metadata", "name"], "trial");
    create(&own).await?;
    let lax = with(own, &["spec", "securityContext"], json!({}));
    let refusal = create(&lax).await.err().context("the namespace takes a pod that may run as root")?;
    assert!(refusal.to_string().contains("restricted:latest"), "{refusal}");
    Ok(())
}

async fn only_the_follower_may_pause(case: &Case, backup: &Pod, follower: &Pod) -> Result<()> {
    let clusters = "clusters.cluster.x-k8s.io";
    assert!(follower.may(case, "get", clusters).await?);
    for resource in [clusters, "machines.cluster.x-k8s.io", "secrets", "configmaps", "namespaces"] {
        for verb in ["create", "update", "patch", "delete"] {
            let pauses = (verb, resource) == ("patch", clusters);
            assert_eq!(follower.may(case, verb, resource).await?, pauses, "{verb} {resource}");
            assert!(!backup.may(case, verb, resource).await?, "{verb} {resource}");
        }
    }
    Ok(())
}

/// The standby has to make the namespace, copy into it, and then change a copy.
async fn a_change_reaches_the_standby(case: &Case, standby: &Follower) -> Result<()> {
    standby.until_healthy().await?;
    case.patch_source("LabCluster/alpha", json!({"spec": {"rack": "b"}})).await?;
    let has_it =
        || async { case.on_target("LabCluster/alpha").await.is_ok_and(|it| it["spec"]["rack"] == "b") };
    until("the standby has the change", has_it).await.with_context(|| standby.log())?;
    assert!(case.is_paused(Side::Target, "Cluster/alpha").await?);
    Ok(())
}

/// Removing copies takes other rights than making them: to delete, and to raise the fence.
async fn a_namespace_comes_and_goes(case: &Case, standby: &Follower) -> Result<()> {
    let objects = [fleet::shared()?, fleet::cluster("beta")?].concat();
    let tenant = Case::without_target_namespace(case.lab.clone(), objects).await?;
    let has_it = || async { tenant.on_target("Cluster/beta").await.is_ok() };
    until("the standby has the new Cluster", has_it).await.with_context(|| standby.log())?;

    case.source().delete(&tenant.namespace, "Cluster/beta").await?;
    let lacks_it = || async { case.target().get(&tenant.namespace, "Cluster/beta").await.unwrap().is_none() };
    until("the standby removes the Cluster", lacks_it).await.with_context(|| standby.log())?;

    // Its ClusterClass is in the backup for as long as the source has the namespace.
    let namespace = format!("Namespace/{}", tenant.namespace);
    case.source().delete("", &namespace).await?;
    let is_going = || async {
        let found = case.target().get("", &namespace).await.unwrap();
        found.is_none_or(|found| found["status"]["phase"] == "Terminating")
    };
    until("the standby deletes the namespace", is_going).await.with_context(|| standby.log())
}

/// A namespace that has only a class shows no sign of the failover, and the standby still runs.
async fn a_failover_is_not_taken_back(case: &Case, standby: &Follower, repository: &str) -> Result<()> {
    let classes = Case::without_target_namespace(case.lab.clone(), fleet::shared()?).await?;
    let has_journal = || async { classes.on_target("ConfigMap/capi-move-journal").await.is_ok() };
    until("the standby has the class", has_journal).await.with_context(|| standby.log())?;
    case.stop_audit("the source runs on until its follower finds the claim").await?;
    let to = case.kubeconfigs[1].display();
    let failover =
        format!("restore --repo {repository} --identity {KEY} --to {to} --skip-check nodes,two-managers");
    offline(case, &failover).await?.exits(0);
    standby.until_unhealthy(&format!("leaves namespace {} alone", classes.namespace)).await?;
    assert!(!has_journal().await);
    Ok(())
}

async fn ensure_probes_pass(pod: &Pod, process: &Follower) -> Result<()> {
    process.until_healthy().await?;
    let (container, log) = (pod.container(), process.log());
    let port = &container["ports"][0];
    let address = format!("--metrics-address=0.0.0.0:{}", port["containerPort"]);
    assert!(items(&container["args"]).contains(&address.into()), "{container}");
    for (probe, path) in [("readinessProbe", "/healthz"), ("livenessProbe", "/metrics")] {
        assert_eq!(container[probe]["httpGet"], json!({"path": path, "port": port["name"]}));
    }
    assert!(process.get("/metrics").await.contains(" 200 "));
    // A step that the role does not allow may be left out with no more than a warning.
    assert!(!["forbidden", "may not", "[fence]"].iter().any(|words| log.contains(words)), "{log}");
    Ok(())
}

fn expressions(rule: &Value) -> String {
    let rules = items(&rule["spec"]["groups"]).iter().flat_map(|group| items(&group["rules"]));
    Vec::from_iter(rules.map(|rule| text(&rule["expr"]))).join("\n")
}

/// An alert on a pod that is not scraped, or on a metric that has been renamed, would never fire.
async fn ensure_alerts_fit(case: &Case, name: &str, pod: &Pod, process: &Follower) -> Result<()> {
    let objects = render(case, &format!("{name}/alerts")).await?;
    let find = |kind: &str| objects.iter().find(|object| object["kind"] == kind).context(kind.to_owned());
    let monitor = find("PodMonitor")?;
    assert_eq!(monitor["metadata"]["namespace"], pod.namespace);
    assert_eq!(monitor["spec"]["selector"]["matchLabels"], pod.template["metadata"]["labels"]);
    assert_eq!(monitor["spec"]["podMetricsEndpoints"][0]["port"], pod.container()["ports"][0]["name"]);

    let (expressions, served) = (expressions(find("PrometheusRule")?), process.get("/metrics").await);
    let metrics = Vec::from_iter(Regex::new(r"capi_move_\w+")?.find_iter(&expressions).map(|it| it.as_str()));
    assert!(!metrics.is_empty());
    for metric in metrics {
        let is_served = served.lines().any(|line| line.split([' ', '{']).next() == Some(metric));
        assert!(is_served, "{metric} is not in\n{served}");
    }
    Ok(())
}

/// The images and the volume of one test, which go when this is dropped.
struct Images<'a> {
    case: &'a Case,
    tag: String,
}

impl Drop for Images<'_> {
    fn drop(&mut self) {
        let docker = || std::process::Command::new("docker");
        let images = STAGES.iter().rev().chain(&["capi-move-base"]).map(|name| self.name(name));
        let _ = docker().args(["image", "rm", "--force"]).args(images).output();
        let _ = docker().args(["volume", "rm", "--force", &self.tag]).output();
    }
}

impl Images<'_> {
    fn name(&self, image: &str) -> String {
        format!("{image}:{}", self.tag)
    }

    async fn docker(&self, arguments: &str) -> Result<Run> {
        let mut command = tokio::process::Command::new("docker");
        command.args(arguments.split_whitespace());
        self.case.execute(command).await
    }

    /// A base of this machine's own programs stands in for those that the Dockerfile would pull.
    async fn build(&self) -> Result<()> {
        let (root, context) = (self.case.path("root"), self.case.path("context"));
        let mut script = tokio::process::Command::new("sh");
        script.args(["-ec", BASE, "sh", &root, &context]).arg(program()?);
        self.case.execute(script).await?.exits(0);
        let base = self.name("capi-move-base");
        self.docker(&format!("import {root}.tar {base}")).await?.exits(0);
        for target in STAGES {
            let bases = format!("--build-arg BASE={base} --build-arg CONDA_BASE={base}");
            let flags = format!("--network none --force-rm -f {DOCKERFILE} --target {target} {bases}");
            self.docker(&format!("build {flags} -t {} {context}", self.name(target))).await?.exits(0);
        }
        Ok(())
    }

    /// As a kubelet would run it, but as the image's own user, and with the volume for its repository.
    async fn run(&self, pod: &Pod, flags: &str) -> Result<Run> {
        let (image, _) = text(&pod.container()["image"]).split_once(':').context("no tag")?;
        let mut command = format!(
            "run --rm --read-only --cap-drop ALL --security-opt no-new-privileges -v {}:/repository {flags}",
            self.tag
        );
        command.extend(pod.environment.iter().map(|(name, value)| format!(" -e {name}={value}")));
        for mount in items(&pod.container()["volumeMounts"]) {
            let volumes = items(&pod.template["spec"]["volumes"]);
            if volumes.iter().any(|volume| volume["name"] == mount["name"] && volume["emptyDir"].is_object())
            {
                command += &format!(" --tmpfs {}", text(&mount["mountPath"]));
            }
        }
        if let Some(path) = pod.key_path() {
            let secret = self.secret("identity", [("key.txt", fs::read_to_string(KEY)?)].into())?;
            command += &format!(" -v {secret}/key.txt:{path}:ro");
        }
        self.docker(&format!("{command} {} {}", self.name(image), pod.arguments.join(" "))).await
    }

    /// A folder that the pod's user can read, whatever our umask.
    fn secret(&self, name: &str, files: BTreeMap<&str, String>) -> Result<String> {
        let folder = self.case.path(name);
        fs::create_dir_all(&folder)?;
        fs::set_permissions(&folder, PermissionsExt::from_mode(0o755))?;
        for (name, content) in files {
            let path = Path::new(&folder).join(name);
            fs::write(&path, content)?;
            fs::set_permissions(&path, PermissionsExt::from_mode(0o644))?;
        }
        Ok(folder)
    }
}

/// Takes a folder for the base, one for the build's context, and the program.
const BASE: &str = r#"
    umask 022
    PATH=${KUBEBUILDER_ASSETS:+$KUBEBUILDER_ASSETS:}$PATH
    mkdir -p "$1/bin" "$1/usr/local/bin" "$1/etc/ssl/certs" "$2"
    mkdir -m 1777 "$1/tmp" "$1/repository"
    cp "$3" "$2/capi-move"
    cp /bin/sh /bin/rm "$1/bin"
    cp "$(command -v etcd)" "$(command -v kube-apiserver)" "$1/usr/local/bin"
    cp /etc/ssl/certs/ca-certificates.crt "$1/etc/ssl/certs"
    # A release's program is static, but the one under test is not.
    ldd "$3" "$1"/bin/* "$1"/usr/local/bin/* | grep -o '/[^ ]* (' | tr -d '(' | sort -u | xargs cp --parents -t "$1"
    tar -cf "$1.tar" -C "$1" .
"#;

/// The backup finds its cluster as any pod does, by a token. The drill then has only the repository and the key.
async fn the_images_back_up_and_drill_under_docker() -> Result<()> {
    let case = Case::new().await?;
    let images = Images { case: &case, tag: format!("lab-{:x}", fastrand::u64(..)) };
    images.build().await?;
    for image in ["capi-move", "capi-move-drill"].map(|name| images.name(name)) {
        let user = images.docker(&format!("image inspect --format {{{{.Config.User}}}} {image}")).await?;
        assert_eq!(user.exits(0).stdout.trim(), "65532:65532");
    }

    let mut backup = Pod::of(&case, Side::Source, "backup", "/repository").await?;
    backup.apply(&case).await?;
    // Other tests share this lab.
    backup.arguments.retain(|flag| flag != "--all-namespaces");
    backup.arguments.push(format!("--namespace={}", case.namespace));
    let token = kubectl(&case, Side::Source, &format!("-n {} create token backup", backup.namespace)).await?;
    let (token, authority) = (token.exits(0).stdout, case.source().authority.pem());
    let files = [("token", token), ("ca.crt", authority), ("namespace", backup.namespace.clone())];
    let in_cluster = format!(
        "--network host -e KUBERNETES_SERVICE_HOST=127.0.0.1 -e KUBERNETES_SERVICE_PORT={} \
         -v {}:/var/run/secrets/kubernetes.io/serviceaccount:ro",
        case.source().port,
        images.secret("account", files.into())?
    );
    images.run(&backup, &in_cluster).await?.exits(0).says("Wrote generation");

    let drill = Pod::of(&case, Side::Source, "drill", "/repository").await?;
    images.run(&drill, "--network none").await?.exits(0).says("restored 1 Cluster");
    case.ensure_as_before().await
}
