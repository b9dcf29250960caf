//! Reads the Services of the webhooks that a plan will hit.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::check::admission::namespace_labels;
use crate::check::{Check, Finding, webhooks};
use crate::discover::{self, Survey};
use crate::model::Side;
use crate::model::{Catalog, Object};

pub async fn check(
    survey: &Survey,
    catalog: &Catalog,
    objects: Vec<&Object>,
    namespaces: &BTreeMap<String, Option<Object>>,
) -> Result<Vec<Finding>> {
    let side = survey.api.side;
    let operations: &[_] = if side == Side::Source { &["UPDATE", "DELETE"] } else { &["CREATE", "UPDATE"] };
    let labels = |(name, found): (&String, &Option<Object>)| {
        (name.clone(), namespace_labels(&survey.api.real_namespace(name), found.as_ref()))
    };
    let hooks = webhooks::hit(
        &survey.admission,
        catalog,
        &objects,
        operations,
        &namespaces.iter().map(labels).collect(),
    );
    let backends =
        discover::admission::backends(&survey.api, hooks.iter().map(|hook| hook.service.clone()).collect())
            .await?;
    let mut findings = webhooks::findings(&side.to_string(), &hooks, &backends);
    if survey.admission.hidden {
        let message = format!("the {side}'s webhooks were not checked: RBAC hides them");
        findings.push(Check::Webhook.warning(message, "allow listing webhook configurations"));
    }
    Ok(findings)
}
