//! The references that no convention and no row declares. Each is a guess: from a field's name, from
//! its description in the CRD, and from which objects exist. docs/providers.md gives the rules.

use std::collections::HashMap;

use heck::ToSnakeCase;

use super::hints::ELSEWHERE;
use super::mentions::{self, Mention};
use super::{Kind, Object, capi};

const REFERENCE_WORDS: [&str; 4] = ["ref", "refs", "reference", "references"];
const NAME_WORDS: [&str; 4] = ["name", "names", "from", "selector"];
/// What follows one of these says how a map is keyed, as in `secretsByRegion`.
const PREPOSITIONS: [&str; 3] = ["by", "per", "for"];
const HOLDER_NOUNS: [&str; 5] = ["consumer", "machine", "claim", "claimant", "holder"];
const HOLDER_FIELDS: [&str; 7] =
    ["consumer", "claimedBy", "reservedBy", "usedBy", "allocatedTo", "assignedTo", "boundTo"];

/// Why a field is taken to name an object.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ground {
    SpelledKind,
    FieldName,
    Description,
    MatchingName,
    /// Too little to copy on.
    Weak,
}

pub struct Guess<'a> {
    pub at: String,
    pub ground: Ground,
    pub referent: &'a Object,
}

/// The objects that exist, by name.
pub struct Names<'a>(HashMap<&'a str, Vec<&'a Object>>);

impl<'a> FromIterator<&'a Object> for Names<'a> {
    fn from_iter<I: IntoIterator<Item = &'a Object>>(objects: I) -> Self {
        let mut names: HashMap<_, Vec<_>> = HashMap::new();
        for object in objects {
            names.entry(object.key.name.as_str()).or_default().push(object);
        }
        Self(names)
    }
}

impl<'a> Names<'a> {
    pub fn called(&self, name: &str) -> impl Iterator<Item = &'a Object> + use<'a, '_> {
        self.0.get(name).into_iter().flatten().copied()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// The guesses that are good enough to copy on.
    pub fn guesses(&self, object: &Object) -> impl Iterator<Item = Guess<'a>> + use<'a> {
        self.all_guesses(object).into_iter().filter(|guess| guess.ground != Ground::Weak)
    }

    /// With the weak ones of each field that has no better.
    pub fn all_guesses(&self, object: &Object) -> Vec<Guess<'a>> {
        if !mentions::may_have_any(object) {
            return Vec::new();
        }
        let (mut all, object) = (Vec::new(), &object.thawed());
        for mention in mentions::of(object, &|_, name| self.has(name)) {
            let (namespace, is_declared) = (mention.namespace_meant(), mention.is_declared());
            let guess = |referent: &'a Object| {
                if referent.key == object.key {
                    return None;
                }
                let ground = ground_to_copy(&mention, &referent.kind)?;
                let namespace = if referent.kind.namespaced { namespace } else { None };
                let ground = match namespace {
                    // A cluster-scoped object has no namespace for its Secret to share.
                    None if referent.kind.is_data() && ground != Ground::Weak => Ground::Weak,
                    _ if is_declared => return None,
                    None if !referent.kind.namespaced => ground,
                    Some(namespace) if namespace == referent.key.namespace => ground,
                    _ => return None,
                };
                Some(Guess { at: mention.at.clone(), ground, referent })
            };
            let (weak, mut good): (Vec<_>, Vec<_>) =
                self.called(mention.name).filter_map(guess).partition(|guess| guess.ground == Ground::Weak);
            // A template, a ConfigMap and every other template are often all called after their Cluster.
            let is_spelled_out = |guess: &Guess| spells_out_template(&mention, &guess.referent.kind);
            if good.iter().any(is_spelled_out) {
                good.retain(is_spelled_out);
            }
            all.extend(if good.is_empty() { weak } else { good });
        }
        all
    }
}

/// Whether it names some object of the management cluster, whichever that is.
pub fn is_reference(mention: &Mention) -> bool {
    let is_typed =
        mention.kind().is_some() || described(mention).is_some() || Field::of(mention).says_reference;
    // As in vSphere's `template: folder/image`.
    if mention.value.is_string()
        && !is_typed
        && Field::of(mention).ends_with("template")
        && mention.namespace_at.is_none()
    {
        return false;
    }
    has_good_ground(mention, &Kind::secret())
        || has_good_ground(mention, &Kind::config_map())
        || (is_typed && !is_elsewhere(mention))
}

