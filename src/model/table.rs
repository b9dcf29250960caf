//! The provider table: the built-in rows, a user's profiles, and the kinds named by flags.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::kind::Attached;
use super::rules::{Rule, Trait};
use super::{Kind, capi};

const FORMAT: u32 = 1;

/// By `Kind.group`.
pub type Overrides = BTreeMap<String, Rule>;

#[derive(Clone)]
pub struct Table {
    built_in: Vec<Row>,
    rows: Vec<Row>,
    flagged: Vec<(String, Trait)>,
    recorded: Overrides,
}

#[derive(Clone)]
struct Row {
    provider: String,
    /// Its place among the provider's rows in a profile, from 1. A built-in row has none.
    number: Option<usize>,
    group: String,
    kinds: Vec<String>,
    rule: Rule,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Profile {
    #[serde(rename = "format")]
    _format: u32,
    /// Built-in providers whose rows do not count.
    #[serde(default)]
    without: Vec<String>,
    #[serde(default)]
    providers: BTreeMap<String, Vec<Map<String, Value>>>,
}

impl Table {
    /// For the manual: the provider, the group, the kinds and the rule of each built-in row.
    pub fn built_in_rows(&self) -> impl Iterator<Item = (&str, &str, &[String], &Rule)> {
        self.built_in.iter().map(|row| (&*row.provider, &*row.group, &*row.kinds, &row.rule))
    }

    pub fn built_in() -> Result<Self> {
        let mut table =
            Self { built_in: Vec::new(), rows: Vec::new(), flagged: Vec::new(), recorded: Overrides::new() };
        table
            .add_profile(include_str!("providers.yaml"))
            .context("the built-in provider table is damaged")?;
        for row in &mut table.rows {
            row.number = None;
        }
        table.built_in.clone_from(&table.rows);
        Ok(table)
    }

    pub fn add_profile(&mut self, yaml: &str) -> Result<()> {
        // The parser's own message quotes the file, which may be a kubeconfig given by mistake.
        let document: Value = serde_saphyr::from_str(yaml).map_err(|error| {
            anyhow!("it is not valid YAML at line {}", error.location().map_or(1, |at| at.line()))
        })?;
        ensure!(
            document["format"] == FORMAT,
            "it must begin with `format: {FORMAT}`, which this release reads"
        );
        let Profile { without, providers, .. } = serde_path_to_error::deserialize(document)?;
        for name in without {
            ensure!(
                self.built_in.iter().any(|row| row.provider == name),
                "there is no built-in provider {name:?}"
            );
            self.rows.retain(|row| row.provider != name);
        }
        for (provider, rows) in providers {
            for (index, fields) in rows.into_iter().enumerate() {
                let row =
                    Row::parse(&provider, fields).with_context(|| format!("row {} of {provider}", index + 1));
                self.rows.push(Row { number: Some(index + 1), ..row? });
            }
        }
        Ok(())
    }

    /// `name` is as kubectl takes it: a kind or its plural, with or without the group.
    pub fn flag(&mut self, name: &str, as_having: Trait) {
        self.flagged.push((name.to_lowercase(), as_having));
    }

    /// The flagged names that mean none of these kinds.
    pub fn unknown_names(&self, kinds: &[&Arc<Kind>]) -> Vec<String> {
        let unknown = self.flagged.iter().filter(|flag| !kinds.iter().any(|kind| means(flag, kind)));
        unknown.map(|(name, _)| name.clone()).collect()
    }

    /// Fails if a profile's row misspells one of these kinds, and so would do nothing. A row for a provider
    /// that is not installed is no mistake, since one profile may serve several management clusters.
    pub fn ensure_rows_fit(&self, kinds: &[&Arc<Kind>]) -> Result<()> {
        for row in &self.rows {
            let Some(number) = row.number else { continue };
            for (group, name) in row.named_kinds() {
                if let Some(meant) = misspelled(group, name, kinds) {
                    bail!(
                        "row {number} of {} in the profile has the kind {name:?} in the group {group:?}, which does \
                         not exist. Write the kind as {:?} and the group as {:?}",
                        row.provider,
                        meant.name,
                        meant.group
                    );
                }
            }
        }
        Ok(())
    }

    /// The table under which an unfinished move was begun.
    pub fn resumed(&self, recorded: &Overrides) -> Self {
        Self { recorded: recorded.clone(), ..self.clone() }
    }

    /// What a later run needs in order to treat these kinds alike without the same flags.
    pub fn overrides<'a>(&self, kinds: impl Iterator<Item = &'a Arc<Kind>>) -> Overrides {
        let changed = kinds.filter(|kind| *kind.rule.0 != rule_from(&self.built_in, kind));
        changed.map(|kind| (kind.qualified_name(), (*kind.rule.0).clone())).collect()
    }

