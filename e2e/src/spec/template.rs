//! Renders a cluster template, with the forms of variable that clusterctl's templates use.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::fleet;
use crate::remote::name_of;

pub fn render(template: &str, value_of: impl Fn(&str) -> Option<String>) -> Result<Vec<Value>> {
    let objects = fleet::documents(&substitute(template, value_of)?, &[])?;
    for (number, object) in (1..).zip(&objects) {
        let is_whole =
            object["apiVersion"].is_string() && object["kind"].is_string() && !name_of(object).is_empty();
        ensure!(is_whole, "object {number} lacks an apiVersion, a kind or a name");
    }
    Ok(objects)
}

/// Knows `${NAME}`, `${NAME:=default}`, `${NAME:-default}`, `${NAME=default}`, and `$$` for `$`.
fn substitute(template: &str, value_of: impl Fn(&str) -> Option<String>) -> Result<String> {
    let (mut done, mut rest, mut missing) = (String::new(), template, BTreeSet::new());
    while let Some((before, after)) = rest.split_once('$') {
        done += before;
        let Some(opened) = after.strip_prefix('{') else {
            done.push('$');
            rest = after.strip_prefix('$').unwrap_or(after);
            continue;
        };
        let expression;
        (expression, rest) = opened.split_once('}').context("a ${ is never closed")?;
        let end = expression.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let (name, tail) = expression.split_at(end.unwrap_or(expression.len()));
        let default = [":=", ":-", "="].into_iter().find_map(|operator| tail.strip_prefix(operator));
        ensure!(
            tail.is_empty() || default.is_some_and(|default| !default.contains("${")),
            "${{{expression}}} is not a form that the spec knows"
        );
        let value = value_of(name).filter(|value| !value.is_empty() || default.is_none());
        match value.as_deref().or(default) {
            Some(value) => done += value,
            None => drop(missing.insert(name)),
        }
    }
    ensure!(missing.is_empty(), "these variables have no value: {}", Vec::from_iter(missing).join(", "));
    Ok(done + rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_a(template: &str) -> Result<String> {
        substitute(template, |name| (name == "A").then(|| "${set}".into()))
    }

    #[test]
    fn values_win_over_defaults_and_are_not_expanded_again() {
        let rendered = with_a("${A} ${A:=x} ${B:=1} ${B:-2} ${B=3} $${A} $HOME $").unwrap();
        assert_eq!(rendered, "${set} ${set} 1 2 3 ${A} $HOME $");
    }

    #[test]
    fn every_missing_variable_and_any_unknown_form_is_an_error() {
        assert!(with_a("${C} ${A} ${B}").unwrap_err().to_string().ends_with(": B, C"));
        for template in ["${A", "${A/x/y}", "${B:=${A}}"] {
            assert!(with_a(template).is_err(), "{template}");
        }
    }
}