/// Whether a guess may copy it though another Cluster has it. Anything else may stand for a server of theirs.
pub fn is_only_read(object: &Object) -> bool {
    object.kind.is_data() || object.key.is_template() || object.key.kind.ends_with("Identity")
}

/// For an object of another namespace, where it is not known which Cluster has it.
pub fn may_be_copied_from_afar(object: &Object) -> bool {
    let is_free = object.owners().next().is_none() && capi::cluster_name(object).is_none();
    !object.may_run_only_once() && object.key.group != capi::CORE && (is_free || is_only_read(object))
}

/// Whether the field is written as a reference is, whatever it may refer to.
pub fn has_reference_form(mention: &Mention) -> bool {
    let has_part = |part: &&str| mention.value[*part].is_string();
    let is_source =
        mention.value.is_object() && mention.fields.last().is_some_and(|field| field.ends_with("From"));
    Field::of(mention).says_reference || is_source || ["namespace", "key"].iter().any(has_part)
}

/// Whoever may write an object must not get another namespace's Secret into a backup by naming it. So a guess
/// leaves the namespace only where the CRD says that the provider follows it there.
pub fn ground_to_copy(mention: &Mention, kind: &Kind) -> Option<Ground> {
    let (ground, referrer) = (ground(mention, kind)?, mention.object);
    let is_own = mention.namespace.is_none_or(|namespace| namespace == referrer.key.namespace);
    // No tenant writes a cluster-scoped object.
    if is_own || !referrer.kind.namespaced || !kind.namespaced {
        return Some(ground);
    }
    let takes_namespace =
        mention.namespace_at.is_some() || referrer.kind.hints.0.is_joined_at(&mention.fields);
    let is_described = described(mention) == Some(&kind.name) && takes_namespace;
    Some(if is_described { ground } else { Ground::Weak })
}

/// As `firewallTemplateRef` does a BoxFirewallTemplate.
fn spells_out_template(mention: &Mention, kind: &Kind) -> bool {
    let field = Field::of(mention);
    field.ends_with("template") && field.words.len() > 1 && singular_words(&kind.name).ends_with(&field.words)
}

/// Whether the field is one in which a host records what it is given to, such as `consumerRef` or `reservedBy`.
pub fn names_holder(mention: &Mention) -> bool {
    if let Some(kind) = mention.kind() {
        return is_holder_kind(kind);
    }
    let field = Field::of(mention);
    let is_noun = field.words.last().is_some_and(|noun| HOLDER_NOUNS.contains(&noun.as_str()));
    let last = mention.fields.last().unwrap_or(&"");
    HOLDER_FIELDS.contains(last) || (is_noun && (field.says_name || has_reference_form(mention)))
}

/// Whether an object of this kind may be what a host is given to.
pub fn is_holder_kind(kind: &str) -> bool {
    (kind.ends_with("Machine") || kind.ends_with("Claim")) && kind != "PersistentVolumeClaim"
}

/// Why `mention` would name an object of this kind, if one has that name.
fn ground(mention: &Mention, kind: &Kind) -> Option<Ground> {
    let ground = match mention.kind() {
        Some(spelled) => {
            let is_its_group = kind.is_data() || mention.group().is_none_or(|group| group == kind.group);
            (spelled.eq_ignore_ascii_case(&kind.name) && is_its_group).then_some(Ground::SpelledKind)
        }
        None if kind.is_data() => of_data(mention, kind),
        None => of_other(mention, kind),
    };
    ground.map(|ground| if is_elsewhere(mention) { Ground::Weak } else { ground })
}

pub fn has_good_ground(mention: &Mention, kind: &Kind) -> bool {
    ground(mention, kind).is_some_and(|ground| ground != Ground::Weak)
}

fn described<'a>(mention: &Mention<'a>) -> Option<&'a str> {
    mention.object.kind.hints.0.kind_at(&mention.fields)
}

fn described_data<'a>(mention: &Mention<'a>) -> Option<&'a str> {
    described(mention).filter(|kind| ["Secret", "ConfigMap"].contains(kind))
}

/// The variable of a pod in the workload cluster, as in kubeadm's `extraEnvs`, reads that cluster's Secret.
fn is_elsewhere(mention: &Mention) -> bool {
    let is_variable =
        matches!(mention.fields[..], [.., list, "valueFrom", _] if list.to_lowercase().contains("env"));
    is_variable || described(mention) == Some(ELSEWHERE)
}

