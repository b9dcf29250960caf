//! `load-images` on the real engine, with real containerd.

mod bed;
mod oci;
mod tap;

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bed::{Bed, actions, finish};
use bollard::query_parameters::{TagImageOptions, UploadToContainerOptions};
use capi_move_e2e::certificates::Authority;
use capi_move_e2e::measure::peak_memory_kib;
use capi_move_e2e::nodes::{sha256, tar};
use capi_move_e2e::server::Server;
use capi_move_e2e::text;
use futures::TryStreamExt;
use oci::{FOREIGN, NATIVE, Store};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tap::{Fault, Tap};
use tokio::io::AsyncWriteExt;
use tokio::sync::Barrier;

use crate::run::Run;

crate::tests![
    one_export_reaches_every_node_side_by_side_and_is_then_skipped,
    a_node_whose_cri_plugin_is_off_gets_a_warning,
    what_a_node_has_is_tagged_and_a_rebuilt_image_is_loaded,
    nodes_are_chosen_and_must_exist_and_run,
    archives_load_plain_compressed_and_piped,
    an_index_with_the_content_of_one_platform_loads,
    a_missing_or_foreign_image_stops_the_load_unless_it_is_optional,
    a_missing_image_is_pulled_when_asked_by_tag_or_digest,
    a_failed_import_leaves_the_node_as_it_was,
    a_stream_cut_short_fails_and_leaves_nothing,
    success_is_confirmed_and_not_taken_from_ctr,
    memory_does_not_grow_with_the_image,
    the_engine_is_found_by_host_context_or_podmans_socket,
    an_engine_is_reached_over_tcp_and_tls,
    wrong_usage_exits_with_2,
];

async fn saved(bed: &Bed, tag: &str) -> Result<Vec<u8>> {
    Ok(bed.engine.docker.export_image(&bed.name(tag)).try_collect::<Vec<_>>().await?.concat())
}

async fn one_export_reaches_every_node_side_by_side_and_is_then_skipped() -> Result<()> {
    let bed = Bed::new("ab").await?;
    // containerd 2 carries the snapshotter over from version 2 only beside a runtime, as kind's nodes have.
    let native = "version = 2\n[plugins.'io.containerd.grpc.v1.cri'.containerd]\nsnapshotter = 'native'\n\
                  runtimes.runc.runtime_type = 'io.containerd.runc.v2'";
    let (id, ..) = tokio::try_join!(bed.image("1"), bed.image("2"), bed.add_configured('c', native))?;
    // Never started, so taking it for a node would fail the load.
    bed.engine.create_node(&bed.cluster, &bed.node('l'), "external-load-balancer").await?;

    // No import passes the barrier until all three are under way.
    let tap = Tap::start(&bed, Fault::MeetInImport(Barrier::new(3)))?;
    let run = tap.run(&bed, "%:1 %:2 docker.io/library/%:1 -o json").await?.says("-c: 2.01 MiB of 2.01 MiB");
    assert_eq!(
        run.json()["images"][0],
        json!({"image": bed.full_name("1"), "node": bed.node('a'), "id": id, "optional": false,
               "action": "load", "done": true, "error": null})
    );
    assert_eq!((&*actions(run), tap.exports()), ("load load load load load load", 1));
    ensure!(bed.has('a', "1").await? && bed.has('b', "2").await?);
    ensure!(!bed.has('c', "1").await?, "it was unpacked by the default snapshotter");
    let snapshots = bed.engine.ctr(&bed.node('c'), "snapshots --snapshotter=native list").await?;
    assert_eq!(snapshots.matches("Committed").count(), 2);

    let again = tap.run(&bed, "%:1 %:2").await?.exits(0);
    assert_eq!((again.stdout.matches("already there").count(), tap.exports()), (6, 1));
    Ok(())
}

async fn a_node_whose_cri_plugin_is_off_gets_a_warning() -> Result<()> {
    let bed = Bed::new("").await?;
    let off = "version = 2\ndisabled_plugins = ['io.containerd.grpc.v1.cri']";
    tokio::try_join!(bed.image("1"), bed.add_configured('a', off))?;
    bed.run("%:1").await?.exits(0).says("its CRI plugin has not noticed");
    Ok(())
}

