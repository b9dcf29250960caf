//! What `--skip-check` overrides: a whole check, or its findings on one kind or one object.
//!
//! A skip waives no more than it names. A check that is not about single objects refuses a narrowed skip, which
//! would otherwise seem to be accepted and reach nothing.

use clap::ValueEnum;

use super::Check;
use crate::model::Key;

/// A finding on more objects than this offers to skip their kinds.
const NAMED: usize = 3;

/// `CHECK`, `CHECK:KIND`, `CHECK:KIND/NAME` or `CHECK:KIND/NAMESPACE/NAME`.
#[derive(Clone, Debug)]
pub struct Skip {
    check: Check,
    kind: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
}

impl std::str::FromStr for Skip {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (check, object) = text.split_once(':').map_or((text, None), |(check, rest)| (check, Some(rest)));
        let check = <Check as ValueEnum>::from_str(check, false).map_err(|_| {
            let names: Vec<_> = Check::value_variants().iter().map(Check::to_string).collect();
            format!("the checks that can be skipped are {}", names.join(", "))
        })?;
        let parts: Vec<_> = object.iter().flat_map(|object| object.split('/')).map(str::to_owned).collect();
        if !parts.is_empty() && !check.is_about_objects() {
            return Err(format!("{check} is not about single objects, so it can only be skipped whole"));
        }
        if parts.len() > 3 || parts.iter().any(String::is_empty) {
            return Err(format!("expected {check}:KIND, {check}:KIND/NAME or {check}:KIND/NAMESPACE/NAME"));
        }
        let mut parts = parts.into_iter();
        Ok(Self { check, kind: parts.next(), name: parts.next_back(), namespace: parts.next() })
    }
}

impl Skip {
    fn reaches(&self, key: &Key) -> bool {
        let is_its_kind = |kind: &String| {
            let (name, group) = kind.split_once('.').unwrap_or((kind, &key.group));
            name.eq_ignore_ascii_case(&key.kind) && group == key.group
        };
        self.kind.iter().all(is_its_kind)
            && self.namespace.iter().all(|namespace| namespace == &key.namespace)
            && self.name.iter().all(|name| name == &key.name)
    }
}

#[derive(Clone, Default)]
pub struct Skips(pub Vec<Skip>);

impl Skips {
    pub fn has_whole(&self, check: Check) -> bool {
        self.0.iter().any(|skip| skip.check == check && skip.kind.is_none())
    }

    pub fn has(&self, check: Check, key: &Key) -> bool {
        self.0.iter().any(|skip| skip.check == check && skip.reaches(key))
    }
}

/// The value of `--skip-check` that passes over a finding on `subjects`, and as little else as it can.
pub fn narrowest(check: Check, subjects: &[Key]) -> String {
    let form = |key: &Key| match key.namespace.as_str() {
        _ if subjects.len() > NAMED => format!("{check}:{}", key.kind),
        "" => format!("{check}:{}/{}", key.kind, key.name),
        namespace => format!("{check}:{}/{namespace}/{}", key.kind, key.name),
    };
    let forms: std::collections::BTreeSet<_> = subjects.iter().map(form).collect();
    if forms.is_empty() { check.to_string() } else { Vec::from_iter(forms).join(",") }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::samples::object;

    fn skips(text: &str) -> Skips {
        Skips(text.split(',').map(|one| one.parse().unwrap()).collect())
    }

    #[test]
    fn a_skip_reaches_its_own_check_and_objects_and_no_others() {
        let finding = Check::Provisioning.error("message", "remedy");
        let about = finding.clone().about(&object("Machine", "m").key);
        for (text, passes) in [
            ("provisioning", true),
            ("provisioning:machine", true),
            ("provisioning:Machine.cluster.x-k8s.io", true),
            ("provisioning:Machine/m", true),
            ("provisioning:Machine/fleet/m", true),
            ("in-flight", false),
            ("in-flight:Machine", false),
            ("provisioning:Cluster", false),
            ("provisioning:Machine.bmc.tinkerbell.org", false),
            ("provisioning:Machine/n", false),
            ("provisioning:Machine/other/m", false),
        ] {
            assert_eq!(!about.clone().unless_skipped(&skips(text)).blocks(), passes, "{text}");
            assert_eq!(!finding.clone().unless_skipped(&skips(text)).blocks(), text == "provisioning");
            assert!(about.clone().unskippable().unless_skipped(&skips(text)).blocks());
        }
    }

    #[test]
    fn the_form_that_a_finding_prints_skips_it_and_spares_a_neighbour() {
        let keys = ["a", "b", "c", "d"].map(|name| object("Machine", name).key.clone());
        let global = [object("GlobalIdentity", "id").key.clone()];
        for (subjects, form) in [
            (&keys[..1], "pause-ack:Machine/fleet/a"),
            (&keys[..2], "pause-ack:Machine/fleet/a,pause-ack:Machine/fleet/b"),
            (&keys[..], "pause-ack:Machine"),
            (&global[..], "pause-ack:GlobalIdentity/id"),
        ] {
            let finding = Check::PauseAck.error("message", "remedy").concerning(subjects);
            assert_eq!(finding.skip.as_deref(), Some(form));
            assert!(!finding.unless_skipped(&skips(form)).blocks());
            let neighbour = Check::PauseAck
                .error("message", "remedy")
                .concerning([&subjects[0], &object("Box", "a").key]);
            assert!(neighbour.unless_skipped(&skips(form)).blocks());
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("same-cluster", "can be skipped are api-stable"),
            ("rbac:Secret", "only be skipped whole"),
            ("conflict:", "expected conflict:KIND"),
            ("conflict:Secret//a", "expected conflict:KIND"),
            ("conflict:Secret/a/b/c", "expected conflict:KIND"),
        ] {
            assert!(text.parse::<Skip>().unwrap_err().contains(cause), "{text}");
        }
    }
}