fn of_data(mention: &Mention, kind: &Kind) -> Option<Ground> {
    let field = Field::of(mention);
    let by_name = field.data_kind().or_else(|| Field::of_map(mention)?.data_kind());
    match (described_data(mention), by_name) {
        (described, Some(named))
            if named == kind.name && described.is_none_or(|described| described == named) =>
        {
            Some(Ground::FieldName)
        }
        (Some(described), _) => (described == kind.name).then_some(Ground::Description),
        (None, Some(_)) if !field.ends_with("template") => None,
        (None, _) => {
            let says =
                |word| mention.fields.iter().rev().take(2).any(|name| name.to_lowercase().contains(word));
            let is_hinted =
                if kind.name == "Secret" { says("secret") || says("credential") } else { says("configmap") };
            (is_hinted || has_reference_form(mention)).then_some(Ground::Weak)
        }
    }
}

fn of_other(mention: &Mention, kind: &Kind) -> Option<Ground> {
    let field = Field::of_map(mention).unwrap_or_else(|| Field::of(mention));
    if described(mention) == Some(&kind.name) {
        return Some(Ground::Description);
    }
    let own = &mention.object.kind;
    let (theirs, ours) = (singular_words(&kind.name), singular_words(&own.name));
    // Providers share Cluster API's groups, and tell their kinds apart by a prefix.
    let prefix =
        theirs.iter().zip(&ours).take_while(|(a, b)| a == b).count().min(theirs.len().saturating_sub(1));
    let is_kin = prefix > 0 || (kind.group == own.group && !capi::is_cluster_api_group(&kind.group));
    let is_reference = field.says_reference || has_reference_form(mention);
    if field.ends_with("template") {
        // A bare string is as often the name of a machine image.
        let is_meant = is_kin || mention.value.is_object() || field.says_reference || field.says_name;
        let fits = kind.name.ends_with("Template") && described_data(mention).is_none();
        return (is_meant && fits).then_some(Ground::FieldName);
    }
    let nouns_agree = field.words.last().is_some_and(|noun| theirs.last() == Some(noun));
    let is_named = field.words.ends_with(&theirs[prefix..])
        || (is_kin && (is_reference || field.says_name))
        || (is_reference && kind.group == own.group);
    match (nouns_agree, is_named) {
        (true, true) => Some(Ground::MatchingName),
        (true, false) => is_reference.then_some(Ground::Weak),
        (false, _) => None,
    }
}

fn singular_words(name: &str) -> Vec<String> {
    name.to_snake_case().split('_').map(|word| word.trim_end_matches('s').to_owned()).collect()
}

/// A field's name, taken apart.
struct Field {
    /// What it holds, without a closing `Ref` or `Name`.
    words: Vec<String>,
    says_reference: bool,
    says_name: bool,
    is_plural: bool,
}

impl Field {
    fn new(name: &str) -> Self {
        let snake = name.to_snake_case();
        let mut words: Vec<_> = snake.split('_').collect();
        words.truncate(
            words
                .iter()
                .skip(1)
                .position(|word| PREPOSITIONS.contains(word))
                .map_or(words.len(), |at| at + 1),
        );
        // `credentials` is as often one login, with its user name and password inline.
        let is_plural =
            words.last().is_some_and(|word| word.ends_with('s')) && !snake.ends_with("credentials");
        let mut drop = |closing: &[&str]| words.pop_if(|word| closing.contains(word)).is_some();
        let (says_reference, says_name) = (drop(&REFERENCE_WORDS), drop(&NAME_WORDS));
        if (says_reference || snake.ends_with("selector"))
            && matches!(words[..], [.., "secret" | "map", "key"])
        {
            words.pop();
        }
        Self { words: singular_words(&words.join("_")), says_reference, says_name, is_plural }
    }

    fn of(mention: &Mention) -> Self {
        Self::new(mention.fields.last().unwrap_or(&""))
    }

    /// The field above, if that is a map of references under any keys, such as `secretRefs`.
    fn of_map(mention: &Mention) -> Option<Self> {
        let [.., above, _] = mention.fields[..] else { return None };
        let field = Self::new(above);
        let is_map = mention.holder["name"].is_null()
            && (field.is_plural || (mention.value.is_object() && field.ends_with("credential")));
        (is_map && (field.says_reference || field.says_name || field.data_kind().is_some())).then_some(field)
    }

    /// By its letters, since an acronym hides where the word begins, as in `endpointCAsecret`.
    fn ends_with(&self, noun: &str) -> bool {
        self.words.concat().ends_with(noun)
    }

