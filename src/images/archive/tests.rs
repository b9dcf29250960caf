use std::io::Write;

use indicatif::{MultiProgress, ProgressDrawTarget};
use serde_json::{Value, json};

use super::*;
use crate::images::digest;

/// Files by path. A content that begins with `->` makes a symbolic link.
#[derive(Default)]
struct Tar(Vec<(String, Vec<u8>)>);

impl Tar {
    fn add(&mut self, path: &str, content: impl Into<Vec<u8>>) -> &mut Self {
        self.0.push((path.into(), content.into()));
        self
    }

    fn blob(&mut self, content: impl ToString) -> Value {
        let digest = digest::of(content.to_string().as_bytes());
        self.add(&format!("blobs/{}", digest.replace(':', "/")), content.to_string());
        json!({"mediaType": "type", "digest": digest})
    }

    fn manifest(&mut self, architecture: &str, layer: &Value) -> Value {
        let config = self.blob(json!({"os": "linux", "architecture": architecture}));
        self.blob(json!({"config": config, "layers": [layer]}))
    }

    fn index(&mut self, roots: &[&Value]) -> &mut Self {
        self.add("index.json", json!({ "manifests": roots }).to_string())
    }

    /// As `docker save` writes an image whose one layer is `layer` unpacked, and lies at `path`.
    fn saved(&mut self, tags: Value, path: &str) -> &mut Self {
        let config =
            json!({"os": "linux", "architecture": "amd64", "rootfs": {"diff_ids": [digest::of(b"layer")]}});
        let list = json!([{"Config": "c.json", "RepoTags": tags, "Layers": [path]}]);
        self.add("c.json", config.to_string()).add("manifest.json", list.to_string())
    }

    fn bytes(&self) -> Vec<u8> {
        let mut tar = tar::Builder::new(Vec::new());
        for (path, content) in &self.0 {
            let mut header = tar::Header::new_gnu();
            if let Some(target) = content.strip_prefix(b"->") {
                header.set_entry_type(tar::EntryType::Symlink);
                header.set_size(0);
                tar.append_link(&mut header, path, str::from_utf8(target).unwrap()).unwrap();
            } else {
                header.set_size(content.len() as u64);
                tar.append_data(&mut header, path, &content[..]).unwrap();
            }
        }
        tar.into_inner().unwrap()
    }
}

fn read(bytes: &[u8]) -> Result<Vec<Entry>> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    entries::read(&Files::index(file)?)
}

#[track_caller]
fn assert_refused(bytes: &[u8], words: &str) {
    let error = format!("{:#}", read(bytes).unwrap_err());
    assert!(error.contains(words), "{error}");
}

fn names(entries: &[Entry]) -> Vec<Option<&str>> {
    entries.iter().map(|entry| entry.name.as_deref()).collect()
}

fn only_layer(entry: &Entry) -> &(String, Extent) {
    &entry.variants[0].content.as_ref().unwrap().blobs[1]
}

#[test]
fn a_saved_image_has_each_of_its_names_and_follows_links() {
    let mut tar = Tar::default();
    tar.add("a/layer.tar", "layer").add("b/layer.tar", "->../a/layer.tar");
    let entries = read(&tar.saved(json!(["app:1", "r.test/app:2"]), "./b/layer.tar").bytes()).unwrap();
    assert_eq!(names(&entries), [Some("docker.io/library/app:1"), Some("r.test/app:2")]);
    assert_eq!(only_layer(&entries[0]).1.document().unwrap(), b"layer");
}

#[test]
fn a_compressed_layer_goes_by_its_own_digest() {
    let packed = zstd::encode_all(&b"layer"[..], 1).unwrap();
    let entries = read(&Tar::default().add("l", packed.clone()).saved(Value::Null, "l").bytes()).unwrap();
    assert_eq!((names(&entries), &only_layer(&entries[0]).0), (vec![None], &digest::of(&packed)));
}

