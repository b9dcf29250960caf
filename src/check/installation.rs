//! Whether the target runs the providers, controllers and extensions that the source does, and how to install them.

use std::collections::{BTreeMap, BTreeSet};

use semver::Version;
use serde_json::Value;

use super::admission::Admission;
use super::{Check, Finding};
use crate::model::capi::{self, CLUSTER_CLASS};
use crate::model::content::{quoted, shown, some_of};
use crate::model::saved::Provider;
use crate::model::{Object, items, text};
use crate::plan::Plan;

pub const EXTENSION_CONFIGS: &str = "extensionconfigs.runtime.cluster.x-k8s.io";
/// Each type of provider, and clusterctl's flag for it.
pub const TYPES: [(&str, &str); 7] = [
    ("CoreProvider", "core"),
    ("BootstrapProvider", "bootstrap"),
    ("ControlPlaneProvider", "control-plane"),
    ("InfrastructureProvider", "infrastructure"),
    ("IPAMProvider", "ipam"),
    ("RuntimeExtensionProvider", "runtime-extension"),
    ("AddonProvider", "addon"),
];

/// The flags by which `clusterctl init` installs just these. A shell may split them, so one with an odd name is left out.
pub fn init_flags<'p>(providers: impl IntoIterator<Item = &'p Provider>) -> Vec<String> {
    let is_plain = |word: &str| {
        word.starts_with(char::is_alphanumeric)
            && word.chars().all(|c| c.is_ascii_alphanumeric() || ".-_+".contains(c))
    };
    let providers: Vec<_> =
        providers.into_iter().filter(|it| is_plain(&it.name) && is_plain(&it.version)).collect();
    let is_first_run = providers.iter().any(|provider| provider.r#type == "CoreProvider");
    let mut flags = Vec::new();
    for (r#type, flag) in TYPES {
        let own = providers.iter().filter(|provider| provider.r#type == r#type);
        let names: BTreeSet<_> =
            own.map(|provider| format!("{}:{}", provider.name, provider.version)).collect();
        if !names.is_empty() {
            flags.push(format!("--{flag} {}", Vec::from_iter(names).join(",")));
        } else if is_first_run && ["bootstrap", "control-plane"].contains(&flag) {
            // Or clusterctl would add kubeadm's.
            flags.push(format!("--{flag} -"));
        }
    }
    flags
}

/// With the feature gates that `objects` need. `None` if the providers are not known.
pub fn init_line<'a>(
    providers: impl IntoIterator<Item = &'a Provider>,
    objects: impl Iterator<Item = &'a Object>,
) -> Option<String> {
    let mut words = init_flags(providers);
    if words.is_empty() {
        return None;
    }
    words.insert(0, "clusterctl init".into());
    let classes: Vec<_> = objects.filter(|object| object.is(CLUSTER_CLASS)).collect();
    if classes.iter().any(|class| !handlers(class).is_empty()) {
        words.insert(0, "EXP_RUNTIME_SDK=true".into());
    }
    if !classes.is_empty() {
        words.insert(0, "CLUSTER_TOPOLOGY=true".into());
    }
    Some(words.join(" "))
}

/// `flags` lead clusterctl to the target.
pub fn empty_target(providers: &[Provider], plan: &Plan, flags: &str) -> Finding {
    let remedy = match init_line(providers, plan.objects()) {
        Some(line) => format!("with the providers' credentials in the environment, run `{line}{flags}`"),
        None => {
            let groups =
                plan.kinds().into_iter().filter(|kind| kind.is_custom()).map(|kind| kind.name.clone());
            format!("install the providers of these kinds, as with `clusterctl init`: {}", some_of(groups))
        }
    };
    Check::KindServed.error("the target has no Cluster API installed", remedy)
}

/// `target` is `None` where nothing there lists its providers.
pub fn providers(source: &[Provider], target: Option<&[Provider]>, flags: &str) -> Vec<Finding> {
    let Some(target) = target else {
        if source.is_empty() {
            return Vec::new();
        }
        let message = "the target has no clusterctl inventory and no Cluster API Operator, so provider versions were not compared";
        return vec![Check::Provider.warning(message, "make sure that none is older than on the source")];
    };
    let version = |provider: &Provider| Version::parse(provider.version.trim_start_matches('v')).ok();
    let name = |provider: &Provider| shown(&format!("{} {}", provider.r#type, provider.name));
    let (mut findings, mut missing) = (Vec::new(), Vec::new());
    for wanted in source {
        let candidates = target.iter().filter(|it| it.name == wanted.name && it.r#type == wanted.r#type);
        let Some(newest) = candidates.max_by_key(|provider| version(provider)) else {
            missing.push(wanted);
            continue;
        };
        let message = |relation| {
            let (has, needed) = (shown(&newest.version), shown(&wanted.version));
            format!("the {} is at {has} on the target, {relation} {needed} on the source", name(wanted))
        };
        match version(newest).zip(version(wanted)) {
            _ if newest.version == wanted.version => {}
            Some((has, needed)) if has.cmp_precedence(&needed).is_ge() => {}
            Some(_) => findings.push(
                Check::Provider.error(message("older than"), "upgrade it there, with `clusterctl upgrade`"),
            ),
            None => findings.push(
                Check::Provider
                    .warning(message("which cannot be compared with"), "make sure that it is not older"),
            ),
        }
    }
    if !missing.is_empty() {
        let message = format!("the {} is missing on the target", some_of(missing.iter().map(|it| name(it))));
        let remedy = format!("run `clusterctl init {}{flags}`", init_flags(missing).join(" "));
        findings.push(Check::Provider.error(message, remedy));
    }
    findings
}

/// A provider's webhooks are served by its controllers. So a target that has none of one's, for any kind of the plan,
/// has only its CRDs. A backup does not tell of webhooks. It has `providers` that the target is not known to have.
pub fn controllers(
    plan: &Plan,
    source: Option<&Admission>,
    providers: &[Provider],
    target: &Admission,
) -> Vec<Finding> {
    if target.hidden {
        return Vec::new();
    }
    let mut by_server: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for kind in plan.kinds() {
        match source {
            Some(source) => {
                for server in source.provider_servers(&kind) {
                    by_server.entry(server).or_default().push(kind.clone());
                }
            }
            None if kind.is(capi::CLUSTER) && !providers.is_empty() => {
                by_server.entry(String::new()).or_default().push(kind)
            }
            None => {}
        }
    }
    by_server.retain(|_, kinds| kinds.iter().all(|kind| target.provider_servers(kind).is_empty()));
    let unserved: BTreeSet<_> = by_server.values().flatten().map(|kind| &kind.name).collect();
    if unserved.is_empty() {
        return Vec::new();
    }
    let message = format!(
        "the target has no webhook for {}, so it seems to lack the controllers that the source has, and nothing would manage the Clusters",
        some_of(unserved)
    );
    vec![Check::Controllers.error(message, "install the providers there in full, and not only their CRDs")]
}

/// The names of the runtime extensions' handlers that a ClusterClass calls.
pub fn handlers(class: &Object) -> BTreeSet<String> {
    let class = class.thawed();
    let callers = items(class.at("/spec/patches")).iter().chain([class.at("/spec/upgrade")]);
    let fields = callers.filter_map(|caller| caller["external"].as_object()).flatten();
    let names = fields.filter(|(field, _)| field.ends_with("Extension")).map(|(_, name)| text(name));
    names.filter(|name| !name.is_empty()).map(Into::into).collect()
}

/// The classes of the plan that its Clusters use, and that call an extension.
pub fn classes_with_extensions(plan: &Plan) -> Vec<&Object> {
    plan.classes_in_use().filter(|class| !handlers(class).is_empty()).collect()
}

/// `configs` are the target's ExtensionConfigs. A handler's name ends in that of its own.
pub fn extensions(plan: &Plan, configs: &[Object]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for class in classes_with_extensions(plan) {
        for handler in handlers(class) {
            let name = handler.split_once('.').map_or(handler.as_str(), |(_, config)| config);
            let is_it = |config: &Object| config.key.kind == "ExtensionConfig" && config.key.name == name;
            let offers = |config: &Object| {
                let offered = items(config.at("/status/handlers"));
                offered.is_empty() || offered.iter().any(|it: &Value| it["name"] == handler)
            };
            let trouble = match configs.iter().find(|config| is_it(config)) {
                Some(config) if offers(config) => continue,
                None if plan.objects().any(is_it) => continue,
                Some(_) => "whose extension on the target does not offer that",
                None => "which the target does not have",
            };
            let message = format!("calls {} of ExtensionConfig {}, {trouble}", shown(&handler), quoted(name));
            let remedy =
                "install the same runtime extension on the target, and create its ExtensionConfig there";
            findings.push(Check::Extension.error(message, remedy).about(&class.key));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::check::Severity;
    use crate::check::samples::assert_findings;
    use crate::model::samples::object;
    use crate::plan::samples::plan;

    fn provider(r#type: &str, name: &str, version: &str) -> Provider {
        Provider { name: name.into(), r#type: format!("{type}Provider"), version: version.into() }
    }

    #[test]
    fn versions_compare_as_semver_and_the_type_is_part_of_a_providers_name() {
        let wanted = [provider("Bootstrap", "kubeadm", "v1.9.11")];
        for (role, has, expected) in [
            ("Bootstrap", "v1.10.0", None),
            ("Bootstrap", "v1.9.11+build", None),
            ("Bootstrap", "v1.9.2", Some(Severity::Error)),
            ("Bootstrap", "v1.9.11-rc.1", Some(Severity::Error)),
            ("Bootstrap", "nightly", Some(Severity::Warning)),
            ("ControlPlane", "v1.10.0", Some(Severity::Error)),
        ] {
            let findings = providers(&wanted, Some(&[provider(role, "kubeadm", has)]), "");
            assert_eq!(findings.first().map(|finding| finding.severity), expected, "{role} {has}");
        }
        assert!(providers(&[], None, "").is_empty());
        assert!(!providers(&wanted, None, "")[0].blocks());
    }

    #[test]
    fn the_init_line_has_just_the_sources_providers_and_nothing_that_a_shell_would_run() {
        let all = [
            provider("Infrastructure", "vsphere", "v1.2.0"),
            provider("Infrastructure", "aws", "v2.0.0"),
            provider("Core", "cluster-api", "v1.13.4"),
            provider("Bootstrap", "talos", "v0.6.0"),
            provider("Addon", "$(reboot)", "v1"),
        ];
        assert_eq!(
            init_line(&all, [object("ClusterClass", "c")].iter()).unwrap(),
            "CLUSTER_TOPOLOGY=true clusterctl init --core cluster-api:v1.13.4 --bootstrap talos:v0.6.0 --control-plane - \
             --infrastructure aws:v2.0.0,vsphere:v1.2.0"
        );
        assert_eq!(
            init_line(&all[..1], [].iter()).unwrap(),
            "clusterctl init --infrastructure vsphere:v1.2.0"
        );
    }

    #[test]
    fn a_target_needs_a_webhook_of_each_provider_but_not_of_a_policy_engine() {
        let hooks = |names: &[(&str, &str)]| {
            let hook = |(name, resource): &(&str, &str)| {
                let rule =
                    json!({"apiGroups": [capi::CORE], "resources": [resource], "operations": ["CREATE"]});
                json!({"name": name, "rules": [rule], "clientConfig": {"url": "https://127.0.0.1:9443/it"}})
            };
            Admission { webhooks: names.iter().map(hook).collect(), ..Admission::default() }
        };
        let cluster = object("Cluster", "a");
        let plan = plan(&[object("Machine", "m").owned_by(&cluster), cluster]);
        let own = [
            ("validation.cluster.cluster.x-k8s.io", "clusters"),
            ("validation.machine.cluster.x-k8s.io", "machines"),
        ];
        let (whole, policy) = (hooks(&own), hooks(&[("validate.kyverno.svc", "*")]));
        assert_findings(
            controllers(&plan, Some(&whole), &[], &policy),
            &["error controllers: Cluster, Machine"],
        );
        assert_findings(controllers(&plan, Some(&whole), &[], &hooks(&own[..1])), &[]);
        assert_findings(controllers(&plan, Some(&policy), &[], &hooks(&[])), &[]);
        let saved = [provider("Core", "cluster-api", "v1.13.4")];
        assert_findings(controllers(&plan, None, &saved, &policy), &["error controllers: Cluster"]);
        assert_findings(controllers(&plan, None, &saved, &whole), &[]);
    }

    #[test]
    fn a_class_in_use_needs_its_extension() {
        let patches = json!([{"name": "far", "external": {"generatePatchesExtension": "generate.tools"}}]);
        let class = |name| object("ClusterClass", name).with("/spec/patches", patches.clone());
        let plan = plan(&[
            object("Cluster", "a").with("/spec/topology/class", "used"),
            class("used"),
            class("idle"),
        ]);
        let offering = |name: &str| {
            [object("ExtensionConfig", "tools").with("/status/handlers", json!([{"name": name}]))]
        };
        assert_findings(
            extensions(&plan, &[]),
            &["error extension: used calls generate.tools of ExtensionConfig tools"],
        );
        assert_findings(extensions(&plan, &offering("other.tools")), &["error extension: does not offer"]);
        assert_findings(extensions(&plan, &offering("generate.tools")), &[]);
    }
}
