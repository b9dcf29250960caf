use std::io::{self, Read};

use super::super::limits::{DEPTH, FILE_BYTES, FILES, OBJECT_BYTES, OBJECTS, TOTAL_BYTES};
use super::*;

fn nested(depth: usize) -> Object {
    object("Machine", "m").with("/spec", (1..depth).fold(json!(1), |inner, _| json!({ "a": inner })))
}

#[test]
fn the_deepest_object_is_read_in_any_form_and_a_deeper_one_in_none() {
    let forms = |object: Object| {
        let list = json!({"kind": "List", "items": [object.json()]});
        [object.json().to_string(), list.to_string(), format!("---\n{list}")]
    };
    for text in forms(nested(DEPTH)) {
        assert_holds(read_bytes(text.as_bytes(), &no_keys()), &[nested(DEPTH)]);
    }
    for text in forms(nested(DEPTH + 1)).into_iter().chain(["[".repeat(99_999), "- ".repeat(99_999)]) {
        assert_refused(read_bytes(text.as_bytes(), &no_keys()), &["125 levels"]);
    }
    assert_refused(Site::new("backup").write(&[nested(DEPTH + 1)]), &["Machine fleet/m", "125 levels"]);
}

#[test]
fn yaml_aliases_cannot_multiply() {
    let levels =
        (1..12).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9)));
    let text = format!("a0: &a0 x\n{}", levels.collect::<String>());
    assert_refused(read_bytes(text.as_bytes(), &no_keys()), &["limit"]);

    let text = format!("a: &a {}\nb: [{}]", "x".repeat(1 << 16), "*a,".repeat(5_000));
    assert_refused(read_bytes(text.as_bytes(), &no_keys()), &["limit"]);
}

#[test]
fn too_large_a_file_is_refused_by_its_size_alone() {
    for (size, word) in [(FILE_BYTES + 1, "256 MiB"), (TOTAL_BYTES + 1, "16 GiB")] {
        let header = tar_header("a.yaml", size, tar::EntryType::Regular);
        assert_refused(read_bytes(header.as_bytes().chain(io::repeat(0)), &no_keys()), &["a.yaml", word]);
    }
    let site = Site::filled("backup");
    fs::File::create(site.path.join("a.yaml")).unwrap().set_len(FILE_BYTES + 1).unwrap();
    assert_refused(site.read(), &["a.yaml", "256 MiB"]);
}

#[test]
fn an_endless_name_or_padding_is_refused() {
    let name = tar_header("././@LongLink", 1 << 40, tar::EntryType::GNULongName);
    assert_refused(read_bytes(name.as_bytes().chain(io::repeat(b'a')), &no_keys()), &["damaged"]);
    let whole = tar_of([("a.yaml", object("Cluster", "a").json().to_string().as_bytes())]);
    assert_refused(read_bytes(whole.chain(io::repeat(0)), &no_keys()), &["damaged"]);
}

#[test]
fn too_large_an_object_is_not_written() {
    let huge = object("ConfigMap", "c").with("/data/a", "x".repeat(OBJECT_BYTES as usize));
    assert_refused(Site::new("backup").write(&[huge]), &["ConfigMap fleet/c", "16 MiB"]);
}

#[test]
fn files_and_objects_are_counted() {
    let (folder, file) = (Site::filled("backup"), Site::filled("backup.tar.zst"));
    let cases: [(fn() -> Tally, _); 3] = [
        (|| Tally { objects: OBJECTS - 2, ..Tally::new(true) }, "2000000 objects"),
        (|| Tally { files: FILES - 2, ..Tally::default() }, "2500000 files"),
        (|| Tally { bytes: TOTAL_BYTES - 2, ..Tally::default() }, "16 GiB"),
    ];
    for (nearly_full, word) in cases {
        assert_refused(directory::read(&folder.path, &mut nearly_full()), &[word]);
        let input = fs::File::open(&file.path).unwrap();
        assert_refused(archive::read(input, "", &no_keys(), &mut nearly_full()), &[word]);
    }
}

#[test]
fn a_small_archive_cannot_expand_to_fill_the_memory() {
    let secret = |name: usize, data: &str| {
        format!(r#"{{"apiVersion":"v1","kind":"Secret","metadata":{{"name":"s{name}"}},"data":{data}}}"#)
    };
    let long = format!("\"{}\"", "a".repeat(15 << 20));
    let aliases = format!("---\na: &a [{}]\nb: [{}]\n", "1,".repeat(300), "*a,".repeat(300));
    let maps = |count| format!("[{}0]", r#"{"a":0},"#.repeat(count));
    let bombs = [
        (Vec::from_iter((0..6).map(|name| secret(name, &long))), "more bytes"),
        (vec![secret(0, &maps(1 << 20))], "more memory"),
        (vec![aliases.repeat(100)], "limit"),
        (Vec::from_iter((0..600).map(|name| secret(name, &maps(1 << 10)))), "more memory"),
        (
            Vec::from_iter((0..100).map(|name| {
                format!(
                    "{{apiVersion: v1, kind: Secret, metadata: {{name: s{name}}}, a: &a {}, b: [{}]}}",
                    "a".repeat(20_000),
                    "*a,".repeat(60)
                )
            })),
            "more memory",
        ),
    ];
    for (files, cause) in bombs {
        let names: Vec<_> = (0..files.len()).map(|number| format!("{number}.yaml")).collect();
        let tar = tar_of(names.iter().zip(&files).map(|(name, file)| (name.as_str(), file.as_bytes())));
        let mut packed = Vec::new();
        flate2::read::GzEncoder::new(&tar[..], flate2::Compression::best()).read_to_end(&mut packed).unwrap();
        assert!(packed.len() < 100_000);
        assert_refused(read_bytes(&packed[..], &no_keys()), &[cause]);
        if files.len() == 100 {
            assert!(archive::read(&packed[..], "", &no_keys(), &mut Tally::new(true)).is_ok());
        }
    }
}

#[test]
fn a_plain_file_cannot_expand_to_fill_the_memory() {
    let maps = "{a: 0},".repeat(2 << 20);
    let text = format!("apiVersion: v1\nkind: ConfigMap\nmetadata: {{name: wide}}\ndata: [{maps}]\n");
    assert_refused(read_bytes(text.as_bytes(), &no_keys()), &["more memory"]);
}