    fn data_kind(&self) -> Option<&'static str> {
        let nouns = [
            ("secret", "Secret"),
            ("credential", "Secret"),
            ("configmap", "ConfigMap"),
            ("template", "ConfigMap"),
        ];
        let is_short_for_credentials = self.words.last().is_some_and(|word| word == "cred");
        nouns
            .into_iter()
            .find(|(noun, _)| self.ends_with(noun))
            .map(|(_, kind)| kind)
            .or(is_short_for_credentials.then_some("Secret"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::samples::{described, object, of_group};

    const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io";

    /// The kinds that `referrer` is taken to name, where every kind has an object called `x`, here and
    /// in the namespace `far`. A weak guess ends in `?`.
    fn guessed(referrer: &Object) -> String {
        let kinds = [
            "Secret",
            "ConfigMap",
            "BoxNetwork",
            "BoxMachineTemplate",
            "BoxFailureDomain",
            "OtherGateway",
            "GlobalSite",
        ];
        let mut objects = Vec::from(kinds.map(|kind| match kind {
            "Secret" | "ConfigMap" => object(kind, "x"),
            _ => of_group(INFRASTRUCTURE, kind, "x"),
        }));
        objects.extend([of_group("dns.test", "Record", "x"), of_group("dns.test", "PrivateZone", "x")]);
        let far: Vec<_> = objects
            .iter()
            .filter(|o| o.kind.namespaced)
            .map(|o| o.with("/metadata/namespace", "far"))
            .collect();
        let show = |Guess { ground, referent, .. }: &Guess| {
            let place = if referent.key.namespace == "far" { "far/" } else { "" };
            format!("{place}{}{}", referent.key.kind, if *ground == Ground::Weak { "?" } else { "" })
        };
        let guesses = Names::from_iter(objects.iter().chain(&far)).all_guesses(referrer);
        guesses.iter().map(show).collect::<Vec<_>>().join(" ")
    }

    fn with_spec(spec: Value) -> Object {
        of_group(INFRASTRUCTURE, "BoxCluster", "b").with("/spec", spec)
    }

    #[test]
    fn each_form_takes_its_object_and_none_of_its_namesakes() {
        let (x, far) = (json!({"name": "x"}), json!({"name": "x", "namespace": "far"}));
        for (spec, expected) in [
            (json!({"anything": {"kind": "ConfigMap", "name": "x"}}), "ConfigMap"),
            (json!({"loginSecret": {"kind": "ConfigMap", "name": "x"}}), "ConfigMap"),
            (json!({"a": [{"kind": "Record", "name": "x", "namespace": "fleet"}]}), "Record"),
            (json!({"a": {"apiVersion": "other.test/v1", "kind": "Record", "name": "x"}}), ""),
            (json!({"identityRef": {"kind": "Record", "name": "x"}}), "Record"),
            (json!({"credentialsRef": x}), "Secret"),
            (json!({"principalSecret": x}), "Secret"),
            (json!({"endpointCAsecret": x}), "Secret"),
            (json!({"cloudCreds": "x"}), "Secret"),
            (json!({"credentialsName": "fleet/x"}), "Secret"),
            (json!({"tls": {"type": "Secret", "name": "x"}}), "Secret"),
            (json!({"authKind": "ConfigMap", "authName": "x"}), "ConfigMap"),
            (json!({"imagePullSecrets": [x, "x"]}), "Secret Secret"),
            (json!({"mirrors": {"a.test/b": {"authSecret": x}}}), "Secret"),
            (json!({"secretsByRegion": {"north": "x"}}), "Secret"),
            (json!({"credentials": {"north": x}}), "Secret"),
            (json!({"passFrom": {"secretKeyRef": x}}), "Secret"),
            (json!({"manifestsConfigMapReference": x}), "ConfigMap"),
            (json!({"configMaps": {"north": x}}), "ConfigMap"),
            (json!({"proxyConfigTemplateRef": x}), "ConfigMap BoxMachineTemplate"),
            (json!({"machineTemplateRef": x}), "BoxMachineTemplate"),
            (json!({"templateName": "x"}), "ConfigMap BoxMachineTemplate"),
            (json!({"networkRef": x}), "BoxNetwork"),
            (json!({"storageNetworkName": "x"}), "BoxNetwork"),
            (json!({"networkRefs": {"north": x}}), "BoxNetwork"),
            (json!({"failureDomain": "x"}), "BoxFailureDomain"),
            (json!({"gatewayRef": x}), "OtherGateway"),
            (json!({"siteRef": far}), "GlobalSite"),
            (json!({"recordRef": x}), "Record"),
        ] {
            assert_eq!(guessed(&with_spec(spec.clone())), expected, "{spec}");
        }
    }

    #[test]
    fn a_guess_leaves_its_namespace_only_where_the_crd_describes_that() {
        let far = json!({"name": "x", "namespace": "far"});
        for (field, spec) in [
            ("principalSecret", json!({ "principalSecret": far })),
            ("secretName", json!({"secretName": "x", "secretNamespace": "far"})),
            ("credentialsRef", json!({"credentialsRef": "x", "credentialsNamespace": "far"})),
            ("loginSecretRef", json!({"loginSecretRef": {"name": "x"}, "loginSecretNamespace": "far"})),
            ("passFrom/secretKeyRef", json!({"passFrom": {"secretKeyRef": far}})),
            ("a", json!({"a": [{"kind": "Secret", "name": "x", "namespace": "far"}]})),
        ] {
            let referrer = with_spec(spec);
            assert_eq!(guessed(&referrer), "far/Secret?", "{field}");
            assert_eq!(guessed(&described(&referrer, &format!("/spec/{field}"), "Secret")), "far/Secret");
        }
        for field in ["credentialsName", "tokenSecretName"] {
            let referrer = with_spec(json!({ field: "far/x" }));
            assert!(referrer.links().is_empty());
            for (description, expected) in [
                ("", "far/Secret?"),
                ("The name of a Secret.", "far/Secret?"),
                ("The name of a Secret, as <namespace>/<name>.", "far/Secret"),
            ] {
                let spec = json!({"properties": { field: {"type": "string", "description": description} }});
                let hints = crate::model::hints::Hints::of_schema(&json!({"properties": {"spec": spec}}));
                assert_eq!(guessed(&referrer.of_kind(&referrer.kind.with_hints(hints))), expected);
            }
        }
    }

    #[test]
    fn what_only_looks_like_a_reference_is_at_most_a_weak_guess() {
        let x = json!({"name": "x"});
        for (spec, expected) in [
            (json!({"region": "x", "sshKeyName": "x", "subnet": x, "gateway": "x", "domain": "x"}), ""),
            (json!({"template": {"metadata": {"labels": {"secret": "x"}}}}), ""),
            (json!({"resources": [{"metadata": {"name": "x", "namespace": "fleet"}, "spec": {}}]}), ""),
            (json!({"loginSecret": {"name": "y", "namespace": "x"}}), ""),
            (json!({"apiKeyFrom": x}), "Secret? ConfigMap?"),
            (json!({"secretPrefix": "x"}), "Secret?"),
            (json!({"secretKey": "x"}), "Secret?"),
            (json!({"credentials": {"username": "x"}}), "Secret?"),
            (json!({"secretStoreRef": x}), "Secret? ConfigMap?"),
            (json!({"endpoint": {"name": "x", "namespace": "far"}}), "far/Secret? far/ConfigMap?"),
            (json!({"zoneRef": x}), "Secret? ConfigMap? PrivateZone?"),
            (json!({"extraEnvs": [{"valueFrom": {"secretKeyRef": x}}]}), "Secret?"),
        ] {
            assert_eq!(guessed(&with_spec(spec.clone())), expected, "{spec}");
        }
        assert_eq!(guessed(&with_spec(json!({})).with("/status/credentialsRef", x.clone())), "");
        assert_eq!(
            guessed(&of_group(INFRASTRUCTURE, "VMachine", "m").with("/spec/template", "x")),
            "ConfigMap"
        );
        assert_eq!(guessed(&object("Cluster", "a").with("/spec/credentialsRef", x)), "");
    }

    #[test]
    fn a_description_decides_over_the_name_of_its_field() {
        for (field, kind, expected) in [
            ("endpoint", "Secret", "Secret"),
            ("proxyTemplateRef", "ConfigMap", "ConfigMap"),
            ("credentials", "ConfigMap", "ConfigMap"),
            ("place", "PrivateZone", "PrivateZone"),
            ("clientSecret", ELSEWHERE, "Secret?"),
        ] {
            let referrer =
                described(&with_spec(json!({ field: {"name": "x"} })), &format!("/spec/{field}"), kind);
            assert_eq!(guessed(&referrer), expected, "{field}");
        }
    }

    #[test]
    fn a_cluster_scoped_object_takes_no_secret_on_its_name_alone() {
        let identity = of_group(INFRASTRUCTURE, "GlobalIdentity", "i");
        assert_eq!(guessed(&identity.with("/spec/secretRef", "x")), "Secret? far/Secret?");
        assert_eq!(guessed(&identity.with("/spec/secretRef", "far/x")), "far/Secret");
    }
}
