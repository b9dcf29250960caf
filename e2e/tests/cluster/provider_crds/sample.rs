//! One cluster of a provider: the lab's small cluster, with the objects of a file in samples/ worked in.
//!
//! Beside an object's own fields, `replaces` names the lab's kind that it stands in for, and `fate`
//! says what must become of it. `${NAMESPACE}` is the cluster's namespace, and `${FAR}` is another.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use capi_move_e2e::{fleet, id, items, text};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::case::{Case, with};
use crate::lab::Lab;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    #[default]
    Moved,
    Kept,
    /// It stays, and the run says so.
    Named,
    /// It stays, whatever field holds its name.
    Unrelated,
}

pub struct Placed {
    /// Empty for a cluster-scoped object.
    pub namespace: String,
    pub id: String,
    pub fate: Fate,
}

impl Placed {
    pub fn travels(&self) -> bool {
        matches!(self.fate, Fate::Moved | Fate::Kept)
    }

    /// As the program prints it.
    pub fn shown(&self) -> String {
        let scope = if self.namespace.is_empty() { " ".into() } else { format!(" {}/", self.namespace) };
        self.id.replacen('/', &scope, 1)
    }
}

pub struct Sample {
    pub case: Arc<Case>,
    pub objects: Vec<Placed>,
}

/// The objects of a sample, as they are written.
pub fn read(provider: &str, variables: &[(&str, &str)]) -> Result<Vec<Value>> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join(format!("tests/cluster/provider_crds/samples/{provider}.yaml"));
    let yaml = std::fs::read_to_string(path).with_context(|| format!("{provider} has no sample"))?;
    Ok(fleet::documents(&yaml, variables)?.iter().flat_map(items).cloned().collect())
}

impl Sample {
    pub async fn load(lab: &Arc<Lab>, provider: &str) -> Result<Self> {
        let case = Case::on(lab.clone(), Vec::new()).await?;
        let (own, far) = (case.namespace.clone(), format!("far-{}", case.namespace));
        let written = read(provider, &[("NAMESPACE", &own), ("FAR", &far)])?;
        let mut all = [fleet::shared()?, fleet::cluster("alpha")?].concat();
        for object in &written {
            work_in(&mut all, object.clone())?;
        }
        all.extend(written.iter().filter_map(decoy));

        let (mut objects, mut here, mut there) = (Vec::new(), Vec::new(), Vec::new());
        for mut object in all {
            let fate = object.as_object_mut().and_then(|fields| fields.remove("fate"));
            let is_far = object["metadata"]["namespace"] == far.as_str();
            let namespace = if !lab.source.kind(text(&object["kind"]))?.namespaced {
                String::new()
            } else if is_far {
                far.clone()
            } else {
                own.clone()
            };
            objects.push(Placed {
                namespace,
                id: id(&object),
                fate: fate.map_or(Ok(Fate::Moved), Fate::deserialize)?,
            });
            if is_far { &mut there } else { &mut here }.push(object);
        }
        fleet::load(case.source(), &own, here).await?;
        case.source().create_namespace(&far).await?;
        fleet::load(case.source(), &far, there).await?;
        case.remember().await?;
        Ok(Self { case, objects })
    }

    /// The objects of the cluster's namespace that are `wanted`.
    pub fn ids(&self, wanted: impl Fn(&Placed) -> bool) -> Vec<&str> {
        let own =
            self.objects.iter().filter(|object| object.namespace == self.case.namespace && wanted(object));
        own.map(|object| object.id.as_str()).collect()
    }

    pub fn outside(&self) -> impl Iterator<Item = &Placed> {
        self.objects.iter().filter(|object| object.namespace != self.case.namespace)
    }
}

fn work_in(all: &mut Vec<Value>, mut object: Value) -> Result<()> {
    if let Some(old) = object.as_object_mut().and_then(|fields| fields.remove("replaces")) {
        let place =
            all.iter().position(|other| other["kind"] == old).context("it replaces no kind of the lab")?;
        object["metadata"] = all.remove(place)["metadata"].take();
        *all = serde_json::from_str(
            &json!(all).to_string().replace(&old.to_string(), &object["kind"].to_string()),
        )?;
    }
    all.push(object);
    Ok(())
}

/// A ConfigMap with the name of each Secret that is kept, and the other way round.
fn decoy(object: &Value) -> Option<Value> {
    let kind = match (text(&object["fate"]), text(&object["kind"])) {
        ("kept", "Secret") => "ConfigMap",
        ("kept", "ConfigMap") => "Secret",
        _ => return None,
    };
    Some(with(with(object.clone(), &["kind"], kind), &["fate"], "unrelated"))
}
