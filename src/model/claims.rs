//! The fields in which an object says what it serves, as a host names its machine. Its controller acts when the
//! named object goes, so the two cannot be parted. A field that only reads or watches an object is no claim.

use super::guesses::{self, Names};
use super::mentions::{self, Mention};
use super::rules::Trait;
use super::{Object, hosts};

pub struct Claim<'a> {
    pub at: String,
    pub is_in_status: bool,
    pub named: &'a Object,
}

/// A template or an identity serves nothing by itself, and an add-on serves many Clusters.
pub fn may_make_any(object: &Object) -> bool {
    object.kind.is_custom()
        && mentions::may_have_any(object)
        && !guesses::is_only_read(object)
        && !object.has(Trait::AlwaysShared)
}

/// Those of `object` on any of `names`.
pub fn of<'a>(object: &Object, names: &Names<'a>) -> Vec<Claim<'a>> {
    let mut claims = Vec::new();
    if !may_make_any(object) {
        return claims;
    }
    for mention in mentions::with_status(&object.thawed(), &|_, name| names.has(name)) {
        for named in names.called(mention.name) {
            if named.key != object.key && mention.may_reach(named) && is_claim_on(&mention, named) {
                claims.push(Claim { at: mention.at.clone(), is_in_status: mention.is_in_status(), named });
            }
        }
    }
    claims
}

fn is_claim_on(mention: &Mention, named: &Object) -> bool {
    // A pool has a check of its own.
    let is_pool =
        !hosts::is_host(named) && (named.has(Trait::Exclusive) || named.key.kind.ends_with("IPPool"));
    if is_pool || guesses::is_only_read(named) {
        return false;
    }
    if guesses::names_holder(mention) {
        return match mention.kind() {
            Some(_) => guesses::has_good_ground(mention, &named.kind),
            None => guesses::is_holder_kind(&named.key.kind),
        };
    }
    // What is in a list is watched or selected, as are the `healthChecks` of a Flux Kustomization.
    let is_in_list = mention.at.split('/').any(|segment| segment.parse::<usize>().is_ok());
    let is_reference = mention.kind().is_some() || guesses::has_reference_form(mention);
    is_reference && !is_in_list && !mention.is_in_status() && guesses::has_good_ground(mention, &named.kind)
}