    pub fn attach(&self, kind: &Kind) -> Arc<Kind> {
        let rule = self.recorded.get(&kind.qualified_name()).cloned().unwrap_or_else(|| {
            let mut rule = rule_from(&self.rows, kind);
            for (_, flag) in self.flagged.iter().filter(|flag| means(flag, kind)) {
                rule.add(&Rule { traits: [*flag].into(), ..Rule::default() });
            }
            rule
        });
        Arc::new(Kind { rule: Attached(Arc::new(rule)), ..kind.clone() })
    }
}

/// No flag reaches a kind without which a Cluster would replace its servers, though a
/// provider may have one of the same name.
fn means((name, _): &(String, Trait), kind: &Kind) -> bool {
    kind.is_called(name) && kind.group != capi::CORE && !kind.is_data()
}

fn rule_from(rows: &[Row], kind: &Kind) -> Rule {
    let mut rule = Rule::default();
    let covers = |row: &&Row| {
        matches(&row.group, &kind.group) && row.kinds.iter().any(|name| matches(name, &kind.name))
    };
    for row in rows.iter().filter(covers) {
        rule.add(&row.rule);
    }
    rule
}

/// A pattern may hold one `*`.
fn matches(pattern: &str, name: &str) -> bool {
    match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => pattern == name,
    }
}

/// The kind that is meant, if none has this group and name but for a version, a plural or the letter case.
fn misspelled<'a>(group: &str, name: &str, kinds: &[&'a Arc<Kind>]) -> Option<&'a Arc<Kind>> {
    if kinds.iter().any(|kind| matches(group, &kind.group) && matches(name, &kind.name)) {
        return None;
    }
    let is_version =
        |part: &str| part.strip_prefix('v').is_some_and(|rest| rest.starts_with(char::is_numeric));
    let (group, name) = (group.to_lowercase(), name.to_lowercase());
    let bare = Vec::from_iter(group.split('.').filter(|part| !is_version(part))).join(".");
    kinds.iter().copied().find(|kind| {
        let names = [kind.name.to_lowercase(), kind.plural.clone(), kind.resource()];
        matches(&bare, &kind.group) && names.iter().any(|own| matches(&name, own))
    })
}

impl Row {
    /// The group and the name of each kind that it is for, or refers to.
    fn named_kinds(&self) -> Vec<(&str, &str)> {
        let mut named: Vec<_> = self.kinds.iter().map(|kind| (self.group.as_str(), kind.as_str())).collect();
        for reference in &self.rule.references {
            let Some(kind) = &reference.kind else { continue };
            let is_data = ["secret", "configmap"].contains(&kind.to_lowercase().trim_end_matches('s'));
            named.push((if is_data { "" } else { reference.group.as_ref().unwrap_or(&self.group) }, kind));
        }
        let ordered = self.rule.created_before.iter().chain(&self.rule.created_after);
        named.extend(ordered.map(|kind| ("*", kind.as_str())));
        named
    }

