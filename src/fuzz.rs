//! Feeds damaged samples to every reader of what users store, and fails on a panic or a long wait. It runs for as
//! long as it is told to, so CI leaves it out; docs/testing.md has the command.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{env, fs, panic};

use base64::prelude::{BASE64_STANDARD, Engine};
use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::backup::{self, Index, Keys, Place, Saved, Taken};
use crate::check::baseline::Baseline;
use crate::check::identity::Identity;
use crate::model::digest::sha256;
use crate::model::table::Table;
use crate::model::{Catalog, Kind, Object};
use crate::protocol::{Header, UnitRecord};
use crate::record_file::RecordFile;
use crate::repository::{Generation, Listed, Policy, State};

const WORDS: [&str; 14] = [
    "",
    "/",
    "*",
    "a/b/c",
    "..",
    "é😀",
    "\0",
    "~1",
    "-1",
    "Cluster",
    "v1",
    "9999-12-30T22:00:00Z",
    "-009999-01-03T00:00:00Z",
    "/spec/*/x",
];

fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats")
}

fn sample(name: &str) -> Value {
    serde_saphyr::from_str(&fs::read_to_string(samples().join(name)).unwrap()).unwrap()
}

fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            for (name, field) in fields {
                pointers(field, format!("{at}/{}", name.replace('~', "~0").replace('/', "~1")), all);
            }
        }
        Value::Array(items) => {
            for (n, item) in items.iter().enumerate() {
                pointers(item, format!("{at}/{n}"), all);
            }
        }
        _ => {}
    }
    all.push(at);
}

/// Keeps the syntax, so that the damage gets past the parser.
fn mutated(random: &mut Rng, mut value: Value) -> Value {
    for _ in 0..random.u8(1..4) {
        let mut all = Vec::new();
        pointers(&value, String::new(), &mut all);
        let other = value.pointer(random.choice(&all).unwrap()).unwrap().clone();
        let odd = [
            json!(null),
            json!(true),
            json!(u64::MAX),
            json!(u32::MAX),
            json!(i64::MIN),
            json!(0),
            json!([]),
            json!({}),
        ];
        *value.pointer_mut(random.choice(&all).unwrap()).unwrap() = match random.u8(..4) {
            0 => random.choice(odd).unwrap(),
            1 => random.choice(WORDS).unwrap().into(),
            2 => json!([other, other]),
            _ => other,
        };
    }
    value
}

fn damaged(random: &mut Rng, mut bytes: Vec<u8>) -> Vec<u8> {
    for _ in 0..random.u8(..3) {
        let (at, length) = (random.usize(..=bytes.len()), random.usize(..16));
        let end = bytes.len().min(at + length);
        let noise = match random.u8(..3) {
            0 => bytes[at..end].repeat(random.usize(..40)),
            1 => (0..length).map(|_| random.u8(..)).collect(),
            _ => random
                .choice(["&a ", "*a", "\n---\n", "? ", "<<: ", "!!binary ", "[", "{", "\"", "|\n"])
                .unwrap()
                .into(),
        };
        bytes.splice(at..end, noise);
    }
    bytes
}

fn use_backup(path: &Path, table: &Table) {
    let backup = backup::read(&Place::new(path), &Keys::default(), false);
    let Ok(saved) = backup.and_then(|backup| Saved::new(backup, &Catalog::default(), table)) else { return };
    let mut taken = Taken::new(backup::tests::origin());
    for namespace in saved.namespaces() {
        let (objects, plan, _) = saved.plan(&namespace, None);
        taken.add(&plan, &objects);
        drop((Baseline::all_of(&plan), Identity::all(&objects), crate::check::backups::health(&plan)));
    }
    taken.pieces();
}

fn objects() -> Value {
    let templates =
        [include_str!("../templates/shared.yaml"), include_str!("../templates/cluster.yaml")].join("\n---\n");
    let mut objects: Vec<Value> = serde_saphyr::from_multiple(&templates.replace("${CLUSTER}", "a")).unwrap();
    for object in &mut objects {
        object["metadata"]["namespace"] = "fleet".into();
    }
    objects.into()
}

fn file_of_objects(random: &mut Rng, folder: &Path) {
    let objects = mutated(random, objects());
    let text = if random.bool() {
        objects.to_string()
    } else {
        serde_saphyr::to_string(&objects).unwrap_or_default()
    };
    fs::write(folder.join("file"), damaged(random, text.into_bytes())).unwrap();
    use_backup(&folder.join("file"), &Table::built_in().unwrap());
}

fn archive(random: &mut Rng, folder: &Path) {
    let mut tar = tar::Builder::new(Vec::new());
    for file in fs::read_dir(samples().join("backup-1")).unwrap().map(|file| file.unwrap()) {
        let mut text = fs::read_to_string(file.path()).unwrap();
        if file.file_name() == "capi-move.manifest" {
            // Sealed again, or nothing would get past the checksum.
            let lines: Vec<_> = text.lines().collect();
            let body: Value =
                lines[1..lines.len() - 1].iter().map(|line| line[2..].parse::<Value>().unwrap()).collect();
            let body: String = crate::model::items(&mutated(random, body))
                .iter()
                .map(|line| format!("# {line}\n"))
                .collect();
            text = format!("{}\n{body}# {}\n", lines[0], json!({ "seal": sha256(&body) }));
        }
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        tar.append_data(&mut header, file.file_name(), text.as_bytes()).unwrap();
    }
    let mut bytes = damaged(random, tar.into_inner().unwrap());
    if random.bool() {
        bytes = damaged(random, zstd::encode_all(&bytes[..], 1).unwrap());
    }
    fs::write(folder.join("file"), bytes).unwrap();
    use_backup(&folder.join("file"), &Table::built_in().unwrap());
    drop(Index::parse(mutated(random, sample("backup-1-index.json")).to_string().as_bytes()));
}

