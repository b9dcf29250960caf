//! Runs the real program against real control planes, each test in a namespace of its own.

mod admission;
mod backups;
mod belongings;
mod buckets;
mod budgets;
mod caches;
mod case;
mod census;
mod checks;
mod claims;
mod connecting;
mod contract;
mod copies;
mod damage;
mod dependents;
mod deployments;
mod drills;
mod endings;
mod faults;
mod fence;
mod finalizers;
mod fleets;
mod following;
mod formats;
mod gitops;
mod guesses;
mod hosts;
mod identities;
mod images;
mod interference;
mod lab;
mod latecomers;
mod load;
mod losses;
mod manual;
mod mending;
mod namespaces;
mod neighbours;
mod nodes;
mod outputs;
mod pausing;
mod pivot;
mod provider_crds;
mod providers;
mod random;
mod recovery;
mod references;
mod refusals;
mod reports;
mod repositories;
mod restores;
mod retirement;
mod rig;
mod roles;
mod run;
mod scope;
mod secrecy;
mod sharing;
mod skips;
mod standby;
mod sweeps;
mod take_over;
mod targets;
mod tenants;
mod terminal;
mod two_managers;
mod unknown_hosts;
mod unreadable;
mod upstream;
mod watcher;
mod webhook;
mod webhook_readiness;

use anyhow::Result;
use futures::future::LocalBoxFuture;
use libtest_mimic::{Arguments, Trial};

pub type Test = (&'static str, fn() -> LocalBoxFuture<'static, Result<()>>);

/// Lists a module's `async fn() -> Result<()>` tests as `TESTS`.
#[macro_export]
macro_rules! tests {
    ($($name:ident),* $(,)?) => {
        pub const TESTS: &[$crate::Test] = &[$((concat!(module_path!(), "::", stringify!($name)), || Box::pin($name()))),*];
    };
}

fn main() -> Result<std::process::ExitCode> {
    let mut arguments = Arguments::from_args();
    // Most of a test is spent waiting for a pause to settle.
    arguments.test_threads.get_or_insert(8);
    let runtime = tokio::runtime::Runtime::new()?;
    // Those with the longest tests go first, so that none is left to run alone at the end.
    let modules = [
        manual::TESTS,
        provider_crds::TESTS,
        copies::TESTS,
        neighbours::TESTS,
        unreadable::TESTS,
        following::TESTS,
        claims::TESTS,
        standby::TESTS,
        retirement::TESTS,
        mending::TESTS,
        drills::TESTS,
        deployments::TESTS,
        gitops::TESTS,
        targets::TESTS,
        buckets::TESTS,
        budgets::TESTS,
        nodes::TESTS,
        sweeps::TESTS,
        random::TESTS,
        namespaces::TESTS,
        upstream::TESTS,
        fleets::TESTS,
        images::TESTS,
        backups::TESTS,
        reports::TESTS,
        endings::TESTS,
        rig::TESTS,
        admission::TESTS,
        census::TESTS,
        dependents::TESTS,
        contract::TESTS,
        pausing::TESTS,
        checks::TESTS,
        webhook_readiness::TESTS,
        connecting::TESTS,
        interference::TESTS,
        recovery::TESTS,
        two_managers::TESTS,
        losses::TESTS,
        latecomers::TESTS,
        refusals::TESTS,
        faults::TESTS,
        sharing::TESTS,
        formats::TESTS,
        secrecy::TESTS,
        take_over::TESTS,
        pivot::TESTS,
        scope::TESTS,
        belongings::TESTS,
        providers::TESTS,
        hosts::TESTS,
        restores::TESTS,
        repositories::TESTS,
        damage::TESTS,
        identities::TESTS,
        load::TESTS,
        caches::TESTS,
        references::TESTS,
        guesses::TESTS,
        tenants::TESTS,
        unknown_hosts::TESTS,
        skips::TESTS,
        outputs::TESTS,
        terminal::TESTS,
        fence::TESTS,
        finalizers::TESTS,
    ];
    // In CI the upstream files and the engine are required, and their tests fail without them.
    let may_skip = std::env::var_os("CI").is_none();
    let lacks_upstream = may_skip && capi_move_e2e::fleet::Upstream::find().is_none();
    let lacks_provider_crds = lacks_upstream || (may_skip && provider_crds::folder().is_none());
    let lacks_nodes = if may_skip { runtime.block_on(capi_move_e2e::nodes::unavailable()) } else { None };
    if let Some(cause) = &lacks_nodes {
        eprintln!("ignoring the tests that need nodes: {cause}");
    }
    let lacks_bucket = may_skip.then(buckets::unavailable).flatten();
    if let Some(cause) = &lacks_bucket {
        eprintln!("ignoring the test of a bucket: {cause}");
    }
    let lacks_tools = may_skip && !manual::lacking_programs().is_empty();
    if lacks_tools {
        eprintln!("ignoring the tests that need {}", manual::lacking_programs().join(", "));
    }
    let needs_tools = |name: &str| {
        ["standard_tools_open_it", "manual::", "with_kubectl"].iter().any(|part| name.contains(part))
            || ["deployments::", "following::", "namespaces::"].iter().any(|module| name.starts_with(module))
    };
    let trial = |&(name, test): &Test| {
        let (name, runtime) = (name.trim_start_matches("cluster::"), runtime.handle().clone());
        Trial::test(name, move || runtime.block_on(test()).map_err(|error| format!("{error:?}").into()))
            .with_ignored_flag(
                (lacks_upstream && name.starts_with("upstream::"))
                    || (lacks_provider_crds && name.starts_with("provider_crds::"))
                    || (lacks_bucket.is_some() && name.starts_with("buckets::"))
                    || (lacks_tools && needs_tools(name))
                    || (lacks_nodes.is_some() && (name.starts_with("images::") || name.ends_with("_docker"))),
            )
    };
    let conclusion = libtest_mimic::run(&arguments, modules.concat().iter().map(trial).collect());
    lab::stop_shared();
    Ok(conclusion.exit_code())
}