    fn parse(provider: &str, mut fields: Map<String, Value>) -> Result<Self> {
        let mut take = |name: &str| fields.remove(name).unwrap_or_default();
        let group = serde_json::from_value(take("group")).context("it needs a `group`")?;
        let kinds = serde_json::from_value(take("kinds")).context("it needs a list of `kinds`")?;
        let rule: Rule = serde_path_to_error::deserialize(Value::Object(fields))?;
        if let Some(path) = rule.paths().find(|path| !path.starts_with('/')) {
            return Err(anyhow!("{path:?} is not a JSON pointer, such as /spec/secretRef"));
        }
        let in_reach = |at: &str| at.starts_with("/spec/") || at.starts_with("/metadata/annotations/");
        ensure!(
            rule.guard.iter().all(|guard| in_reach(&guard.at)),
            "a guard is an annotation or in the spec"
        );
        ensure!(
            rule.state.is_none() || rule.status_annotation.is_some(),
            "`state` needs a `statusAnnotation`"
        );
        let row = Self { provider: provider.into(), number: None, group, kinds, rule };
        for (group, kind) in row.named_kinds() {
            ensure!(!group.contains('/'), "the group {group:?} has a version: leave that out");
            ensure!(!group.contains(char::is_uppercase), "the group {group:?} must be in lower case");
            ensure!(
                !kind.starts_with(char::is_lowercase),
                "the kind {kind:?} must be written as in an object's `kind`: singular, and with its capitals"
            );
        }
        Ok(row)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(profile: &str) -> Result<Table> {
        let mut table = Table::built_in()?;
        table.add_profile(profile).map(|()| table)
    }

    #[test]
    fn a_profile_adds_to_a_row_and_a_flag_overrules_both() {
        let workflow = Kind::new("tinkerbell.org/v1", "Workflow", "workflows");
        let mut table =
            with("format: 1\nproviders: {mine: [{group: 'tink*', kinds: ['*'], traits: [root]}]}").unwrap();
        let traits = |table: &Table| Vec::from_iter(table.attach(&workflow).rule.0.traits.clone());
        assert!(traits(&table).contains(&Trait::Left) && traits(&table).contains(&Trait::Root));
        table.flag("Workflows.tinkerbell.org", Trait::Included);
        assert!(traits(&table).contains(&Trait::Included) && !traits(&table).contains(&Trait::Left));

        table.flag("machine", Trait::Left);
        let is_left =
            |version| table.attach(&Kind::new(version, "Machine", "machines")).is_ruled(Trait::Left);
        assert!(is_left("bmc.tinkerbell.org/v1") && !is_left("cluster.x-k8s.io/v1"));

        let recorded = table.overrides([table.attach(&workflow), table.attach(&Kind::secret())].iter());
        assert_eq!(Vec::from_iter(recorded.keys()), ["Workflow.tinkerbell.org"]);
        assert_eq!(traits(&Table::built_in().unwrap().resumed(&recorded)), traits(&table));
        assert_eq!(traits(&with("format: 1\nwithout: [tinkerbell]").unwrap()), []);
    }

    #[test]
    fn the_sample_of_format_1_opens_whole() {
        let table = with(include_str!("../../tests/formats/profile-1.yaml")).unwrap();
        let rule = |kind| table.attach(&Kind::new("dns.example.com/v1", kind, "any")).rule.0.clone();
        assert_eq!(
            ["Record", "Zone", "Lock", "NameServer"].map(|kind| rule(kind).traits.len()),
            [5, 4, 3, 2]
        );
        let record = rule("Record");
        assert_eq!((record.references.len(), record.refuse.len()), (4, 1));
        assert!(record.guard.is_some() && record.awaits.is_some() && record.status_annotation.is_some());
        assert_eq!([&record.created_before, &record.created_after], [&["Machine"], &["Zone"]]);
    }

    #[test]
    fn the_sample_of_a_host_opens_whole() {
        let table = with(include_str!("../../tests/formats/profile-1-hosts.yaml")).unwrap();
        let rule = table.attach(&Kind::new("racks.example.com/v1", "Blade", "blades")).rule.0.clone();
        let state = rule.state.as_ref().unwrap();
        assert_eq!((state.at.as_str(), state.provisioned.len(), state.in_use.len()), ("/phase", 1, 1));
        assert_eq!(rule.awaits.as_ref().unwrap().pause, Some("provider".into()));
    }

    #[test]
    fn a_mistake_in_a_profile_is_named() {
        let row =
            |fields: &str| format!("format: 1\nproviders: {{mine: [{{group: g, kinds: [K], {fields}}}]}}");
        for (profile, cause) in [
            ("format: 2".to_owned(), "format: 1"),
            (row("state: {at: /phase}"), "needs a `statusAnnotation`"),
            ("token: [hunter2".into(), "not valid YAML"),
            ("format: 1\nwithout: [nobody]".into(), "no built-in provider"),
            ("format: 1\nproviders: {mine: [{group: g}]}".into(), "`kinds`"),
            (row("").replace("group: g", "group: g/v1"), "row 1 of mine: the group \"g/v1\" has a version"),
            (row("").replace("group: g", "group: G"), "lower case"),
            (row("").replace("[K]", "[records]"), "row 1 of mine: the kind \"records\""),
            (row("references: [{at: /spec/x, kind: secret}]"), "the kind \"secret\""),
            (row("trait: []"), "row 1 of mine"),
            (row("traits: [rooted]"), "rooted"),
            (row("references: [{at: spec.x}]"), "JSON pointer"),
            (row("guard: {at: /metadata, value: 1}"), "annotation or in the spec"),
        ] {
            let error = format!("{:#}", with(&profile).err().unwrap());
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn a_row_that_misspells_a_kind_is_named_and_one_for_an_absent_provider_is_not() {
        let kinds = [&Kind::new("dns.test/v1", "MailRecord", "mailrecords"), &Kind::secret()];
        for (row, is_wrong) in [
            ("group: dns.test, kinds: [MailRecord, Zone]", false),
            ("group: other.test, kinds: [MailRecords]", false),
            ("group: dns.test, kinds: [MailRecords]", true),
            ("group: dns.test, kinds: [Mailrecord]", true),
            ("group: v1.dns.test, kinds: ['*']", true),
            ("group: dns.test, kinds: ['*'], references: [{at: /spec/x, kind: Secrets}]", true),
            ("group: dns.test, kinds: ['*'], createdAfter: [MailRecords]", true),
        ] {
            let table = with(&format!("format: 1\nproviders: {{mine: [{{{row}}}]}}")).unwrap();
            let error = table.ensure_rows_fit(&kinds).err().map(|error| error.to_string());
            assert_eq!(error.is_some_and(|error| error.starts_with("row 1 of mine")), is_wrong, "{row}");
        }
    }

    #[test]
    fn a_flag_that_names_no_kind_is_reported() {
        let mut table = Table::built_in().unwrap();
        for name in ["Record", "typo"] {
            table.flag(name, Trait::Included);
        }
        assert_eq!(table.unknown_names(&[&Kind::new("dns.test/v1", "Record", "records")]), ["typo"]);
    }
}