fn repository(random: &mut Rng, _: &Path) {
    let files: HashMap<String, String> = serde_json::from_value(sample("repository-1-ranked.json")).unwrap();
    let mut all = Vec::new();
    for (_, packed) in
        std::collections::BTreeMap::from_iter(files).iter().filter(|(name, _)| name.ends_with(".json.zst"))
    {
        let index: Value =
            serde_json::from_slice(&zstd::decode_all(&BASE64_STANDARD.decode(packed).unwrap()[..]).unwrap())
                .unwrap();
        let bytes = zstd::encode_all(mutated(random, index.clone()).to_string().as_bytes(), 1).unwrap();
        if let Ok(generation) = Generation::decode(index["id"].as_str().unwrap(), &bytes) {
            let generation = generation.stored_at(Timestamp::MAX);
            let _ = (generation.bytes(), generation.objects(), crate::report::age(generation.time));
            all.push(Listed { generation: generation.into(), state: State::Good, lost: [].into() });
        }
    }
    let (one, keep_deleted) = (1.try_into().ok(), Some(Duration::from_secs(1)));
    Policy { keep_weekly: one, keep_deleted, ..Policy::default() }
        .keep(&Vec::from_iter(&all), Timestamp::now());
}

fn journal(random: &mut Rng, _: &Path) {
    let name = random.choice(["journal-1.json", "journal-2.json", "journal-3.json"]).unwrap();
    let all = sample(name);
    let mut stored = random.choice(all.as_array().or(all["items"].as_array()).unwrap()).unwrap().clone();
    match stored["data"]["record"].as_str().map(|record| record.parse().unwrap()) {
        Some(record) => stored["data"]["record"] = mutated(random, record).to_string().into(),
        None => {
            let packed =
                BASE64_STANDARD.decode(stored["binaryData"]["record.zst"].as_str().unwrap()).unwrap();
            stored["binaryData"]["record.zst"] = BASE64_STANDARD.encode(damaged(random, packed)).into();
        }
    }
    let stored = Object::new(&Kind::config_map(), stored);
    if let Ok(header) = crate::journal::decode::<Header>(&stored) {
        header.copied_kinds(&Table::built_in().unwrap());
    }
    drop(crate::journal::decode::<UnitRecord>(&stored).map(|record| record.stage()));
    drop(RecordFile::parse(&mutated(random, sample("record-1-infrastructure.json")).to_string()));
}

fn profile(random: &mut Rng, folder: &Path) {
    let name = random.choice(["profile-1.yaml", "profile-1-hosts.yaml"]).unwrap();
    let mut profile = mutated(random, sample(name));
    // So that the rows apply to the sample's objects.
    let providers = profile.get_mut("providers").and_then(Value::as_object_mut).into_iter().flatten();
    for row in
        providers.filter_map(|(_, rows)| rows.as_array_mut()).flatten().filter_map(Value::as_object_mut)
    {
        row.extend([
            ("group".into(), "cluster.x-k8s.io".into()),
            ("kinds".into(), json!(["Machine", "Cluster"])),
        ]);
    }
    let (mut table, text) = (Table::built_in().unwrap(), damaged(random, profile.to_string().into_bytes()));
    if table.add_profile(&String::from_utf8_lossy(&text)).is_ok() {
        fs::write(folder.join("file"), objects().to_string()).unwrap();
        use_backup(&folder.join("file"), &table);
    }
}

#[test]
#[ignore = "it runs for CAPI_MOVE_FUZZ_SECONDS"]
fn no_input_makes_a_reader_panic_or_hang() {
    let number = |name: &str| env::var(name).ok().map(|text| text.parse::<u64>().unwrap());
    let (first, time) =
        (number("CAPI_MOVE_FUZZ_SEED").unwrap_or(0), number("CAPI_MOVE_FUZZ_SECONDS").unwrap_or(60));
    let (folder, started, mut failed) = (tempfile::tempdir().unwrap(), Instant::now(), Vec::new());
    let readers = [file_of_objects, archive, repository, journal, profile];
    let mut seed = first;
    while started.elapsed().as_secs() < time && failed.len() < 20 {
        let (reader, begun) = (readers[seed as usize % readers.len()], Instant::now());
        if panic::catch_unwind(|| reader(&mut Rng::with_seed(seed), folder.path())).is_err()
            || begun.elapsed().as_secs() > 5
        {
            failed.push(seed);
        }
        seed += 1;
    }
    println!("{} inputs", seed - first);
    assert_eq!(failed, [0_u64; 0], "these seeds have failed");
}
