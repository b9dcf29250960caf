//! One load's part of the report, kept current so that it is true if the run is stopped.

use std::collections::BTreeMap;
use std::sync::Mutex;

use anyhow::{Result, anyhow};

use super::deliver::Job;
use super::image::{Image, Supply};
use super::node::Node;
use super::plan;
use crate::report::images::{Action, ImageReport};
use crate::report::{Event, Recorder};
use crate::sync::Locked;

pub struct Rows<'a> {
    recorder: &'a Recorder,
    rows: Mutex<Vec<ImageReport>>,
}

impl<'a> Rows<'a> {
    pub fn new(recorder: &'a Recorder) -> Self {
        Self { recorder, rows: Mutex::default() }
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Vec<ImageReport>) -> T) -> T {
        let mut rows = self.rows.locked();
        let result = change(&mut rows);
        self.recorder.note(Event::Images(rows.clone()));
        result
    }

    /// Adds the row of an image on a node, and returns the work that it needs, if any.
    pub fn plan<'i>(&self, node: &Node, image: &'i Image) -> Option<Job<'i>> {
        let planned = match &image.supply {
            Supply::Ready(variants) => plan::variant_for(&node.platform, variants).map(|variant| {
                (plan::action(&node.holdings, &variant.id, image.name.as_deref()), Some(variant))
            }),
            Supply::ToPull => Ok((Action::Pull, None)),
            Supply::Lacking(cause) => Err(anyhow!("{cause}")),
        };
        let (action, variant) =
            planned.as_ref().map_or((None, None), |&(action, variant)| (Some(action), variant));
        let row = self.edit(|rows| {
            rows.push(ImageReport {
                image: image.label.clone(),
                node: node.name.clone(),
                id: variant.map(|variant| variant.id.clone()),
                optional: image.optional,
                action,
                done: action == Some(Action::Skip),
                error: planned.err().map(|error| format!("{error:#}")),
            });
            rows.len() - 1
        });
        let action = action.filter(|&action| action != Action::Skip)?;
        Some(Job { row, image, variant: variant?, action })
    }

    pub fn settle(&self, job: &Job, result: Result<(), &anyhow::Error>) {
        self.edit(|rows| {
            let row = &mut rows[job.row];
            row.done = result.is_ok();
            row.error = result.err().map(|error| format!("{error:#}"));
        });
    }

    /// One line for each image and cause, with the nodes that it struck.
    pub fn failures(&self, wanted: impl Fn(&ImageReport) -> bool) -> Vec<String> {
        let rows = self.rows.locked().clone();
        let mut struck = BTreeMap::<_, Vec<_>>::new();
        for row in rows.into_iter().filter(wanted) {
            if let Some(error) = row.error {
                struck.entry((row.image, error)).or_default().push(row.node);
            }
        }
        let line =
            |((image, error), nodes): (_, Vec<String>)| format!("{image} on {}: {error}", nodes.join(", "));
        struck.into_iter().map(line).collect()
    }
}