#[test]
fn an_index_offers_the_platforms_whose_content_is_there() {
    let mut tar = Tar::default();
    let (layer, absent) = (tar.blob("layer"), Tar::default().blob("absent"));
    let manifests =
        [("s390x", &absent), ("amd64", &layer), ("unknown", &layer)].map(|(on, with)| tar.manifest(on, with));
    let root = tar.blob(json!({"manifests": [absent, manifests[0], manifests[1], manifests[2]]}));
    let entries = read(&tar.index(&[&root]).bytes()).unwrap();
    let [variant] = &entries[0].variants[..] else { panic!("{entries:?}") };
    assert_eq!(variant.platform.to_string(), "linux/amd64");
    assert!(entries[0].is_known_as(root["digest"].as_str().unwrap()) && entries[0].is_known_as(&variant.id));
    assert!(!entries[0].is_known_as(layer["digest"].as_str().unwrap()));
}

#[test]
fn a_bare_tag_is_no_name() {
    let mut tar = Tar::default();
    let layer = tar.blob("layer");
    let [bare, full] = ["latest", "app:1"].map(|name| {
        let mut root = tar.manifest("amd64", &layer);
        root["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
        root
    });
    let entries = read(&tar.index(&[&bare, &full]).bytes()).unwrap();
    assert_eq!(names(&entries), [None, Some("docker.io/library/app:1")]);
}

#[test]
fn an_archive_cut_anywhere_before_its_end_marker_is_refused() {
    let whole = Tar::default().saved(Value::Null, "l").add("l", "layer").bytes();
    for length in (0..=whole.len() - 1024).step_by(128) {
        assert_refused(&whole[..length], "cut short");
        let failed =
            [&whole[..length], br#"{"errorDetail":{"message":"disk full"},"error":"disk full"}"#, b"\r\n"];
        assert_refused(&failed.concat(), "the engine's error: disk full");
    }
}

#[test]
fn a_malformed_archive_is_refused_with_the_cause() {
    let saved = |tags, path| Tar::default().add("l", "layer").add("loop", "->loop").saved(tags, path).bytes();
    assert_refused(&[b'x'; 2048], "not a tar archive");
    assert_refused(&Tar::default().add("etc/passwd", "").bytes(), "no index.json or manifest.json");
    assert_refused(&Tar::default().add("manifest.json", "[]").bytes(), "holds no image");
    assert_refused(&Tar::default().add("manifest.json", "{").bytes(), "manifest.json is malformed");
    assert_refused(&Tar::default().add("index.json", vec![b' '; 9 << 20]).bytes(), "too large");
    assert_refused(&saved(json!(["--force"]), "l"), "names an image \"--force\"");
    assert_refused(&saved(Value::Null, "loop"), "lacks the file \"loop\"");

    let mut tar = Tar::default();
    let root = tar.manifest("amd64", &Tar::default().blob("absent"));
    assert_refused(&tar.index(&[&root]).bytes(), &format!("lacks the blob {}", digest::of(b"absent")));
    tar.0[0].1.push(b' ');
    assert_refused(&tar.bytes(), "is damaged");
}

#[tokio::test]
async fn a_layout_holds_each_blob_once_and_no_name() {
    let mut tar = Tar::default();
    let content = "x".repeat(CHUNK + 1);
    let layer = tar.blob(&content);
    let [mut one, other] = ["amd64", "arm64"].map(|architecture| tar.manifest(architecture, &layer));
    one["annotations"] = json!({layout::NAME_ANNOTATION: "app:1"});
    let entries = read(&tar.index(&[&one, &other, &one]).bytes()).unwrap();

    let layout = Layout::of(entries.iter().flat_map(|entry| &entry.variants)).unwrap();
    let recorder = Recorder::new("", MultiProgress::with_draw_target(ProgressDrawTarget::hidden()));
    let (size, progress) = (layout.size(), Progress::start(&recorder, String::new(), None));
    let sent = layout.stream(progress).try_collect::<Vec<_>>().await.unwrap().concat();
    assert!(sent.len() as u64 == size && sent.len() < 2 * content.len());
    let arrived = read(&sent).unwrap();
    assert_eq!(names(&arrived), [None, None]);
    assert_eq!(only_layer(&arrived[1]).1.document().unwrap(), content.as_bytes());
}