async fn what_a_node_has_is_tagged_and_a_rebuilt_image_is_loaded() -> Result<()> {
    let bed = Bed::new("a").await?;
    let id = bed.image("1").await?;
    assert_eq!(bed.actions("%:1 --dry-run").await?, "load?");
    assert_eq!(bed.listing('a').await?, []);
    assert_eq!(bed.actions(&id).await?, "load");

    let latest = TagImageOptions { repo: Some(bed.cluster.clone()), tag: Some("latest".into()) };
    bed.engine.docker.tag_image(&id, Some(latest)).await?;
    let tap = Tap::start(&bed, Fault::None)?;
    let run = tap.run(&bed, "% %:1 -o json").await?.says(":latest anew, unless its imagePullPolicy");
    ensure!(!run.mentions("CRI plugin"), "{}", run.stderr);
    assert_eq!((&*actions(run), tap.exports()), ("tag tag", 0));

    let rebuilt = bed.image("1").await?;
    assert_eq!(bed.actions("%:1").await?, "load");
    let listing = bed.listing('a').await?;
    let manifest = |name: &str| &listing.iter().find(|row| row.0 == name).unwrap().1;
    assert_eq!(manifest(&bed.full_name("1")), manifest(&rebuilt));
    assert_eq!(manifest(&bed.full_name("latest")), manifest(&id));
    Ok(())
}

async fn nodes_are_chosen_and_must_exist_and_run() -> Result<()> {
    let (bed, empty) = tokio::try_join!(Bed::new("ab"), Bed::new(""))?;
    empty.engine.create_node(&empty.cluster, &empty.node('l'), "external-load-balancer").await?;
    empty.run("%:1").await?.exits(1).says("has no nodes of a cluster");

    bed.image("1").await?;
    bed.engine.create_node(&bed.cluster, &bed.node('c'), "worker").await?;
    bed.run("%:1").await?.exits(1).says(&format!("is running: {} (created)", bed.node('c')));
    bed.run("%:1 --nodes %-a,%-x")
        .await?
        .exits(1)
        .says(&format!("has no node {}; its nodes are", bed.node('x')));
    assert_eq!(bed.actions("%:1 --nodes %-b").await?, "load");
    ensure!(bed.has('b', "1").await? && !bed.has('a', "1").await?);

    bed.engine.configure(&bed.node('a'), "not TOML").await?;
    bed.run("%:1 --nodes %-a")
        .await?
        .exits(1)
        .says(&format!("cannot use containerd on node {}", bed.node('a')));
    Ok(())
}

async fn archives_load_plain_compressed_and_piped() -> Result<()> {
    let bed = Bed::new("a").await?;
    let made = |tag| oci::archive(&bed.name(tag), NATIVE);
    bed.image("plain").await?;
    bed.write("plain", saved(&bed, "plain").await?)?;
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&made("gzip")?)?;
    let gzip = gzip.finish()?;
    bed.write("gzip", &gzip)?;
    bed.write("zstd", zstd::encode_all(&made("zstd")?[..], 1)?)?;

    let mut command = bed.command("-o json --archive plain gzip --archive zstd /dev/stdin")?;
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    child.stdin.take().context("no stdin")?.write_all(&made("piped")?).await?;
    assert_eq!(actions(finish(child).await?), "load load load load");
    for tag in ["plain", "gzip", "zstd", "piped"] {
        ensure!(bed.has('a', tag).await?, "{tag}");
    }
    assert_eq!(bed.actions("--archive plain zstd zstd").await?, "skip skip");

    bed.write("rival", made("zstd")?)?;
    bed.write("cut", &gzip[..gzip.len() / 2])?;
    bed.write("xz", b"\xfd7zXZ\0")?;
    for (files, cause) in [
        ("zstd rival", "a second, different image"),
        ("cut", "cut short"),
        ("xz", "decompress it first"),
        ("absent", "cannot read the archive absent: No such file"),
    ] {
        bed.run(&format!("--archive {files}")).await?.exits(1).says(cause);
    }
    Ok(())
}

async fn an_index_with_the_content_of_one_platform_loads() -> Result<()> {
    let (bed, mut store) = (Bed::new("a").await?, Store::default());
    let manifests = [Store::default().image(FOREIGN)?, store.image(NATIVE)?];
    let index = store.index(&manifests);
    bed.write("multi", store.archive(&bed.name("1"), index)?)?;
    assert_eq!(bed.actions("--archive multi").await?, "load");
    ensure!(bed.has('a', "1").await?);
    Ok(())
}

async fn a_missing_or_foreign_image_stops_the_load_unless_it_is_optional() -> Result<()> {
    let bed = Bed::new("a").await?;
    tokio::try_join!(bed.image("1"), bed.image("2"))?;
    let both = format!("has no image {} and no {}; build it, or give --pull", bed.name("x"), bed.name("y"));
    bed.run("%:1 %:x %:y").await?.exits(1).says(&both);
    bed.write("native", oci::archive(&bed.name("native"), NATIVE)?)?;
    bed.write("foreign", oci::archive(&bed.name("foreign"), FOREIGN)?)?;
    let foreign = format!("it is for linux/{FOREIGN}, and the node runs linux/{NATIVE}");
    bed.run("--archive native foreign").await?.exits(1).says(&foreign);
    assert_eq!(bed.listing('a').await?, []);

    let run = bed.run("%:1 --optional-image %:x --optional-image %:2 -o json").await?;
    assert_eq!(actions(run.says("warning: left out the optional image")), "load ? load");
    ensure!(bed.has('a', "1").await? && bed.has('a', "2").await?);

    bed.image("3").await?;
    let run = Tap::start(&bed, Fault::CutImport)?.run(&bed, "%:1 --optional-image %:3").await?;
    run.exits(0).says("warning: left out the optional image").says("the import failed");
    Ok(())
}

async fn a_missing_image_is_pulled_when_asked_by_tag_or_digest() -> Result<()> {
    let (bed, mut store) = (Bed::new("a").await?, Store::default());
    let (tagged, pinned) = (store.image(NATIVE)?, store.image(NATIVE)?);
    let registry = store.serve("1", &tagged).await?;
    let repository = format!("127.0.0.1:{}/{}", registry.port, bed.cluster);
    let names = [format!("{repository}:1"), format!("{repository}@{}", text(&pinned["digest"]))];
    for name in &names {
        bed.remove_later(name);
    }
    let both = names.join(" ");

    assert_eq!(bed.actions(&format!("{both} --pull --dry-run")).await?, "pull? pull?");
    bed.run(&both).await?.exits(1).says(&format!("has no image {} and no {}", names[0], names[1]));
    assert_eq!(bed.actions(&format!("{both} --pull")).await?, "load load");
    for name in &names {
        ensure!(bed.engine.has_image(&bed.node('a'), name).await?, "{name}");
    }
    bed.run(&format!("{repository}:2 --pull")).await?.exits(1).says(&format!("cannot pull {repository}:2"));
    Ok(())
}

async fn a_failed_import_leaves_the_node_as_it_was() -> Result<()> {
    let (bed, mut store) = (Bed::new("a").await?, Store::default());
    bed.image("1").await?;
    assert_eq!(bed.actions("%:1").await?, "load");
    let before = bed.listing('a').await?;
    let root = store.broken_image()?;
    let broken = store.archive(&bed.full_name("1"), root)?;
    bed.write("broken", &broken)?;
    bed.run("--archive broken").await?.exits(1).says(&bed.node('a')).says("wrong diff id");
    assert_eq!(bed.listing('a').await?, before);

    // What a bare `ctr` leaves of the same failure has the name, and is still not skipped.
    let root = UploadToContainerOptions { path: "/".into(), ..Default::default() };
    let files = bollard::body_full(tar(&[("broken", broken)])?.into());
    bed.engine.docker.upload_to_container(&bed.node('a'), Some(root), files).await?;
    ensure!(bed.engine.ctr(&bed.node('a'), "images import --digests /broken").await.is_err());
    assert_ne!(bed.listing('a').await?, before);
    assert_eq!(bed.actions("--archive broken --dry-run").await?, "load?");
    assert_eq!(bed.actions("%:1").await?, "tag");
    ensure!(bed.has('a', "1").await?);
    Ok(())
}

async fn a_stream_cut_short_fails_and_leaves_nothing() -> Result<()> {
    let bed = Bed::new("a").await?;
    bed.image("1").await?;
    let failed = [&saved(&bed, "1").await?[..9000], br#"{"error": "no space left on device"}"#].concat();
    for (fault, cause) in [
        (Fault::CutExport, "cannot export from the engine: the stream is cut short"),
        (Fault::Export(failed), "the engine's error: no space left on device"),
        (Fault::Export(oci::archive("other:1", NATIVE)?), "the engine's export lacks"),
        (Fault::CutImport, "the import failed"),
    ] {
        Tap::start(&bed, fault)?.run(&bed, "%:1").await?.exits(1).says(cause);
    }

    let tap = Tap::start(&bed, Fault::StallImport(Barrier::new(2)))?;
    let (child, Fault::StallImport(midway)) = (tap.spawn(&bed, "%:1")?, &*tap.fault) else { unreachable!() };
    tokio::time::timeout(Duration::from_secs(180), midway.wait()).await?;
    kill_process(child.id().and_then(|id| Pid::from_raw(id as i32)).context("it has ended")?, Signal::TERM)?;
    finish(child).await?.exits(1).says("interrupted").says("to load");
    drop(tap);

    assert_eq!(bed.listing('a').await?, []);
    assert_eq!(bed.actions("%:1").await?, "load");
    Ok(())
}

async fn success_is_confirmed_and_not_taken_from_ctr() -> Result<()> {
    let bed = Bed::new("a").await?;
    bed.image("1").await?;
    // Each turns a command into one that does nothing and exits with 0.
    for (fault, cause) in [
        (
            Fault::Rewrite(r#""import","--snapshotter=overlayfs","-""#, r#""list""#),
            "the image is not unpacked",
        ),
        (Fault::Rewrite(r#""tag","--force""#, r#""tag","-h""#), "the name does not stand for the image"),
    ] {
        Tap::start(&bed, fault)?.run(&bed, "%:1").await?.exits(1).says(cause);
    }
    Ok(())
}

async fn memory_does_not_grow_with_the_image() -> Result<()> {
    const LARGE: usize = 64 << 20;
    let bed = Bed::new("a").await?;
    let mut peaks = Vec::new();
    for (tag, bytes) in [("small", 1024), ("large", LARGE)] {
        bed.remove_later(&bed.engine.make_image(&bed.name(tag), bytes).await?);
        let (mut child, mut peak) = (bed.command(&bed.name(tag))?.spawn()?, None);
        let pid = child.id().context("it has ended")?;
        while child.try_wait()?.is_none() {
            peak = peak.max(peak_memory_kib(pid));
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        finish(child).await?.exits(0).says("loaded");
        peaks.push(peak.context("its memory was never seen")?);
    }
    ensure!(peaks[1] < peaks[0] + (LARGE >> 10) as u64 / 4, "{peaks:?}");
    Ok(())
}

/// With no nodes, the error tells which engine was asked.
async fn asked(bed: &Bed, environment: &[(&str, &str)]) -> Result<Run> {
    Ok(finish(bed.bare_command("%:1")?.envs(environment.iter().copied()).spawn()?).await?.exits(1))
}

async fn the_engine_is_found_by_host_context_or_podmans_socket() -> Result<()> {
    let bed = Bed::new("").await?;
    let (tap, home) = (Tap::start(&bed, Fault::None)?, bed.folder.path().to_str().context("not UTF-8")?);
    let host = format!("unix://{}", tap.socket.display());
    std::fs::create_dir(format!("{home}/podman"))?;
    std::os::unix::fs::symlink(&tap.socket, format!("{home}/podman/podman.sock"))?;
    let podman = [("XDG_RUNTIME_DIR", home), ("KIND_EXPERIMENTAL_PROVIDER", "podman")];
    asked(&bed, &podman).await?.says(&format!("at unix://{home}/podman/podman.sock has no nodes"));

    let meta = json!({"Name": "lab", "Endpoints": {"docker": {"Host": host}}});
    bed.write(&format!(".docker/contexts/meta/{}/meta.json", sha256(b"lab")), meta.to_string())?;
    bed.write(".docker/config.json", r#"{"currentContext": "lab"}"#)?;
    asked(&bed, &[]).await?.says(&format!("at {host} has no nodes"));
    asked(&bed, &[("DOCKER_CONTEXT", "gone")]).await?.says("cannot use the Docker context \"gone\"");
    let dead = format!("unix://{home}/dead.sock");
    asked(&bed, &[("DOCKER_HOST", &dead)]).await?.says(&format!("cannot reach the engine at {dead}"));
    asked(&bed, &[("DOCKER_HOST", "ssh://127.0.0.1")]).await?.says("only unix:// and tcp://");
    Ok(())
}

async fn an_engine_is_reached_over_tcp_and_tls() -> Result<()> {
    let (bed, authority) = (Bed::new("").await?, Authority::new()?);
    let empty_engine =
        async |tls| Server::of_requests(0, tls, async |_| Ok(http::Response::new("[]".into()))).await;
    let (plain, secure) = (empty_engine(None).await?, empty_engine(Some(authority.server_config()?)).await?);
    let [plain_host, host] = [&plain, &secure].map(|server| format!("tcp://127.0.0.1:{}", server.port));
    asked(&bed, &[("DOCKER_HOST", &plain_host)]).await?.says("has no nodes");

    let issued = authority.issue()?;
    bed.write(".docker/cert.pem", issued.certificate)?;
    bed.write(".docker/key.pem", issued.key)?;
    for (trusted, outcome) in [(authority, "has no nodes"), (Authority::new()?, "invalid peer certificate")] {
        bed.write(".docker/ca.pem", trusted.pem())?;
        asked(&bed, &[("DOCKER_HOST", &host), ("DOCKER_TLS_VERIFY", "1")]).await?.says(outcome);
    }
    Ok(())
}

async fn wrong_usage_exits_with_2() -> Result<()> {
    let bed = Bed::new("").await?;
    for (arguments, cause) in [
        ("", "<IMAGE>"),
        ("app:1 --archive file", "cannot be used with"),
        ("App:1", "lower-case"),
        ("app:1 --optional-image app@sha256:12", "64 hexadecimal digits"),
        ("app:1 --nodes a,,b", "--nodes"),
    ] {
        bed.run(arguments).await?.exits(2).says(cause);
    }
    Ok(())
}
